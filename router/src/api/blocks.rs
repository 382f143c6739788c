//! Cuts a chat's deltas into blocks that open, grow and close one after another.

use numaserve_protocol::{CallDelta, ChunkChoice, Delta, FinishReason, are_whole};

#[derive(PartialEq)]
pub(super) enum Kind {
    Reasoning,
    Text,
    Call { id: String, name: String },
}

pub(super) struct Block {
    pub kind: Kind,
    /// A call's is its arguments.
    pub text: String,
    /// The token limit fell in it. A call that it falls in is left out.
    pub is_cut: bool,
}

pub(super) enum Change {
    Opened,
    Grew(String),
    Closed,
}

/// Each with the index of its block.
type Changes = Vec<(usize, Change)>;

#[derive(Default)]
pub(super) struct Answer {
    pub request_id: String,
    pub model: String,
    pub blocks: Vec<Block>,
    pub stop_string: Option<String>,
    /// The index of each call's block.
    calls: Vec<usize>,
}

impl Answer {
    pub(super) fn new(request_id: &str, model: &str) -> Self {
        Self { request_id: request_id.into(), model: model.into(), ..Self::default() }
    }

    pub(super) fn add(&mut self, piece: ChunkChoice) -> Changes {
        let Delta { content, reasoning_content, tool_calls } = piece.delta.unwrap_or_default();
        let mut changes = Changes::new();
        self.stop_string = piece.stop_string.or(self.stop_string.take());
        for (kind, text) in [(Kind::Reasoning, reasoning_content), (Kind::Text, content)] {
            if !text.is_empty() {
                if self.blocks.last().is_none_or(|last| last.kind != kind) {
                    self.open(kind, &mut changes);
                }
                self.grow(self.blocks.len() - 1, text, &mut changes);
            }
        }
        for CallDelta { index, id, function } in tool_calls {
            let block = self.calls.get(index).copied().unwrap_or_else(|| {
                self.calls.push(self.blocks.len());
                let (id, name) = (id.unwrap_or_default(), function.name.unwrap_or_default());
                self.open(Kind::Call { id, name }, &mut changes);
                self.blocks.len() - 1
            });
            if !function.arguments.is_empty() {
                self.grow(block, function.arguments, &mut changes);
            }
        }
        changes
    }

    pub(super) fn end(&mut self, reason: FinishReason) -> Changes {
        let mut changes = Changes::new();
        // An agent that finds neither text nor a call asks again.
        if reason == FinishReason::Stop && self.blocks.iter().all(|block| block.kind == Kind::Reasoning) {
            self.open(Kind::Text, &mut changes);
        }
        if let Some(last) = self.blocks.last_mut().filter(|_| reason == FinishReason::Length) {
            if !matches!(last.kind, Kind::Call { .. }) {
                last.is_cut = true;
            } else if !are_whole(&last.text) {
                // A client would run it if it were closed, so a stream leaves it open.
                self.blocks.pop();
                return changes;
            }
        }
        self.close(&mut changes);
        changes
    }

    fn open(&mut self, kind: Kind, changes: &mut Changes) {
        self.close(changes);
        changes.push((self.blocks.len(), Change::Opened));
        self.blocks.push(Block { kind, text: String::new(), is_cut: false });
    }

    fn grow(&mut self, index: usize, text: String, changes: &mut Changes) {
        self.blocks[index].text += &text;
        changes.push((index, Change::Grew(text)));
    }

    fn close(&self, changes: &mut Changes) {
        changes.extend(self.blocks.len().checked_sub(1).map(|last| (last, Change::Closed)));
    }
}

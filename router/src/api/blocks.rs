//! Gathers an answer's pieces into blocks that open, grow and close one after another.

use numaserve_protocol::{Finish, FinishReason, Logprobs, Output, Piece, are_whole};

#[derive(PartialEq)]
pub(super) enum Kind {
    Reasoning,
    Text,
    Call { id: String, name: String },
}

pub(super) struct Block {
    pub kind: Kind,
    /// For a call, its arguments.
    pub text: String,
    /// Whether the token limit cut it short. A call that is cut short is left out instead.
    pub is_cut: bool,
}

pub(super) enum Change {
    Opened,
    Grew(String),
    Closed,
}

/// Each with the index of its block.
pub(super) type Changes = Vec<(usize, Change)>;

#[derive(Default)]
pub(super) struct Blocks {
    pub list: Vec<Block>,
    pub finish: Finish,
    pub logprobs: Vec<Logprobs>,
    /// The index of each call's block.
    calls: Vec<usize>,
}

impl Blocks {
    pub(super) fn add(&mut self, output: Output) -> Changes {
        let mut changes = Changes::new();
        match output {
            Output::Token { pieces, logprobs, .. } => {
                self.logprobs.extend(logprobs);
                pieces.into_iter().for_each(|piece| self.add_piece(piece, &mut changes));
            }
            Output::Finish { finish, .. } => self.finish = finish,
            Output::Vector { .. } => {}
        }
        changes
    }

    fn add_piece(&mut self, piece: Piece, changes: &mut Changes) {
        let (kind, text) = match piece {
            Piece::Reasoning(text) => (Kind::Reasoning, text),
            Piece::Text(text) => (Kind::Text, text),
            Piece::CallStart { id, name, .. } => {
                self.calls.push(self.list.len());
                return self.open(Kind::Call { id, name }, changes);
            }
            Piece::Arguments { call, text } => {
                if let Some(&block) = self.calls.get(call) {
                    self.grow(block, text, changes);
                }
                return;
            }
        };
        if self.list.last().is_none_or(|last| last.kind != kind) {
            self.open(kind, changes);
        }
        self.grow(self.list.len() - 1, text, changes);
    }

    pub(super) fn end(&mut self) -> Changes {
        let (mut changes, reason) = (Changes::new(), self.finish.reason);
        // An agent that finds neither text nor a call asks again.
        if reason == FinishReason::Stop && self.list.iter().all(|block| block.kind == Kind::Reasoning) {
            self.open(Kind::Text, &mut changes);
        }
        if let Some(last) = self.list.last_mut().filter(|_| reason == FinishReason::Length) {
            if !matches!(last.kind, Kind::Call { .. }) {
                last.is_cut = true;
            } else if !are_whole(&last.text) {
                // A client would run it if it were closed, so a stream leaves it open.
                self.list.pop();
                return changes;
            }
        }
        self.close(&mut changes);
        changes
    }

    fn open(&mut self, kind: Kind, changes: &mut Changes) {
        self.close(changes);
        changes.push((self.list.len(), Change::Opened));
        self.list.push(Block { kind, text: String::new(), is_cut: false });
    }

    fn grow(&mut self, index: usize, text: String, changes: &mut Changes) {
        self.list[index].text += &text;
        changes.push((index, Change::Grew(text)));
    }

    fn close(&self, changes: &mut Changes) {
        changes.extend(self.list.len().checked_sub(1).map(|last| (last, Change::Closed)));
    }
}

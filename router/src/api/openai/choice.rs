//! One answer of a response, whole or in part, as each route shapes it.

use numaserve_protocol::{CallDelta, ChunkChoice, Delta, FinishReason, Logprobs, ToolCall, are_whole};
use serde_json::{Value, json};

use super::json_text::{self, Pieces};
use super::{Route, logprobs};

/// The pieces so far.
#[derive(Default)]
pub(super) struct Choice {
    text: String,
    reasoning: String,
    calls: Vec<ToolCall>,
    logprobs: Vec<Logprobs>,
    finish_reason: Option<FinishReason>,
}

impl Choice {
    pub(super) fn starting_with(text: &str) -> Self {
        Self { text: text.into(), ..Self::default() }
    }

    pub(super) fn add(&mut self, ChunkChoice { delta, text, logprobs, finish_reason, .. }: ChunkChoice) {
        let Delta { content, reasoning_content, tool_calls } = delta.unwrap_or_default();
        self.text.extend([content, text.unwrap_or_default()]);
        self.reasoning += &reasoning_content;
        for CallDelta { index, id, function } in tool_calls {
            self.calls.resize_with(self.calls.len().max(index + 1), ToolCall::default);
            let call = &mut self.calls[index];
            call.id.extend(id);
            call.function.name.extend(function.name);
            call.function.arguments += &function.arguments;
        }
        self.logprobs.extend(logprobs);
        self.finish_reason = finish_reason;
    }

    pub(super) fn has_logprobs(&self) -> bool {
        !self.logprobs.is_empty()
    }

    pub(super) fn whole(mut self, route: Route, index: usize) -> Pieces {
        let mut choice = json!({"index": index, "finish_reason": self.finish_reason});
        let logprobs = logprobs::write(route, std::mem::take(&mut self.logprobs), &mut 0);
        match route {
            Route::Completion => choice["text"] = self.text.into(),
            Route::Chat => choice["message"] = self.message(),
        }
        json_text::object(&choice, [("logprobs", logprobs)])
    }

    fn message(mut self) -> Value {
        if self.finish_reason == Some(FinishReason::Length) {
            self.calls.pop_if(|call| !are_whole(&call.function.arguments));
        }
        let content = Some(self.text).filter(|text| !text.is_empty() || self.calls.is_empty());
        let mut message = json!({"role": "assistant", "content": content, "refusal": null});
        if !self.reasoning.is_empty() {
            message["reasoning_content"] = self.reasoning.into();
        }
        if !self.calls.is_empty() {
            message["tool_calls"] = json!(self.calls);
        }
        message
    }
}

/// `offset` counts the characters of this answer's tokens so far.
pub(super) fn piece(route: Route, piece: ChunkChoice, offset: &mut usize) -> Pieces {
    let mut choice = json!({"index": piece.index, "finish_reason": piece.finish_reason});
    match route {
        Route::Completion => choice["text"] = piece.text.unwrap_or_default().into(),
        Route::Chat => {
            choice["delta"] = json!(piece.delta.unwrap_or_default());
            let calls =
                choice["delta"].get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten();
            calls.filter(|call| call.get("id").is_some()).for_each(|call| call["type"] = "function".into());
        }
    }
    json_text::object(&choice, [("logprobs", logprobs::write(route, Vec::from_iter(piece.logprobs), offset))])
}

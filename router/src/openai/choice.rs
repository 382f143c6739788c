//! One answer of a response, whole or in part, as each route shapes it.

use numaserve_protocol::{CallDelta, ChunkChoice, Delta, DrawnToken, FinishReason, ToolCall};
use serde_json::{Value, json};

use super::Route;

/// The pieces so far.
#[derive(Default)]
pub(super) struct Choice {
    text: String,
    reasoning: String,
    calls: Vec<ToolCall>,
    logprobs: Option<Vec<DrawnToken>>,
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
        logprobs.into_iter().for_each(|more| self.logprobs.get_or_insert_default().extend(more.content));
        self.finish_reason = finish_reason;
    }

    pub(super) fn whole(self, route: Route, index: usize) -> Value {
        let logprobs = self.logprobs.map(|tokens| logprobs(route, &tokens, &mut 0));
        let mut choice = json!({"index": index, "logprobs": logprobs, "finish_reason": self.finish_reason});
        if route == Route::Completion {
            choice["text"] = self.text.into();
            return choice;
        }
        let content = Some(self.text).filter(|text| !text.is_empty() || self.calls.is_empty());
        let message = &mut choice["message"];
        *message = json!({"role": "assistant", "content": content, "refusal": null});
        if !self.reasoning.is_empty() {
            message["reasoning_content"] = self.reasoning.into();
        }
        if !self.calls.is_empty() {
            message["tool_calls"] = json!(self.calls);
        }
        choice
    }
}

/// `offset` counts the characters of this answer's tokens so far.
pub(super) fn piece(route: Route, piece: ChunkChoice, offset: &mut usize) -> Value {
    let logprobs = piece.logprobs.map(|tokens| logprobs(route, &tokens.content, offset));
    let mut choice =
        json!({"index": piece.index, "logprobs": logprobs, "finish_reason": piece.finish_reason});
    match route {
        Route::Completion => choice["text"] = piece.text.unwrap_or_default().into(),
        Route::Chat => {
            choice["delta"] = json!(piece.delta.unwrap_or_default());
            let calls =
                choice["delta"].get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten();
            calls.filter(|call| call.get("id").is_some()).for_each(|call| call["type"] = "function".into());
        }
    }
    choice
}

fn logprobs(route: Route, tokens: &[DrawnToken], offset: &mut usize) -> Value {
    if route == Route::Chat {
        return json!({"content": tokens, "refusal": null});
    }
    let likeliest = |token: &DrawnToken| {
        Value::from_iter(
            token.top_logprobs.iter().chain([&token.drawn]).map(|one| (one.token.clone(), one.logprob)),
        )
    };
    let start = |token: &DrawnToken| std::mem::replace(offset, *offset + token.drawn.token.chars().count());
    json!({
        "tokens": Value::from_iter(tokens.iter().map(|token| token.drawn.token.as_str())),
        "token_logprobs": Value::from_iter(tokens.iter().map(|token| token.drawn.logprob)),
        "top_logprobs": Value::from_iter(tokens.iter().map(likeliest)),
        "text_offset": Value::from_iter(tokens.iter().map(start)),
    })
}

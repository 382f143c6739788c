//! What the dialects' tests share.

use numaserve_protocol::{FinishReason, Generation, PromptDetails, Usage};
use serde_json::{Value, json};

use super::delivery::{BlockWriter, Reply};
use super::field_names::FieldNames;
use crate::api::openai::validate_chat;
use crate::dispatch::run::{Finish, Output};
use crate::error::ApiError;

pub(super) fn chat(request: Value) -> Generation {
    validate_chat(request.to_string().as_bytes()).unwrap().1
}

pub(super) fn body(mut base: Value, more: Value) -> Vec<u8> {
    base.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    base.to_string().into()
}

pub(super) fn assert_names(error: &ApiError, param: &str) {
    assert_eq!((error.status.as_u16(), error.detail.param.as_deref()), (400, Some(param)));
    assert!(error.detail.message.starts_with(&format!("`{param}`")), "{}", error.detail.message);
}

/// Reasoning, text and two calls, with some deltas that span two of them.
pub(super) fn busy_deltas() -> Vec<Value> {
    vec![
        json!({"reasoning_content": "H"}),
        json!({"reasoning_content": "m", "content": "On it"}),
        json!({"tool_calls": [{"index": 0, "id": "a", "function": {"name": "f", "arguments": "{\"x\":"}}]}),
        json!({"tool_calls": [
            {"index": 0, "function": {"arguments": "1}"}},
            {"index": 1, "id": "b", "function": {"name": "ns.g", "arguments": ""}},
        ]}),
        json!({"tool_calls": [{"index": 1, "function": {"arguments": "{}"}}]}),
    ]
}

/// The events for a prompt of 10 tokens, 4 of them cached, and an answer of 5.
pub(super) fn events(
    writer: impl BlockWriter,
    deltas: &[Value],
    end: Result<FinishReason, ApiError>,
) -> Vec<Value> {
    let usage = Usage {
        prompt_tokens: 10,
        completion_tokens: 5,
        total_tokens: 15,
        prompt_tokens_details: PromptDetails { cached_tokens: 4 },
        ..Usage::default()
    };
    let piece = |delta| Output::Piece(serde_json::from_value(json!({"delta": delta})).unwrap());
    let ended = Output::Ended(end.map(|reason| Box::new(Finish { reason, usage, timings: None })));
    let mut reply = Reply::new(writer, "1", "model", FieldNames::default());
    let mut events = reply.opening();
    events.extend(deltas.iter().map(piece).chain([ended]).flat_map(|output| reply.events(output)));
    events
}

/// Each event's type, and its `index` if it has one.
pub(super) fn outline(events: &[Value], index: &str) -> String {
    let line = |event: &Value| {
        let index = event.get(index).map(|index| format!("@{index}")).unwrap_or_default();
        format!("{}{index}", event["type"].as_str().unwrap().trim_start_matches("response."))
    };
    Vec::from_iter(events.iter().map(line)).join(" ")
}

//! A response, its items, and the events that stream them.

use axum::http::StatusCode;
use numaserve_protocol::{FinishReason, Usage};
use serde_json::{Value, json};

use super::conversation::Conversation;
use super::tools::Namespaces;
use crate::api::block_reply::{Answer, BlockWriter};
use crate::api::blocks::{Block, Change, Kind};
use crate::api::opaque_reasoning::encode_reasoning;
use crate::api::unix_seconds;
use crate::error::ApiError;

pub(super) struct ResponseWriter {
    /// The fields that the response has in every state.
    pub common: Value,
    pub namespaces: Namespaces,
    pub encodes_reasoning: bool,
    pub to_store: Option<Conversation>,
    pub events_sent: usize,
}

impl BlockWriter for ResponseWriter {
    fn opening(&mut self, answer: &Answer) -> Vec<Value> {
        let response = json!({"response": self.response(answer, "in_progress")});
        vec![self.event("response.created", response.clone()), self.event("response.in_progress", response)]
    }

    fn change(&mut self, answer: &Answer, index: usize, change: Change) -> Vec<Value> {
        let Block { kind, text, .. } = &answer.blocks[index];
        let (topic, field) = match kind {
            Kind::Reasoning => ("reasoning_text", "text"),
            Kind::Text => ("output_text", "text"),
            Kind::Call { .. } => ("function_call_arguments", "arguments"),
        };
        let inside = |name: &str, value: Value| {
            let mut fields = json!({"item_id": item_id(answer, index), "output_index": index, name: value});
            if !matches!(kind, Kind::Call { .. }) {
                fields["content_index"] = 0.into();
            }
            if *kind == Kind::Text && name != "part" {
                fields["logprobs"] = json!([]);
            }
            fields
        };
        let item = |is_done| json!({"output_index": index, "item": self.item(answer, index, is_done)});
        let events = match change {
            Change::Opened => vec![
                ("output_item", "added", Some(item(false))),
                ("content_part", "added", part(kind, "").map(|part| inside("part", part))),
            ],
            Change::Grew(more) => vec![(topic, "delta", Some(inside("delta", more.into())))],
            Change::Closed => vec![
                (topic, "done", Some(inside(field, text.as_str().into()))),
                ("content_part", "done", part(kind, text).map(|part| inside("part", part))),
                ("output_item", "done", Some(item(true))),
            ],
        };
        let named = |(topic, step, fields): (&str, &str, Option<Value>)| {
            Some(self.event(&format!("response.{topic}.{step}"), fields?))
        };
        events.into_iter().filter_map(named).collect()
    }

    fn whole(&mut self, answer: &Answer, usage: Usage) -> Value {
        let is_cut = answer.finish.reason == FinishReason::Length;
        let mut response = self.response(answer, if is_cut { "incomplete" } else { "completed" });
        response["usage"] = describe_usage(usage);
        if is_cut {
            response["incomplete_details"] = json!({"reason": "max_output_tokens"});
        } else {
            response["completed_at"] = unix_seconds().into();
        }
        // Before the client hears of the end, or its next request could come first.
        if let Some(conversation) = self.to_store.take() {
            conversation.store(response_id(answer), &response, answer);
        }
        response
    }

    fn closing(&mut self, whole: Value) -> Vec<Value> {
        let name = format!("response.{}", whole["status"].as_str().expect("a response has a status"));
        vec![self.event(&name, json!({"response": whole}))]
    }

    fn failure(&mut self, answer: &Answer, ApiError { status, detail, .. }: &ApiError) -> Vec<Value> {
        let code = match *status {
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_exceeded",
            StatusCode::BAD_REQUEST => "invalid_prompt",
            _ => "server_error",
        };
        let mut response = self.response(answer, "failed");
        response["error"] = json!({"code": code, "message": detail.message});
        if let Some(last) = response["output"].as_array_mut().and_then(|items| items.last_mut()) {
            last["status"] = "incomplete".into();
        }
        // The API's own form is flat, but the SDKs raise an exception only for `error`.
        let error =
            json!({"code": detail.code, "message": detail.message, "param": detail.param, "error": detail});
        vec![self.event("error", error), self.event("response.failed", json!({"response": response}))]
    }
}

impl ResponseWriter {
    fn event(&mut self, name: &str, mut fields: Value) -> Value {
        (fields["type"], fields["sequence_number"]) = (name.into(), self.events_sent.into());
        self.events_sent += 1;
        fields
    }

    fn response(&self, answer: &Answer, status: &str) -> Value {
        let mut response = self.common.clone();
        (response["id"], response["model"]) = (response_id(answer).into(), answer.model.into());
        response["status"] = status.into();
        response["output"] = (0..answer.blocks.len()).map(|index| self.item(answer, index, true)).collect();
        for name in ["error", "incomplete_details", "usage"] {
            response[name] = Value::Null;
        }
        response
    }

    fn item(&self, answer: &Answer, index: usize, is_done: bool) -> Value {
        let Block { kind, text, is_cut } = &answer.blocks[index];
        let (text, status) = match (is_done, is_cut) {
            (false, _) => ("", "in_progress"),
            (true, true) => (text.as_str(), "incomplete"),
            (true, false) => (text.as_str(), "completed"),
        };
        let content = Vec::from_iter(part(kind, text).filter(|_| is_done));
        let mut item = match kind {
            Kind::Reasoning => json!({"type": "reasoning", "summary": [], "content": content}),
            Kind::Text => json!({"type": "message", "role": "assistant", "content": content}),
            Kind::Call { id, name } => {
                let mut call =
                    json!({"type": "function_call", "call_id": id, "name": name, "arguments": text});
                if let Some((namespace, name)) = self.namespaces.get(name) {
                    (call["namespace"], call["name"]) = (namespace.as_str().into(), name.as_str().into());
                }
                call
            }
        };
        (item["id"], item["status"]) = (item_id(answer, index).into(), status.into());
        if *kind == Kind::Reasoning && is_done && self.encodes_reasoning {
            item["encrypted_content"] = encode_reasoning(text).into();
        }
        item
    }
}

fn response_id(answer: &Answer) -> String {
    format!("resp_{}", answer.request_id)
}

fn item_id(answer: &Answer, index: usize) -> String {
    let prefix = match answer.blocks[index].kind {
        Kind::Reasoning => "rs",
        Kind::Text => "msg",
        Kind::Call { .. } => "fc",
    };
    format!("{prefix}_{}{index}", answer.request_id)
}

fn part(kind: &Kind, text: &str) -> Option<Value> {
    match kind {
        Kind::Reasoning => Some(json!({"type": "reasoning_text", "text": text})),
        Kind::Text => Some(json!({"type": "output_text", "text": text, "annotations": [], "logprobs": []})),
        Kind::Call { .. } => None,
    }
}

fn describe_usage(usage: Usage) -> Value {
    json!({
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {
            "cached_tokens": usage.cached_tokens,
            "cache_write_tokens": 0,
        },
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.total_tokens(),
    })
}

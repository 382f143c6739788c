//! Reads a Responses request.

use std::collections::BTreeMap;

use numaserve_protocol::{Generation, Role};
use serde_json::{Value, json};

use super::conversation::{Conversation, PREVIOUS, earlier_turns};
use super::events::ResponseWriter;
use super::store::TenantStore;
use super::{input, tools};
use crate::api::chat::{ChatBuilder, MOST_SCHEMA_BYTES, Part, Turn};
use crate::api::fields::Fields;
use crate::api::generation::{max_tokens, sampling};
use crate::api::intake::Parsed;
use crate::api::unix_seconds;
use crate::error::ApiError;

const MOST_METADATA_BYTES: usize = 64 << 10;

const HARMLESS: &[&str] = &[
    "user",
    "client_metadata",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_retention",
    // It limits only the tools that a server runs.
    "max_tool_calls",
];

/// Unsupported fields, each with the one value that is accepted, and the error for any other.
const LACKING: &[(&str, &str, &str)] = &[
    ("background", "false", "is not supported by this server; wait for the answer, or stream it"),
    ("truncation", r#""disabled""#, "must be `disabled`: this server never shortens a prompt"),
    ("top_logprobs", "0", "is not supported here; /v1/chat/completions has log-probabilities"),
    ("conversation", "null", "is not supported by this server; use `previous_response_id`"),
];

/// What a response repeats of its request, each with its value when absent.
const REPEATED: &[(&str, &str)] = &[
    ("instructions", "null"),
    ("max_output_tokens", "null"),
    ("metadata", "{}"),
    ("parallel_tool_calls", "true"),
    (PREVIOUS, "null"),
    ("reasoning", "null"),
    ("store", "true"),
    ("temperature", "null"),
    ("text", r#"{"format": {"type": "text"}}"#),
    ("tool_choice", r#""auto""#),
    ("tools", "[]"),
    ("top_p", "null"),
    ("truncation", r#""disabled""#),
];

pub(super) fn read(
    fields: &mut Fields,
    store: TenantStore,
    body_bytes: usize,
) -> Result<(Parsed, ResponseWriter), ApiError> {
    ["tools", "text"].iter().try_for_each(|name| fields.limit_bytes(name, MOST_SCHEMA_BYTES))?;
    fields.limit_bytes("metadata", MOST_METADATA_BYTES)?;
    // They are parsed only once they are known to be valid, and so of modest size.
    let repeated = Vec::from_iter(REPEATED.iter().map(|&(name, absent)| match fields.text(name) {
        "null" => (name, absent.to_owned()),
        given => (name, given.to_owned()),
    }));
    let mut chat = ChatBuilder::default();
    let (earlier, earlier_bytes) = earlier_turns(fields, &store, body_bytes)?;
    let mut turns = Turn::joined(earlier.into_iter().chain(input::read(fields)?), &[Role::Assistant]);
    // Before the instructions join them: those hold for one response only.
    let to_store = fields.take("store", "true or false")?.unwrap_or(true);
    let to_store = to_store.then(|| Conversation::new(store, &turns));
    if let Some(text) = fields.take::<String>("instructions", "a string")?.filter(|text| !text.is_empty()) {
        turns.insert(0, Turn::saying(Role::System, vec![Part::Text(text)], "instructions".into()));
    }
    let namespaces = tools::read(fields, &mut chat)?;
    let encodes_reasoning = includes_opaque_reasoning(fields)?;
    read_options(fields, &mut chat)?;
    let max_tokens = max_tokens(fields, "max_output_tokens")?;
    let generation = Generation { sampling: sampling(fields)?, max_tokens, ..Generation::default() };
    let mut parsed = chat.finish(fields, ("input", turns), generation)?;
    parsed.extra_bytes = earlier_bytes + to_store.as_ref().map_or(0, Conversation::bytes);
    fields.finish()?;

    let mut common = json!({"object": "response", "created_at": unix_seconds()});
    for (name, json) in repeated {
        common[name] = serde_json::from_str::<Value>(&json)
            .map_err(|error| fields.invalid(name, format_args!("cannot be read: {error}")))?;
    }
    Ok((parsed, ResponseWriter { common, namespaces, encodes_reasoning, to_store, events_sent: 0 }))
}

fn includes_opaque_reasoning(fields: &mut Fields) -> Result<bool, ApiError> {
    const OPAQUE: &str = "reasoning.encrypted_content";
    fields.limit_bytes("include", MOST_METADATA_BYTES)?;
    let included: Vec<String> = fields.take("include", "a list of strings")?.unwrap_or_default();
    match included.iter().position(|name| name != OPAQUE) {
        Some(index) => Err(fields.invalid(
            &format!("include[{index}]"),
            format_args!("is not supported: this server can include only `{OPAQUE}`"),
        )),
        None => Ok(!included.is_empty()),
    }
}

fn read_options(fields: &mut Fields, chat: &mut ChatBuilder) -> Result<(), ApiError> {
    fields.object("reasoning", |reasoning| {
        reasoning.ignore_if("context", r#""auto""#);
        reasoning.ignore_if("mode", r#""standard""#);
        for name in ["summary", "generate_summary"] {
            reasoning.ignore_if(name, r#""auto""#);
            reasoning
                .refuse(name, "must be `auto`: this server gives the reasoning itself, and no summary")?;
        }
        chat.read_effort_up_to_max(reasoning)
    })?;
    fields.object("text", |text| {
        text.ignore_if("verbosity", r#""medium""#);
        text.object("format", |format| chat.read_flat_format(format, false))
    })?;
    fields.object("stream_options", |options| options.flag("include_obfuscation"))?;
    fields.take::<BTreeMap<String, String>>("metadata", "an object of strings")?;
    fields.ignore(HARMLESS);
    LACKING.iter().try_for_each(|(name, neutral, complaint)| {
        fields.ignore_if(name, neutral);
        fields.refuse(name, complaint)
    })
}

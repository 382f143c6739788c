//! Validates a chat or completion request.

mod chat;
mod content;
mod messages;
mod sampling;

use std::num::NonZeroUsize;

use numaserve_protocol::{ChatOptions, Generation, Prompt, Text};
use serde_json::value::RawValue;

use super::Route;
use crate::api::fields::Fields;
use crate::error::ApiError;
pub(crate) use chat::{MOST_SCHEMA_BYTES, MOST_TOOLS};
use content::Gallery;
pub(crate) use messages::MOST_MESSAGES;

const MOST_TOKEN_IDS: usize = 1 << 20;
const MOST_CHOICES: usize = 16;
const MOST_TOP_LOGPROBS: usize = 20;

const HARMLESS: &[&str] = &[
    "user",
    "metadata",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_retention",
    "prediction",
    "cache_control",
    "parallel_tool_calls",
];

/// Features that we lack, or that a route does, each with a value that does not ask for it.
const NEUTRAL: &[(&str, &str)] = &[
    ("best_of", "1"),
    ("echo", "false"),
    ("store", "false"),
    ("cache_prompt", "true"),
    ("timings_per_token", "false"),
    ("top_logprobs", "0"),
    ("suffix", r#""""#),
    ("verbosity", r#""medium""#),
    ("functions", "[]"),
    ("tools", "[]"),
    ("tool_choice", r#""none""#),
    ("tool_choice", r#""auto""#),
    ("modalities", r#"["text"]"#),
    ("response_format", r#"{"type":"text"}"#),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Delivery {
    Whole,
    Streamed { include_usage: bool },
}

#[derive(Debug)]
pub(super) struct Request {
    pub model: Option<String>,
    pub delivery: Delivery,
    /// What each answer's text begins with.
    pub echo: String,
    pub generation: Generation,
}

pub(super) fn parse(route: Route, body: &[u8]) -> Result<Request, ApiError> {
    let fields = &mut Fields::of_body(body)?;
    let gallery = Gallery::default();
    let (prompt, chat) = match route {
        Route::Chat => (Prompt::Chat(messages::read(fields, &gallery)?), chat::read(fields)?),
        Route::Completion => (Prompt::Raw(raw_prompt(fields)?), ChatOptions::default()),
    };
    let mut limit = |name| fields.take::<NonZeroUsize>(name, "a whole number of at least 1");
    let max_tokens = limit("max_completion_tokens")?.or(limit("max_tokens")?).map(NonZeroUsize::get);
    let generation = Generation {
        prompt,
        chat,
        max_tokens,
        n: fields.number("n", 1..=MOST_CHOICES)?,
        top_logprobs: top_logprobs(route, fields)?,
        sampling: sampling::read(fields)?,
        stop: sampling::stops(fields)?,
        tokenized: None,
        cache_scope: String::new(),
        images: gallery.into_images(),
    };
    let echo = match (&generation.prompt, generation.top_logprobs) {
        (Prompt::Raw(Text::String(text)), None) if fields.flag("echo")? => text.clone(),
        _ => String::new(),
    };
    let request =
        Request { model: fields.take("model", "a string")?, delivery: delivery(fields)?, echo, generation };
    fields.ignore(HARMLESS);
    NEUTRAL.iter().for_each(|(name, value)| fields.ignore_if(name, value));
    fields.refuse("echo", "works only with a `prompt` that is a string, and without `logprobs`")?;
    fields.refuse("functions", "is not supported by this server; use `tools`")?;
    fields.finish()?;
    Ok(request)
}

fn top_logprobs(route: Route, fields: &mut Fields) -> Result<Option<usize>, ApiError> {
    fields.ignore_if("logprobs", "false");
    if route == Route::Completion {
        return fields.number("logprobs", 0..=MOST_TOP_LOGPROBS);
    }
    match (fields.flag("logprobs")?, fields.number("top_logprobs", 0..=MOST_TOP_LOGPROBS)?.unwrap_or(0)) {
        (false, 1..) => Err(fields.invalid("top_logprobs", "needs `logprobs` to be true")),
        (is_wanted, count) => Ok(is_wanted.then_some(count)),
    }
}

fn raw_prompt(fields: &mut Fields) -> Result<Text, ApiError> {
    const EXPECTED: &str = "one string or one list of token ids";
    let json = fields.require::<&RawValue>("prompt", EXPECTED)?.get();
    // Some clients wrap even a single prompt in a list.
    let text = serde_json::from_str(json)
        .map(Text::String)
        .or_else(|_| serde_json::from_str(json).map(Text::Tokens))
        .or_else(|_| serde_json::from_str(json).map(|[text]: [String; 1]| Text::String(text)))
        .or_else(|_| serde_json::from_str(json).map(|[tokens]: [Vec<i32>; 1]| Text::Tokens(tokens)))
        .map_err(|_| {
            fields.invalid(
                "prompt",
                format_args!("must be {EXPECTED}; send several prompts as several requests"),
            )
        })?;
    match text {
        Text::Tokens(ids) if ids.len() > MOST_TOKEN_IDS => Err(fields.invalid(
            "prompt",
            format_args!("has {} token ids, over the limit of {MOST_TOKEN_IDS}", ids.len()),
        )),
        text => Ok(text),
    }
}

fn delivery(fields: &mut Fields) -> Result<Delivery, ApiError> {
    let options = |options: &mut Fields| {
        options.ignore(&["include_obfuscation"]);
        options.flag("include_usage")
    };
    let include_usage = fields.object("stream_options", options)?.unwrap_or(false);
    Ok(if fields.flag("stream")? { Delivery::Streamed { include_usage } } else { Delivery::Whole })
}

#[cfg(test)]
mod tests;

//! Reads a chat or completion request.

mod chat;
mod messages;

use numaserve_protocol::{Generation, Request, Text};
use serde_json::value::RawValue;

use super::Route;
use crate::api::fields::Fields;
use crate::api::generation::{max_tokens, sampling, stops};
use crate::api::intake::Parsed;
use crate::api::unix_seconds;
use crate::error::ApiError;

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

/// Fields that this server or one of its routes does not support, each with the value that is accepted.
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

/// What a request says of its reply's form.
#[derive(Debug)]
pub(super) struct ReplyOptions {
    pub route: Route,
    pub created: u64,
    /// What each answer's text begins with.
    pub echo: String,
    pub includes_usage: bool,
}

pub(super) fn read(route: Route, fields: &mut Fields) -> Result<(Parsed, ReplyOptions), ApiError> {
    let generation = Generation {
        max_tokens: max_tokens(fields, "max_completion_tokens")?.or(max_tokens(fields, "max_tokens")?),
        answers: fields.number("n", 1..=MOST_CHOICES)?.unwrap_or(1),
        top_logprobs: top_logprobs(route, fields)?,
        sampling: sampling(fields)?,
        stop: stops(fields, "stop")?,
    };
    let parsed = match route {
        Route::Chat => chat::read(fields, generation)?,
        Route::Completion => {
            let request = Request::Complete(raw_prompt(fields)?, generation);
            Parsed { is_streamed: fields.flag("stream")?, ..request.into() }
        }
    };
    let echo = match &parsed.request {
        Request::Complete(Text::String(text), Generation { top_logprobs: None, .. })
            if fields.flag("echo")? =>
        {
            text.clone()
        }
        _ => String::new(),
    };
    let stream_options = |options: &mut Fields| {
        options.ignore(&["include_obfuscation"]);
        options.flag("include_usage")
    };
    let includes_usage = fields.object("stream_options", stream_options)?.unwrap_or(false);
    fields.ignore(HARMLESS);
    NEUTRAL.iter().for_each(|(name, value)| fields.ignore_if(name, value));
    fields.refuse("echo", "works only with a `prompt` that is a string, and without `logprobs`")?;
    fields.refuse("functions", "is not supported by this server; use `tools`")?;
    Ok((parsed, ReplyOptions { route, created: unix_seconds(), echo, includes_usage }))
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
    const ADVICE: &str = "send several prompts as several requests";
    let json = fields.require::<&RawValue>("prompt", EXPECTED)?.get();
    // Some clients wrap even a single prompt in a list.
    let text = serde_json::from_str(json)
        .map(Text::String)
        .or_else(|_| serde_json::from_str(json).map(Text::Tokens))
        .or_else(|_| serde_json::from_str(json).map(|[text]: [String; 1]| Text::String(text)))
        .or_else(|_| serde_json::from_str(json).map(|[tokens]: [Vec<i32>; 1]| Text::Tokens(tokens)))
        .map_err(|_| fields.invalid("prompt", format_args!("must be {EXPECTED}; {ADVICE}")))?;
    if let Text::Tokens(ids) = &text {
        fields.limit("prompt", ids.len(), "token ids", MOST_TOKEN_IDS)?;
    }
    Ok(text)
}

#[cfg(test)]
mod tests;

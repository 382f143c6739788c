//! Validates a chat or completion request.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;

use numaserve_protocol::{Generation, Message, Prompt, Sampling, Text};
use serde_json::value::RawValue;

use super::Route;
use super::fields::{Fields, shortened};
use crate::error::ApiError;

const MOST_MESSAGES: usize = 10_000;
const MOST_TOKEN_IDS: usize = 1 << 20;
const MOST_BIASES: usize = 1 << 16;
const MOST_STOPS: usize = 16;
const MOST_STOP_BYTES: usize = 256;

const HARMLESS: &[&str] = &[
    "user",
    "metadata",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_retention",
    "parallel_tool_calls",
];

/// Features that we lack, each with a value that does not ask for it.
const NEUTRAL: &[(&str, &str)] = &[
    ("n", "1"),
    ("best_of", "1"),
    ("echo", "false"),
    ("store", "false"),
    ("logprobs", "false"),
    ("top_logprobs", "0"),
    ("suffix", r#""""#),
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
    pub generation: Generation,
}

pub(super) fn parse(route: Route, body: &[u8]) -> Result<Request, ApiError> {
    let fields = &mut Fields::of_body(body)?;
    let prompt = match route {
        Route::Chat => Prompt::Chat(messages(fields)?),
        Route::Completion => Prompt::Raw(raw_prompt(fields)?),
    };
    let mut limit = |name| fields.take::<NonZeroUsize>(name, "a whole number of at least 1");
    let max_tokens = limit("max_completion_tokens")?.or(limit("max_tokens")?).map(NonZeroUsize::get);
    let generation = Generation {
        prompt,
        max_tokens,
        sampling: sampling(fields)?,
        stop: stops(fields)?,
        tokenized: None,
        cache_scope: String::new(),
    };
    let request =
        Request { model: fields.take("model", "a string")?, delivery: delivery(fields)?, generation };
    fields.ignore(HARMLESS);
    NEUTRAL.iter().for_each(|(name, value)| fields.ignore_if(name, value));
    fields.finish()?;
    Ok(request)
}

fn messages(fields: &mut Fields) -> Result<Vec<Message>, ApiError> {
    let list: Vec<&RawValue> = fields.require("messages", "a list of messages")?;
    if !(1..=MOST_MESSAGES).contains(&list.len()) {
        return Err(fields.invalid(
            "messages",
            format_args!("must hold 1 to {MOST_MESSAGES} messages, not {}", list.len()),
        ));
    }
    list.into_iter().enumerate().map(|(index, value)| message(&format!("messages[{index}]"), value)).collect()
}

fn message(path: &str, value: &RawValue) -> Result<Message, ApiError> {
    let fields = &mut Fields::of_value(path, value)?;
    let role = fields.require("role", "`system`, `developer`, `user` or `assistant`")?;
    fields.ignore(&["annotations", "parsed"]);
    fields.ignore_if("tool_calls", "[]");
    let (name, content) = (fields.take("name", "a string")?, content(fields));
    // What we cannot take, such as tool calls, explains a missing content too.
    fields.finish()?;
    Ok(Message { role, content: content?, name })
}

fn content(message: &mut Fields) -> Result<String, ApiError> {
    const EXPECTED: &str = "a string or a list of text parts";
    let value: &RawValue = message.require("content", EXPECTED)?;
    let Ok(parts) = serde_json::from_str::<Vec<&RawValue>>(value.get()) else {
        return serde_json::from_str(value.get()).map_err(|error| {
            message.invalid("content", format_args!("must be {EXPECTED} ({})", shortened(&error.to_string())))
        });
    };
    let text_of = |(index, part)| {
        let fields = &mut Fields::of_value(&format!("{}[{index}]", message.path("content")), part)?;
        if fields.require::<String>("type", "`text`")? != "text" {
            return Err(fields.invalid("type", "must be `text`: this server takes no other kind of content"));
        }
        let text: String = fields.require("text", "a string")?;
        fields.ignore(&["cache_control"]);
        fields.finish().map(|()| text)
    };
    Ok(parts.into_iter().enumerate().map(text_of).collect::<Result<Vec<_>, _>>()?.join("\n"))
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

fn sampling(fields: &mut Fields) -> Result<Sampling, ApiError> {
    const BIASES: &str = "an object that maps token ids to numbers from -100 to 100";
    let logit_bias: BTreeMap<String, f32> = fields.take("logit_bias", BIASES)?.unwrap_or_default();
    if logit_bias.len() > MOST_BIASES {
        return Err(fields.invalid(
            "logit_bias",
            format_args!("has {} entries, over the limit of {MOST_BIASES}", logit_bias.len()),
        ));
    }
    if logit_bias.iter().any(|(id, bias)| id.parse::<u32>().is_err() || bias.abs() > 100.0) {
        return Err(fields.invalid("logit_bias", format_args!("must be {BIASES}")));
    }
    Ok(Sampling {
        temperature: fields.number("temperature", 0.0..=2.0)?,
        // Other servers' clients turn it off with -1.
        top_k: fields.take::<i64>("top_k", "a whole number")?.map(|count| count.try_into().unwrap_or(0)),
        top_p: fields.number("top_p", 0.0..=1.0)?,
        min_p: fields.number("min_p", 0.0..=1.0)?,
        repeat_penalty: fields.number("repeat_penalty", 0.1..=10.0)?,
        seed: fields.take("seed", "a whole number of at most 64 bits")?,
        frequency_penalty: fields.number("frequency_penalty", -2.0..=2.0)?.unwrap_or(0.0),
        presence_penalty: fields.number("presence_penalty", -2.0..=2.0)?.unwrap_or(0.0),
        logit_bias,
        ignore_eos: fields.flag("ignore_eos")?,
    })
}

fn stops(fields: &mut Fields) -> Result<Vec<String>, ApiError> {
    let expected =
        format!("a string, or a list of at most {MOST_STOPS}, each of 1 to {MOST_STOP_BYTES} bytes");
    let Some(value) = fields.take::<&RawValue>("stop", &expected)? else { return Ok(Vec::new()) };
    let stops = serde_json::from_str(value.get())
        .map(|stop| vec![stop])
        .or_else(|_| serde_json::from_str(value.get()));
    let fit = |stops: &Vec<String>| {
        stops.len() <= MOST_STOPS && stops.iter().all(|stop| (1..=MOST_STOP_BYTES).contains(&stop.len()))
    };
    stops.ok().filter(fit).ok_or_else(|| fields.invalid("stop", format_args!("must be {expected}")))
}

fn delivery(fields: &mut Fields) -> Result<Delivery, ApiError> {
    let mut include_usage = false;
    if let Some(value) = fields.take("stream_options", "an object")? {
        let options = &mut Fields::of_value("stream_options", value)?;
        include_usage = options.flag("include_usage")?;
        options.ignore(&["include_obfuscation"]);
        options.finish()?;
    }
    Ok(if fields.flag("stream")? { Delivery::Streamed { include_usage } } else { Delivery::Whole })
}

#[cfg(test)]
mod tests {
    use numaserve_protocol::Role;

    use super::*;

    fn chat(extra: &str) -> Result<Request, ApiError> {
        parse(
            Route::Chat,
            format!(r#"{{"messages": [{{"role": "user", "content": "hi"}}], {extra}}}"#).as_bytes(),
        )
    }

    #[test]
    fn the_forms_that_clients_send_mean_the_same() {
        let plain = chat(r#""max_tokens": 5, "stop": ["x"]"#).unwrap().generation;
        let dressed = "\u{feff}{\"messages\": [{\"role\": \"user\", \"content\": [{\"type\": \"text\", \"text\": \"hi\"}],\r\n\
            \"tool_calls\": null}], \"max_completion_tokens\": 5, \"stop\": \"x\", \"n\": 1, \"user\": \"u\", \
            \"temperature\": null, \"tools\": [ ], \"response_format\": {\"type\": \"text\"}, \"audio\": null}";
        assert_eq!(parse(Route::Chat, dressed.as_bytes()).unwrap().generation, plain);
        assert_eq!(
            plain.prompt,
            Prompt::Chat(vec![Message { role: Role::User, content: "hi".into(), name: None }])
        );
        for (json, text) in [(r#"["a"]"#, Text::String("a".into())), ("[[1, 2]]", Text::Tokens(vec![1, 2]))] {
            let request = parse(Route::Completion, format!(r#"{{"prompt": {json}}}"#).as_bytes()).unwrap();
            assert_eq!(request.generation.prompt, Prompt::Raw(text));
        }
    }

    #[test]
    fn what_cannot_be_honoured_is_refused_by_name() {
        for (extra, param) in [
            (r#""temperature": 2.5"#, "temperature"),
            (r#""top_p": "high""#, "top_p"),
            (r#""min_p": 1e60"#, "min_p"),
            (r#""max_tokens": 0"#, "max_tokens"),
            (r#""stop": [""]"#, "stop"),
            (r#""logit_bias": {"cat": 1}"#, "logit_bias"),
            (r#""n": 2"#, "n"),
            (r#""tools": [{"type": "function"}]"#, "tools"),
            (r#""response_format": {"type": "json_object"}"#, "response_format"),
            (r#""temprature": 0"#, "temprature"),
            (r#""stream_options": {"include_usage": 1}"#, "stream_options.include_usage"),
            (r#""messages": []"#, "messages"),
            (r#""messages": [{"role": "robot", "content": ""}]"#, "messages[0].role"),
            (r#""messages": [{"role": "user"}]"#, "messages[0].content"),
            (r#""messages": [{"role": "assistant", "tool_calls": [{}]}]"#, "messages[0].tool_calls"),
            (
                r#""messages": [{"role": "user", "content": [{"type": "image_url"}]}]"#,
                "messages[0].content[0].type",
            ),
        ] {
            let error = chat(extra).unwrap_err();
            assert_eq!((error.status.as_u16(), error.detail.param.as_deref()), (400, Some(param)), "{extra}");
            assert!(error.detail.message.starts_with(&format!("`{param}`")), "{}", error.detail.message);
        }
    }

    #[test]
    fn deep_nesting_overflows_no_stack() {
        let nested = format!("{}{}", "[".repeat(500_000), "]".repeat(500_000));
        for name in ["stop", "messages", "tools", "logit_bias"] {
            assert_eq!(chat(&format!(r#""{name}": {nested}"#)).unwrap_err().status.as_u16(), 400);
        }
    }
}

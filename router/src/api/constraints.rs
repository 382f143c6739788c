//! Fields that constrain an answer or add to its prompt. An answer that passed over one would look right and not be.

use super::fields::Fields;
use crate::error::ApiError;

const USE_SCHEMA: &str = "give a chat a JSON schema, which may have an `enum` or a `pattern`, as `response_format` \
                          (OpenAI), `text.format` (Responses), `output_config.format` (Messages) or `format` (Ollama)";
const LEAVE_OUT: &str = "leave it out";

/// The advice, and the fields that it is for.
const CONSTRAINTS: &[(&str, &[&str])] = &[
    (
        USE_SCHEMA,
        &["grammar", "guided_grammar", "guided_regex", "guided_choice", "guided_json", "regex", "ebnf"],
    ),
    (
        USE_SCHEMA,
        &[
            "json_schema",
            "format",
            "response_format",
            "output_format",
            "structured_outputs",
            "structural_tag",
        ],
    ),
    ("use `logit_bias`", &["bad_words", "allowed_token_ids"]),
    ("give their text as `stop`", &["stop_token_ids"]),
    ("give a chat `tools` and `tool_choice`", &["functions", "function_call", "tools", "tool_choice"]),
    ("it is for completions", &["echo", "suffix"]),
    ("ask once for each answer", &["n", "best_of"]),
    (
        "put it into the messages or the prompt",
        &["system", "instructions", "documents", "images", "prompt", "messages", "context"],
    ),
    ("use /infill", &["input_prefix", "input_suffix", "input_extra"]),
    (LEAVE_OUT, &["system_prompt", "image_data", "prompt_embeds"]),
    (LEAVE_OUT, &["min_tokens", "audio", "modalities", "lora", "template", "chat_template"]),
    (LEAVE_OUT, &["add_generation_prompt", "continue_final_message"]),
];

/// Besides those that are empty, the values that ask for nothing.
const NEUTRAL: &[(&str, &str)] = &[
    ("n", "1"),
    ("best_of", "1"),
    ("tool_choice", r#""none""#),
    ("tool_choice", r#""auto""#),
    ("function_call", r#""none""#),
    ("function_call", r#""auto""#),
    ("modalities", r#"["text"]"#),
    ("response_format", r#"{"type":"text"}"#),
    ("add_generation_prompt", "true"),
];

/// Refuses any that the dialect has not read.
pub(super) fn refuse_unread(fields: &mut Fields) -> Result<(), ApiError> {
    NEUTRAL.iter().for_each(|(name, value)| fields.ignore_if(name, value));
    for (advice, name) in
        CONSTRAINTS.iter().flat_map(|(advice, names)| names.iter().map(move |name| (advice, name)))
    {
        // The one field that asks for something by being false.
        if *name != "add_generation_prompt" {
            [r#""""#, "[]", "{}", "false", "0"].iter().for_each(|empty| fields.ignore_if(name, empty));
        }
        if fields.text(name) != "null" {
            return fields.refuse(name, &format!("is not supported here; {advice}"));
        }
    }
    Ok(())
}

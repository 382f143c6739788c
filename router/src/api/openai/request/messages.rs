//! A chat's messages.

use numaserve_protocol::{FunctionCall, Message, Role, ToolCall};
use serde_json::value::RawValue;

use super::Fields;
use super::chat::{MOST_TOOLS, of_type_function};
use super::content::Gallery;
use crate::api::fields::shortened;
use crate::api::hazards::hazard_in;
use crate::error::ApiError;

pub(crate) const MOST_MESSAGES: usize = 10_000;
/// The older form of a call has no id of its own.
const LEGACY_CALL_ID: &str = "function0";

pub(super) fn read(fields: &mut Fields, gallery: &Gallery) -> Result<Vec<Message>, ApiError> {
    let messages = fields.list("messages", 1..=MOST_MESSAGES, |fields| message(fields, gallery))?;
    let messages =
        messages.ok_or_else(|| fields.invalid("messages", "is missing: give a list of messages"))?;
    // Templates drop a result that answers no call.
    let mut calls = &[][..];
    for (index, message) in messages.iter().enumerate() {
        if message.role != Role::Tool {
            calls = &message.tool_calls;
        } else if calls.iter().all(|call| Some(&call.id) != message.tool_call_id.as_ref()) {
            let complaint = "must be the id of a call in the assistant's message that it follows";
            return Err(fields.invalid(&format!("messages[{index}].tool_call_id"), complaint));
        }
    }
    Ok(messages)
}

fn message(fields: &mut Fields, gallery: &Gallery) -> Result<Message, ApiError> {
    let role = fields.require("role", "`system`, `developer`, `user`, `assistant` or `tool`")?;
    let mut message = Message { role, name: fields.take("name", "a string")?, ..Message::default() };
    let mut content = gallery.content(fields)?;
    if role == Role::Assistant {
        message.tool_calls = fields.list("tool_calls", 0..=MOST_TOOLS, call)?.unwrap_or_default();
        let legacy = fields.object("function_call", function_call)?;
        message.tool_calls.extend(legacy.map(|function| ToolCall { id: LEGACY_CALL_ID.into(), function }));
        let mut text = |name| fields.take::<String>(name, "a string");
        message.reasoning_content = text("reasoning_content")?.or(text("reasoning")?);
        let has_more = !message.tool_calls.is_empty() || message.reasoning_content.is_some();
        let parts = content.into_iter().chain(text("refusal")?);
        content = parts
            .reduce(|a, b| if a.is_empty() { b } else { format!("{a}\n{b}") })
            .or(has_more.then(String::new));
    } else if role == Role::Tool {
        message.tool_call_id =
            Some(fields.take("tool_call_id", "a string")?.unwrap_or(LEGACY_CALL_ID.into()));
    }
    fields.ignore(&["annotations", "parsed", "cache_control"]);
    fields.ignore_if("tool_calls", "[]");
    let content =
        content.ok_or_else(|| fields.invalid("content", "is missing: give a string or a list of parts"))?;
    Ok(Message { content, ..message })
}

fn call(fields: &mut Fields) -> Result<ToolCall, ApiError> {
    fields.ignore(&["index"]);
    Ok(ToolCall { function: of_type_function(fields, function_call)?, id: fields.require("id", "a string")? })
}

fn function_call(fields: &mut Fields) -> Result<FunctionCall, ApiError> {
    const EXPECTED: &str = "a string that holds a JSON object";
    fields.ignore(&["parsed_arguments"]);
    let name = fields.require("name", "a string")?;
    let given = fields.require::<&RawValue>("arguments", EXPECTED)?.get();
    let arguments: String = serde_json::from_str(given).unwrap_or_else(|_| given.into());
    let arguments = Some(arguments.trim()).filter(|text| !text.is_empty()).unwrap_or("{}");
    let problem = if let Some(hazard) = hazard_in(arguments.as_bytes()) {
        hazard
    } else if let Err(error) = serde_json::from_str::<&RawValue>(arguments) {
        error.to_string()
    } else if !arguments.starts_with('{') {
        format!("it is {}", shortened(arguments))
    } else {
        return Ok(FunctionCall { name, arguments: arguments.into() });
    };
    Err(fields
        .invalid("arguments", format_args!("must be {EXPECTED} ({problem}); mend the call or leave it out")))
}

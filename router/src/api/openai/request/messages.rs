//! A chat's messages.

use numaserve_protocol::{FunctionCall, Role};
use serde_json::value::RawValue;

use crate::api::chat::{Call, Image, MOST_MESSAGES, MOST_TOOLS, Part, Turn, refuse_low_detail};
use crate::api::fields::Fields;
use crate::error::ApiError;

/// The older form of a call has no id of its own.
const LEGACY_CALL_ID: &str = "function0";
const CONTENT: &str = "a string or a list of parts";

pub(super) fn read(fields: &mut Fields) -> Result<Vec<Turn>, ApiError> {
    let turns = fields.list("messages", 1..=MOST_MESSAGES, message)?;
    fields.present("messages", "a list of messages", turns)
}

fn message(fields: &mut Fields) -> Result<Turn, ApiError> {
    let role = fields.require("role", "`system`, `developer`, `user`, `assistant` or `tool`")?;
    let mut turn = Turn { role, name: fields.take("name", "a string")?, ..Turn::default() };
    let mut content = match fields.is_list("content") {
        true => fields.list("content", 0..=MOST_MESSAGES, part)?,
        false => fields.take("content", CONTENT)?.map(|text| vec![Part::Text(text)]),
    };
    if role == Role::Assistant {
        turn.origin = fields.path("tool_calls");
        turn.calls = fields.list("tool_calls", 0..=MOST_TOOLS, call)?.unwrap_or_default();
        turn.calls.extend(fields.object("function_call", function_call)?);
        let mut text = |name| fields.take::<String>(name, "a string");
        turn.reasoning = text("reasoning_content")?.or(text("reasoning")?);
        if let Some(refusal) = text("refusal")? {
            let parts = content.get_or_insert_default();
            if matches!(&parts[..], [Part::Text(text)] if text.is_empty()) {
                parts.clear();
            }
            parts.push(Part::Text(refusal));
        } else if !turn.calls.is_empty() || turn.reasoning.is_some() {
            content.get_or_insert_default();
        }
    } else if role == Role::Tool {
        turn.origin = fields.path("tool_call_id");
        turn.call_id = Some(fields.take("tool_call_id", "a string")?.unwrap_or(LEGACY_CALL_ID.into()));
    }
    fields.ignore(&["annotations", "parsed", "cache_control"]);
    fields.ignore_if("tool_calls", "[]");
    Ok(Turn { content: fields.present("content", CONTENT, content)?, ..turn })
}

fn part(fields: &mut Fields) -> Result<Part, ApiError> {
    const KINDS: &str = "`text` or `image_url`";
    fields.ignore(&["cache_control"]);
    match fields.require::<String>("type", KINDS)?.as_str() {
        kind @ ("text" | "refusal") => fields.require(kind, "a string").map(Part::Text),
        "image_url" => {
            let image = fields.object("image_url", |image| {
                refuse_low_detail(image)?;
                Image::of_url(&image.require::<String>("url", "a data URL")?, image.path("url"))
            })?;
            fields.present("image_url", "an object with a `url`", image).map(Part::Image)
        }
        _ => Err(fields
            .invalid("type", format_args!("must be {KINDS}: this server takes no other kind of content"))),
    }
}

/// Reads `{"type": "function", "function": {...}}`.
pub(super) fn of_type_function<T>(
    fields: &mut Fields,
    read: impl FnOnce(&mut Fields) -> Result<T, ApiError>,
) -> Result<T, ApiError> {
    if fields.take::<String>("type", "`function`")?.is_some_and(|kind| kind != "function") {
        return Err(fields.invalid("type", "must be `function`: this server has no other kind of tool"));
    }
    let function = fields.object("function", read)?;
    fields.present("function", "an object with a `name`", function)
}

fn call(fields: &mut Fields) -> Result<Call, ApiError> {
    fields.ignore(&["index"]);
    let call = of_type_function(fields, function_call)?;
    Ok(Call { id: fields.require("id", "a string")?, ..call })
}

fn function_call(fields: &mut Fields) -> Result<Call, ApiError> {
    fields.ignore(&["parsed_arguments"]);
    let name = fields.require("name", "a string")?;
    // Some clients send the object itself.
    let given = fields.require::<&RawValue>("arguments", Call::ARGUMENTS)?.get();
    let function =
        FunctionCall { name, arguments: serde_json::from_str(given).unwrap_or_else(|_| given.into()) };
    Ok(Call { id: LEGACY_CALL_ID.into(), function, origin: fields.path("arguments") })
}

//! The items of `input`.

use numaserve_protocol::{FunctionCall, Role};

use super::tools::flat_name;
use crate::api::chat::{Call, Image, MOST_MESSAGES, Part, Turn, refuse_low_detail, text_or_list};
use crate::api::fields::Fields;
use crate::api::opaque_reasoning::decode_reasoning;
use crate::error::ApiError;

pub(super) fn read(fields: &mut Fields) -> Result<Vec<Turn>, ApiError> {
    let of_text = |text| Turn::saying(Role::User, vec![Part::Text(text)], "input".into());
    text_or_list(fields, "input", of_text, item)
}

fn item(fields: &mut Fields) -> Result<Turn, ApiError> {
    const KINDS: &str = "`message`, `function_call`, `function_call_output` or `reasoning`";
    fields.ignore(&["id", "status"]);
    fields.ignore_if("caller", r#"{"type":"direct"}"#);
    match fields.take::<String>("type", KINDS)?.as_deref().unwrap_or("message") {
        "message" => message(fields),
        "function_call" => {
            fields.ignore(&["parsed_arguments"]);
            let arguments = fields.require("arguments", Call::ARGUMENTS)?;
            let function = FunctionCall { name: flat_name(fields)?, arguments };
            Ok(Turn::calling(fields.require("call_id", "a string")?, function, fields.path("arguments")))
        }
        "function_call_output" => {
            // The call's id implies them.
            fields.ignore(&["name", "namespace"]);
            let output = text_or_list(fields, "output", Part::Text, part)?;
            Ok(Turn::result(fields.require("call_id", "a string")?, output, fields.path("call_id")))
        }
        "reasoning" => reasoning(fields),
        _ => Err(fields.invalid("type", format_args!("must be {KINDS}: this server takes no other item"))),
    }
}

fn message(fields: &mut Fields) -> Result<Turn, ApiError> {
    const ROLES: &str = "`system`, `developer`, `user` or `assistant`";
    fields.ignore(&["phase"]);
    match fields.require("role", ROLES)? {
        Role::Tool => Err(fields.invalid("role", format_args!("must be {ROLES}"))),
        role => Ok(Turn::saying(role, text_or_list(fields, "content", Part::Text, part)?, fields.here())),
    }
}

fn part(fields: &mut Fields) -> Result<Part, ApiError> {
    const KINDS: &str = "`input_text`, `output_text`, `refusal` or `input_image`";
    fields.ignore(&["annotations", "logprobs", "parsed", "prompt_cache_breakpoint"]);
    match fields.require::<String>("type", KINDS)?.as_str() {
        "input_text" | "output_text" => fields.require::<String>("text", "a string").map(Part::Text),
        "refusal" => fields.require::<String>("refusal", "a string").map(Part::Text),
        "input_image" => {
            fields.refuse("file_id", "is not supported: this server keeps no files; give `image_url`")?;
            refuse_low_detail(fields)?;
            Image::of_url(&fields.require::<String>("image_url", "a data URL")?, fields.here())
                .map(Part::Image)
        }
        _ => Err(fields.invalid("type", format_args!("must be {KINDS}: this server takes no other content"))),
    }
}

/// Its three fields are forms of one text, and the fullest is used.
fn reasoning(fields: &mut Fields) -> Result<Turn, ApiError> {
    let text_of = |part: &mut Fields| {
        part.ignore(&["type"]);
        part.require::<String>("text", "a string")
    };
    let mut joined = |name| {
        let parts = fields.list(name, 0..=MOST_MESSAGES, text_of)?;
        Ok::<_, ApiError>(parts.map(|parts| parts.join("\n")).filter(|text| !text.is_empty()))
    };
    let (content, summary) = (joined("content")?, joined("summary")?);
    let text = match (content, fields.take::<String>("encrypted_content", "a string")?) {
        (Some(content), _) => content,
        (None, Some(opaque)) => decode_reasoning(&opaque).ok_or_else(|| {
            fields.invalid("encrypted_content", "is another server's, and cannot be read; leave it out")
        })?,
        (None, None) => summary.unwrap_or_default(),
    };
    Ok(Turn::reasoning(text, fields.here()))
}

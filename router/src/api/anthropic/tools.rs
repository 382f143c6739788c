//! `tools` and `tool_choice`.

use std::collections::HashSet;

use serde_json::{Value, json};

use crate::api::openai::{Fields, MOST_SCHEMA_BYTES, MOST_TOOLS};
use crate::api::translation::{Tool, Translation, function_named};
use crate::error::ApiError;

/// The model sees a deferred tool only if it is among the `loaded`.
pub(super) fn read(
    fields: &mut Fields,
    loaded: &HashSet<String>,
    chat: &mut Translation,
) -> Result<(), ApiError> {
    fields.limit_bytes("tools", MOST_SCHEMA_BYTES)?;
    let if_shown = |fields: &mut Fields| {
        let is_deferred = fields.flag("defer_loading")?;
        Ok(Some(tool(fields)?).filter(|tool| !is_deferred || loaded.contains(&tool.name)))
    };
    chat.set_tools(fields.list("tools", 0..=MOST_TOOLS, if_shown)?.into_iter().flatten().flatten());
    fields.object("tool_choice", |choice| read_choice(choice, chat)).map(drop)
}

fn tool(fields: &mut Fields) -> Result<Tool, ApiError> {
    fields.ignore_if("type", r#""custom""#);
    fields.refuse("type", "must be `custom`: this server has no tools of its own")?;
    // Arguments are always streamed as they are written.
    fields.ignore(&["cache_control", "eager_input_streaming"]);
    let mut tool = Tool::read(fields, "input_schema")?;
    for example in fields.take::<Vec<Value>>("input_examples", "a list of objects")?.unwrap_or_default() {
        tool.description += &format!("\nExample input: {example}");
    }
    Ok(tool)
}

fn read_choice(fields: &mut Fields, chat: &mut Translation) -> Result<(), ApiError> {
    const KINDS: &str = "`auto`, `any`, `tool` or `none`";
    let choice = match fields.require::<String>("type", KINDS)?.as_str() {
        kind @ ("auto" | "none") => json!(kind),
        "any" => json!("required"),
        "tool" => function_named(&fields.require::<String>("name", "a string")?),
        _ => return Err(fields.invalid("type", format_args!("must be {KINDS}"))),
    };
    chat.set("tool_choice", choice, "tool_choice");
    chat.set("parallel_tool_calls", !fields.flag("disable_parallel_tool_use")?, "tool_choice");
    Ok(())
}

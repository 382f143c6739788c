//! `tools` and `tool_choice`. A chat has no namespaces, so a function in one is called `namespace.name`.

use std::collections::HashMap;

use numaserve_protocol::ToolChoice;
use serde_json::{Value, json};

use crate::api::openai::{Fields, MOST_TOOLS};
use crate::api::translation::{Tool, Translation, function_named};
use crate::error::ApiError;

/// It is repeated in the name of each of its functions.
const MOST_NAMESPACE_BYTES: usize = 128;

/// By the name that the model knows, the namespace and the name that the client does.
pub(super) type Namespaces = HashMap<String, (String, String)>;

pub(super) fn read(fields: &mut Fields, chat: &mut Translation) -> Result<Namespaces, ApiError> {
    let (mut tools, mut namespaces) = (Vec::new(), Namespaces::new());
    for (namespace, functions) in fields.list("tools", 0..=MOST_TOOLS, group)?.unwrap_or_default() {
        for mut tool in functions {
            if let Some(namespace) = &namespace {
                let flat = flattened(namespace, &tool.name);
                namespaces.insert(flat.clone(), (namespace.clone(), std::mem::replace(&mut tool.name, flat)));
            }
            tools.push(tool);
        }
    }
    chat.set_tools(tools);
    chat.rename(fields, "parallel_tool_calls", "parallel_tool_calls")?;
    if fields.is_object("tool_choice") {
        chat.set("tool_choice", fields.object("tool_choice", narrowed_choice)?, "tool_choice");
    } else {
        chat.rename(fields, "tool_choice", "tool_choice")?;
    }
    Ok(namespaces)
}

fn flattened(namespace: &str, name: &str) -> String {
    format!("{namespace}.{name}")
}

/// Reads `name` and `namespace`.
pub(super) fn flat_name(fields: &mut Fields) -> Result<String, ApiError> {
    let name: String = fields.require("name", "a string")?;
    Ok(match fields.take::<String>("namespace", "a string")? {
        Some(namespace) => flattened(&namespace, &name),
        None => name,
    })
}

/// A namespace's functions, or one that has none.
fn group(fields: &mut Fields) -> Result<(Option<String>, Vec<Tool>), ApiError> {
    if fields.text("type") != r#""namespace""# {
        return Ok((None, vec![function(fields)?]));
    }
    fields.ignore(&["type"]);
    fields.limit_bytes("name", MOST_NAMESPACE_BYTES)?;
    let name: String = fields.require("name", "a string")?;
    let mut functions = fields.list("tools", 0..=MOST_TOOLS, function)?.unwrap_or_default();
    let about = fields.take::<String>("description", "a string")?.filter(|about| !about.is_empty());
    // Once is enough, and keeps the prompt short.
    if let Some((first, about)) = functions.first_mut().zip(about) {
        first.description += &format!("\n\nAbout all `{name}` tools: {about}");
    }
    Ok((Some(name), functions))
}

fn function(fields: &mut Fields) -> Result<Tool, ApiError> {
    require_function(fields)?;
    fields.ignore_if("defer_loading", "false");
    Tool::read(fields, "parameters")
}

fn require_function(fields: &mut Fields) -> Result<(), ApiError> {
    let complaint = match fields.require::<String>("type", "`function`")?.as_str() {
        "function" => return Ok(()),
        "web_search" => {
            "must be `function`: this server cannot search; in Codex, set `web_search = \"disabled\"`"
        }
        _ => "must be `function`: this server has no other kind of tool",
    };
    Err(fields.invalid("type", complaint))
}

fn narrowed_choice(fields: &mut Fields) -> Result<Value, ApiError> {
    let named = |fields: &mut Fields| {
        require_function(fields)?;
        Ok(function_named(&flat_name(fields)?))
    };
    if fields.text("type") != r#""allowed_tools""# {
        return named(fields);
    }
    fields.ignore(&["type"]);
    let mode: ToolChoice = fields.require("mode", "`auto` or `required`")?;
    let tools = fields.list("tools", 1..=MOST_TOOLS, named)?;
    let tools = tools.ok_or_else(|| fields.invalid("tools", "is missing: give a list of functions"))?;
    Ok(json!({"allowed_tools": {"mode": mode, "tools": tools}}))
}

//! `tools` and `tool_choice`. A chat has no namespaces, so a function in one is called `namespace.name`.

use std::collections::HashMap;

use crate::api::chat::{ChatBuilder, Choice, DeclaredTool, MOST_TOOLS};
use crate::api::fields::Fields;
use crate::error::ApiError;

/// It is repeated in the name of each of its functions.
const MOST_NAMESPACE_BYTES: usize = 128;

/// By the name that the model knows, the namespace and the name that the client does.
pub(super) type Namespaces = HashMap<String, (String, String)>;

pub(super) fn read(fields: &mut Fields, chat: &mut ChatBuilder) -> Result<Namespaces, ApiError> {
    let (mut tools, mut namespaces) = (Vec::new(), Namespaces::new());
    for (namespace, functions) in fields.list("tools", 0..=MOST_TOOLS, group)?.unwrap_or_default() {
        for mut tool in functions {
            if let Some(namespace) = &namespace {
                let flat = flattened(namespace, &tool.function.name);
                let own = std::mem::replace(&mut tool.function.name, flat.clone());
                namespaces.insert(flat, (namespace.clone(), own));
            }
            tools.push(tool);
        }
    }
    chat.set_tools(tools, Choice::read(fields, narrowed_choice)?)?;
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
fn group(fields: &mut Fields) -> Result<(Option<String>, Vec<DeclaredTool>), ApiError> {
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
        first.function.description += &format!("\n\nAbout all `{name}` tools: {about}");
    }
    Ok((Some(name), functions))
}

fn function(fields: &mut Fields) -> Result<DeclaredTool, ApiError> {
    require_function(fields)?;
    fields.ignore_if("defer_loading", "false");
    fields.ignore_if("allowed_callers", r#"["direct"]"#);
    DeclaredTool::read(fields, "parameters")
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

fn function_name(fields: &mut Fields) -> Result<String, ApiError> {
    require_function(fields)?;
    flat_name(fields)
}

fn narrowed_choice(fields: &mut Fields) -> Result<Choice, ApiError> {
    if fields.text("type") != r#""allowed_tools""# {
        return function_name(fields).map(Choice::named);
    }
    fields.ignore(&["type"]);
    Choice::read_subset(fields, function_name)
}

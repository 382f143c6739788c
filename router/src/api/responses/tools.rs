//! `tools` and `tool_choice`. A chat has only functions: one in a namespace is called `namespace.name`, and a custom
//! tool takes its text as its one argument.

use std::collections::HashMap;

use numaserve_protocol::TextGrammar;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::api::chat::{ChatBuilder, Choice, DeclaredTool, MOST_TOOLS};
use crate::api::fields::Fields;
use crate::error::ApiError;

/// It is repeated in the name of each of its functions.
const MOST_NAMESPACE_BYTES: usize = 128;
const MOST_GRAMMAR_BYTES: usize = 16 << 10;

/// A tool as the client knows it.
pub(super) struct ClientTool {
    pub namespace: Option<String>,
    pub name: String,
    pub is_custom: bool,
}

/// By the name that the model knows.
pub(super) type ClientTools = HashMap<String, ClientTool>;

#[derive(Serialize, Deserialize)]
struct CustomArguments {
    input: String,
}

pub(super) fn custom_arguments(input: String) -> String {
    json!(CustomArguments { input }).to_string()
}

pub(super) fn custom_input(arguments: &str) -> String {
    serde_json::from_str(arguments).map_or_else(|_| arguments.into(), |CustomArguments { input }| input)
}

pub(super) fn read(fields: &mut Fields, chat: &mut ChatBuilder) -> Result<ClientTools, ApiError> {
    let (mut declared, mut known) = (Vec::new(), ClientTools::new());
    for (mut tool, own) in fields.list("tools", 0..=MOST_TOOLS, group)?.into_iter().flatten().flatten() {
        tool.function.name = flattened(own.namespace.as_deref(), &own.name);
        known.insert(tool.function.name.clone(), own);
        declared.push(tool);
    }
    chat.set_tools(declared, Choice::read(fields, narrowed_choice)?)?;
    Ok(known)
}

fn flattened(namespace: Option<&str>, name: &str) -> String {
    namespace.map_or_else(|| name.into(), |namespace| format!("{namespace}.{name}"))
}

/// Reads `name` and `namespace`.
pub(super) fn flat_name(fields: &mut Fields) -> Result<String, ApiError> {
    let name: String = fields.require("name", "a string")?;
    Ok(flattened(fields.take::<String>("namespace", "a string")?.as_deref(), &name))
}

/// A namespace's tools, or one that has none.
fn group(fields: &mut Fields) -> Result<Vec<(DeclaredTool, ClientTool)>, ApiError> {
    if fields.text("type") != r#""namespace""# {
        return tool(fields, None).map(Vec::from_iter);
    }
    fields.ignore(&["type"]);
    fields.limit_bytes("name", MOST_NAMESPACE_BYTES)?;
    let name: String = fields.require("name", "a string")?;
    let tools = fields.list("tools", 0..=MOST_TOOLS, |fields| tool(fields, Some(name.clone())))?;
    let mut tools = Vec::from_iter(tools.into_iter().flatten().flatten());
    let about = fields.take::<String>("description", "a string")?.filter(|about| !about.is_empty());
    // Once is enough, and keeps the prompt short.
    if let Some(((first, _), about)) = tools.first_mut().zip(about) {
        first.function.description += &format!("\n\nAbout all `{name}` tools: {about}");
    }
    Ok(tools)
}

/// `None` for one that the server would have to run, such as a web search.
fn tool(
    fields: &mut Fields,
    namespace: Option<String>,
) -> Result<Option<(DeclaredTool, ClientTool)>, ApiError> {
    let kind: String = fields.require("type", "`function` or `custom`")?;
    if kind != "function" && kind != "custom" {
        fields.leave_out(&kind);
        return Ok(None);
    }
    fields.ignore_if("defer_loading", "false");
    fields.ignore_if("allowed_callers", r#"["direct"]"#);
    let (mut tool, is_custom) = (DeclaredTool::read(fields, "parameters")?, kind == "custom");
    if is_custom {
        tool.take_text(fields.object("format", grammar)?.flatten());
    }
    let name = tool.function.name.clone();
    Ok(Some((tool, ClientTool { namespace, name, is_custom })))
}

/// `None` for free text.
fn grammar(format: &mut Fields) -> Result<Option<TextGrammar>, ApiError> {
    format.ignore(&["type"]);
    format.limit_bytes("definition", MOST_GRAMMAR_BYTES)?;
    let Some(definition) = format.take::<String>("definition", "a string")? else { return Ok(None) };
    match format.require::<String>("syntax", "`lark` or `regex`")?.to_ascii_lowercase().as_str() {
        "lark" => Ok(Some(TextGrammar::Lark(definition))),
        "regex" => Ok(Some(TextGrammar::Regex(definition))),
        _ => Err(format.invalid("syntax", "must be `lark` or `regex`")),
    }
}

fn chosen_name(fields: &mut Fields) -> Result<String, ApiError> {
    match fields.require::<String>("type", "`function` or `custom`")?.as_str() {
        "function" | "custom" => flat_name(fields),
        _ => {
            Err(fields.invalid("type", "must be `function` or `custom`: this server runs no tool of its own"))
        }
    }
}

fn narrowed_choice(fields: &mut Fields) -> Result<Choice, ApiError> {
    if fields.text("type") != r#""allowed_tools""# {
        return chosen_name(fields).map(Choice::named);
    }
    fields.ignore(&["type"]);
    Choice::read_subset(fields, chosen_name)
}

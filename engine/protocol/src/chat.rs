//! What a chat has that a raw prompt lacks, in OpenAI's shapes.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Message {
    pub role: Role,
    pub content: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reasoning_content: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub tool_calls: Vec<ToolCall>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tool_call_id: Option<String>,
}

impl Message {
    pub fn new(role: Role, content: impl Into<String>) -> Self {
        Self { role, content: content.into(), ..Self::default() }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    #[serde(alias = "developer")]
    System,
    #[default]
    User,
    Assistant,
    #[serde(alias = "function")]
    Tool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, tag = "type", rename = "function")]
pub struct ToolCall {
    pub id: String,
    pub function: FunctionCall,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct FunctionCall {
    pub name: String,
    /// A JSON object.
    pub arguments: String,
}

/// Templates need an object, so the text of a past call that is not one becomes an object's one member.
pub fn wrap_arguments(text: &str) -> String {
    serde_json::json!({"invalid_arguments": text}).to_string()
}

/// Whether a call's arguments were written to their end.
pub fn are_whole(arguments: &str) -> bool {
    serde_json::from_str::<serde::de::IgnoredAny>(arguments).is_ok()
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename = "function")]
pub struct Tool {
    pub function: Function,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Function {
    pub name: String,
    pub description: String,
    pub parameters: Map<String, Value>,
    pub strict: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum TextGrammar {
    Lark(String),
    Regex(String),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ToolChoice {
    None,
    #[default]
    Auto,
    Required,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ChatOptions {
    pub tools: Vec<Tool>,
    /// By the name of a tool whose one argument is a text: what that must match.
    pub text_grammars: BTreeMap<String, TextGrammar>,
    pub tool_choice: ToolChoice,
    /// The names of those that may be called, if not all may.
    pub allowed_tools: Option<Vec<String>>,
    pub parallel_tool_calls: bool,
    /// What an answer that is not a call must match.
    pub json_schema: Option<Map<String, Value>>,
    /// Its objects keep their order, if all their members are required.
    pub is_schema_strict: bool,
    #[serde(flatten)]
    pub reasoning: Reasoning,
}

/// A request's reasoning settings, or a model's defaults for them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Reasoning {
    pub reasoning_effort: Option<Effort>,
    /// In tokens.
    pub reasoning_budget: Option<usize>,
    pub chat_template_kwargs: Map<String, Value>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Effort {
    None,
    Minimal,
    Low,
    Medium,
    High,
    #[serde(alias = "max")]
    Xhigh,
}

/// How deep a client's JSON may be. Parsers and templates recurse on it.
pub const MOST_NESTING: usize = 64;

/// Takes any text, JSON or not.
pub fn is_nested_too_deep(json: &[u8]) -> bool {
    let (mut depth, mut in_string, mut bytes) = (0usize, false, json.iter());
    while let Some(byte) = bytes.next().filter(|_| depth <= MOST_NESTING) {
        match byte {
            b'"' => in_string = !in_string,
            b'\\' if in_string => _ = bytes.next(),
            b'[' | b'{' if !in_string => depth += 1,
            b']' | b'}' if !in_string => depth = depth.saturating_sub(1),
            _ => {}
        }
    }
    depth > MOST_NESTING
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn brackets_in_strings_neither_add_to_the_depth_nor_hide_it() {
        let too_deep = |piece: &str, times| is_nested_too_deep(piece.repeat(times).as_bytes());
        assert!(!too_deep("[", MOST_NESTING) && too_deep("[", MOST_NESTING + 1));
        assert!(!too_deep(r#"{"a\"[[": []},"#, 1000) && too_deep(r#"["]\\","#, 1000));
    }
}

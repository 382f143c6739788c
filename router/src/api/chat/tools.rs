//! A chat's tools, and which of them may be called.

use numaserve_protocol::{Function, TextGrammar, Tool, ToolChoice};
use serde_json::{Map, json};

use super::ChatBuilder;
use crate::api::fields::{Fields, check_length};
use crate::error::ApiError;

pub(in crate::api) const MOST_TOOLS: usize = 512;
const MOST_GRAMMARS: usize = 16;
const MOST_NAME_BYTES: usize = 128;

/// A tool, with the path in the client's request that declares it.
pub(in crate::api) struct DeclaredTool {
    pub function: Function,
    grammar: Option<TextGrammar>,
    origin: String,
    schema_field: &'static str,
}

impl DeclaredTool {
    pub(in crate::api) fn read(fields: &mut Fields, schema_field: &'static str) -> Result<Self, ApiError> {
        let name = fields.require("name", "a string")?;
        let other = if schema_field == "parameters" { "input_schema" } else { "parameters" };
        fields.refuse(other, &format!("is called `{schema_field}` in this API"))?;
        let parameters =
            fields.take::<Map<_, _>>(schema_field, "a JSON schema")?.filter(|schema| !schema.is_empty());
        let no_arguments =
            || Map::from_iter([("type".into(), "object".into()), ("properties".into(), Map::new().into())]);
        let function = Function {
            name,
            description: fields.take("description", "a string")?.unwrap_or_default(),
            parameters: parameters.unwrap_or_else(no_arguments),
            strict: fields.flag("strict")?,
        };
        Ok(Self { function, grammar: None, origin: fields.here(), schema_field })
    }

    /// Makes it a function of one text, called `input`. The model is shown the grammar, and is held to it.
    pub(in crate::api) fn take_text(&mut self, grammar: Option<TextGrammar>) {
        self.function.parameters = Map::from_iter([
            ("type".into(), "object".into()),
            ("properties".into(), json!({"input": {"type": "string"}})),
            ("required".into(), json!(["input"])),
            ("additionalProperties".into(), false.into()),
        ]);
        self.function.description.extend(grammar.as_ref().map(|grammar| match grammar {
            TextGrammar::Lark(rules) => format!("\n\n`input` must match this Lark grammar:\n{rules}"),
            TextGrammar::Regex(pattern) => {
                format!("\n\n`input` must match this regular expression:\n{pattern}")
            }
        }));
        (self.function.strict, self.grammar, self.schema_field) = (grammar.is_some(), grammar, "format");
    }

    /// Reads `{"type": "function", "function": {...}}`.
    pub(in crate::api) fn read_wrapped(fields: &mut Fields) -> Result<Self, ApiError> {
        fields.ignore(&["cache_control"]);
        of_type_function(fields, |function| Self::read(function, "parameters"))
    }
}

/// Reads what a `{"type": "function", "function": {...}}` wraps.
pub(in crate::api) fn of_type_function<T>(
    fields: &mut Fields,
    read: impl FnOnce(&mut Fields) -> Result<T, ApiError>,
) -> Result<T, ApiError> {
    if fields.take::<String>("type", "`function`")?.is_some_and(|kind| kind != "function") {
        return Err(fields.invalid("type", "must be `function`: this server has no other kind of tool"));
    }
    let function = fields.object("function", read)?;
    fields.present("function", "an object with a `name`", function)
}

/// What a request's `tool_choice` says.
#[derive(Default)]
pub(in crate::api) struct Choice {
    mode: ToolChoice,
    allowed: Option<Vec<String>>,
    pub is_one_call: bool,
}

impl Choice {
    pub(in crate::api) fn of_mode(mode: ToolChoice) -> Self {
        Self { mode, ..Self::default() }
    }

    pub(in crate::api) fn named(name: String) -> Self {
        Self { mode: ToolChoice::Required, allowed: Some(vec![name]), is_one_call: true }
    }

    /// Reads `tool_choice` and `parallel_tool_calls`, as both of OpenAI's APIs have them.
    pub(in crate::api) fn read(
        fields: &mut Fields,
        of_object: fn(&mut Fields) -> Result<Self, ApiError>,
    ) -> Result<Self, ApiError> {
        const EXPECTED: &str = "`none`, `auto`, `required` or an object that names a function";
        let mut choice = match fields.is_object("tool_choice") {
            true => fields.object("tool_choice", of_object)?.unwrap_or_default(),
            false => Self::of_mode(fields.take("tool_choice", EXPECTED)?.unwrap_or_default()),
        };
        choice.is_one_call |= fields.take("parallel_tool_calls", "true or false")? == Some(false);
        Ok(choice)
    }

    /// Reads `{"mode": ..., "tools": [...]}`.
    pub(in crate::api) fn read_subset(
        fields: &mut Fields,
        name: fn(&mut Fields) -> Result<String, ApiError>,
    ) -> Result<Self, ApiError> {
        let mode = fields.require("mode", "`auto` or `required`")?;
        let names = fields.list("tools", 1..=MOST_TOOLS, name)?;
        let names = fields.present("tools", "a list of functions", names)?;
        Ok(Self { mode, allowed: Some(names), is_one_call: false })
    }
}

impl ChatBuilder {
    pub(in crate::api) fn set_tools(
        &mut self,
        declared: Vec<DeclaredTool>,
        choice: Choice,
    ) -> Result<(), ApiError> {
        check_length("tools", declared.len(), 0..=MOST_TOOLS)?;
        let tools = &mut self.options.tools;
        let has = |tools: &[Tool], name: &str| tools.iter().any(|tool| tool.function.name == name);
        for DeclaredTool { function, grammar, origin, schema_field } in declared {
            let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"_-.".contains(&byte);
            let refused = |complaint: &str| Err(ApiError::in_field(&format!("{origin}.name"), complaint));
            if !(1..=MOST_NAME_BYTES).contains(&function.name.len()) || !function.name.bytes().all(is_plain) {
                return refused(&format!("must be 1 to {MOST_NAME_BYTES} letters, digits, `_`, `-` or `.`"));
            } else if has(tools, &function.name) {
                return refused("is the name of an earlier tool; give each its own");
            }
            let workers_path = format!("tools[{}].function.parameters", tools.len());
            self.names.note(workers_path, &format!("{origin}.{schema_field}"));
            self.options.text_grammars.extend(grammar.map(|grammar| (function.name.clone(), grammar)));
            tools.push(Tool { function });
        }
        if self.options.text_grammars.len() > MOST_GRAMMARS {
            return Err(ApiError::in_field(
                "tools",
                format_args!("has over the limit of {MOST_GRAMMARS} grammars"),
            ));
        } else if let Some(name) = choice.allowed.iter().flatten().find(|name| !has(tools, name)) {
            let complaint = format_args!("names `{name:.128}`, which is not in `tools`");
            return Err(ApiError::in_field("tool_choice", complaint));
        } else if choice.mode == ToolChoice::Required && tools.is_empty() {
            return Err(ApiError::in_field("tool_choice", "requires a call, but there are no `tools`"));
        }
        (self.options.tool_choice, self.options.allowed_tools) = (choice.mode, choice.allowed);
        self.options.parallel_tool_calls = !choice.is_one_call;
        Ok(())
    }
}

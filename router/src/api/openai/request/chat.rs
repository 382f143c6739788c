//! A chat's tools, the format of its answer, and its reasoning.

use numaserve_protocol::{ChatOptions, Function, Reasoning, Tool, ToolChoice};
use serde_json::{Map, Value};

use super::Fields;
use crate::error::ApiError;

pub(crate) const MOST_TOOLS: usize = 512;
const MOST_NAME_BYTES: usize = 128;
/// Of `tools`, and of `response_format`.
pub(crate) const MOST_SCHEMA_BYTES: usize = 1 << 20;
const MOST_VARIABLE_BYTES: usize = 256 << 10;

pub(super) fn read(fields: &mut Fields) -> Result<ChatOptions, ApiError> {
    fields.limit_bytes("tools", MOST_SCHEMA_BYTES)?;
    fields.limit_bytes("response_format", MOST_SCHEMA_BYTES)?;
    fields.limit_bytes("chat_template_kwargs", MOST_VARIABLE_BYTES)?;
    let tools = fields.list("tools", 0..=MOST_TOOLS, tool)?.unwrap_or_default();
    let position = |name: &str| tools.iter().position(|tool| tool.function.name == name);
    if let Some(index) = (0..tools.len()).find(|&index| position(&tools[index].function.name) != Some(index))
    {
        return Err(fields.invalid(
            &format!("tools[{index}].function.name"),
            "is the name of an earlier tool; give each its own",
        ));
    }
    let Choice { tool_choice, allowed_tools, is_one_call } = match fields.is_object("tool_choice") {
        true => fields.object("tool_choice", narrowed_choice)?.unwrap_or_default(),
        false => {
            let tool_choice = fields
                .take("tool_choice", "`none`, `auto`, `required` or an object that names a function")?;
            Choice { tool_choice: tool_choice.unwrap_or_default(), ..Choice::default() }
        }
    };
    if let Some(name) = allowed_tools.iter().flatten().find(|name| position(name).is_none()) {
        return Err(
            fields.invalid("tool_choice", format_args!("names `{name:.128}`, which is not in `tools`"))
        );
    } else if tool_choice == ToolChoice::Required && tools.is_empty() {
        return Err(fields.invalid("tool_choice", "requires a call, but there are no `tools`"));
    }
    let (json_schema, is_strict) = fields.object("response_format", answer_schema)?.flatten().unzip();
    Ok(ChatOptions {
        tool_choice,
        allowed_tools,
        parallel_tool_calls: fields.take("parallel_tool_calls", "true or false")?.unwrap_or(true)
            && !is_one_call,
        json_schema,
        is_schema_strict: is_strict == Some(true),
        reasoning: reasoning(fields)?,
        tools,
    })
}

/// Reads `{"type": "function", "function": {...}}`.
pub(super) fn of_type_function<T>(
    fields: &mut Fields,
    read: impl FnOnce(&mut Fields) -> Result<T, ApiError>,
) -> Result<T, ApiError> {
    if fields.take::<String>("type", "`function`")?.is_some_and(|kind| kind != "function") {
        return Err(fields.invalid("type", "must be `function`: this server has no other kind of tool"));
    }
    fields
        .object("function", read)?
        .ok_or_else(|| fields.invalid("function", "is missing: give an object with a `name`"))
}

fn tool(fields: &mut Fields) -> Result<Tool, ApiError> {
    let function = |fields: &mut Fields| {
        let name: String = fields.require("name", "a string")?;
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"_-.".contains(&byte);
        if !(1..=MOST_NAME_BYTES).contains(&name.len()) || !name.bytes().all(is_plain) {
            return Err(fields.invalid(
                "name",
                format_args!("must be 1 to {MOST_NAME_BYTES} letters, digits, `_`, `-` or `.`"),
            ));
        }
        let parameters =
            fields.take::<Map<_, _>>("parameters", "a JSON schema")?.filter(|schema| !schema.is_empty());
        let no_arguments =
            || Map::from_iter([("type".into(), "object".into()), ("properties".into(), Map::new().into())]);
        Ok(Function {
            name,
            description: fields.take("description", "a string")?.unwrap_or_default(),
            parameters: parameters.unwrap_or_else(no_arguments),
            strict: fields.flag("strict")?,
        })
    };
    fields.ignore(&["cache_control"]);
    Ok(Tool { function: of_type_function(fields, function)? })
}

#[derive(Default)]
struct Choice {
    tool_choice: ToolChoice,
    allowed_tools: Option<Vec<String>>,
    is_one_call: bool,
}

fn narrowed_choice(fields: &mut Fields) -> Result<Choice, ApiError> {
    let name =
        |fields: &mut Fields| of_type_function(fields, |function| function.require("name", "a string"));
    let subset = |fields: &mut Fields| {
        let tool_choice = fields.require("mode", "`auto` or `required`")?;
        let names = fields.list("tools", 1..=MOST_TOOLS, name)?;
        let names = names.ok_or_else(|| fields.invalid("tools", "is missing: give a list of functions"))?;
        Ok(Choice { tool_choice, allowed_tools: Some(names), is_one_call: false })
    };
    if let Some(choice) = fields.object("allowed_tools", subset)? {
        fields.ignore_if("type", r#""allowed_tools""#);
        return Ok(choice);
    }
    Ok(Choice {
        tool_choice: ToolChoice::Required,
        allowed_tools: Some(vec![name(fields)?]),
        is_one_call: true,
    })
}

/// With whether it is strict.
type AnswerSchema = (Map<String, Value>, bool);

fn answer_schema(fields: &mut Fields) -> Result<Option<AnswerSchema>, ApiError> {
    const KINDS: &str = "`text`, `json_object` or `json_schema`";
    let schema = |fields: &mut Fields| {
        fields.ignore(&["name"]);
        let any_object = || Map::from_iter([("type".into(), "object".into())]);
        let mut schema = fields.take("schema", "a JSON schema")?.unwrap_or_else(any_object);
        // The model is shown the schema, and so this with it.
        if let Some(purpose) =
            fields.take::<String>("description", "a string")?.filter(|text| !text.is_empty())
        {
            let own = schema.get("description").and_then(Value::as_str).filter(|&own| own != purpose);
            let both = own.map_or_else(|| purpose.clone(), |own| format!("{purpose}\n{own}"));
            schema.insert("description".into(), both.into());
        }
        Ok((schema, fields.flag("strict")?))
    };
    match fields.require::<String>("type", KINDS)?.as_str() {
        "text" => Ok(None),
        // llama.cpp's clients give this one a schema too.
        "json_object" => schema(fields).map(Some),
        "json_schema" => match fields.object("json_schema", schema)? {
            None => Err(fields.invalid("json_schema", "is missing: give an object with a `schema`")),
            schema => Ok(schema),
        },
        _ => Err(fields.invalid("type", format_args!("must be {KINDS}"))),
    }
}

fn reasoning(fields: &mut Fields) -> Result<Reasoning, ApiError> {
    // llama.cpp's clients ask for no limit with -1.
    let budget = fields.number("reasoning_budget", -1..=i32::MAX)?;
    Ok(Reasoning {
        reasoning_effort: fields
            .take("reasoning_effort", "`none`, `minimal`, `low`, `medium`, `high` or `xhigh`")?,
        reasoning_budget: budget.map(|tokens| tokens.try_into().unwrap_or(usize::MAX)),
        chat_template_kwargs: fields.take("chat_template_kwargs", "an object")?.unwrap_or_default(),
    })
}

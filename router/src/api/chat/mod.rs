//! Puts a chat together from what a dialect has read, and makes the checks that all dialects share.

mod conversation;
mod images;
mod tools;

use numaserve_protocol::{Chat, ChatOptions, Effort, Generation, Request};
use serde_json::{Map, Value};

use super::field_names::FieldNames;
use super::fields::Fields;
use super::intake::Parsed;
use crate::error::ApiError;
pub(super) use conversation::{Call, MOST_MESSAGES, Part, Turn, text_or_list};
pub(super) use images::{Image, refuse_low_detail};
pub(super) use tools::{Choice, DeclaredTool, MOST_TOOLS};

/// The limit on a request's tools, and on its answer's format.
pub(super) const MOST_SCHEMA_BYTES: usize = 1 << 20;
pub(super) const FORMATS: &str = "`text`, `json_object` or `json_schema`";
const MOST_VARIABLE_BYTES: usize = 256 << 10;

fn any_object() -> Map<String, Value> {
    Map::from_iter([("type".into(), "object".into())])
}

#[derive(Default)]
pub(super) struct ChatBuilder {
    pub options: ChatOptions,
    names: FieldNames,
}

impl ChatBuilder {
    pub(super) fn read_effort(&mut self, fields: &mut Fields, name: &str) -> Result<(), ApiError> {
        if let Some(effort) = fields.take(name, "`none`, `minimal`, `low`, `medium`, `high` or `xhigh`")? {
            self.set_effort(effort, &fields.path(name));
        }
        Ok(())
    }

    /// Reads `effort`, whose highest level may be called `max`.
    pub(super) fn read_effort_up_to_max(&mut self, fields: &mut Fields) -> Result<(), ApiError> {
        if fields.text("effort") == r#""max""# {
            fields.ignore(&["effort"]);
            self.set_effort(Effort::Xhigh, &fields.path("effort"));
        }
        self.read_effort(fields, "effort")
    }

    pub(super) fn set_effort(&mut self, effort: Effort, origin: &str) {
        self.options.reasoning.reasoning_effort = Some(effort);
        self.names.note("reasoning_effort", origin);
    }

    /// Reads `{"type": ..., "schema": ...}`. `is_strict` is the default for `strict`.
    pub(super) fn read_flat_format(&mut self, format: &mut Fields, is_strict: bool) -> Result<(), ApiError> {
        self.names.note("response_format", &format.here());
        match format.require::<String>("type", FORMATS)?.as_str() {
            "text" => Ok(()),
            "json_object" => {
                self.options.json_schema = Some(any_object());
                Ok(())
            }
            "json_schema" if format.text("schema") == "null" => format.require("schema", "a JSON schema"),
            "json_schema" => self.read_schema(format, is_strict),
            _ => Err(format.invalid("type", format_args!("must be {FORMATS}"))),
        }
    }

    /// Reads what the answer must match, which is any object if there is no `schema`.
    pub(super) fn read_schema(&mut self, fields: &mut Fields, is_strict: bool) -> Result<(), ApiError> {
        fields.ignore(&["name"]);
        let mut schema = fields.take("schema", "a JSON schema")?.unwrap_or_else(any_object);
        // The model is shown the schema, and so this with it.
        if let Some(purpose) =
            fields.take::<String>("description", "a string")?.filter(|text| !text.is_empty())
        {
            let own = schema.get("description").and_then(Value::as_str).filter(|&own| own != purpose);
            let both = own.map_or_else(|| purpose.clone(), |own| format!("{purpose}\n{own}"));
            schema.insert("description".into(), both.into());
        }
        self.options.json_schema = Some(schema);
        self.options.is_schema_strict = fields.take("strict", "true or false")?.unwrap_or(is_strict);
        Ok(())
    }

    /// `list` is the field that the turns came from.
    pub(super) fn finish(
        self,
        fields: &mut Fields,
        (list, turns): (&str, Vec<Turn>),
        generation: Generation,
    ) -> Result<Parsed, ApiError> {
        let Self { mut options, mut names } = self;
        fields.limit_bytes("chat_template_kwargs", MOST_VARIABLE_BYTES)?;
        options.reasoning.chat_template_kwargs =
            fields.take("chat_template_kwargs", "an object")?.unwrap_or_default();
        let (messages, images) = conversation::into_messages(turns, list)?;
        names.note("messages", list);
        let request = Request::Chat(Chat { messages, options, images }.into(), generation);
        Ok(Parsed { request, names, is_streamed: fields.flag("stream")?, extra_bytes: 0 })
    }
}

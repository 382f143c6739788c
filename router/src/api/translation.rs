//! A chat request, as it is put together from another dialect's.

use std::collections::BTreeMap;

use numaserve_protocol::Generation;
use serde::Serialize;
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Map, Value, json};

use super::field_names::FieldNames;
use super::turn::Turn;
use crate::api::openai::{Fields, validate_chat};
use crate::error::ApiError;

/// Every dialect takes these as a chat does, although some are in no API but ours.
const SHARED: &[&str] = &[
    "model",
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "repeat_penalty",
    "frequency_penalty",
    "presence_penalty",
    "logit_bias",
    "seed",
    "ignore_eos",
    "chat_template_kwargs",
];

#[derive(Default)]
pub(super) struct Translation {
    fields: BTreeMap<&'static str, Box<RawValue>>,
    origins: FieldNames,
    is_streamed: bool,
}

#[derive(Debug)]
pub(super) struct Translated {
    pub model: Option<String>,
    pub generation: Generation,
    pub is_streamed: bool,
    /// What it holds while it waits.
    pub bytes: usize,
    pub origins: FieldNames,
}

pub(super) struct Tool {
    pub name: String,
    pub description: String,
    parameters: Option<Map<String, Value>>,
    strict: bool,
    origin: String,
    schema_field: &'static str,
}

impl Tool {
    pub(super) fn read(fields: &mut Fields, schema_field: &'static str) -> Result<Self, ApiError> {
        fields.ignore_if("allowed_callers", r#"["direct"]"#);
        Ok(Self {
            name: fields.require("name", "a string")?,
            description: fields.take("description", "a string")?.unwrap_or_default(),
            parameters: fields.take(schema_field, "a JSON schema")?,
            strict: fields.flag("strict")?,
            origin: fields.here(),
            schema_field,
        })
    }
}

/// As a chat's `tool_choice` names one.
pub(super) fn function_named(name: &str) -> Value {
    json!({"type": "function", "function": {"name": name}})
}

impl Translation {
    pub(super) fn begin(fields: &mut Fields) -> Result<Self, ApiError> {
        let mut chat = Self { is_streamed: fields.flag("stream")?, ..Self::default() };
        for name in SHARED {
            chat.fields.extend(fields.take(name, "JSON")?.map(|value| (*name, value)));
        }
        Ok(chat)
    }

    pub(super) fn set(&mut self, name: &'static str, value: impl Serialize, origin: &str) {
        self.fields.insert(name, to_raw_value(&value).expect("its keys are strings"));
        self.origins.note(name, origin);
    }

    /// Leaves all checks of the field to the chat.
    pub(super) fn rename(
        &mut self,
        fields: &mut Fields,
        from: &str,
        to: &'static str,
    ) -> Result<(), ApiError> {
        if let Some(value) = fields.take::<&RawValue>(from, "JSON")? {
            self.set(to, value, &fields.path(from));
        }
        Ok(())
    }

    pub(super) fn set_turns(&mut self, turns: &[Turn], origin: &str) {
        self.set("messages", turns, origin);
        for (index, turn) in turns.iter().enumerate() {
            turn.note_origins(&format!("messages[{index}]"), &mut self.origins);
        }
    }

    pub(super) fn set_tools(&mut self, tools: impl IntoIterator<Item = Tool>) {
        let mut functions = Vec::new();
        for (index, tool) in tools.into_iter().enumerate() {
            let Tool { name, description, parameters, strict, origin, schema_field } = tool;
            for (ours, theirs) in [("name", "name"), ("parameters", schema_field)] {
                self.origins.note(format!("tools[{index}].function.{ours}"), &format!("{origin}.{theirs}"));
            }
            functions.push(json!({"function": {
                "name": name, "description": description, "parameters": parameters, "strict": strict,
            }}));
        }
        self.set("tools", functions, "tools");
    }

    /// Reads `effort`, whose highest level a chat calls `xhigh`.
    pub(super) fn read_effort(&mut self, fields: &mut Fields) -> Result<(), ApiError> {
        if let Some(effort) = fields.take::<String>("effort", "a level, such as `low` or `high`")? {
            let effort = if effort == "max" { "xhigh" } else { &effort };
            self.set("reasoning_effort", effort, &fields.path("effort"));
        }
        Ok(())
    }

    /// Reads `{"type": ..., "schema": ...}`. `is_strict` holds where it does not say.
    pub(super) fn read_format(&mut self, format: &mut Fields, is_strict: bool) -> Result<(), ApiError> {
        let kind: String = format.require("type", "a string")?;
        let mut translated = json!({"type": kind});
        if kind == "json_schema" {
            format.ignore(&["name"]);
            translated["json_schema"] = json!({
                "schema": format.require::<Map<_, _>>("schema", "a JSON schema")?,
                "description": format.take::<String>("description", "a string")?,
                "strict": format.take("strict", "true or false")?.unwrap_or(is_strict),
            });
        }
        self.set("response_format", translated, &format.here());
        self.origins.note("response_format.type", &format.path("type"));
        Ok(())
    }

    pub(super) fn validate(self) -> Result<Translated, ApiError> {
        let Self { fields, origins, is_streamed } = self;
        let body = serde_json::to_vec(&fields).expect("its keys are strings");
        drop(fields);
        let (model, generation) = validate_chat(&body).map_err(|error| origins.reword(error))?;
        Ok(Translated { model, generation, is_streamed, bytes: body.len(), origins })
    }
}

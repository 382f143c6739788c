//! The Berkeley Function-Calling Leaderboard's files: questions in one, and their answers in another.

use std::collections::HashMap;
use std::path::Path;

use serde_json::{Value, json};

use super::score::CHOICE;
use super::{Call, Case, Expected, Object, objects_in};
use crate::BenchError;

const ANSWERS_FOLDER: &str = "possible_answer";
/// The leaderboard takes "April 1, 2024" and "april 1 2024" for the same.
const IGNORED_LETTERS: &str = " ,./-_*^";

/// By the question's id.
pub(super) struct Answers(HashMap<String, Value>);

impl Answers {
    /// The categories that ask only whether there is a call have no file of answers.
    pub(super) fn beside(questions: &Path) -> Result<Self, BenchError> {
        let path = questions.with_file_name(ANSWERS_FOLDER).join(questions.file_name().unwrap_or_default());
        let lines = if path.exists() { objects_in(&path)? } else { Vec::new() };
        let entry = |(_, mut line): (_, Object)| {
            Some((line.get("id")?.as_str()?.into(), line.remove("ground_truth")?))
        };
        Ok(Self(lines.into_iter().filter_map(entry).collect()))
    }

    pub(super) fn case(&self, line: Object) -> Result<Case, String> {
        let line = Value::from(line);
        let id = line["id"].as_str().ok_or("the question has no `id`")?;
        let (Some([messages]), Some(functions)) =
            (line["question"].as_array().map(Vec::as_slice), line["function"].as_array())
        else {
            return Err("only questions of one turn, with their own `function` list, can be run".into());
        };
        let mut request = Object::from_iter([("messages".into(), messages.clone())]);
        if !functions.is_empty() {
            request.insert("tools".into(), functions.iter().map(tool).collect());
        }
        let category = id.rsplit_once('_').map_or(id, |(category, _number)| category);
        let mut expected = Expected { ignored_letters: IGNORED_LETTERS, ..Expected::default() };
        if category.ends_with("irrelevance") {
            expected.calls = Some(Vec::new());
        } else if category.ends_with("relevance") {
            expected.has_any_call = true;
        } else {
            let calls = self.0.get(id).and_then(|truth| truth.as_array()?.iter().map(call).collect());
            let missing =
                || format!("the file of this name in {ANSWERS_FOLDER}/ has no answer for `{id:.60}`");
            expected.calls = Some(calls.ok_or_else(missing)?);
        }
        Ok(Case { expected, ..Case::of(request, category)? })
    }
}

/// OpenAI allows no dot in a name.
fn name(dotted: &str) -> String {
    dotted.replace('.', "_")
}

fn tool(function: &Value) -> Value {
    let mut parameters = function["parameters"].clone();
    use_json_types(&mut parameters);
    let name = name(function["name"].as_str().unwrap_or_default());
    json!({"type": "function", "function": {"name": name, "description": function["description"], "parameters": parameters}})
}

/// Its schemas have the types of Python, Java and JavaScript.
fn use_json_types(schema: &mut Value) {
    let Some(schema) = schema.as_object_mut() else { return };
    schema.shift_remove("optional");
    let json_type =
        match schema.get("type").and_then(Value::as_str).unwrap_or_default().to_lowercase().as_str() {
            "dict" | "object" | "hashmap" | "hashtable" => Some("object"),
            "array" | "tuple" | "list" | "arraylist" => Some("array"),
            "float" | "double" | "number" => Some("number"),
            "integer" | "long" | "short" | "byte" | "bigint" => Some("integer"),
            "boolean" | "bool" => Some("boolean"),
            "string" | "char" => Some("string"),
            _ => None,
        };
    match json_type {
        Some(json_type) => schema.insert("type".into(), json_type.into()),
        None => schema.shift_remove("type"),
    };
    schema.get_mut("items").into_iter().for_each(use_json_types);
    let properties = schema.get_mut("properties").and_then(Value::as_object_mut);
    properties.into_iter().flat_map(Object::values_mut).for_each(use_json_types);
}

fn call(truth: &Value) -> Option<Call> {
    let (function, parameters) = truth.as_object()?.iter().next()?;
    Some(Call { name: name(function), arguments: with_choices(parameters.as_object()?) })
}

/// Each field lists the values that it may have, and an empty string if it may be absent.
fn with_choices(fields: &Object) -> Object {
    fn expected(value: &Value) -> Value {
        match value {
            Value::Object(fields) => with_choices(fields).into(),
            Value::Array(items) => items.iter().map(expected).collect(),
            other => other.clone(),
        }
    }
    let choice = |allowed: &Value| {
        let allowed = allowed.as_array().map_or(std::slice::from_ref(allowed), Vec::as_slice);
        let absent = allowed.contains(&json!("")).then_some(Value::Null);
        json!({CHOICE: Vec::from_iter(allowed.iter().map(expected).chain(absent))})
    };
    fields.iter().map(|(name, allowed)| (name.clone(), choice(allowed))).collect()
}

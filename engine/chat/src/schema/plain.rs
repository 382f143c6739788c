//! Plainer forms of a tool's schema, for a chat template that cannot show the real one.

use serde_json::{Value, json};

use super::walk::{Object, each_schema, into_object, list, types_of};

/// llama.cpp's Jinja takes a missing `items` for the method of that name.
pub(crate) fn fill_in_items(schema: &mut Object) {
    each_schema(schema, "#", &mut |one, _| {
        if one.get("type").is_some_and(|kind| kind == "array") {
            one.entry("items").or_insert(json!({}));
        }
    });
}

/// Gives each argument one type, and its own schema as its description.
pub(crate) fn flatten(schema: &mut Object) {
    let first_type = |one: Option<&Value>| {
        let types = one.and_then(Value::as_object).map(|one| types_of(one, schema, &mut 100));
        types.and_then(|types| types.first().copied()).unwrap_or("string")
    };
    let plain = |(name, one): (&String, &Value)| {
        let mut plain = json!({"type": first_type(Some(one)), "description": one.to_string()});
        if plain["type"] == "array" {
            plain["items"] = json!({"type": first_type(one.get("items"))});
        }
        (name.clone(), plain)
    };
    let properties = Value::from_iter(
        schema.get("properties").and_then(Value::as_object).into_iter().flatten().map(plain),
    );
    let required = list(schema, "required");
    *schema = into_object(json!({"type": "object", "properties": properties, "required": required}));
}

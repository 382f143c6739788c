//! Finds the way about a JSON schema.

use serde_json::{Map, Value};

pub(crate) type Object = Map<String, Value>;

/// Keywords that hold schemas by name.
const NAMED: [&str; 4] = ["properties", "patternProperties", "$defs", "definitions"];
/// Keywords that hold one schema or a list of them. Those that cannot be enforced are not looked into.
const UNNAMED: [&str; 7] =
    ["allOf", "anyOf", "oneOf", "prefixItems", "items", "additionalItems", "additionalProperties"];

/// For a value that `json!` wrote as an object.
pub(crate) fn into_object(value: Value) -> Object {
    let Value::Object(object) = value else { unreachable!("it was written as an object") };
    object
}

pub(super) fn holds_schemas(keyword: &str) -> bool {
    NAMED.contains(&keyword) || UNNAMED.contains(&keyword)
}

/// Visits `schema` and then each schema in it, with its place as a JSON pointer.
pub(super) fn each_schema(schema: &mut Object, place: &str, visit: &mut dyn FnMut(&mut Object, &str)) {
    visit(schema, place);
    for (keyword, value) in schema.iter_mut().filter(|(keyword, _)| holds_schemas(keyword)) {
        let inner: Vec<(String, &mut Value)> = if value.is_object() && !NAMED.contains(&keyword.as_str()) {
            vec![(String::new(), value)]
        } else {
            match value {
                Value::Object(named) => {
                    named.iter_mut().map(|(name, one)| (format!("/{name}"), one)).collect()
                }
                Value::Array(list) => {
                    list.iter_mut().zip(0..).map(|(one, index)| (format!("/{index}"), one)).collect()
                }
                _ => Vec::new(),
            }
        };
        for (name, one) in inner {
            if let Value::Object(one) = one {
                each_schema(one, &format!("{place}/{keyword}{name}"), visit);
            }
        }
    }
}

/// The schemas that lie directly in it.
pub(super) fn inner_schemas(schema: &Object) -> Vec<&Value> {
    let holders = schema.iter().filter(|(keyword, _)| holds_schemas(keyword));
    holders
        .flat_map(|(keyword, value)| match value {
            Value::Object(named) if NAMED.contains(&keyword.as_str()) => named.values().collect(),
            Value::Array(list) => list.iter().collect(),
            one => vec![one],
        })
        .collect()
}

/// `None` if it has no `type`.
pub(super) fn type_names(schema: &Object) -> Option<impl Iterator<Item = &str>> {
    let given = schema.get("type")?;
    Some(given.as_array().map_or(std::slice::from_ref(given), Vec::as_slice).iter().filter_map(Value::as_str))
}

/// What the schema's `$ref` points at, within `root`.
pub(super) fn referent<'a>(schema: &Object, root: &'a Object) -> Option<&'a Object> {
    match schema.get("$ref")?.as_str()?.strip_prefix('#')? {
        "" => Some(root),
        pointer => {
            let path = pointer.strip_prefix('/')?;
            let (first, rest) = path.split_at(path.find('/').unwrap_or(path.len()));
            root.get(first)?.pointer(rest)?.as_object()
        }
    }
}

pub(super) fn list<'a>(schema: &'a Object, keyword: &str) -> &'a [Value] {
    schema.get(keyword).and_then(Value::as_array).map_or(&[], Vec::as_slice)
}

const TYPES: [&str; 6] = ["string", "number", "boolean", "null", "array", "object"];

/// The types that a value may have. `steps` bounds the search, which past that takes any to be possible.
pub(super) fn types_of(schema: &Object, root: &Object, steps: &mut usize) -> Vec<&'static str> {
    let mut types = TYPES.to_vec();
    let Some(left) = steps.checked_sub(1) else { return types };
    *steps = left;
    let mut keep = |only: Vec<&str>| types.retain(|one| only.contains(one));
    if let Some(names) = type_names(schema) {
        keep(names.map(|name| if name == "integer" { "number" } else { name }).collect());
    }
    let choices = [schema.get("const").map_or(&[][..], std::slice::from_ref), list(schema, "enum")];
    choices
        .iter()
        .filter(|values| !values.is_empty())
        .for_each(|values| keep(values.iter().map(type_of).collect()));
    let mut of = |one: &Value| one.as_object().map_or(TYPES.to_vec(), |one| types_of(one, root, steps));
    list(schema, "allOf").iter().for_each(|one| keep(of(one)));
    for options in
        [list(schema, "anyOf"), list(schema, "oneOf")].into_iter().filter(|options| !options.is_empty())
    {
        keep(options.iter().flat_map(&mut of).collect());
    }
    referent(schema, root).into_iter().for_each(|referent| keep(types_of(referent, root, steps)));
    types
}

fn type_of(value: &Value) -> &'static str {
    match value {
        Value::String(_) => "string",
        Value::Number(_) => "number",
        Value::Bool(_) => "boolean",
        Value::Null => "null",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}

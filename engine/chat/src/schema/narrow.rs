//! Rewrites what schema generators emit into what llguidance takes. A value that matches the result matches the
//! original too.

use serde_json::{Value, json};

use super::walk::{Object, each_schema, list, referent};

/// These say what a string is for, and nothing of its form.
const FREE_FORMATS: [&str; 6] = ["binary", "password", "path", "file-path", "directory-path", "textarea"];
/// How zod's pattern for an address begins. The format already rules both out.
const EMAIL_LOOKAHEADS: &str = r"^(?!\.)(?!.*\.\.)";

/// llguidance's own formats let through the year 0, 29 February of any year and a 60th second, none of which
/// clients can parse.
const REAL_DAY: &str = concat!(
    "(?:(?:[1-9]...|0[1-9]..|00[1-9].|000[1-9])-(?:(?:0[13-9]|1.)-..|02-(?:[01].|2[0-8]))",
    "|(?:..(?:0[48]|[2468][048]|[13579][26])|(?:0[48]|[2468][048]|[13579][26])00)-02-29)",
);
const REAL_TIME: &str = "..:..:[0-5][^z]*$";

pub(super) fn narrow(schema: &mut Object) {
    let mut tags = Vec::new();
    each_schema(schema, "#", &mut |one, _| {
        drop_harmless_keywords(one);
        rewrite_formats(one);
        // A discriminator is the schema's own word that no value matches two.
        let tag =
            one.get("discriminator").and_then(|discriminator| discriminator.get("propertyName")).cloned();
        if let Some(tag) = tag.filter(|_| !one.contains_key("anyOf"))
            && let Some(options) = one.shift_remove("oneOf")
        {
            one.insert("anyOf".into(), options);
            tags.push(tag);
        }
    });
    each_schema(schema, "#", &mut |one, _| {
        let Some(Value::Object(properties)) = one.get("properties") else { return };
        let is_declared = |name: &Value| name.as_str().is_some_and(|name| properties.contains_key(name));
        let mut required = list(one, "required").to_vec();
        for tag in tags.iter().filter(|tag| is_declared(tag)) {
            if !required.contains(tag) {
                required.push(tag.clone());
            }
        }
        if !required.is_empty() && one.get("required").is_none_or(Value::is_array) {
            one.insert("required".into(), required.into());
        }
    });
}

fn drop_harmless_keywords(schema: &mut Object) {
    schema.retain(|keyword, value| match keyword.as_str() {
        "deprecated" | "x-guidance" => false,
        "uniqueItems" => *value != false,
        "propertyNames" => *value != json!({"type": "string"}),
        "format" => !FREE_FORMATS.iter().any(|format| value == format),
        "$schema" => value.as_str().is_some_and(|address| address.contains("json-schema.org/draft")),
        _ => true,
    });
}

fn rewrite_formats(schema: &mut Object) {
    let text = |keyword| schema.get(keyword).and_then(Value::as_str);
    let (format, pattern) = match (text("format"), text("pattern")) {
        (Some("email"), Some(pattern)) => ("email", pattern.replacen(EMAIL_LOOKAHEADS, "^", 1)),
        (Some(format @ ("uuid1" | "uuid3" | "uuid4" | "uuid5" | "uuid7")), None) => {
            ("uuid", format!("^.{{14}}{}.{{4}}[89ab]", &format[4..]))
        }
        (Some("date"), None) => ("date", format!("^{REAL_DAY}")),
        (Some("time"), None) => ("time", format!("^{REAL_TIME}")),
        (Some("date-time"), None) => ("date-time", format!("^{REAL_DAY}T{REAL_TIME}")),
        _ => return,
    };
    schema.extend([("format".into(), format.into()), ("pattern".into(), pattern.into())]);
}

/// Puts the members of a root that only points at a definition into the root.
pub(super) fn inline_root(schema: &mut Object) {
    if let Some(definition) = referent(schema, schema).cloned()
        && definition
            .keys()
            .all(|keyword| !schema.contains_key(keyword) || keyword == "type" || keyword == "description")
    {
        schema.shift_remove("$ref");
        schema.extend(definition);
    }
}

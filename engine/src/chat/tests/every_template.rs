//! Whatever the grammar lets a model write, in any template that llama.cpp ships, parses to what the schema asks.

use numaserve_protocol::FunctionCall;

use super::*;

/// Without those that llama.cpp cannot read, or that are for speech and take no plain question.
fn chat_templates() -> Vec<(String, ChatFormat)> {
    let files = std::fs::read_dir(unpacked("templates"))
        .unwrap()
        .map(|file| file.unwrap().file_name().into_string().unwrap());
    let mut names = Vec::from_iter(files.filter_map(|name| name.strip_suffix(".jinja").map(String::from)));
    names.sort();
    let formats = names.into_iter().filter_map(|name| Some((name.clone(), format_on(&SMALL, &name).ok()?)));
    formats
        .filter(|(_, format)| {
            format.render(&[Message::new(Role::User, "q")], &ChatOptions::default()).is_ok()
        })
        .collect()
}

fn varied() -> Value {
    json!({
        "城市": {"type": "string", "pattern": "^[a-z\"\\\\ ]{2,4}$"},
        "items": {"type": "array", "maxItems": 0},
        "when": {"type": "string", "format": "date"},
        "count": {"type": "integer", "minimum": 10, "maximum": 20},
        "日期": {"anyOf": [{"type": "string", "enum": ["a", "nullable"]}, {"type": "null"}]},
        "inner": {"type": "object", "properties": {"z": {"type": "boolean"}, "y": {"type": "array", "items": {"enum": [1.5, "b"]}, "maxItems": 2}}, "required": ["z"]},
    })
}

#[test]
fn random_replies_that_the_grammar_allows_are_valid_calls_and_answers() {
    let tools = json!([tool("a_b", varied(), &["count", "城市"]), tool("a-b", json!({}), &[])]);
    let answer = tools[0]["function"]["parameters"].clone();
    let (templates, mut problems) = (chat_templates(), Vec::new());
    for (name, format) in &templates {
        println!("{name}: {}", format.tool_mode());
        let calling = syntax(format, json!({"tools": tools, "tool_choice": "required"}));
        let shown = format.render(&[Message::new(Role::User, "q")], &typed(json!({"tools": tools})));
        if !shown.as_ref().is_ok_and(|prompt| prompt.contains("a-b")) {
            problems.push(format!("{name}: {shown:?}"));
        }
        let answering = syntax(format, json!({"tools": [], "json_schema": answer}));
        for (seed, syntax) in (0..4).zip([&calling, &calling, &calling, &answering]) {
            let (mut recognizer, start) = syntax.recognizer().unwrap();
            recognizer.end_thinking();
            let text = recognizer.sample(&start, &mut fastrand::Rng::with_seed(seed)).unwrap_or_default();
            let text = String::from_utf8_lossy(&text);
            let reply = read_by_character(syntax, &text);
            let is_valid = |name: &str, arguments: &str| {
                calling.is_valid(&FunctionCall { name: name.into(), arguments: arguments.into() })
            };
            let is_right = if seed < 3 {
                !reply.2.is_empty() && reply.2.iter().all(|(name, arguments)| is_valid(name, arguments))
            } else {
                serde_json::from_str::<Value>(&reply.1).is_ok_and(|value| {
                    value["count"].as_u64().is_some_and(|count| (10..=20).contains(&count))
                })
            };
            if !is_right || reply.2 != read(syntax, [&*text]).2 {
                problems.push(format!("{name}, seed {seed}: {text:?} gave {reply:?}"));
            }
        }
    }
    assert!(problems.is_empty(), "{}", problems.join("\n"));
    let native = templates.iter().filter(|(_, format)| format.tool_mode() == "native").count();
    assert!(templates.len() >= 70 && native >= 55, "{native} of {}", templates.len());
}

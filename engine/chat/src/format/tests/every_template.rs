//! Whatever the grammar lets a model write, in any template that llama.cpp ships, parses to what the schema asks.

use numaserve_protocol::FunctionCall;

use super::*;

/// Without those that llama.cpp cannot read, or that are for speech and take no plain question.
pub(super) fn chat_templates() -> Vec<(String, ChatFormat)> {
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
        "inner": {"type": "object", "properties": {"z": {"type": "boolean"}, "y": {"type": "array", "items": {"enum": [1.5, "b"]}, "maxItems": 2}}, "required": ["z"], "additionalProperties": false},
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
            let text = random_reply(syntax, seed);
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

fn wide_turn(calls: usize) -> Vec<Message> {
    let mut messages = long_conversation(1, calls);
    let rounds = messages.split_off(messages.len() - 2 * calls);
    let tool_calls = rounds.iter().flat_map(|message| message.tool_calls.clone()).collect();
    messages.push(Message { tool_calls, ..Message::new(Role::Assistant, "") });
    messages.extend(rounds.into_iter().filter(|message| message.role == Role::Tool));
    messages
}

#[test]
fn a_long_conversation_is_rendered_once_to_the_same_prompt_and_its_abridgement_begins_the_same_reply() {
    let mut compared = 0;
    for (name, format) in chat_templates() {
        for (rounds, messages) in
            [("0", long_conversation(8, 0)), ("4", long_conversation(8, 4)), ("wide", wide_turn(5))]
        {
            let apply = |messages: &[Message], wants_only_prompt| {
                format
                    .apply(Inputs {
                        wants_only_prompt,
                        ..Inputs::new(&format.adapt(messages.into(), &[]), &[])
                    })
                    .ok()
            };
            let Some(whole) = apply(&messages, false) else { continue };
            let short = apply(&history::skeleton(&messages), false).unwrap();
            assert_eq!(apply(&messages, true).unwrap().prompt, whole.prompt, "{name}");
            assert_eq!(short.generation_prompt, whole.generation_prompt, "{name} after {rounds} rounds");
            compared += 1;
        }
    }
    assert!(compared >= 200, "{compared}");
    assert_eq!(history::skeleton(&wide_turn(500)).len(), history::skeleton(&wide_turn(5)).len());
}

/// A call of the one tool, which has this schema, as the grammar lets a model write it.
fn random_call(format: &ChatFormat, parameters: &Value, seed: u64) -> (Syntax, String) {
    let tools =
        json!([{"function": {"name": "f", "description": "d", "parameters": parameters, "strict": true}}]);
    let options = json!({"tools": tools, "tool_choice": "required", "parallel_tool_calls": false});
    let syntax = syntax(format, options);
    let text = random_reply(&syntax, seed);
    (syntax, text)
}

#[test]
fn an_argument_whose_type_depends_on_another_can_be_written_and_read() {
    let option = |kind: &str, value: Value| {
        tool("", json!({"kind": {"const": kind}, "v": value}), &["kind", "v"])["function"]["parameters"]
            .take()
    };
    let parameters =
        json!({"anyOf": [option("a", json!({"const": "5 apples"})), option("b", json!({"const": 5}))]});
    let mut problems = Vec::new();
    for (name, format) in chat_templates() {
        for seed in 0..4 {
            let (syntax, text) = random_call(&format, &parameters, seed);
            let calls = read_by_character(&syntax, &text).2;
            let is_valid = |(name, arguments)| syntax.is_valid(&FunctionCall { name, arguments });
            if calls.is_empty() || !calls.iter().cloned().all(is_valid) {
                problems.push(format!("{name}: {text:?} gave {calls:?}"));
            }
        }
    }
    assert!(problems.is_empty(), "{}", problems.join("\n"));
}

#[test]
fn a_long_argument_streams_before_its_call_ends() {
    let parameters =
        &tool("", json!({"text": {"const": "begun and ended"}}), &["text"])["function"]["parameters"];
    let held_back = chat_templates().into_iter().filter(|(_, format)| {
        let (syntax, text) = random_call(format, parameters, 0);
        let reply = gathered(syntax.reader(&[]).push(&text[..text.rfind("ended").unwrap()], None));
        !reply.2.iter().any(|(_, arguments)| arguments.contains("begun"))
    });
    assert_eq!(Vec::from_iter(held_back.map(|(name, _)| name)), [""; 0]);
}

#[test]
fn no_template_refuses_a_past_that_clients_replay_or_drops_its_last_question() {
    let [user, assistant, system] =
        ["user", "assistant", "system"].map(|role| move |text: &str| json!({"role": role, "content": text}));
    let call = json!({"id": "toolu_01-other_server", "function": {"name": "f", "arguments": "{}"}});
    let calling = json!({"role": "assistant", "tool_calls": [call]});
    let explaining =
        json!({"role": "assistant", "content": "a", "reasoning_content": "t", "tool_calls": [call]});
    let result = json!({"role": "tool", "tool_call_id": call["id"], "content": "r"});
    let pasts = [
        ("two questions", json!([user("q")])),
        ("two answers", json!([user("q"), assistant("a"), assistant("b")])),
        ("a greeting", json!([system("s"), assistant("a")])),
        ("an empty answer", json!([user("q"), assistant("")])),
        ("a foreign id", json!([user("q"), calling, result, assistant("a")])),
        ("a question after a result", json!([user("q"), calling, result])),
        ("a call without a result", json!([user("q"), calling])),
        ("text and thought before a call", json!([user("q"), explaining, result])),
        ("a late system message", json!([user("q"), system("s")])),
    ];
    let mut problems = Vec::new();
    for (name, format) in chat_templates() {
        for (past, messages) in &pasts {
            let mut messages: Vec<Message> = typed(messages.clone());
            messages.push(Message::new(Role::User, "the last question"));
            let options = ChatOptions::default();
            let syntax = format.syntax(&ReplySpec::new(&messages, &options, ""));
            match syntax.and_then(|_| format.render(&messages, &options)) {
                Ok(prompt) if prompt.contains("the last question") => {}
                other => problems.push(format!("{name}, {past}: {:?}", other.map_err(|error| error.message))),
            }
        }
    }
    assert!(problems.is_empty(), "{}", problems.join("\n"));
}

#[test]
fn a_begun_answer_ends_the_prompt_where_the_template_puts_an_answers_text() {
    let messages = [Message::new(Role::User, "q"), Message::new(Role::Assistant, "It is ")];
    let render = |format: &ChatFormat| format.render_begun(&messages, &ChatOptions::default());
    let failing = chat_templates()
        .into_iter()
        .filter(|(_, format)| !render(format).is_ok_and(|text| text.ends_with("It is ")));
    assert_eq!(Vec::from_iter(failing.map(|(name, _)| name)), [""; 0]);
    assert!(render(&format(GPT_OSS)).unwrap().ends_with("<|channel|>final<|message|>It is "));
    assert!(render(&format(QWEN_3)).unwrap().ends_with("</think>\n\nIt is "));
}

#[test]
fn a_templates_refusal_is_its_own_sentence() {
    let source = "{% for message in messages %}{% if message.content == 'no' %}{{ raise_exception('Say yes.') }}\
                  {% endif %}{{ message.content }}{% endfor %}";
    let format =
        ChatFormat::new(&SMALL, &ChatSpec { template: Some(source.into()), ..ChatSpec::default() }).unwrap();
    let refusal = format.render(&[Message::new(Role::User, "no")], &ChatOptions::default()).unwrap_err();
    assert_eq!(refusal.message, "the model's chat template refused the messages: Say yes.");
}

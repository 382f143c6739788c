//! A tool whose one argument is held to a grammar.

use numaserve_protocol::{ErrorDetail, FunctionCall};

use super::every_template::chat_templates;
use super::*;

/// It has what Codex's grammar for patches has: an import, an alias, and a pattern that may be empty.
const EDITS: &str = r#"
start: "BEGIN" LF edit+ "END" LF?
edit: "add " /(.+)/ LF line+ | "drop " /(.+)/ LF
line: "+" /(.*)/ LF -> added
%import common.LF
"#;

fn held_to(format: &ChatFormat, grammar: Value) -> Result<Syntax, ErrorDetail> {
    let tools = [tool("f", json!({"input": {"type": "string"}}), &["input"])];
    let options = json!({"tools": tools, "text_grammars": {"f": grammar}, "tool_choice": "required"});
    Syntax::new(format, &[Message::new(Role::User, "q")], &typed(options))
}

#[test]
fn the_text_matches_as_it_is_before_json_escapes_it() {
    let words = Vec::from_iter((0..1000).map(|at| format!("\"word{at}\"")));
    let patch = "BEGIN\nadd é \"q\".py\n+\tx = '\\n' \x01\x7f/\n+\ndrop b\nEND";
    for (grammar, valid, invalid) in [
        (
            json!({"lark": EDITS}),
            &[patch, "BEGIN\ndrop b\nEND\n"][..],
            &["BEGIN\nEND", "BEGIN\ndrop b\n", ""][..],
        ),
        (json!({"lark": "start: \"(\" start* \")\""}), &["(()(()))"], &["(()", "())"]),
        (json!({"lark": "start: \"a\"\r\n  | \"b\"\r\n\r\n"}), &["a", "b"], &["ab"]),
        (json!({"regex": r"\w+\s\p{Lu}\p{L}*\W"}), &["é1 Éa!"], &["a a!"]),
        (json!({"lark": format!("start: {}", words.join(" | "))}), &["word999"], &["word1000"]),
        (json!({"regex": r#"\d*/"?"#}), &["/", "12/\""], &["a1/", "1/a"]),
    ] {
        let [json, markup] = [QWEN_3, QWEN_3_5].map(|name| held_to(&format(name), grammar.clone()).unwrap());
        for (text, is_valid) in
            valid.iter().map(|text| (text, true)).chain(invalid.iter().map(|text| (text, false)))
        {
            let arguments = json!({"input": text});
            let in_json =
                format!("<tool_call>\n{{\"name\": \"f\", \"arguments\": {arguments}}}\n</tool_call>");
            let in_markup = format!(
                "</think>\n\n<tool_call>\n<function=f>\n<parameter=input>\n{text}\n</parameter>\n</function>\n</tool_call>"
            );
            for (syntax, reply) in [(&json, in_json), (&markup, in_markup)] {
                assert_eq!(accepts(syntax, &reply), is_valid, "{reply}");
                if is_valid {
                    let written: Value = serde_json::from_str(&read(syntax, [&*reply]).2[0].1).unwrap();
                    assert_eq!(written, arguments);
                }
            }
        }
    }
}

#[test]
fn an_escape_begins_only_where_it_can_end() {
    let syntax = held_to(&format(QWEN_3), json!({"regex": r"a\nb"})).unwrap();
    let (mut recognizer, start) = syntax.recognizer().unwrap();
    for (text, can_go_on) in
        [(r"a\nb\", false), (r"a\", true), (r"a\u000", true), (r"a\u001", false), (r"a\t", false)]
    {
        let reply = format!("<tool_call>\n{{\"name\": \"f\", \"arguments\": {{\"input\": \"{text}");
        assert_eq!(recognizer.after_text(&start, reply.as_bytes()).is_some(), can_go_on, "{text}");
    }
}

#[test]
fn any_character_may_be_escaped_and_only_its_own_escape_begins() {
    let format = format(QWEN_3);
    let call = |text: &str| format!("<tool_call>\n{{\"name\": \"f\", \"arguments\": {{\"input\": \"{text}");
    for character in ['<', 'é', '→', '\u{d7ff}', '\u{e000}', '😀', '\u{10000}', '\u{10ffff}'] {
        let syntax =
            held_to(&format, json!({"regex": format!(r"\x{{{:x}}}", u32::from(character))})).unwrap();
        let (mut recognizer, start) = syntax.recognizer().unwrap();
        let escape = String::from_iter(
            character.encode_utf16(&mut [0; 2]).iter().map(|unit| format!(r"\u{unit:04x}")),
        );
        for at in 1..escape.len() {
            let state = recognizer.after_text(&start, call(&escape[..at]).as_bytes()).unwrap();
            let next = Vec::from_iter(
                (0..=u8::MAX).filter(|&byte| recognizer.after_text(&state, &[byte]).is_some()),
            );
            let wanted = escape.as_bytes()[at];
            assert!(
                next.contains(&wanted) && next.iter().all(|byte| byte.eq_ignore_ascii_case(&wanted)),
                "{escape} {at}"
            );
        }
        assert!(accepts(&syntax, &call(&format!("{escape}\"}}}}\n</tool_call>"))), "{escape}");
    }
}

#[test]
fn in_every_template_a_random_call_has_a_text_of_the_grammar() {
    let texts = ["a\n\"b\"\n", "c\\\td"];
    let grammar = json!({"lark": format!("start: {} | {}", json!(texts[0]), json!(texts[1]))});
    let mut problems = Vec::new();
    for (name, format) in chat_templates() {
        let syntax = held_to(&format, grammar.clone()).unwrap();
        for seed in 0..4 {
            let reply = random_reply(&syntax, seed);
            let calls = read_by_character(&syntax, &reply).2;
            let is_right = |(name, arguments): (String, String)| {
                let written: Value = serde_json::from_str(&arguments).unwrap_or_default();
                texts.iter().any(|text| written["input"] == *text)
                    && syntax.is_valid(&FunctionCall { name, arguments })
            };
            if calls.is_empty() || !calls.iter().cloned().all(is_right) {
                problems.push(format!("{name}: {reply:?} gave {calls:?}"));
            }
        }
    }
    assert!(problems.is_empty(), "{}", problems.join("\n"));
}

#[test]
fn a_grammar_that_cannot_be_enforced_is_refused_with_the_reason() {
    let format = format(QWEN_3);
    let doubling = String::from_iter((0..30).map(|at| format!("A{at}: A{next} A{next}\n", next = at + 1)));
    for (grammar, reason) in [
        (json!({"lark": "start: missing"}), "missing"),
        (json!({"lark": "start: start"}), "allows no text"),
        (json!({"lark": "start: word\nword[max_tokens=3]: /[a-z]+/"}), "max_tokens"),
        (json!({"lark": format!("start: {}\"a\"{}", "(".repeat(5000), ")".repeat(5000))}), "nested"),
        (json!({"lark": format!("start: A0\n{doubling}A30: \"a\"")}), "too big"),
        (json!({"regex": "(?=a)a"}), "look-around"),
    ] {
        let message = held_to(&format, grammar).err().unwrap().message;
        assert!(message.starts_with("the grammar of the tool `f` cannot be enforced"), "{message}");
        assert!(message.contains(reason), "{message}");
    }
}

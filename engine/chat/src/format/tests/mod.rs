mod every_template;
mod limits;
mod scripted;
mod syntax_cache;
mod text_grammars;

use numaserve_protocol::{Piece, Role};
use serde_json::{Value, json};

use super::*;
use crate::testing::*;

fn format(template: &str) -> ChatFormat {
    format_on(&SMALL, template).unwrap()
}

fn tool(name: &str, properties: Value, required: &[&str]) -> Value {
    let parameters = json!({"type": "object", "properties": properties, "required": required, "additionalProperties": false});
    json!({"function": {"name": name, "description": "d", "parameters": parameters, "strict": true}})
}

/// Two tools, and whatever `more` sets.
fn options(more: Value) -> ChatOptions {
    let weather = json!({
        "city": {"type": "string"},
        "days": {"type": "integer", "minimum": 1, "maximum": 7},
        "unit": {"type": "string", "enum": ["C", "F"]},
    });
    let note = json!({"tags": {"type": "array", "items": {"type": "string"}}});
    let tools = [tool("get_weather", weather, &["city"]), tool("get-weather", note, &[])];
    let mut options = json!({"tools": tools, "parallel_tool_calls": true});
    options.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    typed(options)
}

fn syntax(format: &ChatFormat, more: Value) -> Syntax {
    Syntax::new(format, &[Message::new(Role::User, "q")], &options(more)).unwrap()
}

fn accepts(syntax: &Syntax, reply: &str) -> bool {
    let (mut recognizer, start) = syntax.recognizer().unwrap();
    recognizer.after_text(&start, reply.as_bytes()).is_some_and(|state| recognizer.can_end(&state))
}

/// What the grammar lets a model write after its thinking. Empty if that comes to a dead end.
fn random_reply(syntax: &Syntax, seed: u64) -> String {
    let (mut recognizer, start) = syntax.recognizer().unwrap();
    recognizer.end_thinking();
    let text = recognizer.sample(&start, &mut fastrand::Rng::with_seed(seed)).unwrap_or_default();
    String::from_utf8_lossy(&text).into()
}

/// As a client puts the pieces together: reasoning, content, and each call's name and arguments.
#[derive(Debug, Default, PartialEq)]
struct Reply(String, String, Vec<(String, String)>);

fn gathered(pieces: impl IntoIterator<Item = Piece>) -> Reply {
    let mut reply = Reply::default();
    for piece in pieces {
        match piece {
            Piece::Reasoning(text) => reply.0 += &text,
            Piece::Text(text) => reply.1 += &text,
            Piece::CallStart { call, name, .. } => {
                assert_eq!(call, reply.2.len());
                reply.2.push((name, String::new()));
            }
            Piece::Arguments { call, text } => reply.2[call].1 += &text,
        }
    }
    reply
}

fn read<'a>(syntax: &Syntax, texts: impl IntoIterator<Item = &'a str>) -> Reply {
    let mut reader = syntax.reader(&[]);
    let texts = texts.into_iter().map(|text| (text, None)).chain([("", Some(Ending::Whole))]);
    gathered(texts.flat_map(|(text, ending)| reader.push(text, ending)))
}

fn read_by_character(syntax: &Syntax, text: &str) -> Reply {
    read(syntax, text.split_inclusive(|_| true))
}

mod every_template;
mod limits;
mod scripted;

use numaserve_protocol::{Delta, Role};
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
    format.syntax(&[Message::new(Role::User, "q")], &options(more)).unwrap()
}

fn accepts(syntax: &Syntax, reply: &str) -> bool {
    let (mut recognizer, start) = syntax.recognizer().unwrap();
    recognizer.after_text(&start, reply.as_bytes()).is_some_and(|state| recognizer.can_end(&state))
}

/// As a client puts the deltas together: reasoning, content, and each call's name and arguments.
#[derive(Debug, Default, PartialEq)]
struct Reply(String, String, Vec<(String, String)>);

fn read<'a>(syntax: &Syntax, pieces: impl IntoIterator<Item = &'a str>) -> Reply {
    let (mut reader, mut reply) = (syntax.reader(&[]), Reply::default());
    for (piece, ending) in pieces.into_iter().map(|piece| (piece, None)).chain([("", Some(Ending::Whole))]) {
        let Delta { content, reasoning_content, tool_calls } = reader.push(piece, ending);
        (reply.0, reply.1) = (reply.0 + &reasoning_content, reply.1 + &content);
        for call in tool_calls {
            assert_eq!(call.id.is_some(), call.index == reply.2.len());
            reply.2.extend(call.function.name.map(|name| (name, String::new())));
            reply.2[call.index].1 += &call.function.arguments;
        }
    }
    reply
}

fn read_by_character(syntax: &Syntax, text: &str) -> Reply {
    read(syntax, text.split_inclusive(|_| true))
}

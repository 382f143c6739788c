//! Finds out what a template can do, by trying it.

use numaserve_llama::ChatTemplate;
use numaserve_protocol::{
    ChatOptions, Function, FunctionCall, Message, Piece, Role, Tool, ToolCall, ToolChoice,
};
use serde_json::{Value, json};

use super::native::Layout;
use super::template::{Inputs, apply};
use super::{ChatFormat, Ending, Syntax};
use crate::schema::into_object;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Abilities {
    pub shows_tools: bool,
    /// Even after a message that has no calls.
    pub shows_results: bool,
    pub shows_parallel_calls: bool,
    pub shows_later_system_messages: bool,
    pub thinks: bool,
    /// How llama.cpp's parser wants arguments, if it can be used for calls.
    pub native_calls: Option<Layout>,
}

/// Of every type, each a constant.
fn arguments() -> Value {
    json!({"a_list": [1, "b"], "count": 12, "flag": true, "inner": {"key": "c"}, "probeargument": "a \"text\""})
}

fn tool() -> Tool {
    let arguments = into_object(arguments());
    let kinds = ["array", "integer", "boolean", "object", "string"];
    let property = |((name, value), kind): ((&String, _), _)| {
        (name.clone(), json!({"type": kind, "description": "d", "const": value}))
    };
    let properties = Value::from_iter(arguments.iter().zip(kinds).map(property));
    let required = Vec::from_iter(arguments.keys());
    let schema = json!({"type": "object", "properties": properties, "required": required, "additionalProperties": false});
    let parameters = into_object(schema);
    Tool {
        function: Function { name: "probetool".into(), description: "d".into(), parameters, strict: true },
    }
}

/// A question, that many calls, and their results.
fn exchange(calls: usize) -> Vec<Message> {
    let id = |index| format!("probeid0{index}");
    let call = |index| {
        let arguments = json!({"probeargument": format!("probecall{index}")}).to_string();
        ToolCall { id: id(index), function: FunctionCall { name: "probetool".into(), arguments } }
    };
    let result = |index| Message {
        tool_call_id: Some(id(index)),
        name: Some("probetool".into()),
        ..Message::new(Role::Tool, format!("proberesult{index}"))
    };
    let calling = Message { tool_calls: (0..calls).map(call).collect(), ..Message::new(Role::Assistant, "") };
    [Message::new(Role::User, "q"), calling].into_iter().chain((0..calls).map(result)).collect()
}

impl Abilities {
    pub(super) fn of(template: &ChatTemplate) -> Self {
        let (question, tools) = ([Message::new(Role::User, "q")], [tool()]);
        let shows = |messages: &[Message], texts: &[&str]| {
            let applied = apply(template, Inputs::new(messages, &tools));
            applied.is_ok_and(|applied| texts.iter().all(|text| applied.prompt.contains(text)))
        };
        let chat =
            [(Role::User, "q"), (Role::Assistant, "a"), (Role::System, "probelater"), (Role::User, "q")];
        let mut without_calls = exchange(1);
        without_calls[1] = Message::new(Role::Assistant, "a");
        let shows_tools = shows(&question, &["probetool", "probeargument"]);
        let calling =
            apply(template, Inputs { tool_choice: ToolChoice::Auto, ..Inputs::new(&question, &tools) });
        let layout = calling.ok().and_then(|applied| Layout::of(&applied.peg()));
        Self {
            shows_tools,
            shows_results: shows(&without_calls, &["proberesult0"]),
            shows_parallel_calls: shows(
                &exchange(2),
                &["probecall0", "probecall1", "proberesult0", "proberesult1"],
            ),
            shows_later_system_messages: shows(
                &chat.map(|(role, text)| Message::new(role, text)),
                &["probelater"],
            ),
            thinks: apply(template, Inputs::new(&question, &[]))
                .is_ok_and(|applied| applied.supports_thinking),
            native_calls: layout
                .filter(|_| shows_tools && shows(&exchange(1), &["probecall0", "proberesult0"])),
        }
    }
}

/// Whether a call that the grammar forces is parsed as that very call.
pub(super) fn calls_survive(format: &ChatFormat) -> bool {
    let options =
        ChatOptions { tools: vec![tool()], tool_choice: ToolChoice::Required, ..ChatOptions::default() };
    let parsed_arguments = || {
        let syntax = Syntax::new(format, &[Message::new(Role::User, "q")], &options).ok()?;
        let (mut recognizer, start) = syntax.recognizer()?;
        recognizer.end_thinking();
        let reply = String::from_utf8(recognizer.sample(&start, &mut fastrand::Rng::with_seed(0))?).ok()?;
        let pieces = syntax.reader(&[]).push(&reply, Some(Ending::Whole));
        pieces.iter().find_map(|piece| match piece {
            Piece::Arguments { call: 0, text } => serde_json::from_str::<Value>(text).ok(),
            _ => None,
        })
    };
    parsed_arguments() == Some(arguments())
}

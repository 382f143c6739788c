//! Tools for a model whose template, or llama.cpp's parser for it, has none that work.

use numaserve_protocol::{Function, Message, Role, Tool, ToolCall};
use serde_json::json;

use super::history::Joiner;
use super::probe::Abilities;
use crate::grammar::{CharRange, Id, Node, Peg, tag};

/// llama.cpp's `COMMON_CHAT_FORMAT_PEG_NATIVE`, which takes arguments as JSON.
pub(super) const MAPPER: i32 = 2;
/// What models write before a JSON call. We always write the first: Granite 3.1 does too, though its template
/// asks for the second, and it stops calling once it sees that one in its own turns.
const MARKS: [&str; 5] =
    ["<tool_call>", "<|tool_call|>", "[TOOL_CALLS]", "<|python_tag|>", "<function_call>"];
/// This one is also a word, so it counts only with its bracket.
const PHI_MARK: &str = "functools";
const CLOSERS: [&str; 4] = ["</tool_call>", "<|/tool_call|>", "</function_call>", "```"];

/// Puts the tools, the calls and the results into plain messages.
pub(super) fn adapt(
    messages: Vec<Message>,
    tools: &[Tool],
    abilities: &Abilities,
    source: &str,
) -> Vec<Message> {
    let (mark, names_mark) = (MARKS[0], MARKS.iter().any(|mark| source.contains(mark)));
    let mut joiner = Joiner::default();
    for mut message in messages {
        if message.role == Role::Tool && !abilities.shows_results {
            let name = json!(message.name.unwrap_or_default());
            joiner.add_as_user(format!("<tool_result name={name}>\n{}\n</tool_result>", message.content));
            continue;
        }
        let call = |ToolCall { function, .. }| {
            format!(r#"{{"name": {}, "arguments": {}}}"#, json!(function.name), function.arguments)
        };
        let calls = Vec::from_iter(message.tool_calls.drain(..).map(call));
        if !calls.is_empty() {
            message.content += &format!("{mark}[{}]", calls.join(", "));
        }
        joiner.keep(message);
    }
    let mut messages = joiner.messages;
    let has_system = messages.first().is_some_and(|first| first.role == Role::System);
    // A template that names a mark does so in the system prompt that it writes when there is none.
    if !tools.is_empty() && (has_system || !names_mark || !abilities.shows_tools) {
        let guide = guide(if abilities.shows_tools { &[] } else { tools }, mark);
        if has_system {
            messages[0].content.extend(["\n\n", &guide]);
        } else {
            messages.insert(0, Message::new(Role::System, guide));
        }
    }
    messages
}

fn guide(tools: &[Tool], mark: &str) -> String {
    let line = |Tool { function }: &Tool| {
        let Function { name, description, parameters, .. } = function;
        format!("{}\n", json!({"name": name, "description": description, "parameters": parameters}))
    };
    format!(
        "You have tools.\n{}When you need one, reply with {mark} and then a JSON list of calls, each with a \
         \"name\" and \"arguments\". Once you have the results, use them to answer.",
        String::from_iter(tools.iter().map(line))
    )
}

/// A reply of calls or, unless they are required, of text that calls may follow.
pub(super) fn reply(peg: &mut Peg, tools: &[&str], is_required: bool) -> Id {
    let (space, end) = (peg.add(Node::Space), peg.add(Node::End));
    let calls = calls(peg, tools);
    // Only at the very start is a call known by its shape alone.
    let only_calls = peg.sequence([space, calls, end]);
    if is_required {
        return only_calls;
    }
    let delimiters = MARKS.into_iter().map(String::from).chain([format!("{PHI_MARK}[")]).collect();
    let text = peg.add(Node::Until { delimiters });
    let parts = [peg.tagged(tag::CONTENT, text), peg.optional(calls)];
    let text_first = peg.sequence(parts);
    peg.choice([only_calls, text_first])
}

fn calls(peg: &mut Peg, tools: &[&str]) -> Id {
    let (space, arguments) = (peg.add(Node::Space), json_value(peg));
    let each = Vec::from_iter(tools.iter().map(|name| call(peg, name, arguments)));
    let one = peg.choice(each);
    let list = listed(peg, ["[", "]"], one, false);
    let marks = [&MARKS[..], &[PHI_MARK]].concat();
    let [mark, fence, closer] = [&marks[..], &["```json"], &CLOSERS].map(|texts| {
        let text = peg.one_of(texts);
        let spaced = peg.sequence([text, space]);
        peg.optional(spaced)
    });
    // Or the parser would take the next block's fence for the end of this one.
    let json_fence = peg.literal("```json");
    let not_a_fence = peg.add(Node::Not { child: json_fence });
    let closer = peg.sequence([not_a_fence, closer]);
    let closer = peg.optional(closer);
    let parts = [mark, fence, peg.choice([list, one]), space, closer];
    let block = peg.sequence(parts);
    peg.at_least(1, block)
}

fn call(peg: &mut Peg, name: &str, arguments: Id) -> Id {
    let space = peg.add(Node::Space);
    let [open, name_key, colon, quote, name, comma, close] =
        ["{", "\"name\"", ":", "\"", name, ",", "}"].map(|text| peg.literal(text));
    let [open, name, close] = [(tag::CALL_OPEN, open), (tag::NAME, name), (tag::CALL_CLOSE, close)]
        .map(|(tag, id)| peg.tagged(tag, id));
    let (key, brace) = (peg.one_of(&["\"arguments\"", "\"parameters\""]), peg.literal("{"));
    let brace = peg.add(Node::And { child: brace });
    let head = peg.sequence([
        open, space, name_key, space, colon, space, quote, name, quote, space, comma, space, key, space,
        colon, space, brace,
    ]);
    let parts = [peg.atomic(head), peg.tagged(tag::ARGUMENTS, arguments), space, peg.atomic(close)];
    let whole = peg.sequence(parts);
    peg.tagged(tag::CALL, whole)
}

fn listed(peg: &mut Peg, brackets: [&str; 2], item: Id, may_be_empty: bool) -> Id {
    let (space, [open, close], comma) =
        (peg.add(Node::Space), brackets.map(|text| peg.literal(text)), peg.literal(","));
    let another = peg.sequence([comma, space, item, space]);
    let parts = [item, space, peg.at_least(0, another)];
    let items = peg.sequence(parts);
    let items = if may_be_empty { peg.optional(items) } else { items };
    peg.sequence([open, space, items, close])
}

/// Loose about numbers and words, which the schema's matcher is not.
pub(super) fn json_value(peg: &mut Peg) -> Id {
    const NAME: &str = "generic-value";
    let (value, space) = (peg.add(Node::Ref { name: NAME.into() }), peg.add(Node::Space));
    let [quote, colon] = ["\"", ":"].map(|text| peg.literal(text));
    let inside = peg.add(Node::String { delimiter: '"' });
    let string = peg.sequence([quote, inside, quote]);
    let member = peg.sequence([string, space, colon, space, value]);
    let ranges = [('0', '9'), ('a', 'z'), ('E', 'E'), ('+', '+'), ('-', '.')];
    let ranges = ranges.map(|(start, end)| CharRange { start: start.into(), end: end.into() }).into();
    let scalar =
        peg.add(Node::Chars { pattern: String::new(), ranges, negated: false, min_count: 1, max_count: -1 });
    let [object, array] = [("generic-object", ["{", "}"], member), ("generic-array", ["[", "]"], value)].map(
        |(name, brackets, item)| {
            let child = listed(peg, brackets, item, true);
            peg.add(Node::Rule { child, name: name.into(), trigger: false })
        },
    );
    let any = peg.choice([object, array, string, scalar]);
    peg.rules.insert(NAME.into(), any);
    any
}

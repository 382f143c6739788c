//! llama.cpp's own parser of calls, built so that no name or schema of a client's can trouble it.

use aho_corasick::AhoCorasick;
use numaserve_protocol::{Function, Tool};
use serde_json::{Value, json};

use crate::grammar::{CharRange, Node, Peg, UNNAMED_ARGUMENT, tag};
use crate::schema::{Parameter, Parameters, Schema, Types, into_object};

/// One of them ends an argument's name in each format that gives arguments markup of their own.
const AFTER_A_NAME: [char; 5] = ['>', '<', '"', '=', '\n'];

/// How a template's calls hold their arguments.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Layout {
    Json,
    /// Each argument has markup of its own.
    Tagged,
    /// The template sorts them by name, and so does a model that learned from it.
    Sorted,
}

impl Layout {
    /// `None` if the parser reads no calls.
    pub(super) fn of(peg: &Peg) -> Option<Self> {
        peg.has_tag(peg.root, tag::CALL).then(|| match peg.has_tag(peg.root, tag::ARGUMENT) {
            true => Self::Tagged,
            false if peg.is_gemma() => Self::Sorted,
            false => Self::Json,
        })
    }
}

/// Tools with only their arguments' types, and with stand-ins for all names. llama.cpp would fail on keywords
/// that it does not know, and takes names that differ only in punctuation or outside ASCII for the same.
///
/// No argument is required, because llama.cpp's parsers take only optional ones in any order.
#[derive(Default)]
pub(super) struct Outline {
    pub tools: Vec<Tool>,
    names: Vec<String>,
    /// The stand-in for each tool's undeclared arguments, with the names that are declared.
    unnamed: Vec<(String, Vec<String>)>,
    /// The stand-ins that are tried as JSON before the same text is taken as a string.
    tentative: Vec<String>,
}

fn stand_in(index: usize) -> String {
    format!("name{index}x")
}

fn schema_of(types: &Types) -> Value {
    match types.first().filter(|_| types.len() == 1) {
        Some(only) => json!({"type": only}),
        // Not a list of types, which some templates fail on.
        None => json!({"anyOf": Value::from_iter(types.iter().map(|kind| json!({"type": kind})))}),
    }
}

impl Outline {
    pub(super) fn of(tools: &[(String, Schema)], layout: Layout) -> Self {
        let mut outline = Self::default();
        for (name, schema) in tools {
            let Parameters { named, unnamed } =
                if layout == Layout::Tagged { Parameters::of(schema) } else { Parameters::default() };
            let mut properties = json!({});
            for (name, parameter) in &named {
                outline.add_argument(&mut properties, name, parameter);
            }
            // Last, because the parser takes the first that fits.
            for stand_in in outline.add_argument(&mut properties, "", &unnamed) {
                outline.unnamed.push((stand_in, named.keys().cloned().collect()));
            }
            let parameters = into_object(json!({"type": "object", "properties": properties, "required": []}));
            let function =
                Function { name: outline.hide(name), description: String::new(), parameters, strict: false };
            outline.tools.push(Tool { function });
        }
        outline
    }

    /// Gives its stand-ins. It may get two, because most parsers take whatever may be a string for one.
    fn add_argument(&mut self, properties: &mut Value, name: &str, parameter: &Parameter) -> Vec<String> {
        let (strings, others): (Types, Types) =
            parameter.types.iter().partition(|&&kind| kind == "string" && parameter.needs_json);
        let mut stand_ins = Vec::new();
        for types in [others, strings].iter().filter(|types| !types.is_empty()) {
            let stand_in = self.hide(name);
            properties[&stand_in] = schema_of(types);
            stand_ins.push(stand_in);
        }
        self.tentative.extend(stand_ins.iter().rev().skip(1).cloned());
        stand_ins
    }

    fn hide(&mut self, name: &str) -> String {
        self.names.push(name.into());
        stand_in(self.names.len() - 1)
    }

    /// Makes a parser that was built for the outline into one for the real tools.
    pub(super) fn finish(&self, peg: &mut Peg) {
        self.hold_back_tentative_arguments(peg);
        let places = Vec::from_iter(self.unnamed.iter().map(|(stand_in, declared)| {
            let is_place =
                |node: &Node| matches!(node, Node::Literal { literal } if literal.contains(stand_in));
            (Vec::from_iter((0..peg.nodes.len()).filter(|&id| is_place(&peg.nodes[id]))), declared)
        }));
        let stand_ins = AhoCorasick::new((0..self.names.len()).map(stand_in)).expect("the names are few");
        peg.texts_mut().for_each(|text| *text = stand_ins.replace_all(text, &self.names));
        for (places, declared) in places {
            // A format that repeats the name in a closing tag has no way to say that it is the same one.
            let node = if places.len() == 1 {
                undeclared_name(peg, declared)
            } else {
                Node::Choice { children: Vec::new() }
            };
            places.into_iter().for_each(|id| peg.nodes[id] = node.clone());
        }
        let_text_hold_braces(peg);
        let_harmony_call_again(peg);
        let_calls_stream(peg);
    }

    /// A stream cannot take back a `5` that turns out to begin `5 apples`.
    fn hold_back_tentative_arguments(&self, peg: &mut Peg) {
        let tentative = AhoCorasick::new(&self.tentative).expect("the names are few");
        for id in 0..peg.nodes.len() {
            if peg.nodes[id].has_tag(tag::ARGUMENT)
                && peg.tagged_text(id, tag::ARGUMENT_NAME).is_some_and(|name| tentative.is_match(name))
            {
                let child = peg.add(peg.nodes[id].clone());
                peg.nodes[id] = Node::Atomic { child };
            }
        }
    }
}

fn undeclared_name(peg: &mut Peg, declared: &[String]) -> Node {
    let whole_names = declared.iter().flat_map(|name| AFTER_A_NAME.map(|end| format!("{name}{end}")));
    let whole_names = Vec::from_iter(whole_names.map(|name| peg.literal(&name)));
    let child = peg.choice(whole_names);
    let ranges = AFTER_A_NAME.into_iter().map(|end| (end, end)).chain([('\0', ' ')]);
    let ranges = ranges.map(|(start, end)| CharRange { start: start.into(), end: end.into() }).collect();
    let name = Node::Chars { pattern: String::new(), ranges, negated: true, min_count: 1, max_count: -1 };
    let parts = [Node::Not { child }, name].map(|node| peg.add(node));
    Node::Rule { child: peg.sequence(parts), name: UNNAMED_ARGUMENT.into(), trigger: false }
}

/// Where calls have no mark, as with Llama 3, every `{` would have to begin one.
fn let_text_hold_braces(peg: &mut Peg) {
    for node in &mut peg.nodes {
        if let Node::Until { delimiters } = node
            && delimiters[..] == ["{"]
        {
            *delimiters = vec![r#"{"name":"#.into(), r#"{"type": "function""#.into()];
        }
    }
}

/// llama.cpp's parser for gpt-oss ends at the first call.
fn let_harmony_call_again(peg: &mut Peg) {
    const START: &str = "<|start|>assistant";
    let is_start = |node: &Node| matches!(node, Node::Literal { literal } if literal == START);
    let rule = peg.rules.get("tool-call").copied().filter(|_| peg.rules.contains_key("preamble"));
    let Some(rule) =
        rule.filter(|&rule| peg.has_tag(rule, tag::CALL) && peg.find(peg.root, is_start).is_some())
    else {
        return;
    };
    let call = peg.add(peg.nodes[rule].clone());
    let parts = [peg.one_of(&["<|end|>", "<|call|>"]), peg.literal(START), call];
    let another = peg.sequence(parts);
    peg.nodes[rule] = Node::Sequence { children: vec![call, peg.at_least(0, another)] };
}

/// Where no mark ends a tool's name, as with GLM, llama.cpp holds back all of a call that has no required
/// argument. It is enough to wait until the name has ended.
fn let_calls_stream(peg: &mut Peg) {
    for id in 0..peg.nodes.len() {
        let Node::Atomic { child } = peg.nodes[id] else { continue };
        let Node::Sequence { children } = &peg.nodes[child] else { continue };
        let mut parts = children.clone();
        if parts.first().is_some_and(|&open| peg.has_tag(open, tag::CALL_OPEN))
            && peg.has_tag(child, tag::ARGUMENT)
        {
            let child = peg.one_of(&["<", " ", "\t", "\r", "\n"]);
            let opening = [parts[0], peg.add(Node::And { child })];
            let opening = peg.sequence(opening);
            parts[0] = peg.atomic(opening);
            peg.nodes[id] = Node::Sequence { children: parts };
        }
    }
}

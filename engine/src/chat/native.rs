//! llama.cpp's own parser of calls, built so that no name or schema of a client's can trouble it.

use aho_corasick::AhoCorasick;
use numaserve_protocol::{Function, Tool};
use serde_json::{Value, json};

use crate::grammar::{Node, Peg, tag};
use crate::schema::{Parameter, Schema};

/// Tools with only their arguments' types, and with stand-ins for all names. llama.cpp would fail on keywords
/// that it does not know, and takes names that differ only in punctuation or outside ASCII for the same.
pub(super) struct Outline {
    pub tools: Vec<Tool>,
    names: Vec<String>,
}

fn stand_in(index: usize) -> String {
    format!("name{index}x")
}

impl Outline {
    pub(super) fn of(tools: &[(String, Schema)]) -> Self {
        let mut names = Vec::new();
        let mut hide = |name: &String| {
            names.push(name.clone());
            stand_in(names.len() - 1)
        };
        let outline = |(name, schema): &(String, Schema)| {
            let (mut properties, mut required) = (json!({}), Vec::new());
            for Parameter { name, types, is_required } in
                schema.parameters.iter().filter(|one| !one.types.is_empty())
            {
                let name = hide(name);
                properties[&name] = match types[..] {
                    [only] => json!({"type": only}),
                    // Not a list of types, which some templates fail on.
                    _ => json!({"anyOf": Value::from_iter(types.iter().map(|kind| json!({"type": kind})))}),
                };
                required.extend(is_required.then_some(name));
            }
            let parameters =
                [("type", "object".into()), ("properties", properties), ("required", Value::from(required))];
            let parameters = parameters.into_iter().map(|(keyword, value)| (keyword.into(), value)).collect();
            Tool {
                function: Function {
                    name: hide(name),
                    description: String::new(),
                    parameters,
                    strict: false,
                },
            }
        };
        Self { tools: tools.iter().map(outline).collect(), names }
    }

    /// Makes a parser that was built for the outline into one for the real tools.
    pub(super) fn finish(&self, peg: &mut Peg) {
        let stand_ins = AhoCorasick::new((0..self.names.len()).map(stand_in)).expect("the names are few");
        peg.texts_mut().for_each(|text| *text = stand_ins.replace_all(text, &self.names));
        let_text_hold_braces(peg);
        let_harmony_call_again(peg);
    }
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

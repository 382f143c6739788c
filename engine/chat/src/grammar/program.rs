//! A [`Peg`] as steps over single bytes, with the JSON that its parser would write put in between.

use std::collections::HashMap;

use super::lookahead::{Claim, Lookahead, Texts};
use super::peg::{Id, Node, Peg, UNNAMED_ARGUMENT, tag};

/// So that no model can fill its answer with blanks.
const MOST_SPACES: usize = 32;
const MOST_TABS: usize = 8;
const SPACES: &[u8] = b" \t\n\r\x0b\x0c";

pub(super) type OpId = usize;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct ByteSet([u128; 2]);

impl ByteSet {
    fn of(has: impl Fn(u8) -> bool) -> Self {
        let half = |first: u8| (0..128).filter(|bit| has(first + bit)).fold(0, |set, bit| set | 1 << bit);
        Self([half(0), half(128)])
    }

    fn only(byte: u8) -> Self {
        let mut set = Self([0; 2]);
        set.0[usize::from(byte / 128)] = 1 << (byte % 128);
        set
    }

    pub(super) fn has(&self, byte: u8) -> bool {
        self.0[usize::from(byte / 128)] >> (byte % 128) & 1 == 1
    }
}

/// What becomes of a byte.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Role {
    Markup,
    Reasoning,
    Content,
    Json,
    /// It goes into a JSON string, escaped.
    StringText,
}

/// What every path through an op includes.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Needs {
    pub thought: bool,
    pub call: bool,
}

pub(super) enum Op {
    Byte(ByteSet, Role),
    Sequence(Vec<OpId>),
    Choice(Vec<OpId>),
    Repeat {
        child: OpId,
        min: usize,
        max: Option<usize>,
    },
    /// The next byte is one of these, or there is none.
    NextIn(ByteSet),
    Look(Lookahead),
    /// Begins the JSON for the schema with this index.
    Open {
        schema: usize,
        is_call: bool,
    },
    Write(&'static [u8]),
    /// Writes what must come before a member, and then this much of it.
    Key(String),
    /// Another member could come, if a JSON is open.
    HasMoreKeys,
    /// The next value could be a string, if a JSON is open.
    TakesString,
    /// Ends the JSON, if one is open.
    Close,
    Descend,
    Ascend,
}

pub(super) struct Program {
    pub ops: Vec<Op>,
    pub needs: Vec<Needs>,
    pub lists: Vec<Texts>,
    pub root: OpId,
}

impl Program {
    /// `tools` names the first schemas. The one after them is the answer's.
    pub(super) fn compile(peg: &Peg, tools: &[&str]) -> Self {
        let program = Self { ops: Vec::new(), needs: Vec::new(), lists: Vec::new(), root: 0 };
        let mut compiler = Compiler { peg, tools, program, compiled: HashMap::new(), bytes: HashMap::new() };
        compiler.program.root = compiler.node(peg.root, Role::Markup);
        compiler.program
    }
}

struct Compiler<'a> {
    peg: &'a Peg,
    tools: &'a [&'a str],
    program: Program,
    compiled: HashMap<(Id, Role), OpId>,
    bytes: HashMap<(ByteSet, Role), OpId>,
}

impl Compiler<'_> {
    fn node(&mut self, id: Id, role: Role) -> OpId {
        if let Some(&op) = self.compiled.get(&(id, role)) {
            return op;
        }
        // Its place is taken first, because a rule can lead back to itself.
        let place = self.sequence([]);
        self.compiled.insert((id, role), place);
        let op = self.translate(id, role);
        self.program.ops[place] = Op::Sequence(vec![op]);
        self.program.needs[place] = self.program.needs[op];
        place
    }

    fn translate(&mut self, id: Id, role: Role) -> OpId {
        let count = |count: i32| usize::try_from(count).ok();
        match &self.peg.nodes[id] {
            Node::Epsilon | Node::Start => self.sequence([]),
            Node::End => self.next_in(|_| false),
            Node::Any => self.byte(|_| true, role),
            // Gemma writes none, and its grammar has none before a comma, so one there could lead nowhere.
            Node::Space if role == Role::Json && self.peg.is_gemma() => self.sequence([]),
            Node::Space => self.space(role),
            Node::Literal { literal } => {
                let bytes =
                    Vec::from_iter(literal.bytes().map(|byte| self.byte_in(ByteSet::only(byte), role)));
                self.sequence(bytes)
            }
            node @ Node::Chars { min_count, max_count, .. } => {
                let byte = self.byte(|byte| is_in_class(node, byte), role);
                self.repeat(byte, count(*min_count).unwrap_or(0), count(*max_count))
            }
            // A call's id. No schema checks it, and the parser would fail on a bad escape.
            Node::String { delimiter } if role == Role::Markup => {
                let is_plain =
                    |byte: u8| byte.is_ascii_graphic() && char::from(byte) != *delimiter && byte != b'\\';
                let plain = self.byte(is_plain, role);
                self.repeat(plain, 0, None)
            }
            Node::String { delimiter } => {
                let plain = self.byte(|byte| char::from(byte) != *delimiter && byte != b'\\', role);
                let escape = [self.byte(|byte| byte == b'\\', role), self.byte(|_| true, role)];
                let either = Op::Choice(vec![plain, self.sequence(escape)]);
                let either = self.add(either);
                self.repeat(either, 0, None)
            }
            Node::Until { delimiters } => {
                // Text that the parser skips gives way to reasoning, as content does.
                let role = if role == Role::Markup { Role::Content } else { role };
                let list = self.list(delimiters.iter().cloned());
                let one =
                    [self.add(Op::Look(Lookahead::new(Claim::NoneFollows, list))), self.byte(|_| true, role)];
                let one = self.sequence(one);
                let parts = [
                    self.repeat(one, 0, None),
                    self.add(Op::Look(Lookahead::new(Claim::OneFollowsOrEnd, list))),
                ];
                self.sequence(parts)
            }
            Node::Choice { children } => {
                let options = children.iter().map(|&child| self.node(child, role)).collect();
                self.add(Op::Choice(options))
            }
            Node::Repetition { child, min_count, max_count } => {
                // The parser takes any text for reasoning that has no opening mark, so that is never skipped.
                let first = self.peg.children(*child).first().map(|&first| &self.peg.nodes[first]);
                let is_unmarked_thought =
                    *max_count == 1 && first.is_some_and(|first| first.has_tag(tag::REASONING));
                let child = self.turn(*child, role);
                self.repeat(
                    child,
                    count(*min_count).unwrap_or(0).max(is_unmarked_thought.into()),
                    count(*max_count),
                )
            }
            Node::And { child } => self.lookahead(*child, Claim::OneFollows),
            Node::Not { child } => self.lookahead(*child, Claim::NoneFollows),
            Node::Schema { child, .. } if role == Role::Content => {
                let open = Op::Open { schema: self.tools.len(), is_call: false };
                self.between([open], *child, Role::Json, [Op::Close])
            }
            Node::Rule { child, name, .. } => self.rule(name, *child, role),
            Node::Tag { child, tag } => self.tagged(tag, *child, role),
            _ => {
                let children =
                    Vec::from_iter(self.peg.children(id).into_iter().map(|child| self.node(child, role)));
                self.sequence(children)
            }
        }
    }

    /// One turn of a repeat. Where it is another argument, what separates them needs one to be left.
    fn turn(&mut self, id: Id, role: Role) -> OpId {
        let is_argument =
            role == Role::Markup && self.peg.has_tag(id, tag::ARGUMENT) && !self.peg.has_tag(id, tag::CALL);
        if is_argument { self.between([Op::HasMoreKeys], id, role, []) } else { self.node(id, role) }
    }

    /// Mirrors what llama.cpp makes of each tag.
    fn tagged(&mut self, name: &str, child: Id, role: Role) -> OpId {
        let (peg, quote) = (self.peg, || [Op::Write(b"\"")]);
        match name {
            tag::REASONING => {
                let op = self.between([], child, Role::Reasoning, []);
                self.program.needs[op].thought = true;
                op
            }
            tag::CONTENT => self.node(child, Role::Content),
            tag::CALL => {
                let name = peg.tagged_text(child, tag::NAME);
                match self.tools.iter().position(|&tool| Some(tool) == name) {
                    Some(schema) => {
                        self.between([Op::Open { schema, is_call: true }], child, Role::Markup, [Op::Close])
                    }
                    None => self.add(Op::Choice(Vec::new())),
                }
            }
            // Before the closing text, so that a call that lacks something cannot begin to end.
            tag::CALL_CLOSE => self.between([Op::Close], child, role, []),
            tag::ARGUMENTS if peg.has_tag(child, tag::ARGUMENT) => {
                self.between([], child, Role::Markup, [Op::Close])
            }
            tag::ARGUMENTS => self.between([], child, Role::Json, [Op::Close]),
            tag::ARGUMENT => {
                let is_unnamed =
                    |node: &Node| matches!(node, Node::Rule { name, .. } if name == UNNAMED_ARGUMENT);
                if peg.find(child, is_unnamed).is_some() {
                    return self.between([Op::Key("\"".into())], child, Role::Markup, []);
                }
                let key =
                    Op::Key(format!("{}:", serde_json::json!(peg.tagged_text(child, tag::ARGUMENT_NAME))));
                // DeepSeek's markup says that it is a string before the value begins.
                if peg.has_tag(child, tag::STRING_VALUE) && !peg.has_tag(child, tag::JSON_VALUE) {
                    self.between([key, Op::TakesString], child, Role::Markup, [])
                } else {
                    self.between([key], child, Role::Markup, [])
                }
            }
            // The blank ends a number.
            tag::JSON_VALUE => self.between([], child, Role::Json, [Op::Write(b" ")]),
            tag::STRING_VALUE => self.between(quote(), child, Role::StringText, quote()),
            _ => self.node(child, role),
        }
    }

    /// Gemma's values, and the name of an undeclared argument, are JSON but for their quotes.
    fn rule(&mut self, name: &str, child: Id, role: Role) -> OpId {
        let quote = || [Op::Write(b"\"")];
        match name {
            UNNAMED_ARGUMENT => self.between([], child, Role::StringText, [Op::Write(b"\":")]),
            "gemma4-string" => self.between(quote(), child, Role::Markup, []),
            "gemma4-string-content" => self.between([], child, Role::StringText, quote()),
            "gemma4-dict-key-name" => self.between(quote(), child, Role::StringText, quote()),
            _ if role == Role::Json
                && ["-array", "-object", "-dict"].iter().any(|kind| name.ends_with(kind)) =>
            {
                self.between([Op::Descend], child, role, [Op::Ascend])
            }
            _ => self.node(child, role),
        }
    }

    fn between<const B: usize, const A: usize>(
        &mut self,
        before: [Op; B],
        child: Id,
        role: Role,
        after: [Op; A],
    ) -> OpId {
        let mut parts = before.map(|op| self.add(op)).to_vec();
        parts.push(self.node(child, role));
        parts.extend(after.map(|op| self.add(op)));
        self.sequence(parts)
    }

    fn space(&mut self, role: Role) -> OpId {
        let blanks = if role == Role::Json {
            let indents = [(b' ', 0, MOST_SPACES), (b'\t', 1, MOST_TABS)].map(|(blank, min, max)| {
                let blank = self.byte_in(ByteSet::only(blank), role);
                self.repeat(blank, min, Some(max))
            });
            let line = [self.byte(|byte| byte == b'\n', role), self.add(Op::Choice(indents.into()))];
            let options = vec![self.sequence([]), self.byte(|byte| byte == b' ', role), self.sequence(line)];
            self.add(Op::Choice(options))
        } else {
            let blank = self.byte(|byte| SPACES.contains(&byte), role);
            self.repeat(blank, 0, Some(MOST_SPACES))
        };
        let no_more = self.next_in(|byte| !SPACES.contains(&byte));
        self.sequence([blanks, no_more])
    }

    /// One that is too rich to follow is taken to hold.
    fn lookahead(&mut self, child: Id, claim: Claim) -> OpId {
        if let (class @ Node::Chars { .. }, Claim::NoneFollows) = (&self.peg.nodes[child], claim) {
            return self.next_in(|byte| !is_in_class(class, byte));
        }
        let Some(texts) = self.spellings(child) else { return self.sequence([]) };
        let list = self.list(texts);
        self.add(Op::Look(Lookahead::new(claim, list)))
    }

    fn spellings(&self, id: Id) -> Option<Vec<String>> {
        match &self.peg.nodes[id] {
            Node::Literal { literal } if !literal.is_empty() => Some(vec![literal.clone()]),
            Node::Choice { children } => children
                .iter()
                .map(|&child| self.spellings(child))
                .collect::<Option<Vec<_>>>()
                .map(|all| all.concat()),
            _ => None,
        }
    }

    fn list(&mut self, texts: impl IntoIterator<Item = String>) -> usize {
        self.program.lists.push(texts.into_iter().map(String::into_bytes).collect());
        self.program.lists.len() - 1
    }

    fn byte(&mut self, has: impl Fn(u8) -> bool, role: Role) -> OpId {
        self.byte_in(ByteSet::of(has), role)
    }

    fn byte_in(&mut self, set: ByteSet, role: Role) -> OpId {
        self.bytes.get(&(set, role)).copied().unwrap_or_else(|| {
            let op = self.add(Op::Byte(set, role));
            self.bytes.insert((set, role), op);
            op
        })
    }

    fn next_in(&mut self, has: impl Fn(u8) -> bool) -> OpId {
        self.add(Op::NextIn(ByteSet::of(has)))
    }

    fn sequence(&mut self, parts: impl Into<Vec<OpId>>) -> OpId {
        self.add(Op::Sequence(parts.into()))
    }

    fn repeat(&mut self, child: OpId, min: usize, max: Option<usize>) -> OpId {
        self.add(Op::Repeat { child, min, max })
    }

    fn add(&mut self, op: Op) -> OpId {
        let known = &self.program.needs;
        let needs = |of: fn(Needs) -> bool| match &op {
            Op::Sequence(parts) => parts.iter().any(|&part| of(known[part])),
            Op::Choice(options) => !options.is_empty() && options.iter().all(|&option| of(known[option])),
            Op::Repeat { child, min, .. } => *min > 0 && of(known[*child]),
            Op::Open { is_call, .. } => of(Needs { thought: false, call: *is_call }),
            _ => false,
        };
        let needs = Needs { thought: needs(|needs| needs.thought), call: needs(|needs| needs.call) };
        self.program.needs.push(needs);
        self.program.ops.push(op);
        self.program.ops.len() - 1
    }
}

/// A byte of a longer character counts as in a class that has any such character.
fn is_in_class(class: &Node, byte: u8) -> bool {
    let Node::Chars { ranges, negated, .. } = class else { return false };
    if byte.is_ascii() {
        ranges.iter().any(|range| (range.start..=range.end).contains(&byte.into())) != *negated
    } else {
        *negated || ranges.iter().any(|range| range.end > 0x7f)
    }
}

//! llama.cpp's parser for a template's replies, in the form that it saves and loads.

use std::collections::{BTreeMap, HashSet};

use serde::{Deserialize, Serialize};

pub(crate) type Id = usize;

/// Our own rule, for the name of an argument that the schema allows but does not declare.
pub(crate) const UNNAMED_ARGUMENT: &str = "unnamed-argument";

/// What llama.cpp builds a message from.
pub(crate) mod tag {
    pub const REASONING: &str = "reasoning";
    pub const CONTENT: &str = "content";
    pub const CALL: &str = "tool";
    pub const CALL_OPEN: &str = "tool-open";
    pub const CALL_CLOSE: &str = "tool-close";
    pub const NAME: &str = "tool-name";
    pub const ARGUMENTS: &str = "tool-args";
    pub const ARGUMENT: &str = "tool-arg";
    pub const ARGUMENT_NAME: &str = "tool-arg-name";
    pub const JSON_VALUE: &str = "tool-arg-value";
    pub const STRING_VALUE: &str = "tool-arg-string-value";
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct CharRange {
    pub start: u32,
    pub end: u32,
}

/// A `max_count` of -1 is no limit.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "lowercase")]
pub(crate) enum Node {
    Epsilon,
    Start,
    End,
    Any,
    Space,
    Literal {
        literal: String,
    },
    Chars {
        pattern: String,
        ranges: Vec<CharRange>,
        negated: bool,
        min_count: i32,
        max_count: i32,
    },
    /// The inside of a quoted string.
    String {
        delimiter: char,
    },
    Until {
        delimiters: Vec<String>,
    },
    Sequence {
        children: Vec<Id>,
    },
    Choice {
        children: Vec<Id>,
    },
    Repetition {
        child: Id,
        min_count: i32,
        max_count: i32,
    },
    And {
        child: Id,
    },
    Not {
        child: Id,
    },
    Schema {
        child: Id,
        name: String,
        raw: bool,
    },
    Rule {
        child: Id,
        name: String,
        trigger: bool,
    },
    /// Shows nothing of itself until it is whole.
    Atomic {
        child: Id,
    },
    Tag {
        child: Id,
        tag: String,
    },
    Gbnf {
        child: Id,
        grammar: String,
    },
    Ac {
        child: Id,
        delimiters: Vec<String>,
    },
    Ref {
        name: String,
    },
}

impl Node {
    fn children_mut(&mut self) -> &mut [Id] {
        match self {
            Self::Sequence { children } | Self::Choice { children } => children,
            Self::Repetition { child, .. }
            | Self::And { child }
            | Self::Not { child }
            | Self::Schema { child, .. }
            | Self::Rule { child, .. }
            | Self::Atomic { child }
            | Self::Tag { child, .. }
            | Self::Gbnf { child, .. }
            | Self::Ac { child, .. } => std::slice::from_mut(child),
            _ => &mut [],
        }
    }

    pub(crate) fn has_tag(&self, wanted: &str) -> bool {
        matches!(self, Self::Tag { tag, .. } if tag == wanted)
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Peg {
    #[serde(rename = "parsers")]
    pub nodes: Vec<Node>,
    pub rules: BTreeMap<String, Id>,
    pub root: Id,
}

impl Peg {
    pub(crate) fn children(&self, id: Id) -> Vec<Id> {
        match &self.nodes[id] {
            Node::Ref { name } => self.rules.get(name).copied().into_iter().collect(),
            node => node.clone().children_mut().to_vec(),
        }
    }

    /// The first such node that `from` leads to.
    pub(crate) fn find(&self, from: Id, is_wanted: impl Fn(&Node) -> bool) -> Option<Id> {
        let (mut seen, mut to_do) = (HashSet::new(), vec![from]);
        while let Some(id) = to_do.pop() {
            if is_wanted(&self.nodes[id]) {
                return Some(id);
            } else if seen.insert(id) {
                to_do.extend(self.children(id).into_iter().rev());
            }
        }
        None
    }

    pub(crate) fn has_tag(&self, from: Id, tag: &str) -> bool {
        self.find(from, |node| node.has_tag(tag)).is_some()
    }

    pub(crate) fn is_gemma(&self) -> bool {
        self.rules.contains_key("gemma4-dict")
    }

    /// The text of the first node under `from` that has this tag.
    pub(crate) fn tagged_text(&self, from: Id, tag: &str) -> Option<&str> {
        let tagged = self.find(from, |node| node.has_tag(tag))?;
        match &self.nodes[self.find(tagged, |node| matches!(node, Node::Literal { .. }))?] {
            Node::Literal { literal } => Some(literal),
            _ => None,
        }
    }

    /// Every literal and delimiter.
    pub(crate) fn texts_mut(&mut self) -> impl Iterator<Item = &mut String> {
        self.nodes.iter_mut().flat_map(|node| match node {
            Node::Literal { literal } => std::slice::from_mut(literal),
            Node::Until { delimiters } => delimiters,
            _ => &mut [],
        })
    }

    /// Puts what `make` gives in place of each node with this tag.
    pub(crate) fn replace_tagged(&mut self, tag: &str, mut make: impl FnMut(&mut Self) -> Id) {
        for id in 0..self.nodes.len() {
            if self.nodes[id].has_tag(tag) {
                self.nodes[id] = Node::Sequence { children: vec![make(self)] };
            }
        }
    }

    /// Makes a text that this one does not match whole go to `other`.
    pub(crate) fn or_else(mut self, other: Self) -> Self {
        let (offset, renamed) = (self.nodes.len(), |name: &str| format!("other-{name}"));
        for mut node in other.nodes {
            node.children_mut().iter_mut().for_each(|child| *child += offset);
            if let Node::Ref { name } = &mut node {
                *name = renamed(name);
            }
            self.nodes.push(node);
        }
        self.rules.extend(other.rules.iter().map(|(name, id)| (renamed(name), id + offset)));
        let [space, end] = [Node::Space, Node::End].map(|node| self.add(node));
        let whole = self.sequence([self.root, space, end]);
        self.root = self.choice([whole, other.root + offset]);
        self
    }

    pub(crate) fn add(&mut self, node: Node) -> Id {
        self.nodes.push(node);
        self.nodes.len() - 1
    }

    pub(crate) fn literal(&mut self, text: &str) -> Id {
        self.add(Node::Literal { literal: text.into() })
    }

    pub(crate) fn one_of(&mut self, texts: &[&str]) -> Id {
        let children = texts.iter().map(|text| self.literal(text)).collect();
        self.add(Node::Choice { children })
    }

    pub(crate) fn sequence(&mut self, children: impl Into<Vec<Id>>) -> Id {
        self.add(Node::Sequence { children: children.into() })
    }

    pub(crate) fn choice(&mut self, children: impl Into<Vec<Id>>) -> Id {
        self.add(Node::Choice { children: children.into() })
    }

    pub(crate) fn optional(&mut self, child: Id) -> Id {
        self.add(Node::Repetition { child, min_count: 0, max_count: 1 })
    }

    pub(crate) fn at_least(&mut self, min_count: i32, child: Id) -> Id {
        self.add(Node::Repetition { child, min_count, max_count: -1 })
    }

    pub(crate) fn tagged(&mut self, tag: &str, child: Id) -> Id {
        self.add(Node::Tag { child, tag: tag.into() })
    }

    pub(crate) fn atomic(&mut self, child: Id) -> Id {
        self.add(Node::Atomic { child })
    }
}

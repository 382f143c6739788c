//! A tool's arguments by name and type, for a format that gives each of them markup of its own.

use std::collections::{BTreeMap, BTreeSet};

use super::Schema;
use super::scalar::{ScalarMatcher, ScalarPrefix};
use super::shape::{Shape, ValueId};

/// The bytes that a scalar of each type can begin with.
const FIRST_BYTES: [(&str, &[u8]); 4] =
    [("string", b"\""), ("number", b"-0123456789"), ("boolean", b"tf"), ("null", b"n")];

pub(crate) type Types = BTreeSet<&'static str>;

#[derive(Default)]
pub(crate) struct Parameter {
    /// Empty if it cannot be given.
    pub types: Types,
    /// Somewhere it cannot be a string, or it can be anything: to read its text as a string would be wrong.
    pub needs_json: bool,
}

impl Parameter {
    fn allow(&mut self, types: Types) {
        let is_anything = types.len() == FIRST_BYTES.len() + ["array", "object"].len();
        self.needs_json |= is_anything || !types.is_empty() && !types.contains("string");
        self.types.extend(types);
    }
}

#[derive(Default)]
pub(crate) struct Parameters {
    pub named: BTreeMap<String, Parameter>,
    pub unnamed: Parameter,
}

impl Parameters {
    pub(crate) fn of(Schema { shapes, scalars, .. }: &Schema) -> Self {
        let types_of_scalar = |scalar| {
            let (mut matcher, empty) = (ScalarMatcher::new(scalar), ScalarPrefix::default());
            let can_begin =
                |(_, bytes): &(_, &[u8])| bytes.iter().any(|&byte| matcher.extend(&empty, byte).is_some());
            Vec::from_iter(FIRST_BYTES.into_iter().filter(can_begin).map(|(name, _)| name))
        };
        let scalar_types = Vec::from_iter(scalars.iter().map(types_of_scalar));
        let types = |value: ValueId| {
            let types = shapes.of(value).flat_map(|shape| match shape {
                Shape::Scalar(id) => &scalar_types[*id][..],
                Shape::Array(_) => &["array"],
                Shape::Object(_) => &["object"],
            });
            types.copied().collect()
        };
        let mut parameters = Self::default();
        for shape in shapes.of(shapes.root) {
            let Shape::Object(object) = shape else { continue };
            for member in object.members.values() {
                parameters.named.entry(member.name.clone()).or_default().allow(types(member.value));
            }
            object.unnamed.iter().for_each(|&(_, value)| parameters.unnamed.allow(types(value)));
        }
        parameters
    }
}

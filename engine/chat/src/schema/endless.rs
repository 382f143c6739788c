//! Finds the `$ref`s that only an endless value could match. llguidance would let a model start on one.

use std::collections::HashSet;
use std::time::Instant;

use serde_json::Value;

use super::walk::{Object, each_schema, list, referent};

/// Removes them, and gives the place of the first. Past the deadline it stops looking.
pub(super) fn remove(schema: &mut Object, deadline: Instant) -> Option<String> {
    let mut references = Vec::new();
    each_schema(schema, "#", &mut |one, _| {
        references.extend(one.get("$ref").map(|target| Object::from_iter([("$ref".into(), target.clone())])));
    });
    let mut search = Search { root: schema, ending: HashSet::new(), visited: HashSet::new() };
    let endless: HashSet<Value> = loop {
        let known = search.ending.len();
        search.visited.clear();
        let unproved = references.iter().filter(|reference| !search.can_end(reference));
        let unproved = unproved.map(|reference| reference["$ref"].clone()).collect();
        if search.ending.len() == known {
            break unproved;
        } else if Instant::now() > deadline {
            return None;
        }
    };
    let mut first = None;
    each_schema(schema, "#", &mut |one, place| {
        if one.get("$ref").is_some_and(|target| endless.contains(target)) {
            one.shift_remove("$ref");
            first.get_or_insert_with(|| place.to_owned());
        }
    });
    first
}

struct Search<'a> {
    root: &'a Object,
    ending: HashSet<&'a Value>,
    /// In this pass. One that was met on the way to itself may yet be proved in the next.
    visited: HashSet<&'a Value>,
}

impl<'a> Search<'a> {
    fn can_end(&mut self, schema: &'a Object) -> bool {
        if let Some((target, referent)) = schema.get("$ref").zip(referent(schema, self.root)) {
            if !self.ending.contains(target) && self.visited.insert(target) && self.can_end(referent) {
                self.ending.insert(target);
            } else if !self.ending.contains(target) {
                return false;
            }
        }
        let is = |kind: &str| schema.get("type").is_some_and(|given| given == kind);
        let members = list(schema, "required").iter().filter(|_| is("object"));
        let members = members.filter_map(|name| schema.get("properties")?.get(name.as_str()?));
        let fewest = schema.get("minItems").and_then(Value::as_u64).filter(|_| is("array")).unwrap_or(0);
        let items = list(schema, "prefixItems")
            .iter()
            .chain(schema.get("items"))
            .zip(0..fewest)
            .map(|(item, _)| item);
        let mut ends = |one: &'a Value| one.as_object().is_none_or(|one| self.can_end(one));
        list(schema, "allOf").iter().chain(members).chain(items).all(&mut ends)
            && [list(schema, "anyOf"), list(schema, "oneOf")]
                .iter()
                .all(|options| options.is_empty() || options.iter().any(&mut ends))
    }
}

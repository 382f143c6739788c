//! JSON as pieces of text that are made as they are sent, so that a large answer is never whole in memory.

use std::iter::once;

use serde::Serialize;
use serde_json::Value;

pub(super) type Pieces = Box<dyn Iterator<Item = String> + Send>;

pub(super) fn of(value: impl Serialize) -> Pieces {
    Box::new(once(serde_json::to_string(&value).expect("its keys are strings")))
}

pub(super) fn list(items: impl Iterator<Item = Pieces> + Send + 'static) -> Pieces {
    let with_comma = |(index, item)| (index > 0).then(|| ",".to_owned()).into_iter().chain(item);
    Box::new(once("[".into()).chain(items.enumerate().flat_map(with_comma)).chain(once("]".into())))
}

/// The members of `object`, and then `more`.
pub(super) fn object<const N: usize>(object: &Value, more: [(&'static str, Pieces); N]) -> Pieces {
    let mut opening = object.to_string();
    opening.pop();
    let is_empty = opening == "{";
    let named = move |(index, (name, value))| {
        once(format!("{}\"{name}\":", if index == 0 && is_empty { "" } else { "," })).chain(value)
    };
    Box::new(once(opening).chain(more.into_iter().enumerate().flat_map(named)).chain(once("}".into())))
}

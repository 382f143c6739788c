//! A list of CPUs or nodes, as `[0, 1]` or as the kernel writes it: `"0-19,40-59"`.

use std::collections::BTreeSet;

use serde::Deserialize;
use toml::Value;

/// Linux has at most this many CPUs.
const MOST: usize = 8192;

/// Rising, and never empty.
#[derive(Deserialize)]
#[serde(try_from = "Value")]
pub struct Indexes(pub Vec<usize>);

impl TryFrom<Value> for Indexes {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        let mut indexes = BTreeSet::new();
        let items = value.as_array().map_or(std::slice::from_ref(&value), Vec::as_slice);
        match items.iter().try_for_each(|item| add(item, &mut indexes)) {
            Some(()) if !indexes.is_empty() => Ok(Self(indexes.into_iter().collect())),
            _ => Err(format!("expected indexes below {MOST}, as in [0, 1] or \"0-19,40-59\"")),
        }
    }
}

fn add(item: &Value, indexes: &mut BTreeSet<usize>) -> Option<()> {
    let text = item.as_integer().map(|index| index.to_string()).or(item.as_str().map(String::from))?;
    for range in text.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let [first, last] =
            [first, last].map(|end| end.trim().parse::<usize>().ok().filter(|&index| index < MOST));
        indexes.extend(Some(first?..=last?).filter(|range| !range.is_empty())?);
    }
    Some(())
}

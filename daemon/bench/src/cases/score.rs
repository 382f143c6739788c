//! Whether an answer is what a case expects, by its structure alone.

use serde::{Deserialize, Serialize};
use serde_json::Value;
use unicode_normalization::UnicodeNormalization;

/// An expected value that is an object with only this key gives a choice. `null` among it lets a field be absent.
pub(super) const CHOICE: &str = "one_of";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Call {
    pub name: String,
    pub arguments: super::Object,
}

impl Call {
    /// A call that its tools rule out would count against every candidate, unnoticed.
    pub(super) fn check_against(&self, tools: &[Value]) -> Result<(), String> {
        let Self { name, arguments } = self;
        let tool = tools.iter().map(|tool| &tool["function"]).find(|tool| tool["name"] == **name);
        let tool =
            tool.ok_or_else(|| format!("it expects a call of `{name:.60}`, which is not in `tools`"))?;
        for (argument, value) in arguments {
            let declared = tool["parameters"]["properties"][argument]["type"].as_str().unwrap_or_default();
            let is_ruled_out = |value: &Value| match value {
                Value::String(_) => ["integer", "number", "boolean", "array", "object"].contains(&declared),
                Value::Number(_) | Value::Bool(_) => ["string", "array", "object"].contains(&declared),
                _ => false,
            };
            let choices = value[CHOICE].as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
            if choices.iter().all(is_ruled_out) {
                return Err(format!(
                    "the tool takes `{argument:.60}` as the type {declared}; write the expected value as one"
                ));
            }
        }
        Ok(())
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub(crate) struct Expected {
    /// All of them and no more, in any order.
    pub calls: Option<Vec<Call>>,
    pub has_any_call: bool,
    /// A part of the answer.
    pub text: Option<String>,
    /// Strings that differ only in these are the same.
    pub ignored_letters: &'static str,
}

impl Expected {
    /// `calls` are names and arguments. `None` if nothing is expected.
    pub(crate) fn is_met(&self, text: &str, calls: &[(String, String)]) -> Option<bool> {
        let has_calls = self.calls.as_ref().map(|expected| self.can_pair(expected, calls));
        let has_text = self.text.as_ref().map(|part| folded(text).contains(&folded(part)));
        let has_any_call = self.has_any_call.then_some(!calls.is_empty());
        [has_calls, has_text, has_any_call].into_iter().flatten().reduce(|a, b| a && b)
    }

    /// Bipartite matching: a call may suit several expected ones, so an earlier call is reassigned if need be.
    fn can_pair(&self, expected: &[Call], calls: &[(String, String)]) -> bool {
        fn assign(call: usize, suits: &[Vec<bool>], taken: &mut [Option<usize>], tried: &mut [bool]) -> bool {
            (0..taken.len()).any(|place| {
                let is_free = suits[call][place]
                    && !std::mem::replace(&mut tried[place], true)
                    && taken[place].is_none_or(|other| assign(other, suits, taken, tried));
                taken[place] = if is_free { Some(call) } else { taken[place] };
                is_free
            })
        }
        let suited = |(name, arguments): &(String, String)| {
            let arguments: Value = serde_json::from_str(arguments).unwrap_or_default();
            let suits = |call: &Call| call.name == *name && self.has_fields(&call.arguments, &arguments);
            Vec::from_iter(expected.iter().map(suits))
        };
        let (suits, mut taken) = (Vec::from_iter(calls.iter().map(suited)), vec![None; expected.len()]);
        expected.len() == calls.len()
            && (0..calls.len()).all(|call| assign(call, &suits, &mut taken, &mut vec![false; calls.len()]))
    }

    fn has_fields(&self, expected: &super::Object, found: &Value) -> bool {
        found.as_object().is_some_and(|fields| fields.keys().all(|name| expected.contains_key(name)))
            && expected.iter().all(|(name, expected)| self.is_same(expected, &found[name]))
    }

    fn is_same(&self, expected: &Value, found: &Value) -> bool {
        let plain =
            |text: &str| folded(text.trim()).replace(|letter| self.ignored_letters.contains(letter), "");
        match (expected, found) {
            (Value::Object(fields), _) => match fields.get(CHOICE).and_then(Value::as_array) {
                Some(choices) if fields.len() == 1 => {
                    choices.iter().any(|choice| self.is_same(choice, found))
                }
                _ => self.has_fields(fields, found),
            },
            (Value::Array(expected), Value::Array(found)) => {
                expected.len() == found.len() && expected.iter().zip(found).all(|(a, b)| self.is_same(a, b))
            }
            (Value::String(expected), Value::String(found)) => plain(expected) == plain(found),
            (Value::Number(a), Value::Number(b)) if a.is_f64() || b.is_f64() => a.as_f64() == b.as_f64(),
            _ => expected == found,
        }
    }
}

/// Some systems save an accent apart from its letter, and models write the two as one.
fn folded(text: &str) -> String {
    text.to_lowercase().nfc().collect()
}

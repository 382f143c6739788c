//! How much a model may think, from what the request and the config say.

use numaserve_protocol::{Effort, ErrorDetail, Reasoning};
use serde_json::Value;

use super::efforts::Efforts;
use crate::schema::Object;

const SWITCH: &str = "enable_thinking";
/// The variables that hold the request itself.
const RESERVED: [&str; 5] = ["messages", "tools", "bos_token", "eos_token", "add_generation_prompt"];

pub(super) struct Thinking {
    /// In tokens. With zero, the template is told not to think.
    pub budget: Option<usize>,
    pub variables: Object,
}

impl Thinking {
    pub(super) fn of(
        request: &Reasoning,
        model: &Reasoning,
        thinks: bool,
        efforts: &Efforts,
        source: &str,
    ) -> Result<Self, ErrorDetail> {
        let refused = |param: &str, complaint: &str| {
            ErrorDetail::invalid(format!("`{param}` {complaint}")).with_param(param)
        };
        let has_say = |settings: &Reasoning| {
            let sets = |name| settings.chat_template_kwargs.contains_key(name);
            settings.reasoning_effort.is_some()
                || settings.reasoning_budget.is_some()
                || sets(SWITCH)
                || sets("reasoning_effort")
        };
        let settings = if has_say(request) { request } else { model };
        let mut variables = model.chat_template_kwargs.clone();
        variables.retain(|name, _| name != SWITCH && name != "reasoning_effort");
        variables.extend(
            settings.chat_template_kwargs.clone().into_iter().chain(request.chat_template_kwargs.clone()),
        );

        let switch = match variables.shift_remove(SWITCH) {
            None | Some(Value::Null) => None,
            Some(Value::Bool(is_on)) => Some(is_on),
            Some(_) => return Err(refused("chat_template_kwargs.enable_thinking", "must be true or false")),
        };
        let known = if variables.is_empty() { Vec::new() } else { names_in(source) };
        if let Some(name) =
            variables.keys().find(|name| RESERVED.contains(&name.as_str()) || !known.contains(&name.as_str()))
        {
            let complaint = "is not a variable that this model's chat template lets you set; leave it out";
            return Err(refused(&format!("chat_template_kwargs.{name:.80}"), complaint));
        }
        let effort = settings.reasoning_effort;
        let level = effort.and_then(|effort| efforts.nearest(effort));
        if !thinks && level.is_none() && effort > Some(Effort::Minimal) {
            return Err(refused(
                "reasoning_effort",
                "cannot be honoured: this model does not reason; leave it out or give `none`",
            ));
        } else if !thinks && switch == Some(true) && !source.contains(SWITCH) {
            return Err(refused(
                "chat_template_kwargs.enable_thinking",
                "cannot be honoured: this model does not reason",
            ));
        }
        variables.extend(level.map(|(_, name)| ("reasoning_effort".into(), name.into())));
        // Where the template has no level as low as the one asked for, a budget stands in.
        let is_met = level.is_some_and(|(level, _)| Some(level) <= effort);
        let of_effort = effort.and_then(|effort| match effort {
            Effort::None => Some(0),
            Effort::Minimal => Some(128),
            Effort::Low if !is_met => Some(512),
            Effort::Medium if !is_met => Some(2048),
            _ => None,
        });
        let is_off = switch == Some(false) || of_effort == Some(0);
        Ok(Self { budget: if is_off { Some(0) } else { settings.reasoning_budget.or(of_effort) }, variables })
    }

    pub(super) fn is_on(&self) -> bool {
        self.budget != Some(0)
    }
}

/// The words in a template's code: not those in its text, its strings or its comments.
fn names_in(source: &str) -> Vec<&str> {
    let is_word = |letter: char| letter.is_alphanumeric() || letter == '_';
    let (mut names, mut rest, mut is_code) = (Vec::new(), source, false);
    while let Some(first) = rest.chars().next() {
        let mut length = first.len_utf8();
        match (is_code, rest.get(..2).unwrap_or_default()) {
            (false, "{#") => length = rest.find("#}").unwrap_or(rest.len()),
            (false, "{{" | "{%") | (true, "}}" | "%}") => (is_code, length) = (!is_code, 2),
            (true, _) if is_word(first) => {
                length = rest.find(|letter| !is_word(letter)).unwrap_or(rest.len());
                names.push(&rest[..length]);
            }
            (true, _) if first == '"' || first == '\'' => {
                let mut is_escaped = false;
                let closes = |letter| {
                    let was_escaped = is_escaped;
                    is_escaped = letter == '\\' && !was_escaped;
                    letter == first && !was_escaped
                };
                length = rest[1..].find(closes).map_or(rest.len(), |at| at + 2);
            }
            _ => {}
        }
        rest = &rest[length..];
    }
    names
}

//! How much a model may think, from what the request and the config say.

use numaserve_protocol::{ChatOptions, Effort, ErrorDetail, Message, Reasoning};
use serde_json::Value;

use super::ChatFormat;
use super::template::Inputs;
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
    pub(super) fn inputs<'a>(&'a self, messages: &'a [Message]) -> Inputs<'a> {
        let enable_thinking = self.budget != Some(0);
        Inputs { enable_thinking, variables: &self.variables, ..Inputs::new(messages, &[]) }
    }
}

impl ChatFormat {
    /// The variables for an external runtime, which applies the template itself.
    pub fn template_variables(&self, options: &ChatOptions) -> Result<Object, ErrorDetail> {
        let Thinking { budget, mut variables } = self.thinking(options)?;
        variables.insert(SWITCH.into(), (budget != Some(0)).into());
        Ok(variables)
    }

    /// Whether the request needs a reasoning budget other than the config's.
    pub fn has_own_budget(&self, options: &ChatOptions) -> Result<bool, ErrorDetail> {
        let budget = self.thinking(options)?.budget;
        Ok(self.abilities.thinks && budget != Some(0) && budget != self.reasoning.reasoning_budget)
    }

    pub(super) fn thinking(&self, options: &ChatOptions) -> Result<Thinking, ErrorDetail> {
        let (request, model) = (&options.reasoning, &self.reasoning);
        let (thinks, source) = (self.abilities.thinks, self.source());
        let refused = |param: &str, complaint: &str| {
            ErrorDetail::invalid(format!("`{param}` {complaint}")).with_param(param)
        };
        let sets_reasoning = |settings: &Reasoning| {
            let sets = |name| settings.chat_template_kwargs.contains_key(name);
            settings.reasoning_effort.is_some()
                || settings.reasoning_budget.is_some()
                || sets(SWITCH)
                || sets("reasoning_effort")
        };
        let settings = if sets_reasoning(request) { request } else { model };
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
        let level = effort.and_then(|effort| self.efforts.nearest(effort));
        if !thinks && level.is_none() && effort > Some(Effort::Minimal) {
            let complaint = "cannot be honoured: this model does not reason; leave it out or give `none`";
            return Err(refused("reasoning_effort", complaint));
        } else if !thinks && switch == Some(true) && !source.contains(SWITCH) {
            let complaint = "cannot be honoured: this model does not reason";
            return Err(refused("chat_template_kwargs.enable_thinking", complaint));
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
        let budget = if is_off { Some(0) } else { settings.reasoning_budget.or(of_effort) };
        Ok(Thinking { budget, variables })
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

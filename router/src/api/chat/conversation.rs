//! A chat message, with the place in the client's request that each part of it came from.

use numaserve_protocol::{FunctionCall, Images, Message, Role, ToolCall};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::images::Image;
use super::tools::MOST_TOOLS;
use crate::api::fields::{Fields, check_length, shortened};
use crate::api::hazards::hazard_in;
use crate::error::ApiError;

pub(in crate::api) const MOST_MESSAGES: usize = 10_000;

#[derive(Default, Serialize, Deserialize)]
pub(in crate::api) struct Turn {
    pub role: Role,
    pub name: Option<String>,
    pub content: Vec<Part>,
    pub reasoning: Option<String>,
    pub calls: Vec<Call>,
    /// In a tool's turn, the id of the call that it answers.
    pub call_id: Option<String>,
    #[serde(skip)]
    pub origin: String,
}

#[derive(Serialize, Deserialize)]
pub(in crate::api) enum Part {
    Text(String),
    Image(Image),
}

#[derive(Serialize, Deserialize)]
pub(in crate::api) struct Call {
    pub id: String,
    pub function: FunctionCall,
    /// The path of the arguments in the client's request.
    #[serde(skip)]
    pub origin: String,
}

/// Reads a field that is a string, or a list of objects.
pub(in crate::api) fn text_or_list<T>(
    fields: &mut Fields,
    name: &str,
    of_text: impl FnOnce(String) -> T,
    of_object: impl FnMut(&mut Fields) -> Result<T, ApiError>,
) -> Result<Vec<T>, ApiError> {
    if fields.is_list(name) {
        Ok(fields.list(name, 0..=MOST_MESSAGES, of_object)?.unwrap_or_default())
    } else {
        Ok(vec![of_text(fields.require(name, "a string or a list of objects")?)])
    }
}

impl Turn {
    pub(in crate::api) fn saying(role: Role, content: Vec<Part>, origin: String) -> Self {
        Self { role, content, origin, ..Self::default() }
    }

    pub(in crate::api) fn reasoning(text: String, origin: String) -> Self {
        Self { role: Role::Assistant, reasoning: Some(text), origin, ..Self::default() }
    }

    /// `origin` is the path of the arguments.
    pub(in crate::api) fn calling(id: String, function: FunctionCall, origin: String) -> Self {
        let calls = vec![Call { id, function, origin: origin.clone() }];
        Self { role: Role::Assistant, calls, origin, ..Self::default() }
    }

    /// `origin` is the path of the call's id.
    pub(in crate::api) fn result(call_id: String, content: Vec<Part>, origin: String) -> Self {
        Self { role: Role::Tool, content, call_id: Some(call_id), origin, ..Self::default() }
    }

    /// Makes one turn of each run whose role is among `roles`: a chat has no items or blocks.
    pub(in crate::api) fn joined(turns: impl IntoIterator<Item = Self>, roles: &[Role]) -> Vec<Self> {
        let mut joined = Vec::<Self>::new();
        for turn in turns {
            match joined.last_mut() {
                Some(last) if last.role == turn.role && roles.contains(&turn.role) => last.absorb(turn),
                _ => joined.push(turn),
            }
        }
        joined
    }

    fn absorb(&mut self, next: Self) {
        self.content.extend(next.content);
        self.calls.extend(next.calls);
        match (&mut self.reasoning, next.reasoning) {
            (Some(reasoning), Some(more)) => reasoning.extend(["\n", &more]),
            (reasoning @ None, more) => *reasoning = more,
            (Some(_), None) => {}
        }
    }

    /// For a turn that is not from this request.
    pub(in crate::api) fn set_origin(&mut self, origin: &str) {
        let images = self.content.iter_mut().filter_map(|part| match part {
            Part::Image(image) => Some(&mut image.origin),
            Part::Text(_) => None,
        });
        let calls = self.calls.iter_mut().map(|call| &mut call.origin);
        images.chain(calls).chain([&mut self.origin]).for_each(|own| *own = origin.into());
    }
}

/// `list` is the field that the turns came from.
pub(super) fn into_messages(turns: Vec<Turn>, list: &str) -> Result<(Vec<Message>, Images), ApiError> {
    check_length(list, turns.len(), 1..=MOST_MESSAGES)?;
    let (mut messages, mut images, mut asking) = (Vec::<Message>::new(), Images::default(), 0);
    for Turn { role, name, content, reasoning, calls, call_id, origin } in turns {
        let answers =
            |message: &Message| message.tool_calls.iter().any(|call| Some(&call.id) == call_id.as_ref());
        if calls.len() > MOST_TOOLS {
            return Err(ApiError::in_field(&origin, format_args!("is in a turn of over {MOST_TOOLS} calls")));
        } else if role != Role::Tool {
            asking = messages.len();
        } else if !messages.get(asking).is_some_and(answers) {
            // Templates drop a result that answers no call.
            let complaint = "must be the id of a call in the assistant's message that it follows";
            return Err(ApiError::in_field(&origin, complaint));
        }
        messages.push(Message {
            role,
            name,
            content: joined(content, &mut images)?,
            reasoning_content: reasoning,
            tool_calls: calls.into_iter().map(Call::checked).collect::<Result<_, _>>()?,
            tool_call_id: call_id,
        });
    }
    Ok((messages, images))
}

/// Parts of text that follow each other are joined by a line break.
fn joined(parts: Vec<Part>, images: &mut Images) -> Result<String, ApiError> {
    let (mut content, mut follows_text) = (String::new(), false);
    for part in parts {
        let is_text = matches!(part, Part::Text(_));
        match part {
            Part::Text(text) if follows_text => content.extend(["\n", &text]),
            Part::Text(text) if content.is_empty() => content = text,
            Part::Text(text) => content += &text,
            Part::Image(image) => content += &image.add_to(images)?,
        }
        follows_text = is_text;
    }
    Ok(content)
}

impl Call {
    pub(in crate::api) const ARGUMENTS: &str = "a string that holds a JSON object";

    fn checked(self) -> Result<ToolCall, ApiError> {
        let Self { id, function: FunctionCall { name, arguments }, origin } = self;
        let arguments = Some(arguments.trim()).filter(|text| !text.is_empty()).unwrap_or("{}");
        let problem = if let Some(hazard) = hazard_in(arguments.as_bytes()) {
            hazard
        } else if let Err(error) = serde_json::from_str::<&RawValue>(arguments) {
            error.to_string()
        } else if !arguments.starts_with('{') {
            format!("it is {}", shortened(arguments))
        } else {
            return Ok(ToolCall { id, function: FunctionCall { name, arguments: arguments.into() } });
        };
        let complaint =
            format_args!("must be {} ({problem}); mend the call or leave it out", Self::ARGUMENTS);
        Err(ApiError::in_field(&origin, complaint))
    }
}

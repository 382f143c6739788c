//! A chat message, with the place in the client's request that each part of it came from.

use numaserve_protocol::{FunctionCall, Role};
use serde::{Deserialize, Serialize};

use super::field_names::FieldNames;
use crate::api::openai::{Fields, MOST_MESSAGES};
use crate::error::ApiError;

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Turn {
    pub role: Role,
    content: Vec<Part>,
    reasoning_content: Option<String>,
    tool_calls: Vec<Call>,
    tool_call_id: Option<String>,
    #[serde(skip)]
    pub origin: String,
}

#[derive(Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub(super) enum Part {
    Text {
        text: String,
    },
    ImageUrl {
        image_url: Image,
        #[serde(skip)]
        origin: String,
    },
}

#[derive(Serialize, Deserialize)]
pub(super) struct Image {
    pub url: String,
    pub detail: Option<String>,
}

#[derive(Serialize, Deserialize)]
struct Call {
    id: String,
    function: FunctionCall,
    #[serde(skip)]
    origin: String,
}

impl From<String> for Part {
    fn from(text: String) -> Self {
        Self::Text { text }
    }
}

/// Reads a field that is a string, or a list of objects.
pub(super) fn text_or_list<T>(
    fields: &mut Fields,
    name: &str,
    of_text: impl FnOnce(String) -> T,
    of_object: impl Fn(&mut Fields) -> Result<T, ApiError>,
) -> Result<Vec<T>, ApiError> {
    if fields.is_list(name) {
        Ok(fields.list(name, 0..=MOST_MESSAGES, of_object)?.unwrap_or_default())
    } else {
        Ok(vec![of_text(fields.require(name, "a string or a list of objects")?)])
    }
}

impl Turn {
    pub(super) fn saying(role: Role, content: Vec<Part>, origin: String) -> Self {
        Self { role, content, origin, ..Self::default() }
    }

    pub(super) fn reasoning(text: String, origin: String) -> Self {
        Self { role: Role::Assistant, reasoning_content: Some(text), origin, ..Self::default() }
    }

    /// `origin` is that of the arguments.
    pub(super) fn calling(id: String, function: FunctionCall, origin: String) -> Self {
        let tool_calls = vec![Call { id, function, origin: origin.clone() }];
        Self { role: Role::Assistant, tool_calls, origin, ..Self::default() }
    }

    /// `origin` is that of the call's id.
    pub(super) fn result(call_id: String, content: Vec<Part>, origin: String) -> Self {
        Self { role: Role::Tool, content, tool_call_id: Some(call_id), origin, ..Self::default() }
    }

    /// Makes one turn of each run whose role is among `roles`: a chat has no items or blocks.
    pub(super) fn joined(turns: impl IntoIterator<Item = Self>, roles: &[Role]) -> Vec<Self> {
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
        self.tool_calls.extend(next.tool_calls);
        match (&mut self.reasoning_content, next.reasoning_content) {
            (Some(reasoning), Some(more)) => reasoning.extend(["\n", &more]),
            (reasoning @ None, more) => *reasoning = more,
            (Some(_), None) => {}
        }
    }

    pub(super) fn note_origins(&self, path: &str, origins: &mut FieldNames) {
        origins.note(path, &self.origin);
        for (index, part) in self.content.iter().enumerate() {
            if let Part::ImageUrl { origin, .. } = part {
                origins.note(format!("{path}.content[{index}]"), origin);
            }
        }
        for (index, call) in self.tool_calls.iter().enumerate() {
            origins.note(format!("{path}.tool_calls[{index}]"), &call.origin);
        }
    }
}

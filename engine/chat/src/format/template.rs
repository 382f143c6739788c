//! A chat template, applied to typed inputs.

use std::time::{Duration, Instant};

use numaserve_llama::{ChatTemplate, LlamaError};
use numaserve_protocol::{Message, Tool, ToolChoice};
use serde::Deserialize;
use serde_json::json;

use crate::grammar::{Node, Peg, tag};
use crate::schema::{Object, fill_in_items, flatten};

/// Some templates loop over the whole conversation for each message.
pub(crate) const MOST_RENDERING_TIME: Duration = Duration::from_secs(5);

pub(super) enum NotApplied {
    Refused(LlamaError),
    TooSlow,
}

#[derive(Clone, Copy)]
pub(super) struct Inputs<'a> {
    pub messages: &'a [Message],
    pub tools: &'a [Tool],
    /// With `None`, llama.cpp looks into no schema, and only hands them to the template.
    pub tool_choice: ToolChoice,
    /// The parser is to have a place for an answer in JSON.
    pub has_format: bool,
    pub may_think: bool,
    pub variables: Option<&'a Object>,
    /// The rest of what comes back may then be wrong.
    pub wants_only_prompt: bool,
}

impl<'a> Inputs<'a> {
    pub(super) fn new(messages: &'a [Message], tools: &'a [Tool]) -> Self {
        Self {
            messages,
            tools,
            tool_choice: ToolChoice::None,
            has_format: false,
            may_think: true,
            variables: None,
            wants_only_prompt: false,
        }
    }
}

#[derive(Deserialize)]
pub(super) struct Applied {
    pub prompt: String,
    /// The end of the prompt, which the parser takes for the start of the reply.
    pub generation_prompt: String,
    parser: String,
    pub mapper: i32,
    pub stops: Vec<String>,
    pub supports_thinking: bool,
}

impl Applied {
    pub(super) fn peg(&self) -> Peg {
        let mut peg: Peg = serde_json::from_str(&self.parser)
            .expect("llama.cpp is pinned, and so is the form of its parsers");
        if !peg.has_tag(peg.root, tag::CALL) {
            tag_calls(&mut peg);
        }
        peg
    }
}

/// Some parsers have only a rule for each tool's call, where others have a tag.
fn tag_calls(peg: &mut Peg) {
    for id in 0..peg.nodes.len() {
        if let Node::Rule { child, name, trigger } = peg.nodes[id].clone()
            && name.strip_prefix("tool-").is_some_and(|tool| peg.tagged_text(child, tag::NAME) == Some(tool))
        {
            peg.nodes[id] = Node::Rule { child: peg.tagged(tag::CALL, child), name, trigger };
        }
    }
}

pub(super) fn apply(template: &ChatTemplate, inputs: Inputs) -> Result<Applied, NotApplied> {
    let deadline = Instant::now() + MOST_RENDERING_TIME;
    let with_schemas = |rewrite: fn(&mut Object)| {
        let mut tools = inputs.tools.to_vec();
        tools.iter_mut().for_each(|tool| rewrite(&mut tool.function.parameters));
        let inputs = json!({
            "messages": inputs.messages,
            "tools": tools,
            "tool_choice": inputs.tool_choice,
            "json_schema": if inputs.has_format { r#"{"type": "object"}"# } else { "" },
            "enable_thinking": inputs.may_think,
            "variables": inputs.variables.unwrap_or(&Object::new()),
            "wants_only_prompt": inputs.wants_only_prompt,
        });
        // With a margin for the rounding to milliseconds.
        template.apply(&inputs.to_string(), deadline + Duration::from_millis(1) - Instant::now())
    };
    // Templates that look into a schema fail on many that are valid.
    let plainer: &[fn(&mut Object)] = if inputs.tools.is_empty() { &[] } else { &[fill_in_items, flatten] };
    let applied = plainer.iter().fold(with_schemas(|_| {}), |applied, &rewrite| match applied {
        Err(_) if Instant::now() < deadline => with_schemas(rewrite),
        applied => applied,
    });
    let applied = applied.map_err(|error| {
        if Instant::now() < deadline { NotApplied::Refused(error) } else { NotApplied::TooSlow }
    })?;
    Ok(serde_json::from_str(&applied).expect("the shim gives every field"))
}

//! Reads a Messages request.

use numaserve_protocol::{Effort, Generation, Role};

use super::events::MessageWriter;
use super::{messages, tools};
use crate::api::chat::{ChatBuilder, MOST_SCHEMA_BYTES};
use crate::api::fields::Fields;
use crate::api::generation::{max_tokens, sampling, stops};
use crate::api::intake::Parsed;
use crate::error::ApiError;

const MOST_EDITS: usize = 16;
const HARMLESS: &[&str] = &["metadata", "service_tier", "cache_control"];

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    Answer,
    Count,
}

pub(super) fn read(fields: &mut Fields, purpose: Purpose) -> Result<(Parsed, MessageWriter), ApiError> {
    let mut chat = ChatBuilder::default();
    // In this order: a message's effort overrides the request's, and thinking that is off overrides both.
    fields.limit_bytes("output_config", MOST_SCHEMA_BYTES)?;
    fields.object("output_config", |config| {
        chat.read_effort_up_to_max(config)?;
        config.object("format", |format| chat.read_flat_format(format, true))
    })?;
    let (turns, loaded_tools) = messages::read(fields, &mut chat)?;
    let hides_thinking =
        fields.object("thinking", |thinking| read_thinking(thinking, &mut chat))? == Some(true);

    if purpose == Purpose::Answer {
        if turns.last().is_some_and(|turn| turn.role == Role::Assistant) {
            let complaint = "must not end with the assistant's: this server cannot continue a begun answer";
            return Err(fields.invalid("messages", complaint));
        } else if fields.text("max_tokens") == "null" {
            return Err(fields.invalid("max_tokens", "is missing: give a whole number of at least 1"));
        }
    }
    tools::read(fields, &loaded_tools, &mut chat)?;
    let (max_tokens, stop) = (max_tokens(fields, "max_tokens")?, stops(fields, "stop_sequences")?);
    let generation = Generation { sampling: sampling(fields)?, max_tokens, stop, ..Generation::default() };
    fields.object("context_management", |management| management.list("edits", 0..=MOST_EDITS, no_op_edit))?;
    fields.ignore(HARMLESS);
    fields.ignore_if("speed", r#""standard""#);
    Ok((chat.finish(fields, ("messages", turns), generation)?, MessageWriter { max_tokens, hides_thinking }))
}

/// Gives whether its text is to be left out of the answer.
fn read_thinking(fields: &mut Fields, chat: &mut ChatBuilder) -> Result<bool, ApiError> {
    const KINDS: &str = "`enabled`, `adaptive` or `disabled`";
    const DISPLAYS: &str = "`summarized`, `omitted` or `updates`";
    match fields.require::<String>("type", KINDS)?.as_str() {
        "enabled" => {
            let budget = fields.number("budget_tokens", 0..=i32::MAX as usize)?;
            let budget = fields.present("budget_tokens", "a whole number", budget)?;
            chat.options.reasoning.reasoning_budget = Some(budget);
        }
        "adaptive" => {}
        "disabled" => chat.set_effort(Effort::None, "thinking"),
        _ => return Err(fields.invalid("type", format_args!("must be {KINDS}"))),
    }
    match fields.take::<String>("display", DISPLAYS)?.as_deref() {
        None | Some("summarized") => Ok(false),
        // Our models write no updates apart from their thinking, so the two are the same.
        Some("omitted" | "updates") => Ok(true),
        Some(_) => Err(fields.invalid("display", format_args!("must be {DISPLAYS}"))),
    }
}

/// Accepts the one edit that changes nothing.
fn no_op_edit(fields: &mut Fields) -> Result<(), ApiError> {
    const COMPLAINT: &str = "is not supported: this server never edits a conversation";
    if !fields.require::<String>("type", "a string")?.starts_with("clear_thinking_") {
        return Err(fields.invalid("type", COMPLAINT));
    } else if fields.text("keep") == "null" {
        return Err(fields.invalid("keep", "is missing: give `all`"));
    }
    fields.ignore_if("keep", r#""all""#);
    fields.ignore_if("keep", r#"{"type":"all"}"#);
    fields.refuse("keep", COMPLAINT)
}

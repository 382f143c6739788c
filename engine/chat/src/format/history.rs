//! Rewrites a conversation so that a template drops none of it.

use numaserve_protocol::{ChatOptions, FunctionCall, Message, Role, ToolCall, ToolChoice};
use serde_json::json;

use super::probe::Abilities;

pub(super) fn adapt(mut messages: Vec<Message>, abilities: &Abilities) -> Vec<Message> {
    name_results(&mut messages);
    if !abilities.shows_later_system_messages {
        messages = with_one_system_message(messages);
    }
    if abilities.native_calls.is_some() && !abilities.shows_parallel_calls {
        messages = with_one_call_at_a_time(messages);
    }
    messages
}

/// The schema goes after the last question. In the system prompt it would cost a conversation its cache.
pub fn with_schema_shown(messages: &[Message], options: &ChatOptions) -> Vec<Message> {
    let mut messages = messages.to_vec();
    let schema = options.json_schema.as_ref().map(|schema| json!(schema));
    let says_something = |schema: &_| *schema != json!({"type": "object"}) && *schema != json!({});
    if let Some(schema) =
        schema.filter(says_something).filter(|_| options.tool_choice != ToolChoice::Required)
    {
        let when = if options.tools.is_empty() { "Answer" } else { "When you need no more tools, answer" };
        let question = messages.iter().rposition(|message| message.role == Role::User).unwrap_or(0);
        messages[question].content += &format!("\n\n{when} in JSON that matches this schema:\n{schema}");
    }
    messages
}

/// A conversation that ends as this one does, and is quick to render: its system prompt, its last question, and
/// the first and the last of the assistant's turns since.
pub(crate) fn abridged(messages: &[Message]) -> Vec<&Message> {
    const SHORT: usize = 8;
    let system = messages.iter().take_while(|message| message.role == Role::System).count();
    let question = messages.iter().rposition(|message| message.role == Role::User).unwrap_or(system);
    let turns = Vec::from_iter((question..messages.len()).filter(|&at| messages[at].role == Role::Assistant));
    let middle = turns.get(1).zip(turns.last()).map_or(0..0, |(&second, &last)| second..last);
    let is_kept =
        |at: &usize| messages.len() <= SHORT || !(system..question).contains(at) && !middle.contains(at);
    (0..messages.len()).filter(is_kept).map(|at| &messages[at]).collect()
}

/// A conversation without its texts, since only its shape decides how the reply begins. Of a run of messages with
/// one role, the last two are kept.
/// Calls get ids and a name of ours, so that an agent's rounds have the same skeleton.
pub(super) fn skeleton(messages: &[Message]) -> Vec<Message> {
    const ENOUGH: usize = 2;
    const TOOL_NAME: &str = "f";
    let messages = abridged(messages);
    let runs = messages.chunk_by(|one, next| one.role == next.role);
    let kept = Vec::from_iter(runs.flat_map(|run| &run[run.len().saturating_sub(ENOUGH)..]));
    let short = |text: &str| if text.is_empty() { String::new() } else { "x".into() };
    let ids = Vec::from_iter(kept.iter().flat_map(|one| one.tool_calls.iter().map(|call| &call.id)));
    // Some templates want nine letters and digits.
    let plain_id =
        |id: &String| format!("call{:05}", ids.iter().position(|own| *own == id).unwrap_or(ids.len()));
    let bare = |message: &&&Message| {
        let is_answered =
            |call: &&ToolCall| kept.iter().any(|one| one.tool_call_id.as_ref() == Some(&call.id));
        let (answered, others): (Vec<_>, Vec<_>) = message.tool_calls.iter().partition(is_answered);
        let plain_call = |call: &ToolCall| ToolCall {
            id: plain_id(&call.id),
            function: FunctionCall { name: TOOL_NAME.into(), arguments: "{}".into() },
        };
        let calls = answered.into_iter().chain(others).take(ENOUGH).map(plain_call).collect();
        let is_result = message.role == Role::Tool;
        Message {
            role: message.role,
            content: short(&message.content),
            // Some templates fail on a result that has no name, and it may have no call to take one from.
            name: message.name.as_deref().map(|name| if is_result { TOOL_NAME } else { name }.into()),
            reasoning_content: message.reasoning_content.as_deref().map(short),
            tool_calls: calls,
            tool_call_id: message.tool_call_id.as_ref().map(plain_id),
        }
    };
    kept.iter().map(bare).collect()
}

/// Adds a message, or joins it to the last if that has its role, since some templates want roles to alternate.
fn push_joined(messages: &mut Vec<Message>, message: Message) {
    match messages.last_mut().filter(|last| last.role == message.role) {
        Some(last) => last.content.extend(["\n\n", &message.content]),
        None => messages.push(message),
    }
}

/// Builds a conversation in which what is rewritten as the user's joins the user's messages around it.
#[derive(Default)]
pub(super) struct Joiner {
    pub messages: Vec<Message>,
    last_was_rewritten: bool,
}

impl Joiner {
    pub(super) fn keep(&mut self, message: Message) {
        if std::mem::take(&mut self.last_was_rewritten) && message.role == Role::User {
            push_joined(&mut self.messages, message);
        } else {
            self.messages.push(message);
        }
    }

    pub(super) fn add_as_user(&mut self, content: String) {
        push_joined(&mut self.messages, Message::new(Role::User, content));
        self.last_was_rewritten = true;
    }
}

fn name_results(messages: &mut [Message]) {
    let mut calls = Vec::new();
    for message in messages {
        if message.role != Role::Tool {
            calls.clone_from(&message.tool_calls);
        } else if let Some(call) = calls.iter().find(|call| Some(&call.id) == message.tool_call_id.as_ref()) {
            message.name.get_or_insert_with(|| call.function.name.clone());
        }
    }
}

fn with_one_system_message(messages: Vec<Message>) -> Vec<Message> {
    let mut joiner = Joiner::default();
    for message in messages {
        match (message.role, &joiner.messages[..]) {
            (Role::System, [] | [Message { role: Role::System, .. }]) => {
                push_joined(&mut joiner.messages, message)
            }
            (Role::System, _) => joiner.add_as_user(message.content),
            _ => joiner.keep(message),
        }
    }
    joiner.messages
}

fn with_one_call_at_a_time(messages: Vec<Message>) -> Vec<Message> {
    let (mut adapted, mut messages) = (Vec::new(), messages.into_iter().peekable());
    while let Some(mut message) = messages.next() {
        if message.tool_calls.len() < 2 {
            adapted.push(message);
            continue;
        }
        let mut results =
            Vec::from_iter(std::iter::from_fn(|| messages.next_if(|next| next.role == Role::Tool)));
        for call in std::mem::take(&mut message.tool_calls) {
            let result = results.iter().position(|result| result.tool_call_id.as_ref() == Some(&call.id));
            let first = std::mem::replace(&mut message, Message::new(Role::Assistant, ""));
            adapted.push(Message { tool_calls: vec![call], ..first });
            adapted.extend(result.map(|at| results.remove(at)));
        }
        adapted.extend(results);
    }
    adapted
}

//! Rewrites a conversation so that a template drops none of it.

use numaserve_protocol::{Message, Role};

use super::probe::Abilities;

pub(super) fn adapt(messages: &[Message], abilities: &Abilities) -> Vec<Message> {
    let mut messages = messages.to_vec();
    name_results(&mut messages);
    if !abilities.shows_later_system_messages {
        messages = with_one_system_message(messages);
    }
    if abilities.native_calls.is_some() && !abilities.shows_parallel_calls {
        messages = with_one_call_at_a_time(messages);
    }
    messages
}

/// Adds a message, or joins it to the last if that has its role, since some templates want roles to alternate.
fn push_joined(messages: &mut Vec<Message>, message: Message) {
    match messages.last_mut().filter(|last| last.role == message.role) {
        Some(last) => last.content.extend(["\n\n", &message.content]),
        None => messages.push(message),
    }
}

/// Builds a conversation in which what is rewritten as the user's joins the user's messages around it.
pub(super) struct Joiner {
    pub messages: Vec<Message>,
    last_was_rewritten: bool,
}

impl Joiner {
    pub(super) fn new() -> Self {
        Self { messages: Vec::new(), last_was_rewritten: false }
    }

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
    let mut joiner = Joiner::new();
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

//! Where later prompts will depart from this one. It is found by rendering some, since a template may rewrite
//! earlier turns. These places only guide the cache, so any may be missing.

use std::time::Instant;

use numaserve_protocol::{ChatOptions, Message, Role};

use crate::format::{ChatFormat, MOST_RENDERING_TIME, abridged};

/// No message begins with it.
const PROBE: &str = "\u{e001}";
/// Enough of what follows a question to tell it from a quotation of it.
const LETTERS_OF_MARKUP: usize = 32;

/// In bytes of the rendered prompt.
pub(super) struct Departures {
    /// Of other conversations.
    pub opening: Option<usize>,
    /// Of this one, with its last message edited or with its next turn.
    pub turns: Vec<usize>,
}

pub(super) fn find(
    format: &ChatFormat,
    messages: &[Message],
    options: &ChatOptions,
    rendered: &str,
    started: Instant,
) -> Departures {
    let render = |kept: &[Message], probes: &[Message]| {
        let has_time = started.elapsed() < 2 * MOST_RENDERING_TIME;
        has_time.then(|| format.render(&[kept, probes].concat(), options).ok())?
    };
    let [user, assistant] = [Role::User, Role::Assistant].map(|role| Message::new(role, PROBE));
    let system = messages.iter().take_while(|message| message.role == Role::System).count();
    let another = render(&messages[..system], std::slice::from_ref(&user));

    let recent = Vec::from_iter(abridged(messages).into_iter().cloned());
    let short = (recent.len() < messages.len()).then(|| render(&recent, &[]).unwrap_or_default());
    let short = short.as_deref().unwrap_or(rendered);
    let in_whole = |at: usize| {
        if rendered.ends_with(&short[at..]) {
            return Some(rendered.len() - (short.len() - at));
        }
        // It lies before the turns that were left out, and so next to the last question.
        let question = common_prefix_bytes(short, another.as_ref()?);
        let (start, end) = (at.min(question), at.max(question));
        let markup: usize = short[end..].chars().take(LETTERS_OF_MARKUP).map(char::len_utf8).sum();
        Some(rendered.rfind(&short[start..end + markup])? + at - start)
    };
    let (last, before_last) = recent.split_last().expect("the router refuses an empty chat");
    let edited = Message { content: PROBE.into(), ..last.clone() };
    let later = [render(before_last, &[edited]), render(&recent, &[assistant, user])];
    Departures {
        opening: another.as_ref().map(|other| common_prefix_bytes(rendered, other)),
        turns: later
            .iter()
            .flatten()
            .filter_map(|other| in_whole(common_prefix_bytes(short, other)))
            .collect(),
    }
}

fn common_prefix_bytes(own: &str, other: &str) -> usize {
    let mut pairs = own.char_indices().zip(other.chars());
    pairs.find(|((_, own), other)| own != other).map_or(own.len(), |((at, _), _)| at)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::*;

    #[test]
    fn an_abridged_conversation_gives_the_places_that_the_whole_one_would() {
        for template in [QWEN_3_5, QWEN_3, GPT_OSS, GEMMA_4, PHI_3_5] {
            let format = format_on(&SMALL, template).unwrap();
            for (rounds, options) in
                [(0, json!({})), (5, json!({})), (5, json!({"json_schema": {"type": "array"}}))]
            {
                let (messages, options) = (long_conversation(6, rounds), typed(options));
                let render = |messages: &[Message]| format.render(messages, &options).unwrap();
                let (rendered, mut edited) = (render(&messages), messages.clone());
                edited.last_mut().unwrap().content = PROBE.into();
                let next = [Role::Assistant, Role::User].map(|role| Message::new(role, PROBE));
                let expected = [edited, [&messages[..], &next].concat()]
                    .map(|later| common_prefix_bytes(&rendered, &render(&later)));
                let found = find(&format, &messages, &options, &rendered, Instant::now());
                assert_eq!(found.turns, expected, "{template} after {rounds} rounds");
            }
        }
    }
}

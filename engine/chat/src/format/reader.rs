//! Turns a reply's text into pieces: reasoning, content and calls.

use numaserve_protocol::{FunctionCall, Message, Piece, ToolCall};

use super::Syntax;
use crate::text::Stops;

/// The parser starts afresh each time, so a long text waits until it has grown by one part in this many.
const GROWTH_BETWEEN_PARSES: usize = 2048;
/// How far the content may lag behind the text, while the parser waits to see whether a mark comes.
const MOST_HELD_BYTES: usize = 64;
/// Put after the last text, so that the parser holds nothing back for being the start of a mark.
const FLUSH: char = '\u{10fffd}';

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    Whole,
    Cut,
}

/// What one parse adds.
#[derive(Default, PartialEq)]
struct Delta {
    content: String,
    reasoning_content: String,
    tool_calls: Vec<Piece>,
}

pub struct ReplyReader<'a> {
    syntax: &'a Syntax,
    /// From the generation prompt on.
    text: String,
    parsed_bytes: usize,
    /// All that has been taken from the parser.
    so_far: Message,
    stops: Stops<'a>,
    /// The same, looked for in the text as it is written, which tells when the content may hold one.
    stops_in_text: Stops<'a>,
    /// Up to this length, the text is parsed whenever it grows.
    watched_bytes: usize,
    is_in_content: bool,
    /// A stop string was found in the content.
    pub is_stopped: bool,
    /// Content that is dropped if a call comes next.
    held_blanks: String,
}

impl<'a> ReplyReader<'a> {
    pub(super) fn new(syntax: &'a Syntax, stops: &'a [String]) -> Self {
        Self {
            syntax,
            text: syntax.generation_prompt.clone(),
            parsed_bytes: 0,
            so_far: Message::default(),
            stops: Stops::new(stops),
            stops_in_text: Stops::new(stops),
            watched_bytes: 0,
            is_in_content: true,
            is_stopped: false,
            held_blanks: String::new(),
        }
    }

    pub fn calls(&self) -> &[ToolCall] {
        &self.so_far.tool_calls
    }

    pub fn stop_string(&self) -> Option<String> {
        self.stops.matched.map(Into::into)
    }

    pub fn push(&mut self, text: &str, ending: Option<Ending>) -> Vec<Piece> {
        self.text += text;
        let mut delta = Delta::default();
        if !self.is_due(text) && ending.is_none() {
            return Vec::new();
        }
        self.parsed_bytes = self.text.len();
        self.take(self.parse(&self.text, true).unwrap_or_default(), &mut delta);
        if ending.is_some() && self.calls().is_empty() {
            self.take_the_rest(&mut delta);
        }
        if delta != Delta::default() {
            self.is_in_content = !delta.content.is_empty();
        }
        let released = self.stops.push(&delta.content, ending.is_some() || !self.calls().is_empty());
        (delta.content, self.is_stopped) = (released.text, released.stopped);
        if self.syntax.may_call() {
            self.held_blanks += &delta.content;
            let is_last = (ending.is_some() || self.is_stopped) && self.calls().is_empty();
            let length = if is_last { self.held_blanks.len() } else { self.held_blanks.trim_end().len() };
            delta.content = self.held_blanks.drain(..length).collect();
        }
        if self.is_stopped {
            // They come after the stop.
            self.so_far.tool_calls.clear();
            delta.tool_calls.clear();
        }
        let filled = |text: String| Some(text).filter(|text| !text.is_empty());
        let texts =
            [filled(delta.reasoning_content).map(Piece::Reasoning), filled(delta.content).map(Piece::Text)];
        texts.into_iter().flatten().chain(delta.tool_calls).collect()
    }

    fn is_due(&mut self, added: &str) -> bool {
        if self.stops_in_text.push(added, false).stopped {
            self.stops_in_text.forget();
            self.watched_bytes = self.text.len() + MOST_HELD_BYTES;
        }
        self.is_in_content && self.text.len() <= self.watched_bytes
            || self.text.len() - self.parsed_bytes > self.text.len() / GROWTH_BETWEEN_PARSES
    }

    fn parse(&self, text: &str, is_partial: bool) -> Option<Message> {
        let message = self.syntax.parser.parse(text, is_partial).ok()?;
        Some(serde_json::from_str(&message).expect("llama.cpp gives an OpenAI message"))
    }

    fn take_the_rest(&mut self, delta: &mut Delta) {
        let flushed = self.parse(&format!("{}{FLUSH}", self.text), true).unwrap_or_default();
        let without_flush = |text: &str| text.strip_suffix(FLUSH).unwrap_or(text).to_owned();
        let (content, reasoning) =
            (without_flush(&flushed.content), flushed.reasoning_content.as_deref().map(without_flush));
        let reasoning_content = reasoning.filter(|reasoning| !reasoning.trim().is_empty());
        self.take(Message { content, reasoning_content, ..Message::default() }, delta);
        let is_empty = self.so_far.content.is_empty()
            && self.so_far.reasoning_content.as_deref().unwrap_or_default().is_empty();
        if is_empty && self.parse(&self.text, false).is_none() {
            // A free model has ignored its template's form, and all that it wrote is its answer.
            delta.content = self.text[self.syntax.generation_prompt.len()..].into();
        }
    }

    fn take(&mut self, parsed: Message, delta: &mut Delta) {
        let Message { content, reasoning_content, tool_calls: calls, .. } = &mut self.so_far;
        delta.content += grow(content, &parsed.content);
        delta.reasoning_content +=
            grow(reasoning_content.get_or_insert_default(), &parsed.reasoning_content.unwrap_or_default());
        for (index, ToolCall { id, function }) in parsed.tool_calls.into_iter().enumerate() {
            if index == calls.len() {
                // Some templates want back the id that the model wrote, and some nine letters and digits.
                let is_usable = !id.is_empty() && calls.iter().all(|call| call.id != id);
                let id = if is_usable {
                    id
                } else {
                    std::iter::repeat_with(fastrand::alphanumeric).take(9).collect()
                };
                let name = function.name;
                delta.tool_calls.push(Piece::CallStart { call: index, id: id.clone(), name: name.clone() });
                calls.push(ToolCall { id, function: FunctionCall { name, arguments: String::new() } });
            }
            let text = grow(&mut calls[index].function.arguments, &function.arguments);
            if !text.is_empty() {
                delta.tool_calls.push(Piece::Arguments { call: index, text: text.into() });
            }
        }
    }
}

/// What `parsed` adds. A parse that is stuck in the middle of a mark can give less than the one before.
fn grow<'a>(so_far: &mut String, parsed: &'a str) -> &'a str {
    let added = parsed.strip_prefix(so_far.as_str()).unwrap_or_default();
    so_far.push_str(added);
    added
}

//! Follows every way through a program at once.

use std::collections::{HashMap, HashSet};

use numaserve_protocol::MOST_NESTING;

use super::Peg;
use super::lookahead::Lookahead;
use super::program::{Needs, Op, OpId, Program, Role};
use crate::schema::{JsonMatcher, Prefix};

/// What is left to do: an op from some point on, and then `rest`.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Frame {
    op: OpId,
    /// The parts of a sequence that are done, or the turns of a repeat.
    progress: usize,
    rest: Rest,
}

/// The index of a frame, or nothing left.
pub(super) type Rest = Option<usize>;

#[derive(Clone, PartialEq, Eq, Hash)]
struct OpenJson {
    schema: usize,
    written: Prefix,
    has_keys: bool,
}

/// One way through.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(super) struct Thread {
    pub rest: Rest,
    lookaheads: Vec<Lookahead>,
    json: Option<OpenJson>,
    depth: usize,
    has_called: bool,
    has_written: bool,
}

/// Where a text has got to. It has at least one thread.
#[derive(Clone)]
pub(crate) struct State {
    pub(super) threads: Vec<Thread>,
    /// Its last byte may be reasoning.
    pub is_thinking: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum CallLimits {
    #[default]
    None,
    One,
    Any,
}

pub(crate) struct Recognizer {
    program: Program,
    walk: Walk,
}

/// All that changes while the program is followed.
#[derive(Default)]
struct Walk {
    schemas: Vec<JsonMatcher>,
    /// The index that the answer's schema has, if there is one.
    answer: usize,
    calls: CallLimits,
    /// The reply cannot end without a call or a formatted answer.
    must_write: bool,
    may_think: bool,
    frames: Vec<Frame>,
    frame_indexes: HashMap<Frame, usize>,
    /// The byte in hand, or the end of the reply.
    next: Option<u8>,
    /// JSON that waits for a byte to be taken, since most ways are dropped before that.
    unchecked: Vec<u8>,
    /// The repeats that were entered for this byte, so that one that takes nothing does not turn for ever.
    turning: Vec<(OpId, Rest)>,
    taken: Vec<(Role, Thread)>,
}

impl Recognizer {
    /// `schemas` has one for each of `tools`, and then the answer's if it has one.
    pub(crate) fn new(
        peg: &Peg,
        tools: &[&str],
        schemas: Vec<JsonMatcher>,
        calls: CallLimits,
        must_write: bool,
    ) -> Self {
        let walk =
            Walk { schemas, answer: tools.len(), calls, must_write, may_think: true, ..Walk::default() };
        Self { program: Program::compile(peg, tools), walk }
    }

    pub(crate) fn start(&mut self) -> State {
        let rest = self.walk.frame(self.program.root, 0, None);
        State { threads: vec![Thread { rest, ..Thread::default() }], is_thinking: false }
    }

    /// From now on, reasoning can only be closed.
    pub(crate) fn end_thinking(&mut self) {
        self.walk.may_think = false;
    }

    /// If the formatted answer could begin here, no call can from now on.
    pub(crate) fn settle_on_answer(&mut self, state: &State) {
        let answer = self.walk.answer;
        let is_undecided =
            self.walk.calls != CallLimits::None && state.threads.iter().all(|thread| thread.json.is_none());
        let is_answer = |thread: &Thread| thread.json.as_ref().is_some_and(|json| json.schema == answer);
        let settles = is_undecided
            && self.walk.schemas.len() > answer
            && b"{[\"".iter().any(|&byte| {
                self.after(state, byte).is_some_and(|after| after.threads.iter().any(is_answer))
            });
        if settles {
            self.walk.calls = CallLimits::None;
        }
    }

    pub(crate) fn after_text(&mut self, state: &State, text: &[u8]) -> Option<State> {
        text.iter().try_fold(state.clone(), |state, &byte| self.after(&state, byte))
    }

    pub(crate) fn after(&mut self, state: &State, byte: u8) -> Option<State> {
        self.advance(state, Some(byte));
        let Walk { taken, may_think, .. } = &mut self.walk;
        let is_thinking = taken.iter().any(|(role, _)| *role == Role::Reasoning);
        // The parser takes a text for content only if it is nothing else.
        let is_claimed =
            is_thinking || taken.iter().any(|(role, _)| matches!(role, Role::Json | Role::StringText));
        let (mut seen, is_alone) = (HashSet::new(), taken.len() == 1);
        let threads: Vec<_> = taken
            .drain(..)
            .filter(|(role, _)| {
                !(*role == Role::Content && is_claimed || *role == Role::Reasoning && !*may_think)
            })
            .map(|(_, thread)| thread)
            .filter(|thread| is_alone || seen.insert(thread.clone()))
            .collect();
        (!threads.is_empty()).then_some(State { threads, is_thinking })
    }

    pub(crate) fn can_end(&mut self, state: &State) -> bool {
        self.advance(state, None);
        !self.walk.taken.is_empty()
    }

    /// Whether a call or a formatted answer is whole, and nothing that matters could follow. Where another call
    /// could, it is enough that the model `is_stalling`.
    pub(crate) fn is_complete(&mut self, state: &State, is_stalling: bool) -> bool {
        self.advance(state, None);
        let written = self.walk.taken.iter().find(|(_, thread)| thread.has_written);
        match written.map(|(_, thread)| thread.has_called) {
            None => false,
            Some(true) => is_stalling || self.walk.calls == CallLimits::One,
            Some(false) => is_stalling || (b'!'..=u8::MAX).all(|byte| self.after(state, byte).is_none()),
        }
    }

    fn advance(&mut self, state: &State, next: Option<u8>) {
        let Self { program, walk } = self;
        walk.next = next;
        walk.taken.clear();
        for thread in &state.threads {
            let mut lookaheads = Vec::new();
            let survives = |lookahead: &Lookahead| lookahead.survives(next, &program.lists, &mut lookaheads);
            if thread.lookaheads.iter().all(survives) {
                let thread = Thread { lookaheads, json: thread.json.clone(), ..*thread };
                walk.resume(program, thread.rest, &thread);
            }
        }
    }
}

impl Walk {
    fn frame(&mut self, op: OpId, progress: usize, rest: Rest) -> Rest {
        let frame = Frame { op, progress, rest };
        Some(*self.frame_indexes.entry(frame).or_insert_with(|| {
            self.frames.push(frame);
            self.frames.len() - 1
        }))
    }

    fn resume(&mut self, program: &Program, rest: Rest, thread: &Thread) {
        match rest {
            Some(index) => self.run(program, self.frames[index], thread),
            None if self.next.is_none() && (thread.has_written || !self.must_write) => {
                self.taken.push((Role::Markup, thread.clone()));
            }
            None => {}
        }
    }

    fn run(&mut self, program: &Program, Frame { op, progress, rest }: Frame, thread: &Thread) {
        let whole = |op, rest| Frame { op, progress: 0, rest };
        let changed = |change: &dyn Fn(&mut Thread)| {
            let mut thread = thread.clone();
            change(&mut thread);
            thread
        };
        match &program.ops[op] {
            Op::Byte(set, role) => {
                if let Some(byte) = self.next.filter(|&byte| set.has(byte)) {
                    self.take(byte, *role, Thread { rest, ..thread.clone() });
                }
            }
            Op::Sequence(parts) => match parts[progress..] {
                [] => self.resume(program, rest, thread),
                [last] => self.run(program, whole(last, rest), thread),
                [part, ..] => {
                    let rest = self.frame(op, progress + 1, rest);
                    self.run(program, whole(part, rest), thread);
                }
            },
            Op::Choice(options) => {
                let own = program.needs[op];
                for &option in options {
                    let Needs { thought, call } = program.needs[option];
                    if self.allows(Needs { thought: thought && !own.thought, call }, thread) {
                        self.run(program, whole(option, rest), thread);
                    }
                }
            }
            &Op::Repeat { child, min, max } => {
                // Where thinking is merely optional, to bar it would only pass it off as content.
                let thought = program.needs[child].thought && progress >= min && max != Some(1);
                let has_just_turned = self.turning.contains(&(op, rest));
                if max.is_none_or(|max| progress < max)
                    && !has_just_turned
                    && self.allows(Needs { thought, ..program.needs[child] }, thread)
                {
                    let again = self.frame(op, (progress + 1).min(max.unwrap_or(min)), rest);
                    self.turning.push((op, rest));
                    self.run(program, whole(child, again), thread);
                    self.turning.pop();
                }
                if progress >= min || has_just_turned {
                    self.resume(program, rest, thread);
                }
            }
            Op::NextIn(set) => {
                if self.next.is_none_or(|byte| set.has(byte)) {
                    self.resume(program, rest, thread);
                }
            }
            Op::Look(lookahead) => {
                let mut thread = thread.clone();
                if lookahead.survives(self.next, &program.lists, &mut thread.lookaheads) {
                    self.resume(program, rest, &thread);
                }
            }
            &Op::Open { schema, is_call } => {
                let json = Some(OpenJson { schema, written: Prefix::default(), has_keys: false });
                if schema < self.schemas.len() {
                    let has_called = thread.has_called || is_call;
                    self.resume(program, rest, &Thread { json, has_called, ..thread.clone() });
                }
            }
            Op::Write(text) => self.writing(&[text], |walk| walk.resume(program, rest, thread)),
            Op::Key(start) => {
                let before = if thread.json.as_ref().is_some_and(|json| json.has_keys) { b"," } else { b"{" };
                let thread = changed(&|thread| thread.json.iter_mut().for_each(|json| json.has_keys = true));
                self.writing(&[before, start.as_bytes()], |walk| walk.resume(program, rest, &thread));
            }
            op @ (Op::HasMoreKeys | Op::TakesString) => {
                let fits = |json: &OpenJson| {
                    let next: &[u8] = match op {
                        Op::TakesString => b"\"",
                        _ if json.has_keys => b",\"",
                        _ => b"{\"",
                    };
                    let start = [&self.unchecked[..], next].concat();
                    self.schemas[json.schema].extend(&json.written, &start).is_some()
                };
                if thread.json.as_ref().is_none_or(fits) {
                    self.resume(program, rest, thread);
                }
            }
            Op::Close => self.close(program, rest, thread),
            // With room for the levels around it when it is sent back.
            Op::Descend if thread.depth + 4 >= MOST_NESTING => {}
            Op::Descend => self.resume(program, rest, &changed(&|thread| thread.depth += 1)),
            Op::Ascend => self.resume(program, rest, &changed(&|thread| thread.depth -= 1)),
        }
    }

    /// Asked before a way is entered, so that no text leads to where nothing can follow.
    fn allows(&self, needs: Needs, thread: &Thread) -> bool {
        let may_call = self.calls == CallLimits::Any || self.calls == CallLimits::One && !thread.has_called;
        (self.may_think || !needs.thought) && (may_call || !needs.call)
    }

    fn writing(&mut self, texts: &[&[u8]], go_on: impl FnOnce(&mut Self)) {
        let length = self.unchecked.len();
        texts.iter().for_each(|text| self.unchecked.extend(*text));
        go_on(self);
        self.unchecked.truncate(length);
    }

    fn take(&mut self, byte: u8, role: Role, mut thread: Thread) {
        if let Some(OpenJson { schema, written, .. }) = &mut thread.json {
            let mut text = self.unchecked.clone();
            match (role, byte) {
                (Role::StringText, b'"' | b'\\') => text.extend([b'\\', byte]),
                (Role::StringText, b'\n') => text.extend(b"\\n"),
                (Role::StringText, b'\r') => text.extend(b"\\r"),
                (Role::StringText, b'\t') => text.extend(b"\\t"),
                (Role::StringText, _) if byte.is_ascii_control() => {
                    text.extend(format!("\\u{byte:04x}").bytes())
                }
                (Role::StringText | Role::Json, _) => text.push(byte),
                _ => {}
            }
            let Some(longer) = self.schemas[*schema].extend(written, &text) else { return };
            *written = longer;
        }
        self.taken.push((role, thread));
    }

    fn close(&mut self, program: &Program, rest: Rest, thread: &Thread) {
        let Some(OpenJson { schema, written, has_keys }) = &thread.json else {
            return self.resume(program, rest, thread);
        };
        let unchecked = std::mem::take(&mut self.unchecked);
        let ending = match has_keys {
            true => "}",
            false if written.is_empty() && unchecked.is_empty() => "{}",
            false => "",
        };
        let schema = &mut self.schemas[*schema];
        let whole = schema.extend(written, &[&unchecked, ending.as_bytes()].concat());
        if whole.is_some_and(|whole| schema.is_whole(&whole)) {
            self.resume(program, rest, &Thread { json: None, has_written: true, ..thread.clone() });
        }
        self.unchecked = unchecked;
    }
}

//! The reply of a dialect whose answer is a list of blocks, and whose events are named by their `type`.

use axum::Json;
use axum::response::{Response, sse};
use numaserve_protocol::{Finish, Output, Summary, Usage};
use serde_json::Value;

use super::blocks::{Block, Blocks, Change, Changes};
use super::delivery::{Delivery, Head, StreamedReply};
use crate::error::ApiError;

/// An answer so far.
pub(super) struct Answer<'a> {
    pub request_id: &'a str,
    pub model: &'a str,
    pub blocks: &'a [Block],
    pub finish: &'a Finish,
}

/// How a dialect writes an answer and its stream events.
pub(super) trait BlockWriter: Send + 'static {
    fn opening(&mut self, answer: &Answer) -> Vec<Value>;
    fn change(&mut self, answer: &Answer, index: usize, change: Change) -> Vec<Value>;
    /// Called once, for a stream too.
    fn whole(&mut self, answer: &Answer, usage: Usage) -> Value;
    fn closing(&mut self, whole: Value) -> Vec<Value>;
    fn failure(&mut self, answer: &Answer, error: &ApiError) -> Vec<Value>;
}

pub(super) struct BlockReply<W> {
    writer: W,
    blocks: Blocks,
}

fn answer<'a>(head: &'a Head, blocks: &'a Blocks) -> Answer<'a> {
    Answer { request_id: &head.request_id, model: &head.model, blocks: &blocks.list, finish: &blocks.finish }
}

impl<W: BlockWriter> BlockReply<W> {
    pub(super) fn new(writer: W) -> Self {
        Self { writer, blocks: Blocks::default() }
    }

    pub(super) async fn send(mut self, delivery: Delivery) -> Response {
        if delivery.head.is_streamed {
            return delivery.streamed(self).await;
        }
        delivery
            .whole(|head, all| Json(self.writer.whole(&answer(head, &all.answers[0]), all.summary.usage)))
            .await
    }

    fn describe(&mut self, head: &Head, changes: Changes) -> Vec<Value> {
        let answer = answer(head, &self.blocks);
        changes.into_iter().flat_map(|(index, change)| self.writer.change(&answer, index, change)).collect()
    }
}

impl<W: BlockWriter> StreamedReply for BlockReply<W> {
    type Event = Value;

    fn opening(&mut self, head: &Head) -> Vec<Value> {
        self.writer.opening(&answer(head, &self.blocks))
    }

    fn events(&mut self, head: &Head, output: Output) -> Vec<Value> {
        let changes = self.blocks.add(output);
        self.describe(head, changes)
    }

    fn closing(&mut self, head: &Head, summary: Summary) -> Vec<Value> {
        let changes = self.blocks.end();
        let mut events = self.describe(head, changes);
        let whole = self.writer.whole(&answer(head, &self.blocks), summary.usage);
        events.extend(self.writer.closing(whole));
        events
    }

    fn failure(&mut self, head: &Head, error: &ApiError) -> Vec<Value> {
        self.writer.failure(&answer(head, &self.blocks), error)
    }

    fn frame(event: Value) -> sse::Event {
        sse::Event::default()
            .event(event["type"].as_str().expect("an event has a type"))
            .data(event.to_string())
    }
}

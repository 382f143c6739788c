//! Keeps the syntaxes of recent requests, so that a request's schemas are compiled once in a process, and an agent's
//! are not compiled again at each turn.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use numaserve_protocol::{ChatOptions, ErrorDetail, Message};
use serde::{Deserialize, Serialize};

use super::Syntax;
use super::history::skeleton;

/// The newest syntax is kept even if it is larger.
pub const KEPT_SYNTAX_BYTES: usize = 16 << 20;

/// All that decides a reply's [`Syntax`].
#[derive(Debug, Serialize, Deserialize)]
pub struct ReplySpec {
    pub(super) skeleton: Vec<Message>,
    pub(super) options: ChatOptions,
    /// Without it one client could tell, by the time that a request takes, which tools another has.
    cache_scope: String,
}

impl ReplySpec {
    pub(crate) fn new(messages: &[Message], options: &ChatOptions, cache_scope: &str) -> Self {
        let mut options = options.clone();
        options.tools.iter_mut().for_each(|tool| tool.function.description = String::new());
        Self { skeleton: skeleton(messages), options, cache_scope: cache_scope.into() }
    }
}

/// The one that was used last comes first. A key is JSON, because maps compare equal in any order.
#[derive(Default)]
pub(super) struct SyntaxCache(Mutex<VecDeque<(String, Arc<Syntax>)>>);

impl SyntaxCache {
    pub(super) fn get_or_build(
        &self,
        spec: &ReplySpec,
        build: impl FnOnce() -> Result<Syntax, ErrorDetail>,
    ) -> Result<Arc<Syntax>, ErrorDetail> {
        let key = serde_json::to_string(spec).expect("its keys are strings");
        let lock = || self.0.lock().expect("a panic ends the process");
        let found = lock().iter().find(|(own, _)| *own == key).map(|(_, syntax)| Arc::clone(syntax));
        // Without the lock, so that a slow schema keeps no other request waiting.
        let syntax = found.map_or_else(|| build().map(Arc::new), Ok)?;

        let (mut kept, mut bytes) = (lock(), 0);
        kept.retain(|(own, _)| *own != key);
        kept.push_front((key, Arc::clone(&syntax)));
        let fitting = kept.iter().take_while(|(key, syntax)| {
            bytes += key.len() + syntax.bytes;
            bytes <= KEPT_SYNTAX_BYTES
        });
        let count = fitting.count().max(1);
        kept.truncate(count);
        Ok(syntax)
    }
}

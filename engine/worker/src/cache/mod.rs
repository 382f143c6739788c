//! The prompt cache: the states of many conversations, in memory and perhaps on disk.
//!
//! Rows are kept in blocks, which all prompts with that prefix share, so a turn saves only what it added. An
//! *end* holds the rest of the state at one length: the rows after the last whole block, and the checkpoint.
//! From a prompt's first image on there are no blocks, and an end holds the whole state.

mod catalog;
mod disk;
mod keys;
mod memory;

use std::cmp::Reverse;
use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use numaserve_chat::Prompt;
use numaserve_llama::{Context, StatePart, StateShape, Token};
use numaserve_protocol::{BLOCK_TOKENS, CacheReport};

pub use catalog::Catalog;
use catalog::Reach;
pub use disk::prepare_cache_folder;
pub use keys::Identity;
use keys::{Key, Prefixes};
use memory::{Bytes, Entry, Memory, Rank, Role};

/// Who is likely to go on from an end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Audience {
    Anyone,
    NextTurn,
    /// Likewise, and until another conversation comes the context itself is at that length.
    AfterAnswer,
}

/// An entry's place in the current request.
#[derive(Clone)]
struct Part {
    key: Key,
    rows: Range<usize>,
    /// `None` for a block.
    audience: Option<Audience>,
}

pub struct PromptCache {
    catalog: Arc<Catalog>,
    memory: Memory,
    /// Of the current request.
    prefixes: Prefixes,
    request: u64,
    began: SystemTime,
    reported_hints: HashSet<u64>,
}

impl PromptCache {
    pub fn new(catalog: Arc<Catalog>, budget: u64) -> Self {
        Self {
            memory: Memory::new(budget.try_into().unwrap_or(usize::MAX)),
            prefixes: Prefixes::new(catalog.identity, "", &Prompt::default()),
            catalog,
            request: 0,
            began: SystemTime::now(),
            reported_hints: HashSet::new(),
        }
    }

    pub(crate) fn is_off(&self) -> bool {
        self.memory.budget == 0
    }

    pub(crate) fn set_shape(&self, shape: StateShape) {
        self.catalog.shape.get_or_init(|| shape);
    }

    /// From now on, all tokens are a prefix of `prompt` or go on from it. True if the scope is the last one's.
    pub(crate) fn begin(&mut self, scope: &str, prompt: &Prompt) -> bool {
        (self.request, self.began) = (self.request + 1, SystemTime::now());
        let last = std::mem::replace(&mut self.prefixes, Prefixes::new(self.catalog.identity, scope, prompt));
        self.prefixes.has_scope_of(&last)
    }

    pub(crate) fn reach(&self, tokens: &[Token], rows_in_place: usize, at_least: usize) -> Reach {
        let has = |key| self.memory.get(key).is_some() || self.catalog.is_on_disk(key);
        self.catalog.reach(&self.prefixes, tokens, rows_in_place, at_least, has)
    }

    /// Keeps what leads up to `tokens` from being evicted, and lets go of the turn that ends there.
    pub(crate) fn go_on_from(&mut self, tokens: &[Token]) {
        self.memory.supersede_turn_of(self.prefixes.end(tokens));
        for index in self.blocks_in(0..tokens.len()) {
            self.touch(&self.block(index));
        }
        self.touch_end(tokens, Audience::NextTurn);
    }

    /// False if it is not in memory.
    pub(crate) fn touch_end(&mut self, tokens: &[Token], audience: Audience) -> bool {
        self.touch(&self.end(tokens, audience))
    }

    /// The indexes of the blocks that end within `tokens`.
    pub(crate) fn blocks_in(&self, tokens: Range<usize>) -> Range<usize> {
        if self.catalog.shape().row_bytes == 0 {
            0..0
        } else {
            tokens.start / BLOCK_TOKENS..self.prefixes.text_within(tokens.end) / BLOCK_TOKENS
        }
    }

    /// Whether the state after `length` tokens has an image in it, and so is saved whole.
    pub(crate) fn is_whole_at(&self, length: usize) -> bool {
        self.prefixes.text_within(length) < length
    }

    #[must_use]
    pub(crate) fn restore_block(&mut self, context: &mut Context, index: usize) -> bool {
        let part = self.block(index);
        self.load(&part).map(|rows| context.restore_rows(part.rows, &rows)).is_some()
    }

    /// Makes the context hold `tokens`, whose whole blocks are in place, if it needs them.
    #[must_use]
    pub(crate) fn restore_end(&mut self, context: &mut Context, tokens: &[Token]) -> bool {
        let part = self.end(tokens, Audience::NextTurn);
        if self.is_empty(&part) {
            return context.resume(tokens, &[]);
        }
        let Some(bytes) = self.load(&part) else { return false };
        let (rows, checkpoint) = bytes.split_at(self.row_bytes(&part));
        let resumed = if self.is_whole_at(tokens.len()) {
            context.restore_whole(checkpoint)
        } else {
            context.restore_rows(part.rows.clone(), rows);
            context.resume(tokens, checkpoint)
        };
        if !resumed {
            self.memory.remove(part.key);
            self.catalog.disk.iter().for_each(|disk| disk.remove(part.key));
        }
        resumed
    }

    /// Saves the blocks that the context's `tokens` have completed since there were `since` of them.
    pub(crate) fn save_new_blocks(&mut self, context: &mut Context, tokens: &[Token], since: usize) {
        self.prefixes.extend(tokens);
        for index in self.blocks_in(since..tokens.len()) {
            let part = self.block(index);
            let below = if self.catalog.disk.is_some() { self.passing_rank(&part) } else { self.rank(&part) };
            self.save(context, &part, below);
        }
    }

    /// Saves again, as far as there is room, the blocks of the first `length` tokens that only the context has.
    pub(crate) fn save_lost_blocks(&mut self, context: &mut Context, length: usize) {
        for index in self.blocks_in(0..length) {
            let part = self.block(index);
            if self.memory.get(part.key).is_none() && !self.catalog.is_on_disk(part.key) {
                self.save(context, &part, self.rank(&part));
            }
        }
    }

    pub(crate) fn save_end(&mut self, context: &mut Context, tokens: &[Token], audience: Audience) {
        let part = self.end(tokens, audience);
        self.save(context, &part, self.passing_rank(&part));
    }

    /// The context holds `length` tokens.
    pub(crate) fn report(&mut self, length: usize, known_tokens: usize) -> CacheReport {
        let mut hints: HashSet<_> = self.memory.hints().chain(self.prefixes.hint(length)).collect();
        if !self.catalog.shape().has_checkpoints {
            hints.extend(self.prefixes.hints(self.prefixes.text_within(length)));
        }
        let before = std::mem::replace(&mut self.reported_hints, hints);
        CacheReport {
            gained: self.reported_hints.difference(&before).copied().collect(),
            lost: before.difference(&self.reported_hints).copied().collect(),
            bytes: self.memory.used() as u64,
            known_tokens,
            disk_error: self.catalog.disk.as_ref().and_then(|disk| disk.take_error()),
        }
    }

    fn block(&self, index: usize) -> Part {
        let rows = index * BLOCK_TOKENS..(index + 1) * BLOCK_TOKENS;
        Part { key: self.prefixes.block(index), rows, audience: None }
    }

    fn end(&self, tokens: &[Token], audience: Audience) -> Part {
        let length = tokens.len();
        let rows =
            if self.is_whole_at(length) { length } else { length / BLOCK_TOKENS * BLOCK_TOKENS }..length;
        Part { key: self.prefixes.end(tokens), rows, audience: Some(audience) }
    }

    fn row_bytes(&self, part: &Part) -> usize {
        part.rows.len() * self.catalog.shape().row_bytes
    }

    /// Whether the context must hold exactly `length` tokens for their end to be saved.
    pub(crate) fn needs_checkpoint_at(&self, length: usize) -> bool {
        self.catalog.shape().has_checkpoints || self.is_whole_at(length)
    }

    fn has_checkpoint(&self, part: &Part) -> bool {
        part.audience.is_some() && self.needs_checkpoint_at(part.rows.end)
    }

    fn is_empty(&self, part: &Part) -> bool {
        part.rows.end == 0 || (part.rows.is_empty() && !self.has_checkpoint(part))
    }

    fn rank(&self, part: &Part) -> Rank {
        let is_only_way_back = self.has_checkpoint(part) && part.audience != Some(Audience::AfterAnswer);
        let length = part.rows.end;
        let role = if is_only_way_back { Role::Checkpoint(length) } else { Role::Copy(Reverse(length)) };
        Rank { request: self.request, role }
    }

    /// Lets a conversation that is larger than the budget pass through it, to or from the disk.
    fn passing_rank(&self, part: &Part) -> Rank {
        self.rank(part).max(Rank { request: self.request, role: Role::Checkpoint(0) })
    }

    fn touch(&mut self, part: &Part) -> bool {
        let (rank, request) = (self.rank(part), self.request);
        let entry = self.memory.get_mut(part.key).map(|entry| {
            entry.rank = rank;
            entry.turn = entry.turn.filter(|_| part.audience != Some(Audience::Anyone)).map(|_| request);
            Arc::downgrade(&entry.bytes)
        });
        let is_in_memory = entry.is_some();
        if let Some(disk) = &self.catalog.disk {
            // The deeper, the older, so that a conversation is trimmed from its end.
            let used = self.began - Duration::from_micros((part.rows.end / BLOCK_TOKENS) as u64);
            disk.keep(part.key, entry.unwrap_or_default(), used);
        }
        is_in_memory
    }

    fn save(&mut self, context: &mut Context, part: &Part, below: Rank) {
        if self.is_empty(part) || (self.memory.get(part.key).is_some() && self.touch(part)) {
            return;
        }
        let rest = if self.is_whole_at(part.rows.end) { StatePart::Whole } else { StatePart::Checkpoint };
        let checkpoint_bytes = if self.has_checkpoint(part) { context.state_bytes(rest) } else { 0 };
        let Some(mut bytes) = self.memory.allocate(self.row_bytes(part) + checkpoint_bytes, below) else {
            return;
        };
        let (rows, checkpoint) = bytes.split_at_mut(self.row_bytes(part));
        context.save_rows(part.rows.clone(), rows);
        if !self.has_checkpoint(part) || context.save_state(rest, checkpoint) {
            self.insert(part, Arc::new(bytes));
            self.touch(part);
        }
    }

    fn load(&mut self, part: &Part) -> Option<Bytes> {
        if let Some(entry) = self.memory.get(part.key) {
            return Some(Arc::clone(&entry.bytes));
        }
        let disk = self.catalog.disk.as_ref()?;
        let (length, row_bytes) = (disk.length(part.key)?, self.row_bytes(part));
        if length == row_bytes && !self.has_checkpoint(part)
            || length > row_bytes && self.has_checkpoint(part)
        {
            let mut bytes = self.memory.allocate(length, self.passing_rank(part))?;
            if disk.read(part.key, &mut bytes) {
                let bytes = Arc::new(bytes);
                self.insert(part, Arc::clone(&bytes));
                return Some(bytes);
            }
        }
        disk.remove(part.key);
        None
    }

    fn insert(&mut self, part: &Part, bytes: Bytes) {
        let is_resumable = self.needs_checkpoint_at(part.rows.end) == part.audience.is_some();
        let entry = Entry {
            bytes,
            rank: self.rank(part),
            turn: part.audience.filter(|&audience| audience != Audience::Anyone).map(|_| self.request),
            hint: self.prefixes.hint(part.rows.end).filter(|_| is_resumable),
        };
        self.memory.insert(part.key, entry);
    }
}

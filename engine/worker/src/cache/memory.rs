//! The entries in a replica's own memory, within a budget that is never exceeded.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::Arc;

use memmap2::{Advice, MmapMut};

use super::keys::Key;

/// Each is a mapping, and a process may have only 65,530.
const MOST_ENTRIES: usize = 1 << 15;

/// A mapping of its own, so that the kernel has it back as soon as it is dropped.
pub(super) type Bytes = Arc<MmapMut>;

/// The lowest is evicted first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Rank {
    /// The last request that wanted it.
    pub request: u64,
    pub role: Role,
}

/// Each holds the length at which the entry ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Role {
    /// Of no use without all before it, and also still in the context.
    Copy(Reverse<usize>),
    /// The only way back to its length.
    Checkpoint(usize),
}

pub(super) struct Entry {
    pub bytes: Bytes,
    pub rank: Rank,
    /// The request whose turn it belongs to, unless other conversations may want it.
    pub turn: Option<u64>,
    pub hint: Option<u64>,
}

pub(super) struct Memory {
    pub budget: usize,
    used: usize,
    entries: HashMap<Key, Entry>,
}

fn charge(length: usize) -> usize {
    length.next_multiple_of(procfs::page_size().try_into().expect("a page fits in memory"))
}

impl Memory {
    pub(super) fn new(budget: usize) -> Self {
        Self { budget, used: 0, entries: HashMap::new() }
    }

    pub(super) fn used(&self) -> usize {
        self.used
    }

    pub(super) fn get(&self, key: Key) -> Option<&Entry> {
        self.entries.get(&key)
    }

    pub(super) fn get_mut(&mut self, key: Key) -> Option<&mut Entry> {
        self.entries.get_mut(&key)
    }

    pub(super) fn hints(&self) -> impl Iterator<Item = u64> {
        self.entries.values().filter_map(|entry| entry.hint)
    }

    /// Makes room first, by evicting entries that rank under `below`. Insert it or drop it before the next.
    pub(super) fn allocate(&mut self, length: usize, below: Rank) -> Option<MmapMut> {
        // Evicting one that is being written to disk would free nothing yet.
        let may_go = |entry: &Entry| entry.rank < below && Arc::strong_count(&entry.bytes) == 1;
        let lacking = |used: usize| (used + charge(length)).saturating_sub(self.budget);
        let mut freeable = self.entries.values().filter(|entry| may_go(entry)).scan(0, |sum, entry| {
            *sum += charge(entry.bytes.len());
            Some(*sum)
        });
        if lacking(self.used) > 0 && !freeable.any(|bytes| bytes >= lacking(self.used)) {
            return None;
        }
        while lacking(self.used) > 0 || self.entries.len() >= MOST_ENTRIES {
            let candidates = self.entries.iter().filter(|(_, entry)| may_go(entry));
            let (&key, _) = candidates.min_by_key(|(_, entry)| entry.rank)?;
            let entry = self.entries.remove(&key)?;
            match Arc::try_unwrap(entry.bytes) {
                Ok(bytes) => self.used -= charge(bytes.len()),
                Err(just_taken) => drop(self.entries.insert(key, Entry { bytes: just_taken, ..entry })),
            }
        }
        let bytes = MmapMut::map_anon(length).ok()?;
        let _only_advice = [Advice::HugePage, Advice::PopulateWrite].map(|advice| bytes.advise(advice));
        Some(bytes)
    }

    pub(super) fn insert(&mut self, key: Key, entry: Entry) {
        self.used += charge(entry.bytes.len());
        assert!(self.entries.insert(key, entry).is_none() && self.used <= self.budget);
    }

    pub(super) fn remove(&mut self, key: Key) {
        self.used -= self.entries.remove(&key).map_or(0, |entry| charge(entry.bytes.len()));
    }

    /// The conversation has gone on from `key`, so that turn's entries are the first to go.
    pub(super) fn supersede_turn_of(&mut self, key: Key) {
        if let Some(turn) = self.get(key).and_then(|entry| entry.turn) {
            let of_turn = self.entries.values_mut().filter(|entry| entry.turn == Some(turn));
            of_turn.for_each(|entry| entry.rank.request = 0);
        }
    }
}

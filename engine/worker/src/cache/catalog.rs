//! How far into a prompt the saved states reach. The generator shares this with the thread that reads prompts.

use std::io;
use std::sync::OnceLock;

use numaserve_chat::Prompt;
use numaserve_llama::{StateShape, Token};
use numaserve_protocol::{BLOCK_TOKENS, DiskSpec};

use super::disk::Disk;
use super::keys::{Identity, Key, Prefixes, STATE_LAYOUT};

pub struct Catalog {
    pub(super) identity: Identity,
    pub(super) disk: Option<Disk>,
    /// Known once there is a context, which must be made after this has started its thread.
    pub(super) shape: OnceLock<StateShape>,
}

#[derive(Clone, Copy)]
pub(crate) struct Reach {
    /// How many tokens can be restored.
    pub resumable: usize,
    /// How many have been seen before.
    pub known: usize,
}

impl Catalog {
    pub fn new(identity: Identity, disk: Option<&DiskSpec>) -> io::Result<Self> {
        let disk = disk.map(Disk::open).transpose()?.flatten();
        Ok(Self { identity: identity.in_layout(STATE_LAYOUT), disk, shape: OnceLock::new() })
    }

    pub fn is_writing(&self) -> bool {
        self.disk.as_ref().is_some_and(Disk::is_writing)
    }

    /// Gives the hash of the prompt up to each whole block, and how many of its tokens are on disk.
    pub(crate) fn look_up(&self, prompt: &Prompt, scope: &str) -> (Vec<u64>, usize) {
        let (prefixes, tokens) = (Prefixes::new(self.identity, scope, prompt), &prompt.tokens);
        let on_disk = |_| self.reach(&prefixes, tokens, 0, 0, |key| self.is_on_disk(key)).resumable;
        (prefixes.hints(tokens.len()).collect(), self.disk.as_ref().map_or(0, on_disk))
    }

    pub(super) fn shape(&self) -> StateShape {
        *self.shape.get().expect("no request comes before the context is made")
    }

    pub(super) fn is_on_disk(&self, key: Key) -> bool {
        self.disk.as_ref().is_some_and(|disk| disk.length(key).is_some())
    }

    /// The context already has the first `rows_in_place` rows, and can go back to `at_least` tokens by itself.
    /// Every length that is tried in vain is a token to compute, which takes far longer than the try.
    pub(super) fn reach(
        &self,
        prefixes: &Prefixes,
        tokens: &[Token],
        rows_in_place: usize,
        at_least: usize,
        has: impl Fn(Key) -> bool,
    ) -> Reach {
        let text = prefixes.text_within(tokens.len());
        let whole = (at_least.max(text) + 1..=tokens.len())
            .rev()
            .find(|&length| has(prefixes.end(&tokens[..length])));
        if let Some(resumable) = whole.or((at_least > text).then_some(at_least)) {
            return Reach { resumable, known: resumable };
        }
        let (tokens, rows_in_place) = (&tokens[..text], rows_in_place.min(text));
        let (shape, blocks) = (self.shape(), tokens.len() / BLOCK_TOKENS);
        let has_rows = shape.row_bytes > 0;
        let missing =
            (rows_in_place / BLOCK_TOKENS..blocks).find(|&index| has_rows && !has(prefixes.block(index)));
        let in_blocks = missing.unwrap_or(blocks) * BLOCK_TOKENS;
        let floor = if shape.has_checkpoints { at_least } else { at_least.max(in_blocks) };
        let lengths = floor + 1..=tokens.len().min(in_blocks + BLOCK_TOKENS - 1);
        let resumable = lengths.rev().find(|&length| has(prefixes.end(&tokens[..length]))).unwrap_or(floor);
        Reach { resumable, known: resumable.max(rows_in_place).max(if has_rows { in_blocks } else { 0 }) }
    }
}

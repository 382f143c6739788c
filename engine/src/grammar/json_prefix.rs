//! Whether a text can still become JSON that matches a schema, for several texts that share most of their bytes.

use std::rc::Rc;

use llguidance::Matcher;

/// A matcher that is further than this past a text is left there for the one that it follows.
const MOST_BYTES_BACK: usize = 64;
const MOST_CURSORS: usize = 4;

/// A text that can. It costs nothing to copy, and equal ones are equal however they were made.
#[derive(Clone, Default)]
pub(super) struct Prefix {
    before: Option<Rc<Prefix>>,
    last: u8,
    length: usize,
    hash: u64,
}

impl Prefix {
    pub(super) fn is_empty(&self) -> bool {
        self.length == 0
    }

    fn and(self, last: u8) -> Self {
        let hash =
            (self.hash.rotate_left(23) ^ u64::from(last)).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        Self { last, length: self.length + 1, hash, before: Some(Rc::new(self)) }
    }
}

impl PartialEq for Prefix {
    fn eq(&self, other: &Self) -> bool {
        (self.length, self.hash) == (other.length, other.hash)
    }
}

impl Eq for Prefix {}

impl std::hash::Hash for Prefix {
    fn hash<H: std::hash::Hasher>(&self, hasher: &mut H) {
        hasher.write_u64(self.hash);
    }
}

impl Drop for Prefix {
    /// In a loop, or a long one would overflow the stack.
    fn drop(&mut self) {
        while let Some(mut before) = self.before.take().and_then(Rc::into_inner) {
            self.before = before.before.take();
        }
    }
}

#[derive(Clone)]
struct Cursor {
    matcher: Matcher,
    /// Of each prefix of what the matcher has consumed, from the empty one on.
    hashes: Vec<u64>,
}

pub(super) struct Prefixes(Vec<Cursor>);

impl Prefixes {
    /// The matcher's tokens are bytes.
    pub(super) fn new(matcher: Matcher) -> Self {
        Self(vec![Cursor { matcher, hashes: vec![Prefix::default().hash] }])
    }

    pub(super) fn extend(&mut self, prefix: &Prefix, bytes: &[u8]) -> Option<Prefix> {
        let tokens = Vec::from_iter(bytes.iter().copied().map(u32::from));
        let fits =
            bytes.is_empty() || self.matcher_at(prefix)?.validate_tokens(&tokens).ok()? == tokens.len();
        fits.then(|| bytes.iter().copied().fold(prefix.clone(), Prefix::and))
    }

    pub(super) fn is_whole(&mut self, prefix: &Prefix) -> bool {
        self.matcher_at(prefix).is_some_and(|matcher| matcher.is_accepting().unwrap_or(false))
    }

    /// `None` once llguidance has met one of its limits.
    fn matcher_at(&mut self, mut shared: &Prefix) -> Option<&mut Matcher> {
        let mut missing = Vec::new();
        let mut nearest = loop {
            let on_the_way =
                (0..self.0.len()).filter(|&at| self.0[at].hashes.get(shared.length) == Some(&shared.hash));
            if let Some(nearest) = on_the_way.min_by_key(|&at| self.0[at].hashes.len()) {
                break nearest;
            }
            missing.push(shared);
            shared = shared.before.as_ref()?;
        };
        let back = self.0[nearest].hashes.len() - 1 - shared.length;
        if back > MOST_BYTES_BACK && self.0.len() < MOST_CURSORS {
            self.0.push(self.0[nearest].clone());
            nearest = self.0.len() - 1;
        }
        let Cursor { matcher, hashes } = &mut self.0[nearest];
        matcher.rollback(back).ok()?;
        hashes.truncate(shared.length + 1);
        for prefix in missing.into_iter().rev() {
            matcher.consume_token(prefix.last.into()).ok()?;
            hashes.push(prefix.hash);
        }
        Some(matcher)
    }
}

//! Whether a text can still become a string, number, boolean or null that matches a schema. llguidance decides.

use std::rc::Rc;

use llguidance::Matcher;
use regex_syntax::utf8::Utf8Range;

use super::quoting::{Demand, Quoting};

/// A cursor that would have to roll back further than this is cloned, so that the longer text keeps its own.
const MOST_BYTES_BACK: usize = 64;
const MOST_CURSORS: usize = 4;

/// Stands for a text, whatever its length.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(super) struct TextId {
    pub length: usize,
    hash: u64,
}

impl TextId {
    pub(super) fn and(self, byte: u8) -> Self {
        let hash =
            (self.hash.rotate_left(23) ^ u64::from(byte)).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        Self { length: self.length + 1, hash }
    }
}

/// The start of a scalar that can still match. It costs nothing to copy.
#[derive(Clone, Default)]
pub(super) struct ScalarPrefix {
    before: Option<Rc<ScalarPrefix>>,
    last: u8,
    text: TextId,
    /// Of a [`Scalar::Text`], whose other fields leave out the quotes and undo the escapes.
    quoting: Quoting,
}

impl ScalarPrefix {
    pub(super) fn bytes(&self) -> Vec<u8> {
        let prefixes = std::iter::successors(Some(self), |prefix| prefix.before.as_deref());
        let mut bytes = Vec::from_iter(prefixes.take(self.text.length).map(|prefix| prefix.last));
        bytes.reverse();
        bytes
    }
}

impl Drop for ScalarPrefix {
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
    /// Each prefix of what the matcher has consumed, from the empty one on.
    texts: Vec<TextId>,
}

/// A matcher whose tokens are bytes, and what it reads.
pub(super) enum Scalar {
    Json(Matcher),
    /// The text of a JSON string.
    Text(Matcher),
}

/// Answers for several texts that share most of their bytes.
pub(super) struct ScalarMatcher {
    cursors: Vec<Cursor>,
    reads_text: bool,
}

impl ScalarMatcher {
    pub(super) fn new(scalar: &Scalar) -> Self {
        Self::with_copy(scalar, Matcher::clone)
    }

    /// A plain clone shares its lexer, whose states would then pile up in a schema that is kept.
    pub(super) fn with_own_lexer(scalar: &Scalar) -> Self {
        Self::with_copy(scalar, Matcher::deep_clone)
    }

    fn with_copy(scalar: &Scalar, copy: fn(&Matcher) -> Matcher) -> Self {
        let (Scalar::Json(matcher) | Scalar::Text(matcher)) = scalar;
        Self {
            cursors: vec![Cursor { matcher: copy(matcher), texts: vec![TextId::default()] }],
            reads_text: matches!(scalar, Scalar::Text(_)),
        }
    }

    pub(super) fn extend(&mut self, prefix: &ScalarPrefix, byte: u8) -> Option<ScalarPrefix> {
        if !self.reads_text {
            return self.consume(prefix, byte);
        }
        let (quoting, demand) = prefix.quoting.after(byte)?;
        let mut longer = match demand {
            Demand::Byte(byte) => self.consume(prefix, byte)?,
            Demand::Character(character) => {
                let mut bytes = String::from(character).into_bytes().into_iter();
                bytes.try_fold(prefix.clone(), |prefix, byte| self.consume(&prefix, byte))?
            }
            Demand::OneOf(spellings)
                if !spellings.iter().any(|one| self.takes_any(prefix, one.as_slice())) =>
            {
                return None;
            }
            Demand::End if !self.is_accepting(prefix) => return None,
            _ => prefix.clone(),
        };
        longer.quoting = quoting;
        Some(longer)
    }

    pub(super) fn is_whole(&mut self, prefix: &ScalarPrefix) -> bool {
        if self.reads_text { prefix.quoting == Quoting::Closed } else { self.is_accepting(prefix) }
    }

    fn consume(&mut self, prefix: &ScalarPrefix, last: u8) -> Option<ScalarPrefix> {
        let fits = self.matcher_at(prefix)?.validate_tokens(&[last.into()]).ok()? == 1;
        let (text, quoting) = (prefix.text.and(last), Quoting::default());
        fits.then(|| ScalarPrefix { before: Some(prefix.clone().into()), last, text, quoting })
    }

    /// Whether the text can go on with a byte of each range.
    fn takes_any(&mut self, prefix: &ScalarPrefix, ranges: &[Utf8Range]) -> bool {
        let [Utf8Range { start, end }, rest @ ..] = ranges else { return true };
        (*start..=*end)
            .any(|byte| self.consume(prefix, byte).is_some_and(|longer| self.takes_any(&longer, rest)))
    }

    fn is_accepting(&mut self, prefix: &ScalarPrefix) -> bool {
        self.matcher_at(prefix).is_some_and(|matcher| matcher.is_accepting().unwrap_or(false))
    }

    pub(super) fn takes_whole(&mut self, text: &[u8]) -> bool {
        let whole = text.iter().try_fold(ScalarPrefix::default(), |prefix, &byte| self.extend(&prefix, byte));
        whole.is_some_and(|whole| self.is_whole(&whole))
    }

    /// `None` once llguidance has met one of its limits.
    fn matcher_at(&mut self, mut shared: &ScalarPrefix) -> Option<&mut Matcher> {
        let mut missing = Vec::new();
        let mut nearest = loop {
            let on_the_way = (0..self.cursors.len())
                .filter(|&at| self.cursors[at].texts.get(shared.text.length) == Some(&shared.text));
            if let Some(nearest) = on_the_way.min_by_key(|&at| self.cursors[at].texts.len()) {
                break nearest;
            }
            missing.push(shared);
            shared = shared.before.as_ref()?;
        };
        let back = self.cursors[nearest].texts.len() - 1 - shared.text.length;
        if back > MOST_BYTES_BACK && self.cursors.len() < MOST_CURSORS {
            self.cursors.push(self.cursors[nearest].clone());
            nearest = self.cursors.len() - 1;
        }
        let Cursor { matcher, texts } = &mut self.cursors[nearest];
        matcher.rollback(back).ok()?;
        texts.truncate(shared.text.length + 1);
        for prefix in missing.into_iter().rev() {
            matcher.consume_token(prefix.last.into()).ok()?;
            texts.push(prefix.text);
        }
        Some(matcher)
    }
}

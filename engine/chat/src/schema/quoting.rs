//! Reads a JSON string byte by byte, for a grammar that is about the text within it.

use std::ops::RangeInclusive;

use regex_syntax::utf8::{Utf8Sequence, Utf8Sequences};

const HIGH_SURROGATES: RangeInclusive<u32> = 0xd800..=0xdbff;
const LOW_SURROGATES: RangeInclusive<u32> = 0xdc00..=0xdfff;

#[derive(Clone, Default, PartialEq, Eq)]
pub(super) enum Quoting {
    #[default]
    Unopened,
    Open,
    /// After a backslash and these bytes.
    Escaping(Box<[u8]>),
    Closed,
}

/// What the grammar must allow, for the string to go on.
pub(super) enum Demand {
    Nothing,
    Byte(u8),
    Character(char),
    /// An escape has begun that can end as any of these.
    OneOf(Vec<Utf8Sequence>),
    End,
}

impl Quoting {
    /// `None` if no JSON string goes on like this.
    pub(super) fn after(&self, byte: u8) -> Option<(Self, Demand)> {
        match (self, byte) {
            (Self::Unopened, b'"') => Some((Self::Open, Demand::Nothing)),
            (Self::Open, b'"') => Some((Self::Closed, Demand::End)),
            (Self::Open, b'\\') => escaping(&[]),
            // No UTF-8 has 0xff, with which llguidance marks special tokens.
            (Self::Open, b' '..=0xfe) => Some((Self::Open, Demand::Byte(byte))),
            (Self::Escaping(begun), _) => escaping(&[begun, &[byte][..]].concat()),
            _ => None,
        }
    }
}

fn escaping(begun: &[u8]) -> Option<(Quoting, Demand)> {
    if let Ok(whole) = serde_json::from_slice(&[b"\"\\", begun, b"\""].concat()) {
        return Some((Quoting::Open, Demand::Character(whole)));
    }
    let ranges = endings(begun)?.into_iter().filter_map(|(first, last)| {
        // Surrogates are no characters.
        let first = char::from_u32(first).unwrap_or('\u{e000}');
        let last = char::from_u32(last).unwrap_or('\u{d7ff}');
        (first <= last).then(|| Utf8Sequences::new(first, last))
    });
    Some((Quoting::Escaping(begun.into()), Demand::OneOf(ranges.flatten().collect())))
}

/// The first and the last of each range of code points that an unfinished escape can end as.
fn endings(begun: &[u8]) -> Option<Vec<(u32, u32)>> {
    let (first, second) = begun.split_at(begun.len().min(r"u0000".len()));
    let (units, second) =
        (code_units(first)?, if second.is_empty() { second } else { second.strip_prefix(b"\\")? });
    let within = |(first, last): (u32, u32), range: RangeInclusive<u32>| {
        let (first, last) = (first.max(*range.start()), last.min(*range.end()));
        (first <= last).then(|| (first - range.start(), last - range.start()))
    };
    let pairs = within(units, HIGH_SURROGATES).zip(within(code_units(second)?, LOW_SURROGATES));
    let joined = |high: u32, low: u32| 0x10000 + (high << 10) + low;
    let pairs = pairs.map(|(high, low)| (joined(high.0, low.0), joined(high.1, low.1)));
    Some([units].into_iter().chain(pairs).collect())
}

/// The least and the greatest UTF-16 unit whose spelling, `uXXXX`, begins like this.
fn code_units(begun: &[u8]) -> Option<(u32, u32)> {
    let digits = if begun.is_empty() { begun } else { begun.strip_prefix(b"u")? };
    let missing_bits = 4 * 4usize.checked_sub(digits.len())?;
    let value =
        digits.iter().try_fold(0, |value, &digit| Some(16 * value + char::from(digit).to_digit(16)?))?;
    Some((value << missing_bits, ((value + 1) << missing_bits) - 1))
}

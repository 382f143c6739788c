//! Reads a JSON string byte by byte, for a grammar that is about the text within it.

use std::sync::LazyLock;

/// Each escape's spelling after the backslash, and what it stands for. Any other text can be written as it is.
static ESCAPES: LazyLock<Vec<(Vec<u8>, u8)>> = LazyLock::new(|| {
    let short = b"\"\\/bfnrt".iter().zip(b"\"\\/\x08\x0c\n\r\t").map(|(&letter, &byte)| (vec![letter], byte));
    let controls = (0..=u8::MAX).filter(u8::is_ascii_control);
    short.chain(controls.map(|byte| (format!("u{byte:04x}").into(), byte))).collect()
});

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Quoting {
    #[default]
    Unopened,
    Open,
    /// After a backslash and these bytes.
    Escaping(&'static [u8]),
    Closed,
}

/// What the grammar must allow, for the string to go on.
pub(super) enum Demand {
    Nothing,
    Byte(u8),
    /// An escape has begun that can end as any of these.
    OneOf(Vec<u8>),
    End,
}

impl Quoting {
    /// `None` if no JSON string goes on like this.
    pub(super) fn after(self, byte: u8) -> Option<(Self, Demand)> {
        match (self, byte) {
            (Self::Unopened, b'"') => Some((Self::Open, Demand::Nothing)),
            (Self::Open, b'"') => Some((Self::Closed, Demand::End)),
            (Self::Open, b'\\') => escaping(&[]),
            // No UTF-8 has 0xff, with which llguidance marks special tokens.
            (Self::Open, b' '..=0xfe) => Some((Self::Open, Demand::Byte(byte))),
            (Self::Escaping(begun), _) => escaping(&[begun, &[byte]].concat()),
            _ => None,
        }
    }
}

fn escaping(begun: &[u8]) -> Option<(Quoting, Demand)> {
    let fitting = || ESCAPES.iter().filter(|(spelling, _)| spelling.starts_with(begun));
    let (spelling, byte) = fitting().next()?;
    Some(if spelling == begun {
        (Quoting::Open, Demand::Byte(*byte))
    } else {
        let bytes = fitting().map(|&(_, byte)| byte).collect();
        (Quoting::Escaping(&spelling[..begun.len()]), Demand::OneOf(bytes))
    })
}

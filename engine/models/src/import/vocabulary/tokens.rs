//! The list of tokens, by id.

use std::collections::HashSet;

use tokenizers::{AddedToken, Tokenizer};

use super::unusable;
use crate::error::Result;
use crate::gguf::{Metadata, Value};

/// The discriminants are GGUF's.
#[derive(Clone, Copy)]
pub enum Kind {
    Normal = 1,
    Unknown = 2,
    Control = 3,
    UserDefined = 4,
    Unused = 5,
    Byte = 6,
}

pub struct Tokens {
    pub texts: Vec<String>,
    pub kinds: Vec<Kind>,
}

impl Tokens {
    /// The embedding table has `size` rows, which may be more than there are tokens.
    pub fn list(tokenizer: &Tokenizer, size: u32) -> Result<Self> {
        if let Some(id) = tokenizer.get_vocab(true).into_values().max().filter(|&id| id >= size) {
            return Err(unusable(format!("it has a token {id}, and the model only {size} tokens")));
        }
        let added = tokenizer.get_added_tokens_decoder();
        let token = |id| match (added.get(&id), tokenizer.id_to_token(id)) {
            (Some(token), _) => (token.content.clone(), kind_of_added(token)),
            (None, Some(text)) => (text, Kind::Normal),
            (None, None) => (format!("[PAD{id}]"), Kind::Unused),
        };
        let (texts, kinds) = (0..size).map(token).unzip();
        Ok(Self { texts, kinds })
    }

    pub fn describe(self, metadata: &mut Metadata) -> Result<()> {
        // llama.cpp would abort. It reads a token only up to a NUL.
        let mut seen = HashSet::new();
        if let Some(text) = self.texts.iter().find(|text| !seen.insert(text.split('\0').next())) {
            return Err(unusable(format!("two tokens are spelled {text:?}")));
        }
        metadata.set("tokenizer.ggml.tokens", Value::Texts(self.texts));
        metadata.set(
            "tokenizer.ggml.token_type",
            Value::I32s(self.kinds.iter().map(|&kind| kind as i32).collect()),
        );
        Ok(())
    }
}

/// Checkpoints often forget to mark a turn's delimiters as special, which would let a user's text forge them.
fn kind_of_added(token: &AddedToken) -> Kind {
    let delimited = |(open, close)| token.content.starts_with(open) && token.content.ends_with(close);
    if token.special || [("<|", "|>"), ("<｜", "｜>")].into_iter().any(delimited) {
        Kind::Control
    } else {
        Kind::UserDefined
    }
}

//! Carries a checkpoint's tokenizer and chat template over to GGUF metadata.

mod bpe;
mod roles;
mod template;
#[cfg(test)]
mod tests;
mod tokens;
mod unigram;
mod verify;
mod wordpiece;

use std::path::Path;

use roles::Pairing;
use serde_json::Value as Json;
use tokenizers::Tokenizer;
use unigram::Unigram;
use wordpiece::WordPiece;

use crate::error::{ModelError, Result};
use crate::gguf::{Metadata, Value};
use crate::json;

pub const TOKENIZER: &str = "tokenizer.json";
pub const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
pub const GENERATION_CONFIG: &str = "generation_config.json";
pub const CHAT_TEMPLATE: &str = "chat_template.jinja";
pub const LOWERCASE_KEY: &str = "tokenizer.ggml.normalizer.lowercase";

/// A key and value that select one of llama.cpp's ways to prepare text.
type Variant = (&'static str, Value);

/// The files that a chat model must have, for when nothing says which ones it does have.
pub fn usual_chat_descriptions(folder: &Path) -> Vec<&'static str> {
    let settings: Json = json::read(&folder.join(TOKENIZER_CONFIG)).unwrap_or_default();
    let template = settings["chat_template"].is_null().then_some(CHAT_TEMPLATE);
    [TOKENIZER, TOKENIZER_CONFIG].into_iter().chain(template).collect()
}

/// Adds a tokenizer of `size` tokens to `metadata`, once llama.cpp is seen to give the right ids with it.
pub fn describe(folder: &Path, size: u32, mut metadata: Metadata, scratch: &Path) -> Result<Metadata> {
    let path = folder.join(TOKENIZER);
    if !path.exists() {
        return Err(ModelError::unsupported(format!("it has no {TOKENIZER}")));
    }
    let text = json::read_text(&path)?;
    let description: Json = serde_json::from_str(&text).map_err(|error| ModelError::damaged(&path, error))?;
    let mut tokenizer = Tokenizer::from_bytes(text).map_err(unusable)?;
    tokenizer.with_padding(None).with_truncation(None).map_err(unusable)?;
    let settings: Json = json::read_or_default(&folder.join(TOKENIZER_CONFIG))?;

    let mut tokens = tokens::Tokens::list(&tokenizer, size)?;
    let (wordpiece, unigram) = (WordPiece::of(&description), Unigram::of(&description));
    let (variants, of_encoder) = if let Some(wordpiece) = &wordpiece {
        let unknown = tokenizer.token_to_id(wordpiece.unknown);
        (wordpiece.describe(&mut tokens, &mut metadata), Some((unknown, Pairing::OneSeparator)))
    } else if let Some(unigram) = &unigram {
        (unigram.describe(&mut tokens, &mut metadata)?, Some((Some(unigram.unknown), Pairing::TwoSeparators)))
    } else {
        (bpe::describe(&description, &mut tokens, &mut metadata)?, None)
    };
    let edges = match of_encoder {
        Some(own) => roles::describe_for_encoder(&settings, &tokenizer, size, own, &mut metadata)?,
        None => roles::describe(folder, &settings, &tokenizer, size, &mut metadata)?,
    };
    tokens.describe(&mut metadata)?;
    template::describe(folder, &settings, &mut metadata)?;
    let expectations = verify::expectations(&tokenizer, &edges, unigram.is_some())?;
    verify::first_variant_met(&expectations, metadata, variants, scratch)
}

fn unusable(error: impl std::fmt::Display) -> ModelError {
    ModelError::unsupported(format!("its tokenizer is unusable ({error})"))
}

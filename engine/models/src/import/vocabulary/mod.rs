//! Carries a checkpoint's tokenizer and chat template over to GGUF metadata.

mod bpe;
mod roles;
mod template;
#[cfg(test)]
mod tests;
mod tokens;
mod verify;
mod wordpiece;

use std::path::Path;

use serde_json::Value as Json;
use tokenizers::Tokenizer;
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
    let wordpiece = WordPiece::of(&description);
    let (variants, edges) = match &wordpiece {
        Some(wordpiece) => (
            wordpiece.describe(&mut tokens, &mut metadata),
            wordpiece.describe_roles(&settings, &tokenizer, size, &mut metadata)?,
        ),
        None => (
            bpe::describe(&description, &mut tokens, &mut metadata)?,
            roles::describe(folder, &settings, &tokenizer, size, &mut metadata)?,
        ),
    };
    tokens.describe(&mut metadata)?;
    template::describe(folder, &settings, &mut metadata)?;
    verify::first_variant_met(&verify::expectations(&tokenizer, &edges)?, metadata, variants, scratch)
}

fn unusable(error: impl std::fmt::Display) -> ModelError {
    ModelError::unsupported(format!("its tokenizer is unusable ({error})"))
}

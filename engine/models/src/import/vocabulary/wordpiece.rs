//! BERT's tokenizer.

use serde_json::Value as Json;

use super::tokens::{Kind, Tokens};
use super::{LOWERCASE_KEY, Variant};
use crate::gguf::{Metadata, Value};

/// llama.cpp marks the pieces that start a word, where a checkpoint marks those that go on with one.
const WORD_START: char = '▁';

pub struct WordPiece<'a> {
    continuation: &'a str,
    pub unknown: &'a str,
    lowercase: bool,
    strip_accents: bool,
}

impl<'a> WordPiece<'a> {
    pub fn of(description: &'a Json) -> Option<Self> {
        let (model, normalizer) = (&description["model"], &description["normalizer"]);
        // Older files do not name their type.
        let is_it =
            model["type"].as_str().map_or(model["max_input_chars_per_word"].is_u64(), |it| it == "WordPiece");
        let lowercase = normalizer["lowercase"] == true;
        is_it.then(|| Self {
            continuation: model["continuing_subword_prefix"].as_str().unwrap_or("##"),
            unknown: model["unk_token"].as_str().unwrap_or("[UNK]"),
            lowercase,
            strip_accents: normalizer["strip_accents"].as_bool().unwrap_or(lowercase),
        })
    }

    /// Gives the one variant that llama.cpp has.
    pub fn describe(&self, tokens: &mut Tokens, metadata: &mut Metadata) -> Vec<Variant> {
        for (text, kind) in tokens.texts.iter_mut().zip(&tokens.kinds) {
            if matches!(kind, Kind::Normal) {
                let rest = text.strip_prefix(self.continuation).filter(|rest| !rest.is_empty());
                *text = rest.map_or_else(|| format!("{WORD_START}{text}"), str::to_owned);
            }
        }
        metadata.set("tokenizer.ggml.model", Value::Text("bert".to_owned()));
        metadata.set(LOWERCASE_KEY, Value::Bool(self.lowercase));
        metadata.set("tokenizer.ggml.normalizer.strip_accents", Value::Bool(self.strip_accents));
        vec![("tokenizer.ggml.pre", Value::Text("default".to_owned()))]
    }
}

//! BERT's tokenizer.

use serde_json::Value as Json;
use tokenizers::Tokenizer;

use super::roles::{Edges, edges_of};
use super::tokens::{Kind, Tokens};
use super::{LOWERCASE_KEY, Variant, unusable};
use crate::error::Result;
use crate::gguf::{Metadata, Value};

/// llama.cpp marks the pieces that start a word, where a checkpoint marks those that go on with one.
const WORD_START: char = '▁';

pub struct WordPiece<'a> {
    continuation: &'a str,
    unknown: &'a str,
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

    pub fn describe_roles(
        &self,
        settings: &Json,
        tokenizer: &Tokenizer,
        size: u32,
        metadata: &mut Metadata,
    ) -> Result<Edges> {
        let edges = edges_of(tokenizer)?;
        let named = |role: &str, usual| {
            let token = &settings[role];
            tokenizer.token_to_id(token.as_str().or(token["content"].as_str()).unwrap_or(usual))
        };
        // llama.cpp uses these whether or not the file names them.
        for (role, id, purpose) in [
            ("bos", edges.start, "to start a text"),
            ("eos", edges.end, "to end a text"),
            // The key is spelled so in every GGUF.
            ("seperator", edges.end, "to end a text"),
            ("unknown", tokenizer.token_to_id(self.unknown), "for unknown words"),
        ] {
            let id =
                id.filter(|&id| id < size).ok_or_else(|| unusable(format!("it has no token {purpose}")))?;
            metadata.set(format!("tokenizer.ggml.{role}_token_id"), Value::U32(id));
        }
        for (role, id) in [("padding", named("pad_token", "[PAD]")), ("mask", named("mask_token", "[MASK]"))]
        {
            if let Some(id) = id {
                metadata.set(format!("tokenizer.ggml.{role}_token_id"), Value::U32(id));
            }
        }
        // With these, llama.cpp's server joins a query and a document as `[CLS] a [SEP] b [SEP]`.
        for (role, added) in [("bos", true), ("eos", true), ("sep", false)] {
            metadata.set(format!("tokenizer.ggml.add_{role}_token"), Value::Bool(added));
        }
        Ok(edges)
    }
}

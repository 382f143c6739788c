//! SentencePiece's unigram tokenizer, which XLM-RoBERTa has.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value as Json;

use super::tokens::{Kind, Tokens};
use super::{Variant, unusable};
use crate::error::Result;
use crate::gguf::{Metadata, Value};

pub struct Unigram<'a> {
    /// Each is a text and its score.
    pieces: &'a [Json],
    pub unknown: u32,
    normalizer: &'a Json,
}

impl<'a> Unigram<'a> {
    pub fn of(description: &'a Json) -> Option<Self> {
        // Older files do not name their type, but no other has a list for a vocabulary.
        let model = &description["model"];
        let unknown = model["unk_id"].as_u64()?.try_into().ok()?;
        Some(Self { pieces: model["vocab"].as_array()?, unknown, normalizer: &description["normalizer"] })
    }

    pub fn describe(&self, tokens: &mut Tokens, metadata: &mut Metadata) -> Result<Vec<Variant>> {
        let score = |id: usize| self.pieces.get(id).and_then(|piece| piece[1].as_f64()).unwrap_or(0.0);
        #[expect(clippy::cast_possible_truncation, reason = "SentencePiece's scores are 32-bit floats")]
        let scores = (0..tokens.texts.len()).map(|id| score(id) as f32).collect();
        if let Some(kind) = tokens.kinds.get_mut(self.unknown as usize) {
            *kind = Kind::Unknown;
        }
        metadata.set("tokenizer.ggml.model", Value::Text("t5".to_owned()));
        metadata.set("tokenizer.ggml.scores", Value::F32s(scores));
        metadata.set("tokenizer.ggml.add_space_prefix", Value::Bool(true));
        let steps = self.normalizer["normalizers"].as_array().into_iter().flatten().chain([self.normalizer]);
        if let Some(map) = steps.into_iter().find_map(|step| step["precompiled_charsmap"].as_str()) {
            let map = BASE64_STANDARD.decode(map).map_err(unusable)?;
            metadata.set("tokenizer.ggml.precompiled_charsmap", Value::Bytes(map));
        }
        Ok([true, false]
            .map(|merges| ("tokenizer.ggml.remove_extra_whitespaces", Value::Bool(merges)))
            .into())
    }
}

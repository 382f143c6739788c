//! The two kinds of BPE tokenizer: over bytes, and over characters with bytes as a fallback.

use std::collections::HashMap;

use serde_json::Value as Json;

use super::tokens::{Kind, Tokens};
use super::{Variant, unusable};
use crate::error::{ModelError, Result};
use crate::gguf::{Metadata, Value};

/// llama.cpp's names for ways to split text, and whether each looks up a whole word before merging.
const PRE_TOKENIZERS: [(&str, bool); 11] = [
    ("gpt-2", false),
    ("smollm", false),
    ("llama-bpe", true),
    ("tekken", true),
    ("dbrx", false),
    ("qwen2", false),
    ("gpt-4o", false),
    ("deepseek-llm", false),
    ("deepseek-coder", false),
    ("deepseek-v3", false),
    ("falcon", false),
];

/// Gives the variants that might match, the likeliest first.
pub fn describe(description: &Json, tokens: &mut Tokens, metadata: &mut Metadata) -> Result<Vec<Variant>> {
    let model = &description["model"];
    let Some(merges) = model["merges"].as_array() else {
        return Err(ModelError::unsupported("its tokenizer is neither BPE nor WordPiece"));
    };
    let merges = merges
        .iter()
        .map(pair)
        .collect::<Option<Vec<_>>>()
        .ok_or_else(|| unusable("a merge is not a pair"))?;
    if model["byte_fallback"] == true {
        byte_fallback(&merges, model["unk_token"].as_str(), tokens, metadata)
    } else if has_step(&description["pre_tokenizer"], "ByteLevel") {
        Ok(byte_level(&merges, description, metadata))
    } else {
        Err(ModelError::unsupported("its tokenizer cannot spell every byte"))
    }
}

/// Older files join the two halves with a space.
fn pair(merge: &Json) -> Option<(&str, &str)> {
    merge.as_str().map_or_else(|| merge[0].as_str().zip(merge[1].as_str()), |text| text.split_once(' '))
}

fn has_step(pre_tokenizer: &Json, name: &str) -> bool {
    let steps = pre_tokenizer["pretokenizers"].as_array();
    pre_tokenizer["type"] == name || steps.is_some_and(|steps| steps.iter().any(|step| has_step(step, name)))
}

fn byte_level(merges: &[(&str, &str)], description: &Json, metadata: &mut Metadata) -> Vec<Variant> {
    metadata.set("tokenizer.ggml.model", Value::Text("gpt2".to_owned()));
    metadata.set(
        "tokenizer.ggml.merges",
        Value::Texts(merges.iter().map(|(left, right)| format!("{left} {right}")).collect()),
    );
    // Two of them can differ on so few texts that both pass the check, so the file's hints set the order.
    let whole_words = description["model"]["ignore_merges"] == true;
    let splits_digits = has_step(&description["pre_tokenizer"], "Digits");
    let mut candidates = PRE_TOKENIZERS;
    candidates.sort_by_key(|&(name, whole)| (whole != whole_words, (name == "smollm") != splits_digits));
    candidates.map(|(name, _)| ("tokenizer.ggml.pre", Value::Text(name.to_owned()))).into()
}

fn byte_fallback(
    merges: &[(&str, &str)],
    unknown: Option<&str>,
    tokens: &mut Tokens,
    metadata: &mut Metadata,
) -> Result<Vec<Variant>> {
    let ids: HashMap<&str, usize> = tokens.texts.iter().map(String::as_str).zip(0..).collect();
    for byte in 0..=u8::MAX {
        // llama.cpp would abort on the first text that needs a missing one.
        let id =
            ids.get(&*format!("<0x{byte:02X}>")).ok_or_else(|| unusable(format!("it lacks byte {byte}")))?;
        tokens.kinds[*id] = Kind::Byte;
    }
    if let Some(&id) = unknown.and_then(|text| ids.get(text)) {
        tokens.kinds[id] = Kind::Unknown;
    }
    // llama.cpp makes the token of the highest score first, so a token scores by its earliest merge.
    let mut scores = vec![-(merges.len() as f32); tokens.texts.len()];
    for (rank, (left, right)) in merges.iter().enumerate().rev() {
        if let Some(&id) = ids.get(&*format!("{left}{right}")) {
            scores[id] = -(rank as f32);
        }
    }
    metadata.set("tokenizer.ggml.model", Value::Text("llama".to_owned()));
    metadata.set("tokenizer.ggml.pre", Value::Text("default".to_owned()));
    metadata.set("tokenizer.ggml.scores", Value::F32s(scores));
    Ok([true, false].map(|prefixed| ("tokenizer.ggml.add_space_prefix", Value::Bool(prefixed))).into())
}

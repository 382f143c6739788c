//! The tokens that start a text, end an answer, pad and stand for the unknown.

use std::path::Path;

use serde_json::Value as Json;
use tokenizers::Tokenizer;

use super::{GENERATION_CONFIG, unusable};
use crate::error::Result;
use crate::gguf::{Metadata, Value};
use crate::import::CONFIG;
use crate::json;

/// The tokens that are put around every text.
pub struct Edges {
    pub start: Option<u32>,
    pub end: Option<u32>,
}

pub fn describe(
    folder: &Path,
    settings: &Json,
    tokenizer: &Tokenizer,
    size: u32,
    metadata: &mut Metadata,
) -> Result<Edges> {
    let config: Json = json::read(&folder.join(CONFIG))?;
    let generation: Json = json::read_or_default(&folder.join(GENERATION_CONFIG))?;
    // All that the checkpoint's files name for a role, the tokenizer's own choice first.
    let ids = |role: &str| {
        let (token, key) = (&settings[format!("{role}_token")], format!("{role}_token_id"));
        let spelled =
            token.as_str().or(token["content"].as_str()).and_then(|text| tokenizer.token_to_id(text));
        let mut ids = Vec::from_iter(spelled);
        for id in numbers(&generation[&key]).chain(numbers(&config[&key])) {
            if id < size && !ids.contains(&id) {
                ids.push(id);
            }
        }
        ids
    };
    let first = |role| ids(role).first().copied();
    let ends = ids("eos");
    let eos = first("eos").ok_or_else(|| unusable("it names no end-of-text token"))?;

    let mut edges = edges_of(tokenizer)?;
    let bos = edges.start.or(first("bos"));
    // This class of `transformers` obeys its settings, whatever tokenizer.json says.
    if settings["tokenizer_class"].as_str().is_some_and(|class| class.starts_with("LlamaTokenizer")) {
        edges.start = settings["add_bos_token"].as_bool().map_or(edges.start, |add| bos.filter(|_| add));
        edges.end = settings["add_eos_token"].as_bool().map_or(edges.end, |add| add.then_some(eos));
    }
    for (role, id) in [
        ("bos", bos),
        ("eos", Some(eos)),
        // llama.cpp stops at these two as well.
        ("eot", ends.get(1).copied()),
        ("eom", ends.get(2).copied()),
        ("unknown", first("unk")),
        ("padding", first("pad")),
    ] {
        if let Some(id) = id {
            metadata.set(format!("tokenizer.ggml.{role}_token_id"), Value::U32(id));
        }
    }
    metadata.set("tokenizer.ggml.add_bos_token", Value::Bool(edges.start.is_some()));
    metadata.set("tokenizer.ggml.add_eos_token", Value::Bool(edges.end.is_some()));
    if edges.start.iter().chain(&edges.end).any(|&id| id >= size) {
        return Err(unusable("it adds a token that the model lacks"));
    }
    Ok(edges)
}

/// How an encoder's tokenizer puts a query and a document together.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Pairing {
    /// `[CLS] a [SEP] b [SEP]`
    OneSeparator,
    /// `<s> a </s> </s> b </s>`
    TwoSeparators,
}

pub fn describe_for_encoder(
    settings: &Json,
    tokenizer: &Tokenizer,
    size: u32,
    (unknown, pairing): (Option<u32>, Pairing),
    metadata: &mut Metadata,
) -> Result<Edges> {
    let edges = edges_of(tokenizer)?;
    // llama.cpp uses these whether or not the file names them.
    for (role, id, purpose) in [
        ("bos", edges.start, "to start a text"),
        ("eos", edges.end, "to end a text"),
        // The key is spelled so in every GGUF.
        ("seperator", edges.end, "to end a text"),
        ("unknown", unknown, "for unknown words"),
    ] {
        let id = id.filter(|&id| id < size).ok_or_else(|| unusable(format!("it has no token {purpose}")))?;
        metadata.set(format!("tokenizer.ggml.{role}_token_id"), Value::U32(id));
    }
    for (role, key, usual) in
        [("padding", "pad_token", ["[PAD]", "<pad>"]), ("mask", "mask_token", ["[MASK]", "<mask>"])]
    {
        let named = settings[key].as_str().or(settings[key]["content"].as_str());
        if let Some(id) = named.into_iter().chain(usual).find_map(|text| tokenizer.token_to_id(text)) {
            metadata.set(format!("tokenizer.ggml.{role}_token_id"), Value::U32(id));
        }
    }
    // llama.cpp's server makes its pairs by these.
    for (role, added) in [("bos", true), ("eos", true), ("sep", pairing == Pairing::TwoSeparators)] {
        metadata.set(format!("tokenizer.ggml.add_{role}_token"), Value::Bool(added));
    }
    Ok(edges)
}

/// One number, or a list of them.
fn numbers(value: &Json) -> impl Iterator<Item = u32> {
    let values = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
    values.iter().filter_map(|number| number.as_u64()?.try_into().ok())
}

fn edges_of(tokenizer: &Tokenizer) -> Result<Edges> {
    let encoding = tokenizer.encode("a", true).map_err(unusable)?;
    let (ids, added) = (encoding.get_ids(), encoding.get_special_tokens_mask());
    let before = added.iter().take_while(|&&flag| flag == 1).count();
    let after = added.iter().rev().take_while(|&&flag| flag == 1).count();
    if before > 1 || after > 1 {
        return Err(unusable("it adds several tokens to one end of a text"));
    }
    Ok(Edges {
        start: ids.first().copied().filter(|_| before == 1),
        end: ids.last().copied().filter(|_| after == 1),
    })
}

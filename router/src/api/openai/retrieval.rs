//! Embeddings as OpenAI gives them, and reranking as Cohere and Jina do.

use std::num::NonZeroUsize;

use axum::Json;
use axum::response::Response;
use base64::prelude::{BASE64_STANDARD, Engine};
use numaserve_protocol::{MOST_INPUT_TOKENS, Request, Summary, Text};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Value, from_str, json};

use crate::api::delivery::{Collected, Head};
use crate::api::fields::{Fields, check_length};
use crate::api::intake::Incoming;
use crate::error::ApiError;

const MOST_INPUTS: usize = 2048;
const TOKEN_IDS_HEADER: &str = "x-numaserve-token-ids";

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Encoding {
    #[default]
    Float,
    Base64,
}

/// Not a [`Value`], which would take eight times the memory and write each number with twice the digits.
#[derive(Serialize)]
#[serde(untagged)]
enum Vector {
    Float(Vec<f32>),
    Base64(String),
}

#[derive(Serialize)]
#[serde(tag = "object", rename = "embedding")]
struct Embedding {
    index: usize,
    embedding: Vector,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Document {
    text: String,
}

#[derive(Serialize)]
#[serde(tag = "object", rename = "list")]
struct Embeddings {
    model: String,
    usage: Value,
    data: Vec<Embedding>,
}

impl Encoding {
    fn encode(self, vector: Vec<f32>) -> Vector {
        match self {
            Self::Float => Vector::Float(vector),
            Self::Base64 => {
                let bytes = Vec::from_iter(vector.into_iter().flat_map(f32::to_le_bytes));
                Vector::Base64(BASE64_STANDARD.encode(bytes))
            }
        }
    }
}

pub(in crate::api) async fn embeddings(incoming: Incoming) -> Result<Response, ApiError> {
    let (accepted, encoding) = incoming.accept(|fields| {
        fields.ignore(&["user"]);
        let encoding: Encoding = fields.take("encoding_format", "`float` or `base64`")?.unwrap_or_default();
        let complaint = "is not supported: few models keep their meaning when cut short; leave it out";
        fields.refuse("dimensions", complaint)?;
        Ok((Request::Embed(inputs(fields)?).into(), encoding))
    })?;
    let write = |head: &Head, all: Collected| {
        let embedding = |(index, vector)| Embedding { index, embedding: encoding.encode(vector) };
        let data = all.vectors.into_iter().enumerate().map(embedding).collect();
        let header = all.token_ids.map(|vocabulary| [(TOKEN_IDS_HEADER, vocabulary.name())]);
        (header, Json(Embeddings { model: head.model.clone(), usage: usage(all.summary), data }))
    };
    Ok(accepted.submit().whole(write).await)
}

pub(in crate::api) async fn rerank(incoming: Incoming) -> Result<Response, ApiError> {
    let (accepted, (most, shown)) = incoming.accept(|fields| {
        fields.ignore(&["user"]);
        // An untagged enum would first copy whatever the item holds.
        let text = |item: &str| from_str(item).or_else(|_| from_str(item).map(|Document { text }| text));
        let documents = list(fields, "documents", "a list of strings, or of objects with only `text`", text)?;
        let most =
            fields.take("top_n", "a whole number of at least 1")?.map_or(usize::MAX, NonZeroUsize::get);
        let shown = fields.flag("return_documents")?.then(|| documents.clone());
        Ok((Request::Rerank { query: fields.require("query", "a string")?, documents }.into(), (most, shown)))
    })?;
    let write = |head: &Head, all: Collected| {
        let mut ranked = Vec::from_iter(all.vectors.into_iter().flatten().map(f64::from).enumerate());
        ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
        let result = |(index, logit): (usize, f64)| {
            let mut result = json!({"index": index, "relevance_score": 1.0 / (1.0 + (-logit).exp())});
            shown.iter().for_each(|texts| result["document"] = json!({"text": texts[index]}));
            result
        };
        let results = Vec::from_iter(ranked.into_iter().take(most).map(result));
        Json(json!({"model": head.model, "usage": usage(all.summary), "results": results}))
    };
    Ok(accepted.submit().whole(write).await)
}

fn usage(Summary { usage, .. }: Summary) -> Value {
    json!({"prompt_tokens": usage.prompt_tokens, "total_tokens": usage.prompt_tokens})
}

fn inputs(fields: &mut Fields) -> Result<Vec<Text>, ApiError> {
    const EXPECTED: &str = "a string, a list of token ids, or a list of either";
    let first = fields.text("input").trim_start_matches('[').trim_start().bytes().next();
    let inner = fields.text("input").strip_prefix('[').map(|rest| rest.trim_start().starts_with('['));
    let holds_ids = inner == Some(true) || inner.is_some() && first != Some(b'"');
    // Before they are parsed, when each takes many times its size.
    if holds_ids && fields.text("input").matches(',').count() >= MOST_INPUT_TOKENS {
        let problem = format_args!("has over {MOST_INPUT_TOKENS} tokens in all; send it in several requests");
        return Err(fields.invalid("input", problem));
    }
    Ok(match (inner, first) {
        (None, _) => vec![Text::String(fields.require("input", EXPECTED)?)],
        (Some(true), _) => list(fields, "input", EXPECTED, |item| from_str(item).map(Text::Tokens))?,
        (Some(false), Some(b'"' | b']')) => {
            list(fields, "input", EXPECTED, |item| from_str(item).map(Text::String))?
        }
        (Some(false), _) => vec![Text::Tokens(fields.require("input", EXPECTED)?)],
    })
}

fn list<T>(
    fields: &mut Fields,
    name: &str,
    expected: &str,
    parse: impl Fn(&str) -> serde_json::Result<T>,
) -> Result<Vec<T>, ApiError> {
    let items: Vec<&RawValue> = fields.require(name, expected)?;
    check_length(&fields.path(name), items.len(), 1..=MOST_INPUTS)?;
    let parsed = items.into_iter().map(|item| parse(item.get())).collect::<Result<_, _>>();
    parsed.map_err(|_| fields.invalid(name, format_args!("must be {expected}")))
}

//! Embeddings as OpenAI gives them, and reranking as Cohere and Jina do.

use std::num::NonZeroUsize;

use axum::Json;
use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, Engine};
use numaserve_protocol::{MOST_INPUT_TOKENS, Output, Request, Summary, Text, TokenIds};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Value, from_str, json};

use crate::api::delivery::{Head, WholeReply};
use crate::api::fields::Fields;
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

/// What both routes answer with.
#[derive(Serialize)]
struct Answer<T> {
    model: String,
    usage: Value,
    #[serde(flatten)]
    list: T,
}

#[derive(Serialize)]
#[serde(tag = "object", rename = "list")]
struct Embeddings {
    data: Vec<Embedding>,
}

pub(in crate::api) async fn embeddings(incoming: Incoming) -> Result<Response, ApiError> {
    let read = |fields: &mut Fields| {
        let encoding = fields.take("encoding_format", "`float` or `base64`")?.unwrap_or_default();
        fields.refuse(
            "dimensions",
            "is not supported: few models keep their meaning when cut short; leave it out",
        )?;
        Ok((Request::Embed(inputs(fields)?), encoding))
    };
    let present = |vectors: Vec<Vec<f32>>, encoding| {
        let encoded = |vector: Vec<f32>| match encoding {
            Encoding::Float => Vector::Float(vector),
            Encoding::Base64 => Vector::Base64(
                BASE64_STANDARD.encode(Vec::from_iter(vector.into_iter().flat_map(f32::to_le_bytes))),
            ),
        };
        let data = vectors
            .into_iter()
            .map(encoded)
            .enumerate()
            .map(|(index, embedding)| Embedding { index, embedding });
        Embeddings { data: data.collect() }
    };
    answer(incoming, read, present).await
}

pub(in crate::api) async fn rerank(incoming: Incoming) -> Result<Response, ApiError> {
    let read = |fields: &mut Fields| {
        // An untagged enum would first copy whatever the item holds.
        let text = |item: &str| from_str(item).or_else(|_| from_str(item).map(|Document { text }| text));
        let documents = list(fields, "documents", "a list of strings, or of objects with only `text`", text)?;
        let most =
            fields.take("top_n", "a whole number of at least 1")?.map_or(usize::MAX, NonZeroUsize::get);
        let shown = fields.flag("return_documents")?.then(|| documents.clone());
        Ok((Request::Rerank { query: fields.require("query", "a string")?, documents }, (most, shown)))
    };
    let present = |scores: Vec<Vec<f32>>, (most, shown): (usize, Option<Vec<String>>)| {
        let mut ranked = Vec::from_iter(scores.into_iter().flatten().map(f64::from).enumerate());
        ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
        let result = |(index, logit): (usize, f64)| {
            let mut result = json!({"index": index, "relevance_score": 1.0 / (1.0 + (-logit).exp())});
            shown.iter().for_each(|texts| result["document"] = json!({"text": texts[index]}));
            result
        };
        json!({"results": Vec::from_iter(ranked.into_iter().take(most).map(result))})
    };
    answer(incoming, read, present).await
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
    if !(1..=MOST_INPUTS).contains(&items.len()) {
        return Err(
            fields.invalid(name, format_args!("must hold 1 to {MOST_INPUTS} items, not {}", items.len()))
        );
    }
    let parsed = items.into_iter().map(|item| parse(item.get())).collect::<Result<_, _>>();
    parsed.map_err(|_| fields.invalid(name, format_args!("must be {expected}")))
}

/// `read` gives what to ask, and what `present` must know besides the vectors.
async fn answer<Options, List: Serialize>(
    incoming: Incoming,
    read: impl FnOnce(&mut Fields) -> Result<(Request, Options), ApiError>,
    present: impl FnOnce(Vec<Vec<f32>>, Options) -> List,
) -> Result<Response, ApiError> {
    let (accepted, options) = incoming.accept(|fields| {
        fields.ignore(&["user"]);
        read(fields).map(|(request, options)| (request.into(), options))
    })?;
    let reply =
        Vectors { vectors: Vec::new(), token_ids: None, present: |vectors| present(vectors, options) };
    Ok(accepted.submit().whole(reply).await)
}

struct Vectors<Present> {
    vectors: Vec<Vec<f32>>,
    token_ids: Option<TokenIds>,
    present: Present,
}

impl<List: Serialize, Present: FnOnce(Vec<Vec<f32>>) -> List> WholeReply for Vectors<Present> {
    fn add(&mut self, output: Output) {
        if let Output::Vector { values, token_ids } = output {
            self.vectors.push(values);
            self.token_ids = token_ids;
        }
    }

    fn finish(self, head: &Head, summary: &Summary) -> Response {
        let tokens = summary.usage.prompt_tokens;
        let usage = json!({"prompt_tokens": tokens, "total_tokens": tokens});
        let header = self.token_ids.map(|reading| [(TOKEN_IDS_HEADER, reading.name())]);
        (header, Json(Answer { model: head.model.clone(), usage, list: (self.present)(self.vectors) }))
            .into_response()
    }
}

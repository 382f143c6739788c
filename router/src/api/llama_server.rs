//! The routes of llama.cpp's server that editors use to complete code.

use std::sync::Arc;

use axum::extract::State;
use axum::response::{Response, sse};
use axum::{Extension, Json};
use futures_util::{Stream, StreamExt};
use numaserve_protocol::{FinishReason, Generation, Infill, Request, Summary};
use serde_json::{Value, json};

use super::block_reply::{Answer, BlockReply, BlockWriter};
use super::blocks::Change;
use super::fields::Fields;
use super::framing::server_sent;
use super::intake::{Incoming, Parsed, find_model};
use super::timings::timings;
use super::{Api, generation, texts};
use crate::caller::Caller;
use crate::error::ApiError;

const MOST_FILES: usize = 256;

pub(super) async fn completion(incoming: Incoming) -> Result<Response, ApiError> {
    answer(incoming, |fields, generation| match texts::read(fields, "prompt")? {
        prompts if prompts.len() == 1 => Ok(Request::Complete(prompts, generation)),
        _ => Err(fields.invalid("prompt", "must be one prompt; /v1/completions takes several")),
    })
    .await
}

pub(super) async fn infill(incoming: Incoming) -> Result<Response, ApiError> {
    answer(incoming, |fields, generation| {
        let file = |file: &mut Fields| {
            Ok((file.take("filename", "a string")?.unwrap_or_default(), file.require("text", "a string")?))
        };
        let files = fields.list("input_extra", 0..=MOST_FILES, file)?.unwrap_or_default();
        let mut text = |name| fields.take::<String>(name, "a string").map(Option::unwrap_or_default);
        // `prompt` is the current line, up to the cursor.
        let (prefix, suffix) = (text("input_prefix")? + &text("prompt")?, text("input_suffix")?);
        Ok(Request::Infill(Infill { prefix, suffix, files }, generation))
    })
    .await
}

/// Describes the first model.
pub(super) async fn properties(
    State(api): State<Arc<Api>>,
    Extension(caller): Extension<Caller>,
) -> Result<Json<Value>, ApiError> {
    let pool = find_model(&api, &caller, None)?;
    let (model, loaded) = (pool.model(), pool.loaded().ok_or_else(ApiError::not_ready)?);
    Ok(Json(json!({
        "default_generation_settings": {"n_ctx": loaded.context},
        "total_slots": pool.snapshot().replicas.len(),
        "model_alias": model.id(),
        "model_path": model.id(),
        "modalities": {"vision": loaded.sees, "audio": false},
        "build_info": concat!("numaserve ", env!("CARGO_PKG_VERSION")),
    })))
}

async fn answer(
    incoming: Incoming,
    read: fn(&mut Fields, Generation) -> Result<Request, ApiError>,
) -> Result<Response, ApiError> {
    let (accepted, ()) = incoming.accept(|fields| {
        fields.ignore_if("cache_prompt", "true");
        // An editor asks for no tokens to have its prompt cached.
        let generation = generation::read(fields, 0)?;
        Ok((Parsed::generating(read(fields, generation)?, fields)?, ()))
    })?;
    Ok(BlockReply::new(ContentWriter).send(accepted.submit()).await)
}

struct ContentWriter;

impl BlockWriter for ContentWriter {
    fn opening(&mut self, _: &Answer) -> Vec<Value> {
        Vec::new()
    }

    fn change(&mut self, _: &Answer, _: usize, change: Change) -> Vec<Value> {
        let Change::Grew(more) = change else { return Vec::new() };
        vec![json!({"index": 0, "content": more, "stop": false})]
    }

    fn whole(&mut self, Answer { model, blocks, finish, .. }: &Answer, summary: &Summary) -> Value {
        let stop_type = match (finish.reason, &finish.stop_string) {
            (FinishReason::Length, _) => "limit",
            (_, Some(_)) => "word",
            (_, None) => "eos",
        };
        json!({
            "index": 0,
            "content": String::from_iter(blocks.iter().map(|block| &*block.text)),
            "stop": true,
            "model": model,
            "stop_type": stop_type,
            "stopping_word": finish.stop_string.as_deref().unwrap_or_default(),
            "truncated": false,
            "tokens_evaluated": summary.usage.prompt_tokens,
            "tokens_cached": summary.usage.cached_tokens,
            "tokens_predicted": summary.usage.completion_tokens,
            "timings": timings(summary),
        })
    }

    fn closing(&mut self, mut whole: Value) -> Vec<Value> {
        whole["content"] = "".into();
        vec![whole]
    }

    fn failure(&mut self, _: &Answer, error: &ApiError) -> Vec<Value> {
        vec![json!({"error": error.detail})]
    }

    fn response(events: impl Stream<Item = Value> + Send + 'static) -> Response {
        server_sent(events.map(|event| sse::Event::default().data(event.to_string())))
    }
}

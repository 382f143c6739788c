//! Text to tokens and back, in llama.cpp's shapes.

use std::sync::Arc;

use axum::Extension;
use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use numaserve_protocol::Conversion;

use super::find_model;
use crate::App;
use crate::api::fields::Fields;
use crate::dispatch::pool::Checkers;
use crate::dispatch::run::{WorkerFailures, check};
use crate::dispatch::worker::Worker;
use crate::error::ApiError;
use crate::http::body::Body;
use crate::http::keys::Caller;

const MOST_TEXT_BYTES: usize = 1 << 20;
const MOST_TOKEN_BYTES: usize = 2 << 20;

pub(crate) async fn tokenize(
    State(app): State<Arc<App>>,
    Extension(caller): Extension<Caller>,
    body: Body,
) -> Result<Response, ApiError> {
    let read = |fields: &mut Fields| {
        fields.limit_bytes("content", MOST_TEXT_BYTES)?;
        Ok(Conversion::Tokenize {
            content: fields.require("content", "a string")?,
            add_special: fields.flag("add_special")?,
            parse_special: fields.take("parse_special", "true or false")?.unwrap_or(true),
            with_pieces: fields.flag("with_pieces")?,
        })
    };
    convert(&app, caller, body, read).await
}

pub(crate) async fn detokenize(
    State(app): State<Arc<App>>,
    Extension(caller): Extension<Caller>,
    body: Body,
) -> Result<Response, ApiError> {
    let read = |fields: &mut Fields| {
        fields.limit_bytes("tokens", MOST_TOKEN_BYTES)?;
        Ok(Conversion::Detokenize { tokens: fields.require("tokens", "a list of token ids")? })
    };
    convert(&app, caller, body, read).await
}

async fn convert(
    app: &App,
    caller: Caller,
    body: Body,
    read: fn(&mut Fields) -> Result<Conversion, ApiError>,
) -> Result<Response, ApiError> {
    let body = body.0?;
    let fields = &mut Fields::of_body(&body.bytes)?;
    let (conversion, model) = (&read(fields)?, fields.take::<String>("model", "a string")?);
    fields.finish()?;
    let pool = find_model(app, model.as_deref())?;
    let ask = |worker: Worker| async move { worker.convert(conversion).await };
    let answer =
        check::read(pool, Checkers::new(pool, caller.tenant), &mut WorkerFailures::default(), ask).await?;
    Ok(([(CONTENT_TYPE, "application/json")], answer).into_response())
}

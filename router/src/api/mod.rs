//! Other APIs than chat completions. Each request is rewritten as a chat request, and validated as one.

pub(crate) mod anthropic;
mod blocks;
mod delivery;
mod field_names;
mod fields;
mod hazards;
mod opaque_reasoning;
pub(crate) mod openai;
pub(crate) mod responses;
mod streaming;
#[cfg(test)]
mod testing;
mod translation;
mod turn;

use std::sync::Arc;

use axum::response::Response;

use crate::api::openai::find_model;
use crate::dispatch::pool::Pool;
use crate::dispatch::run::{self, Submission};
use crate::error::ApiError;
use crate::http::body::Body;
use crate::http::keys::Caller;
use crate::{App, RequestId};
use delivery::{BlockWriter, Reply};
use translation::Translated;

/// A valid request for a model that is served.
struct Accepted<'a> {
    app: &'a App,
    pool: &'a Arc<Pool>,
    id: RequestId,
    caller: Caller,
    request: Translated,
}

impl<'a> Accepted<'a> {
    /// Counts and logs a refusal.
    fn read<T>(
        app: &'a App,
        id: RequestId,
        caller: Caller,
        body: Body,
        translate: impl FnOnce(&[u8]) -> Result<(Translated, T), ApiError>,
    ) -> Result<(Self, T), ApiError> {
        let (pool, (request, rest)) = body
            .0
            .and_then(|body| translate(&body.bytes))
            .and_then(|read| Ok((find_model(app, read.0.model.as_deref())?, read)))
            .inspect_err(|error| {
                app.fleet.without_model.turned_away(&id, caller.key_name.as_deref(), error)
            })?;
        Ok((Self { app, pool, id, caller, request }, rest))
    }

    async fn answer(self, writer: impl BlockWriter) -> Result<Response, ApiError> {
        let Self { app, pool, id, caller, request } = self;
        let reply = Reply::new(writer, &id.0, pool.model().id(), request.origins);
        let submission = Submission { id, caller, request: request.generation, bytes: request.bytes };
        let outputs = run::submit(pool, app.settings().stop_grace, submission);
        if request.is_streamed { reply.streamed(outputs).await } else { Ok(reply.whole(outputs).await) }
    }
}

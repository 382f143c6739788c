//! Other APIs than chat completions. Each request is rewritten as a chat request, and validated as one.

mod answer;
pub(crate) mod anthropic;
mod delivery;
mod origins;
pub(crate) mod responses;
mod sealed;
#[cfg(test)]
mod testing;
mod translation;
mod turn;

use std::sync::Arc;

use axum::response::Response;

use crate::body::Body;
use crate::error::ApiError;
use crate::generation::{self, Submission};
use crate::keys::Caller;
use crate::openai::find_model;
use crate::pool::Pool;
use crate::{App, RequestId};
use delivery::{Reply, Voice};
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

    async fn answer(self, voice: impl Voice) -> Result<Response, ApiError> {
        let Self { app, pool, id, caller, request } = self;
        let reply = Reply::new(voice, &id.0, pool.model().id(), request.origins);
        let submission = Submission { id, caller, request: request.generation, bytes: request.bytes };
        let outputs = generation::submit(pool, app.settings().stop_grace, submission);
        if request.is_streamed { reply.streamed(outputs).await } else { Ok(reply.whole(outputs).await) }
    }
}

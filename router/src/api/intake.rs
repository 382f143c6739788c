//! What every dialect does with a request before and after it reads its own fields.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::FromRequest;
use axum::http::StatusCode;
use numaserve_protocol::Request;

use super::delivery::{Delivery, Head};
use super::field_names::FieldNames;
use super::fields::{Abilities, Fields, shortened};
use super::surrogates::mend_surrogates;
use super::{Api, constraints};
use crate::caller::Caller;
use crate::dispatch::pool::Pool;
use crate::dispatch::run::{self, Submission, check};
use crate::dispatch::worker::Worker;
use crate::error::ApiError;
use crate::http::body::{self, Received};
use crate::request_log::RequestLog;

pub(super) struct Incoming {
    pub api: Arc<Api>,
    log: RequestLog,
    pub caller: Caller,
    /// An error is kept here, so that it is counted and logged as any other is.
    pub body: Result<Received, ApiError>,
}

impl FromRequest<Arc<Api>> for Incoming {
    type Rejection = Infallible;

    async fn from_request(request: axum::extract::Request, api: &Arc<Api>) -> Result<Self, Infallible> {
        let (mut head, body) = request.into_parts();
        let known = head.extensions.remove().zip(head.extensions.remove());
        let (log, caller) = known.expect("every request has been given a log and a caller");
        let mut body = body::receive(body, &api.port).await;
        body.iter_mut().for_each(|body| mend_surrogates(&mut body.bytes));
        Ok(Self { api: Arc::clone(api), log, caller, body })
    }
}

/// What a dialect makes of a body.
#[derive(Debug)]
pub(super) struct Parsed {
    pub request: Request,
    pub names: FieldNames,
    pub is_streamed: bool,
    /// The memory that the request holds while it waits, besides its body.
    pub extra_bytes: usize,
}

impl From<Request> for Parsed {
    fn from(request: Request) -> Self {
        Self { request, names: FieldNames::default(), is_streamed: false, extra_bytes: 0 }
    }
}

impl Parsed {
    /// For a request that generates, once its dialect has read all else.
    pub(super) fn generating(request: Request, fields: &mut Fields) -> Result<Self, ApiError> {
        constraints::refuse_unread(fields)?;
        Ok(Self { is_streamed: fields.flag("stream")?, ..request.into() })
    }
}

/// A valid request for a model that is served.
pub(super) struct Accepted {
    pool: Arc<Pool>,
    submission: Submission,
    head: Head,
    names: FieldNames,
    stop_grace: Duration,
}

impl Incoming {
    /// Gives the pool of the model that the body names, and what `read` makes of the rest.
    /// A refusal is counted and logged.
    pub(super) fn read<T>(
        &self,
        read: impl FnOnce(&mut Fields) -> Result<T, ApiError>,
    ) -> Result<(Arc<Pool>, T), ApiError> {
        let validate = || {
            let body = self.body.as_ref().map_err(ApiError::clone)?;
            let fields = &mut Fields::of_body(&body.bytes, self.log.clone())?;
            let pool =
                find_model(&self.api, &self.caller, fields.take::<String>("model", "a string")?.as_deref())?;
            if let Some(loaded) = pool.loaded() {
                fields.abilities = Abilities { reasons: loaded.reasons, sees: loaded.sees };
            }
            let read = read(fields)?;
            fields.finish().map(|()| (pool, read))
        };
        let key = self.caller.key_name.as_deref();
        validate().inspect_err(|error| self.api.fleet.without_model.record_rejection(&self.log, key, error))
    }

    /// `read` also gives what its dialect must know to write the reply.
    pub(super) fn accept<T>(
        self,
        read: impl FnOnce(&mut Fields) -> Result<(Parsed, T), ApiError>,
    ) -> Result<(Accepted, T), ApiError> {
        let (pool, (parsed, reply)) = self.read(read)?;
        Ok((self.accept_parsed(pool, parsed), reply))
    }

    pub(super) fn accept_parsed(self, pool: Arc<Pool>, parsed: Parsed) -> Accepted {
        let (Self { api, log, caller, body }, Parsed { mut request, names, is_streamed, extra_bytes }) =
            (self, parsed);
        if let Some(generation) = request.generation_mut() {
            generation.allowed_tokens = caller.rights.max_tokens;
        }
        let (request_id, model) = (log.id.clone(), pool.model().id().into());
        let head = Head { request_id, model, answers: request.answers(), is_streamed };
        let bytes = extra_bytes + body.map_or(0, |body| body.bytes.len());
        let submission = Submission { log, caller, request, bytes };
        Accepted { pool, submission, head, names, stop_grace: api.port.settings().stop_grace }
    }
}

impl Accepted {
    pub(super) fn submit(self) -> Delivery {
        Delivery::new(run::submit(self.pool, self.stop_grace, self.submission), self.head, self.names)
    }

    /// Has a worker prepare the prompt, without taking a place in the queue.
    pub(super) async fn count_tokens(self) -> Result<usize, ApiError> {
        let preparation = &self.submission.preparation();
        let ask = |worker: Worker| async move { worker.prepare(preparation).await };
        let prepared = check::read_unqueued(&self.pool, self.submission.caller.tenant, ask).await;
        prepared.map(|prepared| prepared.prompt_tokens).map_err(|error| self.names.reword(error))
    }
}

/// A model that the caller may not use does not exist for it.
pub(super) fn find_model(api: &Api, caller: &Caller, asked: Option<&str>) -> Result<Arc<Pool>, ApiError> {
    api.fleet.find(asked, &caller.rights).ok_or_else(|| {
        let served = Vec::from_iter(
            api.fleet.open_to(&caller.rights).iter().map(|pool| format!("`{}`", pool.model().id())),
        );
        let (asked, to_whom) = (
            shortened(asked.unwrap_or_default()),
            if caller.rights.models.is_some() { "to this key" } else { "here" },
        );
        let message = match served[..] {
            [] => format!("no model is served {to_whom}"),
            _ => format!("the model `{asked}` is not served {to_whom}; use {}", served.join(" or ")),
        };
        ApiError::client(StatusCode::NOT_FOUND, message).with_param("model").with_code("model_not_found")
    })
}

//! What every dialect does with a request before and after it reads its own fields.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::FromRequest;
use axum::http::StatusCode;
use numaserve_protocol::Request;

use super::Api;
use super::delivery::{Delivery, Head};
use super::field_names::FieldNames;
use super::fields::{Fields, shortened};
use crate::caller::{Caller, RequestId};
use crate::dispatch::pool::Pool;
use crate::dispatch::run::{self, Submission, check};
use crate::dispatch::worker::Worker;
use crate::error::ApiError;
use crate::http::body::{self, Received};

pub(super) struct Incoming {
    pub api: Arc<Api>,
    id: RequestId,
    pub caller: Caller,
    /// An error is kept here, so that it is counted and logged as any other is.
    pub body: Result<Received, ApiError>,
}

impl FromRequest<Arc<Api>> for Incoming {
    type Rejection = Infallible;

    async fn from_request(request: axum::extract::Request, api: &Arc<Api>) -> Result<Self, Infallible> {
        let (mut head, body) = request.into_parts();
        let known = head.extensions.remove().zip(head.extensions.remove());
        let (id, caller) = known.expect("every request has been given an id and a caller");
        Ok(Self { api: Arc::clone(api), id, caller, body: body::receive(body, &api.port).await })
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

/// A valid request for a model that is served.
pub(super) struct Accepted {
    pub pool: Arc<Pool>,
    pub submission: Submission,
    head: Head,
    names: FieldNames,
    stop_grace: Duration,
}

impl Incoming {
    /// `read` also gives what its dialect must know to write the reply. A refusal is counted and logged.
    pub(super) fn accept<T>(
        self,
        read: impl FnOnce(&mut Fields) -> Result<(Parsed, T), ApiError>,
    ) -> Result<(Accepted, T), ApiError> {
        let Self { api, id, caller, body } = self;
        let validate = |body: Received| {
            let (model, read) = read_body(&body.bytes, read)?;
            Ok((Arc::clone(find_model(&api, model.as_deref())?), read, body.bytes.len()))
        };
        let (pool, (Parsed { request, names, is_streamed, extra_bytes }, reply), bytes) =
            body.and_then(validate).inspect_err(|error| {
                api.fleet.without_model.record_rejection(&id, caller.key_name.as_deref(), error)
            })?;
        let answers = request.generation().map_or(0, |generation| generation.answers);
        let head = Head { request_id: id.0.clone(), model: pool.model().id().into(), answers, is_streamed };
        let submission = Submission { id, caller, request, bytes: bytes + extra_bytes };
        Ok((Accepted { pool, submission, head, names, stop_grace: api.port.settings().stop_grace }, reply))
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

/// Gives the model that the body names, and refuses any field that `read` leaves.
pub(super) fn read_body<T>(
    body: &[u8],
    read: impl FnOnce(&mut Fields) -> Result<T, ApiError>,
) -> Result<(Option<String>, T), ApiError> {
    let fields = &mut Fields::of_body(body)?;
    let read = (fields.take("model", "a string")?, read(fields)?);
    fields.finish().map(|()| read)
}

pub(super) fn find_model<'a>(api: &'a Api, asked: Option<&str>) -> Result<&'a Arc<Pool>, ApiError> {
    api.fleet.find(asked).ok_or_else(|| {
        let served: Vec<_> = api.fleet.pools.iter().map(|pool| format!("`{}`", pool.model().id())).collect();
        let asked = shortened(asked.unwrap_or_default());
        let message = format!("the model `{asked}` is not served here; use {}", served.join(" or "));
        ApiError::client(StatusCode::NOT_FOUND, message).with_param("model").with_code("model_not_found")
    })
}

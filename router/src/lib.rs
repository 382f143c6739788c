//! The public HTTP API. A request is validated, queued, given a replica, and streamed back.

#![forbid(unsafe_code)]

mod error;
mod fleet;
mod generation;
mod keys;
mod metrics;
mod monitoring;
mod openai;
mod pool;
mod replica;
mod scheduler;
mod worker;

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::{DefaultBodyLimit, Request};
use axum::http::{HeaderValue, Method, StatusCode, Uri};
use axum::middleware::{self, Next};
use axum::response::Response;
use axum::routing::{get, post};
use axum::serve::ListenerExt;
use numaserve_protocol::{CHAT_PATH, COMPLETION_PATH, ErrorDetail, REQUEST_ID_HEADER};
use tokio::net::TcpListener;
use tokio::task::JoinSet;

use error::ApiError;
pub use fleet::Fleet;
pub use keys::{Key, Keys};
pub use pool::{Probe, Slot, WorkerHandle};
pub use replica::{Proof, Seat};
pub use scheduler::Limits;

const MOST_BODY_BYTES: usize = 16 << 20;

pub struct Settings {
    pub keys: Keys,
    /// A worker that has not stopped this long after a cancel is killed.
    pub stop_grace: Duration,
}

struct App {
    settings: Settings,
    fleet: Arc<Fleet>,
    started_unix_seconds: u64,
}

#[derive(Clone)]
struct RequestId(String);

/// Serves until `shutdown` completes, and then until every open request has its answer.
pub async fn serve(
    listener: TcpListener,
    settings: Settings,
    fleet: Arc<Fleet>,
    shutdown: impl Future<Output = ()> + Send + 'static,
) -> std::io::Result<()> {
    let _alarms: JoinSet<()> = fleet.pools.iter().map(|pool| Arc::clone(pool).keep_time()).collect();
    let app = Arc::new(App { settings, fleet, started_unix_seconds: unix_seconds() });
    let routes = Router::new()
        .route(CHAT_PATH, post(openai::chat_completions))
        .route(COMPLETION_PATH, post(openai::completions))
        .route("/v1/models", get(openai::models))
        .route("/v1/models/{*id}", get(openai::model))
        .route("/tokenize", post(openai::tokenize))
        .route("/detokenize", post(openai::detokenize))
        .route_layer(middleware::from_fn_with_state(Arc::clone(&app), keys::authenticate))
        .route("/openapi.json", get(openai::description))
        .route("/health", get(monitoring::health))
        .route("/ready", get(monitoring::ready))
        .route("/status", get(monitoring::status))
        .route("/metrics", get(monitoring::metrics))
        .fallback(no_route)
        .method_not_allowed_fallback(wrong_method)
        .layer(DefaultBodyLimit::max(MOST_BODY_BYTES))
        .layer(middleware::from_fn(identify))
        .with_state(app);
    // Nagle's algorithm would hold each token back for the last one's acknowledgement.
    let listener = listener.tap_io(|connection| drop(connection.set_nodelay(true)));
    // Or every connection would get a copy of the routes.
    axum::serve(listener, routes.into_make_service()).with_graceful_shutdown(shutdown).await
}

async fn identify(mut request: Request, next: Next) -> Response {
    let id = format!("{:032x}", fastrand::u128(..));
    let header = HeaderValue::from_str(&id).expect("hexadecimal is a valid header");
    request.extensions_mut().insert(RequestId(id));
    let mut response = next.run(request).await;
    response.headers_mut().insert(REQUEST_ID_HEADER, header);
    response
}

async fn no_route(uri: Uri) -> ApiError {
    let message = format!("there is no route {}; an OpenAI client's base URL must end in /v1", uri.path());
    ApiError::new(StatusCode::NOT_FOUND, ErrorDetail::invalid(message))
}

async fn wrong_method(method: Method, uri: Uri) -> ApiError {
    let message = format!("{} does not take {method}; the Allow header says what it takes", uri.path());
    ApiError::new(StatusCode::METHOD_NOT_ALLOWED, ErrorDetail::invalid(message))
}

fn unix_seconds() -> u64 {
    std::time::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_secs())
}

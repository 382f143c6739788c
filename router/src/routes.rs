//! Which handler has which path, and what every request passes first.

use std::sync::Arc;

use axum::Router;
use axum::extract::{Request, State};
use axum::http::{HeaderValue, Method, StatusCode, Uri};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use numaserve_protocol::{CHAT_PATH, COMPLETION_PATH, ErrorDetail, REQUEST_ID_HEADER, unguessable_digits};

use crate::api::openai;
use crate::api::{anthropic, responses};
use crate::error::ApiError;
use crate::http::cors::Visit;
use crate::http::keys;
use crate::observe::{page, status};
use crate::{App, RequestId};

pub(crate) fn all(app: &Arc<App>) -> Router {
    let routes = Router::new()
        .route(CHAT_PATH, post(openai::chat_completions))
        .route(COMPLETION_PATH, post(openai::completions))
        .route("/v1/responses", post(responses::create))
        .route("/v1/responses/{id}", get(responses::retrieve).delete(responses::delete))
        .route("/v1/messages", post(anthropic::create))
        .route("/v1/messages/count_tokens", post(anthropic::count_tokens))
        .route("/v1/embeddings", post(openai::embeddings))
        .route("/v1/rerank", post(openai::rerank))
        .route("/v1/models", get(openai::models))
        .route("/v1/models/{*id}", get(openai::model))
        .route("/tokenize", post(openai::tokenize))
        .route("/detokenize", post(openai::detokenize))
        .route_layer(middleware::from_fn_with_state(Arc::clone(app), keys::authenticate))
        .route("/openapi.json", get(openai::description))
        .merge(page::routes())
        .fallback(no_route);
    with_probes(routes, app)
}

/// For connections past the limit. A server that is full is not dead, so probes are still answered.
pub(crate) fn when_full(app: &Arc<App>) -> Router {
    let refuse = async |State(app): State<Arc<App>>, axum::Extension(id): axum::Extension<RequestId>| {
        let error = ApiError::too_many_connections();
        app.fleet.without_model.turned_away(&id, None, &error);
        error
    };
    with_probes(Router::new().fallback(refuse), app)
}

fn with_probes(routes: Router<Arc<App>>, app: &Arc<App>) -> Router {
    routes
        .route("/health", get(status::health))
        .route("/ready", get(status::ready))
        .route("/status", get(status::status))
        .route("/metrics", get(status::metrics))
        .method_not_allowed_fallback(wrong_method)
        .layer(middleware::from_fn_with_state(Arc::clone(app), receive))
        .layer(middleware::from_fn(anthropic::reshape))
        .with_state(Arc::clone(app))
}

async fn receive(State(app): State<Arc<App>>, mut request: Request, next: Next) -> Response {
    // A stored response is named by it, and clients may share a key.
    let id = RequestId(unguessable_digits());
    let header = HeaderValue::from_str(&id.0).expect("hexadecimal is a valid header");
    let visit = Visit::of(&request, &app.settings());
    let mut response = match visit {
        Ok(Visit::Preflight { .. }) => StatusCode::NO_CONTENT.into_response(),
        Ok(_) => {
            request.extensions_mut().insert(id);
            next.run(request).await
        }
        Err(error) => {
            app.fleet.without_model.turned_away(&id, None, &error);
            return ([(REQUEST_ID_HEADER, header)], error).into_response();
        }
    };
    visit.into_iter().for_each(|visit| visit.permit(response.headers_mut()));
    response.headers_mut().insert(REQUEST_ID_HEADER, header);
    response
}

async fn no_route(uri: Uri) -> ApiError {
    let message = format!(
        "there is no route {}; an OpenAI client's base URL must end in /v1, and an Anthropic one's must not",
        uri.path()
    );
    ApiError::new(StatusCode::NOT_FOUND, ErrorDetail::invalid(message))
}

async fn wrong_method(method: Method, uri: Uri) -> ApiError {
    let message = format!("{} does not take {method}; the Allow header says what it takes", uri.path());
    ApiError::new(StatusCode::METHOD_NOT_ALLOWED, ErrorDetail::invalid(message))
}

//! Joins the routes of `api` and `observe`, behind what every request passes first.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::{MatchedPath, Request, State};
use axum::http::header::WWW_AUTHENTICATE;
use axum::http::{HeaderValue, Method, StatusCode, Uri};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use axum::{Extension, Router};
use numaserve_protocol::{ErrorDetail, REQUEST_ID_HEADER, unguessable_digits};

use crate::api::{self, Api};
use crate::error::ApiError;
use crate::http::body;
use crate::http::connections::Routes;
use crate::http::cors::Cors;
use crate::observe::{self, Observer, Viewer, page};
use crate::request_log::{IGNORED_HEADER, RequestLog};

pub(crate) fn new(api: &Arc<Api>, observer: &Arc<Observer>) -> Routes {
    let probes =
        observe::probes().route_layer(middleware::from_fn_with_state(Arc::clone(api), identify_viewer));
    let probes = probes.with_state(Arc::clone(observer));
    let with_probes = |routes: Router<Arc<Api>>| {
        routes
            .merge(probes.clone())
            .method_not_allowed_fallback(wrong_method)
            .layer(middleware::from_fn_with_state(Arc::clone(api), receive))
            .layer(middleware::from_fn(api::reshape_errors))
            .with_state(Arc::clone(api))
    };
    let all = api::routes()
        .route("/page/markdown", post(markdown))
        .route_layer(middleware::from_fn_with_state(Arc::clone(api), authenticate))
        .merge(api::description())
        .merge(page::routes().with_state(Arc::clone(observer)))
        .fallback(no_route);
    // A server that is full is not dead, so probes are still answered.
    Routes { all: with_probes(all), when_full: with_probes(Router::new().fallback(too_many_connections)) }
}

async fn markdown(State(api): State<Arc<Api>>, text: Body) -> Result<String, ApiError> {
    page::render_markdown(&body::receive(text, &api.port).await?.bytes)
}

async fn too_many_connections(
    State(api): State<Arc<Api>>,
    Extension(log): Extension<RequestLog>,
) -> ApiError {
    let error = ApiError::too_many_connections();
    api.fleet.without_model.record_rejection(&log, None, &error);
    error
}

async fn authenticate(
    State(api): State<Arc<Api>>,
    Extension(log): Extension<RequestLog>,
    mut request: Request,
    next: Next,
) -> Response {
    match api.port.settings().keys.authenticate(request.headers()) {
        Ok(caller) => request.extensions_mut().insert(caller),
        Err(error) => {
            api.fleet.without_model.record_rejection(&log, None, &error);
            return ([(WWW_AUTHENTICATE, "Bearer")], error).into_response();
        }
    };
    next.run(request).await
}

/// A missing or unknown key is no error here.
async fn identify_viewer(State(api): State<Arc<Api>>, mut request: Request, next: Next) -> Response {
    let is_admin =
        api.port.settings().keys.authenticate(request.headers()).is_ok_and(|caller| caller.rights.is_admin);
    request.extensions_mut().insert(if is_admin { Viewer::Admin } else { Viewer::Anyone });
    next.run(request).await
}

async fn receive(State(api): State<Arc<Api>>, mut request: Request, next: Next) -> Response {
    // A stored response is named by it, and clients may share a key.
    let id = unguessable_digits();
    let log = RequestLog::new(id, request.extensions().get::<MatchedPath>().map(|path| path.as_str().into()));
    let header = HeaderValue::from_str(&log.id).expect("hexadecimal is a valid header");
    let cors = if page::is_file(request.uri().path()) {
        Ok(Cors::Plain)
    } else {
        Cors::of(&request, &api.port.settings())
    };
    let mut response = match cors {
        Ok(Cors::Preflight { .. }) => StatusCode::NO_CONTENT.into_response(),
        Ok(_) => {
            request.extensions_mut().insert(log.clone());
            next.run(request).await
        }
        Err(error) => {
            api.fleet.without_model.record_rejection(&log, None, &error);
            return ([(REQUEST_ID_HEADER, header)], error).into_response();
        }
    };
    if let Some(detail) =
        response.extensions().get::<ErrorDetail>().filter(|_| response.status().is_client_error())
    {
        log.write_refusal(None, response.status(), detail, "invalid");
    }
    if let Some(names) = log.ignored() {
        response.headers_mut().insert(IGNORED_HEADER, names.try_into().expect("the names are plain"));
    }
    cors.into_iter().for_each(|cors| cors.add_headers(response.headers_mut()));
    response.headers_mut().insert(REQUEST_ID_HEADER, header);
    response
}

async fn no_route(uri: Uri) -> ApiError {
    let message = format!(
        "there is no route {}; an OpenAI client's base URL must end in /v1, and an Anthropic or Ollama one's must not",
        uri.path()
    );
    ApiError::client(StatusCode::NOT_FOUND, message)
}

async fn wrong_method(method: Method, uri: Uri) -> ApiError {
    let message = format!("{} does not take {method}; the Allow header says what it takes", uri.path());
    ApiError::client(StatusCode::METHOD_NOT_ALLOWED, message)
}

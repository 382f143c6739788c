//! The page at `/`. Its routes under `/page` are its own, and no part of the API.

mod history;

use std::sync::Arc;

use axum::Router;
use axum::http::header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use axum::routing::{MethodRouter, get};

use crate::observe::Observer;
pub(crate) use history::History;

/// Even if a model's text did get in as markup, it could run nothing and send nothing.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; \
                      base-uri 'none'; form-action 'none'; frame-ancestors 'none'";
const SCRIPT: &str = "text/javascript; charset=utf-8";

pub(crate) fn routes() -> Router<Arc<Observer>> {
    Router::new()
        .route("/", file("text/html; charset=utf-8", include_str!("../../../page/index.html")))
        .route("/page/style.css", file("text/css; charset=utf-8", include_str!("../../../page/style.css")))
        .route("/page/chart.js", file(SCRIPT, include_str!("../../../page/chart.js")))
        .route("/page/chat.js", file(SCRIPT, include_str!("../../../page/chat.js")))
        .route("/page/dom.js", file(SCRIPT, include_str!("../../../page/dom.js")))
        .route("/page/status.js", file(SCRIPT, include_str!("../../../page/status.js")))
        .route("/page/history", get(history::points))
}

fn file(kind: &'static str, text: &'static str) -> MethodRouter<Arc<Observer>> {
    let headers = [
        (CONTENT_TYPE, kind),
        (CONTENT_SECURITY_POLICY, POLICY),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (CACHE_CONTROL, "no-cache"),
    ];
    get(move || std::future::ready((headers, text)))
}

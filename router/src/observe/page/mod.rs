//! The page at `/`. Its routes under `/page` are its own, and no part of the API.

mod history;
mod markdown;

use std::sync::Arc;

use axum::Router;
use axum::http::header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use axum::routing::{MethodRouter, get};

use crate::observe::Observer;
pub(crate) use history::History;
pub(crate) use markdown::render_markdown;

/// Even if a model's text did get in as markup, it could run nothing and send nothing.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; \
                      base-uri 'none'; form-action 'none'; frame-ancestors 'none'";
const SCRIPT: &str = "text/javascript; charset=utf-8";

const FILES: [(&str, &str, &str); 8] = [
    ("/", "text/html; charset=utf-8", include_str!("../../../page/index.html")),
    ("/page/style.css", "text/css; charset=utf-8", include_str!("../../../page/style.css")),
    ("/page/chart.js", SCRIPT, include_str!("../../../page/chart.js")),
    ("/page/chat.js", SCRIPT, include_str!("../../../page/chat.js")),
    ("/page/dom.js", SCRIPT, include_str!("../../../page/dom.js")),
    ("/page/server.js", SCRIPT, include_str!("../../../page/server.js")),
    ("/page/status.js", SCRIPT, include_str!("../../../page/status.js")),
    ("/page/transcript.js", SCRIPT, include_str!("../../../page/transcript.js")),
];

pub(crate) fn routes() -> Router<Arc<Observer>> {
    let files = FILES
        .into_iter()
        .fold(Router::new(), |routes, (path, kind, text)| routes.route(path, file(kind, text)));
    files.route("/page/history", get(history::points))
}

/// Any origin may load these, so that the page can at least say why it is refused the rest.
pub(crate) fn is_file(path: &str) -> bool {
    FILES.iter().any(|&(own, ..)| own == path)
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

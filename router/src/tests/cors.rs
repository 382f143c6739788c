//! Which web pages may call the API.

use axum::http::Method;
use serde_json::json;

use super::support::*;

fn from_page(origin: &str) -> Call {
    completion(json!({})).header("origin", origin)
}

#[tokio::test]
async fn no_other_page_can_drive_a_server_without_keys() {
    let server = Setup::default().start().await;
    for (origin, host) in [
        ("https://example.com", "127.0.0.1:8080"),
        ("null", "127.0.0.1:8080"),
        ("http://127.0.0.1:1", "127.0.0.1:8080"),
        ("http://rebound.example.com:8080", "rebound.example.com:8080"),
    ] {
        let reply = server.ask(from_page(origin).header("host", host)).await;
        reply.assert_error(403, "foreign_origin");
        assert!(!reply.headers.keys().any(|name| name.as_str().starts_with("access-control")));
    }
    for host in ["127.0.0.1:8080", "localhost:8080", "[::1]:8080"] {
        assert_eq!(server.ask(from_page(&format!("http://{host}")).header("host", host)).await.status, 200);
    }
}

#[tokio::test]
async fn cors_is_for_the_listed_origins_alone() {
    let (listed, other) = ("https://a.example.com", "https://b.example.com");
    let server = Setup { cors_origins: vec![listed.into()], keys: vec![key("a")], ..Setup::default() };
    let server = server.start().await;
    let preflight = |origin| {
        Call::new(Method::OPTIONS, "/v1/completions", ())
            .header("origin", origin)
            .header("access-control-request-method", "POST")
            .header("access-control-request-headers", "authorization")
    };
    let allowed = server.ask(preflight(listed)).await;
    assert_eq!(
        (allowed.status, allowed.header("access-control-allow-headers")),
        (204, Some("authorization"))
    );
    let keyless = server.ask(from_page(listed)).await;
    assert_eq!((keyless.status, keyless.header("access-control-allow-origin")), (401, Some(listed)));
    for call in [preflight(other), from_page(other).by("a")] {
        assert_eq!(server.ask(call).await.header("access-control-allow-origin"), None);
    }
}

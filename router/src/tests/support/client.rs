//! An HTTP client with a connection for each request, so that dropping a request hangs up.

use std::net::SocketAddr;

use axum::body::Body;
use axum::http::{HeaderMap, HeaderValue, Method, Request, Response};
use hyper_util::rt::TokioIo;
use serde_json::Value;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::oneshot;
use tokio::task::JoinSet;

use super::in_time;

pub(in crate::tests) struct Call(Request<Body>);

impl Call {
    pub fn new(method: Method, path: &str, body: impl Into<Body>) -> Self {
        Self(Request::builder().method(method).uri(path).header("host", "x").body(body.into()).unwrap())
    }

    pub fn get(path: &str) -> Self {
        Self::new(Method::GET, path, ())
    }

    pub fn post(path: &str, body: Value) -> Self {
        Self::new(Method::POST, path, body.to_string())
    }

    pub fn header(mut self, name: &'static str, value: &str) -> Self {
        self.0.headers_mut().insert(name, HeaderValue::from_str(value).unwrap());
        self
    }

    /// With the secret of the [key](super::key) of that name.
    pub fn by(self, name: &str) -> Self {
        self.header("authorization", &format!("Bearer sk-{name}"))
    }

    pub(super) fn send(self, address: SocketAddr) -> Exchange {
        let ((answered, head), mut connection) = (oneshot::channel(), JoinSet::new());
        connection.spawn(async move {
            let stream = TokioIo::new(TcpStream::connect(address).await.unwrap());
            let (mut sender, driver) = hyper::client::conn::http1::handshake(stream).await.unwrap();
            let ask =
                async { drop(answered.send(sender.send_request(self.0).await.unwrap().map(Body::new))) };
            drop(tokio::join!(ask, driver));
        });
        Exchange { head, _connection: connection }
    }
}

pub(in crate::tests) struct Exchange {
    head: oneshot::Receiver<Response<Body>>,
    _connection: JoinSet<()>,
}

impl Exchange {
    pub fn has_head(&self) -> bool {
        !self.head.is_empty()
    }

    /// With the body still to be read.
    pub async fn response(&mut self) -> Response<Body> {
        in_time(&mut self.head).await.expect("the connection failed")
    }

    pub async fn reply(mut self) -> Reply {
        let (head, body) = self.response().await.into_parts();
        let text = in_time(axum::body::to_bytes(body, usize::MAX)).await.unwrap();
        Reply {
            status: head.status.as_u16(),
            headers: head.headers,
            text: String::from_utf8(text.into()).unwrap(),
        }
    }
}

#[derive(Debug)]
pub(in crate::tests) struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    pub text: String,
}

impl Reply {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(|value| value.to_str().unwrap())
    }

    pub fn json(&self) -> Value {
        serde_json::from_str(&self.text).unwrap_or_else(|_| panic!("{self:?}"))
    }

    /// The data of a stream's events, but for its `[DONE]`.
    pub fn events(&self) -> Vec<Value> {
        let data = self.text.lines().filter_map(|line| line.strip_prefix("data: "));
        data.filter(|&data| data != "[DONE]").map(|data| serde_json::from_str(data).unwrap()).collect()
    }

    /// The status, and the code of the error that is the body or the stream's last event.
    pub fn error(&self) -> (u16, String) {
        let last = self.events().pop().unwrap_or_else(|| self.json());
        (self.status, last["error"]["code"].as_str().unwrap_or_else(|| panic!("{self:?}")).into())
    }

    #[track_caller]
    pub fn assert_error(&self, status: u16, code: &str) {
        assert_eq!(self.error(), (status, code.into()));
    }
}

/// Sends bytes that need not be HTTP, and gives all that comes back before the server closes the connection.
pub(in crate::tests) async fn read_to_end(mut connection: TcpStream, sent: &[u8]) -> String {
    let mut received = Vec::new();
    connection.write_all(sent).await.unwrap();
    // A server that closes with input unread resets the connection.
    drop(in_time(connection.read_to_end(&mut received)).await);
    String::from_utf8(received).unwrap()
}

//! Which web pages may call the API. A browser names the page's origin in every request that can do anything.

use std::net::IpAddr;

use axum::extract::Request;
use axum::http::header::{
    ACCESS_CONTROL_ALLOW_HEADERS, ACCESS_CONTROL_ALLOW_METHODS, ACCESS_CONTROL_ALLOW_ORIGIN,
    ACCESS_CONTROL_EXPOSE_HEADERS, ACCESS_CONTROL_MAX_AGE, ACCESS_CONTROL_REQUEST_HEADERS, HOST, ORIGIN,
    VARY,
};
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, Uri};

use super::Settings;
use crate::error::ApiError;

pub(crate) enum Cors {
    /// It is answered, and no other origin's page may read the answer.
    Plain,
    Allowed {
        origin: HeaderValue,
    },
    Preflight {
        origin: HeaderValue,
        headers: Option<HeaderValue>,
    },
}

impl Cors {
    pub(crate) fn of(request: &Request, settings: &Settings) -> Result<Self, ApiError> {
        let headers = request.headers();
        let Some(origin) = headers.get(ORIGIN).cloned() else { return Ok(Self::Plain) };
        let is_listed = settings.cors_origins.iter().any(|listed| listed == "*" || origin == listed);
        if is_listed && request.method() == Method::OPTIONS {
            Ok(Self::Preflight { origin, headers: headers.get(ACCESS_CONTROL_REQUEST_HEADERS).cloned() })
        } else if is_listed {
            Ok(Self::Allowed { origin })
        } else if settings.keys.are_required() || is_our_own_page(&origin, headers) {
            Ok(Self::Plain)
        } else {
            let message = "a server with no API keys takes no requests from other web pages; open it by its IP \
                           address, set keys, or add the page's origin to `cors_origins`";
            Err(ApiError::client(StatusCode::FORBIDDEN, message).with_code("foreign_origin"))
        }
    }

    pub(crate) fn add_headers(self, answer: &mut HeaderMap) {
        let fixed = HeaderValue::from_static;
        let origin = match self {
            Self::Plain => return,
            Self::Allowed { origin } => {
                answer.insert(ACCESS_CONTROL_EXPOSE_HEADERS, fixed("*"));
                origin
            }
            Self::Preflight { origin, headers } => {
                answer.extend(headers.map(|headers| (ACCESS_CONTROL_ALLOW_HEADERS, headers)));
                answer.insert(ACCESS_CONTROL_ALLOW_METHODS, fixed("GET, POST, DELETE"));
                answer.insert(ACCESS_CONTROL_MAX_AGE, fixed("600"));
                origin
            }
        };
        answer.extend([(ACCESS_CONTROL_ALLOW_ORIGIN, origin), (VARY, fixed("origin"))]);
    }
}

/// Any other name than `localhost` proves nothing: whoever owns it can point it at this machine.
fn is_our_own_page(origin: &HeaderValue, headers: &HeaderMap) -> bool {
    let origin = Uri::try_from(origin.as_bytes()).unwrap_or_default();
    origin.authority().is_some_and(|authority| {
        let host = authority.host();
        (host == "localhost" || host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok())
            && headers.get(HOST).is_some_and(|asked| asked == authority.as_str())
    })
}

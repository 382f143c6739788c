//! Requests to the hub.
//!
//! The clients in `hf-hub` do not serve: 0.5 ignores the system's certificates and needs headers that
//! mirrors leave out, and 1.0 cannot resume a download.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::fmt::Display;
use std::time::Duration;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use ureq::config::RedirectAuthHeaders;
use ureq::http::{Response, StatusCode};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use super::listing::{Listing, RemoteFile, is_hash};
use super::retry::{Retries, asked_wait, reconnecting};
use crate::environment::Environment;
use crate::error::{ModelError, Result};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
/// Bounds a stalled transfer. A healthy one that lasts longer is resumed where it stopped.
const RECEIVE_TIMEOUT: Duration = Duration::from_secs(300);
const ESCAPED_IN_PATHS: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'-').remove(b'_').remove(b'.');

pub struct Client {
    agent: Agent,
    endpoint: String,
    repository: String,
    token: Option<String>,
    pub patience: Duration,
    has_answered: Cell<bool>,
}

#[derive(Deserialize)]
struct Revision {
    sha: String,
}

#[derive(Deserialize)]
struct TreeEntry {
    r#type: String,
    path: String,
    oid: String,
    #[serde(default)]
    size: u64,
    lfs: Option<LargeFile>,
}

#[derive(Deserialize)]
struct LargeFile {
    oid: String,
}

impl Client {
    pub fn new(repository: &str, environment: &Environment) -> Self {
        let config = Agent::config_builder()
            .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
            .user_agent(concat!("numaserve/", env!("CARGO_PKG_VERSION")))
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .http_status_as_error(false)
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .timeout_recv_response(Some(RECEIVE_TIMEOUT))
            .timeout_recv_body(Some(RECEIVE_TIMEOUT));
        Self {
            agent: config.build().into(),
            endpoint: environment.endpoint.clone(),
            repository: repository.to_owned(),
            token: environment.token(),
            patience: environment.patience,
            has_answered: false.into(),
        }
    }

    /// How long to retry a connection. Short until the hub has answered once: there may be no network at all.
    pub fn first_patience(&self) -> Duration {
        if self.has_answered.get() { self.patience } else { self.patience.min(Duration::from_secs(2)) }
    }

    /// Lists the main branch. Files are then asked for by commit, so that a push cannot mix two versions.
    pub fn list(&self, patience: Duration) -> Result<Listing> {
        let api = format!("api/models/{}", self.repository);
        let Revision { sha: commit } =
            self.parse(self.get(&format!("{api}/revision/main"), None, patience)?)?;
        if !is_hash(&commit) {
            return Err(self.unreachable("its answer names no commit"));
        }
        let mut files = BTreeMap::new();
        let mut page = Some("recursive=true".to_owned());
        while let Some(query) = page {
            let entries: Vec<TreeEntry>;
            (page, entries) = reconnecting(patience, || {
                let response = self.get(&format!("{api}/tree/{commit}?{query}"), None, patience)?;
                let next = header(&response, "link").and_then(next_page).filter(|next| *next != query);
                Ok((next, self.parse(response)?))
            })?;
            for entry in entries {
                if entry.r#type == "file"
                    && entry.path.split('/').all(|step| !["", ".", ".."].contains(&step))
                {
                    // A gated repository masks the hashes of its large files, and refuses them later.
                    let blob =
                        entry.lfs.map(|large| large.oid).filter(|oid| is_hash(oid)).unwrap_or(entry.oid);
                    files.extend(
                        is_hash(&blob).then_some((entry.path, RemoteFile { size: entry.size, blob })),
                    );
                }
            }
        }
        Ok(Listing { commit, whole: true, files })
    }

    /// Asks for a file from byte `start` on. The hub may answer with all of it.
    pub fn open(&self, commit: &str, name: &str, start: u64) -> Result<Response<Body>> {
        let name = utf8_percent_encode(name, ESCAPED_IN_PATHS);
        // From byte 0 too: the hub's storage refuses a very large file without a range.
        self.get(&format!("{}/resolve/{commit}/{name}", self.repository), Some(start), self.patience)
    }

    /// Waits out a hub that is busy. One that cannot be reached is an error at once.
    fn get(&self, path: &str, start: Option<u64>, patience: Duration) -> Result<Response<Body>> {
        let mut retries = Retries::within(patience);
        loop {
            let response = self.send(path, start)?;
            self.has_answered.set(true);
            let status = response.status();
            let may_pass = status == StatusCode::TOO_MANY_REQUESTS || status.is_server_error();
            if status.is_success() {
                return Ok(response);
            } else if !may_pass || !retries.wait(asked_wait(response.headers())) {
                return Err(self.refusal(&response));
            }
        }
    }

    fn send(&self, path: &str, start: Option<u64>) -> Result<Response<Body>> {
        let mut request = self.agent.get(format!("{}/{path}", self.endpoint));
        if let Some(token) = &self.token {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        if let Some(start) = start {
            request = request.header("range", format!("bytes={start}-"));
        }
        request.call().map_err(|error| match error {
            ureq::Error::BadUri(_) | ureq::Error::Http(_) => ModelError::permanent(format!(
                "cannot make a request to `{}`: {error}; check HF_ENDPOINT and HF_TOKEN",
                self.endpoint
            )),
            _ => self.unreachable(error),
        })
    }

    fn parse<T: DeserializeOwned>(&self, response: Response<Body>) -> Result<T> {
        let bytes = response.into_body().read_to_vec().map_err(|error| self.unreachable(error))?;
        serde_json::from_slice(&bytes).map_err(|_| self.unreachable("the answer is not a hub's"))
    }

    fn refusal(&self, response: &Response<Body>) -> ModelError {
        let Self { endpoint, repository, .. } = self;
        let status = response.status();
        match (header(response, "x-error-code"), status.as_u16()) {
            (Some("GatedRepo"), _) => ModelError::permanent(format!(
                "`{repository}` is gated; accept its terms at {endpoint}/{repository} \
                 and set HF_TOKEN to a token of that account"
            )),
            // The hub answers 401 for a missing repository, so as not to reveal private ones.
            (Some("RepoNotFound"), _) | (_, 401 | 404) => ModelError::permanent(format!(
                "`{repository}` is neither a local path nor a repository on {endpoint}; \
                 check the spelling, and HF_TOKEN if it is private"
            )),
            (_, 403) => ModelError::permanent(format!(
                "{endpoint} denies access to `{repository}`; check the spelling and HF_TOKEN"
            )),
            _ => ModelError::transient(format!(
                "{endpoint} answered {status} for `{repository}`; try again later"
            )),
        }
    }

    pub fn unreachable(&self, cause: impl Display) -> ModelError {
        ModelError::transient(format!(
            "cannot reach {} for `{}`: {cause}; check the network and try again",
            self.endpoint, self.repository
        ))
        .of_connection()
    }
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// The query of the next page. The link's host is ignored, since a mirror passes on the hub's own.
fn next_page(links: &str) -> Option<String> {
    let link = links.split(',').find(|link| link.contains("rel=\"next\""))?;
    Some(link.split_once('?')?.1.split_once('>')?.0.to_owned())
}

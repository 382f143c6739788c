//! A hub on loopback that has one repository, `org/repo`.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};

use serde_json::{Value as Json, json};

use crate::digest;

pub const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
const PAGE_LENGTH: usize = 3;

pub struct MockHub {
    pub endpoint: String,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
pub struct State {
    pub files: BTreeMap<String, Vec<u8>>,
    pub commit: &'static str,
    /// The path of each request, and where its range starts.
    pub requests: Vec<(String, usize)>,
    /// No byte of a file past this one is sent.
    pub cut_at: Option<usize>,
    /// No answer holds more of a file than this.
    pub cut_every: Option<usize>,
    pub ignores_ranges: bool,
    pub corrupts: bool,
    /// The statuses and headers that the next requests get, the last first. An empty one lets a request through,
    /// and "hang up" gives no answer.
    pub troubles: Vec<&'static str>,
    pub gate_token: Option<&'static str>,
}

impl MockHub {
    pub fn new(files: impl IntoIterator<Item = (impl Into<String>, Vec<u8>)>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let files = files.into_iter().map(|(name, bytes)| (name.into(), bytes)).collect();
        let state = Arc::new(Mutex::new(State { files, commit: COMMIT, ..State::default() }));
        let shared = Arc::clone(&state);
        std::thread::spawn(move || {
            listener.incoming().for_each(|stream| shared.lock().unwrap().serve(stream.unwrap()))
        });
        Self { endpoint, state }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub fn was_asked_for(&self, name: &str) -> bool {
        self.state().requests.iter().any(|(path, _)| path.ends_with(name))
    }
}

impl State {
    fn serve(&mut self, mut stream: TcpStream) {
        let lines = BufReader::new(&stream).lines().map(Result::unwrap);
        let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        let header = |start| head.iter().find_map(|line| line.strip_prefix(start));
        let path = head[0].split(' ').nth(1).unwrap();
        let start = header("range: bytes=").map(|range| range.trim_end_matches('-').parse().unwrap());
        self.requests.push((path.to_owned(), start.unwrap_or(0)));
        let answer = match self.troubles.pop().filter(|trouble| !trouble.is_empty()) {
            Some("hang up") => Vec::new(),
            Some(trouble) => response(trouble, b""),
            // As the hub's storage does for very large files.
            None if path.starts_with("/store/") && start.is_none() => response("400 No range", b""),
            None => self.answer(path, start.unwrap_or(0), header("authorization: Bearer ")),
        };
        stream.write_all(&answer).unwrap();
    }

    fn answer(&self, path: &str, start: usize, token: Option<&str>) -> Vec<u8> {
        let commit = self.commit;
        if path == "/api/models/org/repo/revision/main" {
            response("200 OK", json!({ "sha": commit }).to_string().as_bytes())
        } else if let Some(query) = path.strip_prefix(&format!("/api/models/org/repo/tree/{commit}?")) {
            self.page(query.strip_prefix("cursor=").map_or(0, |cursor| cursor.parse().unwrap()))
        } else if let Some(name) = path.strip_prefix(&format!("/org/repo/resolve/{commit}/")) {
            response(&format!("307 Moved\r\nlocation: /store/{name}"), b"")
        } else if let Some(name) = path.strip_prefix("/store/") {
            if self.gate_token.is_some_and(|needed| token != Some(needed)) {
                return response("401 No\r\nx-error-code: GatedRepo", b"");
            }
            self.file(&percent_encoding::percent_decode_str(name).decode_utf8_lossy(), start)
        } else {
            response("401 No\r\nx-error-code: RepoNotFound", b"")
        }
    }

    fn page(&self, cursor: usize) -> Vec<u8> {
        let entry = |(name, bytes): (&String, &Vec<u8>)| {
            let hash = digest::of_bytes(bytes);
            let lfs = (!name.ends_with(".json")).then(|| json!({ "oid": hash }));
            json!({ "type": "file", "path": name, "size": bytes.len(), "oid": hash[..40], "lfs": lfs })
        };
        let page: Json = self.files.iter().skip(cursor).take(PAGE_LENGTH).map(entry).collect();
        let next = cursor + PAGE_LENGTH;
        let link = format!("\r\nlink: </tree?cursor={next}>; rel=\"next\"");
        response(
            &format!("200 OK{}", if next < self.files.len() { &link } else { "" }),
            page.to_string().as_bytes(),
        )
    }

    fn file(&self, name: &str, start: usize) -> Vec<u8> {
        let (status, start) = if self.ignores_ranges { ("200 OK", 0) } else { ("206 Partial", start) };
        let mut bytes = self.files[name].clone();
        *bytes.last_mut().unwrap() ^= u8::from(self.corrupts);
        let end = self.cut_at.or(self.cut_every.map(|length| start + length)).unwrap_or(usize::MAX);
        let mut answer = response(status, &bytes[start..]);
        answer.truncate(answer.len() - bytes.len().saturating_sub(end));
        answer
    }
}

fn response(status_and_headers: &str, body: &[u8]) -> Vec<u8> {
    let head = format!(
        "HTTP/1.1 {status_and_headers}\r\nconnection: close\r\ncontent-length: {}\r\n\r\n",
        body.len()
    );
    [head.as_bytes(), body].concat()
}

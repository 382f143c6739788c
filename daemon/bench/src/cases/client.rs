//! Sends cases to any OpenAI-compatible server, and times and scores the answers.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use ureq::Agent;
use ureq::tls::{RootCerts, TlsConfig};

use crate::cases::Case;

const MOST_WAIT: Duration = Duration::from_secs(3600);
const MOST_ANSWER_BYTES: u64 = 64 << 20;

pub(crate) struct Client {
    agent: Agent,
    /// What OpenAI's clients call the base URL.
    pub(crate) url: String,
    key: Option<String>,
    pub(crate) model: String,
}

/// One request. Times are in seconds.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Sample {
    pub category: String,
    pub first_token: Option<f64>,
    pub total: f64,
    pub tokens: u64,
    pub drafted: u64,
    pub accepted: u64,
    pub error: Option<String>,
    /// `None` if the case expects nothing.
    pub is_right: Option<bool>,
}

/// Some cases, each sent once.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Pass {
    pub seconds: f64,
    pub clients: usize,
    /// In the order of the cases.
    pub samples: Vec<Sample>,
}

impl Pass {
    pub(crate) fn if_any_answered(self) -> Result<Self, String> {
        match Option::<Vec<_>>::from_iter(self.samples.iter().map(|sample| sample.error.as_ref())) {
            Some(errors) => Err(format!("it answered no case: {}", errors[0])),
            None => Ok(self),
        }
    }
}

#[derive(Default)]
struct Answer {
    text: String,
    /// Names and arguments.
    calls: Vec<(String, String)>,
    is_finished: bool,
}

impl Client {
    /// Without a `model`, takes the first that the server lists.
    pub fn new(url: &str, key: Option<String>, model: Option<String>) -> Result<Self, String> {
        let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build();
        let config = Agent::config_builder().proxy(None).http_status_as_error(false).max_idle_connections(0);
        let agent = config.tls_config(tls).timeout_global(Some(MOST_WAIT)).build().into();
        let url = url.trim_end_matches('/');
        let url = if url.matches('/').count() > 2 { url.into() } else { format!("{url}/v1") };
        let mut client = Self { agent, url, key, model: String::new() };
        client.model = model.map_or_else(|| client.first_model(), Ok)?;
        Ok(client)
    }

    fn first_model(&self) -> Result<String, String> {
        let request = self.with_key(self.agent.get(format!("{}/models", self.url)));
        let list: Value = serde_json::from_reader(body_of(request.call())?).unwrap_or_default();
        Ok(list["data"][0]["id"].as_str().ok_or("it lists no model; name one")?.into())
    }

    fn with_key<T>(&self, request: ureq::RequestBuilder<T>) -> ureq::RequestBuilder<T> {
        self.key.iter().fold(request, |request, key| request.header("authorization", format!("Bearer {key}")))
    }

    /// Each of `clients` sends the next case as soon as it has its answer.
    pub(crate) fn pass(&self, cases: &[Case], clients: usize) -> Pass {
        let (started, next) = (Instant::now(), Mutex::new(cases.iter().enumerate()));
        let take = || next.lock().expect("taking a case cannot panic").next();
        let work = || Vec::from_iter(std::iter::from_fn(take).map(|(place, case)| (place, self.ask(case))));
        let samples: BTreeMap<_, _> = std::thread::scope(|scope| {
            let threads = Vec::from_iter((0..clients.min(cases.len())).map(|_| scope.spawn(work)));
            threads.into_iter().flat_map(|thread| thread.join().expect("asking cannot panic")).collect()
        });
        Pass { seconds: started.elapsed().as_secs_f64(), clients, samples: samples.into_values().collect() }
    }

    fn ask(&self, case: &Case) -> Sample {
        let (started, mut sample) =
            (Instant::now(), Sample { category: case.category.clone(), ..Sample::default() });
        let answer = self.stream(case, started, &mut sample);
        sample.total = started.elapsed().as_secs_f64();
        sample.is_right = match &answer {
            Ok(answer) => case.expected.is_met(&answer.text, &answer.calls),
            Err(_) => case.expected.is_met("", &[]).map(|_| false),
        };
        Sample { error: answer.err(), ..sample }
    }

    fn stream(&self, case: &Case, started: Instant, sample: &mut Sample) -> Result<Answer, String> {
        let mut body = Value::from(case.request.clone());
        (body["model"], body["stream"]) = (json!(self.model), json!(true));
        body["stream_options"] = json!({"include_usage": true});
        let request = self.with_key(self.agent.post(format!("{}/chat/completions", self.url)));
        let lines = body_of(request.content_type("application/json").send(body.to_string()))?.lines();
        let mut answer = Answer::default();
        for line in lines {
            let line = line.map_err(|error| error.to_string())?;
            let Some(Ok(chunk)) = line.strip_prefix("data:").map(serde_json::from_str::<Value>) else {
                continue;
            };
            if !chunk["error"].is_null() {
                return Err(cause(&chunk));
            } else if answer.add(&chunk["choices"][0]) {
                sample.first_token.get_or_insert_with(|| started.elapsed().as_secs_f64());
            }
            sample.tokens = chunk["usage"]["completion_tokens"].as_u64().unwrap_or(sample.tokens);
            sample.drafted = chunk["timings"]["draft_n"].as_u64().unwrap_or(sample.drafted);
            sample.accepted = chunk["timings"]["draft_n_accepted"].as_u64().unwrap_or(sample.accepted);
        }
        if answer.is_finished { Ok(answer) } else { Err("the answer broke off, or was not a stream".into()) }
    }
}

fn body_of(sent: Result<ureq::http::Response<ureq::Body>, ureq::Error>) -> Result<impl BufRead, String> {
    let (head, body) = sent.map_err(|error| error.to_string())?.into_parts();
    let body = BufReader::new(body.into_reader().take(MOST_ANSWER_BYTES));
    if head.status.is_success() {
        return Ok(body);
    }
    Err(format!("{}: {}", head.status, cause(&serde_json::from_reader(body).unwrap_or_default())))
}

fn cause(body: &Value) -> String {
    format!("{:.300}", body["error"]["message"].as_str().unwrap_or("no reason was given"))
}

impl Answer {
    /// True if the chunk had any output.
    fn add(&mut self, choice: &Value) -> bool {
        let (delta, text) = (&choice["delta"], |value: &Value| value.as_str().unwrap_or_default().to_owned());
        self.is_finished |= choice["finish_reason"].is_string();
        self.text += &text(&delta["content"]);
        let calls = delta["tool_calls"].as_array().map_or(&[][..], Vec::as_slice);
        for call in calls {
            let index =
                serde_json::from_value(call["index"].clone()).unwrap_or(usize::MAX).min(self.calls.len());
            self.calls.resize_with(self.calls.len().max(index + 1), Default::default);
            self.calls[index].0 += &text(&call["function"]["name"]);
            self.calls[index].1 += &text(&call["function"]["arguments"]);
        }
        !calls.is_empty()
            || ["content", "reasoning_content"].iter().any(|field| !text(&delta[field]).is_empty())
    }
}

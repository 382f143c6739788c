//! Passes a runtime's answer on in our own chunks, and checks what it was held to.

use std::pin::pin;
use std::sync::atomic::Ordering;

use eventsource_stream::Eventsource;
use futures_util::StreamExt;
use numaserve_protocol::{
    CHAT_PATH, COMPLETION_PATH, CacheReport, CallDelta, Chunk, ChunkChoice, Delta, END_OF_STREAM,
    ErrorDetail, FinishReason, FunctionCall, FunctionDelta, Prompt, PromptDetails, Timings, ToolChoice,
    Usage,
};
use serde_json::{Value, from_value};

use super::link::{LOOK_AGAIN, Link, json_of};
use super::request;
use crate::Catalog;
use crate::chat::ChatFormat;
use crate::generate::Job;

pub(super) struct Relay<'a> {
    link: Link,
    format: &'a ChatFormat,
    catalog: &'a Catalog,
    context: usize,
    /// Of the prompt that the runtime last finished, and may still hold.
    scope: Option<String>,
    prefixes: Vec<u64>,
}

/// All that a runtime has said.
#[derive(Default)]
struct Heard {
    content: String,
    calls: Vec<FunctionCall>,
    reason: Option<FinishReason>,
    usage: Value,
    timings: Option<Timings>,
}

impl<'a> Relay<'a> {
    pub(super) fn new(link: Link, format: &'a ChatFormat, catalog: &'a Catalog, context: usize) -> Self {
        Self { link, format, catalog, context, scope: None, prefixes: Vec::new() }
    }

    pub(super) async fn run(&mut self, job: Job) {
        let scope = &job.request.cache_scope;
        let may_reuse = self.scope.take().as_ref() == Some(scope);
        let cancelled = async {
            while !job.cancel.load(Ordering::Relaxed) {
                tokio::time::sleep(LOOK_AGAIN).await;
            }
        };
        let ended = tokio::select! {
            heard = self.listen(&job, may_reuse) => Some(heard.and_then(|heard| self.conclude(&job, heard))),
            () = cancelled => None,
        };
        if matches!(ended, Some(Ok(_))) {
            self.scope = Some(scope.clone());
        } else {
            self.link.until_idle().await;
        }
        if let Some(ended) = ended {
            job.send(ended.unwrap_or_else(|error| Chunk { error: Some(error), ..Chunk::default() }));
        }
        let held =
            self.scope.as_ref().map(|scope| self.catalog.describe(job.prompt.clone(), scope, 0).prefixes);
        let before = std::mem::replace(&mut self.prefixes, held.unwrap_or_default());
        let shared = before.iter().zip(&self.prefixes).take_while(|(old, new)| old == new).count();
        let (gained, lost) = (self.prefixes[shared..].into(), before[shared..].into());
        job.send(Chunk {
            cache: Some(CacheReport { gained, lost, ..CacheReport::default() }),
            ..Chunk::default()
        });
    }

    async fn listen(&self, job: &Job, may_reuse: bool) -> Result<Heard, ErrorDetail> {
        let mut body = request::body(&job.request, &job.prompt.tokens, self.format)?;
        body["max_tokens"] = job.request.most_output(&job.prompt, self.context).into();
        body["cache_prompt"] = may_reuse.into();
        let path = if matches!(job.request.prompt, Prompt::Chat(_)) { CHAT_PATH } else { COMPLETION_PATH };
        let broken = |_| ErrorDetail::server("the runtime broke off its answer");
        let response = self.link.send(path, Some(&body)).await.map_err(broken)?;
        if !response.status().is_success() {
            return Err(failure(&json_of(response).await["error"]));
        }
        let (mut events, mut heard) =
            (pin!(response.into_body().into_data_stream().eventsource()), Heard::default());
        while let Some(Ok(event)) = events.next().await {
            if event.data == END_OF_STREAM {
                break;
            }
            let choice = heard.add(serde_json::from_str(&event.data).unwrap_or_default())?;
            if choice.has_output() {
                job.send(Chunk { choices: vec![choice], ..Chunk::default() });
            }
        }
        Ok(heard)
    }

    fn conclude(&self, job: &Job, heard: Heard) -> Result<Chunk, ErrorDetail> {
        let (chat, mut invalid_calls) = (&job.request.chat, 0);
        let reason = heard.finish_reason(job.request.most_output(&job.prompt, self.context))?;
        if let (Prompt::Chat(messages), false) = (&job.request.prompt, reason == FinishReason::Length) {
            let syntax = self.format.syntax(messages, chat)?;
            invalid_calls = syntax.count_invalid(&heard.calls, &chat.tools)?;
            let lacks_call = chat.tool_choice == ToolChoice::Required && heard.calls.is_empty();
            if job.request.stop.is_empty() && (lacks_call || !syntax.is_valid_answer(&heard.content)) {
                let message =
                    "the runtime's answer does not keep to `tool_choice` or `response_format`; ask again";
                return Err(ErrorDetail::server(message).with_code("invalid_answer"));
            }
        }
        let prompt_tokens = heard.count("prompt_tokens").unwrap_or(job.prompt.tokens.len());
        let completion_tokens = heard.completion_tokens();
        let cached_tokens = heard.timings.map_or(0, |timings| prompt_tokens.saturating_sub(timings.prompt_n));
        Ok(Chunk {
            choices: vec![ChunkChoice { finish_reason: Some(reason), ..ChunkChoice::default() }],
            usage: Some(Usage {
                prompt_tokens,
                completion_tokens,
                total_tokens: prompt_tokens + completion_tokens,
                prompt_tokens_details: PromptDetails { cached_tokens },
                ..Usage::default()
            }),
            timings: heard.timings,
            invalid_calls: Some(invalid_calls),
            ..Chunk::default()
        })
    }
}

fn failure(error: &Value) -> ErrorDetail {
    let message = format!(
        "the runtime said: {:.1000}",
        error["message"].as_str().unwrap_or("nothing that we can read")
    );
    if error["code"] == 400 { ErrorDetail::invalid(message) } else { ErrorDetail::server(message) }
}

impl Heard {
    fn count(&self, name: &str) -> Option<usize> {
        from_value(self.usage[name].clone()).ok()
    }

    fn completion_tokens(&self) -> usize {
        self.count("completion_tokens").unwrap_or(self.timings.unwrap_or_default().predicted_n)
    }

    fn finish_reason(&self, most_output: usize) -> Result<FinishReason, ErrorDetail> {
        match self.reason {
            None => Err(ErrorDetail::server("the runtime left its answer unfinished")),
            // ik_llama.cpp calls an answer complete even when the limit cut it off.
            Some(_) if self.completion_tokens() >= most_output => Ok(FinishReason::Length),
            Some(FinishReason::Stop) if !self.calls.is_empty() => Ok(FinishReason::ToolCalls),
            Some(reason) => Ok(reason),
        }
    }

    /// Gives what the client is to see of a chunk.
    fn add(&mut self, chunk: Value) -> Result<ChunkChoice, ErrorDetail> {
        if let Some(error) = chunk.get("error") {
            return Err(failure(error));
        }
        if chunk["usage"].is_object() {
            self.usage = chunk["usage"].clone();
        }
        self.timings =
            chunk.get("timings").and_then(|timings| from_value(timings.clone()).ok()).or(self.timings);
        let (choice, text) = (&chunk["choices"][0], |value: &Value| value.as_str().map(String::from));
        self.reason = from_value(choice["finish_reason"].clone()).ok().or(self.reason);
        let Some(delta) = choice.get("delta") else {
            return Ok(ChunkChoice { text: text(&choice["text"]), ..ChunkChoice::default() });
        };
        let mut tool_calls = Vec::new();
        for call in delta["tool_calls"].as_array().into_iter().flatten() {
            let index = from_value(call["index"].clone()).unwrap_or(0).min(self.calls.len());
            let arguments = text(&call["function"]["arguments"]).unwrap_or_default();
            let name =
                (index == self.calls.len()).then(|| text(&call["function"]["name"]).unwrap_or_default());
            self.calls.extend(name.clone().map(|name| FunctionCall { name, arguments: String::new() }));
            self.calls[index].arguments += &arguments;
            let id = name.as_ref().and_then(|_| text(&call["id"]));
            tool_calls.push(CallDelta { index, id, function: FunctionDelta { name, arguments } });
        }
        let [content, reasoning_content] =
            ["content", "reasoning_content"].map(|field| text(&delta[field]).unwrap_or_default());
        self.content += &content;
        Ok(ChunkChoice {
            delta: Some(Delta { content, reasoning_content, tool_calls }),
            ..ChunkChoice::default()
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_answer_that_reaches_its_limit_is_cut_off_whatever_the_runtime_says() {
        let call = json!({"tool_calls": [{"index": 0, "function": {"name": "f", "arguments": "{"}}]});
        for (delta, said, within_limit) in [
            (&json!({"content": "a"}), "stop", FinishReason::Stop),
            (&call, "stop", FinishReason::ToolCalls),
            (&call, "tool_calls", FinishReason::ToolCalls),
        ] {
            let mut heard = Heard::default();
            let choices = json!([{"delta": delta, "finish_reason": said}]);
            heard.add(json!({"choices": choices, "usage": {"completion_tokens": 5}})).unwrap();
            assert_eq!(heard.finish_reason(5).unwrap(), FinishReason::Length);
            assert_eq!(heard.finish_reason(6).unwrap(), within_limit);
        }
    }
}

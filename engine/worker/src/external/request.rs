//! A validated request as a runtime takes it, and what no runtime would honour.

use numaserve_chat::{ChatFormat, PromptReader, ReplySpec, with_schema_shown};
use numaserve_protocol::{Chat, ErrorDetail, Generation, Job, Prepared, Request, Tool, ToolChoice};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::prepare::{GenerationJob, Preparer};

#[derive(Serialize, Deserialize)]
pub(super) struct RuntimeJob {
    /// Of the request to the runtime.
    pub body: Value,
    /// A raw completion has none.
    pub reply: Option<ReplySpec>,
    pub echo: Option<String>,
    pub has_stops: bool,
    pub prompt_tokens: usize,
    pub prefixes: Vec<u64>,
    pub most_output: usize,
    pub cache_scope: String,
}

pub(crate) fn prepare(preparer: &Preparer, request: &Request, scope: &str) -> Result<Prepared, ErrorDetail> {
    if let Some(generation) = request.generation() {
        // First, since the built-in engine would refuse it too.
        preparer.check_biases(generation)?;
        refuse_unsupported(request, generation, &preparer.reader)?;
    }
    let prepared = preparer.generation(request, scope)?;
    // A begun answer goes on from our own tokens, as a raw prompt does.
    let chat = request.chat().filter(|chat| !chat.is_begun);
    let (body, prefixes) = (body(chat, &prepared.job, &preparer.reader.format)?, prepared.prefixes.clone());
    let prompt_tokens = prepared.prompt_tokens;
    Ok(prepared.map(|GenerationJob { mut echoes, reply, generation, most_output, cache_scope, .. }| {
        let (echo, has_stops) = (echoes.pop(), !generation.stop.is_empty());
        Job::new(RuntimeJob {
            body,
            reply,
            echo,
            has_stops,
            prompt_tokens,
            prefixes,
            most_output,
            cache_scope,
        })
    }))
}

fn refuse_unsupported(
    request: &Request,
    generation: &Generation,
    reader: &PromptReader,
) -> Result<(), ErrorDetail> {
    let no_chat = Chat::default();
    let Chat { messages, options: chat, .. } = request.chat().unwrap_or(&no_chat);
    let format = &reader.format;
    let has_calls = !chat.tools.is_empty() || messages.iter().any(|message| !message.tool_calls.is_empty());
    let (param, problem) = if generation.answers > 1 {
        ("n", "gives one answer to a request; ask once for each")
    } else if request.answers() > 1 {
        ("prompt", "takes one prompt in a request; ask once for each")
    } else if generation.max_tokens == Some(0) {
        ("max_tokens", "always writes a token; ask for one")
    } else if generation.top_logprobs.is_some() {
        ("logprobs", "does not pass on log-probabilities; leave them out")
    } else if has_calls && format.tool_mode() != "native" {
        (
            "tools",
            "would drop tools, since this model's template has no calls that it can read; set a `chat_template_file`",
        )
    } else if !chat.text_grammars.is_empty() {
        ("tools", "cannot hold a custom tool to a grammar; leave out its `format`")
    } else if !chat.tools.is_empty() && chat.json_schema.is_some() {
        ("response_format", "cannot hold an answer to a schema while there are tools; give one or the other")
    } else if !messages.is_empty() && format.has_own_budget(chat)? {
        ("reasoning_effort", "has one `reasoning_budget` for all requests; give `none`, or leave it out")
    } else if any_text(&json!([messages, chat]), &|text| reader.spells_control_token(text)) {
        ("messages", "would take a control token's spelling in the text for that token; take it out")
    } else {
        return Ok(());
    };
    let message =
        format!("this model runs on an external runtime, which {problem}, or use the built-in engine");
    Err(ErrorDetail::invalid(message).with_param(param).with_code("unsupported_by_runtime"))
}

fn any_text(value: &Value, test: &impl Fn(&str) -> bool) -> bool {
    match value {
        Value::String(text) => test(text),
        Value::Array(items) => items.iter().any(|item| any_text(item, test)),
        Value::Object(fields) => fields.iter().any(|(name, field)| test(name) || any_text(field, test)),
        _ => false,
    }
}

fn body(chat: Option<&Chat>, job: &GenerationJob, format: &ChatFormat) -> Result<Value, ErrorDetail> {
    let mut body = json!(job.generation.sampling);
    body["stop"] = json!(job.generation.stop);
    body["max_tokens"] = job.most_output.into();
    body["stream"] = json!(true);
    body["stream_options"] = json!({"include_usage": true});
    let Some(Chat { messages, options: chat, .. }) = chat else {
        body["prompt"] = json!(job.prompts[0].ending());
        return Ok(body);
    };
    body["messages"] = json!(format.adapt(with_schema_shown(messages, chat), &[]));
    body["chat_template_kwargs"] = format.template_variables(chat)?.into();
    // A runtime knows no choice by name, and ignores one in silence.
    let is_allowed =
        |tool: &&Tool| chat.allowed_tools.as_ref().is_none_or(|names| names.contains(&tool.function.name));
    let tools = Vec::from_iter(chat.tools.iter().filter(is_allowed));
    // With `none` it would show the tools, and give a call as text.
    if !tools.is_empty() && chat.tool_choice != ToolChoice::None {
        body["tools"] = json!(tools);
        body["tool_choice"] = json!(chat.tool_choice);
        body["parallel_tool_calls"] = json!(chat.parallel_tool_calls);
    }
    if let Some(schema) = &chat.json_schema {
        body["response_format"] =
            json!({"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}});
    }
    Ok(body)
}

#[cfg(test)]
mod tests {
    use numaserve_llama::Model;
    use numaserve_models::ModelSource;
    use numaserve_protocol::Text;

    use super::*;
    use crate::cache::{Catalog, Identity};

    #[test]
    fn an_invalid_request_is_refused_as_such_before_what_a_runtime_lacks() {
        let path = "HuggingFaceTB/SmolLM2-135M-Instruct".parse::<ModelSource>().unwrap().resolve().unwrap();
        let model = Model::load_vocabulary(&path).unwrap();
        let format = ChatFormat::new(&model, &Default::default()).unwrap();
        let reader = PromptReader::new(model.into(), format, 512);
        let catalog = Catalog::new(Identity::named(""), None).unwrap();
        let preparer = Preparer::new(reader, catalog, Default::default(), Err("it has none"));
        let mut generation = Generation { answers: 2, ..Generation::default() };
        generation.sampling.logit_bias.insert("999999".into(), 1.0);
        let request = Request::Complete(vec![Text::String("a".into())], generation);
        assert_eq!(prepare(&preparer, &request, "").unwrap_err().param.unwrap(), "logit_bias");
    }
}

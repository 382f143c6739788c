//! Real templates and vocabularies for the unit tests.

use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};

use numaserve_llama::Model;
use numaserve_models::ModelSource;
use numaserve_protocol::{ChatSpec, Message};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::format::ChatFormat;

pub(crate) const QWEN_3_5: &str = "Qwen3.5-4B";
pub(crate) const QWEN_3: &str = "Qwen-Qwen3-0.6B";
pub(crate) const GPT_OSS: &str = "openai-gpt-oss-120b";
pub(crate) const GEMMA_4: &str = "google-gemma-4-31B-it";
pub(crate) const PHI_3_5: &str = "microsoft-Phi-3.5-mini-instruct";

pub(crate) static SMALL: LazyLock<Arc<Model>> = LazyLock::new(|| {
    let path = "HuggingFaceTB/SmolLM2-135M-Instruct".parse::<ModelSource>().unwrap().resolve().unwrap();
    Model::load_vocabulary(&path).unwrap().into()
});

pub(crate) fn unpacked(name: &str) -> PathBuf {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../target/llama-cpp-models").join(name);
    assert!(path.exists(), "{} is missing: `make test` fetches it", path.display());
    path
}

pub(crate) fn format_on(model: &Model, template: &str) -> Result<ChatFormat, String> {
    let template = std::fs::read_to_string(unpacked(&format!("templates/{template}.jinja"))).ok();
    ChatFormat::new(model, &ChatSpec { template, ..ChatSpec::default() })
}

pub(crate) fn typed<T: DeserializeOwned>(json: Value) -> T {
    serde_json::from_value(json).unwrap()
}

/// That many exchanges, a last question, and that many rounds of a call and its result.
pub(crate) fn long_conversation(exchanges: usize, rounds: usize) -> Vec<Message> {
    let exchange = |n| {
        [
            json!({"role": "user", "content": format!("q{n}")}),
            json!({"role": "assistant", "content": format!("a{n}")}),
        ]
    };
    let round = |n| {
        let call = json!({"id": format!("call{n:05}"), "function": {"name": "f", "arguments": "{}"}});
        [
            json!({"role": "assistant", "reasoning_content": format!("t{n}"), "tool_calls": [call]}),
            json!({"role": "tool", "tool_call_id": call["id"], "content": format!("r{n}, of the last question")}),
        ]
    };
    let [system, question] = [("system", "Be brief."), ("user", "the last question")]
        .map(|(role, text)| json!({"role": role, "content": text}));
    let earlier = [system].into_iter().chain((0..exchanges).flat_map(exchange));
    typed(earlier.chain([question]).chain((0..rounds).flat_map(round)).collect())
}

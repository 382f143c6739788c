//! The steps that sentence-transformers puts around an encoder, which are no part of its config.

use std::path::Path;

use serde::Deserialize;
use serde_json::{Map, Value as Json};

use super::architecture::{Architecture, Task, require};
use super::vocabulary::LOWERCASE_KEY;
use crate::error::{ModelError, Result};
use crate::gguf::{Metadata, Value};
use crate::json;

pub const MODULES: &str = "modules.json";
pub const POOLING: &str = "1_Pooling/config.json";
const INPUT_SETTINGS: &str = "sentence_bert_config.json";
const PROMPTS: &str = "config_sentence_transformers.json";
pub const FILES: [&str; 4] = [MODULES, POOLING, INPUT_SETTINGS, PROMPTS];

/// Where sentence-transformers cuts a text. The context length cannot say it: it sizes the table of positions.
const LONGEST_INPUT_KEY: &str = "numaserve.max_seq_length";

/// The discriminants are llama.cpp's.
enum Pooling {
    Mean = 1,
    First = 2,
    Last = 3,
    Rank = 4,
}

#[derive(Deserialize)]
struct Module {
    path: String,
    r#type: String,
}

/// `metadata` must hold the tokenizer already.
pub fn describe(folder: &Path, architecture: &Architecture, metadata: &mut Metadata) -> Result<()> {
    let pooling = match architecture.task {
        Task::Generation => return Ok(()),
        Task::Embedding => embedding_pooling(folder)?,
        Task::Ranking => {
            check_modules(folder, &[("Transformer", "")])?;
            Pooling::Rank
        }
    };
    metadata.set(architecture.key("pooling_type"), Value::U32(pooling as u32));

    let input: Json = json::read_or_default(&folder.join(INPUT_SETTINGS))?;
    require(
        input["do_lower_case"] != true || metadata.get(LOWERCASE_KEY) == Some(&Value::Bool(true)),
        "it lowers the case of text before a tokenizer that keeps it",
    )?;
    if let Some(length) = input["max_seq_length"].as_u64().and_then(|length| length.try_into().ok()) {
        metadata.set(LONGEST_INPUT_KEY, Value::U32(length));
    }
    let prompts: Json = json::read_or_default(&folder.join(PROMPTS))?;
    let prompt = prompts["default_prompt_name"].as_str().and_then(|name| prompts["prompts"][name].as_str());
    require(prompt.is_none_or(str::is_empty), "it puts a default prompt before every text")
}

fn embedding_pooling(folder: &Path) -> Result<Pooling> {
    // Normalizing changes no direction, and is left to whoever serves the model.
    let known = [("Transformer", ""), ("Pooling", "1_Pooling"), ("Normalize", "2_Normalize")];
    match check_modules(folder, &known)? {
        // What sentence-transformers does with a bare encoder.
        0 => return Ok(Pooling::Mean),
        1 => return Err(ModelError::unsupported(format!("its {MODULES} has no Pooling module"))),
        _ => require(folder.join(POOLING).exists(), &format!("it has no {POOLING}"))?,
    }
    match &pooling_modes(&json::read(&folder.join(POOLING))?)[..] {
        ["mean" | "mean_tokens"] => Ok(Pooling::Mean),
        ["cls" | "cls_token"] => Ok(Pooling::First),
        ["lasttoken"] => Ok(Pooling::Last),
        [] => Err(ModelError::unsupported(format!("its {POOLING} names no pooling"))),
        modes => Err(ModelError::unsupported(format!(
            "its pooling is {}, and only one of mean, cls and lasttoken can be reproduced",
            modes.join(" with ")
        ))),
    }
}

/// Gives the number of modules, which must be the first of `known`, each in its usual folder.
fn check_modules(folder: &Path, known: &[(&str, &str)]) -> Result<usize> {
    let modules: Vec<Module> = json::read_or_default(&folder.join(MODULES))?;
    for (index, Module { path, r#type }) in modules.iter().enumerate() {
        // The classes keep their names, but move about in the package from version to version.
        let class = r#type.strip_prefix("sentence_transformers.").and_then(|rest| rest.rsplit('.').next());
        let class = class.unwrap_or(r#type);
        require(
            known.get(index) == Some(&(class, path.as_str())),
            &format!("its {MODULES} has a {class} module in `{path}`, which llama.cpp cannot reproduce"),
        )?;
    }
    Ok(modules.len())
}

/// Newer files name their modes, and older ones have a flag for each.
fn pooling_modes(settings: &Map<String, Json>) -> Vec<&str> {
    match settings.get("pooling_mode") {
        Some(Json::String(mode)) => vec![mode],
        Some(Json::Array(modes)) => modes.iter().filter_map(Json::as_str).collect(),
        _ => {
            let set = settings.iter().filter(|(_, flag)| **flag == true);
            set.filter_map(|(key, _)| key.strip_prefix("pooling_mode_")).collect()
        }
    }
}

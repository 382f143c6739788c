//! The chat template.

use std::path::Path;

use serde_json::Value as Json;

use super::CHAT_TEMPLATE;
use crate::error::Result;
use crate::gguf::{Metadata, Value};
use crate::json;

const KEY: &str = "tokenizer.chat_template";

/// A file of its own wins over the settings, which hold one template or a list of named ones.
pub fn describe(folder: &Path, settings: &Json, metadata: &mut Metadata) -> Result<()> {
    let mut add = |name: &str, template: &str| {
        let key = if name == "default" { KEY.to_owned() } else { format!("{KEY}.{name}") };
        metadata.set(key, Value::Text(template.to_owned()));
    };
    let (file, inline) = (folder.join(CHAT_TEMPLATE), &settings["chat_template"]);
    if file.exists() {
        add("default", &json::read_text(&file)?);
    } else if let Some(template) = inline.as_str() {
        add("default", template);
    } else {
        let named = inline.as_array().into_iter().flatten();
        for (name, template) in
            named.filter_map(|entry| entry["name"].as_str().zip(entry["template"].as_str()))
        {
            add(name, template);
        }
    }
    Ok(())
}

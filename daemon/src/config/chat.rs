//! A model's chat template, and how it reasons.

use std::io::Read;
use std::path::Path;

use numaserve_protocol::{ChatSpec, Reasoning};

use super::ConfigError;
use super::file::ModelTable;

/// A worker gets the template in a command-line argument, which Linux limits to 128 KiB.
const MOST_TEMPLATE_BYTES: usize = 64 << 10;

pub(super) fn resolve(table: &ModelTable) -> Result<ChatSpec, ConfigError> {
    let read = |path: &Path| read_template(path).map_err(|error| ConfigError::Template(path.into(), error));
    Ok(ChatSpec {
        template: table.chat_template_file.as_deref().map(read).transpose()?,
        reasoning: Reasoning {
            reasoning_effort: table.reasoning_effort,
            reasoning_budget: table.reasoning_budget,
            chat_template_kwargs: table.chat_template_kwargs.clone(),
        },
    })
}

fn read_template(path: &Path) -> std::io::Result<String> {
    let text = std::io::read_to_string(std::fs::File::open(path)?.take(MOST_TEMPLATE_BYTES as u64 + 1))?;
    if text.len() > MOST_TEMPLATE_BYTES {
        Err(std::io::Error::other(format!("it is over the limit of {} KiB", MOST_TEMPLATE_BYTES >> 10)))
    } else if !text.contains("messages") {
        Err(std::io::Error::other("it is not a Jinja template that uses `messages`"))
    } else {
        Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n"))
    }
}

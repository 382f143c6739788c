//! How a model draws its tokens where a request does not say.

use numaserve_protocol::Sampling;

use super::ConfigError;
use super::file::ModelTable;

pub(super) fn resolve(table: &ModelTable) -> Result<Sampling, ConfigError> {
    let within = |key, value: Option<f32>, range: std::ops::RangeInclusive<f32>| match value {
        Some(value) if !range.contains(&value) => {
            Err(ConfigError::OutOfRange { key, least: *range.start(), most: *range.end() })
        }
        value => Ok(value),
    };
    Ok(Sampling {
        temperature: within("temperature", table.temperature, Sampling::TEMPERATURES)?,
        top_k: table.top_k,
        top_p: within("top_p", table.top_p, Sampling::PROBABILITIES)?,
        min_p: within("min_p", table.min_p, Sampling::PROBABILITIES)?,
        repeat_penalty: within("repeat_penalty", table.repeat_penalty, Sampling::REPEAT_PENALTIES)?,
        frequency_penalty: within("frequency_penalty", table.frequency_penalty, Sampling::PENALTIES)?,
        presence_penalty: within("presence_penalty", table.presence_penalty, Sampling::PENALTIES)?,
        ..Sampling::default()
    })
}

//! How tokens are drawn, and where an answer stops. Every dialect takes the same sampling fields.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;

use numaserve_protocol::Sampling;
use serde_json::value::RawValue;

use super::fields::Fields;
use crate::error::ApiError;

const MOST_BIASES: usize = 1 << 16;
const MOST_STOPS: usize = 16;
const MOST_STOP_BYTES: usize = 256;

pub(super) fn sampling(fields: &mut Fields) -> Result<Sampling, ApiError> {
    const BIASES: &str = "an object that maps token ids to numbers from -100 to 100";
    let logit_bias: BTreeMap<String, f32> = fields.take("logit_bias", BIASES)?.unwrap_or_default();
    fields.limit("logit_bias", logit_bias.len(), "entries", MOST_BIASES)?;
    if logit_bias.iter().any(|(id, bias)| id.parse::<u32>().is_err() || bias.abs() > 100.0) {
        return Err(fields.invalid("logit_bias", format_args!("must be {BIASES}")));
    }
    Ok(Sampling {
        temperature: fields.number("temperature", 0.0..=2.0)?,
        // Other servers' clients turn it off with -1.
        top_k: fields.take::<i64>("top_k", "a whole number")?.map(|count| count.try_into().unwrap_or(0)),
        top_p: fields.number("top_p", 0.0..=1.0)?,
        min_p: fields.number("min_p", 0.0..=1.0)?,
        repeat_penalty: fields.number("repeat_penalty", 0.1..=10.0)?,
        seed: fields.take("seed", "a whole number of at most 64 bits")?,
        frequency_penalty: fields.number("frequency_penalty", -2.0..=2.0)?.unwrap_or(0.0),
        presence_penalty: fields.number("presence_penalty", -2.0..=2.0)?.unwrap_or(0.0),
        logit_bias,
        ignore_eos: fields.flag("ignore_eos")?,
    })
}

pub(super) fn max_tokens(fields: &mut Fields, name: &str) -> Result<Option<usize>, ApiError> {
    Ok(fields.take(name, "a whole number of at least 1")?.map(NonZeroUsize::get))
}

pub(super) fn stops(fields: &mut Fields, name: &str) -> Result<Vec<String>, ApiError> {
    let expected =
        format!("a string, or a list of at most {MOST_STOPS}, each of 1 to {MOST_STOP_BYTES} bytes");
    let Some(value) = fields.take::<&RawValue>(name, &expected)? else { return Ok(Vec::new()) };
    let stops = serde_json::from_str(value.get())
        .map(|stop| vec![stop])
        .or_else(|_| serde_json::from_str(value.get()));
    let fit = |stops: &Vec<String>| {
        stops.len() <= MOST_STOPS && stops.iter().all(|stop| (1..=MOST_STOP_BYTES).contains(&stop.len()))
    };
    stops.ok().filter(fit).ok_or_else(|| fields.invalid(name, format_args!("must be {expected}")))
}

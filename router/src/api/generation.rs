//! How tokens are drawn, and where an answer stops. Every dialect takes the same fields, in any server's spelling.

use std::collections::BTreeMap;

use numaserve_protocol::{Generation, Sampling};
use serde_json::value::RawValue;

use super::fields::Fields;
use crate::error::ApiError;

const MOST_BIASES: usize = 1 << 16;
const MOST_STOPS: usize = 64;
const MOST_STOP_BYTES: usize = 256;

/// Of those that are given, the first counts.
const TOKEN_LIMITS: [&str; 6] = [
    "max_completion_tokens",
    "max_output_tokens",
    "max_tokens",
    "n_predict",
    "num_predict",
    "max_new_tokens",
];

/// An answer may be limited to no fewer than `fewest_tokens`.
pub(super) fn read(fields: &mut Fields, fewest_tokens: usize) -> Result<Generation, ApiError> {
    let mut generation = Generation { sampling: sampling(fields)?, ..Generation::default() };
    read_endings(fields, fewest_tokens, &mut generation).map(|()| generation)
}

/// Adds stop strings, and a token limit if `generation` has none.
pub(super) fn read_endings(
    fields: &mut Fields,
    fewest_tokens: usize,
    generation: &mut Generation,
) -> Result<(), ApiError> {
    for name in TOKEN_LIMITS {
        generation.max_tokens = generation.max_tokens.or(token_limit(fields, name, fewest_tokens)?);
    }
    generation.stop.extend([stops(fields, "stop")?, stops(fields, "stop_sequences")?].concat());
    Ok(())
}

fn sampling(fields: &mut Fields) -> Result<Sampling, ApiError> {
    const BIASES: &str = "an object that maps token ids to numbers from -100 to 100";
    let logit_bias: BTreeMap<String, f32> = fields.take("logit_bias", BIASES)?.unwrap_or_default();
    fields.limit("logit_bias", logit_bias.len(), "entries", MOST_BIASES)?;
    if logit_bias.iter().any(|(id, bias)| id.parse::<u32>().is_err() || bias.abs() > 100.0) {
        return Err(fields.invalid("logit_bias", format_args!("must be {BIASES}")));
    }
    Ok(Sampling {
        temperature: fields.number("temperature", Sampling::TEMPERATURES)?,
        // Other servers' clients turn it off with -1.
        top_k: fields.take::<i64>("top_k", "a whole number")?.map(|count| count.try_into().unwrap_or(0)),
        top_p: fields.number("top_p", Sampling::PROBABILITIES)?,
        min_p: fields.number("min_p", Sampling::PROBABILITIES)?,
        repeat_penalty: fields
            .number("repeat_penalty", Sampling::REPEAT_PENALTIES)?
            .or(fields.number("repetition_penalty", Sampling::REPEAT_PENALTIES)?),
        seed: fields.take("seed", "a whole number of at most 64 bits")?,
        frequency_penalty: fields.number("frequency_penalty", Sampling::PENALTIES)?,
        presence_penalty: fields.number("presence_penalty", Sampling::PENALTIES)?,
        logit_bias,
        ignore_eos: fields.flag("ignore_eos")?,
    })
}

fn token_limit(fields: &mut Fields, name: &str, fewest: usize) -> Result<Option<usize>, ApiError> {
    // To other servers' clients these mean no limit, and the end of the context.
    ["-1", "-2"].iter().for_each(|none| fields.ignore_if(name, none));
    let expected = format!("a whole number of at least {fewest}");
    match fields.take(name, &expected)? {
        Some(limit) if limit < fewest => {
            Err(fields.invalid(name, format_args!("must be {expected}, not {limit}")))
        }
        limit => Ok(limit),
    }
}

fn stops(fields: &mut Fields, name: &str) -> Result<Vec<String>, ApiError> {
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

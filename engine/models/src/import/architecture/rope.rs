//! Rotary position embeddings and their scaling.

use std::f32::consts::TAU;

use serde::Deserialize;
use serde_json::Value as Json;

use super::{Architecture, Tensor, parse, require};
use crate::error::{ModelError, Result};
use crate::gguf::Value;

#[derive(Deserialize)]
struct Linear {
    factor: f32,
}

#[derive(Deserialize)]
struct Llama3 {
    factor: f32,
    low_freq_factor: f32,
    high_freq_factor: f32,
    original_max_position_embeddings: f32,
}

pub fn describe(config: &Json, head_size: u32, architecture: &mut Architecture) -> Result<()> {
    // Version 5 of `transformers` moved all of these settings into `rope_parameters`.
    let scaling = or(&config["rope_scaling"], &config["rope_parameters"]);
    let setting = |key| or(or(&scaling[key], &config["rope_parameters"][key]), &config[key]);
    let base = parse::<Option<f32>>(setting("rope_theta"))?.unwrap_or(10_000.0);
    require(base > 0.0, "its rope_theta is not positive")?;
    require(
        setting("partial_rotary_factor").as_f64().is_none_or(|share| share == 1.0),
        "it rotates only part of each head",
    )?;
    require(config["rope_interleaved"] != true, "it has interleaved rope")?;
    architecture.set("rope.dimension_count", Value::U32(head_size));
    architecture.set("rope.freq_base", Value::F32(base));
    let unscaled = scaling.is_null()
        || scaling.as_object().is_some_and(|keys| keys.keys().all(|key| key == "rope_theta"));
    match or(&scaling["rope_type"], &scaling["type"]).as_str() {
        None if unscaled => {}
        Some("default") => {}
        Some("linear") => {
            let Linear { factor } = parse(scaling)?;
            require(factor > 0.0, "its rope factor is not positive")?;
            architecture.set("rope.scaling.type", Value::Text("linear".to_owned()));
            architecture.set("rope.scaling.factor", Value::F32(factor));
        }
        Some("llama3") => {
            let divisors = parse::<Llama3>(scaling)?.divisors(base, head_size);
            require(divisors.iter().all(|divisor| divisor.is_normal()), "its rope factors make no sense")?;
            architecture.tensors.push(Tensor::computed("rope_freqs.weight", divisors));
        }
        other => {
            return Err(ModelError::unsupported(format!(
                "its rope scaling is {}",
                other.unwrap_or("not named")
            )));
        }
    }
    Ok(())
}

fn or<'a>(first: &'a Json, second: &'a Json) -> &'a Json {
    if first.is_null() { second } else { first }
}

impl Llama3 {
    /// What each frequency is divided by: 1 if it turned often in the original context, `factor` if seldom.
    fn divisors(&self, base: f32, head_size: u32) -> Vec<f32> {
        let divisor = |index: u32| {
            let frequency = base.powf(-(index as f32) / head_size as f32);
            let turns = self.original_max_position_embeddings * frequency / TAU;
            let kept = ((turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor))
                .clamp(0.0, 1.0);
            1.0 / (kept + (1.0 - kept) / self.factor)
        };
        (0..head_size).step_by(2).map(divisor).collect()
    }
}

//! The settings that are one of a few words, in any letter case.

use clap::ValueEnum;
use numaserve_protocol::{KernelChoice, KvCache, Speculation, TokenIds};
use serde::de::Error;
use serde::{Deserialize, Deserializer};

fn one_of<'de, D: Deserializer<'de>, T: Copy>(
    input: D,
    what: &str,
    choices: &[(impl AsRef<str>, T)],
) -> Result<Option<T>, D::Error> {
    let given = String::deserialize(input)?;
    if let Some((_, value)) = choices.iter().find(|(name, _)| name.as_ref().eq_ignore_ascii_case(&given)) {
        return Ok(Some(*value));
    }
    let mut names = Vec::from_iter(choices.iter().map(|(name, _)| format!("{:?}", name.as_ref())));
    let last = names.pop().unwrap_or_default();
    Err(D::Error::custom(format!("unknown {what} {given:?}; use {} or {last}", names.join(", "))))
}

/// The words of a setting that is a flag too.
fn flag_values<T: ValueEnum + Copy>() -> Vec<(String, T)> {
    let named = |value: &T| Some((value.to_possible_value()?.get_name().into(), *value));
    T::value_variants().iter().filter_map(named).collect()
}

pub fn kernels<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Kernels>, D::Error> {
    one_of(input, "kernels", &flag_values())
}

pub fn log_format<'de, D: Deserializer<'de>>(input: D) -> Result<Option<LogFormat>, D::Error> {
    one_of(input, "log format", &flag_values())
}

pub fn placement<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Placement>, D::Error> {
    one_of(input, "placement", &[("warn", Placement::Warn), ("strict", Placement::Strict)])
}

pub fn kv_cache<'de, D: Deserializer<'de>>(input: D) -> Result<Option<KvCache>, D::Error> {
    use KvCache::*;
    one_of(input, "KV cache", &[F16, Q8_0, Q4_0, Turbo2, Turbo3, Turbo4].map(|kind| (kind.name(), kind)))
}

/// The inner `None` is "off".
pub fn speculation<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Option<Speculation>>, D::Error> {
    let [ngram, draft, mtp] = [Speculation::Ngram, Speculation::Draft, Speculation::Mtp].map(Some);
    one_of(input, "speculation", &[("off", None), ("ngram", ngram), ("draft", draft), ("mtp", mtp)])
}

pub fn token_ids<'de, D: Deserializer<'de>>(input: D) -> Result<Option<TokenIds>, D::Error> {
    one_of(input, "token ids", &[TokenIds::Cl100k, TokenIds::Model].map(|ids| (ids.name(), ids)))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Kernels {
    /// The fastest of our kernels that this CPU can run
    Auto,
    /// Our AVX2 kernels, even where AVX-512 is there
    Avx2,
    /// llama.cpp's own code, for comparison
    Off,
}

impl From<Kernels> for KernelChoice {
    fn from(kernels: Kernels) -> Self {
        match kernels {
            Kernels::Auto => Self::Auto,
            Kernels::Avx2 => Self::Avx2,
            Kernels::Off => Self::Off,
        }
    }
}

/// What becomes of a replica that is not where it should be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Placement {
    Warn,
    Strict,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum)]
pub enum LogFormat {
    #[default]
    Text,
    Json,
    Journald,
}

/// Which binding to leave out. Only `bench sweep` sets this, to measure what binding gains.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Unbind {
    Memory,
    All,
}

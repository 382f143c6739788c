//! The settings that are one of a few words, in any letter case.

use clap::ValueEnum;
use numaserve_protocol::{KernelChoice, KvCache, Speculation, TokenIds};
use serde::{Deserialize, Deserializer};

fn named<T: ValueEnum>(what: &str, name: &str) -> Result<T, String> {
    T::from_str(name, true).map_err(|_| {
        let values = T::value_variants().iter().filter_map(T::to_possible_value);
        let mut names = Vec::from_iter(values.map(|value| format!("{:?}", value.get_name())));
        let last = names.pop().unwrap_or_default();
        format!("unknown {what} {name:?}; use {} or {last}", names.join(", "))
    })
}

macro_rules! read_by_name {
    ($($setting:ty: $what:literal),*) => {$(
        impl<'de> Deserialize<'de> for $setting {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                named($what, &String::deserialize(deserializer)?).map_err(serde::de::Error::custom)
            }
        }
    )*};
}
read_by_name!(Kernels: "kernels", Placement: "placement", LogFormat: "log format", KvCacheName: "KV cache", SpeculationName: "speculation", TokenIdsName: "token ids");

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
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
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

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum KvCacheName {
    F16,
    #[value(name = "q8_0")]
    Q8_0,
    #[value(name = "q4_0")]
    Q4_0,
    Turbo2,
    Turbo3,
    Turbo4,
}

impl From<KvCacheName> for KvCache {
    fn from(name: KvCacheName) -> Self {
        match name {
            KvCacheName::F16 => Self::F16,
            KvCacheName::Q8_0 => Self::Q8_0,
            KvCacheName::Q4_0 => Self::Q4_0,
            KvCacheName::Turbo2 => Self::Turbo2,
            KvCacheName::Turbo3 => Self::Turbo3,
            KvCacheName::Turbo4 => Self::Turbo4,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum SpeculationName {
    Off,
    Ngram,
    Draft,
    Mtp,
}

impl From<SpeculationName> for Option<Speculation> {
    fn from(name: SpeculationName) -> Self {
        match name {
            SpeculationName::Off => None,
            SpeculationName::Ngram => Some(Speculation::Ngram),
            SpeculationName::Draft => Some(Speculation::Draft),
            SpeculationName::Mtp => Some(Speculation::Mtp),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum TokenIdsName {
    Cl100k,
    Model,
}

impl From<TokenIdsName> for TokenIds {
    fn from(name: TokenIdsName) -> Self {
        match name {
            TokenIdsName::Cl100k => Self::Cl100k,
            TokenIdsName::Model => Self::Model,
        }
    }
}

/// How much of its binding a replica goes without. Only a sweep asks for this, to measure what binding is worth.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Unbind {
    Memory,
    All,
}

//! How a model is computed: by whom, with what cache, and with what drafts.

use std::ops::RangeInclusive;

use numaserve_models::ModelSource;
use numaserve_protocol::{Adapter, EngineSpec, KernelChoice, KvCache, Runtime, Speculation};

use super::file::ModelTable;
use super::{ConfigError, Kernels, ModelFlags};

const BATCH_TOKENS: RangeInclusive<usize> = 64..=8192;
const DRAFT_TOKENS: RangeInclusive<usize> = 1..=32;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct EngineConfig {
    /// Without the files that must be fetched.
    pub spec: EngineSpec,
    pub draft_model: Option<ModelSource>,
}

impl EngineConfig {
    pub(super) fn of(table: &ModelTable, flags: &ModelFlags) -> Result<Self, ConfigError> {
        let draft_model =
            table.draft_model.as_deref().map(str::parse).transpose()?.map(ModelSource::for_drafts);
        let implied = Some(if draft_model.is_some() { Speculation::Draft } else { Speculation::Auto });
        let runtime = flags.runtime.clone().or(table.runtime.clone());
        let is_word =
            |word| table.projector.as_ref().is_some_and(|path| path.as_os_str().eq_ignore_ascii_case(word));
        let is_auto = table.projector.is_none() || is_word("auto");
        let mut spec = EngineSpec {
            projector: table.projector.clone().filter(|_| !is_auto && !is_word("none")),
            is_projector_a_guess: is_auto && runtime.is_none(),
            kernels: flags.kernels.or(table.kernels).unwrap_or(Kernels::Auto).into(),
            kv_cache: table.kv_cache.unwrap_or(KvCache::F16),
            batch_tokens: table.batch_tokens,
            speculation: table.speculation.unwrap_or(implied).filter(|_| !flags.no_speculation),
            draft_tokens: table.draft_tokens,
            adapter: table.lora.clone().map(|file| Adapter { file, scale: table.lora_scale.unwrap_or(1.0) }),
            runtime: runtime.map(|program| Runtime {
                program,
                arguments: table.runtime_arguments.clone(),
                running: None,
            }),
            ..EngineSpec::default()
        };
        let is_built_in = spec.runtime.is_none();
        // Only our own kernels check a draft without changing the answer.
        let is_exact = is_built_in && spec.kernels != KernelChoice::Off;
        spec.speculation.take_if(|chosen| *chosen == Speculation::Auto && !is_exact);
        let is_turbo = matches!(spec.kv_cache, KvCache::Turbo2 | KvCache::Turbo3 | KvCache::Turbo4);
        let problem = match (spec.speculation, &draft_model) {
            (Some(Speculation::Draft), None) => "`speculation = \"draft\"` needs a `draft_model`",
            (None | Some(Speculation::Auto | Speculation::Ngram), Some(_)) => {
                "a `draft_model` needs `speculation` to be \"draft\" or \"mtp\""
            }
            (None, _) if spec.draft_tokens.is_some() => "`draft_tokens` needs `speculation`",
            _ if spec.draft_tokens.is_some_and(|tokens| !DRAFT_TOKENS.contains(&tokens)) => {
                "`draft_tokens` runs from 1 to 32"
            }
            _ if !BATCH_TOKENS.contains(&spec.least_batch()) => "`batch_tokens` runs from 64 to 8192",
            _ if is_built_in && is_turbo => {
                "the turbo types of `kv_cache` need a `runtime` that has them; the built-in engine has \"q8_0\" and \"q4_0\""
            }
            _ if is_built_in && !table.runtime_arguments.is_empty() => {
                "`runtime_arguments` needs a `runtime`"
            }
            _ if !is_built_in && spec.kernels != KernelChoice::Auto => {
                "`kernels` is for the built-in engine; leave it or `runtime` out"
            }
            _ if !is_built_in && spec.projector.is_some() => {
                "`projector` is for the built-in engine; leave it or `runtime` out"
            }
            _ if !is_built_in && spec.adapter.is_some() => {
                "`lora` is for the built-in engine; give a `runtime` its adapter in `runtime_arguments`"
            }
            _ if table.lora_scale.is_some_and(|scale| spec.adapter.is_none() || !scale.is_finite()) => {
                "`lora_scale` is a number, and needs a `lora`"
            }
            _ => return Ok(Self { spec, draft_model }),
        };
        Err(ConfigError::Settings(problem))
    }
}

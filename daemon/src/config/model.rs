//! One model's settings.

use std::collections::HashSet;
use std::num::NonZeroUsize;
use std::path::Path;
use std::time::Duration;

use numaserve_models::ModelSource;
use numaserve_protocol::{ChatSpec, KernelChoice, RequestDefaults};

use super::file::ModelTable;
use super::{ConfigError, EngineConfig, ModelFlags};

#[derive(Clone)]
pub struct ModelConfig {
    pub source: ModelSource,
    /// Its id in the API, and then any other name that it answers to. No other model has one of them.
    pub names: Vec<String>,
    pub engine: EngineConfig,
    pub overrides: Overrides,
    pub chat: ChatSpec,
    pub defaults: RequestDefaults,
    pub keeping: Keeping,
    /// It was found in the `models_folder`, and is left out if it cannot be served.
    pub is_optional: bool,
}

/// How long a model stays in memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Keeping {
    #[default]
    UntilRoomIsNeeded,
    Always,
    UntilIdleFor(Duration),
}

/// The settings that the user fixed, which the plan would otherwise choose.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Overrides {
    pub replicas: Option<NonZeroUsize>,
    pub context: Option<NonZeroUsize>,
    pub prompt_cache_bytes: Option<u64>,
    pub nodes: Option<Vec<usize>>,
    pub cpus: Option<Vec<usize>>,
    /// For decode, and for prefill too unless that has its own.
    pub threads: Option<NonZeroUsize>,
    pub prefill_threads: Option<NonZeroUsize>,
    pub never_lends: bool,
    pub never_splits: bool,
}

impl Overrides {
    pub(super) fn of(table: &ModelTable, flags: &ModelFlags) -> Self {
        Self {
            replicas: flags.replicas.or(table.replicas),
            context: flags.context.or(table.context),
            prompt_cache_bytes: flags
                .prompt_cache_mib
                .or(table.prompt_cache_mib)
                .map(|mib| u64::from(mib) << 20),
            nodes: table.nodes.as_ref().map(|nodes| nodes.0.clone()),
            cpus: table.cpus.as_ref().map(|cpus| cpus.0.clone()),
            threads: table.threads,
            prefill_threads: table.prefill_threads,
            never_lends: table.lend == Some(false),
            never_splits: table.split == Some(false),
        }
    }

    pub fn is_pinned(&self) -> bool {
        self.nodes.is_some() || self.cpus.is_some()
    }

    /// How many cores the threads that it names take.
    pub fn cores(&self) -> Option<usize> {
        self.threads.max(self.prefill_threads).map(usize::from)
    }
}

impl ModelConfig {
    /// Whether workers that were started for one serve for the other.
    pub fn runs_as(&self, other: &Self) -> bool {
        (&self.source, &self.engine, &self.overrides, &self.chat, &self.defaults)
            == (&other.source, &other.engine, &other.overrides, &other.chat, &other.defaults)
    }

    pub fn is_called(&self, name: &str) -> bool {
        self.names.iter().any(|own| own.eq_ignore_ascii_case(name))
    }

    pub(super) fn resolve_all(
        tables: Vec<ModelTable>,
        folder: Option<&Path>,
        flags: &ModelFlags,
    ) -> Result<Vec<Self>, ConfigError> {
        let mut models = Vec::<Self>::new();
        for table in tables {
            let model =
                Self::of(table.source.as_deref().ok_or(ConfigError::NoModel)?.parse()?, table, flags)?;
            if model.names.iter().any(|name| name.trim().is_empty()) {
                return Err(ConfigError::BlankName);
            } else if let Some(name) =
                model.names.iter().find(|name| models.iter().any(|other| other.is_called(name)))
            {
                return Err(ConfigError::SameName(name.clone()));
            }
            models.push(model);
        }
        // Two tables may have one source, whose names then stand for the first.
        for at in 0..models.len() {
            for name in [models[at].source.name(), models[at].source.to_string()] {
                if !models.iter().any(|model| model.is_called(&name)) {
                    models[at].names.push(name);
                }
            }
        }
        folder.map(|folder| Self::add_found(folder, flags, &mut models)).transpose()?;
        Ok(models)
    }

    /// A file that has a table is left to that. One whose name another has too is named by its path in the folder,
    /// so that a new file never takes over an older one's name.
    fn add_found(folder: &Path, flags: &ModelFlags, models: &mut Vec<Self>) -> Result<(), ConfigError> {
        let file_of = |source: &ModelSource| source.path()?.canonicalize().ok();
        let named = HashSet::<_>::from_iter(models.iter().map(|model| file_of(&model.source)));
        let mut found = ModelSource::all_in(folder)?;
        found.retain(|source| !named.contains(&file_of(source)));
        let (mut seen, plain) = (HashSet::new(), |source: &ModelSource| source.name().to_ascii_lowercase());
        let repeated =
            HashSet::<_>::from_iter(found.iter().map(plain).filter(|name| !seen.insert(name.clone())));
        for source in found {
            let in_folder = source
                .path()
                .and_then(|path| path.strip_prefix(folder).ok())
                .map(|path| path.display().to_string());
            let name = (!repeated.contains(&plain(&source)))
                .then(|| source.name())
                .into_iter()
                .chain(in_folder)
                // For paths that differ only in letter case.
                .chain([source.name()])
                .find(|name| !models.iter().any(|model| model.is_called(name)));
            let table = ModelTable {
                name: Some(name.ok_or_else(|| ConfigError::SameName(source.name()))?),
                ..ModelTable::default()
            };
            models.push(Self { is_optional: true, ..Self::of(source, table, flags)? });
        }
        Ok(())
    }

    fn of(source: ModelSource, table: ModelTable, flags: &ModelFlags) -> Result<Self, ConfigError> {
        let (mut overrides, chat) = (Overrides::of(&table, flags), super::chat::resolve(&table)?);
        let engine = EngineConfig::of(&table, flags)?;
        if engine.spec.runtime.is_some() {
            // A runtime's own cache grows past its limit, and knows nothing of keys.
            overrides.prompt_cache_bytes.get_or_insert(0);
        }
        // Only our own kernels can compute a part of a product.
        overrides.never_lends |= engine.spec.runtime.is_some() || engine.spec.kernels == KernelChoice::Off;
        let usual = RequestDefaults::default();
        let defaults = RequestDefaults {
            sampling: super::sampling::resolve(&table)?,
            max_tokens: table.max_tokens.map_or(usual.max_tokens, usize::from),
            token_ids: table.token_ids.unwrap_or(usual.token_ids),
            truncates: table.truncate.unwrap_or(usual.truncates),
        };
        let keeping = match (table.keep_loaded == Some(true), table.idle_seconds) {
            (true, Some(_)) => {
                return Err(ConfigError::Settings("a model has `keep_loaded` or `idle_seconds`, not both"));
            }
            (true, None) => Keeping::Always,
            (false, Some(seconds)) => Keeping::UntilIdleFor(Duration::from_secs(seconds.get().into())),
            (false, None) => Keeping::UntilRoomIsNeeded,
        };
        let mut names = vec![table.name.unwrap_or_else(|| source.name())];
        names.extend(table.aliases);
        Ok(Self { source, names, engine, overrides, chat, defaults, keeping, is_optional: false })
    }
}

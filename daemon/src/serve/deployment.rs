//! A config, with its models' files and its plan. Making one blocks, and starts nothing.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use numaserve_protocol::measure::Footprint;
use numaserve_router::Key;

use super::model_files::ModelFiles;
use super::sizing::{demand_of, unless_unusable};
use crate::config::{Config, ConfigError, ModelConfig, Unbind};
use crate::error::{Error, cannot};
use crate::host::Machine;
use crate::plan::{Demand, Plan, ReplicaPlan};
use crate::supervisor::HeldFiles;

#[derive(Clone)]
pub struct Deployment {
    pub config: Arc<Config>,
    pub plan: Plan,
    /// Those of the config that can be served, in its order.
    pub models: Vec<Model>,
}

#[derive(Clone)]
pub struct Model {
    pub config: ModelConfig,
    /// The model of the deployment before that it takes over from, with its waiting requests.
    pub predecessor: Option<usize>,
    /// No other model has it, and it changes with this one's files, settings and sizes.
    pub edition: u64,
    pub files: Arc<ModelFiles>,
    pub held: Arc<HeldFiles>,
    demand: Demand,
}

/// How closely a running model's files are looked at.
#[derive(Clone, Copy)]
pub enum FileCheck {
    /// They are what its source names now.
    Current,
    /// They have not been written to.
    Intact,
}

fn new_edition() -> u64 {
    static LAST: AtomicU64 = AtomicU64::new(0);
    LAST.fetch_add(1, Ordering::Relaxed) + 1
}

impl Model {
    fn of(config: &ModelConfig, files: ModelFiles) -> Result<Self, Error> {
        let held = HeldFiles::open(files.paths()).map_err(cannot("open the model's files"))?.into();
        let demand = demand_of(config, &files)?;
        Ok(Self {
            config: config.clone(),
            predecessor: None,
            edition: new_edition(),
            files: files.into(),
            held,
            demand,
        })
    }

    /// This one under `config`, if its workers can stay.
    fn kept_for(&self, config: &ModelConfig, check: FileCheck) -> Option<Self> {
        let has_its_files = || match check {
            FileCheck::Current => {
                self.held.are_current()
                    && config.source.newest_stored().is_none_or(|path| self.held.has(&path))
            }
            FileCheck::Intact => self.held.are_intact(),
        };
        let demand = Demand { name: config.names[0].clone(), keeping: config.keeping, ..self.demand.clone() };
        (self.config.runs_as(config) && has_its_files()).then(|| Self {
            config: config.clone(),
            demand,
            ..self.clone()
        })
    }

    /// Its demand, with no size but the one that `replica` has.
    fn demand_as(&self, &ReplicaPlan { footprint, mailbox, .. }: &ReplicaPlan) -> Demand {
        let footprints = vec![Footprint { larger_batch: None, ..footprint }];
        let mut demand = Demand { footprints, with_heads: Vec::new(), mailbox, ..self.demand.clone() };
        demand.overrides.prompt_cache_bytes = Some(footprint.prompt_cache);
        demand.overrides.never_lends |= mailbox.is_none();
        demand
    }
}

impl Deployment {
    pub fn first(config: Arc<Config>, machine: Machine) -> Result<Self, Error> {
        let kept = vec![None; config.models.len()];
        Self::new(config, kept, None, || machine.clone().remeasured())
    }

    /// The deployment for a new `config`. `machine` gives the memory that would be free without the running workers.
    pub fn next(
        &self,
        config: Arc<Config>,
        check: FileCheck,
        machine: impl Fn() -> Machine,
    ) -> Result<Self, Error> {
        let is_disk_same = self.config.prompt_cache_disk == config.prompt_cache_disk;
        let keep = |wanted: &ModelConfig, old: Option<usize>| {
            self.models[old?].kept_for(wanted, check).filter(|_| is_disk_same)
        };
        let predecessors = self.predecessors(&config);
        let kept = config.models.iter().zip(&predecessors).map(|(wanted, &old)| keep(wanted, old)).collect();
        Self::new(config, kept, Some((self, &predecessors)), machine)
    }

    /// Models are paired by their ids, and then by their other names. A first model may change in every way, because
    /// requests that name none are its own. But no waiting request may pass to a model that its key cannot use.
    fn predecessors(&self, config: &Config) -> Vec<Option<usize>> {
        let is_default = |old: usize, new: usize| {
            (old, new) == (0, 0)
                && self.config.models.len() == config.models.len()
                && !config.models[0].is_optional
        };
        let keeps_rights = |old: usize, new: usize| {
            let (old, new) = (&self.models[old].config, &config.models[new]);
            let may_use = |key: &Key, model: &ModelConfig| key.rights.allow(|name| model.is_called(name));
            old.source == new.source
                || self.config.keys.iter().all(|key| !may_use(key, old) || may_use(key, new))
        };
        let shares_a_name = |old: usize, new: usize| {
            config.models[new].names.iter().any(|name| self.models[old].config.is_called(name))
        };
        let tests: [&dyn Fn(usize, usize) -> bool; 3] = [
            &|old, new| self.models[old].config.names[0].eq_ignore_ascii_case(&config.models[new].names[0]),
            &|old, new| shares_a_name(old, new) && keeps_rights(old, new),
            &|old, new| is_default(old, new) && keeps_rights(old, new),
        ];
        let mut found = vec![None; config.models.len()];
        for (test, new) in
            tests.into_iter().flat_map(|test| (0..config.models.len()).map(move |new| (test, new)))
        {
            found[new] = found[new].or_else(|| {
                (0..self.models.len()).find(|&old| !found.contains(&Some(old)) && test(old, new))
            });
        }
        found
    }

    /// Plans before a download, so as not to fetch a model that cannot fit, and again with the memory that is free after it.
    fn new(
        config: Arc<Config>,
        kept: Vec<Option<Model>>,
        before: Option<(&Self, &[Option<usize>])>,
        machine: impl Fn() -> Machine,
    ) -> Result<Self, Error> {
        let (mut models, at_start) = (Vec::new(), machine());
        for (at, (wanted, kept)) in config.models.iter().zip(kept).enumerate() {
            let outline = || Model::of(wanted, ModelFiles::outline(&wanted.source, &wanted.engine)?);
            let model =
                unless_unusable(wanted, &at_start, kept.map_or_else(outline, Ok), |model| &model.demand)?;
            models.extend(
                model.map(|model| Model { predecessor: before.and_then(|(_, all)| all[at]), ..model }),
            );
        }
        let before = before.map(|(before, _)| before);
        if models.is_empty() {
            return Err(ConfigError::Settings(
                "no GGUF in the `models_folder` can be served; the log says why",
            )
            .into());
        } else if let Some(before) = before.filter(|before| before.has_same(&models)) {
            return Ok(Self { config, plan: before.plan.clone(), models });
        }
        if models.iter().any(|model| model.files.is_outline()) {
            plan_for(&machine(), &models, before)?;
        }
        for model in models.iter_mut().filter(|model| model.files.is_outline()) {
            let files = ModelFiles::fetch(&model.config.source, &model.config.engine)?;
            *model = Model { predecessor: model.predecessor, ..Model::of(&model.config, files)? };
        }
        let mut plan = plan_for(&machine(), &models, before)?;
        for (at, model) in models.iter_mut().enumerate() {
            let sizes = |plan: &Plan, model| {
                Vec::from_iter(
                    plan.replicas_of(model).map(|own| (own.footprint.bytes(), own.footprint.context)),
                )
            };
            if before
                .zip(model.predecessor)
                .is_some_and(|(before, old)| sizes(&before.plan, old) != sizes(&plan, at))
            {
                model.edition = new_edition();
            }
        }
        for replica in plan.replicas.iter_mut().filter(|_| config.unbind.is_some()) {
            replica.shares.clear();
            if config.unbind == Some(Unbind::All) {
                (replica.cpus, replica.threads.are_loose) = (plan.machine.cpus(), true);
            }
        }
        Ok(Self { plan, config, models })
    }

    fn has_same(&self, models: &[Model]) -> bool {
        let essence = |model: &Model| (model.edition, model.config.keeping);
        self.models.iter().map(essence).eq(models.iter().map(essence))
    }
}

/// Running models keep their sizes, so that they need no restart, unless more models could then be in memory.
fn plan_for(machine: &Machine, models: &[Model], before: Option<&Deployment>) -> Result<Plan, Error> {
    let afresh = Plan::new(machine, &Vec::from_iter(models.iter().map(|model| model.demand.clone())));
    let Some(before) = before else { return Ok(afresh?) };
    let as_running = |model: &Model| {
        let old = before.models.iter().position(|old| old.edition == model.edition);
        old.and_then(|old| before.plan.replicas_of(old).next())
            .map_or_else(|| model.demand.clone(), |replica| model.demand_as(replica))
    };
    Ok(match (Plan::new(machine, &Vec::from_iter(models.iter().map(as_running))), afresh) {
        (Ok(kept), Ok(afresh)) if kept.models_in_memory() < afresh.models_in_memory() => afresh,
        (kept, afresh) => kept.or(afresh)?,
    })
}

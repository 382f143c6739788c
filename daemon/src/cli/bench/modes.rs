//! Turns the command lines of `bench sweep`, `bench serving` and `tune` into runs.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::Arc;

use clap::ValueEnum;
use numaserve_bench::{
    BenchError, Cases, Client, Options, Peer, Place, Serving, Setting, Setup, Sweep, Target, Tuning,
};
use numaserve_models::ModelSource;
use numaserve_protocol::KvCache;

use super::BoundHost;
use super::arguments::{Placement, ServingArguments, Subject, SweepArguments, TuneArguments};
use super::output::{ConfigOutput, journaled};
use crate::config::{Config, ConfigError, Secrets, ServeArguments, Sources};
use crate::display::ranges;
use crate::error::Error;
use crate::host::launcher::Launcher;
use crate::host::{Binder, Machine};
use crate::serve::ModelFiles;
use crate::serve::SizedModels;

pub(super) fn sweep(arguments: SweepArguments, scratch: PathBuf) -> Result<String, Error> {
    let machine = Machine::detect()?;
    let with_cores = || machine.nodes.iter().filter(|node| !node.cores.is_empty());
    let all_nodes = ranges(&Vec::from_iter(with_cores().map(|node| node.id)));
    let place = |&placement: &Placement| Place {
        name: placement.to_possible_value().expect("none is hidden").get_name().into(),
        settings: if matches!(placement, Placement::Node) {
            Vec::new()
        } else {
            vec![Setting::new("nodes", &all_nodes)]
        },
        flags: match placement {
            Placement::Node | Placement::Interleaved => &[],
            Placement::Across => &["--unbind", "memory"],
            Placement::Unbound => &["--unbind", "all"],
        },
    };
    let mut threads = counts(&arguments.threads);
    if threads.is_empty() {
        threads.extend(with_cores().map(|node| node.cores.len().min(machine.most_threads())).max());
    }
    let fetched = |model: String| Ok((model.clone(), model.parse::<ModelSource>()?.resolve()?));
    let sweep = Sweep {
        models: arguments.models.into_iter().map(fetched).collect::<Result<_, Error>>()?,
        runtimes: arguments.runtime,
        threads,
        places: arguments.placement.iter().map(place).collect(),
        depths: counts(&arguments.depth),
        kv_caches: arguments.kv_cache.iter().map(|&name| KvCache::from(name).name().into()).collect(),
        batches: counts(&arguments.batch),
        rounds: arguments.rounds.get(),
    };
    let host = anywhere(&machine, scratch)?;
    journaled(&arguments.run, |journal| Ok(sweep.run(&host, journal)?))
}

pub(super) fn serving(arguments: ServingArguments, scratch: PathBuf) -> Result<String, Error> {
    let (subject, limit) = (&arguments.subject, arguments.limit.map(usize::from));
    let cases = Cases::read(&subject.workload, limit)?;
    let target = match arguments.url {
        None => Target::Config(prepared(subject, arguments.set)?.0.into()),
        Some(url) => {
            let client = Client::new(&url, std::env::var("NUMASERVE_API_KEY").ok(), subject.model.clone());
            Target::Url(client.map_err(|problem| BenchError::Server { name: url, problem })?)
        }
    };
    let mut workload_arguments = workload_arguments(subject);
    workload_arguments.extend(limit.into_iter().flat_map(|limit| ["--limit".into(), limit.to_string()]));
    let (concurrencies, rounds) = (counts(&arguments.concurrency), arguments.rounds.get());
    let serving = Serving { target, cases, workload_arguments, concurrencies, rounds };
    let host = anywhere(&Machine::detect()?, scratch)?;
    journaled(&arguments.run, |journal| Ok(serving.run(&host, journal)?))
}

pub(super) fn tune(arguments: TuneArguments, scratch: PathBuf) -> Result<String, Error> {
    let TuneArguments { subject, budget, baseline, runtime, draft_model, candidates, output, force, run } =
        arguments;
    let output = ConfigOutput::reserve(output, force)?;
    let (cases, machine) = (Cases::read(&subject.workload, None)?, Machine::detect()?);
    let host = anywhere(&machine, scratch)?;
    let peer = |path| Peer::ask(&host, path);
    let (baseline, runtimes) =
        (baseline.map(peer).transpose()?, runtime.into_iter().map(peer).collect::<Result<_, _>>()?);
    let (setup, config) = prepared(&subject, Vec::new())?;
    for model in &draft_model {
        model.parse::<ModelSource>()?.resolve()?;
    }
    let planned = SizedModels::outline(&config)?.plan(&machine)?.replicas.swap_remove(0).threads;
    // With few cores there is no memory bus to fill, and all of them win.
    let threads = [planned.prefill.len(), planned.decode.len() * 3 / 4].into_iter();
    let threads = threads.filter(|&count| count != planned.decode.len() && count >= 6).collect();
    let prefill_threads = planned.prefill.len();
    let options = Options {
        baseline,
        runtimes,
        draft_models: draft_model,
        threads,
        prefill_threads,
        given: candidates,
    };
    let check = |setup: &Setup| config_of(setup).map(drop);
    let tuning =
        Tuning { setup, options, cases, workload_arguments: workload_arguments(&subject), budget, check };
    journaled(&run, |journal| {
        let (results, config) = tuning.run(&host, journal)?;
        config.map_or(Ok(()), |config| output.write(&config))?;
        Ok(results)
    })
}

fn resolve(model: Option<String>, config: Option<PathBuf>) -> Result<Config, ConfigError> {
    Config::resolve(
        ServeArguments { sources: Sources { model, config }, ..Default::default() },
        Secrets::Skip,
    )
}

fn config_of(setup: &Setup) -> Result<Config, String> {
    let file = tempfile::NamedTempFile::new().map_err(|error| error.to_string())?;
    std::fs::write(&file, setup.text()).map_err(|error| error.to_string())?;
    let without_path =
        |error: ConfigError| error.to_string().replace(&*file.path().to_string_lossy(), "the config");
    resolve(None, Some(file.path().into())).map_err(without_path)
}

/// Checks the config and fetches its models, which a trial would do unseen.
fn prepared(subject: &Subject, settings: Vec<Setting>) -> Result<(Setup, Config), Error> {
    if resolve(subject.model.clone(), subject.config.clone())?.models.is_empty() {
        return Err(ConfigError::NoModel.into());
    }
    let setup = Setup::read(subject.config.as_deref(), subject.model.as_deref())?.with(settings);
    let config = config_of(&setup).map_err(BenchError::BadSetting)?;
    for model in &config.models {
        ModelFiles::fetch(&model.source, &model.engine)?;
    }
    Ok((setup, config))
}

fn workload_arguments(subject: &Subject) -> Vec<String> {
    subject.workload.iter().flat_map(|path| ["--workload".into(), path.display().to_string()]).collect()
}

fn counts(given: &[NonZeroUsize]) -> Vec<usize> {
    given.iter().copied().map(usize::from).collect()
}

/// Each trial's daemon places its own replicas.
fn anywhere(machine: &Machine, scratch: PathBuf) -> Result<BoundHost, Error> {
    let launcher = Launcher::new(&Arc::new(Binder::new()?), &machine.cpus(), &[]);
    Ok(BoundHost { launcher, scratch, works_in_scratch: false })
}

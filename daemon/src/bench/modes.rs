//! Turns the command lines of `bench sweep`, `bench serving` and `tune` into runs, and their results into output.

use std::fs::OpenOptions;
use std::io::Write;
use std::num::NonZeroUsize;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use clap::ValueEnum;
use numaserve_bench::{
    BenchError, Cases, Client, Journal, Options, Peer, Place, Results, Serving, Setting, Setup, Sweep,
    Target, Tuning,
};
use numaserve_models::ModelSource;
use numaserve_protocol::KvCache;

use super::BoundHost;
use super::arguments::{
    Formats, Placing, RunFlags, ServingArguments, Subject, SweepArguments, TuneArguments,
};
use crate::cli::{ServeArguments, Sources};
use crate::config::{Config, ConfigError, Secrets};
use crate::display::ranges;
use crate::error::Error;
use crate::launcher::Launcher;
use crate::machine::{Binder, Machine};
use crate::materials::Materials;
use crate::survey::Survey;

pub(super) fn sweep(arguments: SweepArguments, scratch: PathBuf) -> Result<String, Error> {
    let machine = Machine::detect()?;
    let with_cores = || machine.nodes.iter().filter(|node| !node.cores.is_empty());
    let all_nodes = ranges(&Vec::from_iter(with_cores().map(|node| node.id)));
    let place = |&placing: &Placing| Place {
        name: placing.to_possible_value().expect("none is hidden").get_name().into(),
        settings: if matches!(placing, Placing::Node) {
            Vec::new()
        } else {
            vec![Setting::new("nodes", &all_nodes)]
        },
        flags: match placing {
            Placing::Node | Placing::Interleaved => &[],
            Placing::Across => &["--unbind", "memory"],
            Placing::Unbound => &["--unbind", "all"],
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
    if output.symlink_metadata().is_ok() && !force {
        return Err(BenchError::WouldReplace(output).into());
    }
    let (cases, machine) = (Cases::read(&subject.workload, None)?, Machine::detect()?);
    let host = anywhere(&machine, scratch)?;
    let peer = |path| Peer::ask(&host, path);
    let (baseline, runtimes) =
        (baseline.map(peer).transpose()?, runtime.into_iter().map(peer).collect::<Result<_, _>>()?);
    let (setup, config) = prepared(&subject, Vec::new())?;
    for model in &draft_model {
        model.parse::<ModelSource>()?.resolve()?;
    }
    let planned = Survey::outline(&config)?.plan(&machine)?.replicas.swap_remove(0).threads;
    // With few cores there is no memory bus to fill, and all of them win.
    let threads = [planned.prefill.len(), planned.decode.len() * 3 / 4].into_iter();
    let threads = threads.filter(|&count| count != planned.decode.len() && count >= 6).collect();
    let options = Options { baseline, runtimes, draft_models: draft_model, threads, given: candidates };
    let tuning = Tuning { setup, options, cases, workload_arguments: workload_arguments(&subject), budget };
    journaled(&run, |journal| {
        let (results, config) = tuning.run(&host, journal)?;
        if let Some(config) = config {
            write_config(&output, &config, force)
                .map_err(|error| BenchError::File("write", output.clone(), error))?;
            eprintln!("wrote {}", output.display());
        }
        Ok(results)
    })
}

/// It may hold the user's keys.
fn write_config(path: &Path, text: &str, may_replace: bool) -> std::io::Result<()> {
    let mut options = OpenOptions::new();
    options.write(true).create(true).truncate(true).create_new(!may_replace).mode(0o600);
    options.open(path)?.write_all(text.as_bytes())
}

/// Checks the config and fetches its models, which a trial would do unseen.
fn prepared(subject: &Subject, settings: Vec<Setting>) -> Result<(Setup, Config), Error> {
    let resolve = |model, config| {
        Config::resolve(
            ServeArguments { sources: Sources { model, config }, ..Default::default() },
            Secrets::Skip,
        )
    };
    let config = resolve(subject.model.clone(), subject.config.clone())?;
    if config.models.is_empty() {
        return Err(ConfigError::NoModel.into());
    }
    for model in &config.models {
        Materials::fetch(&model.source, &model.engine)?;
    }
    Ok((Setup::read(subject.config.as_deref(), subject.model.as_deref())?.with(settings), config))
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

fn journaled(
    flags: &RunFlags,
    run: impl FnOnce(&mut Journal) -> Result<Results, Error>,
) -> Result<String, Error> {
    let words = std::env::args_os().skip(1).filter(|word| word != "--fresh");
    let command = Vec::from_iter(words.map(|word| word.to_string_lossy().into_owned()));
    let folder = numaserve_models::cache_folder()?.join("journals");
    let mut journal = Journal::open(&folder, &(command, std::env::current_dir().ok()), flags.fresh)?;
    let shown = present(&run(&mut journal)?, &flags.formats)?;
    journal.finish();
    Ok(shown)
}

pub(super) fn present(results: &Results, formats: &Formats) -> Result<String, Error> {
    if let Some(path) = &formats.html {
        std::fs::write(path, results.to_html())
            .map_err(|error| BenchError::File("write", path.clone(), error))?;
    }
    Ok(match formats {
        Formats { json: true, .. } => results.to_json(),
        Formats { csv: true, .. } => results.to_csv(),
        _ => results.to_string(),
    })
}

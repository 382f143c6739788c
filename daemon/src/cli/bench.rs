//! `numaserve bench`: gives each benchmark its models and its place on this machine.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use numaserve_bench::{
    BenchArguments, BenchError, Mode, Peer, RatesArguments, Results, Settings, SweepArguments, context_for,
};
use numaserve_models::{ModelSource, cache_folder};
use numaserve_protocol::EngineSpec;

use super::trials::{BoundHost, prepare, until_stopped};
use crate::config::{EngineConfig, Kernels, Overrides};
use crate::display::ranges;
use crate::error::{Error, cannot};
use crate::host::launcher::Launcher;
use crate::host::{Binder, Machine};
use crate::plan::{Plan, ReplicaPlan};
use crate::serve::{ModelFiles, demand};

pub fn bench(arguments: BenchArguments) -> Result<String, Error> {
    until_stopped(move |scratch| match arguments.mode {
        Some(Mode::Sweep(arguments)) => sweep(arguments, scratch),
        Some(Mode::Serving(arguments)) => {
            let host = BoundHost::anywhere(&Machine::detect()?, scratch)?;
            numaserve_bench::serving(arguments, &host, &cache_folder()?, |subject, set| {
                Ok(prepare(subject, set)?.0)
            })
        }
        Some(Mode::Show { file, formats }) => Ok(numaserve_bench::present(&Results::read(&file)?, &formats)?),
        None => rates(arguments.rates, scratch),
    })
}

fn sweep(mut arguments: SweepArguments, scratch: PathBuf) -> Result<String, Error> {
    let machine = Machine::detect()?;
    let with_cores = || machine.nodes.iter().filter(|node| !node.cores.is_empty());
    let nodes = ranges(&Vec::from_iter(with_cores().map(|node| node.id)));
    if arguments.threads.is_empty() {
        let most = with_cores().map(|node| node.cores.len().min(machine.most_threads())).max();
        arguments.threads.extend(most.and_then(NonZeroUsize::new));
    }
    let files = arguments.models.iter().map(|model| model.parse::<ModelSource>()?.resolve());
    let (files, host) = (files.collect::<Result<Vec<_>, _>>()?, BoundHost::anywhere(&machine, scratch)?);
    Ok(numaserve_bench::sweep(&arguments, &files, &nodes, &host, &cache_folder()?)?)
}

/// Measures in the place that the plan gives the first replica.
fn rates(arguments: RatesArguments, scratch: PathBuf) -> Result<String, Error> {
    let RatesArguments { model, depth, rounds, against, profile, kernels, json } = arguments;
    if profile && kernels == Kernels::Off {
        return Err(BenchError::NothingToProfile.into());
    }
    let (binder, machine) = (Binder::new()?, Machine::detect()?);
    let host_on = |cpus: &[usize], nodes: &[usize]| BoundHost {
        launcher: Launcher::new(&binder, cpus, nodes),
        scratch: scratch.clone(),
        works_in_scratch: true,
    };
    // Before the model, which may take a download.
    let anywhere = host_on(&machine.cpus(), &machine.nodes.iter().map(|node| node.id).collect::<Vec<_>>());
    let peers = Peer::ask_all(&anywhere, &against)?;

    let source = model.unwrap_or_default().parse::<ModelSource>()?;
    let spec = EngineSpec { kernels: kernels.into(), ..EngineSpec::default() };
    let files = ModelFiles::fetch(&source, &EngineConfig { spec, draft_model: None })?;
    let depths = Vec::from_iter(depth.into_iter().map(usize::from));
    let overrides =
        Overrides { replicas: Some(NonZeroUsize::MIN), prompt_cache_bytes: Some(0), ..Overrides::default() };
    let mut demand = demand(&source.name(), &files, overrides)?;
    let context = context_for(depths.iter().copied().max().unwrap_or_default());
    let too_short = demand.footprints.partition_point(|footprint| footprint.context < context);
    demand.footprints.drain(..too_short.min(demand.footprints.len() - 1));
    let replica = Plan::new(&Machine::detect()?, &[demand])?.replicas.swap_remove(0);

    let host = host_on(&replica.cpus, &replica.nodes);
    if let Some(error) = &host.launcher.unbound {
        tracing::warn!("the benchmark runs on, but {error}");
    }
    let model = std::path::absolute(&files.model.parts[0]).map_err(cannot("find the working directory"))?;
    let ReplicaPlan { threads, nodes, .. } = replica;
    let settings = Settings { model, kernels, threads, nodes, depths, rounds, peers, profile };
    let report = numaserve_bench::run(&host, &settings)?;
    Ok(if json { report.to_json() } else { report.to_string() })
}

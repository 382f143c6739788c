//! `numaserve bench`: gives the benchmark its model, and the place of the first replica.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::Arc;

use numaserve_bench::{BenchError, Peer, Report, Settings, context_for};
use numaserve_models::ModelSource;
use numaserve_protocol::EngineSpec;

use super::BoundHost;
use super::arguments::RatesArguments;
use crate::config::{EngineConfig, Kernels, Overrides};
use crate::error::Error;
use crate::host::launcher::Launcher;
use crate::host::{Binder, Machine};
use crate::plan::Plan;
use crate::serve::ModelFiles;
use crate::serve::demand;

pub(super) fn measure(arguments: RatesArguments, scratch: PathBuf) -> Result<Report, Error> {
    if arguments.profile && arguments.kernels == Kernels::Off {
        return Err(BenchError::NothingToProfile.into());
    }
    let (binder, machine) = (Arc::new(Binder::new()?), Machine::detect()?);
    let host_on = |cpus: &[usize], nodes: &[usize]| BoundHost {
        launcher: Launcher::new(&binder, cpus, nodes),
        scratch: scratch.clone(),
        works_in_scratch: true,
    };
    // Before the model, which may take a download.
    let anywhere = host_on(&machine.cpus(), &machine.nodes.iter().map(|node| node.id).collect::<Vec<_>>());
    let peers =
        arguments.against.into_iter().map(|path| Peer::ask(&anywhere, path)).collect::<Result<_, _>>()?;

    let (source, kernels) =
        (arguments.model.unwrap_or_default().parse::<ModelSource>()?, arguments.kernels.into());
    let engine =
        EngineConfig { spec: EngineSpec { kernels, ..EngineSpec::default() }, ..EngineConfig::default() };
    let (files, depths) =
        (ModelFiles::fetch(&source, &engine)?, Vec::from_iter(arguments.depth.into_iter().map(usize::from)));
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
    let model = std::path::absolute(&files.model.parts[0]);
    let settings = Settings {
        model: model.map_err(|error| Error::Host("find the working directory", error))?,
        kernels,
        threads: replica.threads,
        nodes: replica.nodes,
        depths,
        rounds: arguments.rounds,
        peers,
        profile: arguments.profile,
    };
    Ok(numaserve_bench::run(&host, &settings)?)
}

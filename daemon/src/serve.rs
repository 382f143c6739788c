//! `numaserve serve`: starts the router and the supervisors, and stops them in order.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use nix::sys::resource::Resource::RLIMIT_NOFILE;
use nix::sys::resource::{getrlimit, setrlimit};
use numaserve_protocol::{CacheSpec, WorkerSpec};
use numaserve_router::{Fleet, Keys, Seat, Settings};
use tokio::net::TcpListener;
use tokio::sync::{oneshot, watch};
use tokio::task::JoinSet;

use crate::config::{Config, ConfigError, Placement};
use crate::error::Error;
use crate::launcher::Launcher;
use crate::machine::{Binder, Machine};
use crate::plan::{Plan, ReplicaPlan};
use crate::signals::StopSignals;
use crate::supervisor::{Siblings, Supervisor};
use crate::survey::Survey;

/// Once the workers are gone, how long requests get to tell their clients so.
const LAST_WORDS: Duration = Duration::from_secs(1);

pub fn serve(config: Config) -> Result<(), Error> {
    if config.models.is_empty() {
        return Err(ConfigError::NoModel.into());
    }
    if let Some(disk) = &config.prompt_cache_disk {
        numaserve_engine::prepare_cache_folder(&disk.folder)
            .map_err(|error| ConfigError::CacheFolder(disk.folder.clone(), error))?;
    }
    // Each connection takes a descriptor, and the usual soft limit is only 1,024.
    let _best_effort = getrlimit(RLIMIT_NOFILE).and_then(|(_, hard)| setrlimit(RLIMIT_NOFILE, hard, hard));
    // The router needs little, and may have to share its cores with a replica.
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build();
    let runtime = runtime.map_err(|error| Error::Host("start threads", error))?;
    let result = runtime.block_on(run(Arc::new(config)));
    // A download or an import may still be under way. What it leaves is never taken for a model.
    runtime.shutdown_background();
    result
}

async fn run(config: Arc<Config>) -> Result<(), Error> {
    let mut signals = StopSignals::listen().map_err(|error| Error::Host("handle signals", error))?;
    let binder = Arc::new(Binder::new()?);
    let fleet = Arc::new(Fleet::new(config.models.iter().map(|model| model.names.clone()), config.queue));

    // Before the models are fetched: a taken port shows at once, and /health answers all along.
    let cannot_listen = |error| Error::Listen(config.listen.clone(), error);
    let listener = TcpListener::bind(&config.listen).await.map_err(cannot_listen)?;
    let address = listener.local_addr().map_err(cannot_listen)?;
    let (stop_accepting, told_to_stop) = oneshot::channel::<()>();
    let keys = Keys::new(config.keys.iter().cloned(), config.share_prompt_cache);
    let settings = Settings { keys, stop_grace: config.supervision.stall };
    let shutdown = async move { drop(told_to_stop.await) };
    let mut router = JoinSet::new();
    router.spawn(numaserve_router::serve(listener, settings, Arc::clone(&fleet), shutdown));

    let for_planning = Arc::clone(&config);
    let (survey, plan) = tokio::select! {
        planned = tokio::task::spawn_blocking(move || fetch_and_plan(&for_planning)) => {
            planned.map_err(|error| Error::Host("get the models", error.into()))??
        }
        () = signals.next() => return Ok(()),
    };
    plan.notes.iter().for_each(|note| tracing::info!("{note}"));
    if let Err(error) = binder.bind_all_threads(&plan.router_cpus) {
        tracing::warn!("the router may run on any core: {error}");
    }

    let private = std::fs::Permissions::from_mode(0o700);
    let sockets = tempfile::Builder::new().prefix("numaserve-").permissions(private).tempdir();
    let sockets = sockets.map_err(|error| Error::Host("make a folder for the workers' sockets", error))?;
    let (stop, stopped) = watch::channel(false);
    let replicas_of = |model| plan.replicas.iter().filter(|replica| replica.model == model).count();
    let siblings: Vec<_> =
        (0..config.models.len()).map(|model| Arc::new(Siblings::new(replicas_of(model)))).collect();
    let supervisor = |(id, plan): (usize, ReplicaPlan)| {
        Ok(Supervisor {
            id,
            launcher: launcher(&binder, id, &plan, config.supervision.placement)?,
            slot: fleet.add_replica(plan.model, seat(id, &plan)),
            spec: worker_spec(&config, &survey, &plan, &sockets.path().join(format!("{id}.sock"))),
            settings: config.supervision,
            siblings: Arc::clone(&siblings[plan.model]),
            stop: stopped.clone(),
            plan,
        })
    };
    let supervisors: Vec<_> =
        plan.replicas.into_iter().enumerate().map(supervisor).collect::<Result<_, Error>>()?;
    let names: Vec<_> = config.models.iter().map(|model| model.names[0].as_str()).collect();
    tracing::info!("loading {}, to serve at http://{address}/v1", names.join(" and "));
    let mut supervisors: JoinSet<_> = supervisors.into_iter().map(Supervisor::run).collect();

    let result = tokio::select! {
        Some(ended) = supervisors.join_next() => {
            ended.map_err(|error| Error::Host("supervise a replica", error.into()))?
        }
        () = signals.next() => Ok(()),
    };
    drop(stop_accepting);
    if result.is_ok() {
        tracing::info!(
            "finishing open requests, for at most {:?}; a second signal ends them now",
            config.drain
        );
        tokio::select! {
            _ = tokio::time::timeout(config.drain, router.join_next()) => {}
            () = signals.next() => {}
        }
    }
    fleet.close();
    stop.send_replace(true);
    supervisors.join_all().await;
    drop(tokio::time::timeout(LAST_WORDS, router.join_next()).await);
    result
}

/// Plans before a download, which may be in vain, and again with the memory that is free after it.
fn fetch_and_plan(config: &Config) -> Result<(Survey, Plan), Error> {
    let mut survey = Survey::outline(config)?;
    if survey.has_downloads() {
        survey.plan(&Machine::detect()?)?;
        survey.fetch(config)?;
    }
    let plan = survey.plan(&Machine::detect()?)?;
    Ok((survey, plan))
}

fn launcher(
    binder: &Arc<Binder>,
    id: usize,
    plan: &ReplicaPlan,
    placement: Placement,
) -> Result<Launcher, Error> {
    let launcher = Launcher::new(binder, &plan.cpus, &plan.nodes);
    match (&launcher.unbound, placement) {
        (Some(error), Placement::Strict) => return Err(Error::Unbound(id, error.clone())),
        (Some(error), Placement::Warn) => tracing::warn!("replica {id} runs on, but {error}"),
        (None, _) => {}
    }
    Ok(launcher)
}

fn seat(id: usize, plan: &ReplicaPlan) -> Seat {
    Seat {
        id,
        nodes: plan.nodes.clone(),
        cpus: plan.cpus.clone(),
        prefill_threads: plan.threads.prefill.len(),
        decode_threads: plan.threads.decode.len(),
    }
}

fn worker_spec(config: &Config, survey: &Survey, plan: &ReplicaPlan, socket: &Path) -> WorkerSpec {
    WorkerSpec {
        model_files: survey.files[plan.model].parts.clone(),
        socket: socket.into(),
        context: plan.footprint.context,
        threads: plan.threads.clone(),
        kernels: config.models[plan.model].kernels,
        chat: config.models[plan.model].chat.clone(),
        drops_page_cache: !plan.has_room_for_file,
        prompt_cache: CacheSpec {
            memory_bytes: plan.footprint.prompt_cache,
            disk: config.prompt_cache_disk.clone().filter(|_| plan.footprint.prompt_cache > 0),
        },
    }
}

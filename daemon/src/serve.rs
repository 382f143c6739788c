//! `numaserve serve`: starts the router and the supervisors, and stops them in order.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use numaserve_protocol::WorkerSpec;
use numaserve_router::{Fleet, Placement, Settings};
use tokio::net::TcpListener;
use tokio::sync::{oneshot, watch};
use tokio::task::JoinSet;

use crate::Error;
use crate::config::{Config, ModelConfig};
use crate::plan::{ReplicaPlan, plan};
use crate::signals::StopSignals;
use crate::supervisor::{LoadError, Shared, Supervisor};
use crate::topology::Machine;

/// Once the workers are gone, how long requests get to tell their clients so.
const LAST_WORDS: Duration = Duration::from_secs(1);

pub fn serve(config: Config) -> Result<(), Error> {
    // The router needs little, and every core that it wakes on is one that a replica computes on.
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build();
    let runtime = runtime.map_err(|error| Error::Host("start threads", error))?;
    let result = runtime.block_on(run(config));
    // A download or an import may still be under way. What it leaves is never taken for a model.
    runtime.shutdown_background();
    result
}

async fn run(Config { listen, queue, max_wait, drain, model }: Config) -> Result<(), Error> {
    let mut signals = StopSignals::listen().map_err(|error| Error::Host("handle signals", error))?;
    let machine = Arc::new(Machine::detect()?);
    let replicas = plan(&machine.nodes()?, model.replicas)?;
    let placement = |replica: &ReplicaPlan| Placement { nodes: replica.nodes.clone(), cpus: replica.cpus() };
    let fleet = Fleet::new(replicas.iter().map(placement).collect(), queue);

    // Before the model is fetched: a taken port shows at once, and /health answers all along.
    let listener = TcpListener::bind(&listen).await.map_err(|error| Error::Listen(listen.clone(), error))?;
    let address = listener.local_addr().map_err(|error| Error::Listen(listen, error))?;
    let (stop_accepting, told_to_stop) = oneshot::channel::<()>();
    let settings = Settings { model_names: model.names.clone(), max_wait };
    let shutdown = async move { drop(told_to_stop.await) };
    let mut router = JoinSet::new();
    router.spawn(numaserve_router::serve(listener, settings, Arc::clone(&fleet), shutdown));

    let source = model.source.clone();
    let path = tokio::select! {
        path = tokio::task::spawn_blocking(move || source.resolve()) => {
            path.map_err(|error| Error::Host("get the model", error.into()))??
        }
        () = signals.next() => return Ok(()),
    };
    tracing::info!("loading {}, to serve it at http://{address}/v1", model.names[0]);

    let private = std::fs::Permissions::from_mode(0o700);
    let sockets = tempfile::Builder::new().prefix("numaserve-").permissions(private).tempdir();
    let sockets = sockets.map_err(|error| Error::Host("make a folder for the workers' sockets", error))?;
    let shared =
        Arc::new(Shared { machine, fleet, model_has_loaded: false.into(), stop: watch::Sender::new(false) });
    let mut supervisors = supervise(&shared, replicas, &model, &path, sockets.path());

    let result = tokio::select! {
        Some(ended) = supervisors.join_next() => {
            ended.map_err(|error| Error::Host("supervise a replica", error.into()))?.map_err(Error::from)
        }
        () = signals.next() => Ok(()),
    };
    drop(stop_accepting);
    if result.is_ok() {
        tracing::info!("finishing open requests, for at most {drain:?}; a second signal ends them now");
        tokio::select! {
            _ = tokio::time::timeout(drain, router.join_next()) => {}
            () = signals.next() => {}
        }
    }
    shared.stop.send_replace(true);
    supervisors.join_all().await;
    drop(tokio::time::timeout(LAST_WORDS, router.join_next()).await);
    result
}

fn supervise(
    shared: &Arc<Shared>,
    replicas: Vec<ReplicaPlan>,
    model: &ModelConfig,
    path: &Path,
    sockets: &Path,
) -> JoinSet<Result<(), LoadError>> {
    let supervisor = |(replica, plan): (usize, ReplicaPlan)| {
        let spec = WorkerSpec {
            model: path.into(),
            socket: sockets.join(format!("{replica}.sock")),
            context: model.context.map(usize::from),
            compute_cpus: plan.compute_cpus(),
            kernels: model.kernels,
        };
        Supervisor { shared: Arc::clone(shared), replica, plan, spec }.run()
    };
    replicas.into_iter().enumerate().map(supervisor).collect()
}

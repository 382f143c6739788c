//! The running daemon: starts the router and the supervisors, reloads them, and stops them in order.
//! It may use every folder but `cli`.

pub mod control;
mod deployment;
mod keyring;
mod members;
mod model_files;
mod ports;
mod reload;
mod replicas;
mod rollout;
mod signals;
mod sizing;
mod systemd;

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use nix::sys::resource::Resource::RLIMIT_NOFILE;
use nix::sys::resource::{getrlimit, setrlimit};
use numaserve_router::{App, Fleet};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use crate::config::{Config, Credentials, ServeArguments};
use crate::error::{Error, cannot};
use crate::host::Machine;
use crate::supervisor::Backoff;
use control::Answer;
use deployment::Deployment;
use keyring::Keyring;
pub use model_files::ModelFiles;
use ports::Ports;
use reload::{LiveConfig, PendingReload};
use replicas::Replicas;
pub use signals::StopSignals;
pub use sizing::{demand, demands};
use systemd::{Phase, ServiceManager, feed_watchdog};

/// Once the workers are gone, how long requests get to tell their clients so.
const WAIT_FOR_FINAL_REPLIES: Duration = Duration::from_secs(1);

/// `config` is what `arguments` gave at the start. A reload resolves them again.
pub fn serve(arguments: ServeArguments, config: Config) -> Result<(), Error> {
    check_cache_folder(&config);
    // Before there are threads: it changes the environment.
    let inherited = ports::inherited()?;
    // Each connection takes a descriptor, and the usual soft limit is only 1,024.
    let _best_effort = getrlimit(RLIMIT_NOFILE).and_then(|(_, hard)| setrlimit(RLIMIT_NOFILE, hard, hard));
    // The router needs little, and a second thread costs each request more in wake-ups than it saves.
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build();
    let runtime = runtime.map_err(cannot("start threads"))?;
    let result = runtime.block_on(run(arguments, Arc::new(config), inherited));
    // A download or an import may still be under way. What it leaves is never taken for a model.
    runtime.shutdown_background();
    result
}

fn check_cache_folder(config: &Config) {
    if let Some(disk) = &config.prompt_cache_disk
        && let Err(error) = numaserve_worker::prepare_cache_folder(&disk.folder)
    {
        tracing::warn!(
            "prompts are kept in memory only, because the `prompt_cache_folder` {} cannot be written: {error}",
            disk.folder.display()
        );
    }
}

async fn run(
    arguments: ServeArguments,
    config: Arc<Config>,
    inherited: Option<std::net::TcpListener>,
) -> Result<(), Error> {
    let mut signals = StopSignals::listen().map_err(cannot("handle signals"))?;
    let mut hangups = signal(SignalKind::hangup()).map_err(cannot("handle signals"))?;
    let fleet = Fleet::new(config.queue);
    // Until they are fetched and sized, their requests are told to come again.
    fleet.offer(config.models.iter().map(|model| fleet.add_model(model.names.clone())).collect());
    let settings = config.router_settings(Keyring::new(&config.keys).served());
    let (app, manager) = (App::new(fleet, settings), ServiceManager::new());
    let mut replicas = Replicas::new(Arc::clone(&app.fleet), config.supervision)?;

    // Before the models are fetched: a taken port shows at once, and /health answers all along.
    let Ports { public, address, is_inherited, agent, control } = Ports::open(&config, inherited).await?;
    address.warn_if_open(&config);
    let ((requests, mut next_request), (reloads, next_reload)) =
        (mpsc::channel(1), mpsc::unbounded_channel());
    let (mut background, mut controls, mut router) = (JoinSet::new(), JoinSet::new(), JoinSet::new());
    background.spawn(manager.clone().report(Arc::clone(&app)));
    background.spawn(feed_watchdog(Arc::clone(&app)));
    if let Some(listener) = agent {
        background.spawn(Arc::clone(&app).serve_agent(listener));
    }
    if let Some(listener) = control {
        controls.spawn(control::serve(listener, Arc::clone(&app), requests));
    }
    let (close_port, told_to_close) = oneshot::channel::<()>();
    let (serving, starting) = (Arc::clone(&app), manager.clone());
    router.spawn(async move {
        // In systemd's socket, clients can wait out a restart.
        if !is_inherited || starting.until_serving().await {
            serving.serve(public, told_to_close).await;
        }
    });

    let live = LiveConfig::new(arguments, config, Arc::clone(&app), address);
    let result = {
        let mut running = pin!(run_replicas(&live, &mut replicas, &manager, next_reload));
        let revoke_at_once = async {
            loop {
                let (credentials, answer) = tokio::select! {
                    Some(request) = next_request.recv() => (request.credentials, request.answer),
                    _ = hangups.recv() => (Credentials::default(), oneshot::channel().0),
                };
                drop(reloads.send((live.begin(credentials).await, answer)));
            }
        };
        let drain = async {
            signals.next().await;
            let (config, was_serving) = (live.current(), manager.phase() != Phase::Starting);
            manager.enter(Phase::Stopping);
            app.start_draining();
            tracing::info!(
                "finishing open requests, for at most {:?}; a second signal ends them now",
                config.drain
            );
            let finish = async {
                sleep(if was_serving { config.drain_notice } else { Duration::ZERO }).await;
                // Together, so that the next daemon finds both names free.
                controls.shutdown().await;
                drop(close_port);
                drop(timeout(config.drain, router.join_next()).await);
            };
            tokio::select! {
                () = finish => {}
                () = signals.next() => {}
            }
        };
        // A reload continues during the drain, because queued requests may need the replica that it replaces.
        tokio::select! {
            Err(error) = &mut running => Err(error),
            () = drain => Ok(()),
            never = revoke_at_once => never,
        }
    };
    app.fleet.close();
    replicas.stop().await;
    drop(timeout(WAIT_FOR_FINAL_REPLIES, router.join_next()).await);
    result
}

/// Starts the replicas, and then carries out reloads, one at a time.
async fn run_replicas(
    live: &LiveConfig,
    replicas: &mut Replicas,
    manager: &ServiceManager,
    mut reloads: mpsc::UnboundedReceiver<(PendingReload, Answer)>,
) -> Result<std::convert::Infallible, Error> {
    let config = live.current();
    let mut deployment = blocking(move || Deployment::first(config, Machine::detect()?)).await?;
    deployment.plan.notes.iter().for_each(|note| tracing::info!("{note}"));
    let awaited = replicas.start_all(&deployment)?;
    let names: Vec<_> = deployment.models.iter().map(|model| model.config.names[0].as_str()).collect();
    tracing::info!(
        "loading {}, to serve at {}/v1",
        names.join(" and "),
        live.address.url(&deployment.config)
    );
    for siblings in awaited {
        replicas.until_one_is_ready(&siblings).await?;
    }
    manager.enter(Phase::Serving);
    let mut backoff = Backoff::default();
    let (files_changed, mut next_check) = (Arc::clone(&replicas.files_changed), Instant::now());
    loop {
        let reload = tokio::select! {
            error = replicas.failure() => return Err(error),
            Some(reload) = reloads.recv() => Some(reload),
            () = async { sleep_until(next_check).await; files_changed.notified().await } => None,
        };
        match reload {
            _ if manager.phase() == Phase::Stopping => {}
            Some((pending, answer)) => {
                manager.enter(Phase::Reloading);
                let outcome = live.reload(&mut deployment, replicas, pending).await;
                // Before the answer, so that systemd has heard when its reload command returns.
                manager.enter(Phase::Serving);
                drop(answer.send(outcome));
            }
            None => {
                let has_worked = live.follow_files(&mut deployment, replicas).await;
                next_check = Instant::now() + backoff.after_serving(Duration::ZERO, has_worked);
            }
        }
    }
}

async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    tokio::task::spawn_blocking(work).await.map_err(|error| Error::Host("get the models", error.into()))?
}

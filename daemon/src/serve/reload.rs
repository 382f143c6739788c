//! Reads the config again, and applies all of it or none.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use numaserve_router::App;
use tokio::sync::watch;

use super::deployment::Deployment;
use super::ports::Entrance;
use super::replicas::Replicas;
use super::{blocking, read_config};
use crate::cli::ServeArguments;
use crate::config::{Config, ConfigError};
use crate::control::{NotReloaded, Reloaded};
use crate::error::Error;

pub struct LiveConfig {
    /// They still override the file.
    arguments: ServeArguments,
    current: watch::Sender<Arc<Config>>,
    last_edition: AtomicU64,
    app: Arc<App>,
    pub entrance: Entrance,
}

impl LiveConfig {
    pub fn new(arguments: ServeArguments, config: Arc<Config>, app: Arc<App>, entrance: Entrance) -> Self {
        Self { arguments, current: watch::Sender::new(config), last_edition: 0.into(), app, entrance }
    }

    pub fn current(&self) -> Arc<Config> {
        Arc::clone(&self.current.borrow())
    }

    pub async fn reload(
        &self,
        running: &mut Deployment,
        replicas: &mut Replicas,
    ) -> Result<Reloaded, NotReloaded> {
        let outcome = self.try_reload(running, replicas).await;
        self.app.fleet.count_reload(outcome.is_ok());
        match outcome {
            Ok(replaced_replicas) => {
                tracing::info!(replaced_replicas, "the config is reloaded");
                Ok(Reloaded { replaced_replicas })
            }
            Err(error) => {
                self.apply(&running.config, replicas);
                tracing::error!("the config is not reloaded, and the old one holds: {error}");
                Err(NotReloaded { reason: error.to_string(), is_bad_input: error.is_bad_input() })
            }
        }
    }

    async fn try_reload(&self, running: &mut Deployment, replicas: &mut Replicas) -> Result<usize, Error> {
        let arguments = self.arguments.clone();
        let config = Arc::new(blocking(move || Ok(read_config(arguments)?)).await?);
        refuse_what_needs_restart(&running.config, &config)?;
        // Now, because a model can take an hour to download and a revoked key cannot wait for it.
        self.apply(&config, replicas);

        let (before, workers) = (running.clone(), replicas.workers());
        let edition = self.last_edition.fetch_add(1, Ordering::Relaxed) + 1;
        let next = blocking(move || before.next(config, edition, &workers)).await?;
        let models = |deployment: &Deployment| {
            Vec::from_iter(deployment.plan.replicas.iter().map(|replica| replica.model))
        };
        if models(running) != models(&next) {
            return Err(ConfigError::NeedsRestart("how many replicas a model has").into());
        }
        let changed =
            Vec::from_iter((0..next.plan.replicas.len()).filter(|&id| !running.runs_replica_as(&next, id)));
        let set_replacing = |is_replacing| {
            changed
                .iter()
                .for_each(|&id| self.app.fleet.set_replacing(next.plan.replicas[id].model, is_replacing));
        };
        set_replacing(true);
        let rolled = roll(&self.app, replicas, &changed, running, &next).await;
        set_replacing(false);
        rolled?;
        for (at, model) in next.config.models.iter().enumerate() {
            self.app.fleet.rename(at, model.names.clone());
        }
        replicas.bind_router(&next);
        *running = next;
        Ok(changed.len())
    }

    fn apply(&self, config: &Arc<Config>, replicas: &Replicas) {
        self.entrance.warn_if_open(config);
        self.app.apply(config.router_settings());
        self.app.fleet.limit(config.queue);
        replicas.supervise(config.supervision);
        self.current.send_replace(Arc::clone(config));
    }
}

fn refuse_what_needs_restart(old: &Config, new: &Config) -> Result<(), ConfigError> {
    let changes = [
        (old.listen != new.listen, "`listen`"),
        (old.agent_listen != new.agent_listen, "`agent_listen`"),
        (old.log_format != new.log_format, "`log_format`"),
        (old.models.len() != new.models.len(), "how many models there are"),
    ];
    changes
        .into_iter()
        .find(|(is_changed, _)| *is_changed)
        .map_or(Ok(()), |(_, what)| Err(ConfigError::NeedsRestart(what)))
}

/// One at a time. If one fails, it and those before it go back.
async fn roll(
    app: &App,
    replicas: &mut Replicas,
    ids: &[usize],
    old: &Deployment,
    new: &Deployment,
) -> Result<(), Error> {
    for (done, &id) in ids.iter().enumerate() {
        if app.is_draining() {
            return Err(Error::Interrupted);
        }
        tracing::info!("replacing replica {id}");
        let Err(error) = replicas.replace(new, id).await else { continue };
        for &id in ids[..=done].iter().rev() {
            tracing::warn!("replica {id} goes back to the old config");
            if let Err(error) = replicas.replace(old, id).await {
                tracing::error!("replica {id} is down: {error}");
                replicas.keep_trying(old, id)?;
            }
        }
        return Err(error);
    }
    Ok(())
}

//! Reads the config again, and applies all of it or none. A removed key is revoked even if the reload fails.

use std::sync::Arc;

use numaserve_router::App;
use tokio::sync::{Mutex, watch};

use super::control::{Changes, Reloaded};
use super::deployment::{Deployment, FileCheck};
use super::keyring::Keyring;
use super::ports::PublicAddress;
use super::replicas::Replicas;
use super::rollout::roll_out;
use super::{blocking, check_cache_folder};
use crate::config::{Config, ConfigError, ConfigText, Credentials, Secrets, ServeArguments, secrets_in};
use crate::error::{Error, NotReloaded};

pub struct LiveConfig {
    /// The flags and variables from the start, which still override the file.
    arguments: ServeArguments,
    current: watch::Sender<Arc<Config>>,
    /// Held while the file is read, so that an older reading never undoes a newer one.
    access: Mutex<Access>,
    app: Arc<App>,
    pub address: PublicAddress,
}

/// A reload that has read the file and revoked keys, and waits for its turn to apply the rest.
pub struct PendingReload {
    /// The names of the keys that are no longer in the file.
    revoked_keys: Vec<String>,
    has_old_secrets: bool,
}

struct Access {
    keyring: Keyring,
    credentials: Credentials,
    /// The newest reading. A queued reload applies this one, because an older one could restore a revoked key.
    text: Option<ConfigText>,
}

impl LiveConfig {
    pub fn new(
        arguments: ServeArguments,
        config: Arc<Config>,
        app: Arc<App>,
        address: PublicAddress,
    ) -> Self {
        let keyring = Keyring::new(&config.keys);
        let access = Access { keyring, credentials: Credentials::default(), text: None }.into();
        Self { arguments, current: watch::Sender::new(config), access, app, address }
    }

    pub fn current(&self) -> Arc<Config> {
        Arc::clone(&self.current.borrow())
    }

    /// Reads the file and revokes the keys that it has lost, without waiting for an earlier reload.
    pub async fn begin(&self, credentials: Credentials) -> PendingReload {
        let mut access = self.access.lock().await;
        let has_old_secrets = !access.credentials.renew(credentials);
        let path = self.arguments.sources.config.clone();
        let read = blocking(move || Ok(path.as_deref().map(ConfigText::read)));
        access.text = read.await.expect("reading a file cannot panic");
        PendingReload { revoked_keys: self.revoke_in(&mut access).await, has_old_secrets }
    }

    async fn revoke_in(&self, access: &mut Access) -> Vec<String> {
        let (text, credentials) = (access.text.clone(), access.credentials.clone());
        let secrets = blocking(move || Ok(text.and_then(|text| secrets_in(&text, &credentials)))).await;
        let Ok(Some(secrets)) = secrets else { return Vec::new() };
        let revoked = access.keyring.keep_only(&secrets);
        self.app.apply(self.current().router_settings(access.keyring.served()));
        revoked.iter().for_each(|name| tracing::info!(key = name, "a key is revoked"));
        revoked
    }

    pub async fn reload(
        &self,
        running: &mut Deployment,
        replicas: &mut Replicas,
        PendingReload { mut revoked_keys, has_old_secrets }: PendingReload,
    ) -> Result<Reloaded, NotReloaded> {
        let outcome = match self.apply_settings(running, replicas, &mut revoked_keys).await {
            Ok(config) => self.change_models(running, replicas, config, FileCheck::Current).await,
            Err(error) => Err(error),
        };
        let keyring = &mut self.access.lock().await.keyring;
        match outcome {
            Ok(_) => keyring.settle(&running.config.keys),
            Err(_) => keyring.go_back(),
        }
        self.apply(&running.config, keyring, replicas);
        self.app.fleet.count_reload(outcome.is_ok());
        match outcome {
            Ok(changes) => {
                self.address.warn_if_open(&running.config);
                tracing::info!(replaced_replicas = changes.replaced_replicas, "the config is reloaded");
                if has_old_secrets {
                    let reason = "systemd's secrets stay as they were, though all else is applied; \
                                  use `systemctl reload`, or `numaserve reload` as root";
                    tracing::warn!("{reason}");
                    return Err(NotReloaded { reason: reason.into(), is_bad_input: false });
                }
                Ok(Reloaded { changes, revoked_keys })
            }
            Err(error) => {
                let mut reason = error.to_string();
                if !revoked_keys.is_empty() {
                    reason += &format!("; revoked all the same: {}", revoked_keys.join(", "));
                }
                if keyring.served().is_some_and(<[_]>::is_empty) {
                    reason += "; no key is left, so everyone is refused until a reload succeeds";
                }
                tracing::error!("the config is not reloaded, and the old one holds: {reason}");
                Err(NotReloaded { reason, is_bad_input: error.is_bad_input() })
            }
        }
    }

    /// Gives every replica of an overwritten model the file as it is now. The config is not read, and other models
    /// are left alone. False if it failed.
    pub async fn follow_files(&self, running: &mut Deployment, replicas: &mut Replicas) -> bool {
        let config = Arc::clone(&running.config);
        let outcome = self.change_models(running, replicas, config, FileCheck::Intact).await;
        match outcome.as_ref().map(|changes| changes.replaced_replicas) {
            Ok(0) => {}
            Ok(replaced_replicas) => {
                tracing::warn!(replaced_replicas, "a model that changed on disk is loaded anew")
            }
            Err(error) => tracing::error!("a model has changed on disk, and cannot be loaded anew: {error}"),
        }
        outcome.is_ok()
    }

    /// Applies all but the models, which can take an hour to download.
    async fn apply_settings(
        &self,
        running: &Deployment,
        replicas: &Replicas,
        revoked_keys: &mut Vec<String>,
    ) -> Result<Arc<Config>, Error> {
        let mut access = self.access.lock().await;
        // A `secret_file` may have changed while this reload was queued.
        revoked_keys.extend(self.revoke_in(&mut access).await);
        let (text, arguments, credentials) =
            (access.text.clone(), self.arguments.clone(), access.credentials.clone());
        let resolve = move || Ok(Config::from_text(text, arguments, Secrets::Read(&credentials))?);
        let config = Arc::new(blocking(resolve).await?.require_model()?);
        refuse_what_needs_restart(&running.config, &config)?;
        access.keyring.offer(&config.keys);
        self.apply(&config, &access.keyring, replicas);
        Ok(config)
    }

    async fn change_models(
        &self,
        running: &mut Deployment,
        replicas: &mut Replicas,
        config: Arc<Config>,
        check: FileCheck,
    ) -> Result<Changes, Error> {
        let (before, machine) =
            (running.clone(), replicas.machine_without_workers(running.plan.machine.clone()));
        let next = blocking(move || {
            check_cache_folder(&config);
            before.next(config, check, machine)
        })
        .await?;
        let changes = roll_out(&self.app, replicas, running, &next).await?;
        *running = next;
        Ok(changes)
    }

    fn apply(&self, config: &Arc<Config>, keyring: &Keyring, replicas: &Replicas) {
        self.app.apply(config.router_settings(keyring.served()));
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
    ];
    changes
        .into_iter()
        .find(|(is_changed, _)| *is_changed)
        .map_or(Ok(()), |(_, what)| Err(ConfigError::NeedsRestart(what)))
}

//! The running supervisors, one for each replica.

use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;

use numaserve_router::{App, Slot};
use tempfile::TempDir;
use tokio::sync::{Notify, watch};
use tokio::task::JoinSet;

use super::deployment::Deployment;
use crate::config::{Placement, Supervision};
use crate::error::{Error, cannot};
use crate::host::Binder;
use crate::host::launcher::Launcher;
use crate::supervisor::{Siblings, Stop, Supervisor};

pub struct Replicas {
    app: Arc<App>,
    binder: Binder,
    sockets: TempDir,
    supervision: watch::Sender<Supervision>,
    /// By model, as they were first started.
    siblings: Vec<Arc<Siblings>>,
    /// By replica.
    slots: Vec<Slot>,
    /// By replica. It has a receiver for as long as the replica has a supervisor.
    stops: Vec<watch::Sender<Option<Stop>>>,
    supervisors: JoinSet<Result<(), Error>>,
    /// A replica cannot restart, because its model has been overwritten.
    pub files_changed: Arc<Notify>,
}

impl Replicas {
    pub fn new(app: Arc<App>, supervision: Supervision) -> Result<Self, Error> {
        let private = std::fs::Permissions::from_mode(0o700);
        let sockets = tempfile::Builder::new().prefix("numaserve-").permissions(private).tempdir();
        Ok(Self {
            app,
            binder: Binder::new()?,
            sockets: sockets.map_err(cannot("make a folder for the workers' sockets"))?,
            supervision: watch::Sender::new(supervision),
            siblings: Vec::new(),
            slots: Vec::new(),
            stops: Vec::new(),
            supervisors: JoinSet::new(),
            files_changed: Arc::default(),
        })
    }

    pub fn start_all(&mut self, deployment: &Deployment) -> Result<(), Error> {
        self.bind_router(deployment);
        let replicas = &deployment.plan.replicas;
        let siblings =
            |model| Siblings::starting(replicas.iter().filter(|replica| replica.model == model).count());
        self.siblings = (0..deployment.config.models.len()).map(siblings).map(Arc::new).collect();
        for (id, replica) in replicas.iter().enumerate() {
            self.slots.push(self.app.fleet.add_replica(replica.model, deployment.seat(id)));
            self.stops.push(watch::Sender::new(None));
            self.start(deployment, id, Arc::clone(&self.siblings[replica.model]))?;
        }
        Ok(())
    }

    /// Until every model has a replica that can serve.
    pub async fn until_ready(&mut self) -> Result<(), Error> {
        for siblings in self.siblings.clone() {
            self.until_one_is_ready(&siblings).await?;
        }
        Ok(())
    }

    /// Completes when a supervisor gives up.
    pub async fn failure(&mut self) -> Error {
        loop {
            match self.supervisors.join_next().await {
                Some(Ok(Ok(()))) => {}
                Some(Ok(Err(error))) => return error,
                Some(Err(error)) => return Error::Host("supervise a replica", error.into()),
                None => std::future::pending().await,
            }
        }
    }

    /// Lets a replica finish its request, and starts it as `deployment` says. After an error it has no worker.
    pub async fn replace(&mut self, deployment: &Deployment, id: usize) -> Result<(), Error> {
        self.stops[id].send_replace(Some(Stop::AfterItsRequest));
        self.stops[id].closed().await;
        self.slots[id].reseat(deployment.seat(id));
        let trial = Arc::new(Siblings::on_trial());
        self.start(deployment, id, Arc::clone(&trial))?;
        self.until_one_is_ready(&trial).await
    }

    /// Has a replica that [`Self::replace`] left without a worker try again, for ever.
    pub fn keep_trying(&mut self, deployment: &Deployment, id: usize) -> Result<(), Error> {
        self.start(deployment, id, Arc::new(Siblings::proven()))
    }

    pub fn supervise(&self, supervision: Supervision) {
        self.supervision.send_replace(supervision);
    }

    pub fn workers(&self) -> Vec<Option<u32>> {
        self.slots.iter().map(Slot::pid).collect()
    }

    pub fn bind_router(&self, deployment: &Deployment) {
        if let Err(error) = self.binder.bind_all_threads(&deployment.plan.router_cpus) {
            tracing::warn!("the router may run on any core: {error}");
        }
    }

    pub async fn stop(self) {
        self.stops.iter().for_each(|stop| _ = stop.send_replace(Some(Stop::Now)));
        self.supervisors.join_all().await;
    }

    fn start(&mut self, deployment: &Deployment, id: usize, siblings: Arc<Siblings>) -> Result<(), Error> {
        let plan = deployment.plan.replicas[id].clone();
        let nodes = if deployment.config.unbind.is_some() { &[][..] } else { &plan.nodes };
        let launcher = Launcher::new(&self.binder, &plan.cpus, nodes);
        match (&launcher.unbound, deployment.config.supervision.placement) {
            (Some(error), Placement::Strict) => return Err(Error::Unbound(id, error.clone())),
            (Some(error), Placement::Warn) => tracing::warn!("replica {id} runs on, but {error}"),
            (None, _) => {}
        }
        self.stops[id].send_replace(None);
        let supervisor = Supervisor {
            id,
            plan,
            launcher,
            siblings,
            slot: self.slots[id].clone(),
            spec: deployment.worker_spec(id, self.sockets.path()),
            files: deployment.files(id),
            files_changed: Arc::clone(&self.files_changed),
            settings: self.supervision.subscribe(),
            stop: self.stops[id].subscribe(),
        };
        self.supervisors.spawn(supervisor.run());
        Ok(())
    }

    async fn until_one_is_ready(&mut self, siblings: &Siblings) -> Result<(), Error> {
        tokio::select! {
            () = siblings.until_one_is_ready() => Ok(()),
            error = self.failure() => Err(error),
        }
    }
}

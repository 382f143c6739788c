//! The running supervisors, one for each replica and each reader.

use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;

use numaserve_protocol::WorkerSpec;
use numaserve_router::{Fleet, Pool, Slot};
use tempfile::TempDir;
use tokio::sync::{Notify, watch};
use tokio::task::JoinSet;

use super::deployment::Deployment;
use super::members::Member;
use crate::config::{Config, Placement, Supervision};
use crate::error::{Error, cannot};
use crate::host::launcher::Launcher;
use crate::host::{Binder, Machine};
use crate::supervisor::{Siblings, Stop, Supervisor, held_bytes};

pub struct Replicas {
    pub fleet: Arc<Fleet>,
    binder: Binder,
    sockets: TempDir,
    supervision: watch::Sender<Supervision>,
    /// By the running deployment's model.
    pub pools: Vec<Arc<Pool>>,
    pub running: Vec<Running>,
    /// How many supervisors there have been. Each has a socket of its own.
    started: usize,
    supervisors: JoinSet<Result<(), Error>>,
    /// A replica cannot restart, because its model has been overwritten.
    pub files_changed: Arc<Notify>,
}

pub struct Running {
    pub member: Member,
    pub pool: Arc<Pool>,
    pub slot: Slot,
    /// It has a receiver for as long as there is a supervisor.
    stop: watch::Sender<Option<Stop>>,
}

impl Replicas {
    pub fn new(fleet: Arc<Fleet>, supervision: Supervision) -> Result<Self, Error> {
        let private = std::fs::Permissions::from_mode(0o700);
        let sockets = tempfile::Builder::new().prefix("numaserve-").permissions(private).tempdir();
        Ok(Self {
            fleet,
            binder: Binder::new()?,
            sockets: sockets.map_err(cannot("make a folder for the workers' sockets"))?,
            supervision: watch::Sender::new(supervision),
            pools: Vec::new(),
            running: Vec::new(),
            started: 0,
            supervisors: JoinSet::new(),
            files_changed: Arc::default(),
        })
    }

    pub fn members_of(&self, deployment: &Deployment) -> Vec<Member> {
        deployment.members(self.sockets.path())
    }

    /// Gives the groups of which one must be ready before the daemon is.
    pub fn start_all(&mut self, deployment: &Deployment) -> Result<Vec<Arc<Siblings>>, Error> {
        self.bind_router(deployment);
        self.fleet.budget(deployment.plan.budgets());
        self.pools =
            deployment.models.iter().map(|model| self.fleet.add_model(model.config.names.clone())).collect();
        self.pools.iter().for_each(|pool| pool.set_replacing(true));
        let (members, mut awaited) = (self.members_of(deployment), Vec::new());
        for group in members.chunk_by(|a, b| (a.model, a.plan.is_some()) == (b.model, b.plan.is_some())) {
            // A model that takes turns is vouched for by its reader, and fails only its own requests.
            let takes_turns = group[0].seat.claim.takes_turns;
            let siblings =
                Arc::new(if takes_turns { Siblings::proven() } else { Siblings::starting(group.len()) });
            for member in group {
                self.start(
                    member.clone(),
                    Arc::clone(&self.pools[member.model]),
                    &deployment.config,
                    Arc::clone(&siblings),
                )?;
            }
            awaited.extend((!takes_turns).then_some(siblings));
        }
        self.pools.iter().for_each(|pool| pool.set_replacing(false));
        self.fleet.offer(self.pools.clone());
        Ok(awaited)
    }

    pub async fn until_one_is_ready(&mut self, siblings: &Siblings) -> Result<(), Error> {
        tokio::select! {
            () = siblings.until_one_is_ready() => Ok(()),
            error = self.failure() => Err(error),
        }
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

    /// It becomes the last of those that are running.
    pub fn start(
        &mut self,
        member: Member,
        pool: Arc<Pool>,
        config: &Config,
        siblings: Arc<Siblings>,
    ) -> Result<(), Error> {
        let nodes = if config.unbind.is_some() { &[][..] } else { &member.seat.nodes };
        let launcher = Launcher::new(&self.binder, &member.seat.cpus, nodes);
        match (launcher.unbound.as_ref().filter(|_| member.plan.is_some()), config.supervision.placement) {
            (Some(error), Placement::Strict) => return Err(Error::Unbound(member.seat.id, error.clone())),
            (Some(error), Placement::Warn) => {
                tracing::warn!("replica {} runs on, but {error}", member.seat.id)
            }
            (None, _) => {}
        }
        let (slot, stop) = (pool.add_replica(member.seat.clone()), watch::Sender::new(None));
        self.started += 1;
        let supervisor = Supervisor {
            plan: member.plan.clone(),
            launcher,
            siblings,
            slot: slot.clone(),
            spec: WorkerSpec {
                socket: self.sockets.path().join(format!("{}.sock", self.started)),
                ..member.spec.clone()
            },
            files: Arc::clone(&member.files),
            files_changed: Arc::clone(&self.files_changed),
            settings: self.supervision.subscribe(),
            stop: stop.subscribe(),
        };
        self.supervisors.spawn(supervisor.run());
        self.running.push(Running { member, pool, slot, stop });
        Ok(())
    }

    /// Lets one of those that are running finish its request, and removes it.
    pub async fn retire(&mut self, at: usize) {
        self.running[at].stop.send_replace(Some(Stop::AfterItsRequest));
        self.running[at].stop.closed().await;
        self.running.remove(at).slot.remove();
    }

    pub fn supervise(&self, supervision: Supervision) {
        self.supervision.send_replace(supervision);
    }

    /// Gives a way to measure `machine` as if the workers' memory were free. Detecting it again would see only the
    /// router's CPUs.
    pub fn machine_without_workers(&self, machine: Machine) -> impl Fn() -> Machine + use<> {
        let workers = Vec::from_iter(
            self.running.iter().map(|Running { member, slot, .. }| (slot.clone(), member.seat.clone())),
        );
        move || {
            let mut machine = machine.clone().remeasured();
            let nodes = Vec::from_iter(machine.nodes.iter().map(|node| node.id));
            for (slot, seat) in &workers {
                let held = slot.pid().and_then(|pid| held_bytes(pid, seat.place)).unwrap_or(0);
                let planned: u64 = seat.claim.bytes[..nodes.len()].iter().sum();
                for (&node, &share) in nodes.iter().zip(&seat.claim.bytes) {
                    let bytes = u128::from(held) * u128::from(share) / u128::from(planned.max(1));
                    machine.give_back(node, bytes.try_into().unwrap_or(held));
                }
            }
            machine
        }
    }

    pub fn bind_router(&self, deployment: &Deployment) {
        if let Err(error) = self.binder.bind_all_threads(&deployment.plan.router_cpus) {
            tracing::warn!("the router may run on any core: {error}");
        }
    }

    pub async fn stop(self) {
        self.running.iter().for_each(|running| _ = running.stop.send_replace(Some(Stop::Now)));
        self.supervisors.join_all().await;
    }
}

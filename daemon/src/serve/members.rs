//! The workers that a deployment calls for: each model's replicas, and its reader if it has one.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use numaserve_protocol::{CacheSpec, LendingSpec, WorkerSpec};
use numaserve_router::{Claim, Residence, Seat};

use super::deployment::Deployment;
use crate::plan::{ReaderPlan, ReplicaPlan};
use crate::supervisor::HeldFiles;

#[derive(Clone)]
pub struct Member {
    /// Among the deployment's.
    pub model: usize,
    pub seat: Seat,
    /// A reader has none.
    pub plan: Option<ReplicaPlan>,
    /// It gets its socket when it is started.
    pub spec: WorkerSpec,
    pub files: Arc<HeldFiles>,
}

impl Member {
    /// Whether a worker that was started for one serves for the other.
    pub fn runs_as(&self, other: &Self) -> bool {
        let cores = |member: &Self| {
            member.plan.as_ref().map(|plan| (plan.place, plan.cpus.clone(), plan.threads.clone()))
        };
        (self.seat.edition, &self.seat.nodes, cores(self))
            == (other.seat.edition, &other.seat.nodes, cores(other))
    }

    /// Which of its model's workers it is.
    pub fn role(&self) -> Option<usize> {
        self.plan.as_ref().map(|plan| plan.place)
    }

    /// Whether the scheduler may unload it for another's sake.
    pub fn gives_way(&self) -> bool {
        self.seat.claim.takes_turns && self.seat.claim.residence != Residence::Always
    }
}

impl Deployment {
    /// The readers come first. Their sockets are in the folder `sockets`.
    pub fn members(&self, sockets: &Path) -> Vec<Member> {
        let replicas =
            self.plan.replicas.iter().enumerate().map(|(id, plan)| self.replica(id, plan, sockets));
        self.plan.readers.iter().map(|reader| self.reader(reader, sockets)).chain(replicas).collect()
    }

    fn reader(&self, &ReaderPlan { model, node, bytes }: &ReaderPlan, sockets: &Path) -> Member {
        let first = self.plan.replicas_of(model).next().expect("every model has a replica");
        let Member { seat, spec, files, .. } = self.replica(0, first, sockets);
        let claim = Claim {
            bytes: self.plan.charge([(node, bytes)].into_iter()),
            is_reader: true,
            ..Claim::default()
        };
        let seat = Seat { nodes: vec![node], cpus: self.plan.router_cpus.clone(), claim, ..seat };
        let spec = WorkerSpec { is_reader: true, lending: None, prompt_cache: CacheSpec::default(), ..spec };
        Member { model, seat, plan: None, spec, files }
    }

    fn replica(&self, id: usize, plan: &ReplicaPlan, sockets: &Path) -> Member {
        let (seat, spec) = (self.seat(id, plan), self.worker_spec(plan, sockets));
        Member {
            model: plan.model,
            seat,
            plan: Some(plan.clone()),
            spec,
            files: Arc::clone(&self.models[plan.model].held),
        }
    }

    fn seat(&self, id: usize, plan: &ReplicaPlan) -> Seat {
        let cores = self.plan.machine.cores().filter(|core| plan.cpus.contains(&core.cpus[0]));
        let model = &self.models[plan.model];
        let computing = BTreeSet::from_iter(plan.threads.prefill.iter().chain(&plan.threads.decode).copied());
        Seat {
            id,
            place: plan.place,
            model: model.config.names[0].clone(),
            source: model.config.source.name(),
            edition: model.edition,
            sockets: Vec::from_iter(BTreeSet::from_iter(cores.map(|core| core.socket))),
            nodes: plan.nodes.clone(),
            cpus: plan.cpus.clone(),
            prefill_threads: plan.threads.prefill.len(),
            decode_threads: plan.threads.decode.len(),
            claim: Claim {
                cpus: computing.into_iter().collect(),
                bytes: self.plan.charge(plan.bytes_on_nodes()),
                residence: plan.residence,
                takes_turns: plan.takes_turns,
                is_reader: false,
            },
        }
    }

    fn worker_spec(&self, plan: &ReplicaPlan, sockets: &Path) -> WorkerSpec {
        let model = &self.models[plan.model];
        let for_each_place = |end| {
            let places = self.plan.replicas_of(plan.model).map(|replica| replica.place);
            places.map(|place| sockets.join(format!("{}-{place}.{end}", model.edition))).collect()
        };
        WorkerSpec {
            model_files: model.files.model.parts.clone(),
            header: model.files.header().into(),
            socket: Default::default(),
            context: plan.footprint.context,
            batch_tokens: plan.footprint.batch_tokens,
            threads: plan.threads.clone(),
            engine: model.files.engine.choosing_heads(plan.footprint.with_heads),
            chat: model.config.chat.clone(),
            defaults: model.config.defaults.clone(),
            lending: plan.mailbox.map(|mailbox| LendingSpec {
                edition: model.edition,
                sockets: for_each_place("lend"),
                core_flags: for_each_place("taken"),
                own_place: plan.place,
                siblings: self.plan.siblings(plan),
                cache_bytes: mailbox.cache_bytes,
            }),
            split: plan.shares.clone(),
            streaming: None,
            is_reader: false,
            drops_page_cache: !plan.has_room_for_file,
            prompt_cache: CacheSpec {
                memory_bytes: plan.footprint.prompt_cache,
                disk: self.config.prompt_cache_disk.clone().filter(|_| plan.footprint.prompt_cache > 0),
            },
        }
    }
}

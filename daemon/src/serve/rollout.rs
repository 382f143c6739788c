//! Brings the running workers to another deployment, one at a time, and back again if one of them fails.

use std::sync::Arc;

use numaserve_router::{App, Pool, Residence, Seat};

use super::control::Changes;
use super::deployment::{Deployment, Model};
use super::members::Member;
use super::replicas::{Replicas, Running};
use crate::error::Error;
use crate::supervisor::Siblings;

pub async fn roll_out(
    app: &App,
    replicas: &mut Replicas,
    old: &Deployment,
    new: &Deployment,
) -> Result<Changes, Error> {
    let (old_pools, name) = (replicas.pools.clone(), |model: &Model| model.config.names[0].clone());
    let pool = |model: &Model| {
        model.predecessor.map_or_else(
            || app.fleet.add_model(model.config.names.clone()),
            |old| Arc::clone(&old_pools[old]),
        )
    };
    let mut forward = Rollout::new(replicas, new, new.models.iter().map(pool).collect());
    let outcome = forward.advance(app).await;
    let new_pools = forward.pools;
    if outcome.is_err() {
        Rollout::new(replicas, old, old_pools.clone()).go_back().await?;
    }
    old_pools.iter().chain(&new_pools).for_each(|pool| pool.set_replacing(false));
    let is_gone = |&at: &usize| new.models.iter().all(|model| model.predecessor != Some(at));
    Ok(Changes {
        replaced_replicas: outcome?,
        added_models: new.models.iter().filter(|model| model.predecessor.is_none()).map(name).collect(),
        removed_models: (0..old.models.len()).filter(is_gone).map(|at| name(&old.models[at])).collect(),
    })
}

struct Rollout<'a> {
    replicas: &'a mut Replicas,
    target: &'a Deployment,
    members: Vec<Member>,
    /// By the target's model.
    pools: Vec<Arc<Pool>>,
    /// The models that take turns and have yet to show that they load: those that were in memory, or are to be kept there.
    untried: Vec<usize>,
}

impl<'a> Rollout<'a> {
    fn new(replicas: &'a mut Replicas, target: &'a Deployment, pools: Vec<Arc<Pool>>) -> Self {
        let members = replicas.members_of(target);
        let is_in_memory = |member: &&Member| {
            let mut running =
                replicas.running.iter().filter(|running| Arc::ptr_eq(&running.pool, &pools[member.model]));
            !member.gives_way()
                || running.any(|running| running.member.plan.is_some() && running.slot.pid().is_some())
        };
        let untried = members
            .iter()
            .filter(|member| member.seat.claim.takes_turns)
            .filter(is_in_memory)
            .map(|member| member.model)
            .collect();
        Self { members, replicas, target, pools, untried }
    }

    /// Gives how many replicas it started for models that were there before.
    async fn advance(&mut self, app: &App) -> Result<usize, Error> {
        let lacking = self.begin();
        for member in &lacking {
            if app.is_draining() {
                return Err(Error::Interrupted);
            }
            self.bring_in(member).await?;
        }
        self.commit().await;
        Ok(lacking
            .iter()
            .filter(|member| member.plan.is_some() && self.target.models[member.model].predecessor.is_some())
            .count())
    }

    async fn go_back(mut self) -> Result<(), Error> {
        for member in self.begin() {
            // One whose old file has been overwritten cannot load it again, so the worker that replaced it stays.
            if let Some(successor) = self.counterpart(&member).filter(|_| !member.files.are_intact()) {
                self.members
                    .push(Member { model: member.model, ..self.replicas.running[successor].member.clone() });
            } else if let Err(error) = self.bring_in(&member).await {
                tracing::error!("the old config does not start either: {error}");
                self.start(&member, Arc::new(Siblings::proven()))?;
            }
        }
        self.commit().await;
        Ok(())
    }

    /// Gives the members that are not running, in the order in which to start them.
    fn begin(&mut self) -> Vec<Member> {
        self.replicas.fleet.budget(self.target.plan.budgets());
        // Those that stay may now have to give way to the others.
        self.reseat(|old, new| Seat { claim: new.claim.clone(), ..old.clone() });
        let mut lacking = self.members.clone();
        lacking.retain(|member| !self.replicas.running.iter().any(|running| running.member.runs_as(member)));
        lacking.iter().for_each(|member| self.pools[member.model].set_replacing(true));
        // Readers, and then replicas that are down: if the new config fails there, no capacity is lost.
        let is_up = |member: &Member| {
            self.counterpart(member).is_some_and(|at| self.replicas.running[at].slot.pid().is_some())
        };
        lacking.sort_by_key(|member| (member.plan.is_some(), is_up(member)));
        lacking
    }

    /// Retires what is in its way, and starts it. Waits until it is ready, unless it may load later.
    async fn bring_in(&mut self, member: &Member) -> Result<(), Error> {
        while let Some(at) = self.obstacle(member) {
            self.retire(at).await;
        }
        let (mut on_trial, trial) = (member.clone(), Arc::new(Siblings::on_trial()));
        if member.seat.claim.takes_turns {
            if !self.untried.contains(&member.model) {
                return self.start(member, Arc::new(Siblings::proven()));
            }
            self.untried.retain(|&model| model != member.model);
            // So that it loads with no request.
            on_trial.seat.claim.residence = Residence::Always;
        }
        self.start(&on_trial, Arc::clone(&trial))?;
        let (outcome, last) =
            (self.replicas.until_one_is_ready(&trial).await, self.replicas.running.len() - 1);
        if outcome.is_err() {
            self.replicas.retire(last).await;
        } else {
            self.replicas.running[last].slot.reseat(member.seat.clone());
            self.replicas.running[last].member = member.clone();
        }
        outcome
    }

    fn start(&mut self, member: &Member, siblings: Arc<Siblings>) -> Result<(), Error> {
        self.replicas.start(
            member.clone(),
            Arc::clone(&self.pools[member.model]),
            &self.target.config,
            siblings,
        )
    }

    async fn commit(&mut self) {
        for (pool, model) in self.pools.iter().zip(&self.target.models) {
            self.replicas.fleet.rename(pool, model.config.names.clone());
        }
        self.replicas.fleet.offer(self.pools.clone());
        while let Some(at) = self.find_obsolete(|_| true) {
            self.retire(at).await;
        }
        self.reseat(|_, new| new.clone());
        self.replicas.pools.clone_from(&self.pools);
        self.replicas.bind_router(self.target);
    }

    /// A model that is to go first answers the requests that it has.
    async fn retire(&mut self, at: usize) {
        let Running { pool, slot, .. } = &self.replicas.running[at];
        if !self.pools.iter().any(|own| Arc::ptr_eq(own, pool)) {
            let fleet = &self.replicas.fleet;
            fleet.offer(fleet.offered().into_iter().filter(|other| !Arc::ptr_eq(other, pool)).collect());
            pool.drained().await;
        }
        tracing::info!("retiring {}", slot.title());
        self.replicas.retire(at).await;
    }

    /// A running worker that must go before `member` can start: its counterpart, or one that has its cores or its memory.
    fn obstacle(&self, member: &Member) -> Option<usize> {
        let claim = &member.seat.claim;
        let has_its_cores = |Running { member: other, .. }: &Running| {
            let other = &other.seat.claim;
            !(claim.takes_turns && other.takes_turns) && other.cpus.iter().any(|cpu| claim.cpus.contains(cpu))
        };
        let firm =
            || self.replicas.running.iter().map(|running| &running.member).filter(|other| !other.gives_way());
        let is_overfull = |(memory, budget): (usize, u64)| {
            firm().chain([member]).map(|one| one.seat.claim.bytes[memory]).sum::<u64>() > budget
        };
        let overfull = Vec::from_iter(
            self.target
                .plan
                .budgets()
                .into_iter()
                .enumerate()
                .filter(|&one| is_overfull(one))
                .map(|(memory, _)| memory),
        );
        let has_its_memory = |Running { member: other, .. }: &Running| {
            !other.gives_way()
                && overfull
                    .iter()
                    .any(|&memory| claim.bytes[memory] > 0 && other.seat.claim.bytes[memory] > 0)
        };
        self.counterpart(member)
            .or_else(|| self.find_obsolete(has_its_cores))
            .or_else(|| self.find_obsolete(has_its_memory))
    }

    /// The running worker whose part `member` takes over.
    fn counterpart(&self, member: &Member) -> Option<usize> {
        self.find_obsolete(|running| {
            Arc::ptr_eq(&running.pool, &self.pools[member.model]) && running.member.role() == member.role()
        })
    }

    fn find_obsolete(&self, is_it: impl Fn(&Running) -> bool) -> Option<usize> {
        let is_obsolete =
            |running: &Running| !self.members.iter().any(|member| member.runs_as(&running.member));
        self.replicas.running.iter().position(|running| is_obsolete(running) && is_it(running))
    }

    /// Gives each worker that stays a seat made of its old one and its new one.
    fn reseat(&mut self, merge: fn(&Seat, &Seat) -> Seat) {
        for Running { member, slot, .. } in &mut self.replicas.running {
            if let Some(new) = self.members.iter().find(|new| new.runs_as(member)) {
                member.seat = merge(&member.seat, &new.seat);
                slot.reseat(member.seat.clone());
            }
        }
    }
}

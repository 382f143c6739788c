//! Which replicas are in memory: when one loads, and which others make room for it.

use std::time::{Duration, Instant};

use ordered_float::OrderedFloat;

use super::forecast::Unmeasured::Guessed;
use super::lane::{Lane, Leaving, Stay};
use super::queue::{Queue, Request};
use super::{Order, ReplicaId, ReplicaState, Residence, Scheduler};

/// A model that is in use stays for this many times its load, so that loads take a small part of the time,
const TURN_IN_LOADS: f64 = 4.0;
/// and for this many requests.
const FEWEST_REQUESTS_IN_TURN: usize = 2;
/// Within its turn, it waits this long at most for a client to send its next request.
const LONGEST_PAUSE_IN_TURN: Duration = Duration::from_secs(2);

pub(super) struct Load {
    pub replica: ReplicaId,
    /// Those that must be unloaded first.
    victims: Vec<ReplicaId>,
}

/// Why a model cannot load now.
pub(super) enum Obstacle {
    /// This replica is its best place, but other work has its cores.
    Cores(ReplicaId),
    /// Other models are having their turns.
    Memory {
        until: Option<Instant>,
    },
    NoReplica,
}

impl Scheduler {
    pub(super) fn can_load_now(&self, replica: ReplicaId) -> bool {
        self.may_load(&self.lanes[&replica]) && !self.are_cores_taken(replica)
    }

    fn may_load(&self, lane: &Lane) -> bool {
        lane.can_load()
            && lane.is_on_demand()
            && self.models[&lane.model].failed_on.is_none()
            && !self.is_closed
    }

    /// For a request whose model is in memory nowhere.
    pub(super) fn first_load(
        &self,
        request: &Request,
        reserved: &[ReplicaId],
        now: Instant,
    ) -> Result<Load, Obstacle> {
        let mut places = self.lanes_of(request.model).filter(|(_, lane)| self.may_load(lane)).peekable();
        places.peek().ok_or(Obstacle::NoReplica)?;
        // A replica with cores of its own has memory of its own too, whoever has been using that.
        let loads = places.filter_map(|(replica, lane)| {
            self.load(replica, |other| {
                !lane.claim.takes_turns || self.turn_end(other, request, now).is_none()
            })
        });
        let is_blocked = |replica| self.are_cores_taken(replica) || self.is_barred(replica, reserved);
        let wait = |replica| OrderedFloat(self.seconds_until_free(replica, Guessed, now));
        match loads.min_by_key(|load| (is_blocked(load.replica), wait(load.replica), self.harm(load))) {
            Some(load) if is_blocked(load.replica) => Err(Obstacle::Cores(load.replica)),
            Some(load) => Ok(load),
            None => Err(Obstacle::Memory {
                until: self.lanes.values().filter_map(|lane| self.turn_end(lane, request, now)).min(),
            }),
        }
    }

    /// One more copy of the model that `first` waits for, and from when it is worth its load.
    pub(super) fn further_load(
        &self,
        queue: &Queue,
        first: &Request,
        reserved: &[ReplicaId],
        now: Instant,
    ) -> Option<(Load, Instant)> {
        let lanes = self.lanes_of(first.model);
        let loaded = lanes.clone().filter(|(_, lane)| lane.takes_requests());
        let newest = loaded.clone().filter_map(|(_, lane)| Some(lane.stay?.since)).max()?;
        let is_unused = |other: &Lane| !self.is_in_use(other) && self.turn_end(other, first, now).is_none();
        let places = lanes
            .clone()
            .filter(|&(replica, _)| self.can_load_now(replica) && !self.is_barred(replica, reserved));
        let load = places
            .filter_map(|(replica, _)| self.load(replica, is_unused))
            .min_by_key(|load| self.harm(load));
        let load = load.filter(|_| !lanes.clone().any(|(_, lane)| lane.is_loading()))?;

        let others =
            queue.requests().filter(|other| other.model == first.model && other.ticket != first.ticket);
        let backlog: f64 = others.map(|other| self.pace_of(first.model, Guessed).seconds(other.effort)).sum();
        let free_in = loaded
            .clone()
            .map(|(replica, _)| self.seconds_until_free(replica, Guessed, now))
            .reduce(f64::min)?;
        let wait = free_in + backlog / loaded.count() as f64;
        // Forecasts err, so the time that the request has waited counts too.
        let shortfall = self.load_seconds(&self.lanes[&load.replica], Guessed) - wait;
        Some((load, first.since.max(newest) + Duration::from_secs_f64(shortfall.max(0.0))))
    }

    /// Until when a loaded replica keeps its memory from `waiter`.
    fn turn_end(&self, lane: &Lane, waiter: &Request, now: Instant) -> Option<Instant> {
        let Stay { since, last_used, requests } =
            lane.stay.filter(|_| lane.takes_requests() && !self.is_spare_copy(lane))?;
        let load = Duration::from_secs_f64(self.load_seconds(lane, Guessed));
        let patience_end = waiter.since + self.limits.max_wait / 2;
        let end = match requests {
            // Or two models could put each other out for ever.
            0 => now + LONGEST_PAUSE_IN_TURN,
            1..FEWEST_REQUESTS_IN_TURN => patience_end,
            _ => patience_end.min(since + load.mul_f64(TURN_IN_LOADS)),
        };
        // A request that came after the last one ended may well be from the same client, who then sends no other.
        let pause_end = (requests > 0 && waiter.since <= last_used)
            .then(|| end.min(last_used + load.min(LONGEST_PAUSE_IN_TURN)));
        if self.is_in_use(lane) { Some(end) } else { pause_end }.filter(|&end| now < end)
    }

    fn is_in_use(&self, lane: &Lane) -> bool {
        lane.state.ticket().is_some() || self.totals(lane.model).requests > 0
    }

    fn is_spare_copy(&self, lane: &Lane) -> bool {
        self.lanes_of(lane.model).filter(|(_, own)| own.takes_requests()).count() > 1
    }

    /// The lower, the sooner it gives way.
    fn worth(&self, lane: &Lane) -> (bool, bool, bool, Option<Instant>) {
        (
            lane.state.ticket().is_some(),
            !self.is_spare_copy(lane),
            self.is_in_use(lane),
            lane.stay.map(|stay| stay.last_used),
        )
    }

    fn harm(&self, load: &Load) -> impl Ord + use<> {
        let worst = load.victims.iter().map(|victim| self.worth(&self.lanes[victim])).max();
        let lane = &self.lanes[&load.replica];
        // Of equal places the emptiest, so that models spread over the nodes.
        (worst, lane.rivals.iter().filter(|rival| self.lanes[rival].keeps_memory()).count())
    }

    /// `None` unless the replica fits once some of those that `may_go` have gone.
    fn load(&self, replica: ReplicaId, may_go: impl Fn(&Lane) -> bool) -> Option<Load> {
        let can_go = |lane: &Lane| lane.takes_requests() && lane.claim.takes_turns && lane.is_on_demand();
        let mut victims = Vec::from_iter(
            self.lanes
                .keys()
                .copied()
                .filter(|other| can_go(&self.lanes[other]) && may_go(&self.lanes[other])),
        );
        let fits = |victims: &[ReplicaId]| {
            self.fits(replica, |other, lane| lane.keeps_memory() && !victims.contains(&other))
        };
        if !fits(&victims) {
            return None;
        }
        // Each is spared if it can be, the worthiest first.
        victims.sort_by_key(|victim| self.worth(&self.lanes[victim]));
        for at in (0..victims.len()).rev() {
            let victim = victims.remove(at);
            if !fits(&victims) {
                victims.push(victim);
            }
        }
        Some(Load { replica, victims })
    }

    /// Beside those that `counts`. Only the memories that it needs matter.
    fn fits(&self, replica: ReplicaId, counts: impl Fn(ReplicaId, &Lane) -> bool) -> bool {
        let others = Vec::from_iter(
            self.lanes.iter().filter(|&(&other, lane)| other != replica && counts(other, lane)),
        );
        let used =
            |memory: usize| others.iter().filter_map(|(_, lane)| lane.claim.bytes.get(memory)).sum::<u64>();
        let mut needs = self.lanes[&replica].claim.bytes.iter().zip(&self.budgets).enumerate();
        needs.all(|(memory, (&bytes, &budget))| bytes == 0 || used(memory) + bytes <= budget)
    }

    /// The replica takes its cores at once, and loads when its victims have gone.
    pub(super) fn begin_load(&mut self, Load { replica, victims }: Load, now: Instant) {
        victims
            .into_iter()
            .for_each(|victim| self.change(victim, |lane| lane.leaving = Some(Leaving::Unloaded)));
        self.change(replica, |lane| (lane.state, lane.is_wanted) = (ReplicaState::Loading, false));
        self.see_off_and_load(now);
    }

    pub(super) fn see_off_and_load(&mut self, now: Instant) {
        for replica in Vec::from_iter(self.lanes.keys().copied()) {
            let lane = &self.lanes[&replica];
            if let Some(leaving) = lane.leaving.filter(|_| lane.is_idle()) {
                let (state, order) = match leaving {
                    Leaving::Retired => (ReplicaState::Down, Order::Retire),
                    Leaving::Unloaded => (ReplicaState::Unloaded, Order::Unload),
                };
                self.change(replica, |lane| lane.lose_worker(state));
                self.order(replica, order);
            } else if lane.is_loading() && lane.stay.is_none() {
                if self.fits(replica, |_, other| other.stay.is_some()) {
                    self.change(replica, |lane| {
                        lane.stay = Some(Stay { since: now, last_used: now, requests: 0 })
                    });
                    self.order(replica, Order::Load);
                } else if !self.fits(replica, |_, other| other.keeps_memory()) {
                    // A reload has taken the room that it was promised.
                    self.change(replica, |lane| lane.state = ReplicaState::Unloaded);
                }
            }
        }
    }

    pub(super) fn finish_load(&mut self, replica: ReplicaId, now: Instant) {
        let Some(lane) = self.lanes.get_mut(&replica) else { return };
        (lane.state, lane.has_failed) = (ReplicaState::Idle, false);
        let stay = lane.stay.replace(Stay { since: now, last_used: now, requests: 0 });
        if let Some(stay) = stay.filter(|_| !lane.claim.is_reader) {
            let (model, size, seconds) = (lane.model, lane.claim.size(), (now - stay.since).as_secs_f64());
            self.loading.learn(size, seconds);
            self.model_mut(model).loading.learn(size, seconds);
        }
    }

    /// Loads those that are always to be in memory. Gives the ones that must wait for their cores.
    pub(super) fn load_permanent(&mut self, now: Instant) -> Vec<ReplicaId> {
        let mut reserved = Vec::new();
        for replica in Vec::from_iter(self.lanes.keys().copied()) {
            let lane = &self.lanes[&replica];
            let is_put_off = lane.has_failed && self.totals(lane.model).checked == 0;
            if lane.is_on_demand() || !lane.can_load() || is_put_off || self.is_closed {
                continue;
            } else if self.are_cores_taken(replica) || self.is_barred(replica, &reserved) {
                reserved.push(replica);
            } else if let Some(load) = self.load(replica, |_| true) {
                self.begin_load(load, now);
            }
        }
        reserved
    }

    /// Fills spare memory while cores are idle: first with a copy of each model, and then with more.
    pub(super) fn preload(&mut self, reserved: &[ReplicaId], now: Instant) {
        let is_candidate = |lane: &Lane| lane.is_wanted && lane.is_on_demand();
        while self.lanes.values().any(is_candidate) {
            let mut loads = Vec::new();
            for replica in Vec::from_iter(
                self.lanes.keys().copied().filter(|replica| is_candidate(&self.lanes[replica])),
            ) {
                // One with cores of its own has memory of its own too, which others have only borrowed.
                let lane = &self.lanes[&replica];
                match self.load(replica, |_| !lane.claim.takes_turns).filter(|_| self.may_load(lane)) {
                    Some(load) => loads.push(load),
                    None => self.change(replica, |lane| lane.is_wanted = false),
                }
            }
            let is_further = |load: &Load| {
                self.lanes_of(self.lanes[&load.replica].model).any(|(_, lane)| lane.is_resident())
            };
            // While replicas are being added, more models may be to come.
            let has_first =
                !loads.iter().all(is_further) || self.models.values().any(|model| model.is_replacing);
            let may_begin = |load: &Load| {
                let lane = &self.lanes[&load.replica];
                let is_wanted_by_others =
                    self.queues.get(&self.cores_of(lane.model)).is_some_and(|queue| queue.len() > 0);
                let is_blocked = self.are_cores_taken(load.replica) || self.is_barred(load.replica, reserved);
                let gives_way = is_wanted_by_others || has_first && is_further(load);
                !(is_blocked || lane.claim.takes_turns && gives_way)
            };
            let Some(load) = loads.into_iter().find(may_begin) else { return };
            self.begin_load(load, now);
        }
    }

    /// Has those leave that have been idle for too long. Gives when the next one will have been.
    pub(super) fn unload_unused(&mut self, now: Instant) -> Option<Instant> {
        let end = |lane: &Lane| {
            let Residence::OnDemand { idle_limit: Some(limit) } = lane.claim.residence else { return None };
            lane.stay
                .filter(|_| lane.is_idle() && lane.takes_requests() && !self.is_in_use(lane))
                .map(|stay| stay.last_used + limit)
        };
        let ends =
            Vec::from_iter(self.lanes.iter().filter_map(|(&replica, lane)| Some((replica, end(lane)?))));
        for &(replica, _) in ends.iter().filter(|&&(_, end)| end <= now) {
            self.change(replica, |lane| lane.leaving = Some(Leaving::Unloaded));
        }
        ends.into_iter().map(|(_, end)| end).filter(|&end| now < end).min()
    }
}

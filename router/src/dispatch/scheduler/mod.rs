//! Who runs where, and which models are in memory. A state machine with no clock, I/O or await: events go in and
//! decisions come out.

mod admission;
mod choice;
mod estimate;
mod events;
mod forecast;
mod lane;
mod queue;
mod residence;

use std::collections::{BTreeMap, HashMap};
use std::time::Instant;

use choice::Action;
pub(crate) use estimate::Work;
use estimate::{Effort, Rate, Record, UsualOutput};
pub use events::Limits;
pub(crate) use events::{Decision, Event, Order, Refusal, Report};
pub(crate) use lane::ReplicaState;
pub use lane::{Claim, Residence};
use lane::{Job, Lane, Leaving, Sponsor};
use queue::{Queue, Request};

/// Rises with arrival.
pub(crate) type TicketId = u64;
/// Neither is ever used twice.
pub(crate) type ModelId = usize;
pub(crate) type ReplicaId = usize;

/// Keys compete only where they want the same cores, so each such set of cores has a queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Cores {
    Shared,
    Of(ModelId),
}

#[derive(Default)]
struct Model {
    /// Of all its replicas together.
    record: Record,
    usual_output: UsualOutput,
    loading: Rate,
    is_replacing: bool,
    /// The replica whose load has just failed.
    failed_on: Option<ReplicaId>,
}

pub(crate) struct Scheduler {
    limits: Limits,
    budgets: Vec<u64>,
    models: BTreeMap<ModelId, Model>,
    lanes: BTreeMap<ReplicaId, Lane>,
    queues: BTreeMap<Cores, Queue>,
    /// Until their runs are reported over, which may be after their workers have gone.
    running: HashMap<TicketId, (Cores, Request)>,
    /// In bytes, of all models together.
    loading: Rate,
    last_event: Option<Instant>,
    /// When a choice that was put off is due.
    reconsider_at: Option<Instant>,
    is_closed: bool,
    decisions: Vec<Decision>,
}

impl Scheduler {
    pub(crate) fn new(limits: Limits) -> Self {
        Self {
            limits,
            budgets: Vec::new(),
            models: BTreeMap::new(),
            lanes: BTreeMap::new(),
            queues: BTreeMap::new(),
            running: HashMap::new(),
            loading: Rate::default(),
            last_event: None,
            reconsider_at: None,
            is_closed: false,
            decisions: Vec::new(),
        }
    }

    pub(crate) fn add_model(&mut self) -> ModelId {
        self.models.insert(self.models.len(), Model::default());
        self.models.len() - 1
    }

    pub(crate) fn limits(&self) -> Limits {
        self.limits
    }

    /// Whether the model's requests may wait though nothing can check them now.
    pub(crate) fn expects_replica(&self, model: ModelId) -> bool {
        !self.is_closed
            && (self.models[&model].is_replacing
                || self.lanes_of(model).any(|(_, lane)| lane.claim.is_reader))
    }

    /// A replica of it can serve, or its reader stands in until one is loaded.
    pub(crate) fn is_ready(&self, model: ModelId) -> bool {
        self.lanes_of(model).any(|(_, lane)| lane.state.can_serve())
    }

    /// A ticket that holds no replica is waiting, or its worker has already gone.
    pub(crate) fn holder(&self, ticket: TicketId) -> Option<ReplicaId> {
        self.lanes
            .iter()
            .find_map(|(&replica, lane)| (lane.state.ticket() == Some(ticket)).then_some(replica))
    }

    pub(crate) fn state_of(&self, replica: ReplicaId) -> ReplicaState {
        self.lanes[&replica].shown_state()
    }

    /// Whether another replica computes or loads on some of its cores.
    fn are_cores_taken(&self, replica: ReplicaId) -> bool {
        self.lanes[&replica].rivals.iter().any(|rival| self.lanes[rival].holds_cores())
    }

    /// Of the idle replicas that share cores and have a busy sibling, the oldest may help it.
    pub(crate) fn may_lend(&self, replica: ReplicaId) -> bool {
        let could_lend = |lane: &Lane| {
            lane.takes_requests() && self.running.values().any(|(_, request)| request.model == lane.model)
        };
        !self.are_cores_taken(replica)
            && !self.lanes[&replica]
                .rivals
                .iter()
                .any(|&rival| rival < replica && could_lend(&self.lanes[&rival]))
    }

    /// The replicas that can check a request: idle ones first, then the reader, and last those that may have stalled.
    pub(crate) fn checkers(&self, model: ModelId, ticket: TicketId) -> Vec<ReplicaId> {
        let mut lanes = Vec::from_iter(self.lanes_of(model).filter(|(_, lane)| lane.state.can_serve()));
        let turn = ticket.checked_rem(lanes.len() as u64).and_then(|turn| turn.try_into().ok());
        lanes.rotate_left(turn.unwrap_or(0));
        lanes.sort_by_key(|(_, lane)| (lane.is_silent, lane.claim.is_reader, !lane.is_idle()));
        lanes.into_iter().map(|(replica, _)| replica).collect()
    }

    /// While nothing can check them, those that are unchecked wait too.
    pub(crate) fn waiting(&self, model: ModelId) -> usize {
        let totals = self.totals(model);
        if self.expects_replica(model) && !self.is_ready(model) { totals.requests } else { totals.checked }
    }

    /// The requests of any model that run on the model's cores or wait for them.
    pub(crate) fn demand_for_cores(&self, model: ModelId) -> usize {
        let cores = self.cores_of(model);
        let running = self.running.values().filter(|(own, _)| *own == cores).count();
        running + self.queues.get(&cores).map_or(0, Queue::len).max(self.waiting(model))
    }

    /// When something is next due if nothing else happens.
    pub(crate) fn alarm(&self) -> Option<Instant> {
        let deadlines = self.queues.values().filter_map(Queue::first_deadline).map(|(deadline, _)| deadline);
        deadlines.chain(self.reconsider_at).min()
    }

    pub(crate) fn handle(&mut self, event: Event, now: Instant) -> Vec<Decision> {
        let passed = self.last_event.replace(now).map(|last| now - last).unwrap_or_default();
        self.queues.values_mut().for_each(|queue| queue.pass(passed));
        self.record(event, now);
        self.dispatch(now);
        self.expire(now);
        std::mem::take(&mut self.decisions)
    }

    fn record(&mut self, event: Event, now: Instant) {
        match event {
            Event::Came { ticket, model, tenant, bytes } => {
                self.admit(Request::new(ticket, model, tenant, bytes, now), now)
            }
            Event::Checked(ticket, work) => {
                if let Some(request) = self.remove(ticket) {
                    let model = request.model;
                    self.enqueue(Request { work, ..request }, now);
                    self.refuse_if_too_far_back(model, ticket, now);
                }
            }
            Event::Abandoned(ticket) => {
                self.change_holder(ticket, |lane| lane.state = ReplicaState::Stopping(ticket))
            }
            Event::Ended(ticket, report) => self.end(ticket, report, now),
            Event::Broke { ticket, again } => {
                self.holder(ticket).into_iter().for_each(|replica| self.order(replica, Order::Kill));
                self.change_holder(ticket, |lane| {
                    lane.lose_worker(ReplicaState::Down);
                    lane.is_runaway = true;
                });
                self.stop(ticket)
                    .filter(|_| again)
                    .into_iter()
                    .for_each(|request| self.enqueue(request, now));
            }
            Event::Declined(ticket) => {
                self.change_holder(ticket, |lane| (lane.state, lane.is_silent) = (ReplicaState::Idle, true));
                self.stop(ticket).into_iter().for_each(|request| self.enqueue(request, now));
            }
            Event::Planned { replica, model, claim } => {
                self.lanes.entry(replica).or_insert_with(|| Lane::of(model)).claim = claim;
                self.rearrange();
            }
            Event::Removed(replica) => {
                self.forget_failure(replica);
                self.end_sponsorship(replica);
                self.lanes.remove(&replica);
                self.rearrange();
            }
            Event::Budgeted(budgets) => self.budgets = budgets,
            Event::Changed(model) => {
                let model = self.model_mut(model);
                (model.record, model.loading) = Default::default();
            }
            Event::WorkerReady(replica) => self.finish_load(replica, now),
            Event::WorkerExited(replica) => self.change(replica, |lane| {
                if lane.state != ReplicaState::Unloaded {
                    lane.lose_worker(ReplicaState::Down);
                }
            }),
            Event::LoadFailed(replica) => {
                if let Some(lane) =
                    self.lanes.get(&replica).filter(|lane| lane.is_on_demand() || lane.claim.takes_turns)
                {
                    self.model_mut(lane.model).failed_on = Some(replica);
                }
            }
            Event::Vacated(replica) => {
                self.record(Event::WorkerExited(replica), now);
                self.change(replica, |lane| lane.stay = None);
            }
            Event::Rested(replica) => {
                let had_failed = self.forget_failure(replica);
                self.change(replica, |lane| {
                    if lane.state == ReplicaState::Down {
                        (lane.state, lane.is_wanted, lane.has_failed) =
                            (ReplicaState::Unloaded, !had_failed, had_failed);
                    }
                });
            }
            Event::Retire(replica) => self.change(replica, |lane| lane.leaving = Some(Leaving::Retired)),
            Event::Probed(replica) => self.change(replica, |lane| lane.is_silent = true),
            Event::ProbeEnded(replica) => self.change(replica, |lane| lane.is_silent = false),
            Event::Alarm => {}
            Event::Limited(limits) => self.limits = limits,
            Event::Replacing(model, is_replacing) => self.model_mut(model).is_replacing = is_replacing,
            Event::Closed => self.is_closed = true,
        }
    }

    /// Finds who shares cores with whom, and moves the waiting requests to match.
    fn rearrange(&mut self) {
        let share = |a: &Lane, b: &Lane| a.claim.cpus.iter().any(|cpu| b.claim.cpus.contains(cpu));
        for replica in Vec::from_iter(self.lanes.keys().copied()) {
            let rivals = self
                .lanes
                .iter()
                .filter(|&(&other, lane)| other != replica && share(&self.lanes[&replica], lane));
            let rivals = rivals.map(|(&other, _)| other).collect();
            self.change(replica, |lane| lane.rivals = rivals);
        }
        let waiting = self
            .queues
            .iter()
            .flat_map(|(&cores, queue)| queue.requests().map(move |request| (cores, request)));
        let misplaced = waiting.filter(|(cores, request)| *cores != self.cores_of(request.model));
        for ticket in Vec::from_iter(misplaced.map(|(_, request)| request.ticket)) {
            let request = self.remove(ticket).expect("it was just seen");
            self.queue_mut(request.model).insert(request);
        }
    }

    fn end(&mut self, ticket: TicketId, Report { measured, help, cache }: Report, now: Instant) {
        self.remove(ticket);
        let (Some(request), Some(replica)) = (self.stop(ticket), self.holder(ticket)) else { return };
        self.change(replica, |lane| {
            lane.state = ReplicaState::Idle;
            lane.stay.iter_mut().for_each(|stay| (stay.last_used, stay.requests) = (now, stay.requests + 1));
            cache.into_iter().for_each(|report| lane.note(report));
            measured.inspect(|&(usage, timings)| lane.record.learn(usage, timings, help));
        });
        if let Some((usage, timings)) = measured {
            let model = self.model_mut(request.model);
            model.record.learn(usage, timings, help);
            model.usual_output.learn(&request.work, usage.completion_tokens);
        }
    }

    fn stop(&mut self, ticket: TicketId) -> Option<Request> {
        let (cores, request) = self.running.remove(&ticket)?;
        self.queues.entry(cores).and_modify(|queue| queue.stop(request.tenant));
        Some(request)
    }

    fn dispatch(&mut self, now: Instant) {
        self.reconsider_at = self.unload_unused(now);
        self.see_off_and_load(now);
        self.serve_sponsors(now);
        let reserved = self.load_permanent(now);
        for cores in Vec::from_iter(self.queues.keys().copied()) {
            let due = loop {
                let choice = self.choose(&self.queues[&cores], reserved.clone(), now);
                let queue = self.queues.entry(cores).or_default();
                choice.held.iter().for_each(|&ticket| queue.hold(ticket, now));
                match choice.action {
                    Some(Action::Start(ticket, replica)) => self.start(cores, ticket, replica, now),
                    Some(Action::Load(ticket, load)) => {
                        let sponsor =
                            queue.start_load(ticket).map(|tenant| Sponsor { cores, tenant, ticket });
                        self.change(load.replica, |lane| lane.sponsor = sponsor);
                        self.begin_load(load, now);
                    }
                    None => break choice.due,
                }
            };
            self.reconsider_at = self.reconsider_at.into_iter().chain(due).min();
            // What nobody waited for is held against nobody.
            let is_spare = |(&replica, lane): (&ReplicaId, &Lane)| {
                self.is_free(replica) && self.cores_of(lane.model) == cores
            };
            if self.queues[&cores].len() == 0 && self.lanes.iter().any(is_spare) {
                self.queues.entry(cores).or_default().forgive_all();
            }
        }
        self.preload(&reserved, now);
    }

    /// A load that has ended costs its key no more, and the request that paid for it runs first.
    fn serve_sponsors(&mut self, now: Instant) {
        let ended = self.lanes.iter().filter(|(_, lane)| lane.sponsor.is_some() && !lane.is_loading());
        for replica in Vec::from_iter(ended.map(|(&replica, _)| replica)) {
            let Some(Sponsor { cores, ticket, .. }) = self.end_sponsorship(replica) else { continue };
            if self.is_free(replica) && self.queues[&cores].requests().any(|request| request.ticket == ticket)
            {
                self.start(cores, ticket, replica, now);
            }
        }
    }

    fn end_sponsorship(&mut self, replica: ReplicaId) -> Option<Sponsor> {
        let sponsor = self.lanes.get_mut(&replica)?.sponsor.take()?;
        self.queues.entry(sponsor.cores).and_modify(|queue| queue.stop(sponsor.tenant));
        Some(sponsor)
    }

    fn start(&mut self, cores: Cores, ticket: TicketId, replica: ReplicaId, now: Instant) {
        let request =
            self.queues.entry(cores).or_default().start(ticket, now).expect("it was chosen from the queue");
        let work = &request.work;
        let outputs = [self.models[&request.model].usual_output.of(work), work.most_output];
        self.change(replica, |lane| {
            let [expected, longest] =
                outputs.map(|output| Effort::of(work, lane.cached_tokens(work), output));
            lane.job = Some(Job { since: now, expected, longest, prefixes: work.prefixes.clone() });
            lane.state = ReplicaState::Busy(ticket);
        });
        self.running.insert(ticket, (cores, request));
        self.decisions.push(Decision::Start { ticket, replica });
    }

    fn order(&mut self, replica: ReplicaId, order: Order) {
        self.decisions.push(Decision::Supervise { replica, order });
    }

    /// Gives whether its model had failed to load on it.
    fn forget_failure(&mut self, replica: ReplicaId) -> bool {
        self.models.values_mut().any(|model| model.failed_on.take_if(|failed| *failed == replica).is_some())
    }

    /// It could start a request now.
    fn is_free(&self, replica: ReplicaId) -> bool {
        let lane = &self.lanes[&replica];
        lane.is_idle() && lane.takes_requests() && !self.are_cores_taken(replica)
    }

    fn lanes_of(&self, model: ModelId) -> impl Iterator<Item = (ReplicaId, &Lane)> + Clone {
        self.lanes.iter().filter(move |(_, lane)| lane.model == model).map(|(&replica, lane)| (replica, lane))
    }

    fn cores_of(&self, model: ModelId) -> Cores {
        if self.lanes_of(model).any(|(_, lane)| lane.claim.takes_turns) {
            Cores::Shared
        } else {
            Cores::Of(model)
        }
    }

    fn totals(&self, model: ModelId) -> queue::Totals {
        self.queues.get(&self.cores_of(model)).map(|queue| queue.totals(model)).unwrap_or_default()
    }

    fn queue_mut(&mut self, model: ModelId) -> &mut Queue {
        self.queues.entry(self.cores_of(model)).or_default()
    }

    fn remove(&mut self, ticket: TicketId) -> Option<Request> {
        self.queues.values_mut().find_map(|queue| queue.remove(ticket))
    }

    fn model_mut(&mut self, model: ModelId) -> &mut Model {
        self.models.get_mut(&model).expect("a model is never forgotten")
    }

    /// A probe can end after its replica has been removed.
    fn change(&mut self, replica: ReplicaId, change: impl FnOnce(&mut Lane)) {
        self.lanes.entry(replica).and_modify(change);
    }

    fn change_holder(&mut self, ticket: TicketId, change: impl FnOnce(&mut Lane)) {
        if let Some(replica) = self.holder(ticket) {
            self.change(replica, change);
        }
    }
}

#[cfg(test)]
mod tests;

//! Looks ahead: when each replica will be free, and how long a request would wait.

use std::time::{Duration, Instant};

use super::estimate::Pace;
use super::lane::Lane;
use super::{ModelId, ReplicaId, Scheduler, TicketId};

/// What a forecast takes for a speed that has not been measured.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Unmeasured {
    /// Good enough to choose by.
    Guessed,
    /// No request is refused on a guess.
    Instant,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Wait {
    pub whole: Duration,
    /// The part of it in which its model loads.
    pub for_load: Duration,
}

/// One replica's future, in seconds from now.
struct Outlook<'a> {
    replica: ReplicaId,
    lane: &'a Lane,
    cores_free: f64,
    load: f64,
}

impl Outlook<'_> {
    fn start(&self) -> f64 {
        self.cores_free + self.load
    }
}

impl Scheduler {
    pub(super) fn pace_of(&self, model: ModelId, unmeasured: Unmeasured) -> Pace {
        self.models[&model].record.pace(if unmeasured == Unmeasured::Guessed {
            Pace::GUESS
        } else {
            Pace::INSTANT
        })
    }

    pub(super) fn load_seconds(&self, lane: &Lane, unmeasured: Unmeasured) -> f64 {
        const GUESSED_SECONDS_A_BYTE: f64 = 1e-9;
        let guess = (unmeasured == Unmeasured::Guessed).then_some(GUESSED_SECONDS_A_BYTE);
        let rate =
            self.models[&lane.model].loading.seconds_a_unit().or(self.loading.seconds_a_unit()).or(guess);
        rate.unwrap_or(0.0) * lane.claim.size()
    }

    /// Of its request, or of its load.
    fn seconds_left(&self, lane: &Lane, unmeasured: Unmeasured, now: Instant) -> f64 {
        if lane.is_loading() {
            let elapsed = lane.stay.map_or(0.0, |stay| (now - stay.since).as_secs_f64());
            return (self.load_seconds(lane, unmeasured) - elapsed).max(0.0);
        }
        lane.seconds_until_free(lane.record.pace(self.pace_of(lane.model, unmeasured)), now)
    }

    /// Until neither it nor a rival computes.
    pub(super) fn seconds_until_free(&self, replica: ReplicaId, unmeasured: Unmeasured, now: Instant) -> f64 {
        let all = self.lanes[&replica].rivals.iter().chain([&replica]);
        all.map(|replica| self.seconds_left(&self.lanes[replica], unmeasured, now)).fold(0.0, f64::max)
    }

    /// By what has been measured, and if nothing more came. `None` asks when a replica of `model` is next free.
    pub(super) fn wait_of(&self, model: ModelId, ticket: Option<TicketId>, now: Instant) -> Wait {
        let mut outlooks = self.outlooks(now);
        let first = |outlooks: &[Outlook], model| {
            let own = (0..outlooks.len()).filter(|&at| outlooks[at].lane.model == model);
            own.min_by(|&a, &b| outlooks[a].start().total_cmp(&outlooks[b].start()))
        };
        let pace = |model| self.pace_of(model, Unmeasured::Instant);
        // A background request stops yielding well within the limit, so it is judged as it will then stand.
        let queue = self.queues.get(&self.cores_of(model)).into_iter();
        let order = queue.flat_map(|queue| {
            queue.in_order(|request| pace(request.model).seconds(request.effort), |_| false)
        });
        for request in order.take_while(|request| ticket.is_some_and(|ticket| ticket != request.ticket)) {
            let Some(at) = first(&outlooks, request.model) else { continue };
            let Outlook { replica, lane, .. } = outlooks[at];
            let seconds = lane.record.pace(pace(request.model)).seconds(request.effort);
            // Until it is checked, a request adds nothing: not even the load that it may cause.
            if request.deadline.is_some() {
                let end = outlooks[at].start() + seconds;
                outlooks[at].load = 0.0;
                let sharers = outlooks
                    .iter_mut()
                    .filter(|other| other.replica == replica || lane.rivals.contains(&other.replica));
                sharers.for_each(|other| other.cores_free = other.cores_free.max(end));
            }
        }
        first(&outlooks, model).map_or_else(Wait::default, |at| {
            let [whole, for_load] = [outlooks[at].start(), outlooks[at].load].map(Duration::from_secs_f64);
            Wait { whole, for_load }
        })
    }

    fn outlooks(&self, now: Instant) -> Vec<Outlook<'_>> {
        let outlook = |(&replica, lane): (&ReplicaId, &'_ Lane)| {
            let cores_free = self.seconds_until_free(replica, Unmeasured::Instant, now);
            let (cores_free, load) = match lane {
                _ if lane.takes_requests() => (cores_free, 0.0),
                _ if !lane.is_on_demand() => return None,
                _ if lane.is_loading() => (0.0, cores_free),
                _ => (cores_free, lane.can_load().then(|| self.load_seconds(lane, Unmeasured::Instant))?),
            };
            Some(Outlook { replica, lane: &self.lanes[&replica], cores_free, load })
        };
        self.lanes.iter().filter_map(outlook).collect()
    }
}

//! Who may wait, and for how long.

use std::time::{Duration, Instant};

use super::estimate::Effort;
use super::lane::Lane;
use super::queue::{Queue, Request};
use super::{Decision, ModelId, Refusal, Scheduler, TicketId};

/// A request that is out of time while its model loads is looked at again after this long.
const GRACE_FOR_LOAD: Duration = Duration::from_secs(1);

impl Scheduler {
    pub(super) fn admit(&mut self, request: Request, now: Instant) {
        let Request { ticket, model, tenant, .. } = request;
        if !self.is_ready(model) && !self.expects_replica(model) {
            return self.refuse(ticket, Refusal::NoReplica, Duration::ZERO);
        }
        // One that can start or load at once needs no place.
        let is_open = |&(replica, _): &(_, _)| self.is_free(replica) || self.can_load_now(replica);
        let open = self.lanes_of(model).filter(is_open).count();
        let own: usize = self.queues.values().map(|queue| queue.waiting_of(tenant)).sum();
        if tenant.places.is_some_and(|places| own >= places.saturating_add(open)) {
            return self.refuse(ticket, Refusal::KeysQueueFull, self.wait_of(model, None, now).whole);
        }
        let (places, bytes) = (self.limits.places.saturating_add(open), self.limits.bytes);
        let Some(leaving) = self.queue_mut(model).make_room(&request, places, bytes) else {
            // Until the queue is empty, so that all who were refused together can then come in.
            return self.refuse(ticket, Refusal::QueueFull, self.wait_of(model, Some(ticket), now).whole);
        };
        self.queue_mut(model).insert(request);
        if !self.refuse_if_too_far_back(model, ticket, now) {
            for other in leaving {
                self.refuse(other, Refusal::QueueFull, self.wait_of(model, None, now).whole);
            }
        }
    }

    pub(super) fn enqueue(&mut self, request: Request, now: Instant) {
        let Request { model, ref work, .. } = request;
        let cached = self.lanes_of(model).map(|(_, lane)| lane.cached_tokens(work)).max().unwrap_or(0);
        let effort = Effort::of(work, cached, self.models[&model].usual_output.of(work));
        let deadline = Some(now + self.limits.max_wait);
        self.queue_mut(model).insert(Request { effort, deadline, since: now, held_since: None, ..request });
    }

    pub(super) fn refuse_if_too_far_back(&mut self, model: ModelId, ticket: TicketId, now: Instant) -> bool {
        let wait = self.wait_of(model, Some(ticket), now);
        let excess = wait.whole.saturating_sub(self.limits.max_wait);
        // A load alone is no reason, or a model that loads slowly could never be used.
        let is_refused = !excess.is_zero() && wait.whole > wait.for_load;
        if is_refused {
            self.refuse(ticket, Refusal::WouldWait(wait.whole), excess);
        }
        is_refused
    }

    pub(super) fn expire(&mut self, now: Instant) {
        while let Some((_, ticket)) = self
            .queues
            .values()
            .filter_map(|queue| queue.first_deadline())
            .find(|&(deadline, _)| deadline <= now)
        {
            let request = self.remove(ticket).expect("it has a deadline");
            let model = request.model;
            let lanes = || self.lanes_of(model).map(|(_, lane)| lane);
            // Only for a load that began in time, since others may fail one after another for ever.
            let is_in_time =
                |lane: &Lane| lane.stay.is_none_or(|stay| stay.since <= request.since + self.limits.max_wait);
            if lanes().any(|lane| lane.is_loading() && lane.is_on_demand() && is_in_time(lane))
                && !lanes().any(|lane| lane.takes_requests())
            {
                self.queue_mut(model).insert(Request { deadline: Some(now + GRACE_FOR_LOAD), ..request });
            } else {
                self.refuse(ticket, Refusal::WaitedTooLong, self.wait_of(model, None, now).whole);
            }
        }
        let is_hopeless = |model: ModelId| {
            let (lanes, about) = (|| self.lanes_of(model), &self.models[&model]);
            if self.is_closed || !about.is_replacing && lanes().next().is_none() {
                Some(Refusal::NoReplica)
            } else {
                about
                    .failed_on
                    .filter(|_| !lanes().any(|(_, lane)| lane.is_resident()))
                    .map(|_| Refusal::LoadFailed)
            }
        };
        if self.is_closed
            || self.queues.values().flat_map(Queue::models).any(|model| is_hopeless(model).is_some())
        {
            // One that is still being checked may yet be told what is wrong with it.
            let requests = self
                .queues
                .values()
                .flat_map(Queue::requests)
                .filter(|request| self.is_closed || request.deadline.is_some());
            for (ticket, why) in Vec::from_iter(
                requests.filter_map(|request| Some((request.ticket, is_hopeless(request.model)?))),
            ) {
                self.refuse(ticket, why, Duration::ZERO);
            }
        }
    }

    fn refuse(&mut self, ticket: TicketId, why: Refusal, retry_after: Duration) {
        self.remove(ticket);
        self.decisions.push(Decision::Refuse { ticket, why, retry_after });
    }
}

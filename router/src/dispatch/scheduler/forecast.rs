//! Looks ahead: how long a request would wait, and where the next one would finish soonest.

use std::cmp::Reverse;
use std::time::{Duration, Instant};

use super::estimate::{Effort, Pace, Work};
use super::lane::Lane;
use super::queue::Request;
use super::{Scheduler, TicketId};

/// How many requests may let an idle replica pass.
const MOST_HELD: usize = 8;

/// What is to become of an idle replica.
#[derive(Default)]
pub(super) struct Choice {
    /// Those that are better off waiting for a busy one, and until when they will.
    pub held: Vec<(TicketId, Instant)>,
    pub start: Option<(TicketId, usize)>,
}

impl Scheduler {
    /// By what has been measured, and if nothing more came. `None` asks when a replica is next free.
    pub(super) fn wait_of(&self, ticket: Option<TicketId>, now: Instant) -> Duration {
        let usual = self.record.pace(Pace::INSTANT);
        let lanes = self.lanes.iter().filter(|lane| lane.takes_requests());
        let mut free_in: Vec<_> = lanes
            .map(|lane| (lane, lane.record.pace(usual)))
            .map(|(lane, pace)| (lane.seconds_until_free(pace, now), pace))
            .collect();
        // A background request stops yielding well within the limit, so it is judged as it will then stand.
        let order = self.queue.in_order(|request| usual.seconds(request.effort), |_| false);
        let ahead = order.take_while(|request| ticket.is_some_and(|ticket| ticket != request.ticket));
        for request in ahead {
            if let Some((seconds, pace)) = free_in.iter_mut().min_by(|a, b| a.0.total_cmp(&b.0)) {
                *seconds += pace.seconds(request.effort);
            }
        }
        Duration::from_secs_f64(free_in.iter().map(|(seconds, _)| *seconds).reduce(f64::min).unwrap_or(0.0))
    }

    pub(super) fn choose(&self, now: Instant) -> Choice {
        let mut choice = Choice::default();
        if !self.lanes.iter().any(Lane::is_idle) {
            return choice;
        }
        let (usual, patience) = (self.record.pace(Pace::GUESS), self.limits.max_wait / 2);
        let mut free_in: Vec<_> =
            self.lanes.iter().map(|lane| lane.seconds_until_free(lane.record.pace(usual), now)).collect();
        let yields = |request: &Request| {
            request.tenant.is_background && request.deadline.is_none_or(|deadline| now + patience < deadline)
        };
        // A silent one may be frozen, so it gets nothing while another answers.
        let one_answers = self.lanes.iter().any(|lane| lane.takes_requests() && !lane.is_silent);
        let is_free = |lane: &Lane| lane.is_idle() && !(lane.is_silent && one_answers);
        for request in self.queue.in_order(|request| usual.seconds(request.effort), yields) {
            let Some(deadline) = request.deadline else { continue };
            let offers = self.offers(&request.work, usual);
            let idle = offers.iter().filter(|offer| is_free(&self.lanes[offer.replica]));
            let Some(idle) = idle.min_by_key(|offer| {
                let lane = &self.lanes[offer.replica];
                (offer.seconds.to_bits(), Reverse(lane.threads))
            }) else {
                break;
            };
            let finish = |offer: &Offer| free_in[offer.replica] + offer.seconds;
            let warmer = offers.iter().filter(|offer| {
                let lane = &self.lanes[offer.replica];
                !lane.is_idle() && offer.cached_tokens > idle.cached_tokens && finish(offer) < idle.seconds
            });
            let hold = warmer.min_by(|a, b| finish(a).total_cmp(&finish(b))).and_then(|warm| {
                // Forecasts err, so it never waits for longer than it stands to save.
                let until =
                    request.held_since.unwrap_or(now) + Duration::from_secs_f64(idle.seconds - warm.seconds);
                Some((warm, until.min(deadline.checked_sub(patience)?))).filter(|(_, until)| now < *until)
            });
            match hold.filter(|_| choice.held.len() < MOST_HELD.min(self.limits.places)) {
                Some((warm, until)) => {
                    free_in[warm.replica] += warm.seconds;
                    choice.held.push((request.ticket, until));
                }
                None => return Choice { start: Some((request.ticket, idle.replica)), ..choice },
            }
        }
        choice
    }

    fn offers(&self, work: &Work, usual: Pace) -> Vec<Offer> {
        let offer = |(replica, lane): (usize, &Lane)| {
            let cached_tokens = lane.cached_tokens(work);
            let effort = Effort::of(work, cached_tokens, self.usual_output.of(work));
            Offer { replica, cached_tokens, seconds: lane.record.pace(usual).seconds(effort) }
        };
        self.lanes.iter().enumerate().filter(|(_, lane)| lane.takes_requests()).map(offer).collect()
    }
}

/// What a request would take on one replica, once that is free.
struct Offer {
    replica: usize,
    cached_tokens: usize,
    seconds: f64,
}

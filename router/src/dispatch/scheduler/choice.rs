//! What free cores should do next for a queue: run a request, load a model for one, or wait.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::time::{Duration, Instant};

use ordered_float::OrderedFloat;

use super::estimate::Effort;
use super::forecast::Unmeasured::Guessed;
use super::queue::{Queue, Request};
use super::residence::{Load, Obstacle};
use super::{ReplicaId, Scheduler, TicketId};

/// How many requests may let an idle replica pass.
const MOST_HELD: usize = 8;

pub(super) enum Action {
    Start(TicketId, ReplicaId),
    Load(TicketId, Load),
}

#[derive(Default)]
pub(super) struct Choice {
    pub action: Option<Action>,
    /// Those that are better off waiting for a busy replica that has their prompt.
    pub held: Vec<TicketId>,
    /// When the choice may be another, though nothing has happened.
    pub due: Option<Instant>,
}

impl Choice {
    fn reconsider_at(&mut self, time: Instant) {
        self.due = Some(self.due.map_or(time, |due| due.min(time)));
    }
}

/// What a request would take on one replica, once that is free.
struct Offer {
    replica: ReplicaId,
    is_free: bool,
    cached_tokens: usize,
    seconds: f64,
}

impl Scheduler {
    /// The cores of the `reserved` replicas are kept for them. A request that cannot start reserves its own, so that
    /// later ones never keep it waiting for ever.
    pub(super) fn choose(&self, queue: &Queue, mut reserved: Vec<ReplicaId>, now: Instant) -> Choice {
        let mut choice = Choice::default();
        let is_usable = |replica| self.is_free(replica) || self.can_load_now(replica);
        if !queue.models().any(|model| self.lanes_of(model).any(|(replica, _)| is_usable(replica))) {
            return choice;
        }
        let patience = self.limits.max_wait / 2;
        let yields = |request: &Request| {
            request.tenant.is_background && request.deadline.is_none_or(|deadline| now + patience < deadline)
        };
        let seconds = |request: &Request| self.pace_of(request.model, Guessed).seconds(request.effort);
        // The first request of each model that cannot start, and the seconds of those held for each replica.
        let (mut stuck, mut promised) = (Vec::<&Request>::new(), HashMap::new());
        let mut may_load = true;
        for request in queue.in_order(seconds, yields).filter(|request| request.deadline.is_some()) {
            if stuck.len() == queue.models().count() {
                break;
            } else if stuck.iter().any(|first| first.model == request.model) {
                continue;
            }
            let offers = self.offers(request, &reserved);
            let free_in = |replica| {
                self.seconds_until_free(replica, Guessed, now) + promised.get(&replica).unwrap_or(&0.0)
            };
            let speed = |offer: &&Offer| {
                (offer.seconds.to_bits(), Reverse(self.lanes[&offer.replica].claim.cpus.len()))
            };
            if let Some(idle) = offers.iter().filter(|offer| offer.is_free).min_by_key(speed) {
                let hold = self.better_wait(request, idle, &offers, free_in, now);
                let Some((warm, until)) =
                    hold.filter(|_| choice.held.len() < MOST_HELD.min(self.limits.places))
                else {
                    return Choice { action: Some(Action::Start(request.ticket, idle.replica)), ..choice };
                };
                *promised.entry(warm.replica).or_insert(0.0) += warm.seconds;
                choice.held.push(request.ticket);
                choice.reconsider_at(until);
                continue;
            }
            stuck.push(request);
            let residents = self.lanes_of(request.model).filter(|(_, lane)| lane.is_resident());
            match residents.map(|(replica, _)| replica).min_by_key(|&replica| OrderedFloat(free_in(replica)))
            {
                Some(replica) => reserved.push(replica),
                None if !may_load => {}
                None => match self.first_load(request, &reserved, now) {
                    Ok(load) => return Choice { action: Some(Action::Load(request.ticket, load)), ..choice },
                    Err(Obstacle::Cores(replica)) => reserved.push(replica),
                    Err(Obstacle::Memory { until }) => {
                        may_load = false;
                        until.into_iter().for_each(|until| choice.reconsider_at(until));
                    }
                    Err(Obstacle::NoReplica) => {}
                },
            }
        }
        // Cores that are left over may take another copy of a model whose requests wait.
        for request in stuck.into_iter().filter(|_| may_load) {
            match self.further_load(queue, request, &reserved, now) {
                Some((load, due)) if due <= now => {
                    return Choice { action: Some(Action::Load(request.ticket, load)), ..choice };
                }
                Some((_, due)) => choice.reconsider_at(due),
                None => {}
            }
        }
        choice
    }

    pub(super) fn is_barred(&self, replica: ReplicaId, reserved: &[ReplicaId]) -> bool {
        self.lanes[&replica].rivals.iter().any(|rival| reserved.contains(rival))
    }

    fn offers(&self, Request { model, work, .. }: &Request, reserved: &[ReplicaId]) -> Vec<Offer> {
        let lanes = self.lanes_of(*model).filter(|(_, lane)| lane.takes_requests());
        // A silent one may be frozen, so it gets nothing while another answers.
        let one_answers = lanes.clone().any(|(_, lane)| !lane.is_silent);
        let (usual, output) = (self.pace_of(*model, Guessed), self.models[model].usual_output.of(work));
        lanes
            .filter(|(_, lane)| !(lane.is_idle() && lane.is_silent && one_answers))
            .map(|(replica, lane)| {
                let cached_tokens = lane.cached_tokens(work);
                let seconds = lane.record.pace(usual).seconds(Effort::of(work, cached_tokens, output));
                let is_free = self.is_free(replica) && !self.is_barred(replica, reserved);
                Offer { replica, is_free, cached_tokens, seconds }
            })
            .collect()
    }

    /// A busy replica on which the request would finish sooner than on `idle`, and until when to wait for it.
    fn better_wait<'a>(
        &self,
        request: &Request,
        idle: &Offer,
        offers: &'a [Offer],
        free_in: impl Fn(ReplicaId) -> f64,
        now: Instant,
    ) -> Option<(&'a Offer, Instant)> {
        let finish = |offer: &Offer| free_in(offer.replica) + offer.seconds;
        let warmer = offers.iter().filter(|offer| {
            !offer.is_free && offer.cached_tokens > idle.cached_tokens && finish(offer) < idle.seconds
        });
        let warm = warmer.min_by_key(|offer| OrderedFloat(finish(offer)))?;
        // Forecasts err, so it never waits for longer than it stands to save.
        let until = request.held_since.unwrap_or(now) + Duration::from_secs_f64(idle.seconds - warm.seconds);
        let until = until.min(request.deadline?.checked_sub(self.limits.max_wait / 2)?);
        (now < until).then_some((warm, until))
    }
}

//! How many replicas each model gets, and on which nodes.

use std::cmp::Reverse;

use super::cores::Pools;
use super::error::Shortage;
use super::memory::FreeMemory;
use super::spans::{Reach, Span, neighbourhoods, widenings};
use super::{Demand, PlanError};
use crate::config::Overrides;
use crate::host::Machine;

const MOST_TIMES_FEWER_CORES: usize = 3;

/// A replica's place, before it has its cores.
pub struct Seat {
    pub model: usize,
    pub span: Span,
    pub bytes_by_node: Vec<u64>,
}

impl Seat {
    /// The nodes are given by their ids.
    pub fn bytes_on_nodes(&self, machine: &Machine) -> impl Iterator<Item = (usize, u64)> + Clone {
        self.span.nodes.iter().map(|&node| machine.nodes[node].id).zip(self.bytes_by_node.iter().copied())
    }
}

pub struct Seating<'a> {
    machine: &'a Machine,
    demands: &'a [Demand],
    pools: &'a Pools<'a>,
    pub seats: Vec<Seat>,
    pub room: FreeMemory,
}

impl<'a> Seating<'a> {
    pub fn fill(pools: &'a Pools<'a>) -> Result<Self, PlanError> {
        let Pools { machine, demands, .. } = *pools;
        let asked = |model: usize| demands[model].overrides.replicas.map_or(1, usize::from);
        let (replicas, cores) =
            ((0..demands.len()).map(asked).fold(0, usize::saturating_add), machine.most_threads());
        if replicas > cores {
            return Err(PlanError::TooManyReplicas {
                replicas,
                cores,
                under_quota: machine.cpu_quota.is_some(),
            });
        }
        let mut seating = Self { machine, demands, pools, seats: Vec::new(), room: FreeMemory::new(machine) };

        let mut models: Vec<_> = (0..demands.len()).collect();
        models.sort_by_key(|&model| {
            (!demands[model].overrides.is_pinned(), Reverse(demands[model].least().bytes()))
        });
        for round in 0..models.iter().map(|&model| asked(model)).max().unwrap_or_default() {
            models
                .iter()
                .filter(|&&model| round < asked(model))
                .try_for_each(|&model| seating.add_asked(model))?;
        }
        models
            .retain(|&model| demands[model].overrides.is_pinned() || !demands[model].is_small_among(demands));
        while !models.is_empty() {
            models.retain(|&model| seating.add_extra(model));
        }
        Ok(seating)
    }

    fn add_asked(&mut self, model: usize) -> Result<(), PlanError> {
        let (overrides, open) = (&self.demands[model].overrides, self.open_nodes(model));
        if open.is_empty() {
            return Err(PlanError::NoCoreLeft(self.demands[model].name.clone()));
        }
        // Given more nodes than replicas, the replicas divide them evenly.
        let given = self.permitted_nodes(model).filter(|&node| self.pools.size(model, node) > 0).count();
        let fewest = match overrides.replicas {
            Some(replicas) if overrides.is_pinned() => (given / replicas).clamp(1, open.len()),
            _ => 1,
        };
        let span = self.best_span(model, &open, fewest).or_else(|| {
            let others = self.permitted_nodes(model).filter(|node| !open.contains(node)).collect();
            let bytes = self.demands[model].least().bytes();
            widenings(&self.machine.nodes, &open, others)
                .into_iter()
                .find(|span| self.room.with_replica(span, bytes).is_some())
        });
        self.seat(model, span.ok_or_else(|| self.shortage(model))?);
        Ok(())
    }

    /// Adds a replica beyond those that were configured, on nodes that would otherwise be idle.
    fn add_extra(&mut self, model: usize) -> bool {
        if self.demands[model].overrides.replicas.is_some() {
            return false;
        }
        let vacant: Vec<_> =
            self.open_nodes(model).into_iter().filter(|&node| self.is_vacant(model, node)).collect();
        // One that crosses sockets, or has far fewer cores, would be much slower than its siblings.
        let first = &self.seats.iter().find(|seat| seat.model == model).expect("one was asked for").span;
        let cores =
            |span: &Span| span.with_cores.iter().map(|&node| self.pools.size(model, node)).sum::<usize>();
        let keeps_up = |span: &Span| {
            span.reach <= first.reach.max(Reach::Socket)
                && cores(span) * MOST_TIMES_FEWER_CORES >= cores(first)
        };
        let Some(span) = self.best_span(model, &vacant, 1).filter(keeps_up) else { return false };
        let room_before = self.room.clone();
        self.seat(model, span);
        if self.pools.divide(&self.seats).is_err() {
            self.seats.pop();
            self.room = room_before;
            return false;
        }
        true
    }

    fn seat(&mut self, model: usize, span: Span) {
        let (room, bytes_by_node) =
            self.room.with_replica(&span, self.demands[model].least().bytes()).expect("it was seen to fit");
        self.room = room;
        self.seats.push(Seat { model, span, bytes_by_node });
    }

    fn best_span(&self, model: usize, candidates: &[usize], fewest: usize) -> Option<Span> {
        let (nodes, bytes) = (&self.machine.nodes, self.demands[model].least().bytes());
        let of_size = |size: usize| {
            // A near node that is too full, or taken, must not hide a farther one that is not.
            let has_room = |node: &usize| self.room.on_node[*node] >= bytes.div_ceil(size as u64);
            let roomy: Vec<_> = candidates.iter().copied().filter(has_room).collect();
            let vacant: Vec<_> = roomy.iter().copied().filter(|&node| self.is_vacant(model, node)).collect();
            [candidates, &roomy, &vacant].map(|among| neighbourhoods(nodes, among, size)).concat()
        };
        let cost = |span: &Span| {
            let taken = span.nodes.iter().filter(|&&node| !self.is_vacant(model, node)).count();
            let share =
                |&node: &usize| self.pools.size(model, node) / (self.sharers(model, node).count() + 1);
            let cores: usize = span.nodes.iter().map(share).sum();
            (span.reach, span.nodes.len(), taken, span.total_distance(nodes), Reverse(cores))
        };
        let fitting = |size| {
            of_size(size)
                .into_iter()
                .filter(|span| self.room.with_replica(span, bytes).is_some())
                .min_by_key(cost)
        };
        // Nothing beats one node, and most models fit one.
        let alone = fitting(fewest).filter(|span| span.reach == Reach::Node);
        alone.or_else(|| (fewest..=candidates.len()).filter_map(fitting).min_by_key(cost))
    }

    fn permitted_nodes(&self, model: usize) -> impl Iterator<Item = usize> {
        let (nodes, asked) = (&self.machine.nodes, &self.demands[model].overrides.nodes);
        (0..nodes.len()).filter(move |&node| asked.as_ref().is_none_or(|ids| ids.contains(&nodes[node].id)))
    }

    /// The nodes that have a core for one more replica.
    fn open_nodes(&self, model: usize) -> Vec<usize> {
        let has_core = |&node: &usize| self.sharers(model, node).count() < self.pools.size(model, node);
        self.permitted_nodes(model).filter(has_core).collect()
    }

    fn sharers(&self, model: usize, node: usize) -> impl Iterator<Item = &Seat> {
        self.seats.iter().filter(move |seat| self.pools.draws_on(seat, node, model))
    }

    fn is_vacant(&self, model: usize, node: usize) -> bool {
        let is_pinned = self.demands[model].overrides.is_pinned();
        let is_rival = |other: usize| !is_pinned && !self.demands[other].is_small_among(self.demands);
        let will_come = |other: usize| {
            let Overrides { nodes, cpus, replicas, .. } = &self.demands[other].overrides;
            let is_named = nodes.as_ref().is_some_and(|ids| ids.contains(&self.machine.nodes[node].id));
            is_named && cpus.is_none() && replicas.is_none()
        };
        !self.sharers(model, node).any(|seat| seat.model == model || is_rival(seat.model))
            && !(0..self.demands.len()).any(|other| is_rival(other) && will_come(other))
    }

    fn shortage(&self, model: usize) -> PlanError {
        let (demand, FreeMemory { on_node, under_limit, .. }) = (&self.demands[model], &self.room);
        let needed = demand.least().bytes();
        let node = |node: usize| (format!("node {}", self.machine.nodes[node].id), on_node[node]);
        PlanError::DoesNotFit(Shortage {
            model: demand.name.clone(),
            context: demand.least().context,
            needed,
            placed: self.seats.len(),
            available: if *under_limit < needed {
                vec![("the control group's memory limit".into(), *under_limit)]
            } else {
                self.permitted_nodes(model).map(node).collect()
            },
        })
    }
}

//! The memory that a plan has left, and the contexts that it buys.

use numaserve_protocol::measure::Footprint;

use super::Demand;
use super::seats::Seat;
use super::spans::Span;
use crate::machine::{Machine, Memory};

/// Up to this context, a cache may outweigh the model.
pub const MODEST_CONTEXT: usize = 8192;

#[derive(Clone)]
pub struct Room {
    pub on_node: Vec<u64>,
    pub under_limit: u64,
    /// How many replicas lie on each node.
    tenants: Vec<usize>,
}

impl Room {
    pub fn new(machine: &Machine) -> Self {
        let available = |memory: Option<Memory>| memory.map_or(u64::MAX, |memory| memory.available);
        Self {
            on_node: machine.nodes.iter().map(|node| available(node.memory)).collect(),
            under_limit: available(machine.memory_limit),
            tenants: vec![0; machine.nodes.len()],
        }
    }

    /// What is left after one more replica, and the bytes that each of its nodes took.
    pub fn with_replica(&self, span: &Span, bytes: u64) -> Option<(Self, Vec<u64>)> {
        let mut room = self.clone();
        span.nodes.iter().for_each(|&node| room.tenants[node] += 1);
        room.take(span, bytes).map(|shares| (room, shares))
    }

    /// Whether the replica on `span` could grow by `bytes`.
    pub fn holds(&self, span: &Span, bytes: u64) -> bool {
        self.shares(span, bytes).is_some()
    }

    fn take(&mut self, span: &Span, bytes: u64) -> Option<Vec<u64>> {
        let shares = self.shares(span, bytes)?;
        span.nodes.iter().zip(&shares).for_each(|(&node, share)| self.on_node[node] -= share);
        self.under_limit -= bytes;
        Some(shares)
    }

    fn shares(&self, span: &Span, bytes: u64) -> Option<Vec<u64>> {
        let room = |member: usize| self.on_node[span.nodes[member]];
        let mut fullest_first: Vec<_> = (0..span.nodes.len()).collect();
        fullest_first.sort_by_key(|&member| room(member));
        let (mut shares, mut left) = (vec![0; span.nodes.len()], bytes);
        for (member, sharing) in fullest_first.into_iter().zip((1..=span.nodes.len() as u64).rev()) {
            let even = left.div_ceil(sharing);
            // The kernel turns to another node only once this one is full, which would starve a neighbour.
            let may_fill = span.contains_overflow && self.tenants[span.nodes[member]] == 1;
            if even > room(member) && !may_fill {
                return None;
            }
            shares[member] = even.min(room(member));
            left -= shares[member];
        }
        (left == 0 && bytes <= self.under_limit).then_some(shares)
    }
}

pub fn is_proportionate(footprint: &Footprint) -> bool {
    footprint.context <= MODEST_CONTEXT || footprint.state <= footprint.weights
}

/// Gives each model the longest context that takes at most half of the room that its replicas have left.
pub fn grow_contexts(demands: &[Demand], seats: &mut [Seat], room: &mut Room) -> Vec<Footprint> {
    let grow = |(model, demand): (usize, &Demand)| {
        let extra = |footprint: &Footprint| footprint.bytes().saturating_sub(demand.least().bytes());
        let is_affordable = |footprint: &Footprint| {
            let mut trial = room.clone();
            let mut own = seats.iter().filter(|seat| seat.model == model);
            own.all(|seat| trial.take(&seat.span, 2 * extra(footprint)).is_some())
        };
        let longest = demand.footprints.iter().copied().filter(is_proportionate).rfind(is_affordable);
        let chosen = longest.unwrap_or(demand.least());
        for seat in seats.iter_mut().filter(|seat| seat.model == model) {
            let shares = room.take(&seat.span, extra(&chosen)).expect("twice as much would fit");
            seat.bytes_by_node.iter_mut().zip(shares).for_each(|(bytes, share)| *bytes += share);
        }
        chosen
    };
    demands.iter().enumerate().map(grow).collect()
}

//! The memory that a plan has left, and the contexts, heads, batches, prompt caches and mailboxes that it buys.

use numaserve_protocol::lending_bytes;
use numaserve_protocol::measure::Footprint;

use super::Demand;
use super::seats::Seat;
use super::spans::Span;
use crate::host::{Machine, Memory};

/// Up to this context, the KV cache may be larger than the weights.
pub const MODEST_CONTEXT: usize = 8192;
/// By default, a prompt cache has room for this many whole contexts,
pub const CACHED_CONTEXTS: u64 = 8;
/// and for this many checkpoints.
const CACHED_CHECKPOINTS: u64 = 32;
/// A lender's room for a sibling's KV cache is a whole number of this many parts of it.
const CACHE_STEPS: u64 = 8;
const MIB: u64 = 1 << 20;

/// What is available of each *memory*: every node's, and last the control group's.
pub fn memories(machine: &Machine) -> Vec<u64> {
    let FreeMemory { on_node, under_limit, .. } = FreeMemory::new(machine);
    on_node.into_iter().chain([under_limit]).collect()
}

/// What bytes on some nodes, given by their ids, take of each of the [`memories`].
pub fn by_memory(machine: &Machine, on_nodes: impl Iterator<Item = (usize, u64)> + Clone) -> Vec<u64> {
    let on = |id| on_nodes.clone().filter(|&(node, _)| node == id).map(|(_, bytes)| bytes).sum();
    machine
        .nodes
        .iter()
        .map(|node| on(node.id))
        .chain([on_nodes.clone().map(|(_, bytes)| bytes).sum()])
        .collect()
}

#[derive(Clone)]
pub struct FreeMemory {
    pub on_node: Vec<u64>,
    pub under_limit: u64,
    /// How many replicas lie on each node.
    tenants: Vec<usize>,
}

impl FreeMemory {
    pub fn new(machine: &Machine) -> Self {
        let available = |memory: Option<Memory>| memory.map_or(u64::MAX, |memory| memory.available);
        Self {
            on_node: machine.nodes.iter().map(|node| available(node.memory)).collect(),
            under_limit: available(machine.memory_limit),
            tenants: vec![0; machine.nodes.len()],
        }
    }

    /// Takes what is left of each of the [`memories`].
    pub fn set(&mut self, mut memories: Vec<u64>) {
        self.under_limit = memories.pop().unwrap_or_default();
        self.on_node = memories;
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

    /// Whether each of a model's replicas could grow by `bytes`, and leave as much again.
    fn can_spare(&self, seats: &[Seat], model: usize, bytes: u64) -> bool {
        let mut trial = self.clone();
        seats
            .iter()
            .filter(|seat| seat.model == model)
            .all(|seat| trial.take(&seat.span, 2 * bytes).is_some())
    }

    fn grant(&mut self, seats: &mut [Seat], model: usize, bytes: u64) {
        for seat in seats.iter_mut().filter(|seat| seat.model == model) {
            let shares = self.take(&seat.span, bytes).expect("twice as much would fit");
            seat.bytes_by_node.iter_mut().zip(shares).for_each(|(bytes, share)| *bytes += share);
        }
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
pub fn grow_contexts(demands: &[Demand], seats: &mut [Seat], room: &mut FreeMemory) -> Vec<Footprint> {
    let grow = |(model, demand): (usize, &Demand)| {
        let extra = |footprint: &Footprint| footprint.bytes().saturating_sub(demand.least().bytes());
        let is_affordable = |footprint: &Footprint| room.can_spare(seats, model, extra(footprint));
        let longest = demand.footprints.iter().copied().filter(is_proportionate).rfind(is_affordable);
        let chosen = longest.unwrap_or(demand.least());
        room.grant(seats, model, extra(&chosen));
        chosen
    };
    demands.iter().enumerate().map(grow).collect()
}

/// Gives each model its prediction heads, if they take at most half of the room that is left.
pub fn add_heads(
    demands: &[Demand],
    footprints: &mut [Footprint],
    seats: &mut [Seat],
    room: &mut FreeMemory,
) {
    let with_heads = |model: usize, footprint: Footprint| {
        demands[model].with_heads.iter().copied().find(|larger| larger.context == footprint.context)
    };
    grow_to(with_heads, footprints, seats, room);
}

/// Gives each model its larger batch, by the same rule.
pub fn grow_batches(footprints: &mut [Footprint], seats: &mut [Seat], room: &mut FreeMemory) {
    grow_to(|_, footprint| footprint.with_larger_batch(), footprints, seats, room);
}

fn grow_to(
    larger: impl Fn(usize, Footprint) -> Option<Footprint>,
    footprints: &mut [Footprint],
    seats: &mut [Seat],
    room: &mut FreeMemory,
) {
    for (model, footprint) in footprints.iter_mut().enumerate() {
        if let Some(larger) = larger(model, *footprint)
            && let Some(extra) = larger.bytes().checked_sub(footprint.bytes())
            && room.can_spare(seats, model, extra)
        {
            room.grant(seats, model, extra);
            *footprint = larger;
        }
    }
}

/// Grows the prompt caches by the same rule. Returns, by model, whether the cache reached its full size.
pub fn grow_caches(
    demands: &[Demand],
    footprints: &mut [Footprint],
    seats: &mut [Seat],
    room: &mut FreeMemory,
) -> Vec<bool> {
    let grow = |(model, (demand, footprint)): (usize, (&Demand, &mut Footprint))| {
        let useful = CACHED_CONTEXTS * footprint.state + CACHED_CHECKPOINTS * footprint.prompt_cache;
        let wanted_mib = if demand.overrides.prompt_cache_bytes.is_some() { 0 } else { useful.div_ceil(MIB) };
        let mut mib = 0;
        for step in (0..u64::BITS - wanted_mib.leading_zeros()).rev().map(|bit| 1 << bit) {
            if mib + step <= wanted_mib && room.can_spare(seats, model, (mib + step) * MIB) {
                mib += step;
            }
        }
        room.grant(seats, model, mib * MIB);
        footprint.prompt_cache += mib * MIB;
        mib == wanted_mib
    };
    demands.iter().zip(footprints).enumerate().map(grow).collect()
}

/// What a replica takes in order to lend. It is counted among its compute buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mailbox {
    pub bytes: u64,
    /// Of those, the room for each sibling's KV cache.
    pub cache_bytes: u64,
}

/// Gives each model's replicas the mailboxes through which they lend, by the same rule. `threads` is by seat.
pub fn add_mailboxes(
    demands: &[Demand],
    threads: &[usize],
    footprints: &mut [Footprint],
    seats: &mut [Seat],
    room: &mut FreeMemory,
) -> Vec<Option<Mailbox>> {
    let add = |(model, (demand, footprint)): (usize, (&Demand, &mut Footprint))| {
        if demand.mailbox.is_some() {
            return demand.mailbox;
        }
        let own = seats.iter().zip(threads).filter(|(seat, _)| seat.model == model);
        let (siblings, lanes) = (own.clone().skip(1).count(), own.map(|(_, &threads)| threads).max()?);
        let can_lend =
            siblings > 0 && footprint.state > 0 && !footprint.is_encoder && !demand.overrides.never_lends;
        let mailbox = |cache_bytes| Mailbox {
            bytes: lending_bytes(lanes, siblings) + siblings as u64 * cache_bytes,
            cache_bytes,
        };
        // Attention is lent in as many layers as the copy has room for.
        let sizes = (0..=CACHE_STEPS).rev().map(|steps| mailbox(footprint.state * steps / CACHE_STEPS));
        let mailbox =
            sizes.filter(|_| can_lend).find(|mailbox| room.can_spare(seats, model, mailbox.bytes))?;
        room.grant(seats, model, mailbox.bytes);
        footprint.compute += mailbox.bytes;
        Some(mailbox)
    };
    demands.iter().zip(footprints).enumerate().map(add).collect()
}

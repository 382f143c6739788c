//! Which cores each replica computes on.

use std::cmp::Reverse;

use numaserve_protocol::Threads;

use super::seats::Seat;
use super::{Demand, PlanError};
use crate::host::{Core, Machine, cpus_of};

/// Decode is bound by memory: on a 20-core Xeon it peaks at 16 threads. Few cores never fill the bus.
pub fn decode_threads(cores: usize) -> usize {
    const TOO_FEW_TO_FILL_THE_BUS: usize = 8;
    cores.min(((4 * cores + 2) / 5).max(TOO_FEW_TO_FILL_THE_BUS))
}

/// One replica's cores.
pub struct ReplicaCores {
    /// The last ones work in both phases. Any tail of the list is spread evenly over the nodes, the
    /// sockets and the third-level caches, and has the faster cores of each.
    pub cores: Vec<Core>,
    prefill: usize,
    decode: usize,
}

impl ReplicaCores {
    /// One CPU of each core. A second spinning thread on a core only slows the first.
    pub fn threads(&self) -> Threads {
        let [prefill, decode] = [self.prefill, self.decode].map(|count| {
            let mut cpus: Vec<_> = self.cores.iter().rev().take(count).map(|core| core.cpus[0]).collect();
            cpus.sort_unstable();
            cpus
        });
        Threads { prefill, decode, are_loose: false }
    }
}

/// On each node, the cores that a model named are its alone, and the other models share the rest.
pub struct Pools<'a> {
    pub machine: &'a Machine,
    pub demands: &'a [Demand],
    /// By node: each core, and the model that named it.
    cores: Vec<Vec<(Option<usize>, Core)>>,
}

impl<'a> Pools<'a> {
    pub fn new(machine: &'a Machine, demands: &'a [Demand]) -> Result<Self, PlanError> {
        if machine.most_threads() == 0 {
            return Err(PlanError::NoNodes);
        }
        demands.iter().try_for_each(|demand| check_overrides(machine, demand))?;
        let owned = |core: &Core| {
            let named = |(model, demand): (usize, &Demand)| {
                let asked = demand.overrides.cpus.as_ref()?;
                let cpus: Vec<_> = core.cpus.iter().copied().filter(|cpu| asked.contains(cpu)).collect();
                (!cpus.is_empty()).then_some((model, Core { cpus, ..*core }))
            };
            match &demands.iter().enumerate().filter_map(named).collect::<Vec<_>>()[..] {
                [] => Ok((None, core.clone())),
                [(model, core)] => Ok((Some(*model), core.clone())),
                [(first, _), (second, _), ..] => Err(PlanError::SharedCore {
                    models: [first, second].map(|&model| demands[model].name.clone()),
                    cpu: core.cpus[0],
                }),
            }
        };
        let cores = machine.nodes.iter().map(|node| node.cores.iter().map(owned).collect());
        Ok(Self { machine, demands, cores: cores.collect::<Result<_, _>>()? })
    }

    fn owner(&self, model: usize) -> Option<usize> {
        self.demands[model].overrides.cpus.as_ref().map(|_| model)
    }

    fn pool(&self, model: usize, node: usize) -> impl Iterator<Item = &Core> {
        self.cores[node].iter().filter(move |(owner, _)| *owner == self.owner(model)).map(|(_, core)| core)
    }

    pub fn size(&self, model: usize, node: usize) -> usize {
        self.pool(model, node).count()
    }

    /// Whether `seat` takes some of the cores that `model` could have on `node`.
    pub fn draws_on(&self, seat: &Seat, node: usize, model: usize) -> bool {
        self.owner(seat.model) == self.owner(model) && seat.span.with_cores.contains(&node)
    }

    pub fn divide(&self, seats: &[Seat]) -> Result<Vec<ReplicaCores>, PlanError> {
        let offers: Vec<_> = (0..seats.len()).map(|seat| self.offer(seats, seat)).collect();
        let counts = self.counts(seats, &offers)?;
        let cores_of = |((seat, mut offer), count): ((&Seat, Vec<Core>), usize)| {
            let overrides = &self.demands[seat.model].overrides;
            ReplicaCores {
                cores: offer.split_off(offer.len() - count),
                prefill: overrides.prefill_threads.map_or(count, usize::from),
                decode: overrides.threads.map_or(decode_threads(count), usize::from),
            }
        };
        Ok(seats.iter().zip(offers).zip(counts).map(cores_of).collect())
    }

    /// The seat's share of each of its nodes, in the order of a [`ReplicaCores`].
    fn offer(&self, seats: &[Seat], seat: usize) -> Vec<Core> {
        let mut sockets = Vec::new();
        for &node in &seats[seat].span.with_cores {
            sockets.extend(
                self.share(seats, seat, node).chunk_by(|a, b| a.socket == b.socket).map(spread_over_caches),
            );
        }
        interleave(sockets)
    }

    /// Seats that want a set number take theirs from every cache in turn, and the others cut up the rest.
    fn share(&self, seats: &[Seat], seat: usize, node: usize) -> Vec<Core> {
        let model = seats[seat].model;
        let pool: Vec<_> = self.pool(model, node).cloned().collect();
        let mut sharers: Vec<_> =
            (0..seats.len()).filter(|&other| self.draws_on(&seats[other], node, model)).collect();
        let is_small = |seat: usize| self.demands[seats[seat].model].is_small_among(self.demands);
        let has_large_model = !sharers.iter().all(|&seat| is_small(seat));
        let half_of_the_spare = ((pool.len() - decode_threads(pool.len())) / 2).max(1);
        let wanted = |seat: usize| {
            let asked = self.demands[seats[seat].model].overrides.cores();
            let asked_here = asked.map(|cores| cores.div_ceil(seats[seat].span.with_cores.len()));
            asked_here.or((has_large_model && is_small(seat)).then_some(half_of_the_spare))
        };
        sharers.sort_by_key(|&seat| wanted(seat).is_none());
        let mut rest = pool.clone();
        for (&sharer, sharing) in sharers.iter().zip((1..=sharers.len()).rev()) {
            let mut taken = if wanted(sharer).is_some() { spread_over_caches(&rest) } else { rest.clone() };
            if !is_small(sharer) && wanted(sharer).is_some() {
                taken.sort_by_key(|core| Reverse(core.kind));
            }
            taken.truncate(
                wanted(sharer).unwrap_or(rest.len() / sharing).min(rest.len().saturating_sub(sharing - 1)),
            );
            if sharer == seat {
                return rest.into_iter().filter(|core| taken.contains(core)).collect();
            }
            rest.retain(|core| !taken.contains(core));
        }
        unreachable!("a seat draws on its own nodes")
    }

    /// How many of the offered cores each seat uses, given its threads and the CPU quota.
    fn counts(&self, seats: &[Seat], offers: &[Vec<Core>]) -> Result<Vec<usize>, PlanError> {
        let asked = |seat: usize| self.demands[seats[seat].model].overrides.cores();
        let count = |(seat, offer): (usize, &Vec<Core>)| match asked(seat) {
            Some(threads) if threads > offer.len() => {
                let model = self.demands[seats[seat].model].name.clone();
                Err(PlanError::TooManyThreads { model, threads, cores: offer.len() })
            }
            asked => Ok(asked.unwrap_or(offer.len())),
        };
        let mut counts: Vec<_> = offers.iter().enumerate().map(count).collect::<Result<_, _>>()?;
        let most = self.machine.most_threads();
        for threads in (most + 1..=counts.iter().sum()).rev() {
            let can_yield = (0..seats.len()).filter(|&seat| asked(seat).is_none() && counts[seat] > 1);
            let largest =
                can_yield.max_by_key(|&seat| counts[seat]).ok_or(PlanError::BeyondQuota { threads, most })?;
            counts[largest] -= 1;
        }
        Ok(counts)
    }
}

/// Orders cores so that any stretch of them has about as many under each cache, the slower kinds first.
fn spread_over_caches(cores: &[Core]) -> Vec<Core> {
    let slowest_first = |cores: &[Core]| {
        let mut cores = cores.to_vec();
        cores.sort_by_key(|core| core.kind);
        cores
    };
    interleave(cores.chunk_by(|a, b| a.cache == b.cache).map(slowest_first).collect())
}

/// Merges lists so that any stretch has about the same part of each.
fn interleave(lists: Vec<Vec<Core>>) -> Vec<Core> {
    let ranks = |list: Vec<Core>| {
        let length = list.len() as f64;
        list.into_iter().enumerate().map(move |(index, core)| ((index as f64 + 0.5) / length, core))
    };
    let mut ranked: Vec<_> = lists.into_iter().flat_map(ranks).collect();
    ranked.sort_by(|a, b| a.0.total_cmp(&b.0));
    ranked.into_iter().map(|(_, core)| core).collect()
}

fn check_overrides(machine: &Machine, Demand { name, overrides, .. }: &Demand) -> Result<(), PlanError> {
    let outside = |asked: &Option<Vec<usize>>, usable: &[usize]| -> Vec<usize> {
        asked.iter().flatten().copied().filter(|index| !usable.contains(index)).collect()
    };
    let ids = machine.nodes.iter().map(|node| node.id).collect();
    let cpus = cpus_of(machine.cores());
    for (kind, asked, usable) in [("node", &overrides.nodes, ids), ("CPU", &overrides.cpus, cpus)] {
        let asked = outside(asked, &usable);
        if !asked.is_empty() {
            return Err(PlanError::Unusable { model: name.clone(), kind, asked, usable });
        }
    }
    let nodes =
        machine.nodes.iter().filter(|node| overrides.nodes.as_ref().is_none_or(|ids| ids.contains(&node.id)));
    let cpus = outside(&overrides.cpus, &cpus_of(nodes.flat_map(|node| &node.cores)));
    if cpus.is_empty() { Ok(()) } else { Err(PlanError::CpusOutsideNodes { model: name.clone(), cpus }) }
}

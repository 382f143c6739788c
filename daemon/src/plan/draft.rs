//! A plan in the making, for models that each have cores of their own.

use numaserve_protocol::measure::Footprint;
use numaserve_protocol::{Share, Threads};
use numaserve_router::Residence;

use super::cores::{Pools, ReplicaCores};
use super::memory::{self, FreeMemory};
use super::seats::{Seat, Seating};
use super::split::{self, Obstacle};
use super::{Demand, PlanError, ReplicaPlan, reasons};
use crate::config::Keeping;
use crate::host::{Core, Machine, cpus_of};

pub struct Draft {
    demands: Vec<Demand>,
    /// In the order of their models, and then of their nodes.
    pub seats: Vec<Seat>,
    pub room: FreeMemory,
    /// By model.
    footprints: Vec<Footprint>,
    /// By seat.
    cores: Vec<ReplicaCores>,
    splits: Vec<Result<Vec<Share>, Obstacle>>,
}

impl Draft {
    /// With every model at its least.
    pub fn new(machine: &Machine, demands: Vec<Demand>) -> Result<Self, PlanError> {
        let pools = Pools::new(machine, &demands)?;
        let Seating { mut seats, room, .. } = Seating::fill(&pools)?;
        seats.sort_by(|a, b| (a.model, &a.span.nodes).cmp(&(b.model, &b.span.nodes)));
        let cores = pools.divide(&seats)?;
        let split = |(seat, cores): (&Seat, &ReplicaCores)| {
            split::shares(machine, &demands[seat.model], seat, &cores.threads())
        };
        let splits = seats.iter().zip(&cores).map(split).collect();
        Ok(Self {
            footprints: demands.iter().map(Demand::least).collect(),
            demands,
            seats,
            room,
            cores,
            splits,
        })
    }

    pub fn cores(&self) -> impl Iterator<Item = &Core> {
        self.cores.iter().flat_map(|own| &own.cores)
    }

    pub fn remove_seat(&mut self, at: usize) {
        drop((self.seats.remove(at), self.cores.remove(at), self.splits.remove(at)));
    }

    /// The contexts, the prediction heads and the batches.
    pub fn grow_buffers(&mut self) {
        let Self { demands, seats, room, .. } = self;
        self.footprints = memory::grow_contexts(demands, seats, room);
        memory::add_heads(demands, &mut self.footprints, seats, room);
        memory::grow_batches(&mut self.footprints, seats, room);
    }

    /// Adds the prompt caches and the mailboxes. They are empty while the files load, when there is `room_at_start`.
    pub fn finish(self, machine: &Machine, room_at_start: &FreeMemory) -> Vec<ReplicaPlan> {
        let Self { demands, mut seats, mut room, mut footprints, cores, splits } = self;
        let has_whole_cache = memory::grow_caches(&demands, &mut footprints, &mut seats, &mut room);
        let threads = Vec::from_iter(cores.iter().map(ReplicaCores::threads));
        let lanes = Vec::from_iter(
            threads.iter().map(|Threads { prefill, decode, .. }| prefill.len().max(decode.len())),
        );
        let mailboxes = memory::add_mailboxes(&demands, &lanes, &mut footprints, &mut seats, &mut room);
        let replica = |(at, seat): (usize, &Seat)| {
            let demand = &demands[seat.model];
            let mut replica = ReplicaPlan {
                model: seat.model,
                name: demand.name.clone(),
                place: seats[..at].iter().filter(|other| other.model == seat.model).count(),
                nodes: seat.span.nodes.iter().map(|&node| machine.nodes[node].id).collect(),
                bytes_by_node: seat.bytes_by_node.clone(),
                shares: splits[at].clone().unwrap_or_default(),
                cpus: cpus_of(&cores[at].cores),
                threads: threads[at].clone(),
                footprint: footprints[seat.model],
                mailbox: mailboxes[seat.model],
                has_room_for_file: room_at_start.holds(&seat.span, demand.file_bytes),
                takes_turns: false,
                residence: match demand.keeping {
                    Keeping::UntilIdleFor(limit) => Residence::OnDemand { idle_limit: Some(limit) },
                    Keeping::UntilRoomIsNeeded | Keeping::Always => Residence::Always,
                },
                reasons: vec![reasons::for_nodes(machine, demand, seat, &splits[at])],
            };
            replica.reasons.extend(reasons::of_replica(&demands, &replica, has_whole_cache[seat.model]));
            replica
        };
        seats.iter().enumerate().map(replica).collect()
    }

    /// Grown with all the room that there is.
    pub fn complete(mut self, machine: &Machine) -> Vec<ReplicaPlan> {
        self.grow_buffers();
        let room_at_start = self.room.clone();
        self.finish(machine, &room_at_start)
    }
}

//! Models that take turns. Each is placed as if it were alone on what the other models leave, and so gets all of a
//! node's cores. They share the spare memory.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use numaserve_router::Residence;

use super::draft::Draft;
use super::memory::{by_memory, memories};
use super::{Demand, PlanError, ReplicaPlan, SMALL_BYTES};
use crate::config::{Keeping, Overrides};
use crate::host::Machine;

/// Beyond this many, fewer models are kept in memory together, rather than all with the shortest context.
const FEWEST_TOGETHER: usize = 2;
/// A model then needs room to grow by one part in this many.
const HEADROOM_PART: u64 = 4;

/// Which models could take turns: first those that ask for no cores of their own, and then ever more.
pub fn choices(machine: &Machine, demands: &[Demand]) -> Vec<Vec<usize>> {
    let has_own_cores = |Demand { overrides, .. }: &Demand| {
        let nodes = overrides.nodes.as_ref().map_or(nodes_with_cores(machine), Vec::len);
        overrides.cpus.is_some() || overrides.replicas.is_some_and(|replicas| replicas.get() > nodes)
    };
    let is_small_encoder =
        |demand: &Demand| demand.least().is_encoder && demand.least().weights <= SMALL_BYTES;
    let exceptions: [&dyn Fn(&Demand) -> bool; 3] = [
        &|demand| is_small_encoder(demand) || demand.overrides.cores().is_some(),
        &is_small_encoder,
        &|_| false,
    ];
    let choice = |is_excepted: &dyn Fn(&Demand) -> bool| {
        (0..demands.len())
            .filter(|&model| !has_own_cores(&demands[model]) && !is_excepted(&demands[model]))
            .collect()
    };
    exceptions.map(choice).into()
}

/// Whether `models` would have to divide a node's cores, as they do among `replicas`.
pub fn are_crowded(
    machine: &Machine,
    demands: &[Demand],
    models: &[usize],
    replicas: &[ReplicaPlan],
) -> bool {
    let large = || {
        replicas.iter().filter(|replica| {
            models.contains(&replica.model) && !demands[replica.model].is_small_among(demands)
        })
    };
    let share_a_node = |a: &ReplicaPlan, b: &ReplicaPlan| {
        a.model != b.model && a.nodes.iter().any(|node| b.nodes.contains(node))
    };
    models.len() > nodes_with_cores(machine) || large().any(|a| large().any(|b| share_a_node(a, b)))
}

fn nodes_with_cores(machine: &Machine) -> usize {
    machine.nodes.iter().filter(|node| !node.cores.is_empty()).count()
}

/// The replicas of all models, of which `takers` take turns.
pub fn plan(machine: &Machine, demands: &[Demand], takers: &[usize]) -> Result<Vec<ReplicaPlan>, PlanError> {
    let mut replicas = plan_others(machine, demands, takers)?;
    let mut left = machine.clone();
    for replica in &replicas {
        left.take_cores(&replica.cpus);
        replica.bytes_on_nodes().for_each(|(node, bytes)| left.take(node, bytes));
    }
    let mut takers = seat_within_quota(&mut left, demands, takers)?;
    let rooms_at_start = Vec::from_iter(takers.iter().map(|taker| taker.draft.room.clone()));
    // A short context fails requests, so for that it is enough that each model can be in memory somewhere.
    share_room(&left, &mut takers, Together::OneCopyOfEach);
    takers.iter_mut().for_each(|taker| taker.draft.grow_buffers());
    share_room(&left, &mut takers, Together::AllCopies);
    for (Taker { model, draft, home }, room_at_start) in takers.into_iter().zip(rooms_at_start) {
        replicas.extend(draft.finish(&left, &room_at_start).into_iter().map(|replica| {
            let residence = match replica.residence {
                Residence::Always if home != Some(replica.place) => Residence::OnDemand { idle_limit: None },
                residence => residence,
            };
            ReplicaPlan { model, takes_turns: true, residence, ..replica }
        }));
    }
    replicas.sort_by_key(|replica| replica.model);
    Ok(replicas)
}

/// They are planned beside the largest of the `takers`, which holds the place for all of those.
fn plan_others(
    machine: &Machine,
    demands: &[Demand],
    takers: &[usize],
) -> Result<Vec<ReplicaPlan>, PlanError> {
    let others = Vec::from_iter((0..demands.len()).filter(|model| !takers.contains(model)));
    let takers = || takers.iter().map(|&model| &demands[model]);
    let Some(largest) = takers().max_by_key(|demand| demand.least().bytes()).filter(|_| !others.is_empty())
    else {
        return Ok(Vec::new());
    };
    let nodes: Option<Vec<_>> = takers().map(|demand| demand.overrides.nodes.clone()).collect();
    let overrides = Overrides { nodes: nodes.map(|nodes| nodes.concat()), ..Overrides::default() };
    let all =
        others.iter().map(|&model| demands[model].clone()).chain([Demand { overrides, ..largest.clone() }]);
    let replicas = Draft::new(machine, all.collect())?.complete(machine).into_iter();
    Ok(replicas
        .filter_map(|replica| Some(ReplicaPlan { model: *others.get(replica.model)?, ..replica }))
        .collect())
}

struct Taker {
    model: usize,
    draft: Draft,
    /// The seat on which it is kept loaded, if it is.
    home: Option<usize>,
}

/// Models on different cores compute at the same time, so under a CPU quota they may have to keep to the same few.
fn seat_within_quota(
    machine: &mut Machine,
    demands: &[Demand],
    models: &[usize],
) -> Result<Vec<Taker>, PlanError> {
    let takers = seat(machine, demands, models)?;
    let cores =
        BTreeSet::from_iter(takers.iter().flat_map(|taker| taker.draft.cores()).map(|core| core.cpus[0]));
    if cores.len() <= machine.most_threads() {
        return Ok(takers);
    }
    for _ in machine.most_threads()..machine.cores().count() {
        machine.nodes.iter_mut().max_by_key(|node| node.cores.len()).map(|node| node.cores.remove(0));
    }
    seat(machine, demands, models)
}

/// A model with fewer replicas than nodes gets those nodes that the `earlier` ones use least.
fn draft(machine: &Machine, demand: &Demand, earlier: &[Taker]) -> Result<Draft, PlanError> {
    let as_asked = Draft::new(machine, vec![demand.clone()])?;
    let mut everywhere = demand.clone();
    let Some(asked) = everywhere.overrides.replicas.take().filter(|_| !demand.overrides.is_pinned()) else {
        return Ok(as_asked);
    };
    let Some(mut draft) =
        Draft::new(machine, vec![everywhere]).ok().filter(|draft| draft.seats.len() > asked.get())
    else {
        return Ok(as_asked);
    };
    let users = |node: &usize| {
        earlier
            .iter()
            .flat_map(|taker| &taker.draft.seats)
            .filter(|seat| seat.span.nodes.contains(node))
            .count()
    };
    for _ in asked.get()..draft.seats.len() {
        let most_used =
            (0..draft.seats.len()).max_by_key(|&at| draft.seats[at].span.nodes.iter().map(users).max());
        most_used.into_iter().for_each(|at| draft.remove_seat(at));
    }
    Ok(draft)
}

/// Those that are kept loaded go first, and the rest must fit beside them.
fn seat(machine: &Machine, demands: &[Demand], models: &[usize]) -> Result<Vec<Taker>, PlanError> {
    let (mut left, mut takers, mut models) = (machine.clone(), Vec::new(), models.to_vec());
    models.sort_by_key(|&model| {
        (demands[model].keeping != Keeping::Always, Reverse(demands[model].least().bytes()))
    });
    for model in models {
        let draft = draft(&left, &demands[model], &takers)?;
        let room =
            |&at: &usize| draft.seats[at].span.nodes.iter().map(|&node| draft.room.on_node[node]).min();
        let home = (0..draft.seats.len())
            .rev()
            .max_by_key(room)
            .filter(|_| demands[model].keeping == Keeping::Always);
        if let Some(at) = home {
            draft.seats[at].bytes_on_nodes(machine).for_each(|(node, bytes)| left.take(node, bytes));
        }
        takers.push(Taker { model, draft, home });
    }
    let free = memories(&left);
    for taker in &mut takers {
        for at in (0..taker.draft.seats.len()).rev() {
            let fits = taker.bytes(machine, at).iter().zip(&free).all(|(bytes, free)| bytes <= free);
            if let Some(home) = taker.home.filter(|&home| home != at && !fits) {
                taker.draft.remove_seat(at);
                taker.home = Some(home - usize::from(at < home));
            }
        }
    }
    Ok(takers)
}

impl Taker {
    /// Of each memory.
    fn bytes(&self, machine: &Machine, seat: usize) -> Vec<u64> {
        by_memory(machine, self.draft.seats[seat].bytes_on_nodes(machine))
    }
}

/// Which replicas should fit in memory at the same time, if they can.
#[derive(Clone, Copy)]
enum Together {
    OneCopyOfEach,
    AllCopies,
}

/// Gives each draft its share of what is spare in each memory.
fn share_room(machine: &Machine, takers: &mut [Taker], together: Together) {
    let seats = |taker: &Taker| {
        Vec::from_iter(
            (0..taker.draft.seats.len()).map(|at| (taker.bytes(machine, at), taker.home == Some(at))),
        )
    };
    let seats = Vec::from_iter(takers.iter().map(seats));
    let copies: usize = seats.iter().map(Vec::len).sum();
    let mut rooms = vec![Vec::new(); takers.len()];
    for (memory, budget) in memories(machine).into_iter().enumerate() {
        let within = |seats: &[(Vec<u64>, bool)]| {
            Vec::from_iter(
                seats
                    .iter()
                    .map(|(bytes, is_kept)| (bytes[memory], *is_kept))
                    .filter(|&(bytes, _)| bytes > 0),
            )
        };
        let all = Vec::from_iter(seats.iter().flat_map(|seats| within(seats)));
        let most = match together {
            Together::OneCopyOfEach => (all.len() * takers.len()).div_ceil(copies),
            Together::AllCopies => all.len(),
        };
        for (room, seats) in rooms.iter_mut().zip(&seats) {
            let own = within(seats);
            // What a kept replica takes is lost to all others, so it gets no more than any of them.
            let is_kept = own.iter().any(|&(_, is_kept)| is_kept);
            let least = if is_kept { &all } else { &own }
                .iter()
                .map(|&(bytes, _)| share(budget, &all, most, bytes))
                .min();
            room.push(least.unwrap_or(0).saturating_mul(own.len() as u64));
        }
    }
    takers.iter_mut().zip(rooms).for_each(|(taker, room)| taker.draft.room.set(room));
}

/// How much a replica of `size` may grow, so that up to `most` of `all` fit in the `budget`. Each of those has its
/// bytes, and whether it is kept loaded.
fn share(budget: u64, all: &[(u64, bool)], most: usize, size: u64) -> u64 {
    let sizes = |is_kept| Vec::from_iter(all.iter().filter(|one| one.1 == is_kept).map(|one| one.0));
    let (kept, mut others) = (sizes(true), sizes(false));
    others.sort_by_key(|&bytes| Reverse(bytes));
    let (room, most) = (budget.saturating_sub(kept.iter().sum()), most.saturating_sub(kept.len()).max(1));
    let sum = |sizes: &[u64], count: usize| sizes.iter().take(count).sum::<u64>();
    let mut count = most;
    if sum(&others, most) > room {
        // A larger model puts this one out anyway, and so need not stunt it.
        others.retain(|&bytes| bytes <= size);
        let fits = |&count: &usize| {
            let bytes = sum(&others, count);
            bytes + if count > FEWEST_TOGETHER { bytes / HEADROOM_PART } else { 0 } <= room
        };
        count = (1..=most).rfind(fits).unwrap_or(1);
    }
    room.saturating_sub(sum(&others, count)) / (kept.len() + count.min(others.len())).max(1) as u64
}

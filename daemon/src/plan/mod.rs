//! Which replica gets which nodes, cores and context: a pure function of the machine and the models.
//! It may use `config` and `host`, and does no I/O.

mod cores;
mod draft;
mod error;
mod json;
mod memory;
mod reasons;
mod seats;
mod spans;
mod split;
mod text;
mod turns;

use numaserve_protocol::measure::Footprint;
use numaserve_protocol::{Share, Threads};

use numaserve_router::Residence;

use crate::config::{Keeping, Overrides};
use crate::host::{Machine, cpus_of};
use draft::Draft;
pub use error::PlanError;
use error::Shortage;
use memory::{Mailbox, by_memory};

/// A model is small, and gets only spare cores, if the largest model has over this many times its weights
const SMALL_PART: u64 = 8;
/// and its own weights take at most this many bytes.
const SMALL_BYTES: u64 = 2 << 30;

/// What one model asks of the machine.
#[derive(Clone, Debug, Default)]
pub struct Demand {
    pub name: String,
    /// At each context that it may get, shortest first. Empty if no model was named.
    pub footprints: Vec<Footprint>,
    /// The same with the prediction heads that it can do without, if it has any.
    pub with_heads: Vec<Footprint>,
    /// The one that its running replicas have, which its footprint already counts.
    pub mailbox: Option<Mailbox>,
    pub file_bytes: u64,
    /// The weights that decoding one token reads.
    pub active_bytes: u64,
    pub overrides: Overrides,
    pub keeping: Keeping,
}

impl Demand {
    fn least(&self) -> Footprint {
        self.footprints.first().copied().unwrap_or_default()
    }

    fn is_small_among(&self, demands: &[Self]) -> bool {
        let weights = self.least().weights;
        weights <= SMALL_BYTES && demands.iter().any(|other| other.least().weights / SMALL_PART > weights)
    }
}

#[derive(Clone, Debug)]
pub struct Plan {
    pub machine: Machine,
    /// In the order of their models, and then of their nodes. A replica's id is its index.
    pub replicas: Vec<ReplicaPlan>,
    /// One for each model that is not always loaded.
    pub readers: Vec<ReaderPlan>,
    pub router_cpus: Vec<usize>,
    /// About the machine as a whole.
    pub notes: Vec<String>,
}

#[derive(Clone, Debug)]
pub struct ReplicaPlan {
    /// An index into the demands.
    pub model: usize,
    pub name: String,
    /// Among its model's replicas.
    pub place: usize,
    /// Its memory is bound to one, or interleaved over several.
    pub nodes: Vec<usize>,
    /// How much of it lands on each.
    pub bytes_by_node: Vec<u64>,
    /// If it is split by rows: the weights that are bound to each node. The rest is interleaved.
    pub shares: Vec<Share>,
    /// Every CPU that the worker may run on.
    pub cpus: Vec<usize>,
    pub threads: Threads,
    pub footprint: Footprint,
    /// If it lends its cores while it is idle.
    pub mailbox: Option<Mailbox>,
    /// Whether its nodes have room for the file's page cache as well.
    pub has_room_for_file: bool,
    /// It shares its cores and its memory with replicas of other models.
    pub takes_turns: bool,
    pub residence: Residence,
    pub reasons: Vec<String>,
}

/// A worker without weights, which checks a model's requests. It runs beside the router.
#[derive(Clone, Debug)]
pub struct ReaderPlan {
    pub model: usize,
    pub node: usize,
    pub bytes: u64,
}

impl ReplicaPlan {
    pub fn bytes_on_nodes(&self) -> impl Iterator<Item = (usize, u64)> + Clone {
        self.nodes.iter().copied().zip(self.bytes_by_node.iter().copied())
    }

    /// As the kernel names it.
    pub fn memory_policy(&self) -> &'static str {
        if self.nodes.len() > 1 { "interleave" } else { "bind" }
    }
}

impl Plan {
    pub fn new(machine: &Machine, demands: &[Demand]) -> Result<Self, PlanError> {
        Self::attempt(machine, demands).map_err(|error| match error {
            PlanError::DoesNotFit(shortage) if Self::attempt(&machine.emptied(), demands).is_ok() => {
                PlanError::DoesNotFitNow(shortage)
            }
            other => other,
        })
    }

    /// Models have cores of their own unless they would divide a node's, or do not fit together.
    fn attempt(machine: &Machine, demands: &[Demand]) -> Result<Self, PlanError> {
        let (apart, mut choices) =
            (Self::with_turns(machine, demands, &[]), turns::choices(machine, demands));
        if let Ok(plan) = &apart {
            choices.truncate(turns::are_crowded(machine, demands, &choices[0], &plan.replicas).into());
        }
        choices.dedup();
        let mut plans = choices
            .iter()
            .filter(|takers| takers.len() > 1)
            .map(|takers| Self::with_turns(machine, demands, takers));
        match plans.next() {
            Some(first) => first.or_else(|error| plans.chain([apart]).find_map(Result::ok).ok_or(error)),
            None => apart,
        }
    }

    fn with_turns(machine: &Machine, demands: &[Demand], takers: &[usize]) -> Result<Self, PlanError> {
        let (mut left, mut readers) = (machine.clone(), Vec::new());
        for (model, demand) in demands.iter().enumerate() {
            if takers.contains(&model) || matches!(demand.keeping, Keeping::UntilIdleFor(_)) {
                readers.push(place_reader(&mut left, model, demand)?);
            }
        }
        let replicas = match takers {
            [] => Draft::new(&left, demands.into())?.complete(&left),
            _ => turns::plan(&left, demands, takers)?,
        };
        let spare = spare_cpus(
            machine,
            &Vec::from_iter(replicas.iter().flat_map(|replica| replica.threads.decode.clone())),
        );
        let notes = reasons::of_machine(machine, &replicas, !spare.is_empty());
        let router_cpus = if spare.is_empty() { machine.cpus() } else { spare };
        let mut plan = Self { machine: machine.clone(), replicas, readers, router_cpus, notes };
        plan.notes.extend(reasons::for_turns(takers.len(), demands.len() - plan.models_in_memory()));
        Ok(plan)
    }

    /// The places of the other replicas of a replica's model, nearest first.
    pub fn siblings(&self, replica: &ReplicaPlan) -> Vec<usize> {
        let first_node =
            |replica: &ReplicaPlan| self.machine.nodes.iter().find(|node| node.id == replica.nodes[0]);
        let mut siblings =
            Vec::from_iter(self.replicas_of(replica.model).filter(|other| other.place != replica.place));
        siblings.sort_by_key(|other| {
            first_node(replica).zip(first_node(other)).map(|(from, to)| from.distance_to(to))
        });
        siblings.iter().map(|other| other.place).collect()
    }

    pub fn replicas_of(&self, model: usize) -> impl Iterator<Item = &ReplicaPlan> {
        self.replicas.iter().filter(move |replica| replica.model == model)
    }

    /// The most that its workers hold at a time.
    pub fn planned_bytes(&self, node: usize) -> u64 {
        let readers = self.readers.iter().map(|reader| (reader.node, reader.bytes));
        let all = self.replicas.iter().flat_map(ReplicaPlan::bytes_on_nodes).chain(readers);
        let bytes = all.filter(|&(id, _)| id == node).map(|(_, bytes)| bytes).sum();
        let memory = self.machine.nodes.iter().find(|own| own.id == node).and_then(|node| node.memory);
        memory.filter(|_| !self.readers.is_empty()).map_or(bytes, |memory| memory.available.min(bytes))
    }

    /// What the workers may hold of each of the machine's memories.
    pub fn budgets(&self) -> Vec<u64> {
        memory::memories(&self.machine)
    }

    /// What bytes on some nodes take of each of the [budgets](Self::budgets).
    pub fn charge(&self, on_nodes: impl Iterator<Item = (usize, u64)> + Clone) -> Vec<u64> {
        by_memory(&self.machine, on_nodes)
    }

    /// How many models can be loaded at the same time, if the first are.
    pub fn models_in_memory(&self) -> usize {
        let mut left = self.machine.clone();
        self.readers.iter().for_each(|reader| left.take(reader.node, reader.bytes));
        let (mut replicas, mut loaded) = (Vec::from_iter(&self.replicas), Vec::new());
        replicas.sort_by_key(|replica| replica.takes_turns && replica.residence != Residence::Always);
        for replica in replicas {
            let fits = self
                .charge(replica.bytes_on_nodes())
                .iter()
                .zip(memory::memories(&left))
                .all(|(&bytes, free)| bytes <= free);
            if !replica.takes_turns || fits && !loaded.contains(&replica.model) {
                replica.bytes_on_nodes().for_each(|(node, bytes)| left.take(node, bytes));
                loaded.push(replica.model);
            }
        }
        loaded.sort_unstable();
        loaded.dedup();
        loaded.len()
    }
}

/// On the node with the most room, from which it takes its memory.
fn place_reader(machine: &mut Machine, model: usize, demand: &Demand) -> Result<ReaderPlan, PlanError> {
    let (Footprint { reader: bytes, context, .. }, free) =
        (demand.footprints.last().copied().unwrap_or_default(), memory::memories(machine));
    let nodes = machine.nodes.iter().zip(&free).filter(|(node, _)| !node.cores.is_empty());
    let (node, &on_node) = nodes.rev().max_by_key(|&(_, free)| free).ok_or(PlanError::NoNodes)?;
    let (node, available) = (node.id, on_node.min(free[machine.nodes.len()]));
    if bytes > available {
        let (model, available) = (demand.name.clone(), vec![(format!("node {node}"), available)]);
        return Err(PlanError::DoesNotFit(Shortage { model, context, needed: bytes, placed: 0, available }));
    }
    machine.take(node, bytes);
    Ok(ReaderPlan { model, node, bytes })
}

/// The CPUs that share no core with any of `busy`.
fn spare_cpus(machine: &Machine, busy: &[usize]) -> Vec<usize> {
    let siblings = cpus_of(machine.cores().filter(|core| core.cpus.iter().any(|cpu| busy.contains(cpu))));
    machine.cpus().into_iter().filter(|cpu| !siblings.contains(cpu)).collect()
}

#[cfg(test)]
mod tests;

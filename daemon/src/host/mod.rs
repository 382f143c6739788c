//! What this machine is: its topology, cgroup limits, CPU and bandwidth, and how to bind a process to a part
//! of it. It uses no other folder. [`Machine`] is the plain data that a plan is made from.

mod bandwidth;
mod cpu_check;
pub mod launcher;
mod limits;
mod topology;

use std::collections::BTreeMap;

pub use bandwidth::read_rate;
pub use topology::{BindError, Binder, TopologyError};

/// The exit status `EX_CONFIG`. It tells a service manager that a restart would fail in the same way.
pub const BAD_INPUT: u8 = 78;

/// Of any memory, one part in this many is left to the kernel and to page tables.
const RESERVED_PART: u64 = 64;

#[derive(Clone, Debug, Default)]
pub struct Machine {
    /// In order of id.
    pub nodes: Vec<Node>,
    /// Allowed CPUs whose own node has no memory that we may use.
    pub cpus_without_memory: Vec<usize>,
    /// The control group's `cpu.max`, in CPUs.
    pub cpu_quota: Option<f64>,
    pub memory_limit: Option<Memory>,
    /// It is described by a file or a variable, and is not the one that we run on.
    pub simulated: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Node {
    pub id: usize,
    pub sockets: Vec<usize>,
    pub cores: Vec<Core>,
    /// `None` if the machine's description does not say.
    pub memory: Option<Memory>,
    /// The firmware's relative latencies, by node id.
    pub distances: BTreeMap<usize, u64>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Core {
    pub socket: usize,
    /// Which third-level cache it is under. On AMD's CPUs each is a chiplet, with its own link to memory.
    pub cache: Option<usize>,
    /// Its rank among the machine's kinds of core, the slowest first.
    pub kind: usize,
    /// The allowed ones of its hardware threads.
    pub cpus: Vec<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Memory {
    pub total: u64,
    pub available: u64,
}

impl Memory {
    pub fn new(total: u64, free: u64) -> Self {
        Self { total, available: free.min(total).saturating_sub(total / RESERVED_PART) }
    }

    pub fn empty(total: u64) -> Self {
        Self::new(total, total)
    }
}

impl Node {
    pub fn cpus(&self) -> Vec<usize> {
        cpus_of(&self.cores)
    }

    /// Sorts as nearness does, whether or not the firmware gave distances.
    pub fn distance_to(&self, other: &Self) -> (u64, bool) {
        (self.distances.get(&other.id).copied().unwrap_or_default(), self.sockets != other.sockets)
    }

    /// Whether the firmware shows several sockets as this one node.
    pub fn hides_sockets(&self) -> bool {
        self.sockets.len() > 1 && !self.cores.is_empty()
    }
}

impl Machine {
    pub fn cores(&self) -> impl Iterator<Item = &Core> {
        self.nodes.iter().flat_map(|node| &node.cores)
    }

    pub fn cpus(&self) -> Vec<usize> {
        let mut cpus: Vec<_> = self.nodes.iter().flat_map(Node::cpus).collect();
        cpus.extend(&self.cpus_without_memory);
        cpus.sort_unstable();
        cpus
    }

    /// How many threads can spin at once without being throttled.
    pub fn most_threads(&self) -> usize {
        let cores = self.cores().count();
        let within_quota =
            |&threads: &usize| self.cpu_quota.is_none_or(|quota| threads as f64 <= quota.max(1.0));
        (0..=cores).rfind(within_quota).unwrap_or_default()
    }

    /// As if that many bytes on the node had been freed.
    pub fn give_back(&mut self, node: usize, bytes: u64) {
        let on_node = self.nodes.iter_mut().filter(|own| own.id == node).map(|node| &mut node.memory);
        for memory in on_node.chain([&mut self.memory_limit]).flatten() {
            memory.available = (memory.available + bytes).min(Memory::empty(memory.total).available);
        }
    }

    /// As if that many bytes on the node were in use.
    pub fn take(&mut self, node: usize, bytes: u64) {
        let on_node = self.nodes.iter_mut().filter(|own| own.id == node).map(|node| &mut node.memory);
        on_node
            .chain([&mut self.memory_limit])
            .flatten()
            .for_each(|memory| memory.available = memory.available.saturating_sub(bytes));
    }

    /// As if the cores of these CPUs, and their part of the quota, were another's.
    pub fn take_cores(&mut self, cpus: &[usize]) {
        let before = self.cores().count();
        self.nodes
            .iter_mut()
            .for_each(|node| node.cores.retain(|core| !core.cpus.iter().any(|cpu| cpus.contains(cpu))));
        let taken = (before - self.cores().count()) as f64;
        self.cpu_quota = self.cpu_quota.map(|quota| quota - taken);
    }

    /// As it would be with nothing else running.
    pub fn emptied(&self) -> Self {
        let mut machine = self.clone();
        let memories =
            machine.nodes.iter_mut().map(|node| &mut node.memory).chain([&mut machine.memory_limit]);
        memories.flatten().for_each(|memory| *memory = Memory::empty(memory.total));
        machine
    }
}

pub fn cpus_of<'a>(cores: impl IntoIterator<Item = &'a Core>) -> Vec<usize> {
    let mut cpus: Vec<_> = cores.into_iter().flat_map(|core| &core.cpus).copied().collect();
    cpus.sort_unstable();
    cpus
}

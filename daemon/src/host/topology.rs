//! Reads a machine, and binds threads to parts of this one, through hwloc.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use hwlocality::Topology;
use hwlocality::cpu::binding::CpuBindingFlags;
use hwlocality::cpu::cpuset::CpuSet;
use hwlocality::memory::binding::{MemoryBindingFlags, MemoryBindingPolicy};
use hwlocality::memory::nodeset::NodeSet;
use hwlocality::object::TopologyObject;
use hwlocality::object::distance::DistancesKind;
use hwlocality::object::types::ObjectType;

use super::limits::{ControlGroups, free_bytes_of_node};
use super::{Core, Machine, Memory, Node, cpus_of};

#[derive(Debug, thiserror::Error)]
pub enum TopologyError {
    #[error("hwloc cannot read this machine's topology: {0}")]
    Unreadable(String),
    #[error(
        "cannot read the topology {}: {}; write it with `lstopo --export-xml-flags v2 FILE.xml` under hwloc 3, \
         or `lstopo FILE.xml` under hwloc 2", .0.display(), .1
    )]
    BadFile(PathBuf, String),
    #[error(
        "hwloc describes another machine, on which binding would do nothing; unset HWLOC_XMLFILE and HWLOC_SYNTHETIC"
    )]
    Simulated,
}

fn unreadable(error: impl ToString) -> TopologyError {
    TopologyError::Unreadable(error.to_string())
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum BindError {
    #[error("its CPUs could not be bound ({0}); allow the sched_setaffinity system call")]
    Cpus(String),
    #[error("its memory could not be bound ({0}); in a container, grant CAP_SYS_NICE")]
    Memory(String),
}

impl Machine {
    /// The machine that hwloc finds, as far as the calling thread may use it now.
    pub fn detect() -> Result<Self, TopologyError> {
        let topology = Topology::new().map_err(unreadable)?;
        if !topology.is_this_system() {
            return Ok(describe(&topology, &CpuSet::full()));
        }
        // hwloc heeds a cpuset, but not `taskset`.
        let allowed = topology.cpu_binding(CpuBindingFlags::THREAD).map_err(unreadable)?;
        Ok(Self { simulated: false, ..describe(&topology, &allowed) }.remeasured())
    }

    /// With the memory and the limits that there are now.
    pub fn remeasured(mut self) -> Self {
        for node in &mut self.nodes {
            if let (Some(memory), Some(free)) = (&mut node.memory, free_bytes_of_node(node.id)) {
                *memory = Memory::new(memory.total, free);
            }
        }
        let groups = ControlGroups::own();
        Self { cpu_quota: groups.cpu_quota(), memory_limit: groups.memory_limit(), ..self }
    }

    pub fn from_xml_file(path: &Path) -> Result<Self, TopologyError> {
        let bad = |problem: String| TopologyError::BadFile(path.into(), problem);
        let xml = std::fs::read_to_string(path).map_err(|error| bad(error.to_string()))?;
        // hwloc's own parser takes neither a byte order mark nor carriage returns.
        let lines = xml.trim_start_matches('\u{feff}').lines().map(str::trim).filter(|line| !line.is_empty());
        let builder = Topology::builder().from_xml(&lines.flat_map(|line| [line, "\n"]).collect::<String>());
        let topology = builder.ok().and_then(|builder| builder.build().ok());
        Ok(describe(&topology.ok_or_else(|| bad("it is not hwloc 2's XML".into()))?, &CpuSet::full()))
    }

    #[cfg(test)]
    pub fn synthetic(description: &str, allowed: &CpuSet) -> Self {
        describe(&Topology::builder().from_synthetic(description).unwrap().build().unwrap(), allowed)
    }
}

fn cpuset(object: &TopologyObject) -> CpuSet {
    object.cpuset().map(|cpus| cpus.clone_target()).unwrap_or_default()
}

fn describe(topology: &Topology, allowed: &CpuSet) -> Machine {
    let objects = |kind| topology.objects_with_type(kind);
    let sockets_of = |object: &TopologyObject| -> Vec<usize> {
        let sockets =
            objects(ObjectType::Package).filter(|socket| cpuset(socket).intersects(&cpuset(object)));
        sockets.map(|socket| socket.os_index().unwrap_or(socket.logical_index())).collect()
    };
    let kinds: Vec<_> = topology.cpu_kinds().into_iter().flatten().collect();
    let core = |object| Core {
        cache: objects(ObjectType::L3Cache).position(|cache| cpuset(cache).intersects(&cpuset(object))),
        kind: kinds
            .iter()
            .find(|kind| kind.cpuset.intersects(&cpuset(object)))
            .and_then(|kind| kind.efficiency)
            .unwrap_or(0),
        socket: sockets_of(object).first().copied().unwrap_or_default(),
        cpus: (cpuset(object) & allowed).iter_set().map(usize::from).collect(),
    };
    let core_type = if objects(ObjectType::Core).len() > 0 { ObjectType::Core } else { ObjectType::PU };
    let mut unclaimed: Vec<_> = objects(core_type).map(core).filter(|core| !core.cpus.is_empty()).collect();

    let sizes_are_known = objects(ObjectType::NUMANode).any(|node| node.total_memory() > 0);
    let mut found: Vec<_> =
        objects(ObjectType::NUMANode).filter(|node| node.total_memory() > 0 || !sizes_are_known).collect();
    // A node with only memory repeats its neighbours' CPUs. Theirs is the narrower set, or the lower id.
    found.sort_by_key(|node| (cpuset(node).weight(), node.os_index()));
    let claim = |node: &TopologyObject| Node {
        id: node.os_index().unwrap_or_default(),
        sockets: sockets_of(node),
        cores: unclaimed.extract_if(.., |core| cpuset(node).is_set(core.cpus[0])).collect(),
        memory: sizes_are_known.then(|| Memory::empty(node.total_memory())),
        distances: distances_from(topology, node),
    };
    let mut nodes: Vec<_> = found.into_iter().map(claim).collect();
    nodes.sort_by_key(|node| node.id);
    Machine { nodes, cpus_without_memory: cpus_of(&unclaimed), simulated: true, ..Machine::default() }
}

fn distances_from(topology: &Topology, node: &TopologyObject) -> BTreeMap<usize, u64> {
    let matrices = topology.distances_with_type(Some(DistancesKind::MEANS_LATENCY), ObjectType::NUMANode);
    let Some(matrix) = matrices.unwrap_or_default().into_iter().next() else { return BTreeMap::new() };
    let distance =
        |other: &TopologyObject| Some((other.os_index()?, matrix.object_pair_distance((node, other))?.0));
    topology.objects_with_type(ObjectType::NUMANode).filter_map(distance).collect()
}

/// Binds threads on the machine that we run on.
#[derive(Clone)]
pub struct Binder(Arc<Mutex<Topology>>);

impl Binder {
    pub fn new() -> Result<Self, TopologyError> {
        let topology = Topology::new().map_err(unreadable)?;
        if topology.is_this_system() {
            Ok(Self(Mutex::new(topology).into()))
        } else {
            Err(TopologyError::Simulated)
        }
    }

    /// Binds this thread, and runs `work` before anything can bind it otherwise. A process that `work` starts is bound
    /// from its first instruction. With no `nodes`, memory is left alone.
    /// `work` runs even if binding fails.
    pub fn while_bound(&self, cpus: &[usize], nodes: &[usize], work: impl FnOnce()) -> Result<(), BindError> {
        let topology = self.lock();
        let bound =
            bind_cpus(&topology, cpus, CpuBindingFlags::THREAD).and_then(|()| bind_memory(&topology, nodes));
        work();
        bound
    }

    pub fn bind_all_threads(&self, cpus: &[usize]) -> Result<(), BindError> {
        bind_cpus(&self.lock(), cpus, CpuBindingFlags::PROCESS)
    }

    fn lock(&self) -> MutexGuard<'_, Topology> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn bind_cpus(topology: &Topology, cpus: &[usize], flags: CpuBindingFlags) -> Result<(), BindError> {
    let mut set = CpuSet::new();
    cpus.iter().for_each(|&cpu| set.set(cpu));
    topology.bind_cpu(&set, flags).map_err(|error| BindError::Cpus(error.to_string()))
}

fn bind_memory(topology: &Topology, nodes: &[usize]) -> Result<(), BindError> {
    if nodes.is_empty() {
        return Ok(());
    }
    let mut set = NodeSet::new();
    nodes.iter().for_each(|&node| set.set(node));
    let policy = if nodes.len() > 1 { MemoryBindingPolicy::Interleave } else { MemoryBindingPolicy::Bind };
    // Without STRICT a binding is only a preference, and spills to other nodes.
    let flags = MemoryBindingFlags::THREAD | MemoryBindingFlags::STRICT;
    topology.bind_memory(&set, policy, flags).map_err(|error| BindError::Memory(error.to_string()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cores(machine: &Machine) -> Vec<(usize, Vec<Vec<usize>>)> {
        let cores = |node: &Node| (node.id, node.cores.iter().map(|core| core.cpus.clone()).collect());
        machine.nodes.iter().map(cores).collect()
    }

    #[test]
    fn cores_keep_their_siblings_when_cpu_ids_alternate_between_sockets() {
        let with =
            |allowed| cores(&Machine::synthetic("pack:2 [numa] core:2 pu:2(indexes=4*2:2*2:1*2)", &allowed));
        assert_eq!(
            with(CpuSet::full()),
            [(0, vec![vec![0, 4], vec![2, 6]]), (1, vec![vec![1, 5], vec![3, 7]])]
        );
        assert_eq!(with(CpuSet::from_range(5..=5)), [(0, vec![]), (1, vec![vec![5]])]);
    }

    #[test]
    fn a_node_with_only_memory_has_no_cores() {
        let machine = Machine::synthetic("pack:2 [numa] [numa] core:2 pu:1", &CpuSet::full());
        assert_eq!(machine.nodes.iter().map(|node| node.cores.len()).collect::<Vec<_>>(), [2, 0, 2, 0]);
    }
}

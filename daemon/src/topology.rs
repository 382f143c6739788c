//! Reads the machine, and binds threads to parts of it, through hwloc.

use hwlocality::Topology;
use hwlocality::cpu::binding::CpuBindingFlags;
use hwlocality::cpu::cpuset::CpuSet;
use hwlocality::memory::binding::{MemoryBindingFlags, MemoryBindingPolicy};
use hwlocality::memory::nodeset::NodeSet;
use hwlocality::object::types::ObjectType;

use crate::plan::{Core, Node, ReplicaPlan};

#[derive(Debug, thiserror::Error)]
pub enum TopologyError {
    #[error("hwloc cannot read this machine's topology: {0}")]
    Unreadable(String),
    #[error(
        "hwloc describes another machine, on which binding would do nothing; unset HWLOC_XMLFILE and HWLOC_SYNTHETIC"
    )]
    Simulated,
}

#[derive(Debug, thiserror::Error)]
pub enum BindError {
    #[error("its CPUs could not be bound ({0})")]
    Cpus(String),
    #[error("its memory could not be bound ({0}); in a container, grant CAP_SYS_NICE")]
    Memory(String),
}

pub struct Machine(Topology);

impl Machine {
    pub fn detect() -> Result<Self, TopologyError> {
        let topology = Topology::new().map_err(|error| TopologyError::Unreadable(error.to_string()))?;
        if topology.is_this_system() { Ok(Self(topology)) } else { Err(TopologyError::Simulated) }
    }

    /// The nodes on which the calling thread may run. hwloc heeds a cpuset, but not `taskset`.
    pub fn nodes(&self) -> Result<Vec<Node>, TopologyError> {
        let allowed = self.0.cpu_binding(CpuBindingFlags::THREAD);
        Ok(nodes(&self.0, &allowed.map_err(|error| TopologyError::Unreadable(error.to_string()))?))
    }

    /// Binds the calling thread. A process that it starts is then bound from its first instruction.
    pub fn bind_this_thread(&self, replica: &ReplicaPlan) -> Result<(), BindError> {
        let (mut cpus, mut nodes) = (CpuSet::new(), NodeSet::new());
        replica.cpus().into_iter().for_each(|cpu| cpus.set(cpu));
        replica.nodes.iter().for_each(|&node| nodes.set(node));
        self.0
            .bind_cpu(&cpus, CpuBindingFlags::THREAD)
            .map_err(|error| BindError::Cpus(error.to_string()))?;
        // Without STRICT the policy is only a preference, and spills to other nodes.
        let flags = MemoryBindingFlags::THREAD | MemoryBindingFlags::STRICT;
        self.0
            .bind_memory(&nodes, MemoryBindingPolicy::Bind, flags)
            .map_err(|error| BindError::Memory(error.to_string()))
    }
}

/// A node with only memory repeats a neighbour's CPUs, so each core goes to the lowest node that lists it.
fn nodes(topology: &Topology, allowed: &CpuSet) -> Vec<Node> {
    let usable = |cpus: &CpuSet| -> Core { (cpus & allowed).iter_set().map(usize::from).collect() };
    let core_type = if topology.objects_with_type(ObjectType::Core).len() > 0 {
        ObjectType::Core
    } else {
        ObjectType::PU
    };
    let cores = topology.objects_with_type(core_type).filter_map(|core| Some(usable(&*core.cpuset()?)));
    let mut free: Vec<Core> = cores.filter(|core| !core.is_empty()).collect();

    let numa_nodes = topology.objects_with_type(ObjectType::NUMANode);
    let mut found: Vec<_> =
        numa_nodes.filter_map(|node| Some((node.os_index()?, usable(&*node.cpuset()?)))).collect();
    found.sort();
    let claim = |(id, cpus): (usize, Vec<usize>)| Node {
        id,
        cores: free.extract_if(.., |core| cpus.contains(&core[0])).collect(),
    };
    found.into_iter().map(claim).filter(|node| !node.cores.is_empty()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn synthetic(description: &str, allowed: &CpuSet) -> Vec<Node> {
        nodes(&Topology::builder().from_synthetic(description).unwrap().build().unwrap(), allowed)
    }

    #[test]
    fn cores_keep_their_siblings_when_cpu_ids_alternate_between_sockets() {
        let machine = "pack:2 [numa] core:2 pu:2(indexes=4*2:2*2:1*2)";
        let expected = [
            Node { id: 0, cores: vec![vec![0, 4], vec![2, 6]] },
            Node { id: 1, cores: vec![vec![1, 5], vec![3, 7]] },
        ];
        assert_eq!(synthetic(machine, &CpuSet::full()), expected);
        assert_eq!(synthetic(machine, &CpuSet::from_range(5..=5)), [Node { id: 1, cores: vec![vec![5]] }]);
    }

    #[test]
    fn a_node_with_only_memory_gets_no_replica() {
        let found = synthetic("pack:2 [numa] [numa] core:2 pu:1", &CpuSet::full());
        assert_eq!(
            found.iter().map(|node| (node.id, node.cores.len())).collect::<Vec<_>>(),
            [(0, 2), (2, 2)]
        );
    }
}

//! Which replica gets which node and cores: a pure function of the machine and the config.

use std::num::NonZeroUsize;

/// A physical core: the OS indexes of its hardware threads.
pub type Core = Vec<usize>;

/// A NUMA node, with the cores that we may use.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Node {
    pub id: usize,
    pub cores: Vec<Core>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ReplicaPlan {
    pub nodes: Vec<usize>,
    pub cores: Vec<Core>,
}

impl ReplicaPlan {
    /// Every CPU that the worker may run on.
    pub fn cpus(&self) -> Vec<usize> {
        let mut cpus = self.cores.concat();
        cpus.sort_unstable();
        cpus
    }

    /// One CPU of each core. A second spinning thread on a core only slows the first.
    pub fn compute_cpus(&self) -> Vec<usize> {
        self.cores.iter().map(|core| core[0]).collect()
    }
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum PlanError {
    #[error("no NUMA node has both memory and a CPU that this process may use; widen its cpuset or affinity")]
    NoNodes,
    #[error("{replicas} replicas need a physical core each, but only {cores} can be used; lower --replicas")]
    TooManyReplicas { replicas: usize, cores: usize },
}

pub fn plan(nodes: &[Node], replicas: Option<NonZeroUsize>) -> Result<Vec<ReplicaPlan>, PlanError> {
    let replicas = replicas.map_or(nodes.len(), NonZeroUsize::get);
    match nodes.iter().map(|node| node.cores.len()).sum() {
        0 => return Err(PlanError::NoNodes),
        cores if cores < replicas => return Err(PlanError::TooManyReplicas { replicas, cores }),
        _ => {}
    }
    // Every node gets one replica before any gets two; then the next goes where it will have the most cores.
    let mut counts = vec![0; nodes.len()];
    for _ in 0..replicas {
        let merit = |&index: &usize| (counts[index] == 0, nodes[index].cores.len() / (counts[index] + 1));
        let best = (0..nodes.len()).rev().max_by_key(merit).expect("there is a node");
        counts[best] += 1;
    }
    let divide = |(node, count): (&Node, usize)| {
        let (id, cores) = (node.id, node.cores.clone());
        (0..count).map(move |part| ReplicaPlan {
            nodes: vec![id],
            cores: cores[cores.len() * part / count..cores.len() * (part + 1) / count].to_vec(),
        })
    };
    Ok(nodes.iter().zip(counts).flat_map(divide).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn planned(
        nodes: &[(usize, std::ops::Range<usize>)],
        replicas: usize,
    ) -> Result<Vec<(usize, Vec<usize>)>, PlanError> {
        let node = |(id, cores): &(usize, std::ops::Range<usize>)| Node {
            id: *id,
            cores: cores.clone().map(|cpu| vec![cpu, cpu + 100]).collect(),
        };
        let replicas = plan(&nodes.iter().map(node).collect::<Vec<_>>(), NonZeroUsize::new(replicas))?;
        Ok(replicas.iter().map(|replica| (replica.nodes[0], replica.compute_cpus())).collect())
    }

    #[test]
    fn each_node_gets_a_replica_and_more_divide_the_cores() {
        let nodes = [(0, 0..4), (33, 4..6)];
        assert_eq!(planned(&nodes, 0), Ok(vec![(0, vec![0, 1, 2, 3]), (33, vec![4, 5])]));
        assert_eq!(planned(&nodes, 1), Ok(vec![(0, vec![0, 1, 2, 3])]));
        assert_eq!(planned(&nodes, 3), Ok(vec![(0, vec![0, 1]), (0, vec![2, 3]), (33, vec![4, 5])]));
        assert_eq!(
            planned(&nodes, 6),
            Ok((0..6).map(|cpu| (if cpu < 4 { 0 } else { 33 }, vec![cpu])).collect())
        );
    }

    #[test]
    fn replicas_never_share_a_core() {
        assert_eq!(planned(&[(0, 0..2)], 3), Err(PlanError::TooManyReplicas { replicas: 3, cores: 2 }));
        assert_eq!(planned(&[], 0), Err(PlanError::NoNodes));
    }
}

//! The groups of nodes that one replica's memory could lie on.

use crate::host::Node;

/// How far a replica's reads travel, from the fastest to the slowest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reach {
    Node,
    Socket,
    Sockets,
    NodesWithoutCores,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Span {
    /// Indexes into the machine's nodes, rising.
    pub nodes: Vec<usize>,
    /// Those whose cores it uses.
    pub with_cores: Vec<usize>,
    pub reach: Reach,
    /// When one of them is full, the kernel takes its share of interleaved pages from the nearest node. Only
    /// if that is always another of these can they hold unequal shares.
    pub contains_overflow: bool,
}

impl Span {
    fn new(all: &[Node], with_cores: &[usize], others: &[usize]) -> Self {
        let mut nodes = [with_cores, others].concat();
        nodes.sort_unstable();
        let reach = match nodes[..] {
            _ if !others.is_empty() => Reach::NodesWithoutCores,
            [_] => Reach::Node,
            _ if nodes.iter().all(|&node| all[node].sockets == all[nodes[0]].sockets) => Reach::Socket,
            _ => Reach::Sockets,
        };
        let insiders_are_nearest = |&from: &usize| {
            let distance = |to: usize| all[from].distance_to(&all[to]);
            let farthest = nodes.iter().map(|&to| distance(to)).max();
            (0..all.len()).all(|to| nodes.binary_search(&to).is_ok() || Some(distance(to)) > farthest)
        };
        Self {
            contains_overflow: nodes.iter().all(insiders_are_nearest),
            nodes,
            with_cores: with_cores.into(),
            reach,
        }
    }

    pub fn total_distance(&self, all: &[Node]) -> u64 {
        let pairs = self.nodes.iter().flat_map(|&from| self.nodes.iter().map(move |&to| (from, to)));
        pairs.map(|(from, to)| all[from].distance_to(&all[to]).0).sum()
    }
}

/// Each of `candidates` with its `size - 1` nearest.
pub fn neighbourhoods(all: &[Node], candidates: &[usize], size: usize) -> Vec<Span> {
    let around = |&centre: &usize| {
        let mut nearest = candidates.to_vec();
        let (from, socket) = (&all[centre], &all[centre].sockets);
        nearest.sort_by_key(|&node| {
            (node != centre, all[node].sockets != *socket, from.distance_to(&all[node]))
        });
        Some(Span::new(all, nearest.get(..size)?, &[]))
    };
    candidates.iter().filter_map(around).collect()
}

/// All of `with_cores`, and ever more of `others`, nearest first.
pub fn widenings(all: &[Node], with_cores: &[usize], mut others: Vec<usize>) -> Vec<Span> {
    others.sort_by_key(|&other| with_cores.iter().map(|&node| all[node].distance_to(&all[other])).min());
    (1..=others.len()).map(|more| Span::new(all, with_cores, &others[..more])).collect()
}

//! The nodes of a graph that do work, and who reads each.

use std::collections::{HashMap, HashSet};

use super::tensor::Tensor;
use crate::{count, sys};

pub(crate) struct Graph {
    pub nodes: Vec<Tensor>,
    /// By root: the indexes of the nodes that read it, or a view of it.
    readers: HashMap<Tensor, Vec<usize>>,
    /// The roots that llama.cpp reads afterwards.
    outputs: HashSet<Tensor>,
    indexes: HashMap<Tensor, usize>,
}

impl Graph {
    /// # Safety
    /// The graph's tensors must be live whenever the result, or a tensor from it, is used.
    pub(super) unsafe fn new(graph: *mut sys::ggml_cgraph) -> Self {
        // SAFETY: the caller vouches for the graph's nodes.
        let all: Vec<_> = unsafe { all_nodes(graph).iter().map(|&node| Tensor::new(node)).collect() };
        let nodes: Vec<_> = all.iter().copied().filter(|node| node.does_work()).collect();
        let mut readers = HashMap::<_, Vec<_>>::new();
        for (index, node) in nodes.iter().enumerate() {
            node.sources().for_each(|source| readers.entry(source.root()).or_default().push(index));
        }
        let outputs = all.iter().filter(|node| node.is_output()).map(|node| node.root()).collect();
        Self { indexes: nodes.iter().copied().zip(0..).collect(), nodes, readers, outputs }
    }

    pub(crate) fn index(&self, node: Tensor) -> Option<usize> {
        self.indexes.get(&node).copied()
    }

    /// The nodes that read `node`'s result, in order. `None` unless nothing else could: then it need not be
    /// stored if those nodes do without it.
    pub(crate) fn private_readers(&self, node: Tensor) -> Option<Vec<Tensor>> {
        let mut readers =
            self.readers.get(&node).filter(|_| node.root() == node && !self.outputs.contains(&node))?.clone();
        readers.dedup();
        Some(readers.into_iter().map(|index| self.nodes[index]).collect())
    }

    pub(crate) fn only_reader(&self, node: Tensor) -> Option<Tensor> {
        self.private_readers(node).filter(|readers| readers.len() == 1).map(|readers| readers[0])
    }
}

/// # Safety
/// The graph must be live for as long as the result is used.
pub(super) unsafe fn all_nodes<'a>(graph: *mut sys::ggml_cgraph) -> &'a mut [*mut sys::ggml_tensor] {
    // SAFETY: a graph owns that many nodes.
    unsafe {
        std::slice::from_raw_parts_mut(sys::ggml_graph_nodes(graph), count(sys::ggml_graph_n_nodes(graph)))
    }
}

//! Each node's measured read rate, and the most that a model could decode at it.

use std::collections::BTreeMap;

use serde::Serialize;

use super::Finding;
use crate::host::{Binder, Machine, Node, read_rate};
use crate::plan::Demand;

/// A node below this share of an equally large one's rate is likely short of memory channels.
const LEAST_SHARE_OF_PEER: f64 = 0.75;

#[derive(Serialize)]
pub(super) struct NodeRate {
    id: usize,
    threads: usize,
    read_bytes_per_second: Option<f64>,
    /// By model: the read rate over the weights that one token reads.
    decode_ceiling_tokens_per_second: BTreeMap<String, f64>,
    #[serde(skip)]
    why_not: String,
}

pub(super) fn measure(binder: &Binder, machine: &Machine, demands: &[Demand]) -> Vec<NodeRate> {
    let rate = |node: &Node| {
        let cpus: Vec<_> = node.cores.iter().take(machine.most_threads()).map(|core| core.cpus[0]).collect();
        let (threads, rate) = (cpus.len(), read_rate(binder, machine, node, cpus));
        // The demand that stands for no model has no footprints.
        let ceilings = demands.iter().filter(|demand| !demand.footprints.is_empty()).filter_map(|demand| {
            Some((demand.name.clone(), rate.as_ref().ok()? / demand.active_bytes.max(1) as f64))
        });
        NodeRate {
            id: node.id,
            threads,
            decode_ceiling_tokens_per_second: ceilings.collect(),
            read_bytes_per_second: rate.clone().ok(),
            why_not: rate.err().unwrap_or_default(),
        }
    };
    machine.nodes.iter().filter(|node| !node.cores.is_empty()).map(rate).collect()
}

impl NodeRate {
    pub(super) fn finding(&self, all: &[Self]) -> Finding {
        let Some(rate) = self.read_bytes_per_second else {
            return Finding::unknown(
                "bandwidth",
                format!("node {} was not measured: {}", self.id, self.why_not),
            );
        };
        let mut found = format!("node {} reads {:.1} GB/s", self.id, rate / 1e9);
        for (model, tokens) in &self.decode_ceiling_tokens_per_second {
            found += &format!("; {model} can decode at most {tokens:.0} tokens/s there");
        }
        let peers = all.iter().filter(|peer| peer.threads == self.threads);
        if peers
            .filter_map(|peer| peer.read_bytes_per_second)
            .any(|theirs| rate < LEAST_SHARE_OF_PEER * theirs)
        {
            let fix = "another node is much faster: stop what else runs here, and fill every memory channel";
            return Finding::warning("bandwidth", found, fix);
        }
        Finding::ok("bandwidth", found)
    }
}

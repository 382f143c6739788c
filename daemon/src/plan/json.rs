//! A plan for programs.

use serde_json::{Value, json};

use super::{Plan, ReaderPlan, ReplicaPlan};
use crate::host::Node;

impl Plan {
    pub fn to_json(&self) -> Value {
        let node = |node: &Node| {
            json!({
                "id": node.id,
                "sockets": node.sockets,
                "cores": node.cores.len(),
                "cpus": node.cpus(),
                "memory_bytes": node.memory.map(|memory| memory.total),
                "available_bytes": node.memory.map(|memory| memory.available),
                "planned_bytes": self.planned_bytes(node.id),
            })
        };
        let reader = |reader: &ReaderPlan| {
            let model = self.replicas_of(reader.model).next().map(|replica| &replica.name);
            json!({"model": model, "node": reader.node, "bytes": reader.bytes})
        };
        json!({
            "simulated": self.machine.simulated,
            "nodes": self.machine.nodes.iter().map(node).collect::<Vec<_>>(),
            "replicas": self.replicas.iter().enumerate().map(replica).collect::<Vec<_>>(),
            "readers": Value::from_iter(self.readers.iter().map(reader)),
            "router_cpus": self.router_cpus,
            "notes": self.notes,
        })
    }
}

fn replica((id, replica): (usize, &ReplicaPlan)) -> Value {
    let footprint = Some(replica.footprint).filter(|footprint| footprint.context > 0);
    let memory = footprint.map(|footprint| {
        json!({
            "total_bytes": footprint.bytes(),
            "weights_bytes": footprint.weights,
            "state_bytes": footprint.state,
            "compute_bytes": footprint.compute,
            "prompt_cache_bytes": footprint.prompt_cache,
            "process_bytes": footprint.process,
        })
    });
    json!({
        "id": id,
        "model": footprint.map(|_| &replica.name),
        "nodes": replica.nodes,
        "cpus": replica.cpus,
        "takes_turns": replica.takes_turns,
        "memory_policy": replica.memory_policy(),
        "shares": replica.shares,
        "mailbox_bytes": replica.mailbox.map(|mailbox| mailbox.bytes),
        "prefill_threads": replica.threads.prefill.len(),
        "decode_threads": replica.threads.decode.len(),
        "context": footprint.map(|footprint| footprint.context),
        "batch_tokens": footprint.map(|footprint| footprint.batch_tokens),
        "memory": memory,
        "weights_left_to_llama_cpp": footprint.map(|footprint| footprint.declined_share()),
        "reasons": replica.reasons,
    })
}

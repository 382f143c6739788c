//! Measures how fast a node's cores read its memory.

use numaserve_protocol::measure::{Ceilings, Measurement, read_buffer_bytes};

use super::launcher::Launcher;
use super::{Binder, Machine, Node};
use crate::display::size;

/// In bytes a second, with a thread on each of `cpus`.
pub fn read_rate(binder: &Binder, machine: &Machine, node: &Node, cpus: Vec<usize>) -> Result<f64, String> {
    // Overfilling a node could get a serving replica killed.
    let needed = read_buffer_bytes(cpus.len()) as u64;
    if [node.memory, machine.memory_limit]
        .iter()
        .flatten()
        .any(|memory| memory.available < needed + needed / 8)
    {
        return Err(format!("the test needs over {} free", size(needed)));
    }
    let launcher = Launcher::new(binder, &node.cpus(), &[node.id]);
    let ceilings = numaserve_bench::ask(&launcher, "read", &Measurement::Ceilings { compute_cpus: cpus });
    ceilings.map(|ceilings: Ceilings| ceilings.read_bytes).map_err(|error| error.to_string())
}

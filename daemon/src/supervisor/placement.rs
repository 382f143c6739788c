//! Reads from /proc where a worker's threads and pages really are.

use numaserve_protocol::Share;
use numaserve_router::{Proof, ShareProof};
use procfs::process::{Process, Task};

use super::pages::{Mappings, Pages};
use crate::display::{listed, percent, ranges, size};
use crate::plan::ReplicaPlan;

const LEAST_LOCAL_RATIO: f64 = 0.95;

/// The kernel walks every page for this, so it belongs on a thread of its own. `None` if the process is gone.
pub fn read_placement(pid: u32, plan: &ReplicaPlan) -> Option<Proof> {
    let process = Process::new(pid.try_into().ok()?).ok()?;
    let numa_maps = std::fs::read(format!("/proc/{pid}/numa_maps")).unwrap_or_default();
    let numa_maps = String::from_utf8_lossy(&numa_maps);
    let cpus: Vec<_> = process.tasks().ok()?.flatten().flat_map(|thread| affinity(&thread)).collect();
    // Last, because it fails for a process that has begun to exit, whose maps were then cut short.
    let totals = process.smaps_rollup().ok()?.memory_map_rollup.into_iter().next()?.extension.map;
    let bytes = |name: &str| totals.get(name).copied().unwrap_or_default();
    let share = |name| (bytes(name) as f64 / bytes("Anonymous").max(1) as f64).min(1.0);

    let wanted = format!("{}:{}", plan.memory_policy(), ranges(&plan.nodes));
    let split_over = Vec::from_iter(plan.shares.iter().map(|share| share.node));
    let Mappings { anonymous, shares, mailbox, other_mailboxes, policies } =
        Mappings::parse(&numa_maps, plan.place, &split_over);
    let other_policy = policies.into_iter().find(|&policy| policy != wanted);
    let local_memory_ratio = anonymous.ratio_on(&plan.nodes);
    let shares = Vec::from_iter(split_over.iter().map(|&node| ShareProof {
        node,
        bytes: shares.get(&node).map_or(0, Pages::bytes),
        local_memory_ratio: shares.get(&node).and_then(|pages| pages.ratio_on(&[node])),
    }));
    let stray_cpus: Vec<_> = cpus.iter().copied().filter(|cpu| !plan.cpus.contains(cpu)).collect();
    let idle_cpus: Vec<_> = [&plan.threads.prefill, &plan.threads.decode]
        .into_iter()
        .flatten()
        .copied()
        .filter(|cpu| !cpus.contains(cpu))
        .collect();
    let is_starved = |&(&node, &planned): &(&usize, &u64)| {
        let planned = planned as f64 / plan.footprint.bytes() as f64;
        plan.nodes.len() > 1 && anonymous.ratio_on(&[node]).is_some_and(|found| found < planned / 2.0)
    };
    let starved: Vec<_> =
        plan.nodes.iter().zip(&plan.bytes_by_node).filter(is_starved).map(|(&node, _)| node).collect();
    let problems = [
        (!idle_cpus.is_empty()).then(|| format!("no thread may run on {}", listed("CPU", &idle_cpus))),
        (!starved.is_empty()).then(|| {
            format!("under half of the planned share of its memory is on {}", listed("node", &starved))
        }),
        (!stray_cpus.is_empty()).then(|| format!("some threads may run on {}", listed("CPU", &stray_cpus))),
        other_policy.map(|policy| {
            format!("its memory policy is {policy}, not {wanted}; in a container, grant CAP_SYS_NICE")
        }),
        local_memory_ratio
            .is_none()
            .then(|| "the kernel does not say where its pages are; it needs CONFIG_NUMA".into()),
        strayed("its memory", local_memory_ratio, &plan.nodes),
        strayed("its mailbox", mailbox.ratio_on(&plan.nodes), &plan.nodes),
    ];
    let of_shares = plan.shares.iter().zip(&shares).map(problem_of_share);
    let problems = problems.into_iter().chain(of_shares).flatten().collect();
    Some(Proof {
        cpus_bound: stray_cpus.is_empty() && idle_cpus.is_empty(),
        memory_bound: local_memory_ratio.is_some() && other_policy.is_none(),
        memory_policy: local_memory_ratio.map(|_| other_policy.unwrap_or(&wanted).into()),
        local_memory_ratio,
        huge_page_ratio: share("AnonHugePages"),
        locked_memory_ratio: share("Locked"),
        resident_bytes: bytes("Rss").saturating_sub(other_mailboxes.bytes()),
        swapped_bytes: bytes("Swap"),
        mailbox_bytes: mailbox.bytes(),
        shares,
        problems,
    })
}

fn strayed(what: &str, local_ratio: Option<f64>, nodes: &[usize]) -> Option<String> {
    let ratio = local_ratio.filter(|&ratio| ratio < LEAST_LOCAL_RATIO)?;
    Some(format!("only {} of {what} is on {}", percent(ratio), listed("node", nodes)))
}

fn problem_of_share((planned, found): (&Share, &ShareProof)) -> Option<String> {
    if found.bytes < planned.bytes / 2 {
        let [found, bytes] = [found.bytes, planned.bytes].map(size);
        return Some(format!("only {found} of its weights are bound to node {}, not {bytes}", planned.node));
    }
    strayed("one share of its weights", found.local_memory_ratio, &[found.node])
}

fn affinity(thread: &Task) -> impl Iterator<Item = usize> + use<> {
    let ranges = thread.status().ok().and_then(|status| status.cpus_allowed_list).unwrap_or_default();
    ranges.into_iter().flat_map(|(first, last)| first as usize..=last as usize)
}

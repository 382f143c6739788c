//! Reads from /proc where a worker's threads and pages really are.

use std::collections::BTreeMap;

use numaserve_router::Proof;
use procfs::process::{Process, Task};

use crate::display::{listed, percent, ranges};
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
    let other_policy = numa_maps.lines().map(policy).find(|&policy| policy != wanted);
    let sizes = sizes_by_node(&numa_maps).unwrap_or_default();
    let local_memory_ratio = local_ratio(&sizes, &plan.nodes);
    let stray_cpus: Vec<_> = cpus.iter().copied().filter(|cpu| !plan.cpus.contains(cpu)).collect();
    let idle_cpus: Vec<_> = [&plan.threads.prefill, &plan.threads.decode]
        .into_iter()
        .flatten()
        .copied()
        .filter(|cpu| !cpus.contains(cpu))
        .collect();
    let is_starved = |&(&node, &planned): &(&usize, &u64)| {
        let planned = planned as f64 / plan.footprint.bytes() as f64;
        plan.nodes.len() > 1 && local_ratio(&sizes, &[node]).is_some_and(|found| found < planned / 2.0)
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
        match local_memory_ratio {
            None => Some("the kernel does not say where its pages are; it needs CONFIG_NUMA".into()),
            Some(ratio) if ratio < LEAST_LOCAL_RATIO => {
                Some(format!("only {} of its memory is on {}", percent(ratio), listed("node", &plan.nodes)))
            }
            Some(_) => None,
        },
    ];
    Some(Proof {
        cpus_bound: stray_cpus.is_empty() && idle_cpus.is_empty(),
        memory_bound: local_memory_ratio.is_some() && other_policy.is_none(),
        memory_policy: local_memory_ratio.map(|_| other_policy.unwrap_or(&wanted).into()),
        local_memory_ratio,
        huge_page_ratio: share("AnonHugePages"),
        locked_memory_ratio: share("Locked"),
        resident_bytes: bytes("Rss"),
        swapped_bytes: bytes("Swap"),
        problems: problems.into_iter().flatten().collect(),
    })
}

fn affinity(thread: &Task) -> impl Iterator<Item = usize> + use<> {
    let ranges = thread.status().ok().and_then(|status| status.cpus_allowed_list).unwrap_or_default();
    ranges.into_iter().flat_map(|(first, last)| first as usize..=last as usize)
}

/// The policy follows the address in a line of `numa_maps`. Two policy names contain a space.
fn policy(line: &str) -> &str {
    let rest = line.split_once(' ').map_or("", |(_, rest)| rest);
    let name = ["prefer (many)", "weighted interleave"].into_iter().find(|name| rest.starts_with(name));
    let skipped = name.map_or(0, str::len);
    rest[skipped..].find(' ').map_or(rest, |end| &rest[..skipped + end])
}

/// Mapped files are left out: they are the program's code, of which all processes share one copy.
fn sizes_by_node(numa_maps: &str) -> Option<BTreeMap<usize, f64>> {
    let mut sizes = BTreeMap::new();
    for line in numa_maps.lines().filter(|line| !line.contains(" file=")) {
        let fields = || line.split(' ').filter_map(|field| field.split_once('='));
        let page_size = fields().find(|(name, _)| *name == "kernelpagesize_kB");
        for (name, pages) in fields() {
            if let Some(node) = name.strip_prefix('N').and_then(|node| node.parse().ok()) {
                *sizes.entry(node).or_insert(0.0) +=
                    pages.parse::<f64>().ok()? * page_size?.1.parse::<f64>().ok()?;
            }
        }
    }
    Some(sizes)
}

fn local_ratio(sizes: &BTreeMap<usize, f64>, nodes: &[usize]) -> Option<f64> {
    let local = nodes.iter().filter_map(|node| sizes.get(node)).fold(0.0, |sum, size| sum + size);
    let total: f64 = sizes.values().sum();
    (total > 0.0).then(|| local / total)
}

#[cfg(test)]
mod tests {
    use super::*;

    const MAPS: &str = "55d0 bind:1 file=/usr/bin/numaserve mapped=900 N0=900 kernelpagesize_kB=4\n\
                        7f00 prefer (many):1 anon=1024 dirty=1024 N0=512 N1=512 kernelpagesize_kB=4\n\
                        7f80 interleave:0-1 huge anon=2 dirty=2 N1=2 kernelpagesize_kB=2048\n\
                        7fff default\n";

    #[test]
    fn pages_are_weighed_by_size_and_files_do_not_count() {
        let ratio = |maps, node| local_ratio(&sizes_by_node(maps).unwrap(), &[node]);
        let ratios = (ratio(MAPS, 1), ratio(MAPS, 0), ratio("", 0));
        assert_eq!(ratios, (Some(0.75), Some(0.25), None));
    }

    #[test]
    fn a_policy_is_read_whole() {
        assert_eq!(
            Vec::from_iter(MAPS.lines().map(policy)),
            ["bind:1", "prefer (many):1", "interleave:0-1", "default"]
        );
    }
}

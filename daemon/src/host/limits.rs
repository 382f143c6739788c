//! What the kernel says is left: each node's free memory, and the limits of our control groups.

use std::fs::read_to_string;
use std::path::{Path, PathBuf};

use procfs::ProcessCGroup;
use procfs::process::{MountInfo, Process};

use super::Memory;

/// Version 1 writes no limit as a number above this.
const UNLIMITED_BYTES: u64 = 1 << 62;

/// Page cache counts as free, because the kernel gives it up.
pub fn free_bytes_of_node(node: usize) -> Option<u64> {
    let meminfo = read_to_string(format!("/sys/devices/system/node/node{node}/meminfo")).ok()?;
    Some(sum_of(&meminfo, ["MemFree:", "Active(file):", "Inactive(file):"])? << 10)
}

fn sum_of<const N: usize>(text: &str, names: [&str; N]) -> Option<u64> {
    let value = |name| text.split_whitespace().skip_while(|&word| word != name).nth(1)?.parse::<u64>().ok();
    names.into_iter().map(value).sum()
}

/// Our groups and their ancestors. A limit on any of them holds for us.
pub struct ControlGroups(Vec<PathBuf>);

impl ControlGroups {
    pub fn own() -> Self {
        let folders = || {
            let process = Process::myself().ok()?;
            let (groups, mounts) = (process.cgroups().ok()?.0, process.mountinfo().ok()?.0);
            Some(Self::of(&groups, &mounts))
        };
        folders().unwrap_or(Self(Vec::new()))
    }

    /// Version 2 has one tree, and version 1 a tree for each set of controllers.
    fn of(groups: &[ProcessCGroup], mounts: &[MountInfo]) -> Self {
        let folders = |group: &ProcessCGroup| {
            let is_its_tree = |mount: &&MountInfo| match group.controllers.first() {
                None => mount.fs_type == "cgroup2",
                Some(controller) => mount.fs_type == "cgroup" && mount.super_options.contains_key(controller),
            };
            mounts.iter().filter(is_its_tree).find_map(|mount| {
                let below_mount = Path::new(&group.pathname).strip_prefix(&mount.root).ok()?;
                Some(Vec::from_iter(below_mount.ancestors().map(|folder| mount.mount_point.join(folder))))
            })
        };
        Self(groups.iter().filter_map(folders).flatten().collect())
    }

    pub fn cpu_quota(&self) -> Option<f64> {
        let quota = |group: &PathBuf| {
            let read = |file| read_to_string(group.join(file)).ok();
            let text =
                read("cpu.max").or_else(|| Some(read("cpu.cfs_quota_us")? + &read("cpu.cfs_period_us")?))?;
            let mut numbers = text.split_whitespace().map(|word| word.parse::<u32>().ok().map(f64::from));
            Some(numbers.next()?? / numbers.next()??)
        };
        self.0.iter().filter_map(quota).reduce(f64::min)
    }

    /// `memory.high` counts too: past it a worker is throttled to a crawl.
    pub fn memory_limit(&self) -> Option<Memory> {
        let limit = |group: &PathBuf| {
            let number = |file| read_to_string(group.join(file)).ok()?.trim().parse::<u64>().ok();
            let stat = read_to_string(group.join("memory.stat")).ok()?;
            let limits = ["memory.max", "memory.high"].into_iter().filter_map(number);
            // Version 1 gives the least of a group's own limit and its ancestors', which a container cannot see.
            let limits = limits.chain(sum_of(&stat, ["hierarchical_memory_limit"]));
            let total = limits.min().filter(|&bytes| bytes < UNLIMITED_BYTES)?;
            // Only with `total_` does version 1 count the groups below.
            let cache = sum_of(&stat, ["total_active_file", "total_inactive_file"])
                .or_else(|| sum_of(&stat, ["active_file", "inactive_file"]))?;
            let used = number("memory.current").or_else(|| number("memory.usage_in_bytes"))?;
            Some(Memory::new(total, (total + cache).saturating_sub(used)))
        };
        let tighter = |a: Memory, b: Memory| Memory {
            total: a.total.min(b.total),
            available: a.available.min(b.available),
        };
        self.0.iter().filter_map(limit).reduce(tighter)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn group(controllers: &[&str], path: &str) -> ProcessCGroup {
        let controllers = controllers.iter().map(|&name| name.into()).collect();
        ProcessCGroup { hierarchy: 0, controllers, pathname: path.into() }
    }

    fn mounted(root: &str, at: &Path, kind: &str) -> MountInfo {
        MountInfo::from_line(&format!("30 25 0:26 {root} {} rw - {kind}", at.display())).unwrap()
    }

    #[test]
    fn version_1_has_its_limits_in_a_tree_for_each_controller() {
        let mount = tempfile::tempdir().unwrap();
        for (file, text) in [
            ("cpu/cpu.cfs_quota_us", "150000\n"),
            ("cpu/cpu.cfs_period_us", "100000\n"),
            ("memory/memory.usage_in_bytes", "0\n"),
            (
                "memory/memory.stat",
                "hierarchical_memory_limit 9223372036854771712\ntotal_inactive_file 0\ntotal_active_file 0\n",
            ),
            ("memory/job/memory.usage_in_bytes", "11000\n"),
            (
                "memory/job/memory.stat",
                "inactive_file 1\nactive_file 1\nhierarchical_memory_limit 12800\ntotal_inactive_file 600\ntotal_active_file 400\n",
            ),
        ] {
            std::fs::create_dir_all(mount.path().join(file).parent().unwrap()).unwrap();
            std::fs::write(mount.path().join(file), text).unwrap();
        }
        let mounts = [
            mounted("/docker/a", &mount.path().join("cpu"), "cgroup cgroup rw,cpu,cpuacct"),
            mounted("/", &mount.path().join("memory"), "cgroup cgroup rw,memory"),
        ];
        let limits = |memory| {
            let groups = ControlGroups::of(
                &[group(&["cpu", "cpuacct"], "/docker/a"), group(&["memory"], memory)],
                &mounts,
            );
            (groups.cpu_quota(), groups.memory_limit())
        };
        assert_eq!(limits("/job"), (Some(1.5), Some(Memory::new(12800, 2800))));
        std::fs::write(mount.path().join("cpu/cpu.cfs_quota_us"), "-1\n").unwrap();
        assert_eq!(limits("/"), (None, None));
    }

    #[test]
    fn the_tightest_limit_of_any_ancestor_holds() {
        let mount = tempfile::tempdir().unwrap();
        std::fs::create_dir_all(mount.path().join("slice/service")).unwrap();
        let groups = ControlGroups::of(
            &[group(&[], "/slice/service")],
            &[mounted("/", mount.path(), "cgroup2 cgroup2 rw")],
        );
        assert_eq!((groups.cpu_quota(), groups.memory_limit()), (None, None));
        for (file, text) in [
            ("slice/cpu.max", "250000 100000\n"),
            ("slice/memory.max", "12800\n"),
            ("slice/memory.current", "11000\n"),
            ("slice/memory.stat", "anon 10000\ninactive_file 600\nactive_file 400\n"),
            ("slice/service/cpu.max", "max 100000\n"),
            ("slice/service/memory.max", "max\n"),
            ("slice/service/memory.high", "6400\n"),
            ("slice/service/memory.current", "100\n"),
            ("slice/service/memory.stat", "inactive_file 0\nactive_file 0\n"),
        ] {
            std::fs::write(mount.path().join(file), text).unwrap();
        }
        assert_eq!(groups.cpu_quota(), Some(2.5));
        assert_eq!(groups.memory_limit(), Some(Memory { total: 6400, available: 2600 }));
    }
}

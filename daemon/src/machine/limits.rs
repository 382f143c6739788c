//! What the kernel says is left: each node's free memory, and the limits of our control group (v2).

use std::fs::read_to_string;
use std::path::{Path, PathBuf};

use procfs::process::Process;

use super::Memory;

/// Page cache counts as free, because the kernel gives it up.
pub fn free_bytes_of_node(node: usize) -> Option<u64> {
    let meminfo = read_to_string(format!("/sys/devices/system/node/node{node}/meminfo")).ok()?;
    Some(sum_of(&meminfo, ["MemFree:", "Active(file):", "Inactive(file):"])? << 10)
}

fn sum_of<const N: usize>(text: &str, names: [&str; N]) -> Option<u64> {
    let value = |name| text.split_whitespace().skip_while(|&word| word != name).nth(1)?.parse::<u64>().ok();
    names.into_iter().map(value).sum()
}

/// Our group and its ancestors. A limit on any of them holds for us.
pub struct ControlGroups(Vec<PathBuf>);

impl ControlGroups {
    pub fn own() -> Self {
        let folders = || {
            let process = Process::myself().ok()?;
            let group = process.cgroups().ok()?.into_iter().find(|group| group.hierarchy == 0)?;
            let mount = process.mountinfo().ok()?.into_iter().find(|mount| mount.fs_type == "cgroup2")?;
            let below_mount = Path::new(&group.pathname).strip_prefix(&mount.root).ok()?;
            Some(Self::under(&mount.mount_point, below_mount))
        };
        folders().unwrap_or(Self(Vec::new()))
    }

    fn under(mount: &Path, group: &Path) -> Self {
        Self(group.ancestors().map(|group| mount.join(group)).collect())
    }

    pub fn cpu_quota(&self) -> Option<f64> {
        let quota = |group: &PathBuf| {
            let text = read_to_string(group.join("cpu.max")).ok()?;
            let (quota, period) = text.trim().split_once(' ')?;
            Some(quota.parse::<f64>().ok()? / period.parse::<f64>().ok()?)
        };
        self.0.iter().filter_map(quota).reduce(f64::min)
    }

    /// `memory.high` counts too: past it a worker is throttled to a crawl.
    pub fn memory_limit(&self) -> Option<Memory> {
        let limit = |group: &PathBuf| {
            let number = |file| read_to_string(group.join(file)).ok()?.trim().parse::<u64>().ok();
            let total = ["memory.max", "memory.high"].into_iter().filter_map(number).min()?;
            let cache =
                sum_of(&read_to_string(group.join("memory.stat")).ok()?, ["active_file", "inactive_file"])?;
            Some(Memory::new(total, (total + cache).saturating_sub(number("memory.current")?)))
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

    #[test]
    fn the_tightest_limit_of_any_ancestor_holds() {
        let mount = tempfile::tempdir().unwrap();
        std::fs::create_dir_all(mount.path().join("slice/service")).unwrap();
        let groups = ControlGroups::under(mount.path(), Path::new("slice/service"));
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

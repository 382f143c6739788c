//! The kernel's settings that slow a replica down. `root` holds `proc` and `sys`.

use std::path::Path;

use super::Finding;
use crate::display::{listed, size};

fn read(root: &Path, file: &str) -> Option<String> {
    Some(std::fs::read_to_string(root.join(file)).ok()?.trim().into())
}

pub(super) fn huge_pages(root: &Path) -> Finding {
    const SETTING: &str = "sys/kernel/mm/transparent_hugepage/enabled";
    let modes = read(root, SETTING).unwrap_or_default();
    match modes.split(['[', ']']).nth(1) {
        Some("never") => Finding::warning(
            "huge_pages",
            "transparent huge pages are off, so reading the weights misses the TLB far more often",
            format!(
                "echo madvise > /{SETTING}, and add transparent_hugepage=madvise to the kernel's command line"
            ),
        ),
        Some(mode) => Finding::ok("huge_pages", format!("transparent huge pages are on ({mode})")),
        None => Finding::unknown("huge_pages", "the kernel shows no setting for transparent huge pages"),
    }
}

pub(super) fn numa_balancing(root: &Path, nodes: usize) -> Finding {
    match read(root, "proc/sys/kernel/numa_balancing").as_deref() {
        None | Some("0") => Finding::ok("numa_balancing", "off"),
        Some(_) if nodes < 2 => Finding::ok("numa_balancing", "on, but there is only one node"),
        Some(_) => Finding::warning(
            "numa_balancing",
            "on: it cannot help a bound replica, and it can move other programs' pages into a replica's node",
            "sysctl kernel.numa_balancing=0, and put the same line in a file of /etc/sysctl.d",
        ),
    }
}

pub(super) fn governor(root: &Path, cpus: &[usize]) -> Finding {
    let governor = |&cpu: &usize| {
        Some((cpu, read(root, &format!("sys/devices/system/cpu/cpu{cpu}/cpufreq/scaling_governor"))?))
    };
    let governors: Vec<_> = cpus.iter().filter_map(governor).collect();
    let (slow, names): (Vec<_>, Vec<_>) =
        governors.iter().filter(|(_, name)| name != "performance").cloned().unzip();
    match names.first() {
        Some(name) => Finding::warning(
            "governor",
            format!(
                "not performance on {} ({name}), so each request starts at a low clock",
                listed("CPU", &slow)
            ),
            "cpupower frequency-set --governor performance",
        ),
        None if governors.is_empty() => {
            Finding::unknown("governor", "the firmware or the hypervisor sets the clock")
        }
        None => Finding::ok("governor", "performance"),
    }
}

pub(super) fn swap(root: &Path) -> Finding {
    let Some(areas) = read(root, "proc/swaps") else { return Finding::ok("swap", "none") };
    let kibibytes = areas.lines().filter_map(|area| area.split_whitespace().nth(2)?.parse::<u64>().ok());
    match kibibytes.sum::<u64>() {
        0 => Finding::ok("swap", "none"),
        kibibytes => Finding::warning(
            "swap",
            format!("{}, to which a full node sends any weights that are not locked", size(kibibytes << 10)),
            "lift the memlock limit, set MemorySwapMax=0 in the systemd unit, or run swapoff -a",
        ),
    }
}

pub(super) fn memlock(limit: Option<u64>, largest_replica: Option<u64>) -> Finding {
    match limit {
        None => Finding::ok("memlock", "no limit"),
        Some(limit) if largest_replica.is_some_and(|needed| needed <= limit) => {
            Finding::ok("memlock", format!("{}, enough for a replica", size(limit)))
        }
        Some(limit) => Finding::warning(
            "memlock",
            format!("only {} can be locked, so larger weights can be swapped out", size(limit)),
            "LimitMEMLOCK=infinity in the systemd unit, --ulimit memlock=-1 in Docker, or ulimit -l unlimited",
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::super::Level;
    use super::*;

    fn levels([huge, balancing, second_governor, area]: [&str; 4], limit: Option<u64>) -> [Level; 5] {
        let folder = tempfile::tempdir().unwrap();
        let root = folder.path();
        for (file, text) in [
            ("sys/kernel/mm/transparent_hugepage/enabled", huge),
            ("proc/sys/kernel/numa_balancing", balancing),
            ("sys/devices/system/cpu/cpu0/cpufreq/scaling_governor", "performance"),
            ("sys/devices/system/cpu/cpu1/cpufreq/scaling_governor", second_governor),
            ("proc/swaps", &format!("Filename\tType\tSize\tUsed\tPriority\n{area}")),
        ] {
            std::fs::create_dir_all(root.join(file).parent().unwrap()).unwrap();
            std::fs::write(root.join(file), format!("{text}\n")).unwrap();
        }
        [
            huge_pages(root),
            numa_balancing(root, 2),
            governor(root, &[0, 1]),
            swap(root),
            memlock(limit, Some(100)),
        ]
        .map(|finding| finding.level)
    }

    #[test]
    fn each_bad_setting_is_a_warning_and_each_good_one_is_not() {
        assert_eq!(levels(["always [madvise] never", "0", "performance", ""], Some(100)), [Level::Ok; 5]);
        let bad = ["always madvise [never]", "1", "powersave", "/swapfile file 1048572 0 -2"];
        assert_eq!(levels(bad, Some(99)), [Level::Warning; 5]);
    }

    #[test]
    fn what_the_host_hides_is_not_called_good() {
        let root = tempfile::tempdir().unwrap();
        assert_eq!([huge_pages(root.path()).level, governor(root.path(), &[0]).level], [Level::Unknown; 2]);
    }
}

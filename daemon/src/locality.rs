//! Where a worker's pages really are, by the kernel's own account.

#[derive(Clone, Copy)]
pub struct Locality {
    /// The share of its anonymous memory that is on the given nodes.
    pub ratio: f64,
    /// Whether its policy is strict.
    pub bound: bool,
}

impl Locality {
    /// `None` if the kernel will not say.
    pub fn of(pid: u32, nodes: &[usize]) -> Option<Self> {
        let numa_maps = std::fs::read(format!("/proc/{pid}/numa_maps")).ok()?;
        let numa_maps = String::from_utf8_lossy(&numa_maps);
        let bound = numa_maps
            .lines()
            .all(|line| line.split(' ').nth(1).is_some_and(|policy| policy.starts_with("bind")));
        Some(Self { ratio: ratio(&numa_maps, nodes)?, bound })
    }
}

/// Mapped files are left out: they are the program's code, of which all processes share one copy.
fn ratio(numa_maps: &str, nodes: &[usize]) -> Option<f64> {
    let (mut local, mut total) = (0.0, 0.0);
    for line in numa_maps.lines().filter(|line| !line.contains(" file=")) {
        let fields = || line.split(' ').filter_map(|field| field.split_once('='));
        let page_size = fields().find(|(name, _)| *name == "kernelpagesize_kB");
        for (name, pages) in fields() {
            if let Some(node) = name.strip_prefix('N').and_then(|node| node.parse().ok()) {
                let size = pages.parse::<f64>().ok()? * page_size?.1.parse::<f64>().ok()?;
                total += size;
                local += if nodes.contains(&node) { size } else { 0.0 };
            }
        }
    }
    (total > 0.0).then(|| local / total)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pages_are_weighed_by_size_and_files_do_not_count() {
        let maps = "55d0 bind:1 file=/usr/bin/numaserve mapped=900 N0=900 kernelpagesize_kB=4\n\
                    7f00 prefer (many):1 anon=1024 dirty=1024 N0=512 N1=512 kernelpagesize_kB=4\n\
                    7f80 bind:1 huge anon=2 dirty=2 N1=2 kernelpagesize_kB=2048\n\
                    7fff bind:1\n";
        assert_eq!((ratio(maps, &[1]), ratio(maps, &[0]), ratio("", &[0])), (Some(0.75), Some(0.25), None));
    }
}

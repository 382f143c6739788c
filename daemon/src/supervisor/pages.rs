//! A worker's pages, by what they are for and by their node, as /proc tells them.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;

use numaserve_protocol::MAILBOX_NAME;
use procfs::process::{FDTarget, Process};

/// What ending the worker in `place` would free: its anonymous memory and its mailbox.
pub fn held_bytes(pid: u32, place: usize) -> Option<u64> {
    let process = Process::new(pid.try_into().ok()?).ok()?;
    let is_own =
        |target: &FDTarget| matches!(target, FDTarget::MemFD(name) if mailbox_place(name) == Some(place));
    let mailbox = process.fd().ok()?.flatten().find(|open| is_own(&open.target));
    let file = mailbox.and_then(|open| std::fs::metadata(format!("/proc/{pid}/fd/{}", open.fd)).ok());
    Some((process.status().ok()?.rssanon? << 10) + file.map_or(0, |file| 512 * file.blocks()))
}

/// That of the lender whose mailbox `text` names.
fn mailbox_place(text: &str) -> Option<usize> {
    text.split_once(MAILBOX_NAME)?.1.split(|next: char| !next.is_ascii_digit()).next()?.parse().ok()
}

/// Bytes, by node.
#[derive(Default)]
pub struct Pages(BTreeMap<usize, u64>);

impl Pages {
    fn add(&mut self, line: &str) {
        let fields = || line.split(' ').filter_map(|field| field.split_once('='));
        let numbers = || fields().filter_map(|(name, number)| Some((name, number.parse::<u64>().ok()?)));
        let page_kib = numbers().find(|(name, _)| *name == "kernelpagesize_kB").map_or(0, |(_, kib)| kib);
        for (name, pages) in numbers() {
            if let Some(node) = name.strip_prefix('N').and_then(|node| node.parse().ok()) {
                *self.0.entry(node).or_default() += (pages * page_kib) << 10;
            }
        }
    }

    pub fn bytes(&self) -> u64 {
        self.0.values().sum()
    }

    pub fn bytes_on(&self, nodes: &[usize]) -> u64 {
        nodes.iter().filter_map(|node| self.0.get(node)).sum()
    }

    /// `None` if there are none.
    pub fn ratio_on(&self, nodes: &[usize]) -> Option<f64> {
        (self.bytes() > 0).then(|| self.bytes_on(nodes) as f64 / self.bytes() as f64)
    }
}

#[derive(Default)]
pub struct Mappings<'a> {
    /// Mapped files are left out: they are the program's code, of which all processes share one copy.
    pub anonymous: Pages,
    /// Of those, by node, the ones that are bound to it as its share of a split model.
    pub shares: BTreeMap<usize, Pages>,
    pub mailbox: Pages,
    /// Its siblings', which lie on their nodes and count as theirs.
    pub other_mailboxes: Pages,
    /// Of every mapping but those shares and the siblings' mailboxes.
    pub policies: Vec<&'a str>,
}

impl<'a> Mappings<'a> {
    /// For the replica in `place`, which has a share on each of `split_over`.
    pub fn parse(numa_maps: &'a str, place: usize, split_over: &[usize]) -> Self {
        let mut found = Self::default();
        for line in numa_maps.lines() {
            if mailbox_place(line).is_some_and(|lender| lender != place) {
                found.other_mailboxes.add(line);
                continue;
            }
            let bound_to = policy(line).strip_prefix("bind:").and_then(|node| node.parse().ok());
            match bound_to.filter(|node| split_over.contains(node)) {
                Some(node) => found.shares.entry(node).or_default().add(line),
                None => found.policies.push(policy(line)),
            }
            if mailbox_place(line).is_some() {
                found.mailbox.add(line);
            } else if !line.contains(" file=") {
                found.anonymous.add(line);
            }
        }
        found
    }
}

/// The policy follows the address in a line of `numa_maps`. Two policy names contain a space.
fn policy(line: &str) -> &str {
    let rest = line.split_once(' ').map_or("", |(_, rest)| rest);
    let name = ["prefer (many)", "weighted interleave"].into_iter().find(|name| rest.starts_with(name));
    let skipped = name.map_or(0, str::len);
    rest[skipped..].find(' ').map_or(rest, |end| &rest[..skipped + end])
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
        let ratio = |maps, node| Mappings::parse(maps, 0, &[]).anonymous.ratio_on(&[node]);
        let ratios = (ratio(MAPS, 1), ratio(MAPS, 0), ratio("", 0));
        assert_eq!(ratios, (Some(0.75), Some(0.25), None));
    }

    #[test]
    fn a_policy_is_read_whole() {
        assert_eq!(
            Mappings::parse(MAPS, 0, &[]).policies,
            ["bind:1", "prefer (many):1", "interleave:0-1", "default"]
        );
    }

    #[test]
    fn shares_and_its_own_mailbox_are_told_apart_and_a_siblings_is_left_out() {
        let maps = "10 bind:2 anon=4 N2=3 N3=1 kernelpagesize_kB=4\n\
                    20 interleave:2-3 file=/memfd:numaserve-mailbox-1\\040(deleted) N2=2 kernelpagesize_kB=4\n\
                    30 bind:0 file=/memfd:numaserve-mailbox-12\\040(deleted) N0=9 kernelpagesize_kB=4\n";
        let found = Mappings::parse(maps, 1, &[2, 3]);
        assert_eq!((found.shares[&2].ratio_on(&[2]), found.shares.len()), (Some(0.75), 1));
        assert_eq!((found.mailbox.bytes(), found.anonymous.bytes()), (8192, 16384));
        assert_eq!(found.policies, ["interleave:2-3"]);
    }
}

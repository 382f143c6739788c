//! Sizes, lists and tables as a person reads them.

use bytesize::ByteSize;
use hwlocality::bitmap::Bitmap;
pub use numaserve_bench::table;

pub fn size(bytes: u64) -> String {
    ByteSize(bytes).to_string()
}

pub fn percent(ratio: f64) -> String {
    // Rounded down, so that 94.96% does not look like enough.
    format!("{:.1}%", (1000.0 * ratio).floor() / 10.0)
}

/// In the kernel's notation, such as `0-19,40-59`.
pub fn ranges(indexes: &[usize]) -> String {
    let mut set = Bitmap::new();
    indexes.iter().for_each(|&index| set.set(index));
    set.to_string()
}

/// Such as `node 0` or `nodes 0-1`.
pub fn listed(noun: &str, indexes: &[usize]) -> String {
    format!("{noun}{} {}", if indexes.len() == 1 { "" } else { "s" }, ranges(indexes))
}

/// Such as `1 core` or `20 cores`.
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

//! The ways to read weights from memory. Which is fastest depends on the CPU, and all give the same bits.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Streaming {
    /// For one token: two far-apart tiles at a time, and not one.
    pub(crate) has_two_streams: bool,
    /// Without it, the CPU's own prefetcher is left to follow the streams.
    pub(crate) prefetches: bool,
}

impl Streaming {
    pub const ALL: [Self; 4] = [
        Self { has_two_streams: true, prefetches: true },
        Self { has_two_streams: true, prefetches: false },
        Self { has_two_streams: false, prefetches: true },
        Self { has_two_streams: false, prefetches: false },
    ];

    pub fn name(self) -> &'static str {
        match (self.has_two_streams, self.prefetches) {
            (true, true) => "two-streams-prefetched",
            (true, false) => "two-streams",
            (false, true) => "one-stream-prefetched",
            (false, false) => "one-stream",
        }
    }
}

impl Default for Streaming {
    fn default() -> Self {
        Self::ALL[0]
    }
}

//! Finds the way of reading weights that is fastest here, by giving each some of a real token's steps.

use std::collections::BTreeMap;
use std::time::Duration;

use numaserve_kernels::Streaming;

use super::timing::median;

const WAYS: usize = Streaming::ALL.len();

/// Steps that read as many bytes, which are the same step in different layers or tokens.
#[derive(Default)]
struct Alike {
    dealt: usize,
    times: [Vec<Duration>; WAYS],
}

#[derive(Default)]
pub(super) struct Trial(BTreeMap<usize, Alike>);

impl Trial {
    /// How the next step that reads `bytes` is to do so.
    pub(super) fn deal(&mut self, bytes: usize) -> Streaming {
        let dealt = &mut self.0.entry(bytes).or_default().dealt;
        // Each round starts one further on, so that no way keeps to the same layers.
        let way = (*dealt + *dealt / WAYS) % WAYS;
        *dealt += 1;
        Streaming::ALL[way]
    }

    pub(super) fn record(&mut self, bytes: usize, streaming: Streaming, took: Duration) {
        let way = Streaming::ALL.iter().position(|&way| way == streaming).expect("all are listed");
        self.0.entry(bytes).or_default().times[way].push(took);
    }

    /// The way that would take the least time for all the steps that every way has tried.
    pub(super) fn winner(mut self) -> Streaming {
        let mut totals = [0.0; WAYS];
        self.0.retain(|&bytes, alike| bytes > 0 && !alike.times.iter().any(Vec::is_empty));
        for Alike { dealt, times } in self.0.into_values() {
            for (total, times) in totals.iter_mut().zip(times) {
                *total += dealt as f64 * median(times).as_secs_f64();
            }
        }
        let ways = Streaming::ALL.into_iter().zip(totals);
        ways.min_by(|one, other| one.1.total_cmp(&other.1)).map(|(way, _)| way).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fastest_way_wins_despite_pauses_and_unlike_steps() {
        for fastest in Streaming::ALL {
            let mut trial = Trial::default();
            // A large step that only one way meets, and then layers of four steps, every seventh paused.
            let steps = [9_000_000].into_iter().chain([5000, 0, 300, 70].into_iter().cycle().take(160));
            for (index, bytes) in steps.enumerate() {
                let way = trial.deal(bytes);
                let nanoseconds =
                    bytes * if way == fastest { 9 } else { 10 } + 4_000_000 * usize::from(index % 7 == 0);
                trial.record(bytes, way, Duration::from_nanos(nanoseconds as u64));
            }
            assert_eq!(trial.winner(), fastest);
        }
    }

    #[test]
    fn without_evidence_the_default_stays() {
        assert_eq!(Trial::default().winner(), Streaming::default());
    }
}

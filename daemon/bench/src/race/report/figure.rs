//! The speeds of one phase at one depth, beside each other and beside their ceiling.

use std::collections::BTreeMap;

use numaserve_protocol::measure::{Cost, CriticalPath, CriticalPaths};
use serde::{Deserialize, Serialize};

use super::{ServerSummary, is_better_setting};
use crate::race::rounds::Round;
use crate::race::spread::Spread;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Phase {
    Prefill,
    Decode,
}

/// What one token cannot do without, of the resource that bounds its phase.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(untagged)]
pub(super) enum TokenWork {
    Arithmetic { integer_multiply_adds: f64 },
    Reads { weight_bytes: f64, cache_bytes: f64 },
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Figure {
    pub phase: Phase,
    pub depth: usize,
    pub work_per_token: TokenWork,
    /// `None` for the prefill of a model with no quantized weights.
    pub ceiling_tokens_per_second: Option<Spread>,
    pub speeds: Vec<Speed>,
    /// Our time for one token, with `--profile`.
    pub seconds_by_operator: Option<BTreeMap<String, f64>>,
    /// With `--profile`, at the least depth.
    #[serde(default)]
    pub critical_path_by_threads: BTreeMap<usize, CriticalPath>,
}

/// Ratios are taken within each round, so that the host's drift between rounds cancels.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Speed {
    pub server: String,
    pub tokens_per_second: Spread,
    pub share_of_ceiling: Option<Spread>,
    /// Our rate over this peer's.
    pub our_ratio: Option<Spread>,
    pub better_setting: Option<bool>,
}

impl Figure {
    pub(super) fn new(
        phase: Phase,
        depth: usize,
        cost: &Cost,
        rounds: &[Round],
        servers: &[ServerSummary],
        profile: bool,
        paths: &[CriticalPaths],
    ) -> Self {
        let Cost { weight_bytes, cache_bytes, integer_multiply_adds, .. } = *cost;
        let work_per_token = match phase {
            Phase::Prefill => TokenWork::Arithmetic { integer_multiply_adds },
            Phase::Decode => TokenWork::Reads { weight_bytes, cache_bytes },
        };
        let ceiling = |round: &Round| match phase {
            Phase::Prefill => round.ceilings.integer_multiply_adds / integer_multiply_adds,
            Phase::Decode => round.ceilings.read_bytes / (weight_bytes + cache_bytes),
        };
        let rate = |round: &Round, server: usize| match phase {
            Phase::Prefill => round.rates[server].prefill,
            Phase::Decode => round.rates[server].decode,
        };
        let path = |paths: &CriticalPaths| if phase == Phase::Prefill { paths.prefill } else { paths.decode };
        let has_ceiling = rounds.iter().all(|round| ceiling(round).is_finite());
        let over_rounds = |value: &dyn Fn(&Round) -> f64| Spread::of(rounds.iter().map(value));
        let our_ratio = |server| over_rounds(&|round| rate(round, 0) / rate(round, server));
        let speed = |(server, summary): (usize, &ServerSummary)| Speed {
            server: summary.name.clone(),
            tokens_per_second: over_rounds(&|round| rate(round, server)),
            share_of_ceiling: has_ceiling.then(|| over_rounds(&|round| rate(round, server) / ceiling(round))),
            our_ratio: summary.peer.map(|_| our_ratio(server)),
            better_setting: is_better_setting(servers, server, |setting| our_ratio(setting).median),
        };
        Self {
            phase,
            depth,
            work_per_token,
            ceiling_tokens_per_second: has_ceiling.then(|| over_rounds(&ceiling)),
            speeds: servers.iter().enumerate().map(speed).collect(),
            seconds_by_operator: profile.then(|| cost.seconds_by_operator.clone()),
            critical_path_by_threads: paths.iter().map(|paths| (paths.threads, path(paths))).collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use numaserve_protocol::measure::Ceilings;

    use super::*;
    use crate::server::workload::Rates;

    /// Ours and two settings of one peer, on a host that is ten times as fast in its last round.
    fn figure(phase: Phase) -> Figure {
        let round = |read_bytes, rates: [f64; 3]| Round {
            ceilings: Ceilings { read_bytes, integer_multiply_adds: 1.0 },
            rates: rates.map(|decode| Rates { prefill: 1.0 / decode, decode }).into(),
        };
        let rounds =
            [round(100.0, [8.0, 4.0, 2.0]), round(100.0, [6.0, 6.0, 2.0]), round(1e3, [80.0, 20.0, 10.0])];
        let summary =
            |peer| ServerSummary { name: String::new(), peer, command: Vec::new(), peak_memory_bytes: 0 };
        let cost = Cost { weight_bytes: 7.0, cache_bytes: 3.0, ..Cost::default() };
        Figure::new(phase, 512, &cost, &rounds, &[None, Some(1), Some(1)].map(summary), false, &[])
    }

    #[test]
    fn ratios_and_shares_are_taken_within_each_round() {
        let speeds = figure(Phase::Decode).speeds;
        assert_eq!(speeds[0].share_of_ceiling, Some(Spread { median: 0.8, lowest: 0.6, highest: 0.8 }));
        assert_eq!(speeds[0].our_ratio, None);
        assert_eq!(speeds[1].our_ratio, Some(Spread { median: 2.0, lowest: 1.0, highest: 4.0 }));
    }

    #[test]
    fn each_figure_has_its_own_better_setting() {
        let marks = |phase| figure(phase).speeds.iter().map(|speed| speed.better_setting).collect::<Vec<_>>();
        assert_eq!(marks(Phase::Decode), [None, Some(true), Some(false)]);
        assert_eq!(marks(Phase::Prefill), [None, Some(false), Some(true)]);
    }

    #[test]
    fn a_prefill_without_integer_work_has_no_ceiling() {
        let figure = figure(Phase::Prefill);
        assert_eq!((figure.ceiling_tokens_per_second, figure.speeds[0].share_of_ceiling), (None, None));
    }
}

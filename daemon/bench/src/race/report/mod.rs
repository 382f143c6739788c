//! What a benchmark found. These types are the JSON format: within a version, fields are only added.

mod figure;
mod text;

use numaserve_protocol::measure::{Barriers, Ceilings, Costs, CriticalPaths, Inspection};
use serde::{Deserialize, Serialize};

use crate::Settings;
use crate::race::check::Check;
use crate::race::rounds::Round;
use crate::race::spread::Spread;
use crate::server::workload::NEW_TOKENS;
use crate::server::{Choices, ServerSummary};
use figure::{Figure, Phase};

const FORMAT_VERSION: u32 = 1;

#[derive(Debug, Serialize, Deserialize)]
pub struct Report {
    version: u32,
    numaserve: String,
    model: String,
    kernels: String,
    #[serde(default)]
    pub(crate) choices: Option<Choices>,
    nodes: Vec<usize>,
    compute_cpus: Vec<usize>,
    rounds: usize,
    new_tokens: usize,
    check: Option<Check>,
    barriers: Option<Barriers>,
    read_bytes_per_second: Spread,
    integer_multiply_adds_per_second: Spread,
    /// Ours comes first.
    servers: Vec<ServerSummary>,
    figures: Vec<Figure>,
}

impl Report {
    /// `costs` and `rounds` have an entry for each depth.
    pub(crate) fn new(
        settings: &Settings,
        inspection: Inspection,
        check: Option<Check>,
        servers: Vec<ServerSummary>,
        costs: &[Costs],
        rounds: &[Vec<Round>],
    ) -> Self {
        let ceiling =
            |of: fn(&Ceilings) -> f64| Spread::of(rounds.iter().flatten().map(|round| of(&round.ceilings)));
        let mut figures = Vec::new();
        for ((&depth, costs), rounds) in settings.depths.iter().zip(costs).zip(rounds) {
            for (phase, cost) in [(Phase::Prefill, &costs.prefill), (Phase::Decode, &costs.decode)] {
                figures.push(Figure::new(phase, depth, cost, rounds, &servers, settings.profile));
            }
        }
        Self {
            version: FORMAT_VERSION,
            numaserve: env!("CARGO_PKG_VERSION").into(),
            model: settings.model.display().to_string(),
            kernels: inspection.kernels,
            choices: None,
            nodes: settings.nodes.clone(),
            compute_cpus: settings.threads.prefill.clone(),
            rounds: settings.rounds.get(),
            new_tokens: NEW_TOKENS,
            check,
            barriers: inspection.barriers,
            read_bytes_per_second: ceiling(|ceilings| ceilings.read_bytes),
            integer_multiply_adds_per_second: ceiling(|ceilings| ceilings.integer_multiply_adds),
            servers,
            figures,
        }
    }

    pub(crate) fn add_critical_paths(&mut self, depth: usize, paths: &[CriticalPaths]) {
        for figure in self.figures.iter_mut().filter(|figure| figure.depth == depth) {
            let of_phase = |paths: &CriticalPaths| {
                (paths.threads, if figure.phase == Phase::Prefill { paths.prefill } else { paths.decode })
            };
            figure.critical_path_by_threads = paths.iter().map(of_phase).collect();
        }
    }

    pub fn to_json(&self) -> String {
        serde_json::to_string_pretty(self).expect("a report's keys are strings")
    }
}

/// Whether a server has the lowest `score` among its peer's settings. `None` if there is no other setting.
fn is_better_setting(servers: &[ServerSummary], server: usize, score: impl Fn(usize) -> f64) -> Option<bool> {
    let others =
        (0..servers.len()).filter(|&other| other != server && servers[other].peer == servers[server].peer);
    others.map(&score).reduce(f64::min).map(|best_other| score(server) <= best_other)
}

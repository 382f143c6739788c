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
    choices: Option<Choices>,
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

pub(super) struct Measured {
    pub inspection: Inspection,
    pub check: Option<Check>,
    pub choices: Choices,
    pub servers: Vec<ServerSummary>,
    /// By depth, as `costs` is.
    pub rounds: Vec<Vec<Round>>,
    pub costs: Vec<Costs>,
    /// At the least depth. Empty without `--profile`.
    pub critical_paths: Vec<CriticalPaths>,
}

impl Report {
    pub(super) fn new(settings: &Settings, measured: Measured) -> Self {
        let Measured { inspection, check, choices, servers, rounds, costs, critical_paths } = measured;
        let ceiling =
            |of: fn(&Ceilings) -> f64| Spread::of(rounds.iter().flatten().map(|round| of(&round.ceilings)));
        let mut figures = Vec::new();
        for ((&depth, costs), rounds) in settings.depths.iter().zip(&costs).zip(&rounds) {
            let paths = if depth == settings.shallowest() { &critical_paths[..] } else { &[] };
            for (phase, cost) in [(Phase::Prefill, &costs.prefill), (Phase::Decode, &costs.decode)] {
                figures.push(Figure::new(phase, depth, cost, rounds, &servers, settings.profile, paths));
            }
        }
        Self {
            version: FORMAT_VERSION,
            numaserve: env!("CARGO_PKG_VERSION").into(),
            model: settings.model.display().to_string(),
            kernels: inspection.kernels,
            choices: Some(choices),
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

//! What a sweep, a serving run or a tuning found. These types are the JSON format: within a version, fields are
//! only added.

mod html;
pub(crate) mod journal;
pub(crate) mod tables;

use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::BenchError;
use crate::trial::Turn;

const FORMAT_VERSION: u32 = 1;

#[derive(Debug, Serialize, Deserialize)]
pub struct Results {
    version: u32,
    kind: String,
    pub(crate) rows: Vec<Row>,
    pub(crate) conclusion: Option<String>,
    /// A row's id.
    pub(crate) winner: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Row {
    /// The same for the same settings and workload, on any host.
    pub id: String,
    pub settings: String,
    pub command: String,
    #[serde(flatten)]
    pub facts: HostFacts,
    pub runtime: String,
    pub repetitions: usize,
    pub figures: Vec<Figure>,
    pub failure: Option<String>,
    pub verdict: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct HostFacts {
    host: String,
    cpu: String,
    kernel: String,
    numaserve: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Figure {
    pub name: String,
    pub value: f64,
    /// The standard deviation of the repetitions.
    pub deviation: Option<f64>,
}

impl Results {
    pub(crate) fn new(kind: &str, rows: Vec<Row>) -> Self {
        Self { version: FORMAT_VERSION, kind: kind.into(), rows, conclusion: None, winner: None }
    }

    pub fn read(path: &Path) -> Result<Self, BenchError> {
        let parse = |text: String| {
            let json: serde_json::Value = serde_json::from_str(text.trim_start_matches('\u{feff}'))?;
            if json["version"] != FORMAT_VERSION || json.get("rows").is_none() {
                let problem = format!(
                    "it is not version {FORMAT_VERSION} of what `bench sweep`, `bench serving` or `tune` print with --json"
                );
                return Err(std::io::Error::other(problem));
            }
            Ok(serde_json::from_value(json)?)
        };
        std::fs::read_to_string(path)
            .and_then(parse)
            .map_err(|error| BenchError::File("read", path.into(), error))
    }

    pub fn to_json(&self) -> String {
        serde_json::to_string_pretty(self).expect("its keys are strings")
    }

    /// Of all rows, in the order in which they first come.
    fn figure_names(&self) -> Vec<&str> {
        let mut seen = std::collections::HashSet::new();
        let names = self.rows.iter().flat_map(|row| &row.figures).map(|figure| figure.name.as_str());
        names.filter(|&name| seen.insert(name)).collect()
    }
}

impl Row {
    /// `words` follow `numaserve bench`.
    pub(crate) fn new<T>(
        id: String,
        settings: String,
        words: impl IntoIterator<Item = String>,
        turns: &[Turn<T>],
        figures: Vec<Figure>,
    ) -> Self {
        let quoted = words.into_iter().map(|word| shlex::try_quote(&word).unwrap_or_default().into_owned());
        Self {
            id,
            settings,
            command: format!("numaserve bench {}", Vec::from_iter(quoted).join(" ")),
            facts: HostFacts::of_this(),
            runtime: turns.first().map(|turn| turn.runtime.clone()).unwrap_or_default(),
            repetitions: turns.iter().filter(|turn| turn.result.is_ok()).count(),
            figures,
            failure: turns.iter().find_map(|turn| turn.result.as_ref().err().cloned()),
            verdict: None,
        }
    }

    fn figure(&self, name: &str) -> Option<&Figure> {
        self.figures.iter().find(|figure| figure.name == name)
    }

    /// The verdict and the failure, as far as it has them.
    fn remark(&self) -> String {
        Vec::from_iter([&self.verdict, &self.failure].into_iter().flatten().map(String::as_str)).join("; ")
    }
}

impl HostFacts {
    pub(crate) fn of_this() -> Self {
        let read =
            |name| std::fs::read_to_string(format!("/proc/{name}")).unwrap_or_default().trim().to_owned();
        let cpus = read("cpuinfo");
        let field = |name| cpus.lines().find_map(|line| Some(line.strip_prefix(name)?.split_once(": ")?.1));
        // Arm's CPUs have only numbers.
        let numbered =
            || Some(format!("Arm implementer {}, part {}", field("CPU implementer")?, field("CPU part")?));
        Self {
            host: read("sys/kernel/hostname"),
            cpu: field("model name").map(Into::into).or_else(numbered).unwrap_or_default(),
            kernel: read("sys/kernel/osrelease"),
            numaserve: env!("CARGO_PKG_VERSION").into(),
        }
    }
}

pub(crate) fn mean_and_deviation(values: &[f64]) -> (f64, Option<f64>) {
    let mean = values.iter().sum::<f64>() / values.len() as f64;
    let squares: f64 = values.iter().map(|value| (value - mean).powi(2)).sum();
    (mean, (values.len() > 1).then(|| (squares / (values.len() - 1) as f64).sqrt()))
}

impl Figure {
    pub(crate) fn new(name: &str, value: f64) -> Self {
        Self { name: name.into(), value, deviation: None }
    }

    pub(crate) fn mean(name: &str, values: impl Iterator<Item = f64>) -> Option<Self> {
        let values = Some(Vec::from_iter(values)).filter(|values| !values.is_empty())?;
        let (value, deviation) = mean_and_deviation(&values);
        Some(Self { name: name.into(), value, deviation })
    }

    /// By nearest rank.
    pub(crate) fn percentile(name: &str, values: impl Iterator<Item = f64>, percent: usize) -> Option<Self> {
        let mut sorted = Vec::from_iter(values);
        sorted.sort_by(f64::total_cmp);
        Some(Self::new(name, sorted[(sorted.len() * percent).div_ceil(100).checked_sub(1)?]))
    }
}

impl std::fmt::Display for Figure {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        let is_whole = self.name == "errors" || self.name.contains("_percent") || self.value >= 100.0;
        let places = if is_whole { 0 } else { 1 + usize::from(self.value < 10.0) };
        write!(out, "{:.places$}", self.value)?;
        self.deviation.map_or(Ok(()), |deviation| write!(out, " ±{deviation:.places$}"))
    }
}

/// A figure's name as a column's heading.
fn heading(name: &str) -> String {
    if let Some(category) = name.strip_prefix("right_percent:") {
        return format!("{category} %");
    }
    let units =
        [("_per_second", "/s"), ("_per_hour", "/h"), ("_seconds", " s"), ("_percent", " %"), ("_", " ")];
    units.into_iter().fold(name.into(), |name, (long, short)| name.replace(long, short))
}

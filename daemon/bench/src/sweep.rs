//! `bench sweep`: one replica's token rates under every combination of some settings.

use std::collections::BTreeMap;
use std::path::PathBuf;

use numaserve_protocol::measure::{Measurement, Vocabulary};

use crate::results::{Figure, Results, Row};
use crate::server::workload::{Rates, Workload};
use crate::trial::{Turn, take_turn};
use crate::{BenchError, Host, Journal, Setting, Setup, ask, context_for};

const WARM_UP_DEPTH: usize = 512;

/// In place of a runtime's path.
pub const BUILT_IN: &str = "builtin";

/// A placement's name, with the settings and the flags of `serve` that bring it about.
pub struct Place {
    pub name: String,
    pub settings: Vec<Setting>,
    pub flags: &'static [&'static str],
}

pub struct Sweep {
    /// As typed, and the file to read the vocabulary from.
    pub models: Vec<(String, PathBuf)>,
    pub runtimes: Vec<String>,
    pub threads: Vec<usize>,
    pub places: Vec<Place>,
    pub depths: Vec<usize>,
    pub kv_caches: Vec<String>,
    pub batches: Vec<usize>,
    pub rounds: usize,
}

#[derive(Clone)]
struct Point<'a> {
    setup: Setup,
    /// Flags and their values.
    choices: Vec<(&'static str, String)>,
    model: &'a (String, PathBuf),
    serve_flags: &'static [&'static str],
    depth: usize,
}

/// Every point with every value of one flag.
fn across<'a, T>(
    points: Vec<Point<'a>>,
    flag: &'static str,
    values: &[T],
    apply: impl Fn(&mut Point, &T) -> (String, Vec<Setting>),
) -> Vec<Point<'a>> {
    let chosen = |mut point: Point<'a>, value| {
        let (name, settings) = apply(&mut point, value);
        point.choices.push((flag, name));
        Point { setup: point.setup.with(settings), ..point }
    };
    points.iter().flat_map(|point| values.iter().map(|value| chosen(point.clone(), value))).collect()
}

impl Sweep {
    fn points(&self) -> Result<Vec<Point<'_>>, BenchError> {
        let mut points = Vec::new();
        for model in &self.models {
            let setup = Setup::read(None, Some(&model.0))?
                .with([Setting::new("replicas", 1), Setting::new("prompt_cache_mib", 0)]);
            points.push(Point { setup, choices: Vec::new(), model, serve_flags: &[], depth: 0 });
        }
        let set = |keys: &[&str], value: &dyn ToString| {
            (value.to_string(), keys.iter().map(|key| Setting::new(key, value.to_string())).collect())
        };
        points = across(points, "runtime", &self.runtimes, |_, path| {
            set(if path == BUILT_IN { &[] } else { &["runtime"] }, path)
        });
        points =
            across(points, "threads", &self.threads, |_, count| set(&["threads", "prefill_threads"], count));
        points = across(points, "placement", &self.places, |point, place| {
            point.serve_flags = place.flags;
            (place.name.clone(), place.settings.clone())
        });
        points = across(points, "depth", &self.depths, |point, &depth| {
            point.depth = depth;
            (depth.to_string(), vec![Setting::new("context", context_for(depth))])
        });
        points = across(points, "kv-cache", &self.kv_caches, |_, name| set(&["kv_cache"], name));
        Ok(across(points, "batch", &self.batches, |_, tokens| set(&["batch_tokens"], tokens)))
    }

    /// Every point has a turn in each round, so that a host whose speed drifts treats them alike.
    pub fn run(&self, host: &dyn Host, journal: &mut Journal) -> Result<Results, BenchError> {
        let (points, mut vocabularies) = (self.points()?, BTreeMap::new());
        let mut turns: Vec<Vec<Turn<Rates>>> = vec![Vec::new(); points.len()];
        for round in 0..self.rounds {
            for (number, (point, turns)) in (1..).zip(points.iter().zip(&mut turns)) {
                if turns.iter().any(|turn| turn.result.is_err()) {
                    continue;
                }
                eprintln!(
                    "round {} of {}, row {number} of {}: {}",
                    round + 1,
                    self.rounds,
                    points.len(),
                    point.label()
                );
                let vocabulary = vocabularies.entry(&point.model.1).or_insert_with(|| {
                    let question = Measurement::Vocabulary { model: point.model.1.clone() };
                    ask(host, "read the vocabulary", &question).map_err(|error| error.to_string())
                });
                turns.push(journal.remember(&(point.id(), point.setup.stamps(), round), || {
                    point.measure(host, vocabulary)
                })?);
            }
        }
        let rows = points.iter().zip(&turns).map(|(point, turns)| point.row(turns, self.rounds));
        Ok(Results::new("sweep", rows.collect()))
    }
}

impl Point<'_> {
    fn id(&self) -> String {
        crate::digest(&(self.setup.for_trial(), &self.choices))
    }

    fn label(&self) -> String {
        self.choices
            .iter()
            .fold(self.model.0.clone(), |label, (flag, value)| format!("{label} {flag}={value}"))
    }

    fn measure(&self, host: &dyn Host, vocabulary: &Result<Vocabulary, String>) -> Turn<Rates> {
        take_turn(host, &self.setup, self.serve_flags, |server, _| {
            let mut workload = Workload::new(vocabulary.as_ref()?);
            let mut rates = |depth| server.complete(workload.next_request(depth), depth);
            rates(self.depth.min(WARM_UP_DEPTH))?;
            rates(self.depth)
        })
    }

    fn row(&self, turns: &[Turn<Rates>], rounds: usize) -> Row {
        let flags = self.choices.iter().cloned().chain([("rounds", rounds.to_string())]);
        let words = ["sweep".into(), self.model.0.clone()]
            .into_iter()
            .chain(flags.flat_map(|(flag, value)| [format!("--{flag}"), value]));
        let rates = || turns.iter().filter_map(|turn| turn.result.as_ref().ok());
        let figures = [
            Figure::mean("prefill_tokens_per_second", rates().map(|rates| rates.prefill)),
            Figure::mean("decode_tokens_per_second", rates().map(|rates| rates.decode)),
        ];
        Row::new(self.id(), self.label(), words, turns, figures.into_iter().flatten().collect())
    }
}

//! `bench serving`: a workload from end to end, at several concurrencies.

use std::collections::BTreeMap;

use crate::cases::client::{Client, Pass, Sample};
use crate::results::{Figure, Results, Row};
use crate::trial::{Turn, serve_cases};
use crate::{BenchError, Cases, Host, Journal, Setup};

pub enum Target {
    Config(Box<Setup>),
    Url(Client),
}

pub struct Serving {
    pub target: Target,
    pub cases: Cases,
    /// The flags that chose the cases.
    pub workload_arguments: Vec<String>,
    pub concurrencies: Vec<usize>,
    pub rounds: usize,
}

impl Serving {
    pub fn run(&self, host: &dyn Host, journal: &mut Journal) -> Result<Results, BenchError> {
        let (subject, label, arguments, stamps) = match &self.target {
            Target::Config(setup) => (setup.for_trial(), setup.label(), setup.arguments(), setup.stamps()),
            Target::Url(Client { url, model, .. }) => (
                format!("{url} {model}"),
                url.clone(),
                vec![model.clone(), "--url".into(), url.clone()],
                Vec::new(),
            ),
        };
        let workload = self.cases.digest();
        let id = |clients: usize| crate::digest(&(&subject, &workload, clients));
        let mut turns = vec![Vec::new(); self.concurrencies.len()];
        for round in 0..self.rounds {
            for (&clients, turns) in self.concurrencies.iter().zip(&mut turns) {
                eprintln!(
                    "round {} of {}: {} cases, {clients} at a time",
                    round + 1,
                    self.rounds,
                    self.cases.0.len()
                );
                turns.push(journal.remember(&(id(clients), &stamps, round), || self.turn(host, clients))?);
            }
        }
        let row = |(&clients, turns): (&usize, &Vec<Turn<Pass>>)| {
            let counts =
                ["--concurrency".into(), clients.to_string(), "--rounds".into(), self.rounds.to_string()];
            let words = [&["serving".into()], &arguments[..], &self.workload_arguments, &counts].concat();
            row(id(clients), format!("{label}, concurrency {clients}"), words, turns)
        };
        Ok(Results::new("serving", self.concurrencies.iter().zip(&turns).map(row).collect()))
    }

    fn turn(&self, host: &dyn Host, clients: usize) -> Turn<Pass> {
        match &self.target {
            Target::Config(setup) => serve_cases(host, setup, &self.cases.0, Some(clients)),
            Target::Url(client) => {
                let pass = client.pass(&self.cases.0, clients);
                Turn { seconds: pass.seconds, runtime: "unknown".into(), result: pass.if_any_answered() }
            }
        }
    }
}

/// What became of one category's requests.
#[derive(Clone, Copy, Default)]
pub(crate) struct Tally {
    pub scored: usize,
    pub right: usize,
    pub errors: usize,
    /// In answers to cases that expect nothing.
    pub unscored_tokens: u64,
}

pub(crate) fn tallies<'a>(samples: impl Iterator<Item = &'a Sample>) -> BTreeMap<&'a str, Tally> {
    let mut tallies = BTreeMap::<_, Tally>::new();
    for sample in samples {
        let tally = tallies.entry(sample.category.as_str()).or_default();
        tally.scored += usize::from(sample.is_right.is_some());
        tally.right += usize::from(sample.is_right == Some(true));
        tally.unscored_tokens += sample.is_right.map_or(sample.tokens, |_| 0);
        tally.errors += usize::from(sample.error.is_some());
    }
    tallies
}

pub(crate) fn row(id: String, label: String, words: Vec<String>, turns: &[Turn<Pass>]) -> Row {
    let passes = || turns.iter().filter_map(|turn| turn.result.as_ref().ok());
    let samples = || passes().flat_map(|pass| &pass.samples);
    let answered = || samples().filter(|sample| sample.error.is_none());
    let rate = |name, each: fn(&Sample) -> f64| {
        let done =
            |pass: &Pass| pass.samples.iter().filter(|sample| sample.error.is_none()).map(each).sum::<f64>();
        // A server that reports no usage has no rate of tokens.
        Figure::mean(name, passes().map(|pass| done(pass) / pass.seconds)).filter(|rate| rate.value > 0.0)
    };
    let share =
        |name: &str, part: f64, whole: f64| (whole > 0.0).then(|| Figure::new(name, 100.0 * part / whole));
    let mut figures =
        vec![rate("tasks_per_hour", |_| 3600.0), rate("tokens_per_second", |sample| sample.tokens as f64)];
    for percent in [50, 95] {
        let times = answered().filter_map(|sample| sample.first_token);
        figures.push(Figure::percentile(&format!("first_token_p{percent}_seconds"), times, percent));
    }
    for percent in [50, 95] {
        figures.push(Figure::percentile(
            &format!("total_p{percent}_seconds"),
            answered().map(|sample| sample.total),
            percent,
        ));
    }
    let (tallies, count) =
        (tallies(samples()), |each: fn(&Sample) -> u64| samples().map(each).sum::<u64>() as f64);
    figures.extend([
        passes().next().map(|_| Figure::new("errors", count(|sample| sample.error.is_some().into()))),
        share("accepted_drafts_percent", count(|sample| sample.accepted), count(|sample| sample.drafted)),
        share(
            "right_percent",
            count(|sample| (sample.is_right == Some(true)).into()),
            count(|sample| sample.is_right.is_some().into()),
        ),
    ]);
    for (category, tally) in tallies.iter().filter(|_| tallies.len() > 1) {
        figures.push(share(&format!("right_percent:{category}"), tally.right as f64, tally.scored as f64));
    }
    let mut row = Row::new(id, label, words, turns, figures.into_iter().flatten().collect());
    let first_error = samples().find_map(|sample| sample.error.as_ref());
    row.failure = row.failure.take().or(first_error.map(|error| format!("the first error was {error}")));
    row
}

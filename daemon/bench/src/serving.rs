//! `bench serving`: a workload from end to end, at several concurrencies.

use std::collections::BTreeMap;
use std::path::Path;

use crate::arguments::{ServingArguments, Subject};
use crate::cases::client::{Client, Pass, Sample};
use crate::cases::{Case, read_cases};
use crate::output::journaled;
use crate::results::{Figure, Results, Row};
use crate::trial::{Turn, serve_cases};
use crate::{BenchError, Host, Setting, Setup, digest};

enum Target {
    Config(Box<Setup>),
    Url(Client),
}

/// `prepare` checks the subject's config with some settings changed, and fetches its models.
pub fn serving<E: From<BenchError>>(
    ServingArguments { subject, set, url, concurrency, rounds, limit, run }: ServingArguments,
    host: &dyn Host,
    cache: &Path,
    prepare: impl FnOnce(&Subject, Vec<Setting>) -> Result<Setup, E>,
) -> Result<String, E> {
    let cases = read_cases(&subject.workload, limit.map(usize::from))?;
    let target = match url {
        None => Target::Config(prepare(&subject, set)?.into()),
        Some(url) => {
            let client = Client::new(&url, std::env::var("NUMASERVE_API_KEY").ok(), subject.model.clone());
            Target::Url(client.map_err(|problem| BenchError::Server { name: url, problem })?)
        }
    };
    let (identity, label, mut flags, stamps) = match &target {
        Target::Config(setup) => (setup.for_trial(), setup.label(), setup.arguments(), setup.stamps()),
        Target::Url(Client { url, model, .. }) => (
            format!("{url} {model}"),
            url.clone(),
            vec![model.clone(), "--url".into(), url.clone()],
            Vec::new(),
        ),
    };
    flags.extend(subject.workload_flags());
    flags.extend(limit.into_iter().flat_map(|limit| ["--limit".into(), limit.to_string()]));
    let (workload, concurrency) = (digest(&cases), Vec::from_iter(concurrency.into_iter().map(usize::from)));
    let id = |clients: usize| digest(&(&identity, &workload, clients));
    Ok(journaled(&run, cache, |journal| {
        let mut turns = vec![Vec::new(); concurrency.len()];
        for round in 0..rounds.get() {
            for (&clients, turns) in concurrency.iter().zip(&mut turns) {
                eprintln!("round {} of {rounds}: {} cases, {clients} at a time", round + 1, cases.len());
                let key = (id(clients), &stamps, round);
                turns.push(journal.remember(&key, || target.turn(host, &cases, clients))?);
            }
        }
        let row = |(&clients, turns): (&usize, &Vec<Turn<Pass>>)| {
            let counts = ["--concurrency".into(), clients.to_string(), "--rounds".into(), rounds.to_string()];
            let words = [&["serving".into()], &flags[..], &counts].concat();
            row(id(clients), format!("{label}, concurrency {clients}"), words, turns)
        };
        Ok(Results::new("serving", concurrency.iter().zip(&turns).map(row).collect()))
    })?)
}

impl Target {
    fn turn(&self, host: &dyn Host, cases: &[Case], clients: usize) -> Turn<Pass> {
        match self {
            Self::Config(setup) => serve_cases(host, setup, cases, Some(clients)),
            Self::Url(client) => {
                let pass = client.pass(cases, clients);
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
    let mut add_percentiles = |name, seconds: fn(&Sample) -> Option<f64>| {
        for percent in [50, 95] {
            let times = answered().filter_map(seconds);
            figures.push(Figure::percentile(&format!("{name}_p{percent}_seconds"), times, percent));
        }
    };
    add_percentiles("first_token", |sample| sample.first_token);
    add_percentiles("total", |sample| Some(sample.total));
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

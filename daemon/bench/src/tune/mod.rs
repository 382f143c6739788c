//! `numaserve tune`: races candidate configs against a baseline on a workload, and lets correctness veto speed.

mod candidates;
mod entrant;
mod search;
mod verdict;

use std::path::Path;

use numaserve_protocol::Threads;

use crate::arguments::{Subject, TuneArguments};
use crate::cases::{Case, read_cases};
use crate::output::{check_config_path, journaled, write_config};
use crate::results::{Figure, Results, Row};
use crate::trial::Turn;
use crate::{BenchError, Host, Peer, Setup, serving};
use candidates::Options;
use entrant::{Entrant, combined};
use search::Search;
use verdict::{FEWEST_ROUNDS, SpeedUp};

/// Whether `serve` takes a whole config, with the keys that a trial leaves out.
type Check = fn(&Setup) -> Result<(), String>;

struct Tuning<'a> {
    arguments: &'a TuneArguments,
    cases: &'a [Case],
    check: Check,
}

/// `prepare` checks the subject's config, fetches its models, and plans the threads of its first replica.
pub fn tune<E: From<BenchError>>(
    arguments: &TuneArguments,
    host: &dyn Host,
    cache: &Path,
    check: Check,
    prepare: impl FnOnce(&Subject) -> Result<(Setup, Threads), E>,
) -> Result<String, E> {
    check_config_path(&arguments.output, arguments.force)?;
    let cases = &read_cases(&arguments.subject.workload, None)?;
    let baseline = Peer::ask_all(host, arguments.baseline.as_slice())?.pop();
    let runtimes = Peer::ask_all(host, &arguments.runtime)?;
    let (setup, planned) = prepare(&arguments.subject)?;
    let options = Options { arguments, baseline, runtimes, planned };
    Ok(journaled(&arguments.run, cache, |journal| {
        let search = Search { host, journal, cases, seconds_left: arguments.budget.as_secs_f64() };
        Tuning { arguments, cases, check }.run(search, &options, &setup)
    })?)
}

impl Tuning<'_> {
    /// Writes the winner's config too, if there is a winner.
    fn run(&self, mut search: Search, options: &Options, setup: &Setup) -> Result<Results, BenchError> {
        let mut entrants = vec![Entrant::new(options.baseline(setup))];
        entrants.extend(options.candidates(setup).into_iter().map(|setup| self.enter(setup)));
        let affordable = search.fit_budget(&entrants)?;
        search.race("singly", &mut entrants[..affordable])?;

        let (baseline, cases, mut leader) = (&entrants[0], search.cases, 0);
        let mut rows = vec![self.row(baseline, baseline, cases, "the baseline".into())];
        // An earlier candidate is simpler, so it wins a tie.
        for (index, entrant) in entrants.iter().enumerate().skip(1) {
            let verdict = entrant.beats(baseline, &entrants[leader]);
            leader = if verdict.is_ok() { index } else { leader };
            rows.push(self.row(entrant, baseline, cases, verdict.unwrap_or_else(|reason| reason)));
        }
        let (mut winner, mut again) = (&entrants[leader], Vec::new());
        if let Some(combined) = combined(baseline, &entrants[1..], winner) {
            again.extend([baseline.setup.clone(), winner.setup.clone()].map(Entrant::new));
            again.push(self.enter(combined));
            search.race("together", &mut again)?;
            let verdict = again[2].beats(&again[0], &again[1]);
            if verdict.is_ok() {
                (leader, winner) = (rows.len(), &again[2]);
            }
            rows.push(self.row(&again[2], &again[0], cases, verdict.unwrap_or_else(|reason| reason)));
        }
        let mut results = Results::new("tune", rows);
        results.conclusion = Some(self.conclusion(&entrants[1..], winner, leader > 0));
        if leader > 0 {
            results.winner = Some(results.rows[leader].id.clone());
            write_config(&self.arguments.output, self.arguments.force, &winner.setup.text())?;
        }
        Ok(results)
    }

    fn enter(&self, setup: Setup) -> Entrant {
        let refused = |problem| Turn { seconds: 0.0, runtime: String::new(), result: Err(problem) };
        Entrant { turns: Vec::from_iter((self.check)(&setup).err().map(refused)), setup }
    }

    fn conclusion(&self, candidates: &[Entrant], best: &Entrant, has_won: bool) -> String {
        let all = self.cases.len();
        let asked = best.passes().iter().map(|pass| pass.samples.len()).sum::<usize>().min(all);
        let finding = match has_won {
            true => format!("the winner is `{}`", best.setup.label()),
            false => "no candidate beats the baseline".into(),
        };
        let is_unjudged = |one: &&Entrant| one.failure().is_none() && one.turns.len() < FEWEST_ROUNDS;
        let left_out = match candidates.iter().filter(is_unjudged).count() {
            0 => String::new(),
            count => {
                format!(" The budget was too short to judge {count} of {} candidates.", candidates.len())
            }
        };
        format!("On {asked} of {all} cases, {finding}.{left_out}")
    }

    fn row(&self, entrant: &Entrant, baseline: &Entrant, cases: &[Case], verdict: String) -> Row {
        let Entrant { setup, turns } = entrant;
        let limit = ["--limit".into(), cases.len().to_string()];
        let workload = self.arguments.subject.workload_flags();
        let words = [&["serving".into()], &setup.arguments()[..], &workload, &limit].concat();
        let mut row = serving::row(crate::digest(&(setup.for_trial(), cases)), setup.label(), words, turns);
        if let Some(SpeedUp { mean, deviation, .. }) = SpeedUp::of(&entrant.passes(), &baseline.passes()) {
            row.figures.insert(0, Figure { deviation: Some(deviation), ..Figure::new("speed_up", mean) });
        }
        Row { verdict: Some(verdict), ..row }
    }
}

//! `numaserve tune`: races candidate configs against a baseline on a workload, and lets correctness veto speed.

mod candidates;
mod verdict;

use std::time::Duration;

use crate::cases::Case;
use crate::client::Pass;
use crate::results::{Figure, Results, Row};
use crate::trial::{Turn, serve_cases};
use crate::{BenchError, Cases, Host, Journal, Setup, serving};
pub use candidates::Options;
use verdict::{FEWEST_ROUNDS, ROUNDS, SpeedUp, regressions};

const PILOT_CASES: usize = 3;
/// With fewer, a category has too few cases to show a loss, and so candidates are dropped instead.
const FEWEST_CASES: usize = 25;
/// The rest is for candidates that are slower than the baseline, and for trying the gains together.
const PLANNED_SHARE: f64 = 0.85;

pub struct Tuning {
    pub setup: Setup,
    pub options: Options,
    pub cases: Cases,
    /// The flags that chose the cases.
    pub workload_arguments: Vec<String>,
    pub budget: Duration,
}

struct Entrant {
    setup: Setup,
    turns: Vec<Turn<Pass>>,
}

impl Entrant {
    fn new(setup: Setup) -> Self {
        Self { setup, turns: Vec::new() }
    }

    fn passes(&self) -> Vec<&Pass> {
        self.turns.iter().filter_map(|turn| turn.result.as_ref().ok()).collect()
    }

    fn has_failed(&self) -> bool {
        self.turns.iter().any(|turn| turn.result.is_err())
    }

    /// Either way, the reason.
    fn beats(&self, baseline: &Self, leader: &Self) -> Result<String, String> {
        if self.has_failed() {
            return Err("failed".into());
        }
        let mut reasons = Vec::new();
        let rivals = [(baseline, "the baseline".into()), (leader, format!("`{}`", leader.setup.label()))];
        for (rival, name) in rivals.into_iter().take(if std::ptr::eq(baseline, leader) { 1 } else { 2 }) {
            let too_few = || format!("not judged: the budget allowed it fewer than {FEWEST_ROUNDS} rounds");
            let speed_up = SpeedUp::of(&self.passes(), &rival.passes()).ok_or_else(too_few)?;
            if let Some(losses) = regressions(&self.passes(), &rival.passes()) {
                return Err(format!("vetoed at {:.2} times the speed of {name}: {losses}", speed_up.mean));
            } else if !speed_up.is_real() {
                return Err(speed_up.describe(&name));
            }
            reasons.push(speed_up.describe(&name));
        }
        Ok(format!("{}, and no category is worse", reasons.pop().unwrap_or_default()))
    }
}

struct Search<'a> {
    tuning: &'a Tuning,
    host: &'a dyn Host,
    journal: &'a mut Journal,
    cases: &'a [Case],
    /// Counted by turns, so that a run that was interrupted goes on as it would have.
    seconds_left: f64,
}

impl Tuning {
    /// Gives the winner's whole config too, if there is one.
    pub fn run(
        &self,
        host: &dyn Host,
        journal: &mut Journal,
    ) -> Result<(Results, Option<String>), BenchError> {
        let mut search = Search {
            tuning: self,
            host,
            journal,
            cases: &self.cases.0,
            seconds_left: self.budget.as_secs_f64(),
        };
        let setups =
            [self.options.baseline(&self.setup)].into_iter().chain(self.options.candidates(&self.setup));
        let mut entrants = Vec::from_iter(setups.map(Entrant::new));
        let affordable = search.fit_budget(&entrants)?;
        search.race("singly", &mut entrants[..affordable])?;

        let (baseline, mut leader) = (&entrants[0], 0);
        let mut rows = vec![search.row(baseline, baseline, "the baseline".into())];
        // The earlier is the simpler, and so keeps its lead in a tie.
        for (index, entrant) in entrants.iter().enumerate().skip(1) {
            let verdict = entrant.beats(baseline, &entrants[leader]);
            leader = if verdict.is_ok() { index } else { leader };
            rows.push(search.row(entrant, baseline, verdict.unwrap_or_else(|reason| reason)));
        }
        let mut winner = entrants[leader].setup.clone();
        if let Some(combined) = self.combined(&entrants, &entrants[leader]) {
            let mut again = [baseline.setup.clone(), winner.clone(), combined].map(Entrant::new);
            search.race("together", &mut again)?;
            let verdict = again[2].beats(&again[0], &again[1]);
            if verdict.is_ok() {
                (leader, winner) = (rows.len(), again[2].setup.clone());
            }
            rows.push(search.row(&again[2], &again[0], verdict.unwrap_or_else(|reason| reason)));
        }
        let mut results = Results::new("tune", rows);
        let cases = format!("On {} of {} cases", search.cases.len(), self.cases.0.len());
        results.conclusion = Some(match leader {
            0 => format!("{cases}, no candidate beats the baseline."),
            _ => format!("{cases}, the winner is `{}`.", winner.label()),
        });
        results.winner = (leader > 0).then(|| results.rows[leader].id.clone());
        Ok((results, (leader > 0).then(|| winner.text())))
    }

    /// The leader with every other change that beat the user's own config, if there is any.
    fn combined(&self, entrants: &[Entrant], leader: &Entrant) -> Option<Setup> {
        let unchanged = entrants.iter().find(|entrant| entrant.setup.changes.is_empty())?;
        let is_on_own_engine =
            |entrant: &&Entrant| entrant.setup.text_of("runtime") == self.setup.text_of("runtime");
        let mut combined = Some(leader)
            .filter(is_on_own_engine)
            .filter(|leader| !std::ptr::eq(*leader, &entrants[0]))?
            .setup
            .clone();
        for gain in entrants[1..]
            .iter()
            .filter(is_on_own_engine)
            .filter(|gain| gain.beats(&entrants[0], unchanged).is_ok())
        {
            if gain
                .setup
                .changes
                .iter()
                .all(|change| combined.changes.iter().all(|made| made.key != change.key))
            {
                combined = combined.with(gain.setup.changes.clone());
            }
        }
        (combined.changes != leader.setup.changes).then_some(combined)
    }
}

impl Search<'_> {
    fn turn(
        &mut self,
        key: (&str, usize, usize),
        setup: &Setup,
        cases: &[Case],
    ) -> Result<Turn<Pass>, BenchError> {
        let key = (key, setup.for_trial(), crate::digest(&cases));
        let turn = self.journal.remember(&key, || serve_cases(self.host, setup, cases, None))?;
        self.seconds_left -= turn.seconds;
        Ok(turn)
    }

    /// Times the baseline on a few cases. Shortens the workload, and then gives how many entrants there is time for.
    fn fit_budget(&mut self, entrants: &[Entrant]) -> Result<usize, BenchError> {
        eprintln!("timing the baseline");
        let (all, failed) =
            (self.cases, |problem| BenchError::Server { name: "the baseline".into(), problem });
        let pilot = self.turn(("pilot", 0, 0), &entrants[0].setup, &all[..PILOT_CASES.min(all.len())])?;
        let pass = pilot.result.map_err(failed)?;
        if let Some(error) =
            pass.samples.iter().map(|sample| sample.error.clone()).collect::<Option<Vec<_>>>()
        {
            return Err(failed(format!("it answered no case: {}", error[0])));
        }
        let each = |cases: usize| {
            ROUNDS as f64 * (pilot.seconds - pass.seconds)
                + pass.seconds * cases.max(ROUNDS) as f64 / pass.samples.len() as f64
        };
        let fits = |entrants: usize, cases: usize| {
            entrants as f64 * each(cases) <= PLANNED_SHARE * self.seconds_left
        };
        let fewest = FEWEST_CASES.min(all.len());
        let cases = (fewest..=all.len()).rfind(|&cases| fits(entrants.len(), cases)).unwrap_or(fewest);
        let affordable = (2..=entrants.len()).rfind(|&entrants| fits(entrants, cases)).unwrap_or(2);
        self.cases = &all[..cases];
        Ok(affordable.min(entrants.len()))
    }

    /// In each round all get the same share of the cases, and another goes first.
    fn race(&mut self, stage: &str, entrants: &mut [Entrant]) -> Result<(), BenchError> {
        let (all, count) = (self.cases, entrants.len());
        for round in 0..ROUNDS {
            let share = if all.len() < ROUNDS {
                all
            } else {
                &all[round * all.len() / ROUNDS..(round + 1) * all.len() / ROUNDS]
            };
            for index in (0..count).map(|place| (place + round * count.div_ceil(ROUNDS)) % count) {
                if self.seconds_left > 0.0 && !entrants[index].has_failed() {
                    let (setup, minutes) = (&entrants[index].setup, self.seconds_left / 60.0);
                    eprintln!(
                        "round {} of {ROUNDS}, {minutes:.1} minutes left: {}",
                        round + 1,
                        setup.label()
                    );
                    let turn = self.turn((stage, round, index), setup, share)?;
                    entrants[index].turns.push(turn);
                }
            }
        }
        Ok(())
    }

    fn row(&self, entrant: &Entrant, baseline: &Entrant, verdict: String) -> Row {
        let Entrant { setup, turns } = entrant;
        let limit = ["--limit".into(), self.cases.len().to_string()];
        let words =
            [&["serving".into()], &setup.arguments()[..], &self.tuning.workload_arguments, &limit].concat();
        let mut row =
            serving::row(crate::digest(&(setup.for_trial(), self.cases)), setup.label(), words, turns);
        if let Some(SpeedUp { mean, deviation, .. }) = SpeedUp::of(&entrant.passes(), &baseline.passes()) {
            row.figures.insert(0, Figure { deviation: Some(deviation), ..Figure::new("speed_up", mean) });
        }
        Row { verdict: Some(verdict), ..row }
    }
}

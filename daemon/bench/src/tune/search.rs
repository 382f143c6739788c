//! Spends a budget of time on turns.

use super::entrant::Entrant;
use super::verdict::ROUNDS;
use crate::cases::Case;
use crate::cases::client::Pass;
use crate::results::journal::Journal;
use crate::trial::{Turn, serve_cases};
use crate::{BenchError, Host, Setup};

const PILOT_CASES: usize = 3;
/// With fewer, a category has too few cases to show a loss, and so candidates are dropped instead.
const FEWEST_CASES: usize = 25;
/// The baseline, the leader and the gains together race again at the end.
const FINALISTS: usize = 3;

pub(super) struct Search<'a> {
    pub host: &'a dyn Host,
    pub journal: &'a mut Journal,
    pub cases: &'a [Case],
    /// Counted by turns, so that a run that was interrupted goes on as it would have.
    pub seconds_left: f64,
}

impl Search<'_> {
    fn turn(
        &mut self,
        key: (&str, usize, usize),
        setup: &Setup,
        cases: &[Case],
        check: fn(Pass) -> Result<Pass, String>,
    ) -> Result<Turn<Pass>, BenchError> {
        let key = (key, setup.for_trial(), setup.stamps(), crate::digest(&cases));
        let turn = self.journal.remember(&key, || {
            let turn = serve_cases(self.host, setup, cases, None);
            Turn { result: turn.result.and_then(check), ..turn }
        })?;
        self.seconds_left -= turn.seconds;
        Ok(turn)
    }

    /// Times the baseline on a few cases. Shortens the workload, and gives how many entrants there is time for.
    pub(super) fn fit_budget(&mut self, entrants: &[Entrant]) -> Result<usize, BenchError> {
        eprintln!("timing the baseline");
        let few = &self.cases[..PILOT_CASES.min(self.cases.len())];
        let pilot = self.turn(("pilot", 0, 0), &entrants[0].setup, few, Pass::if_any_answered)?;
        let pass = pilot.result.map_err(baseline_failed)?;
        let (starts, each_case) =
            (ROUNDS as f64 * (pilot.seconds - pass.seconds), pass.seconds / few.len() as f64);
        let places = |cases: usize| self.seconds_left / (starts + each_case * cases.max(ROUNDS) as f64);
        let (cases, entrants) = affordable(self.cases.len(), entrants.len(), places);
        self.cases = &self.cases[..cases];
        Ok(entrants)
    }

    /// In each round all get the same share of the cases, and another goes first. The first is the baseline.
    pub(super) fn race(&mut self, stage: &str, entrants: &mut [Entrant]) -> Result<(), BenchError> {
        let (all, count) = (self.cases, entrants.len());
        for round in 0..ROUNDS {
            let share = if all.len() < ROUNDS {
                all
            } else {
                &all[round * all.len() / ROUNDS..(round + 1) * all.len() / ROUNDS]
            };
            for index in (0..count).map(|place| (place + round * count.div_ceil(ROUNDS)) % count) {
                if self.seconds_left > 0.0 && entrants[index].failure().is_none() {
                    let (setup, minutes) = (&entrants[index].setup, self.seconds_left / 60.0);
                    eprintln!(
                        "round {} of {ROUNDS}, {minutes:.1} minutes left: {}",
                        round + 1,
                        setup.label()
                    );
                    let turn = self.turn((stage, round, index), setup, share, Ok)?;
                    entrants[index].turns.push(turn);
                }
            }
        }
        entrants[0].failure().cloned().map_or(Ok(()), |problem| Err(baseline_failed(problem)))
    }
}

fn baseline_failed(problem: String) -> BenchError {
    BenchError::Server { name: "the baseline".into(), problem }
}

/// How many cases and entrants to take. `places` gives how many could race on a number of cases.
fn affordable(cases: usize, entrants: usize, places: impl Fn(usize) -> f64) -> (usize, usize) {
    let fits = |entrants: usize, cases| entrants as f64 <= places(cases);
    let fewest = FEWEST_CASES.min(cases);
    // No candidate is dropped to make time for the final, which runs only if several of them gain.
    let cases = (fewest..=cases).rfind(|&cases| fits(entrants + FINALISTS, cases)).unwrap_or(fewest);
    (cases, (2..=entrants).rfind(|&entrants| fits(entrants, cases)).unwrap_or(entrants.min(2)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_short_budget_drops_cases_first_then_the_final_and_then_candidates() {
        let with = |seconds: f64| affordable(60, 7, |cases| seconds / cases as f64);
        assert_eq!(
            [600.0, 400.0, 175.0, 125.0, 1.0].map(with),
            [(60, 7), (40, 7), (25, 7), (25, 5), (25, 2)]
        );
    }
}

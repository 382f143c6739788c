//! A config in a race, and whether it beats another.

use super::verdict::{FEWEST_ROUNDS, SpeedUp, regressions};
use crate::Setup;
use crate::cases::client::Pass;
use crate::trial::Turn;

pub(super) struct Entrant {
    pub setup: Setup,
    pub turns: Vec<Turn<Pass>>,
}

impl Entrant {
    pub(super) fn new(setup: Setup) -> Self {
        Self { setup, turns: Vec::new() }
    }

    pub(super) fn passes(&self) -> Vec<&Pass> {
        self.turns.iter().filter_map(|turn| turn.result.as_ref().ok()).collect()
    }

    pub(super) fn failure(&self) -> Option<&String> {
        self.turns.iter().find_map(|turn| turn.result.as_ref().err())
    }

    /// Both `Ok` and `Err` hold the reason.
    pub(super) fn beats(&self, baseline: &Self, leader: &Self) -> Result<String, String> {
        let against_baseline = self.beats_one(baseline, "the baseline")?;
        let reason = match std::ptr::eq(baseline, leader) {
            true => against_baseline,
            false => self.beats_one(leader, &format!("`{}`", leader.setup.label()))?,
        };
        Ok(format!("{reason}, and no category is worse"))
    }

    fn beats_one(&self, rival: &Self, name: &str) -> Result<String, String> {
        let (own, others) = (self.passes(), rival.passes());
        match (SpeedUp::of(&own, &others), regressions(&own, &others)) {
            _ if self.failure().is_some() => Err("failed".into()),
            (Some(speed_up), Some(losses)) => {
                Err(format!("vetoed at {:.2} times the speed of {name}: {losses}", speed_up.mean))
            }
            (None, Some(losses)) => Err(format!("vetoed against {name}: {losses}")),
            (None, None) => Err(format!("not judged: it had fewer than {FEWEST_ROUNDS} rounds")),
            (Some(speed_up), None) if speed_up.is_real() => Ok(speed_up.describe(name)),
            (Some(speed_up), None) => Err(speed_up.describe(name)),
        }
    }
}

/// The leader with every other change that beat the user's own config on its engine, if there is any.
pub(super) fn combined(baseline: &Entrant, candidates: &[Entrant], leader: &Entrant) -> Option<Setup> {
    let unchanged = candidates.iter().find(|entrant| entrant.setup.changes.is_empty())?;
    let is_on_own_engine =
        |entrant: &&Entrant| entrant.setup.text_of("runtime") == unchanged.setup.text_of("runtime");
    let is_candidate = |entrant: &&Entrant| !std::ptr::eq(*entrant, baseline);
    let mut combined = Some(leader).filter(is_on_own_engine).filter(is_candidate)?.setup.clone();
    for gain in
        candidates.iter().filter(is_on_own_engine).filter(|gain| gain.beats(baseline, unchanged).is_ok())
    {
        let changes = &gain.setup.changes;
        if changes.iter().all(|change| combined.changes.iter().all(|made| made.key != change.key)) {
            combined = combined.with(changes.clone());
        }
    }
    (combined.changes != leader.setup.changes).then_some(combined)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Setting;
    use crate::cases::client::Sample;

    fn entrant(settings: &str, total: f64, is_right: bool) -> Entrant {
        let sample =
            Sample { category: "calls".into(), total, is_right: Some(is_right), ..Sample::default() };
        let result = Ok(Pass { seconds: total, clients: 1, samples: vec![sample] });
        let setup = Setup::read(None, Some("a/b")).unwrap().with(Setting::list(settings).unwrap());
        Entrant { setup, turns: vec![Turn { seconds: total, runtime: String::new(), result }; 3] }
    }

    #[test]
    fn gains_are_combined_unless_vetoed_or_of_the_same_key() {
        let baseline = entrant("kernels=off", 10.0, true);
        let candidates = [
            entrant("", 8.0, true),
            entrant("speculation=ngram", 4.0, true),
            entrant("speculation=mtp", 5.0, true),
            entrant("kv_cache=q4_0", 3.0, false),
            entrant("kv_cache=q8_0", 7.0, true),
            entrant("batch_tokens=128", 9.0, true),
        ];
        let together = combined(&baseline, &candidates, &candidates[1]).unwrap();
        assert_eq!(together.label(), "speculation=ngram kv_cache=q8_0");
        assert!(combined(&baseline, &candidates, &baseline).is_none());
    }
}

//! Groups a graph's tasks into as few steps as their memory allows, since each step ends in a barrier.
//!
//! It goes by addresses, not by edges: the allocator reuses a tensor's memory once its last reader has run.

use std::ops::Range;

/// A task is never moved further forward than this, which bounds the search and keeps its data in cache.
const FURTHEST_MOVE: usize = 6;

#[derive(Clone, Debug, Default)]
pub(crate) struct Access {
    pub reads: Vec<Range<usize>>,
    pub writes: Vec<Range<usize>>,
}

pub(crate) fn overlap(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start < b.end && b.start < a.end
}

impl Access {
    /// Whether the order of the two matters.
    pub(crate) fn conflicts(&self, other: &Self) -> bool {
        let disturbs = |writer: &Self, other: &Self| {
            writer
                .writes
                .iter()
                .any(|written| other.reads.iter().chain(&other.writes).any(|span| overlap(written, span)))
        };
        disturbs(self, other) || disturbs(other, self)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mode {
    /// So small that one thread does it sooner than all can meet at a barrier.
    Serial,
    /// Every thread does a share, and none waits for another.
    Parallel,
    /// llama.cpp's, on all the threads and with barriers of its own.
    Alone,
}

/// Gives each step's tasks, by index. In a step, the serial tasks run in order, and all others are independent.
pub(super) fn steps(tasks: &[(Mode, Access)]) -> Vec<Vec<usize>> {
    let mut steps: Vec<Vec<usize>> = Vec::new();
    for (index, (mode, access)) in tasks.iter().enumerate() {
        let mut earliest = None;
        for (place, step) in
            steps.iter().enumerate().rev().take(FURTHEST_MOVE).filter(|_| *mode != Mode::Alone)
        {
            let mut conflicts = step.iter().filter(|&&other| tasks[other].1.conflicts(access)).peekable();
            let is_last_chance = conflicts.peek().is_some();
            let can_follow = conflicts.all(|&other| *mode == Mode::Serial && tasks[other].0 == Mode::Serial);
            if can_follow && tasks[step[0]].0 != Mode::Alone {
                earliest = Some(place);
            }
            if is_last_chance {
                break;
            }
        }
        match earliest {
            Some(place) => steps[place].push(index),
            None => steps.push(vec![index]),
        }
    }
    steps
}

#[cfg(test)]
mod tests {
    use super::Mode::*;
    use super::*;

    fn task(mode: Mode, reads: &[usize], writes: usize) -> (Mode, Access) {
        let span = |&at: &usize| at * 10..at * 10 + 10;
        (mode, Access { reads: reads.iter().map(span).collect(), writes: vec![span(&writes)] })
    }

    #[test]
    fn small_tasks_chain_and_independent_ones_share_a_step() {
        let tasks = [
            task(Serial, &[0], 1),
            task(Serial, &[1], 1),
            task(Parallel, &[1], 2),
            task(Serial, &[2], 3),
            task(Parallel, &[1], 4),
            // It reuses the memory that task 3 reads, so it cannot move up beside the other two.
            task(Parallel, &[1], 2),
            task(Alone, &[0], 9),
        ];
        assert_eq!(steps(&tasks), [vec![0, 1], vec![2, 4], vec![3], vec![5], vec![6]]);
    }

    #[test]
    fn tasks_that_conflict_always_keep_their_order() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let mut random = || {
                task(
                    [Serial, Serial, Parallel, Alone][rng.usize(..4)],
                    &[rng.usize(..12), rng.usize(..12)],
                    rng.usize(..12),
                )
            };
            let tasks: Vec<_> = (0..40).map(|_| random()).collect();
            let steps = steps(&tasks);
            assert_eq!(steps.concat().len(), tasks.len());
            let step_of = |task| steps.iter().position(|step| step.contains(&task)).unwrap();
            for (later, earlier) in (0..40).flat_map(|later| (0..later).map(move |earlier| (later, earlier)))
            {
                let modes = [tasks[earlier].0, tasks[later].0];
                assert!(!modes.contains(&Alone) || step_of(earlier) != step_of(later));
                if tasks[earlier].1.conflicts(&tasks[later].1) {
                    assert!(
                        step_of(earlier) < step_of(later)
                            || (step_of(earlier) == step_of(later) && modes == [Serial; 2])
                    );
                }
            }
        }
    }
}

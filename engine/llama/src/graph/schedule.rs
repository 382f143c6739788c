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
    /// Whether it writes anything that the other reads or writes.
    fn disturbs(&self, other: &Self) -> bool {
        self.writes
            .iter()
            .any(|written| other.reads.iter().chain(&other.writes).any(|span| overlap(written, span)))
    }

    /// Whether the order of the two matters.
    pub(crate) fn conflicts(&self, other: &Self) -> bool {
        self.disturbs(other) || other.disturbs(self)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mode {
    /// So small that each thread does all of it, into a copy of its own, sooner than all can meet at a barrier.
    Everywhere,
    /// Every thread does a share, and none waits for another.
    Divided,
    /// llama.cpp's, on all the threads and with barriers of its own.
    Alone,
}

/// Gives each step's tasks, by index. Those that run everywhere come first, in order, and the others may read their results.
pub(crate) fn steps(tasks: &[(Mode, Access)]) -> Vec<Vec<usize>> {
    let mut steps: Vec<Vec<usize>> = Vec::new();
    for (index, (mode, access)) in tasks.iter().enumerate() {
        let mut earliest = None;
        for (place, step) in
            steps.iter().enumerate().rev().take(FURTHEST_MOVE).filter(|_| *mode != Mode::Alone)
        {
            let mut conflicts = step.iter().filter(|&&other| tasks[other].1.conflicts(access)).peekable();
            let is_last_chance = conflicts.peek().is_some();
            // A thread that is ahead must not write what another has yet to read.
            let can_follow = conflicts.all(|&other| {
                tasks[other].0 == Mode::Everywhere
                    && (*mode == Mode::Everywhere || !access.disturbs(&tasks[other].1))
            });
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
    fn small_tasks_need_no_barrier_and_independent_ones_share_a_step() {
        let tasks = [
            task(Everywhere, &[0], 1),
            task(Everywhere, &[1], 1),
            task(Divided, &[1], 2),
            task(Everywhere, &[2], 3),
            task(Divided, &[1], 4),
            // It reuses the memory that task 3 reads, so it cannot move up beside it.
            task(Divided, &[1], 2),
            task(Alone, &[0], 9),
        ];
        assert_eq!(steps(&tasks), [vec![0, 1, 2, 4], vec![3], vec![5], vec![6]]);
    }

    #[test]
    fn tasks_that_conflict_always_keep_their_order() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let mut random = || {
                task(
                    [Everywhere, Everywhere, Divided, Alone][rng.usize(..4)],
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
                    let only_reads_it = !tasks[later].1.disturbs(&tasks[earlier].1);
                    let may_share =
                        modes == [Everywhere; 2] || (modes == [Everywhere, Divided] && only_reads_it);
                    assert!(step_of(earlier) < step_of(later) + usize::from(may_share));
                }
            }
        }
    }
}

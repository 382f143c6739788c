//! A router's choice of experts.

use std::cell::Cell;

/// The most that [`top_k`] can choose.
pub const MOST_CHOSEN: usize = 32;

/// Fills `chosen` with the indexes of the largest scores, the largest first. Of equal ones the earliest wins.
pub fn top_k(scores: &[f32], chosen: &[Cell<i32>]) {
    assert!(!chosen.is_empty() && chosen.len() <= scores.len());
    // A score in the high half and its index in the low half, so that one comparison settles ties and NaNs too.
    let best = &mut [i64::MIN; MOST_CHOSEN][..chosen.len()];
    for (index, score) in (0..=u32::MAX).zip(scores) {
        let bits = score.to_bits().cast_signed();
        let ordered = bits ^ ((bits >> 31) & i32::MAX);
        let mut entry = (i64::from(ordered) << 32) | i64::from(!index);
        if entry > best[best.len() - 1] {
            best.iter_mut().for_each(|held| (*held, entry) = (entry.max(*held), entry.min(*held)));
        }
    }
    for (cell, entry) in chosen.iter().zip(best) {
        cell.set(i32::try_from(!*entry & 0xffff_ffff).expect("a row's index fits"));
    }
}

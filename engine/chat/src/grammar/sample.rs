//! A random reply that a recognizer accepts, to try a grammar without a model.

use std::collections::BTreeMap;

use fastrand::Rng;

use super::{Recognizer, State};

const MOST_BYTES: usize = 20_000;

impl Recognizer {
    /// `None` if it comes to where nothing can follow, or does not end.
    ///
    /// One thread leads, and each of its ways on is as likely as another however many bytes take it: by bytes
    /// alone, free text would never end.
    pub(crate) fn sample(&mut self, start: &State, rng: &mut Rng) -> Option<Vec<u8>> {
        let (mut text, mut state, mut leader) = (Vec::new(), start.clone(), start.clone());
        while text.len() < MOST_BYTES {
            let mut ways = BTreeMap::<_, Vec<_>>::new();
            for byte in 0..=u8::MAX {
                for thread in self.after(&leader, byte).into_iter().flat_map(|after| after.threads) {
                    ways.entry(thread.rest).or_default().push((byte, thread));
                }
            }
            if (ways.is_empty() || rng.u8(..4) == 0) && self.can_end(&state) {
                return Some(text);
            }
            let Some((byte, thread)) = rng.choice(ways.into_values()).and_then(|way| rng.choice(way)) else {
                if leader.threads == state.threads {
                    return None;
                }
                leader = state.clone();
                continue;
            };
            leader = match self.after(&state, byte) {
                Some(after) => {
                    text.push(byte);
                    state = after;
                    State { threads: vec![thread], ..leader }
                }
                None => state.clone(),
            };
        }
        None
    }
}

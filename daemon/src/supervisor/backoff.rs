//! How long to wait before a restart.

use std::time::Duration;

const FIRST: Duration = Duration::from_millis(250);
const LONGEST: Duration = Duration::from_secs(30);
/// A worker that served this long, or answered a request, was not in a crash loop.
const HEALTHY: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Backoff {
    last: Duration,
}

impl Backoff {
    pub fn after_serving(&mut self, served: Duration, has_answered: bool) -> Duration {
        self.last =
            if has_answered || served >= HEALTHY { FIRST } else { (self.last * 2).clamp(FIRST, LONGEST) };
        self.last
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_delay_doubles_up_to_a_limit_and_a_healthy_run_resets_it() {
        let mut backoff = Backoff::default();
        let delays: Vec<_> =
            (0..9).map(|_| backoff.after_serving(Duration::from_secs(1), false).as_millis()).collect();
        assert_eq!(delays, [250, 500, 1000, 2000, 4000, 8000, 16000, 30000, 30000]);
        assert_eq!(backoff.after_serving(HEALTHY, false), FIRST);
        assert_eq!(backoff.after_serving(Duration::ZERO, true), FIRST);
    }
}

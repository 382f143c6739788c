use super::*;

/// Replica 0 holds conversation 1's 2,000 tokens, which take about 22 s cold. It runs ticket 2 for `busy_seconds`.
fn with_warm_replica_busy(busy_seconds: usize, limits: Limits) -> Bench {
    let mut bench = Bench::taught(2, limits);
    bench.send(tenant(0), work(1, 2000, 1));
    let cache = CacheReport { gained: prefixes(1, 2000), ..CacheReport::default() };
    bench.on(Ended(1, Report { cache: Some(cache), ..Report::default() }));
    assert_eq!(bench.send(tenant(0), lasting(busy_seconds)), [Start { ticket: 2, replica: 0 }]);
    bench
}

#[test]
fn the_widest_idle_replica_goes_first_and_a_silent_one_waits_until_it_answers() {
    let mut bench = Bench::new(0, LIMITS);
    for threads in [20, 4, 18] {
        let replica = bench.add_replica(threads);
        bench.on(WorkerReady(replica));
    }
    bench.on(Probed(0));
    for (ticket, replica) in [(1, 2), (2, 1)] {
        assert_eq!(bench.send(tenant(0), lasting(1)), [Start { ticket, replica }]);
    }
    assert_eq!(bench.send(tenant(0), lasting(1)), []);
    assert_eq!(bench.on(ProbeEnded(0)), [Start { ticket: 3, replica: 0 }]);
}

#[test]
fn a_request_waits_for_its_prefix_only_if_that_beats_a_cold_start() {
    let mut bench = with_warm_replica_busy(5, LIMITS);
    assert_eq!(bench.send(tenant(0), work(1, 2050, 1)), []);
    assert_eq!(bench.send(tenant(0), work(2, 2050, 1)), [Start { ticket: 4, replica: 1 }]);
    assert_eq!(bench.after(5).end(2), [Start { ticket: 3, replica: 0 }]);

    let on_disk = Work { tokens_on_disk: 2000, ..work(1, 2050, 1) };
    for (busy_seconds, places, work) in
        [(60, 64, work(1, 2050, 1)), (5, 0, work(1, 2050, 1)), (5, 64, on_disk)]
    {
        let mut bench = with_warm_replica_busy(busy_seconds, Limits { places, ..LIMITS });
        assert_eq!(bench.send(tenant(0), work), [Start { ticket: 3, replica: 1 }]);
    }
}

#[test]
fn it_waits_for_no_longer_than_it_stood_to_save() {
    let mut bench = with_warm_replica_busy(5, LIMITS);
    bench.send(tenant(0), work(1, 2050, 1));
    let patience = bench.scheduler.alarm().unwrap() - bench.now;
    assert!((19..23).contains(&patience.as_secs()), "{patience:?}");
    bench.now += patience;
    assert_eq!(bench.on(Alarm), [Start { ticket: 3, replica: 1 }]);
}

#[test]
fn a_line_for_the_warm_replica_spills_to_the_cold_one() {
    let mut bench = with_warm_replica_busy(5, LIMITS);
    let decisions = [(); 3].map(|()| bench.send(tenant(0), work(1, 2050, 100)));
    assert_eq!(decisions, [vec![], vec![], vec![Start { ticket: 5, replica: 1 }]]);
}

#[test]
fn a_prefix_is_forgotten_when_it_is_evicted_or_its_worker_exits() {
    let lost = CacheReport { lost: prefixes(1, 2000), ..CacheReport::default() };
    let evict = vec![Ended(2, Report { cache: Some(lost), ..Report::default() })];
    for events in [evict, vec![WorkerExited(0), Broke { ticket: 2, again: false }, WorkerReady(0)]] {
        let mut bench = with_warm_replica_busy(5, LIMITS);
        events.into_iter().for_each(|event| drop(bench.on(event)));
        assert_eq!(bench.send(tenant(0), lasting(5)), [Start { ticket: 3, replica: 0 }]);
        assert_eq!(bench.send(tenant(0), work(1, 2050, 1)), [Start { ticket: 4, replica: 1 }]);
    }
}

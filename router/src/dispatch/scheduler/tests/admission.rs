use super::*;

#[test]
fn requests_that_are_being_checked_take_places_too() {
    let mut bench = Bench::new(1, Limits { places: 1, ..LIMITS });
    assert_eq!([bench.come(tenant(0), 1), bench.come(tenant(0), 1)].concat(), []);
    assert_eq!(bench.on(Checked(2, lasting(1))), [Start { ticket: 2, replica: 0 }]);
    assert_eq!(refusals(&bench.come(tenant(0), 1)), [(3, Refusal::QueueFull)]);
    bench.end(1);
    assert_eq!(bench.come(tenant(0), 1), []);
}

#[test]
fn the_queue_is_bounded_in_bytes_but_takes_one_request_of_any_size() {
    let mut bench = Bench::new(1, Limits { bytes: 100, ..LIMITS });
    assert_eq!(bench.come(tenant(0), 500), []);
    bench.on(Checked(1, lasting(1)));
    assert_eq!([bench.come(tenant(0), 60), bench.come(tenant(0), 40)].concat(), []);
    assert_eq!(refusals(&bench.come(tenant(0), 1)), [(4, Refusal::QueueFull)]);
}

#[test]
fn what_cannot_start_in_time_is_refused_at_once_and_is_taken_after_the_wait_that_it_was_told() {
    let mut bench = Bench::taught(2, Limits { max_wait: Duration::from_secs(50), ..LIMITS });
    // They would start after about 0, 0, 20, 20, 40 and 40 seconds.
    for _ in 0..6 {
        assert_eq!(refusals(&bench.send(tenant(0), lasting(24))), []);
    }
    let [Refuse { ticket: 7, why: Refusal::WouldWait(wait), retry_after }] = bench.come(tenant(0), 1)[..]
    else {
        panic!("it was let in")
    };
    assert!((56..62).contains(&wait.as_secs()), "{wait:?}");
    assert_eq!(refusals(&bench.after(retry_after.as_secs()).come(tenant(0), 1)).len(), 1);
    assert_eq!(bench.after(1).send(tenant(0), lasting(1)), []);
}

#[test]
fn a_burst_that_was_let_in_together_is_judged_again_once_its_sizes_are_known() {
    let mut bench = Bench::taught(1, Limits { max_wait: Duration::from_secs(50), ..LIMITS });
    assert_eq!([bench.come(tenant(0), 1), bench.come(tenant(0), 1)].concat(), []);
    bench.on(Checked(1, work(1, 8000, 1)));
    assert!(matches!(refusals(&bench.on(Checked(2, lasting(1))))[..], [(2, Refusal::WouldWait(_))]));
}

#[test]
fn a_cached_prompt_ahead_is_no_reason_to_refuse_and_neither_is_a_guess() {
    let limits = Limits { max_wait: Duration::from_secs(50), ..LIMITS };
    let on_disk = Work { tokens_on_disk: 7990, ..work(1, 8000, 1) };
    for (mut bench, ahead) in
        [(Bench::taught(1, limits), on_disk), (Bench::new(1, limits), work(1, 8000, 8000))]
    {
        bench.send(tenant(0), ahead);
        assert_eq!(bench.send(tenant(0), lasting(1)), []);
    }
}

#[test]
fn one_long_request_ahead_does_not_block_both_replicas() {
    let mut bench = Bench::taught(2, LIMITS);
    for seconds in [1, 1, 5000, 1] {
        assert_eq!(refusals(&bench.send(tenant(0), lasting(seconds))), []);
    }
}

#[test]
fn the_pace_follows_a_replica_that_has_slowed() {
    let mut bench = Bench::taught(1, LIMITS);
    for ticket in 1..=3 {
        bench.send(tenant(0), lasting(1));
        bench.on(Ended(ticket, report(1, 0.1, 100, 100.0)));
    }
    bench.send(tenant(0), work(0, 1, 100));
    let wait = bench.scheduler.wait_of(0, None, bench.now).whole;
    assert!((95..=100).contains(&wait.as_secs()), "{wait:?}");
}

#[test]
fn a_wait_that_was_misjudged_ends_at_the_limit() {
    let mut bench = Bench::taught(1, LIMITS);
    bench.send(tenant(0), lasting(1));
    bench.send(tenant(0), lasting(1));
    assert_eq!(bench.scheduler.alarm(), Some(bench.now + LIMITS.max_wait));
    assert_eq!(bench.after(299).on(Alarm), []);
    assert_eq!(refusals(&bench.after(1).on(Alarm)), [(2, Refusal::WaitedTooLong)]);
    assert_eq!(bench.scheduler.alarm(), None);
}

#[test]
fn a_speed_that_took_an_idle_replicas_help_is_not_promised_to_a_queue() {
    let refused_of_six = |help: Duration| {
        let mut bench = Bench::new(2, Limits { max_wait: Duration::from_secs(30), ..LIMITS });
        bench.send(tenant(0), lasting(1));
        bench.on(Ended(
            1,
            Report { help: Help { prefill: help, decode: help }, ..report(1000, 5.0, 100, 4.5) },
        ));
        (0..6).map(|_| refusals(&bench.send(tenant(0), lasting(24))).len()).sum::<usize>()
    };
    assert_eq!([Duration::ZERO, Duration::from_secs(5)].map(refused_of_six), [0, 2]);
}

#[test]
fn a_full_queue_tells_a_request_how_long_all_that_waits_will_take() {
    let mut bench = Bench::taught(1, Limits { places: 2, ..LIMITS });
    (0..3).for_each(|_| assert_eq!(refusals(&bench.send(tenant(0), lasting(24))), []));
    let [Refuse { why: Refusal::QueueFull, retry_after, .. }] = bench.come(tenant(0), 1)[..] else {
        panic!("it was let in")
    };
    assert!((56..62).contains(&retry_after.as_secs()), "{retry_after:?}");
}

use std::collections::VecDeque;

use super::*;

const BACKGROUND: Tenant = Tenant { id: 9, weight: 1.0, is_background: true, places: None };

/// The share of one replica's time that each gets, if it always has `backlog` requests of `seconds` open.
fn shares<const N: usize>(tenants: [(Tenant, u64, usize); N]) -> [f64; N] {
    let (mut bench, mut owners, mut used) = (Bench::new(1, LIMITS), HashMap::new(), [0.0; N]);
    let mut to_send: VecDeque<_> = (0..N).flat_map(|at| std::iter::repeat_n(at, tenants[at].2)).collect();
    let (mut decisions, mut running) = (Vec::new(), None);
    for _ in 0..2000 {
        while let Some(at) = to_send.pop_front() {
            decisions.extend(bench.send(tenants[at].0, lasting(1)));
            owners.insert(bench.last_ticket, at);
        }
        for decision in std::mem::take(&mut decisions) {
            match decision {
                Start { ticket, .. } => running = Some(ticket),
                Refuse { ticket, .. } => to_send.push_back(owners[&ticket]),
                _ => unreachable!(),
            }
        }
        let ticket = running.take().expect("the replica never idles");
        let at = owners[&ticket];
        decisions = bench.after(tenants[at].1).end(ticket);
        used[at] += tenants[at].1 as f64;
        to_send.push_back(at);
    }
    used.map(|seconds| seconds / used.iter().sum::<f64>())
}

fn assert_near<const N: usize>(shares: [f64; N], expected: [f64; N]) {
    assert!(
        shares.iter().zip(expected).all(|(share, expected)| (share - expected).abs() < 0.02),
        "{shares:?}"
    );
}

#[test]
fn time_is_shared_by_weight_whatever_the_size_and_number_of_requests() {
    assert_near(shares([(tenant(1), 1, 3), (tenant(2), 10, 30)]), [0.5, 0.5]);
    assert_near(shares([(Tenant { weight: 3.0, ..tenant(1) }, 2, 3), (tenant(2), 1, 20)]), [0.75, 0.25]);
}

#[test]
fn background_work_gets_little_but_never_nothing() {
    assert_near(shares([(tenant(1), 2, 20), (BACKGROUND, 2, 30)]), [10.0 / 11.0, 1.0 / 11.0]);
    let [_, lone] = shares([(tenant(1), 2, 20), (BACKGROUND, 2, 1)]);
    assert!((0.01..0.02).contains(&lone), "one in each half of the wait limit, not {lone}");
}

#[test]
fn behind_a_flood_another_key_waits_only_for_those_that_run() {
    let mut bench = Bench::taught(2, Limits { places: 8, ..LIMITS });
    (0..10).for_each(|_| assert_eq!(refusals(&bench.send(tenant(1), lasting(50))), []));
    assert_eq!(refusals(&bench.send(tenant(1), lasting(1))), [(11, Refusal::QueueFull)]);
    assert_eq!(refusals(&bench.send(tenant(2), lasting(1))), [(10, Refusal::QueueFull)]);
    assert_eq!(bench.end(2), [Start { ticket: 12, replica: 1 }]);
}

#[test]
fn no_key_fills_the_queue_against_another_with_bytes_or_against_background_work() {
    let mut bench = Bench::new(1, Limits { places: 3, bytes: 100, ..LIMITS });
    bench.send(tenant(1), lasting(1));
    assert_eq!([bench.come(tenant(1), 50), bench.come(tenant(1), 50)].concat(), []);
    assert_eq!(refusals(&bench.come(tenant(2), 10)), [(3, Refusal::QueueFull)]);
    assert_eq!(bench.come(tenant(1), 1), []);
    assert_eq!(refusals(&bench.come(BACKGROUND, 1)), [(5, Refusal::QueueFull)]);
    // Nobody has more than it would.
    assert_eq!(refusals(&bench.come(tenant(2), 1)), [(7, Refusal::QueueFull)]);
}

#[test]
fn time_that_nobody_else_wanted_is_not_held_against_a_key() {
    let mut bench = Bench::new(2, LIMITS);
    bench.send(tenant(2), lasting(1));
    bench.send(Tenant { weight: 0.1, ..tenant(1) }, lasting(1));
    bench.after(1000).end(2);
    bench.send(tenant(2), lasting(1));
    bench.send(tenant(1), lasting(1));
    bench.send(tenant(2), lasting(1));
    assert_eq!(bench.after(1).end(1), [Start { ticket: 4, replica: 0 }]);
}

#[test]
fn ever_new_keys_do_not_starve_one_that_is_in_debt() {
    let mut bench = Bench::new(1, LIMITS);
    bench.send(tenant(1), lasting(1));
    bench.send(tenant(1), lasting(1));
    bench.send(tenant(2), lasting(1));
    let mut decisions = bench.after(20).end(1);
    for id in 3..100 {
        let [Start { ticket, .. }] = decisions[..] else { panic!("{decisions:?}") };
        if ticket == 2 {
            return;
        }
        bench.send(tenant(id), lasting(1));
        decisions = bench.after(1).end(ticket);
    }
    panic!("it never ran");
}

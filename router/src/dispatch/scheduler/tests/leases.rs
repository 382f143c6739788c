use super::*;

#[test]
fn a_cancelled_request_keeps_its_replica_until_the_worker_confirms() {
    let mut bench = Bench::new(1, LIMITS);
    assert_eq!(bench.send(tenant(0), lasting(1)), [Start { ticket: 1, replica: 0 }]);
    assert_eq!(bench.send(tenant(0), lasting(1)), []);
    assert_eq!(bench.on(Abandoned(1)), []);
    assert_eq!(bench.after(8).end(1), [Start { ticket: 2, replica: 0 }]);
}

#[test]
fn an_unconfirmed_stop_kills_the_worker_but_never_its_successor() {
    let mut bench = Bench::new(1, LIMITS);
    bench.send(tenant(0), lasting(1));
    bench.send(tenant(0), lasting(1));
    assert_eq!(bench.on(Broke { ticket: 1, again: false }), [order(0, Order::Kill)]);
    assert_eq!(bench.on(WorkerReady(0)), [Start { ticket: 2, replica: 0 }]);
    bench.on(WorkerExited(0));
    bench.on(WorkerReady(0));
    assert_eq!(bench.on(Broke { ticket: 2, again: false }), []);
    assert_eq!(bench.scheduler.state_of(0), ReplicaState::Idle);
}

#[test]
fn a_request_that_runs_again_keeps_its_turn() {
    let mut bench = Bench::new(2, LIMITS);
    (0..3).for_each(|_| drop(bench.send(tenant(0), lasting(1))));
    assert_eq!(bench.on(Broke { ticket: 1, again: true }), [order(0, Order::Kill)]);
    assert_eq!(bench.end(2), [Start { ticket: 1, replica: 1 }]);
}

#[test]
fn a_retiring_worker_finishes_its_request_and_gets_no_other() {
    let mut bench = Bench::new(1, LIMITS);
    bench.send(tenant(0), lasting(1));
    bench.send(tenant(0), lasting(1));
    assert_eq!(bench.on(Retire(0)), []);
    assert_eq!(bench.end(1), [order(0, Order::Retire)]);
    assert_eq!(bench.on(WorkerExited(0)), []);
    assert_eq!(bench.on(WorkerReady(0)), [Start { ticket: 2, replica: 0 }]);
}

#[test]
fn once_closed_nobody_waits() {
    let mut bench = Bench::new(1, LIMITS);
    bench.send(tenant(0), lasting(1));
    bench.send(tenant(0), lasting(1));
    assert_eq!(refusals(&bench.on(Closed)), [(2, Refusal::NoReplica)]);
    assert_eq!(refusals(&bench.on(Broke { ticket: 1, again: true })), [(1, Refusal::NoReplica)]);
}

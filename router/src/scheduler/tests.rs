use super::Decision::{Kill, Retired, Start};
use super::Event::*;
use super::*;

fn ready(replicas: usize, queue_places: usize, now: Instant) -> Scheduler {
    let mut scheduler = Scheduler::new(queue_places);
    for _ in 0..replicas {
        let replica = scheduler.add_replica(1);
        assert_eq!(scheduler.handle(WorkerReady(replica), now), None);
    }
    scheduler
}

#[test]
fn a_cancelled_request_keeps_its_replica_until_the_worker_confirms() {
    let now = Instant::now();
    let mut scheduler = ready(1, 1, now);
    assert_eq!(scheduler.handle(Arrived(1), now), Some(Start { ticket: 1, replica: 0 }));
    assert_eq!(scheduler.handle(Arrived(2), now), None);
    assert_eq!(scheduler.handle(Abandoned(1), now), None);
    assert!(!scheduler.has_room());
    assert_eq!(
        scheduler.handle(Ended(1), now + Duration::from_secs(8)),
        Some(Start { ticket: 2, replica: 0 })
    );
    assert_eq!(scheduler.time_to_next_place(), Duration::from_secs(8));
}

#[test]
fn requests_that_are_being_checked_take_places_too() {
    let now = Instant::now();
    let mut scheduler = ready(1, 1, now);
    for ticket in [1, 2] {
        assert!(scheduler.has_room());
        assert_eq!(scheduler.handle(Admitted(ticket), now), None);
    }
    assert_eq!(scheduler.handle(Arrived(2), now), Some(Start { ticket: 2, replica: 0 }));
    assert!(!scheduler.has_room());
    scheduler.handle(Ended(1), now);
    assert!(scheduler.has_room());
}

#[test]
fn an_unconfirmed_stop_kills_the_worker_but_never_its_successor() {
    let now = Instant::now();
    let mut scheduler = ready(1, 4, now);
    scheduler.handle(Arrived(1), now);
    assert_eq!(scheduler.handle(Broke(1), now), Some(Kill { replica: 0 }));
    assert_eq!(scheduler.handle(Arrived(2), now), None);
    assert_eq!(scheduler.handle(WorkerReady(0), now), Some(Start { ticket: 2, replica: 0 }));
    scheduler.handle(WorkerExited(0), now);
    scheduler.handle(WorkerReady(0), now);
    assert_eq!(scheduler.handle(Broke(2), now), None);
    assert_eq!(scheduler.replicas(), [ReplicaState::Idle]);
}

#[test]
fn the_widest_idle_replica_goes_first_and_a_silent_one_last() {
    let (now, mut scheduler) = (Instant::now(), Scheduler::new(0));
    for threads in [20, 4, 18] {
        let replica = scheduler.add_replica(threads);
        scheduler.handle(WorkerReady(replica), now);
    }
    scheduler.handle(Probed(0), now);
    for (ticket, replica) in [(1, 2), (2, 1), (3, 0)] {
        assert_eq!(scheduler.handle(Arrived(ticket), now), Some(Start { ticket, replica }));
    }
}

#[test]
fn a_retiring_worker_finishes_its_request_and_gets_no_other() {
    let now = Instant::now();
    let mut scheduler = ready(1, 4, now);
    scheduler.handle(Arrived(1), now);
    scheduler.handle(Arrived(2), now);
    assert_eq!(scheduler.handle(Retire(0), now), None);
    assert_eq!(scheduler.handle(Ended(1), now), Some(Retired { replica: 0 }));
    assert_eq!(scheduler.handle(WorkerExited(0), now), None);
    assert_eq!(scheduler.handle(WorkerReady(0), now), Some(Start { ticket: 2, replica: 0 }));
}

#[test]
fn under_random_events_no_replica_has_two_requests_and_none_idles_beside_a_queue() {
    let (now, mut rng) = (Instant::now(), fastrand::Rng::with_seed(1));
    let mut scheduler = ready(4, 5, now);
    // What really happens: who waits, whose request is still open, and what each live worker is computing.
    let (mut waiting, mut open) = (BTreeSet::new(), BTreeSet::new());
    let (mut computing, mut alive, mut starts) = ([None; 4], [true; 4], 0);
    for ticket in 0..100_000 {
        let replica = rng.usize(..4);
        let event = match (rng.u8(..20), rng.choice(open.iter().copied())) {
            (0..9, _) if scheduler.has_room() => Arrived(ticket),
            (9..11, Some(ticket)) if !waiting.contains(&ticket) => Abandoned(ticket),
            (11..16, Some(ticket)) => Ended(ticket),
            (16, Some(ticket)) if !waiting.contains(&ticket) => Broke(ticket),
            (17, _) if alive[replica] => WorkerExited(replica),
            (18.., _) if !alive[replica] => WorkerReady(replica),
            _ => continue,
        };
        match event {
            Arrived(ticket) => assert!(waiting.insert(ticket) && open.insert(ticket)),
            Ended(ticket) => {
                waiting.remove(&ticket);
                open.remove(&ticket);
                computing = computing.map(|running| running.filter(|&running| running != ticket));
            }
            Broke(ticket) => drop(open.remove(&ticket)),
            WorkerExited(replica) => (alive[replica], computing[replica]) = (false, None),
            WorkerReady(replica) => alive[replica] = true,
            Admitted(_) | Abandoned(_) | WorkerStarted(_) | Retire(_) | Probed(_) | ProbeEnded(_) => {}
        }
        match scheduler.handle(event, now) {
            Some(Start { ticket, replica }) => {
                assert_eq!(waiting.pop_first(), Some(ticket), "the oldest goes first");
                assert!(alive[replica] && computing[replica].replace(ticket).is_none());
                starts += 1;
            }
            Some(Kill { replica } | Retired { replica }) => {
                (alive[replica], computing[replica]) = (false, None)
            }
            None => {}
        }
        let some_replica_idles = (0..4).any(|replica| alive[replica] && computing[replica].is_none());
        assert!(waiting.len() <= 5 && scheduler.waiting() == waiting.len());
        assert!(waiting.is_empty() || !some_replica_idles);
    }
    assert!(starts > 5000, "only {starts} requests ran");
}

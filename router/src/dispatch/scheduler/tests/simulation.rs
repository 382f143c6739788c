//! A world of clients and workers that keeps its own books, and checks every decision against them.

use std::collections::BTreeMap;

use fastrand::Rng;

use super::*;

const MOST_REPLICAS: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Stage {
    Checking,
    Waiting {
        until: Instant,
    },
    Running {
        replica: usize,
    },
    /// Its worker has gone, and its task has yet to notice.
    Orphaned,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Worker {
    Gone,
    Loading,
    Serving { computing: Option<TicketId>, is_retiring: bool },
    Condemned,
}

struct World {
    bench: Bench,
    rng: Rng,
    open: BTreeMap<TicketId, Stage>,
    workers: Vec<Worker>,
    counts: BTreeMap<&'static str, u64>,
}

impl World {
    fn count(&mut self, what: &'static str) {
        *self.counts.entry(what).or_default() += 1;
    }

    fn finish(&mut self, ticket: TicketId) -> Stage {
        self.count("ended");
        self.open.remove(&ticket).expect("a request ends only once")
    }

    fn waiting(&self) -> Stage {
        Stage::Waiting { until: self.bench.now + self.bench.scheduler.limits.max_wait }
    }

    fn lose(&mut self, replica: usize, next: Worker) {
        if let Worker::Serving { computing: Some(ticket), .. } = self.workers[replica] {
            self.open.entry(ticket).and_modify(|stage| *stage = Stage::Orphaned);
        }
        self.workers[replica] = next;
    }

    fn tell(&mut self, event: Event) {
        self.count("events");
        for decision in self.bench.on(event) {
            match decision {
                Start { ticket, replica } => {
                    assert_eq!(
                        self.workers[replica],
                        Worker::Serving { computing: None, is_retiring: false }
                    );
                    self.workers[replica] = Worker::Serving { computing: Some(ticket), is_retiring: false };
                    let was = self.open.insert(ticket, Stage::Running { replica });
                    assert!(matches!(was, Some(Stage::Waiting { .. })), "{was:?}");
                    self.count("started");
                }
                Refuse { ticket, why, .. } => {
                    assert!(matches!(self.finish(ticket), Stage::Checking | Stage::Waiting { .. }));
                    self.count(match why {
                        Refusal::NoReplica => "no replica",
                        Refusal::QueueFull if ticket < self.bench.last_ticket => "evicted",
                        Refusal::QueueFull => "full",
                        Refusal::WouldWait(_) => "would wait",
                        Refusal::WaitedTooLong => "waited too long",
                    });
                }
                Kill { replica } => assert_eq!(self.workers[replica], Worker::Condemned),
                Retired { replica } => {
                    assert_eq!(self.workers[replica], Worker::Serving { computing: None, is_retiring: true });
                    self.workers[replica] = Worker::Condemned;
                    self.count("retired");
                }
            }
        }
        self.check();
    }

    fn check(&mut self) {
        let (scheduler, now) = (&self.bench.scheduler, self.bench.now);
        for (state, worker) in scheduler.replicas().zip(&self.workers) {
            match *worker {
                Worker::Serving { computing, .. } => {
                    assert!(state.can_serve() && state.ticket() == computing)
                }
                _ => assert!(!state.can_serve()),
            }
        }
        let waits = self.open.values().filter_map(|stage| match stage {
            Stage::Waiting { until } => Some(until),
            _ => None,
        });
        let waiting =
            waits.inspect(|&&until| assert!(now < until && scheduler.alarm() <= Some(until))).count();
        assert_eq!(scheduler.waiting(), waiting);
        if waiting > 0 && scheduler.lanes.iter().any(|lane| lane.is_idle() && !lane.is_silent) {
            assert!(waiting <= 8 && scheduler.holds_end.is_some_and(|end| now < end), "a replica idles");
            self.count("held");
        }
    }

    fn arrive(&mut self) {
        self.bench.last_ticket += 1;
        let (ticket, id) = (self.bench.last_ticket, self.rng.u8(..6).saturating_sub(2));
        let tenant = Tenant { id: id.into(), weight: f64::from(id + 1), is_background: id == 3 };
        self.open.insert(ticket, Stage::Checking);
        let bytes = 1 << self.rng.u8(..17);
        self.tell(Came { ticket, tenant, bytes });
    }

    fn advance_request(&mut self, ticket: TicketId) {
        let (roll, conversation, tokens) = (self.rng.u8(..100), self.rng.u64(..12), self.rng.usize(1..1000));
        let event = match self.open[&ticket] {
            Stage::Checking if roll < 95 => {
                self.open.insert(ticket, self.waiting());
                let work = work(conversation, tokens, self.rng.usize(1..100));
                Checked(ticket, Work { runs_to_limit: self.rng.bool(), ..work })
            }
            Stage::Waiting { .. } if roll < 97 => return,
            Stage::Checking | Stage::Waiting { .. } => {
                self.finish(ticket);
                Ended(ticket, Report::default())
            }
            Stage::Running { .. } if roll < 10 => Abandoned(ticket),
            Stage::Running { replica } if roll < 99 => {
                self.finish(ticket);
                if let Worker::Serving { computing, .. } = &mut self.workers[replica] {
                    *computing = None;
                }
                let (gained, lost) = (prefixes(conversation, tokens), prefixes(self.rng.u64(..12), 1000));
                let cache = Some(CacheReport { gained, lost, ..CacheReport::default() });
                Ended(ticket, Report { cache, ..report(tokens, self.rng.f64() * 9.0, 50, self.rng.f64()) })
            }
            // The worker's last words were already on their way.
            Stage::Orphaned if roll < 10 => {
                self.finish(ticket);
                Ended(ticket, Report::default())
            }
            stage @ (Stage::Running { .. } | Stage::Orphaned) => {
                if let Stage::Running { replica } = stage {
                    self.lose(replica, Worker::Condemned);
                }
                let again = self.rng.bool();
                if again {
                    self.open.insert(ticket, self.waiting());
                    self.count("retried");
                } else {
                    self.finish(ticket);
                }
                Broke { ticket, again }
            }
        };
        self.tell(event);
    }

    fn advance_worker(&mut self, replica: usize) {
        let event = match (self.workers[replica], self.rng.u8(..40)) {
            (Worker::Condemned, _) | (Worker::Loading | Worker::Serving { .. }, 0) => {
                self.lose(replica, Worker::Gone);
                WorkerExited(replica)
            }
            (Worker::Gone, _) => {
                self.workers[replica] = Worker::Loading;
                WorkerStarted(replica)
            }
            (Worker::Loading, _) => {
                self.workers[replica] = Worker::Serving { computing: None, is_retiring: false };
                WorkerReady(replica)
            }
            (Worker::Serving { computing, .. }, 1) => {
                self.workers[replica] = Worker::Serving { computing, is_retiring: true };
                Retire(replica)
            }
            (Worker::Serving { .. }, 2..6) => Probed(replica),
            (Worker::Serving { .. }, _) => ProbeEnded(replica),
        };
        self.tell(event);
    }

    /// New limits, perhaps another replica, and every worker to be replaced.
    fn reload(&mut self) {
        let max_wait = Duration::from_secs(self.rng.u64(..120));
        let limits = Limits { places: self.rng.usize(..40), bytes: self.rng.usize(..1 << 19), max_wait };
        self.tell(Limited(limits));
        if self.workers.len() < MOST_REPLICAS && self.rng.u8(..8) == 0 {
            self.bench.scheduler.add_replica(self.rng.usize(1..32));
            self.workers.push(Worker::Loading);
        }
        for replica in 0..self.workers.len() {
            if let Worker::Serving { is_retiring, .. } = &mut self.workers[replica] {
                *is_retiring = true;
                self.tell(Retire(replica));
            }
        }
        self.count("reloaded");
    }

    fn step(&mut self, arrivals: u16) {
        let later = self.bench.now + Duration::from_millis(self.rng.u64(..400));
        while let Some(due) = self.bench.scheduler.alarm().filter(|&due| due <= later) {
            assert!(due > self.bench.now, "an alarm rang and changed nothing");
            self.bench.now = due;
            self.tell(Alarm);
        }
        self.bench.now = later;
        match (self.rng.u16(..2000), self.rng.choice(self.open.keys()).copied()) {
            (0, _) if arrivals > 0 => self.reload(),
            (roll, _) if roll < arrivals => self.arrive(),
            (..1800, Some(ticket)) => self.advance_request(ticket),
            _ => {
                let replica = self.rng.usize(..self.workers.len());
                self.advance_worker(replica);
            }
        }
    }
}

#[test]
fn in_a_million_events_no_replica_has_two_requests_no_lease_leaks_and_every_request_ends_once() {
    let mut totals = BTreeMap::<_, u64>::new();
    for (seed, replicas) in (1..).zip([1, 2, 4, 11, MOST_REPLICAS]) {
        let mut world = World {
            bench: Bench::new(replicas, LIMITS),
            rng: Rng::with_seed(seed),
            open: BTreeMap::new(),
            workers: vec![Worker::Serving { computing: None, is_retiring: false }; replicas],
            counts: BTreeMap::new(),
        };
        while world.counts.get("events") < Some(&200_000) {
            let arrivals = world.rng.u16(100..900);
            (0..500).for_each(|_| world.step(arrivals));
        }
        while !world.open.is_empty() {
            world.step(0);
        }
        let scheduler = &world.bench.scheduler;
        assert_eq!(world.counts["ended"], world.bench.last_ticket);
        assert!(scheduler.running.is_empty() && scheduler.queue.tickets().next().is_none());
        assert!(scheduler.replicas().all(|state| state.ticket().is_none()) && scheduler.alarm().is_none());
        world.counts.into_iter().for_each(|(what, count)| *totals.entry(what).or_default() += count);
    }
    assert!(
        totals.len() == 12 && totals.values().all(|&count| count > 100),
        "some paths were missed: {totals:?}"
    );
}

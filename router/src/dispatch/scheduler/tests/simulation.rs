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
    /// It has never run, or was unloaded.
    Absent,
    /// It failed, and its supervisor waits before it tries again.
    Resting,
    Loading,
    Serving {
        computing: Option<TicketId>,
        is_retiring: bool,
    },
    /// It is about to be killed, and still has its memory.
    Condemned {
        was_computing: bool,
        was_unloaded: bool,
    },
}

impl Worker {
    const IDLE: Self = Self::Serving { computing: None, is_retiring: false };

    fn computes(self) -> bool {
        matches!(
            self,
            Self::Loading
                | Self::Serving { computing: Some(_), .. }
                | Self::Condemned { was_computing: true, .. }
        )
    }
}

struct World {
    bench: Bench,
    rng: Rng,
    open: BTreeMap<TicketId, Stage>,
    workers: Vec<Worker>,
    /// By replica.
    claims: Vec<(ModelId, Claim)>,
    budget: u64,
    counts: BTreeMap<&'static str, u64>,
}

impl World {
    fn new(seed: u64, budget: u64, claims: Vec<(ModelId, Claim)>) -> Self {
        let (open, workers, counts) = Default::default();
        let mut world = Self {
            bench: Bench::new(0, LIMITS),
            rng: Rng::with_seed(seed),
            open,
            workers,
            claims: Vec::new(),
            budget,
            counts,
        };
        world.tell(Budgeted(vec![budget]));
        claims.into_iter().for_each(|(model, claim)| world.add(model, claim));
        world
    }

    fn add(&mut self, model: ModelId, claim: Claim) {
        if model == self.bench.scheduler.models.len() {
            self.bench.scheduler.add_model();
        }
        self.workers.push(Worker::Absent);
        self.claims.push((model, claim.clone()));
        self.tell(Planned { replica: self.workers.len() - 1, model, claim });
    }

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
                    assert!(self.workers[replica] == Worker::IDLE && !self.claims[replica].1.is_reader);
                    self.workers[replica] = Worker::Serving { computing: Some(ticket), is_retiring: false };
                    let was = self.open.insert(ticket, Stage::Running { replica });
                    assert!(matches!(was, Some(Stage::Waiting { .. })), "{was:?}");
                    self.count("started");
                }
                Refuse { ticket, why, .. } => {
                    assert!(matches!(self.finish(ticket), Stage::Checking | Stage::Waiting { .. }));
                    self.count(match why {
                        Refusal::NoReplica => "no replica",
                        Refusal::LoadFailed => "load failed",
                        Refusal::KeysQueueFull => "key full",
                        Refusal::QueueFull if ticket < self.bench.last_ticket => "evicted",
                        Refusal::QueueFull => "full",
                        Refusal::WouldWait(_) => "would wait",
                        Refusal::WaitedTooLong => "waited too long",
                    });
                }
                Supervise { replica, order } => self.obey(replica, order),
            }
        }
        self.check();
    }

    fn obey(&mut self, replica: ReplicaId, order: Order) {
        let condemned = |was_unloaded| Worker::Condemned { was_computing: false, was_unloaded };
        let (next, what) = match (order, self.workers[replica]) {
            (Order::Load, Worker::Absent) => (Worker::Loading, "loaded"),
            (Order::Unload, Worker::IDLE) if self.claims[replica].1.residence != Residence::Always => {
                (condemned(true), "unloaded")
            }
            (Order::Retire, Worker::Serving { computing: None, is_retiring: true }) => {
                (condemned(false), "retired")
            }
            (Order::Kill, worker @ Worker::Condemned { .. }) => (worker, "killed"),
            wrong => panic!("{wrong:?}"),
        };
        self.workers[replica] = next;
        self.count(what);
    }

    fn check(&mut self) {
        let (scheduler, now) = (&self.bench.scheduler, self.bench.now);
        let (mut bytes, mut cpus) = (0, Vec::new());
        for (replica, (worker, (_, claim))) in self.workers.iter().zip(&self.claims).enumerate() {
            let state = scheduler.state_of(replica);
            match *worker {
                Worker::Serving { computing, .. } => {
                    assert!(state.can_serve() && state.ticket() == computing)
                }
                _ => assert!(!state.can_serve()),
            }
            if !matches!(worker, Worker::Absent | Worker::Resting) {
                bytes += claim.bytes.iter().sum::<u64>();
            }
            for cpu in claim.cpus.iter().filter(|_| worker.computes()) {
                assert!(!cpus.contains(cpu), "two workers compute on one core");
                cpus.push(*cpu);
            }
        }
        assert!(bytes <= self.budget, "the workers hold too much memory");
        let waits = self.open.values().filter(|stage| matches!(stage, Stage::Waiting { .. }));
        let waiting = waits.count();
        assert_eq!(scheduler.queues.values().map(Queue::len).sum::<usize>(), waiting);
        assert!(waiting == 0 || scheduler.alarm().is_some_and(|alarm| now < alarm));
        if scheduler.models.len() == 1 {
            assert!(self.open.values().all(|stage| !matches!(stage, Stage::Waiting { until } if *until <= now || scheduler.alarm() > Some(*until))));
            if waiting > 0 && scheduler.lanes.values().any(|lane| lane.is_idle() && !lane.is_silent) {
                assert!(waiting <= 8 && scheduler.reconsider_at.is_some(), "a replica idles");
                self.count("held");
            }
        }
    }

    fn arrive(&mut self) {
        self.bench.last_ticket += 1;
        let (ticket, id) = (self.bench.last_ticket, self.rng.u8(..6).saturating_sub(2));
        let tenant = Tenant {
            id: id.into(),
            weight: f64::from(id + 1),
            is_background: id == 3,
            places: (id == 2).then_some(3),
        };
        self.open.insert(ticket, Stage::Checking);
        let bytes = 1 << self.rng.u8(..17);
        let model = self.rng.usize(..self.bench.scheduler.models.len());
        self.tell(Came { ticket, model, tenant, bytes });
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
                    self.lose(replica, Worker::Condemned { was_computing: true, was_unloaded: false });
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
            (Worker::Absent, _) => return,
            (Worker::Condemned { was_unloaded, .. }, _) => {
                self.workers[replica] = if was_unloaded { Worker::Absent } else { Worker::Resting };
                Vacated(replica)
            }
            (worker @ (Worker::Loading | Worker::Serving { .. }), 0) => {
                self.lose(replica, Worker::Condemned { was_computing: false, was_unloaded: false });
                self.tell(WorkerExited(replica));
                if worker != Worker::Loading {
                    return;
                }
                LoadFailed(replica)
            }
            (Worker::Resting, _) => {
                self.workers[replica] = Worker::Absent;
                Rested(replica)
            }
            (Worker::Loading, _) => {
                self.workers[replica] = Worker::IDLE;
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
            let cpus = (100 * (self.workers.len() + 1)..).take(self.rng.usize(1..32)).collect();
            self.add(0, Claim { cpus, ..Claim::default() });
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

fn apart(replicas: usize) -> Vec<(ModelId, Claim)> {
    (0..replicas).map(|cpu| (0, Claim { cpus: vec![cpu], ..Claim::default() })).collect()
}

/// Five models on two nodes: the first is kept loaded, the second idles out, and the last spans both nodes.
fn in_turns() -> Vec<(ModelId, Claim)> {
    let mut claims = Vec::from_iter(
        (0..5).map(|model| (model, Claim { bytes: vec![1], is_reader: true, ..Claim::default() })),
    );
    claims.extend(
        (0..8).map(|at| (at / 2, taking_turns(&[at % 2], 10))).chain([(4, taking_turns(&[0, 1], 18))]),
    );
    claims[5].1.residence = Residence::Always;
    claims[7].1.residence = Residence::OnDemand { idle_limit: Some(Duration::from_secs(5)) };
    claims
}

#[test]
fn in_a_million_events_no_core_has_two_users_memory_stays_in_budget_and_every_request_ends_once() {
    let mut totals = BTreeMap::<_, u64>::new();
    let worlds = [1, 2, 4, MOST_REPLICAS]
        .map(|replicas| (0, apart(replicas)))
        .into_iter()
        .chain([(35, in_turns()), (65, in_turns())]);
    for (seed, (budget, claims)) in (1..).zip(worlds) {
        let mut world = World::new(seed, budget, claims);
        while world.counts.get("events") < Some(&170_000) {
            let arrivals = world.rng.u16(100..900);
            (0..500).for_each(|_| world.step(arrivals));
        }
        while !world.open.is_empty() {
            world.step(0);
        }
        let scheduler = &world.bench.scheduler;
        assert_eq!(world.counts["ended"], world.bench.last_ticket);
        assert!(
            scheduler.running.is_empty()
                && scheduler.queues.values().all(|queue| queue.requests().next().is_none())
        );
        assert!(scheduler.lanes.values().all(|lane| lane.state.ticket().is_none()));
        world.counts.into_iter().for_each(|(what, count)| *totals.entry(what).or_default() += count);
    }
    assert!(
        totals.len() == 17 && totals.values().all(|&count| count > 50),
        "some paths were missed: {totals:?}"
    );
}

//! Models that take turns, with workers that take set times and clients that wait for each answer.

use std::collections::BTreeMap;

use super::*;

const LOAD: Duration = Duration::from_secs(5);
/// From an answer to its client's next request.
const THINKING: Duration = Duration::from_millis(50);

#[expect(clippy::large_enum_variant, reason = "a test has few of them")]
enum Due {
    Event(Event),
    /// A client sends its next request.
    Client(usize),
}

struct Client {
    tenant: Tenant,
    /// Which it asks for, one after another. It stops after the last.
    models: Box<dyn Iterator<Item = ModelId>>,
    seconds: usize,
    answers: usize,
    longest_wait: Duration,
}

struct Server {
    bench: Bench,
    agenda: BTreeMap<(Instant, usize), Due>,
    entries: usize,
    clients: Vec<Client>,
    sent: HashMap<TicketId, (usize, Instant)>,
    loads: Vec<ModelId>,
    refused: Vec<Refusal>,
    broken: Option<ModelId>,
    killed: Option<ModelId>,
}

impl Server {
    /// Each node has room for `room` models, and those that fit are loaded.
    fn new(models: usize, nodes: usize, room: u64) -> Self {
        Self::with(models, nodes, room, |_, _| {})
    }

    fn with(models: usize, nodes: usize, room: u64, change: impl Fn(ModelId, &mut Claim)) -> Self {
        let (agenda, clients, sent, loads, refused) = Default::default();
        let mut server = Self {
            bench: Bench::new(0, LIMITS),
            agenda,
            entries: 0,
            clients,
            sent,
            loads,
            refused,
            broken: None,
            killed: None,
        };
        server.tell(Budgeted(vec![room; nodes]));
        server.tell(Replacing(0, true));
        (1..models).for_each(|_| _ = server.bench.scheduler.add_model());
        for (replica, model, node) in
            (0..models * nodes).map(|replica| (replica, replica / nodes, replica % nodes))
        {
            let mut claim = Claim {
                bytes: (0..nodes).map(|own| (own == node).into()).collect(),
                ..taking_turns(&[node], 0)
            };
            change(model, &mut claim);
            server.tell(Planned { replica, model, claim });
        }
        (0..models).for_each(|model| {
            server.tell(Planned {
                replica: 1000 + model,
                model,
                claim: Claim { is_reader: true, ..Claim::default() },
            })
        });
        server.tell(Replacing(0, false));
        server.run(100);
        server.loads.clear();
        server
    }

    fn client(
        &mut self,
        key: u128,
        models: impl IntoIterator<Item = ModelId, IntoIter: 'static>,
        seconds: usize,
    ) -> &mut Self {
        let models = Box::new(models.into_iter());
        self.clients.push(Client {
            tenant: tenant(key),
            models,
            seconds,
            answers: 0,
            longest_wait: Duration::ZERO,
        });
        self.schedule(Duration::ZERO, Due::Client(self.clients.len() - 1));
        self
    }

    fn schedule(&mut self, delay: Duration, due: Due) {
        self.entries += 1;
        self.agenda.insert((self.bench.now + delay, self.entries), due);
    }

    fn tell(&mut self, event: Event) {
        for decision in self.bench.on(event) {
            match decision {
                Start { ticket, .. } => {
                    let (at, since) = self.sent[&ticket];
                    let client = &mut self.clients[at];
                    (client.answers, client.longest_wait) =
                        (client.answers + 1, client.longest_wait.max(self.bench.now - since));
                    let (seconds, took) = (client.seconds, Duration::from_secs(client.seconds as u64));
                    self.schedule(
                        took,
                        Due::Event(Ended(ticket, report(1, 0.01, 10 * seconds, seconds as f64))),
                    );
                    self.schedule(took + THINKING, Due::Client(at));
                }
                Refuse { why, .. } => self.refused.push(why),
                Supervise { replica, order: Order::Load } => {
                    let Lane { model, ref claim, .. } = self.bench.scheduler.lanes[&replica];
                    let is_broken = self.broken == Some(model);
                    self.loads.extend((!claim.is_reader).then_some(model));
                    let events = if is_broken {
                        vec![LoadFailed(replica), Vacated(replica)]
                    } else if self.killed == Some(model) {
                        self.schedule(LOAD + THINKING, Due::Event(Rested(replica)));
                        vec![Vacated(replica)]
                    } else {
                        vec![WorkerReady(replica)]
                    };
                    events.into_iter().for_each(|event| self.schedule(LOAD, Due::Event(event)));
                }
                Supervise { replica, .. } => {
                    self.schedule(Duration::from_millis(100), Due::Event(Vacated(replica)))
                }
            }
        }
    }

    fn run(&mut self, seconds: u64) -> &mut Self {
        let end = self.bench.now + Duration::from_secs(seconds);
        loop {
            let next = self.agenda.first_key_value().map(|(&(time, _), _)| time);
            let Some(time) =
                next.into_iter().chain(self.bench.scheduler.alarm()).min().filter(|&time| time <= end)
            else {
                break;
            };
            self.bench.now = time;
            match self.agenda.first_entry().filter(|_| next == Some(time)).map(|entry| entry.remove()) {
                None => self.tell(Alarm),
                Some(Due::Event(event)) => self.tell(event),
                Some(Due::Client(at)) => self.send(at),
            }
        }
        self.bench.now = end;
        self
    }

    fn send(&mut self, at: usize) {
        let Client { tenant, ref mut models, seconds, .. } = self.clients[at];
        let Some(model) = models.next() else { return };
        self.bench.last_ticket += 1;
        let ticket = self.bench.last_ticket;
        self.sent.insert(ticket, (at, self.bench.now));
        self.tell(Came { ticket, model, tenant, bytes: 1 });
        self.tell(Checked(ticket, lasting(seconds)));
    }

    /// The model of each replica that is loaded.
    fn loaded(&self) -> Vec<ModelId> {
        self.bench
            .scheduler
            .lanes
            .values()
            .filter(|lane| lane.takes_requests())
            .map(|lane| lane.model)
            .collect()
    }

    fn answers(&self) -> usize {
        self.clients.iter().map(|client| client.answers).sum()
    }
}

fn always(model: ModelId) -> impl Iterator<Item = ModelId> {
    std::iter::repeat(model)
}

#[test]
fn models_that_fit_stay_loaded_and_a_switch_costs_nothing() {
    let mut server = Server::new(3, 1, 3);
    server.client(0, (0..3).cycle(), 1).run(100);
    assert_eq!(
        (server.loaded(), &server.loads[..], server.clients[0].longest_wait),
        (vec![0, 1, 2], &[][..], Duration::ZERO)
    );
}

#[test]
fn spare_memory_holds_a_copy_of_each_model_before_a_second_of_any() {
    let mut loaded = Server::new(5, 2, 3).loaded();
    assert_eq!(loaded.len(), 6);
    loaded.dedup();
    assert_eq!(loaded, [0, 1, 2, 3, 4]);
}

#[test]
fn a_model_loads_in_place_of_the_one_that_has_been_idle_longest() {
    let mut server = Server::new(5, 1, 2);
    server.client(0, [1, 0, 4, 0, 3], 1).run(100);
    assert_eq!((server.loaded(), &server.loads[..]), (vec![0, 3], &[4, 3][..]));
    assert!(server.clients[0].longest_wait < LOAD + 2 * THINKING + THINKING, "one client waits for no turn");
}

#[test]
fn two_models_that_alternate_do_not_load_for_every_request() {
    for (seconds, least_per_load) in [(1, 15), (60, 2)] {
        let mut server = Server::new(2, 1, 1);
        server.client(0, always(0), seconds).client(1, always(1), seconds).run(3600);
        assert!(
            server.answers() >= least_per_load * server.loads.len(),
            "{} for {}",
            server.loads.len(),
            server.answers()
        );
        assert!(
            server.refused.is_empty()
                && server.clients.iter().all(|client| 3 * client.answers > server.answers())
        );
    }
}

#[test]
fn under_random_requests_for_five_models_with_room_for_two_nobody_starves() {
    for (seed, nodes) in (0..20).map(|seed| (seed, 1 + usize::from(seed % 2 == 1))) {
        let (mut server, mut rng) = (Server::new(5, nodes, 2), fastrand::Rng::with_seed(seed));
        for client in 0..6 {
            let (mut own, favourite) = (rng.fork(), rng.usize(..2));
            let models =
                std::iter::repeat_with(move || if own.u8(..4) == 0 { own.usize(..5) } else { favourite });
            server.client(client % 3, models, rng.usize(1..8));
        }
        server.run(3600);
        let longest = server.clients.iter().map(|client| client.longest_wait).max().unwrap();
        assert!(
            server.refused.is_empty() && longest < LIMITS.max_wait / 2,
            "seed {seed}: {longest:?} {:?}",
            server.refused
        );
        assert!(
            2 * server.loads.len() < server.answers(),
            "seed {seed}: {} for {}",
            server.loads.len(),
            server.answers()
        );
    }
}

#[test]
fn keys_share_the_cores_evenly_whichever_models_they_use() {
    let mut server = Server::new(3, 1, 3);
    (0..4).for_each(|client| _ = server.client(0, always(client % 2), 2));
    server.client(1, always(2), 2).client(1, always(2), 2).run(1000);
    let modest = server.clients[4].answers + server.clients[5].answers;
    assert!((2 * modest).abs_diff(server.answers()) < 10, "{modest} of {}", server.answers());
}

#[test]
fn a_busy_model_spreads_to_another_node_and_gives_it_back() {
    let mut server = Server::new(2, 2, 1);
    server.client(0, always(0).take(20), 1).run(100);
    assert_eq!(server.loaded(), [0, 1], "one client needs one node");
    server.client(0, always(0).take(9), 20).client(1, always(0).take(9), 20).run(50);
    assert_eq!(server.loaded(), [0, 0]);
    server.client(2, [1], 1).run(50);
    assert_eq!((server.clients[3].answers, &server.refused[..]), (1, &[][..]));
}

#[test]
fn a_model_that_spans_the_nodes_gets_them_all_though_others_keep_each_busy() {
    let mut server = Server::with(2, 2, 9, |model, claim| {
        claim.cpus.extend((model == 1).then_some(0..2).into_iter().flatten())
    });
    server.client(0, always(0), 3).client(0, always(0), 7).client(0, always(0), 5).run(20);
    server.client(1, [1], 1).run(10);
    assert_eq!(server.clients[3].answers, 1);
}

#[test]
fn a_kept_model_never_leaves_and_an_idle_one_does_by_itself() {
    let mut server = Server::with(3, 1, 2, |model, claim| match model {
        0 => claim.residence = Residence::Always,
        1 => claim.residence = Residence::OnDemand { idle_limit: Some(Duration::from_secs(200)) },
        _ => {}
    });
    server.client(0, [2, 1, 2, 1], 1).run(200);
    assert_eq!((server.loaded(), &server.loads[..]), (vec![0, 1], &[2, 1, 2, 1][..]));
    assert_eq!(server.run(30).loaded(), [0]);
}

#[test]
fn a_model_that_fails_to_load_fails_its_own_requests_and_is_not_tried_on_the_next_node() {
    let mut server = Server::new(3, 2, 1);
    server.broken = Some(2);
    server.client(0, [2], 1).run(10).client(0, [2], 1).client(1, [0, 1], 1).run(30);
    assert_eq!((&server.refused[..], server.answers()), (&[Refusal::LoadFailed; 2][..], 2));
    assert_eq!(server.loads.iter().filter(|&&model| model == 2).count(), 1);
}

#[test]
fn admission_counts_the_load_but_never_refuses_for_it_alone() {
    let mut server = Server::new(2, 1, 1);
    server.client(0, [0], 3).run(10).tell(Limited(Limits { max_wait: Duration::from_secs(4), ..LIMITS }));
    server.client(0, [0], 3).client(1, [1], 1).run(10);
    assert!(matches!(server.refused[..], [Refusal::WouldWait(wait)] if wait > LOAD), "{:?}", server.refused);
    server.client(1, [1], 1).run(10);
    assert_eq!((server.refused.len(), server.clients[3].answers), (1, 1));
}

#[test]
fn a_key_pays_for_the_loads_that_it_causes() {
    let mut server = Server::with(6, 1, 2, |model, claim| {
        if model == 0 {
            claim.residence = Residence::Always;
        }
    });
    server.client(0, always(0), 2).client(0, always(0), 2).client(1, (1..6).cycle(), 1).client(
        1,
        (1..6).rev().cycle(),
        1,
    );
    server.run(1000);
    let steady_seconds = 2 * (server.clients[0].answers + server.clients[1].answers);
    assert!(
        server.loads.len() > 20 && steady_seconds > 450,
        "{steady_seconds} s beside {} loads",
        server.loads.len()
    );
}

#[test]
fn loads_that_are_killed_one_after_another_keep_no_request_for_ever() {
    let mut server = Server::new(3, 2, 1);
    server.killed = Some(2);
    server.client(0, [2], 1).run((LIMITS.max_wait + 2 * LOAD).as_secs());
    assert_eq!(server.refused, [Refusal::WaitedTooLong]);
}

#[test]
fn a_kept_model_that_failed_to_load_is_tried_again_only_for_a_request() {
    let mut server = Server::new(2, 1, 1);
    let claim = Claim { residence: Residence::Always, ..server.bench.scheduler.lanes[&1].claim.clone() };
    server.broken = Some(1);
    server.tell(Planned { replica: 1, model: 1, claim });
    server.run(10).broken = None;
    server.tell(Rested(1));
    assert_eq!(server.run(100).loads, [1]);
    server.client(0, [1], 1).run(10);
    assert_eq!((server.answers(), server.loaded()), (1, vec![1]));
}

#[test]
fn a_replica_with_cores_of_its_own_takes_back_its_memory_unasked() {
    let mut server = Server::new(2, 1, 2);
    let (model, claim) =
        (server.bench.scheduler.add_model(), Claim { takes_turns: false, ..taking_turns(&[9], 1) });
    server.tell(Planned { replica: 2, model, claim });
    assert_eq!(server.run(10).loaded(), [1, 2]);
}

#[test]
fn of_two_busy_models_only_one_borrows_an_idle_node() {
    let mut server = Server::new(2, 3, 2);
    server.client(0, [0], 9).client(1, [1], 9).run(1);
    let scheduler = &server.bench.scheduler;
    assert_eq!(
        (0..6).filter(|&replica| scheduler.lanes[&replica].is_idle() && scheduler.may_lend(replica)).count(),
        1
    );
}

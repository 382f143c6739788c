mod admission;
mod fairness;
mod leases;
mod placing;
mod simulation;
mod turns;

use std::time::Duration;

use numaserve_protocol::{BLOCK_TOKENS, CacheReport, Help, Timings, Usage};

use super::Decision::{Refuse, Start, Supervise};
use super::Event::*;
use super::*;
use crate::caller::Tenant;

const LIMITS: Limits = Limits { places: 64, bytes: 1 << 20, max_wait: Duration::from_secs(300) };

fn tenant(id: u128) -> Tenant {
    Tenant { id, weight: 1.0, is_background: false, places: None }
}

fn order(replica: ReplicaId, order: Order) -> Decision {
    Supervise { replica, order }
}

/// It takes `bytes` of the one memory.
fn taking_turns(cpus: &[usize], bytes: u64) -> Claim {
    let residence = Residence::OnDemand { idle_limit: None };
    Claim { cpus: cpus.into(), bytes: vec![bytes], residence, takes_turns: true, is_reader: false }
}

fn prefixes(conversation: u64, tokens: usize) -> Vec<u64> {
    (0..tokens / BLOCK_TOKENS).map(|block| conversation << 32 | block as u64).collect()
}

fn work(conversation: u64, prompt_tokens: usize, most_output: usize) -> Work {
    let prefixes = prefixes(conversation, prompt_tokens);
    Work { prompt_tokens, prefixes, most_output, runs_to_limit: true, ..Work::default() }
}

/// Takes about that long at the pace that [`Bench::taught`] teaches.
fn lasting(seconds: usize) -> Work {
    work(0, 1, 10 * seconds)
}

fn report(prompt_tokens: usize, prompt_seconds: f64, output_tokens: usize, output_seconds: f64) -> Report {
    let usage = Usage { prompt_tokens, completion_tokens: output_tokens, ..Usage::default() };
    let timings =
        Timings { prompt_ms: prompt_seconds * 1e3, predicted_ms: output_seconds * 1e3, ..Timings::default() };
    Report { measured: Some((usage, timings)), ..Report::default() }
}

/// A scheduler and its clock.
struct Bench {
    scheduler: Scheduler,
    now: Instant,
    last_ticket: TicketId,
}

impl Bench {
    fn new(replicas: usize, limits: Limits) -> Self {
        let mut bench = Self { scheduler: Scheduler::new(limits), now: Instant::now(), last_ticket: 0 };
        bench.scheduler.add_model();
        for _ in 0..replicas {
            let replica = bench.add_replica(1);
            assert_eq!(bench.on(WorkerReady(replica)), []);
        }
        bench
    }

    /// Of the first model, on cores of its own.
    fn add_replica(&mut self, threads: usize) -> ReplicaId {
        let replica = self.scheduler.lanes.len();
        let claim = Claim { cpus: (100 * replica..).take(threads).collect(), ..Claim::default() };
        assert_eq!(self.on(Planned { replica, model: 0, claim }), [order(replica, Order::Load)]);
        replica
    }

    /// Has seen 100 tokens a second in prefill, and 10 in decode. The next ticket is 1.
    fn taught(replicas: usize, limits: Limits) -> Self {
        let mut bench = Self::new(replicas, limits);
        bench.send(tenant(0), lasting(1));
        bench.on(Ended(1, report(1000, 10.0, 100, 9.0)));
        Self { last_ticket: 0, ..bench }
    }

    fn on(&mut self, event: Event) -> Vec<Decision> {
        self.scheduler.handle(event, self.now)
    }

    fn after(&mut self, seconds: u64) -> &mut Self {
        self.now += Duration::from_secs(seconds);
        self
    }

    fn come(&mut self, tenant: Tenant, bytes: usize) -> Vec<Decision> {
        self.last_ticket += 1;
        self.on(Came { ticket: self.last_ticket, model: 0, tenant, bytes })
    }

    fn send(&mut self, tenant: Tenant, work: Work) -> Vec<Decision> {
        [self.come(tenant, 1), self.on(Checked(self.last_ticket, work))].concat()
    }

    fn end(&mut self, ticket: TicketId) -> Vec<Decision> {
        self.on(Ended(ticket, Report::default()))
    }
}

fn refusals(decisions: &[Decision]) -> Vec<(TicketId, Refusal)> {
    let refusal = |decision: &Decision| match *decision {
        Refuse { ticket, why, .. } => Some((ticket, why)),
        _ => None,
    };
    decisions.iter().filter_map(refusal).collect()
}

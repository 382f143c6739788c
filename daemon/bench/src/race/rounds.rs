//! Lets loaded servers take short turns, so that a host whose speed drifts treats them alike.

use std::time::Duration;

use numaserve_protocol::measure::{Ceilings, Measurement};

use crate::server::Server;
use crate::server::workload::{Rates, Workload};
use crate::{BenchError, Host, Settings, ask};

/// After a turn a thread pool spins for a while, on the cores that the next turn needs.
const PAUSE: Duration = Duration::from_millis(400);

/// One round at one depth.
pub(crate) struct Round {
    pub ceilings: Ceilings,
    /// By server.
    pub rates: Vec<Rates>,
}

/// Gives each depth's rounds.
pub(crate) fn race(
    host: &dyn Host,
    settings: &Settings,
    batch_tokens: usize,
    servers: &mut [Server],
    mut workload: Workload,
) -> Result<Vec<Vec<Round>>, BenchError> {
    eprintln!("warming up");
    // One whole batch touches the buffers that longer prompts use.
    take_turns(servers, 0, &mut workload, settings.deepest().min(batch_tokens))?;
    let mut rounds: Vec<Vec<Round>> = settings.depths.iter().map(|_| Vec::new()).collect();
    let measure_ceilings = Measurement::Ceilings { compute_cpus: settings.threads.prefill.clone() };
    for round in 0..settings.rounds.get() {
        for (&depth, rounds) in settings.depths.iter().zip(&mut rounds) {
            eprintln!("round {} of {}, depth {depth}", round + 1, settings.rounds);
            std::thread::sleep(PAUSE);
            let ceilings = ask(host, "measure the ceilings", &measure_ceilings)?;
            rounds.push(Round { ceilings, rates: take_turns(servers, round, &mut workload, depth)? });
        }
    }
    Ok(rounds)
}

/// Sends one request to every server. Who goes first changes with the round.
fn take_turns(
    servers: &mut [Server],
    round: usize,
    workload: &mut Workload,
    depth: usize,
) -> Result<Vec<Rates>, BenchError> {
    let (request, first) = (workload.next_request(depth), round % servers.len());
    let order = (first..servers.len()).chain(0..first);
    let turn = |index: usize| {
        std::thread::sleep(PAUSE);
        servers[index].take_turn(&request, depth)
    };
    let mut rates = order.map(turn).collect::<Result<Vec<_>, _>>()?;
    rates.rotate_right(first);
    Ok(rates)
}

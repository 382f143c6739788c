//! Why a plan is as it is, in sentences.

use numaserve_protocol::measure::Footprint;
use numaserve_protocol::{Share, Threads};

use super::memory::{CACHED_CONTEXTS, Mailbox, is_proportionate};
use super::seats::Seat;
use super::spans::Reach;
use super::split::Obstacle;
use super::{Demand, ReplicaPlan};
use crate::display::{counted, listed, percent, size};
use crate::host::{Machine, Node};

/// All but the reason [for its nodes](for_nodes).
pub fn of_replica(demands: &[Demand], replica: &ReplicaPlan, has_whole_cache: bool) -> Vec<String> {
    let demand = &demands[replica.model];
    let mut reasons = vec![for_threads(demands, demand, &replica.threads)];
    reasons.extend(for_context(demand, replica.footprint));
    reasons.extend(for_heads(demand, replica.footprint));
    reasons.extend(for_batch(demand, replica.footprint));
    reasons.extend(for_cache(demand, has_whole_cache));
    reasons.extend(for_lending(replica));
    reasons.extend(for_formats(replica.footprint));
    reasons
}

pub fn for_nodes(
    machine: &Machine,
    demand: &Demand,
    seat: &Seat,
    split: &Result<Vec<Share>, Obstacle>,
) -> String {
    let (count, needed) = (seat.span.nodes.len(), size(demand.least().bytes()));
    let cost = match seat.span.reach {
        Reach::Node => {
            let node = &machine.nodes[seat.span.nodes[0]];
            let cause = match demand.footprints[..] {
                _ if demand.overrides.is_pinned() => "the config chose its place",
                [] => "no model was named, so its size is not checked",
                _ if node.memory.is_none() => "the model is taken to fit one node",
                _ => "the model fits one node",
            };
            let reads =
                if node.hides_sockets() { "but its reads cross sockets" } else { "so every read is local" };
            return format!("{cause}; its memory is bound to its node, {reads}");
        }
        Reach::Socket => "they share a socket, so a read costs little more, but there are fewer replicas",
        Reach::Sockets => {
            "many reads cross sockets, so decode gains far less than the cores suggest, \
             and there are fewer replicas"
        }
        Reach::NodesWithoutCores => {
            "some have none of its cores, so reads from those are slow and set decode's pace"
        }
    };
    let cause = match demand.overrides.replicas {
        Some(_) if demand.overrides.is_pinned() => "the config chose its place".into(),
        _ => format!("no fewer neighbouring nodes have room for its {needed}"),
    };
    let obstacle = match split {
        Ok(shares) => {
            let each = shares.iter().map(|share| format!("{} on node {}", size(share.bytes), share.node));
            let rest = size(demand.least().weights - demand.least().packed_weights);
            return format!(
                "{cause}; its weights are split by rows, and each node reads only its own: {}; \
                 {rest} of them cannot be split, and are interleaved with the rest of its memory",
                Vec::from_iter(each).join(", ")
            );
        }
        Err(Obstacle::Configured) => "the config forbids a split",
        Err(Obstacle::NoKernels) => "only weights that our kernels compute can be split",
        Err(Obstacle::NodeWithoutThreads) => "a split needs a thread on each node",
    };
    let remote = 100 * (count - 1) / count;
    format!(
        "{cause}, and {obstacle}; it is interleaved over {count} nodes, \
         and about {remote}% of a thread's reads are from another: {cost}"
    )
}

fn for_lending(ReplicaPlan { mailbox, footprint, .. }: &ReplicaPlan) -> Option<String> {
    let Mailbox { bytes, cache_bytes } = (*mailbox)?;
    let copied = percent(cache_bytes as f64 / footprint.state as f64);
    Some(format!(
        "while idle it helps the other replicas; for that, up to {} of its compute buffers hold their work \
         and {copied} of their KV caches",
        size(bytes)
    ))
}

fn for_formats(footprint: Footprint) -> Option<String> {
    let share = percent(footprint.declined_share());
    (footprint.declined_weights > 0).then(|| {
        format!(
            "{share} of its weights are in formats that our kernels lack, and run on llama.cpp's slower code"
        )
    })
}

fn for_threads(demands: &[Demand], demand: &Demand, Threads { prefill, decode, .. }: &Threads) -> String {
    let (prefill, decode) = (prefill.len(), decode.len());
    if demand.overrides.cores().is_some() {
        "the config chose its threads, and each has a physical core".into()
    } else if demand.is_small_among(demands) && !demand.overrides.is_pinned() {
        "it is small beside the largest model, so it makes do with cores that the others can spare".into()
    } else if decode < prefill {
        format!(
            "prefill is bound by arithmetic and takes all {prefill} cores; \
             decode is bound by memory and takes {decode}"
        )
    } else {
        format!("both phases have one thread on each physical core, {prefill} in all")
    }
}

fn for_context(demand: &Demand, Footprint { context, .. }: Footprint) -> Option<String> {
    let cause = match demand.footprints.iter().find(|longer| longer.context > context) {
        _ if demand.footprints.is_empty() => return None,
        _ if demand.overrides.context.is_some() => "as configured".into(),
        None => "all that the model was trained for".into(),
        Some(longer) if is_proportionate(longer) => {
            format!("because {} would take over half of the memory that is left", longer.context)
        }
        Some(longer) => format!("because at {} the cache would outweigh the model", longer.context),
    };
    Some(format!("its context is {context} tokens, {cause}"))
}

fn for_heads(demand: &Demand, Footprint { context, with_heads, .. }: Footprint) -> Option<String> {
    let bytes =
        |footprints: &[Footprint]| footprints.iter().find(|own| own.context == context).map(Footprint::bytes);
    let extra = size(bytes(&demand.with_heads)?.saturating_sub(bytes(&demand.footprints)?));
    Some(if with_heads {
        format!("it drafts with the model's prediction heads, which take {extra}")
    } else {
        format!(
            "it goes without the model's prediction heads, because {extra} is over half of the memory that is left"
        )
    })
}

fn for_batch(demand: &Demand, Footprint { batch_tokens, larger_batch, .. }: Footprint) -> Option<String> {
    let cause = match larger_batch {
        Some(larger) => format!("because {} would take over half of the memory that is left", larger.tokens),
        None if batch_tokens > demand.least().batch_tokens => "so that each expert sees more of them".into(),
        None => return None,
    };
    Some(format!("it computes a prompt in batches of {batch_tokens} tokens, {cause}"))
}

fn for_cache(demand: &Demand, is_whole: bool) -> Option<String> {
    Some(match demand.overrides.prompt_cache_bytes {
        _ if demand.footprints.is_empty() || demand.least().is_encoder => return None,
        Some(_) => "its prompt cache is as large as configured".into(),
        None if is_whole => format!("its prompt cache has room for {CACHED_CONTEXTS} whole contexts"),
        None => "its prompt cache may grow to half of the memory that is then left".into(),
    })
}

/// `unloaded` of the `takers` do not fit beside the rest.
pub fn for_turns(takers: usize, unloaded: usize) -> Option<String> {
    let memory = match unloaded {
        0 => "all of them stay loaded".into(),
        _ => format!(
            "{} of them fit in memory together, and the others load when they are asked for",
            takers - unloaded
        ),
    };
    (takers > 0).then(|| format!("{takers} models take turns on their cores; {memory}"))
}

pub fn of_machine(machine: &Machine, replicas: &[ReplicaPlan], router_has_spare_cpus: bool) -> Vec<String> {
    let is_unused = |node: &Node| !replicas.iter().any(|replica| replica.nodes.contains(&node.id));
    let about_nodes = |chosen: &dyn Fn(&Node) -> bool, note: &str| {
        let ids: Vec<_> = machine.nodes.iter().filter(|node| chosen(node)).map(|node| node.id).collect();
        (!ids.is_empty()).then(|| format!("{}: {note}", listed("node", &ids)))
    };
    let without_memory = &machine.cpus_without_memory;
    let notes = [
        machine
            .simulated
            .then(|| "this machine is simulated, and all of its memory is taken to be free".into()),
        about_nodes(&|node| node.memory.is_none(), "of unknown size, so nothing was checked to fit"),
        about_nodes(
            &Node::hides_sockets,
            "the firmware shows several sockets as one node; \
             turn node interleaving off to get a replica on each",
        ),
        about_nodes(
            &|node| is_unused(node) && node.cores.is_empty(),
            "unused, having no CPU that we may use",
        ),
        about_nodes(
            &|node| is_unused(node) && !node.cores.is_empty(),
            "unused, because no further replica fits there or is wanted",
        ),
        (!without_memory.is_empty()).then(|| {
            format!("{}: no replica, having no local memory that we may use", listed("CPU", without_memory))
        }),
        machine.cpu_quota.map(|quota| {
            format!(
                "a CPU quota of {quota} allows {} in all",
                counted(machine.most_threads(), "compute thread")
            )
        }),
        machine
            .memory_limit
            .map(|limit| format!("the control group's memory limit leaves {}", size(limit.available))),
        (!router_has_spare_cpus).then(|| "every core decodes, so the router shares them".into()),
    ];
    notes.into_iter().flatten().collect()
}

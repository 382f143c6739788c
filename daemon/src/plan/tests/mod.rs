mod lending;
mod properties;
mod turns;

use std::num::NonZeroUsize;

use hwlocality::cpu::cpuset::CpuSet;
use numaserve_protocol::measure::LargerBatch;

use super::*;
use crate::display::ranges;
use crate::host::Memory;

const GIB: u64 = 1 << 30;
const XEON: &str = "pack:2 [numa(memory=192GiB)] core:20 pu:2(indexes=2*40:1*2)";
const XEON_ALTERNATING: &str = "pack:2 [numa(memory=192GiB)] core:20 pu:2(indexes=40*2:2*20:1*2)";
const XEON_SUB_NUMA: &str = "pack:2 group:2 [numa(memory=96GiB)] core:10 pu:2(indexes=2*40:1*2)";

fn machine(description: &str) -> Machine {
    Machine::synthetic(description, &CpuSet::full())
}

/// Its cache takes 1 GiB at the shortest context.
fn model(weights_gib: u64) -> Demand {
    let footprint = |doublings: usize| Footprint {
        context: 4096 << doublings,
        weights: weights_gib * GIB,
        state: GIB << doublings,
        ..Footprint::default()
    };
    let name = format!("{weights_gib} GiB");
    Demand {
        name,
        footprints: (0..7).map(footprint).collect(),
        file_bytes: weights_gib * GIB,
        active_bytes: weights_gib * GIB,
        ..Demand::default()
    }
}

fn encoder() -> Demand {
    let mut demand = model(1);
    demand.footprints = vec![Footprint { state: 0, is_encoder: true, ..demand.least() }];
    demand
}

fn with(mut demand: Demand, change: impl FnOnce(&mut Overrides)) -> Demand {
    change(&mut demand.overrides);
    demand
}

/// Each replica as "model: nodes / CPUs / prefill threads / decode threads".
fn planned(machine: &Machine, demands: &[Demand]) -> Vec<String> {
    let line = |ReplicaPlan { model, nodes, cpus, threads, .. }: &ReplicaPlan| {
        format!(
            "{model}: {} / {} / {} / {}",
            ranges(nodes),
            ranges(cpus),
            threads.prefill.len(),
            threads.decode.len()
        )
    };
    Plan::new(machine, demands).unwrap().replicas.iter().map(line).collect()
}

fn nodes(machine: &Machine, demand: Demand) -> Vec<Vec<usize>> {
    Plan::new(machine, &[demand]).unwrap().replicas.into_iter().map(|replica| replica.nodes).collect()
}

fn refusal(machine: &Machine, demands: &[Demand]) -> String {
    Plan::new(machine, demands).unwrap_err().to_string()
}

#[test]
fn two_xeons_get_a_replica_each_and_the_router_keeps_off_the_decode_cores() {
    assert_eq!(
        planned(&machine(XEON), &[model(18)]),
        ["0: 0 / 0-19,40-59 / 20 / 16", "0: 1 / 20-39,60-79 / 20 / 16"]
    );
    let plan = Plan::new(&machine(XEON), &[model(18)]).unwrap();
    assert_eq!(
        plan.replicas[1].threads,
        Threads { prefill: (20..40).collect(), decode: (24..40).collect(), are_loose: false }
    );
    assert_eq!(ranges(&plan.router_cpus), "0-3,20-23,40-43,60-63");
}

#[test]
fn threads_are_spread_evenly_over_chiplets() {
    let epyc = machine("pack:2 [numa(memory=192GiB)] l3:8 core:4 pu:1");
    let on_each_chiplet = |demands: &[Demand]| {
        let replicas =
            Plan::new(&epyc, demands).unwrap().replicas.into_iter().filter(|replica| replica.model == 0);
        let decode = replicas.map(|replica| replica.threads.decode).min_by_key(Vec::len).unwrap();
        let on = |chiplet| decode.iter().filter(|&cpu| cpu % 32 / 4 == chiplet).count();
        let mut counts = Vec::from_iter((0..8).map(on));
        counts.sort_unstable();
        counts
    };
    assert_eq!(on_each_chiplet(&[model(18)]), [3, 3, 3, 3, 3, 3, 4, 4]);
    assert_eq!(on_each_chiplet(&[model(18), model(1)]), [2, 3, 3, 3, 3, 3, 3, 3]);
    let sixteen = NonZeroUsize::new(16);
    let limited = with(model(18), |asked| (asked.threads, asked.prefill_threads) = (sixteen, sixteen));
    assert_eq!(on_each_chiplet(&[limited]), [2; 8]);
}

#[test]
fn the_slow_cores_are_the_ones_left_out() {
    let mut hybrid = machine("pack:1 [numa(memory=192GiB)] l3:1 core:24 pu:1");
    hybrid.nodes[0].cores[..8].iter_mut().for_each(|core| core.kind = 1);
    let decode =
        |demands: &[Demand]| ranges(&Plan::new(&hybrid, demands).unwrap().replicas[0].threads.decode);
    assert_eq!(decode(&[model(18)]), "0-7,13-23");
    assert_eq!(decode(&[model(18), encoder()]), "0-7,14-23");
    let eight = NonZeroUsize::new(8);
    assert_eq!(
        decode(&[with(model(18), |asked| (asked.threads, asked.prefill_threads) = (eight, eight))]),
        "0-7"
    );
}

#[test]
fn prediction_heads_are_taken_only_from_room_that_is_spare() {
    let planned = |heads_gib: u64| {
        let mut demand = model(100);
        let add = |plain: &Footprint| Footprint {
            with_heads: true,
            weights: plain.weights + heads_gib * GIB,
            ..*plain
        };
        demand.with_heads = demand.footprints.iter().map(add).collect();
        let Plan { replicas, .. } = Plan::new(&machine(XEON), &[demand]).unwrap();
        (replicas.len(), replicas[0].footprint.context, replicas[0].footprint.weights / GIB)
    };
    assert_eq!([planned(2), planned(40)], [(2, 131_072, 102), (2, 131_072, 100)]);
}

#[test]
fn a_larger_batch_is_taken_only_where_it_leaves_as_much_room_again() {
    let planned = |compute_gib: u64| {
        let larger_batch = Some(LargerBatch { tokens: 2048, state: GIB, compute: compute_gib * GIB });
        let mut demand = with(model(18), |overrides| overrides.never_lends = true);
        demand.footprints = vec![Footprint { batch_tokens: 512, larger_batch, ..demand.least() }];
        let replica = Plan::new(&machine(XEON), &[demand]).unwrap().replicas.swap_remove(0);
        assert_eq!(replica.bytes_by_node, [replica.footprint.bytes()]);
        (replica.footprint.batch_tokens, replica.footprint.compute / GIB, replica.reasons.join("\n"))
    };
    let (taken, declined) = (planned(80), planned(90));
    assert_eq!([(taken.0, taken.1), (declined.0, declined.1)], [(2048, 80), (512, 0)]);
    assert!(taken.2.contains("batches of 2048 tokens, so that each expert"), "{}", taken.2);
    assert!(declined.2.contains("batches of 512 tokens, because 2048 would take"), "{}", declined.2);
}

#[test]
fn cpu_ids_may_alternate_between_sockets() {
    let plan = Plan::new(&machine(XEON_ALTERNATING), &[model(18)]).unwrap();
    assert_eq!(plan.replicas.len(), 2);
    for (node, replica) in plan.replicas.into_iter().enumerate() {
        let every_other = |from: usize, to| Vec::from_iter((from + node..to).step_by(2));
        assert_eq!((replica.nodes, replica.cpus), (vec![node], every_other(0, 80)));
        assert_eq!(
            replica.threads,
            Threads { prefill: every_other(0, 40), decode: every_other(8, 40), are_loose: false }
        );
    }
}

#[test]
fn a_larger_model_spans_a_socket_first_and_the_machine_last() {
    let machine = machine(XEON_SUB_NUMA);
    assert_eq!(nodes(&machine, model(40)), [[0], [1], [2], [3]]);
    assert_eq!(nodes(&machine, model(120)), [[0, 1], [2, 3]]);
    assert_eq!(nodes(&machine, model(220)), [[0, 1, 2]]);
    assert_eq!(nodes(&machine, model(300)), [[0, 1, 2, 3]]);

    let plan = Plan::new(&machine, &[model(120)]).unwrap();
    assert_eq!(ranges(&plan.replicas[0].threads.decode), "2-9,12-19", "decode uses both nodes alike");
    assert!(
        plan.to_string()
            .contains("interleaved over 2 nodes, and about 50% of a thread's reads are from another")
    );
}

#[test]
fn unequal_nodes_hold_unequal_shares_only_where_the_overflow_stays_among_them() {
    let mut machine = machine(XEON_SUB_NUMA);
    [0, 2].into_iter().for_each(|node| machine.nodes[node].memory = Some(Memory::empty(32 * GIB)));
    assert_eq!(nodes(&machine, model(40)), [[1], [3]]);
    assert_eq!(nodes(&machine, model(110)), [[0, 1], [2, 3]]);
    // With every node as near as any other, the small ones' overflow could land anywhere.
    machine.nodes.iter_mut().for_each(|node| node.sockets = vec![0]);
    assert_eq!(nodes(&machine, model(110)), [[1, 3]]);
}

#[test]
fn an_interleaved_replica_never_counts_on_overflowing_a_node_that_it_shares() {
    let machine = machine("pack:2 [numa(memory=32GiB)] core:8 pu:1");
    let bound = |gib| with(model(gib), |overrides| overrides.nodes = Some(vec![0]));
    let in_memory = |gib| Plan::new(&machine, &[model(36), bound(gib)]).unwrap().models_in_memory();
    assert_eq!([in_memory(10), in_memory(18)], [2, 1]);
}

#[test]
fn a_replica_that_nobody_asked_for_spoils_nothing() {
    let small_nodes = machine("pack:2 [numa(memory=32GiB)] core:8 pu:1");
    let on = |gib, ids: &[usize]| with(model(gib), |overrides| overrides.nodes = Some(ids.into()));
    assert_eq!(
        planned(&small_nodes, &[on(20, &[0, 1]), on(14, &[1])]),
        ["0: 0 / 0-7 / 8 / 8", "1: 1 / 8-15 / 8 / 8"]
    );

    let eight_threads = with(model(18), |overrides| overrides.threads = NonZeroUsize::new(8));
    assert_eq!(nodes(&Machine { cpu_quota: Some(10.0), ..machine(XEON) }, eight_threads), [[0]]);
    assert_eq!(nodes(&Machine::synthetic(XEON, &CpuSet::from_range(19..=39)), model(18)), [[1]]);
    let plan = Plan::new(&machine(XEON_SUB_NUMA), &[on(20, &[0, 1]), model(14)]).unwrap();
    assert_eq!(
        Vec::from_iter(plan.replicas.iter().map(|it| (it.model, it.nodes[0]))),
        [(0, 0), (0, 1), (1, 2), (1, 3)]
    );
}

#[test]
fn memory_without_cores_is_the_last_resort() {
    let machine = machine("pack:2 [numa(memory=16GiB)] [numa(memory=64GiB)] core:4 pu:1");
    assert_eq!(nodes(&machine, model(8)), [[0], [2]]);
    assert_eq!(nodes(&machine, model(20)), [[0, 2]]);
    assert_eq!(nodes(&machine, model(40)), [[0, 1, 2]]);
}

#[test]
fn what_fits_nowhere_is_refused_with_the_bytes() {
    let mut machine = machine(XEON);
    let error = Plan::new(&machine, &[model(400)]).unwrap_err();
    let (needed, available) = (401 * GIB, 189 * GIB);
    assert!(
        error.is_permanent() && error.to_string().contains(&format!("needs {needed} bytes (401.0 GiB)")),
        "{error}"
    );
    assert!(error.to_string().contains(&format!("node 1 has {available} bytes")), "{error}");

    machine.nodes[1].memory = Some(Memory::new(192 * GIB, 10 * GIB));
    assert_eq!(nodes(&machine, model(18)), [[0]]);
    assert!(!Plan::new(&machine, &[model(300)]).unwrap_err().is_permanent());
}

#[test]
fn a_control_group_limits_replicas_and_threads() {
    let under = |cpu_quota, gib: Option<u64>| Machine {
        cpu_quota,
        memory_limit: gib.map(|gib| Memory::empty(gib * GIB)),
        ..machine(XEON)
    };
    assert_eq!(
        planned(&under(Some(5.9), None), &[model(18)]),
        ["0: 0 / 17-19,57-59 / 3 / 3", "0: 1 / 38-39,78-79 / 2 / 2"]
    );
    assert_eq!(planned(&under(Some(0.5), None), &[model(18)]), ["0: 0 / 19,59 / 1 / 1"]);
    assert_eq!(nodes(&under(None, Some(32)), model(18)), [[0]]);
    assert!(refusal(&under(None, Some(16)), &[model(18)]).contains("the control group's memory limit has"));
    let greedy = with(model(18), |overrides| overrides.threads = NonZeroUsize::new(8));
    assert!(refusal(&under(Some(4.0), None), &[greedy]).contains("the CPU quota allows 4"));
}

#[test]
fn the_context_follows_the_model_and_the_memory() {
    let context = |description, demand| {
        Plan::new(&machine(description), &[demand]).unwrap().replicas[0].footprint.context
    };
    assert_eq!(context(XEON, model(100)), 131_072, "twice as much would take over half of what is left");
    assert_eq!(context(XEON, model(18)), 65_536, "the cache stays below the weights");
    assert_eq!(context(XEON, model(1)), 8192);
    assert_eq!(context("[numa(memory=20GiB)] core:8 pu:2", model(18)), 4096);
}

#[test]
fn page_cache_is_kept_only_where_there_is_room_for_it() {
    let has_room = |gib| Plan::new(&machine(XEON), &[model(gib)]).unwrap().replicas[0].has_room_for_file;
    assert_eq!((has_room(18), has_room(100)), (true, false));
}

#[test]
fn more_replicas_than_nodes_divide_the_cores() {
    let machine = Machine::synthetic("pack:2 [numa(memory=64GiB)] core:4 pu:1", &CpuSet::from_range(0..=5));
    let of = |count| with(model(1), |overrides| overrides.replicas = NonZeroUsize::new(count));
    assert_eq!(planned(&machine, &[of(1)]), ["0: 0 / 0-3 / 4 / 4"]);
    assert_eq!(
        planned(&machine, &[of(3)]),
        ["0: 0 / 0-1 / 2 / 2", "0: 0 / 2-3 / 2 / 2", "0: 1 / 4-5 / 2 / 2"]
    );
    assert!(refusal(&machine, &[of(7)]).contains("7 replicas need a physical core each, but only 6"));
}

#[test]
fn fewer_replicas_than_listed_nodes_divide_the_nodes() {
    for cores in [1, 8] {
        let machine = machine(&format!("pack:4 [numa(memory=64GiB)] core:{cores} pu:1"));
        let on_all = |count| {
            with(model(1), |own| {
                (own.nodes, own.replicas) = (Some(vec![0, 1, 2, 3]), NonZeroUsize::new(count))
            })
        };
        assert_eq!(nodes(&machine, on_all(1)), [[0, 1, 2, 3]]);
        assert_eq!(nodes(&machine, on_all(2)), [[0, 1], [2, 3]]);
        assert_eq!(nodes(&machine, on_all(3)), [[0], [1], [2]]);
    }
}

#[test]
fn replicas_that_span_nodes_share_none_while_others_are_idle() {
    let four_sockets = machine("pack:4 [numa(memory=64GiB)] core:8 pu:1");
    let on = |demands: &[Demand]| {
        Vec::from_iter(Plan::new(&four_sockets, demands).unwrap().replicas.into_iter().map(|own| own.nodes))
    };
    assert_eq!(on(&[with(model(70), |own| own.replicas = NonZeroUsize::new(2))]), [[0, 1], [2, 3]]);
    assert_eq!(on(&[model(71), model(70)]), [[0, 1], [2, 3]]);
}

#[test]
fn two_models_get_a_socket_each_and_a_small_one_spare_cores() {
    let machine = machine(XEON);
    assert_eq!(
        planned(&machine, &[model(42), model(5)]),
        ["0: 0 / 0-19,40-59 / 20 / 16", "1: 1 / 20-39,60-79 / 20 / 16"]
    );
    assert_eq!(
        planned(&machine, &[model(18), model(1)]),
        ["0: 0 / 0-19,40-59 / 20 / 16", "0: 1 / 22-39,62-79 / 18 / 14", "1: 1 / 20-21,60-61 / 2 / 2"]
    );
}

#[test]
fn overrides_are_followed_and_the_other_models_make_way() {
    let machine = machine(XEON);
    let on_first = with(model(12), |overrides| overrides.nodes = Some(vec![0]));
    assert_eq!(
        planned(&machine, &[model(18), on_first]),
        ["0: 1 / 20-39,60-79 / 20 / 16", "1: 0 / 0-19,40-59 / 20 / 16"]
    );
    let on_cpus = with(model(12), |overrides| overrides.cpus = Some(vec![0, 1, 42]));
    assert_eq!(
        planned(&machine, &[model(18), on_cpus]),
        ["0: 0 / 3-19,43-59 / 17 / 14", "0: 1 / 20-39,60-79 / 20 / 16", "1: 0 / 0-1,42 / 3 / 3"]
    );
    let across = with(model(18), |overrides| {
        (overrides.nodes, overrides.replicas) = (Some(vec![0, 1]), NonZeroUsize::new(1));
        (overrides.threads, overrides.prefill_threads) = (NonZeroUsize::new(4), NonZeroUsize::new(6));
    });
    assert_eq!(planned(&machine, &[across]), ["0: 0-1 / 0-2,20-22,40-42,60-62 / 6 / 4"]);
}

#[test]
fn an_override_that_cannot_work_is_refused() {
    let refused = |changes: &[fn(&mut Overrides)]| {
        refusal(&machine(XEON), &Vec::from_iter(changes.iter().map(|&change| with(model(100), change))))
    };
    for (message, expected) in [
        (
            refused(&[|it| it.nodes = Some(vec![2])]),
            "asks for node 2, but this process may use only nodes 0-1",
        ),
        (
            refused(&[|it| it.cpus = Some(vec![79, 80, 81])]),
            "asks for CPUs 80-81, but this process may use only CPUs 0-79",
        ),
        (
            refused(&[|it| (it.nodes, it.cpus) = (Some(vec![0]), Some(vec![20]))]),
            "CPU 20 outside its `nodes`",
        ),
        (
            refused(&[|it| it.cpus = Some(vec![3]), |it| it.cpus = Some(vec![43])]),
            "both ask for the core of CPU 3",
        ),
        (
            refused(&[|it| it.threads = NonZeroUsize::new(21)]),
            "21 threads, but a replica of it can have only 20",
        ),
        (refused(&[|it| (it.cpus, it.replicas) = (Some(vec![0]), NonZeroUsize::new(2))]), "no core is left"),
        (
            refused(&[|it| (it.nodes, it.replicas) = (Some(vec![0]), NonZeroUsize::new(2))]),
            "after 1 other replica, node 0 has",
        ),
    ] {
        assert!(message.contains(expected), "{message}");
    }
}

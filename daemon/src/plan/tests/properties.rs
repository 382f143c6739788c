//! What holds for every plan, on random machines with random models.

use std::collections::BTreeSet;

use fastrand::Rng;

use super::*;
use crate::host::{Core, Node};

fn sometimes<T>(rng: &mut Rng, make: impl FnOnce(&mut Rng) -> T) -> Option<T> {
    (rng.u8(..6) == 0).then(|| make(rng))
}

fn random_machine(rng: &mut Rng) -> Machine {
    let mut cpus: Vec<_> = (0..400).collect();
    rng.shuffle(&mut cpus);
    let (siblings, per_socket) = (rng.usize(1..=2), rng.usize(1..=4));
    let mut nodes = Vec::new();
    for index in 0..rng.usize(1..=8) {
        let (socket, total) = (index / per_socket, rng.u64(4..64) * GIB);
        let core = |at: usize| Core {
            socket,
            cache: Some(at / 6),
            kind: at % 2,
            cpus: cpus.split_off(cpus.len() - siblings),
        };
        nodes.push(Node {
            id: 9 * index + rng.usize(..9),
            sockets: vec![socket],
            cores: (0..rng.usize(..24).saturating_sub(3)).map(core).collect(),
            memory: Some(Memory::new(total, rng.u64(total / 4..=total))),
            distances: Default::default(),
        });
    }
    let cpu_quota = sometimes(rng, |rng| 40.0 * rng.f64());
    let memory_limit = sometimes(rng, |rng| Memory::empty(rng.u64(8..200) * GIB));
    Machine { nodes, cpu_quota, memory_limit, ..Machine::default() }
}

fn random_model(rng: &mut Rng, machine: &Machine) -> Demand {
    let some_of = |rng: &mut Rng, all: Vec<usize>| all.into_iter().filter(|_| rng.u8(..3) == 0).collect();
    let count = |rng: &mut Rng| NonZeroUsize::new(rng.usize(1..6)).unwrap();
    let overrides = Overrides {
        replicas: sometimes(rng, count),
        context: None,
        prompt_cache_bytes: None,
        nodes: sometimes(rng, |rng| some_of(rng, machine.nodes.iter().map(|node| node.id).collect())),
        cpus: sometimes(rng, |rng| some_of(rng, machine.cpus())),
        threads: sometimes(rng, count),
        prefill_threads: sometimes(rng, count),
        never_lends: false,
        never_splits: false,
    };
    let scale = rng.u32(1..8);
    let keeping = sometimes(rng, |_| Keeping::Always).unwrap_or_default();
    let mut demand = Demand { overrides, keeping, ..model(rng.u64(1..=1 << scale)) };
    demand
        .footprints
        .iter_mut()
        .for_each(|footprint| (footprint.packed_weights, footprint.reader) = (footprint.weights, GIB / 8));
    demand
}

fn check(plan: &Plan, demands: &[Demand]) {
    let Plan { machine, replicas, .. } = plan;
    let cores: Vec<_> =
        machine.nodes.iter().flat_map(|node| node.cores.iter().map(|core| (node.id, core))).collect();
    let core_of =
        |cpu: &usize| cores.iter().position(|(_, core)| core.cpus.contains(cpu)).expect("an allowed CPU");
    let (mut taken, mut shared) = (BTreeSet::new(), BTreeSet::new());
    for ReplicaPlan { model, nodes, cpus, threads, footprint, bytes_by_node, shares, takes_turns, .. } in
        replicas
    {
        let own: BTreeSet<_> = cpus.iter().map(core_of).collect();
        assert!(
            own.iter().all(|&core| nodes.contains(&cores[core].0) && (*takes_turns || taken.insert(core)))
        );
        shared.extend(own.into_iter().filter(|_| *takes_turns));
        for phase in [&threads.prefill, &threads.decode] {
            assert!(!phase.is_empty() && phase.iter().all(|cpu| cpus.contains(cpu)));
            assert_eq!(phase.iter().map(core_of).collect::<BTreeSet<_>>().len(), phase.len());
        }
        assert_eq!(bytes_by_node.iter().sum::<u64>(), footprint.bytes());
        assert!(shares.is_empty() || shares.iter().map(|share| &share.node).eq(nodes));
        for (share, &bytes) in shares.iter().zip(bytes_by_node) {
            assert!(share.bytes <= bytes && share.cpus.iter().all(|cpu| cores[core_of(cpu)].0 == share.node));
        }

        let asked = &demands[*model].overrides;
        let within = |got: &[usize], asked: &Option<Vec<usize>>| {
            asked.iter().all(|asked| got.iter().all(|it| asked.contains(it)))
        };
        assert!(within(nodes, &asked.nodes) && within(cpus, &asked.cpus));
        assert!(asked.threads.is_none_or(|count| count.get() == threads.decode.len()));
        assert!(asked.prefill_threads.is_none_or(|count| count.get() == threads.prefill.len()));
    }
    for (model, demand) in demands.iter().enumerate() {
        let count = replicas.iter().filter(|replica| replica.model == model).count();
        assert!(
            demand
                .overrides
                .replicas
                .map_or(count > 0, |asked| asked.get() == count || demand.keeping == Keeping::Always)
        );
    }
    assert!(taken.is_disjoint(&shared));
    // Any one replica can be loaded beside all that always are.
    let is_firm = |replica: &&ReplicaPlan| !replica.takes_turns || replica.residence == Residence::Always;
    for replica in replicas {
        let loaded = replicas.iter().filter(|other| is_firm(other) || std::ptr::eq(*other, replica));
        let bytes = loaded
            .flat_map(ReplicaPlan::bytes_on_nodes)
            .chain(plan.readers.iter().map(|reader| (reader.node, reader.bytes)));
        assert!(plan.charge(bytes).iter().zip(plan.budgets()).all(|(&bytes, budget)| bytes <= budget));
    }
    assert!(machine.cpu_quota.is_none_or(|quota| (taken.len() + shared.len()) as f64 <= quota.max(1.0)));

    let decoding: BTreeSet<_> =
        replicas.iter().flat_map(|replica| &replica.threads.decode).map(core_of).collect();
    assert!(!plan.router_cpus.is_empty());
    assert!(
        decoding.len() == cores.len() || plan.router_cpus.iter().all(|cpu| !decoding.contains(&core_of(cpu)))
    );
}

#[test]
fn cpus_are_disjoint_and_allowed_and_no_node_is_overfilled() {
    let (mut plans, mut spanning, mut in_turns) = (0, 0, 0);
    for seed in 0..4000 {
        println!("seed {seed}");
        let rng = &mut Rng::with_seed(seed);
        let machine = random_machine(rng);
        let demands: Vec<_> = (0..rng.usize(1..=4)).map(|_| random_model(rng, &machine)).collect();
        if let Ok(plan) = Plan::new(&machine, &demands) {
            check(&plan, &demands);
            plans += 1;
            in_turns += usize::from(!plan.readers.is_empty());
            spanning += usize::from(plan.replicas.iter().any(|replica| replica.nodes.len() > 1));
        }
    }
    assert!(
        plans > 1500 && spanning > 300 && in_turns > 300,
        "{plans} plans: {spanning} span nodes, {in_turns} take turns"
    );
}

#[test]
fn a_lone_model_is_refused_only_if_the_whole_machine_cannot_hold_it() {
    for seed in 0..2000 {
        let rng = &mut Rng::with_seed(seed);
        let (machine, demand) = (random_machine(rng), model(rng.u64(1..200)));
        let room: u64 = machine.nodes.iter().map(|node| node.memory.unwrap().available).sum();
        let room = machine.memory_limit.map_or(room, |limit| limit.available.min(room));
        let should_fit = demand.least().bytes() <= room && !machine.cpus().is_empty();
        assert_eq!(Plan::new(&machine, &[demand]).is_ok(), should_fit, "seed {seed}");
    }
}

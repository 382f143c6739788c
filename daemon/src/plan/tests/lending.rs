//! Replicas that help each other, and one that is split over its nodes.

use super::*;

/// Our kernels hold all of its weights but 2 GiB.
fn packed(weights_gib: u64) -> Demand {
    let mut demand = model(weights_gib);
    demand.footprints.iter_mut().for_each(|footprint| footprint.packed_weights = footprint.weights - 2 * GIB);
    demand
}

fn first_replica(machine: &Machine, demand: Demand) -> ReplicaPlan {
    Plan::new(machine, &[demand]).unwrap().replicas.remove(0)
}

#[test]
fn a_model_that_fits_no_node_is_split_by_rows() {
    let plan = Plan::new(&machine(XEON_ALTERNATING), &[packed(250)]).unwrap();
    let share = |node| Share { node, cpus: (node..40).step_by(2).collect(), bytes: 124 * GIB };
    assert_eq!(plan.replicas[0].shares, [share(0), share(1)]);
    let text = plan.to_string();
    assert!(
        text.contains(" split ") && text.contains("124.0 GiB on node 0, 124.0 GiB on node 1; 2.0 GiB"),
        "{text}"
    );
    assert_eq!(first_replica(&machine(XEON), packed(100)).shares, []);
}

#[test]
fn a_smaller_node_gets_a_smaller_share() {
    let mut machine = machine(XEON);
    machine.nodes[0].memory = Some(Memory::empty(64 * GIB));
    let ReplicaPlan { shares, bytes_by_node, .. } = first_replica(&machine, packed(220));
    assert!(shares[0].bytes > 60 * GIB && shares[0].bytes <= bytes_by_node[0] && shares[1].bytes > 150 * GIB);
}

#[test]
fn what_cannot_be_split_is_interleaved_and_the_plan_says_why() {
    let with_cxl = machine("pack:1 [numa(memory=192GiB)] [numa(memory=192GiB)] core:8 pu:1");
    let cases = [
        (machine(XEON), model(250), "only weights that our kernels compute"),
        (machine(XEON), with(packed(250), |own| own.never_splits = true), "the config forbids"),
        (machine(XEON), with(packed(250), |own| own.threads = NonZeroUsize::new(1)), "a thread on each node"),
        (with_cxl, packed(250), "a thread on each node"),
    ];
    for (machine, demand, cause) in cases {
        let ReplicaPlan { shares, reasons, .. } = first_replica(&machine, demand);
        assert!(
            shares.is_empty() && reasons[0].contains(cause) && reasons[0].contains("interleaved"),
            "{reasons:?}"
        );
    }
}

#[test]
fn a_lender_has_room_for_as_much_of_each_siblings_cache_as_memory_allows() {
    let copied = |description, weights_gib| {
        let ReplicaPlan { mailbox, footprint, .. } = first_replica(&machine(description), model(weights_gib));
        mailbox.map(|mailbox| 8 * mailbox.cache_bytes / footprint.state)
    };
    assert_eq!(copied(XEON, 4), Some(8));
    assert!(matches!(copied(XEON_SUB_NUMA, 60), Some(0..8)));
    assert_eq!(copied("pack:1 [numa(memory=192GiB)] core:8 pu:1", 4), None);
}

#[test]
fn a_running_models_mailbox_is_not_given_to_another_model() {
    let machine = machine("pack:2 [numa(memory=32GiB)] core:8 pu:1");
    let on_both = |gib| {
        with(model(gib), |own| (own.replicas, own.prompt_cache_bytes) = (NonZeroUsize::new(2), Some(0)))
    };
    let ReplicaPlan { footprint, mailbox, .. } = first_replica(&machine, on_both(8));
    let running = Demand { footprints: vec![footprint], mailbox, ..on_both(8) };
    let replanned = first_replica(&machine, running.clone());
    assert_eq!((replanned.footprint, replanned.mailbox.unwrap().bytes), (footprint, mailbox.unwrap().bytes));
    // Its weights and its cache would leave room for these, but its mailbox does not.
    let plan = Plan::new(&machine, &[running, on_both(12)]).unwrap();
    assert!(plan.planned_bytes(0) == plan.budgets()[0] && plan.replicas[0].takes_turns);
}

//! Models that outnumber the nodes.

use std::time::Duration;

use super::*;

const ONE_NODE: &str = "pack:1 [numa(memory=64GiB)] core:20 pu:1";

fn keeping(demand: Demand, keeping: Keeping) -> Demand {
    Demand { keeping, ..demand }
}

#[test]
fn each_gets_all_of_every_node_and_those_that_fit_stay_loaded() {
    let plan = Plan::new(&machine(XEON), &[model(18), model(40), model(5)]).unwrap();
    assert!(plan.replicas.iter().all(|replica| replica.takes_turns && replica.threads.prefill.len() == 20));
    assert_eq!((plan.replicas.len(), plan.readers.len()), (6, 3));
    let on_first = plan.replicas.iter().filter(|replica| replica.nodes == [0]);
    assert!(on_first.map(|replica| replica.footprint.bytes()).sum::<u64>() <= 189 * GIB);
    assert!(plan.to_string().contains("3 models take turns on their cores; all of them stay loaded"));
}

#[test]
fn five_models_with_room_for_two_are_served_and_two_fit_however_they_have_grown() {
    for gib in [16, 20, 30] {
        let plan = Plan::new(&machine(ONE_NODE), &vec![model(gib); 5]).unwrap();
        assert_eq!(plan.models_in_memory(), 2, "{gib}");
        assert!(
            gib == 30 || plan.replicas[0].footprint.context > 4096,
            "a third would fit only with no context"
        );
    }
}

#[test]
fn a_model_that_fills_the_node_does_not_stunt_the_others() {
    let plan = Plan::new(&machine(ONE_NODE), &[model(61), model(18), model(18)]).unwrap();
    assert_eq!(
        Vec::from_iter(plan.replicas.iter().map(|replica| replica.footprint.context)),
        [4096, 16_384, 16_384]
    );
}

#[test]
fn a_small_encoder_and_a_model_with_set_threads_keep_cores_of_their_own() {
    let four_threads = with(model(5), |own| own.threads = NonZeroUsize::new(4));
    assert_eq!(
        planned(&machine(ONE_NODE), &[model(18), encoder(), model(1), four_threads]),
        ["0: 0 / 6-19 / 14 / 11", "1: 0 / 0-1 / 2 / 2", "2: 0 / 6-19 / 14 / 11", "3: 0 / 2-5 / 4 / 4"]
    );
}

#[test]
fn threads_that_cannot_divide_a_node_are_taken_in_turns() {
    let sixteen = with(model(5), |own| own.threads = NonZeroUsize::new(16));
    assert_eq!(
        planned(&machine(ONE_NODE), &[sixteen.clone(), sixteen]),
        ["0: 0 / 0-15 / 16 / 16", "1: 0 / 0-15 / 16 / 16"]
    );
}

#[test]
fn two_that_each_need_the_whole_machine_take_turns_beside_one_that_fits_a_node() {
    let plan = Plan::new(&machine(XEON), &[model(250), model(250), model(18)]).unwrap();
    assert_eq!(Vec::from_iter(plan.replicas.iter().map(|replica| replica.nodes.len())), [2, 2, 1, 1]);
}

#[test]
fn every_model_must_fit_beside_those_that_are_kept_loaded() {
    let kept = |gib| keeping(model(gib), Keeping::Always);
    let plan = Plan::new(&machine(XEON), &[model(50), kept(100), kept(100)]).unwrap();
    let seats = plan
        .replicas
        .iter()
        .map(|replica| (replica.model, replica.nodes[0], replica.residence == Residence::Always));
    assert_eq!(Vec::from_iter(seats), [(0, 0, false), (0, 1, false), (1, 0, true), (2, 1, true)]);
    assert!(refusal(&machine(ONE_NODE), &[model(40), kept(30)]).contains("`40 GiB` does not fit"));
}

#[test]
fn models_with_one_replica_each_spread_over_the_nodes() {
    let single = with(model(18), |own| own.replicas = NonZeroUsize::new(1));
    let plan = Plan::new(&machine(XEON), &vec![single; 4]).unwrap();
    assert_eq!(Vec::from_iter(plan.replicas.iter().map(|replica| replica.nodes[0])), [0, 1, 0, 1]);
}

#[test]
fn a_lone_model_that_idles_out_gets_a_reader() {
    let plan =
        Plan::new(&machine(XEON), &[keeping(model(18), Keeping::UntilIdleFor(Duration::from_secs(9)))])
            .unwrap();
    assert_eq!((plan.readers.len(), plan.replicas.len(), plan.replicas[0].takes_turns), (1, 2, false));
}

//! A model that is lent to, or split over nodes, gives the bits of one that is whole and alone.

use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use numaserve_kernels::{Kernels, Streaming};
use numaserve_llama::{
    CacheType, Context, ContextSettings, Extent, Lender, Model, NodeShare, Siblings, Split, StatePart,
};

use crate::support::*;

const MODELS: [&str; 10] = [
    "deepseek2",
    "gemma2",
    "gemma3",
    "gemma4",
    "gpt-oss",
    "granitehybrid",
    "llama",
    "phi2",
    "qwen35moe",
    "qwen3moe",
];
const ROOM_FOR_ANY_CACHE: usize = 1 << 30;

/// Each share has one thread, on the CPU of its number.
fn load(name: &str, share_sizes: &[u64]) -> Arc<Model> {
    let share = |(cpu, &bytes)| NodeShare { node: 0, cpus: vec![cpu], bytes };
    let split = &Split(share_sizes.iter().enumerate().map(share).collect());
    let (path, kernels) = (generated(&format!("tiny-models/{name}.gguf")), Some(Kernels::available()[0]));
    Model::open(&path, kernels, Extent::Whole, false, split, &mut |_| {}).unwrap().into()
}

fn unpinned(threads: usize) -> ContextSettings {
    ContextSettings { cpus: (0..threads).collect(), are_pinned: false, ..settings(1024) }
}

fn seat(folder: &Path, own_seat: usize, seats: usize) -> Siblings {
    let sockets = (0..seats).map(|seat| folder.join(seat.to_string())).collect();
    let core_flags = (0..seats).map(|seat| folder.join(format!("{seat}.taken"))).collect();
    Siblings {
        edition: 7,
        sockets,
        core_flags,
        own_seat,
        others: (0..seats).filter(|&seat| seat != own_seat).collect(),
    }
}

fn lend(model: &Arc<Model>, threads: usize, siblings: &Siblings, cache_bytes: usize) -> Arc<Lender> {
    let arithmetic = (Kernels::available()[0], Streaming::default());
    Lender::start(Arc::clone(model), arithmetic, &unpinned(threads), siblings, ("tested", cache_bytes))
        .unwrap()
}

/// Changes the KV cache in every way that a worker does, so that a lender's copy of it is outdated again and again.
/// Every fourth step is given to `aside`.
fn history(model: &Model, context: &mut Context, aside: impl Fn(&mut dyn FnMut())) -> Vec<u32> {
    context.find_state_layout().unwrap();
    let (mut bits, mut steps) = (Vec::new(), 0);
    let mut go_on = |context: &mut Context, seed, sizes: &[usize]| {
        let tokens = random_tokens(model, seed, sizes.iter().sum());
        let mut rest = &tokens[..];
        for &size in sizes {
            let batch = rest.split_off(..size).unwrap();
            let mut step =
                || bits.extend(context.decode(batch, 1, &NEVER).unwrap().iter().map(|logit| logit.to_bits()));
            steps += 1;
            if steps % 4 == 0 { aside(&mut step) } else { step() }
        }
        tokens
    };
    let answer = [&[1; 20][..], &[3, 8, 16, 1, 70, 1, 1]].concat();
    let tokens = go_on(context, 1, &[200, 101]);
    let (mut rows, mut checkpoint) = (
        vec![0; tokens.len() * context.state_shape().row_bytes],
        vec![0; context.state_bytes(StatePart::Checkpoint)],
    );
    context.save_rows(0..tokens.len(), &mut rows);
    assert!(context.save_state(StatePart::Checkpoint, &mut checkpoint));
    go_on(context, 2, &[&answer[..], &[300], &answer].concat());
    assert!(context.rewind(tokens.len(), &checkpoint));
    go_on(context, 3, &answer);
    context.clear();
    go_on(context, 4, &[&[333][..], &answer].concat());
    context.restore_rows(0..tokens.len(), &rows);
    assert!(context.resume(&tokens, &checkpoint));
    go_on(context, 5, &answer);
    bits
}

fn whole_and_alone(name: &str, settings: &ContextSettings) -> Vec<u32> {
    let model = load(name, &[]);
    history(&model, &mut Context::new(&model, settings).unwrap(), |step| step())
}

#[test]
fn lenders_change_no_bit_whatever_happens_to_the_cache() {
    let _cores = cores();
    let quantized = ["gpt-oss", "llama"].map(|name| (name, CacheType::Q8_0));
    for (index, (name, cache_type)) in
        MODELS.map(|name| (name, CacheType::F16)).into_iter().chain(quantized).enumerate()
    {
        let (model, settings) = (load(name, &[]), ContextSettings { cache_type, ..unpinned(1) });
        let (folder, seats) = (tempfile::tempdir().unwrap(), 2 + index % 3 / 2);
        let lenders = Vec::from_iter(
            (1..seats).map(|own| lend(&model, 1, &seat(folder.path(), own, seats), ROOM_FOR_ANY_CACHE)),
        );
        let mut context = Context::new(&model, &settings).unwrap();
        context.borrow_from(&seat(folder.path(), 0, seats)).unwrap();
        let lent = history(&model, &mut context, |step| lenders[0].pausing(step));
        assert!(lent == whole_and_alone(name, &settings), "{name}");
        assert!(context.take_borrowed().exchanges > 0, "{name}");
    }
}

#[test]
fn a_cache_crosses_once_and_only_where_there_is_room() {
    let (_cores, model) = (cores(), load("llama", &[]));
    let [with_room, without] = [ROOM_FOR_ANY_CACHE, 0].map(|cache_bytes| {
        let (folder, mut context) =
            (tempfile::tempdir().unwrap(), Context::new(&model, &unpinned(1)).unwrap());
        lend(&model, 1, &seat(folder.path(), 1, 2), cache_bytes);
        context.borrow_from(&seat(folder.path(), 0, 2)).unwrap();
        while context.take_borrowed().exchanges == 0 {
            context.clear();
            context.decode(&[1; 40], 1, &NEVER).unwrap();
        }
        context.find_state_layout().unwrap();
        context.decode(&random_tokens(&model, 1, 512), 1, &NEVER).unwrap();
        context.decode(&random_tokens(&model, 2, 64), 1, &NEVER).unwrap();
        (context.take_borrowed().cache_bytes, context.state_shape().row_bytes)
    });
    // Attention looks at whole steps of 256 keys, and the second batch's own are all that have changed.
    assert_eq!((with_room.0, without.0), (768 * with_room.1, 0));
}

#[test]
fn a_split_changes_no_bit() {
    let _cores = cores();
    for (name, sizes) in
        MODELS.into_iter().zip([&[1, 1][..], &[5, 2], &[1, 1], &[3, 1, 9]].into_iter().cycle())
    {
        let (model, settings) = (load(name, sizes), unpinned(sizes.len()));
        let split = history(&model, &mut Context::new(&model, &settings).unwrap(), |step| step());
        assert!(split == whole_and_alone(name, &settings), "{name}");
    }
}

#[test]
fn replicas_that_are_split_unlike_each_other_can_lend() {
    let (_cores, folder, name) = (cores(), tempfile::tempdir().unwrap(), "qwen35moe");
    lend(&load(name, &[1, 3]), 2, &seat(folder.path(), 1, 2), ROOM_FOR_ANY_CACHE);
    let model = load(name, &[2, 1]);
    let mut context = Context::new(&model, &unpinned(2)).unwrap();
    context.borrow_from(&seat(folder.path(), 0, 2)).unwrap();
    assert!(history(&model, &mut context, |step| step()) == whole_and_alone(name, &unpinned(2)));
    assert!(context.take_borrowed().exchanges > 0);
}

/// A share's threads are known by ggml's order of giving out CPUs.
#[test]
fn the_calling_thread_gets_the_last_cpu() {
    let (_cores, model, settings) = (cores(), load("llama", &[]), settings(512));
    Context::new(&model, &settings).unwrap().decode(&[1], 1, &NEVER).unwrap();
    assert_eq!(nix::sched::sched_getcpu().ok(), settings.cpus.last().copied());
}

#[test]
fn nobody_borrows_cores_that_another_model_has() {
    let (_cores, model, folder) = (cores(), load("llama", &[]), tempfile::tempdir().unwrap());
    let flag = std::fs::File::create(&seat(folder.path(), 1, 2).core_flags[1]).unwrap();
    flag.write_all_at(&[0], 0).unwrap();
    lend(&model, 1, &seat(folder.path(), 1, 2), 0);
    let mut context = Context::new(&model, &unpinned(1)).unwrap();
    context.borrow_from(&seat(folder.path(), 0, 2)).unwrap();
    let mut is_helped = || {
        context.clear();
        context.decode(&[1; 200], 1, &NEVER).unwrap();
        context.take_borrowed().exchanges > 0
    };
    for is_taken in [false, true, false] {
        flag.write_all_at(&[is_taken.into()], 0).unwrap();
        assert_eq!((0..if is_taken { 30 } else { 3000 }).any(|_| is_helped()), !is_taken);
    }
}

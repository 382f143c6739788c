//! Whole models on our kernels against the same files on llama.cpp's own code.

mod support;

use std::path::Path;

use numaserve_kernels::Kernels;
use numaserve_llama::{Context, Model};
use support::*;

/// The logits of a prefill's last tokens, and then of some decoded one at a time.
fn logits(path: &Path, kernels: Option<Kernels>) -> (usize, [Vec<f32>; 2]) {
    let model = Model::load(path, kernels).unwrap();
    let mut context = Context::new(&model, &settings(512)).unwrap();
    let tokens = model.tokenize(PROSE, true, false).unwrap();
    let prefill = context.decode(&tokens[..200], 64, &NEVER).unwrap().to_vec();
    let decode = tokens[200..216]
        .iter()
        .flat_map(|&token| context.decode(&[token], 1, &NEVER).unwrap().to_vec())
        .collect();
    assert_eq!(context.own_nodes() > 0, kernels.is_some(), "the setting decides whose code runs");
    (model.vocabulary_size(), [prefill, decode])
}

fn assert_agrees(path: &Path, most_divergence: f64) {
    let _cores = cores();
    let (vocabulary, stock) = logits(path, None);
    for kernels in Kernels::available() {
        for (phase, (stock, ours)) in
            ["prefill", "decode"].iter().zip(stock.iter().zip(logits(path, Some(kernels)).1))
        {
            let divergence = divergence(stock, &ours, vocabulary);
            println!("{} {} {phase}: {divergence:.2e}", path.display(), kernels.name());
            assert!(divergence < most_divergence, "{} {phase}: {divergence}", kernels.name());
        }
    }
}

#[test]
fn the_stand_ins_agree() {
    for name in ["qwen3-30b-a3b", "qwen3.5-35b-a3b", "qwen3-next-80b-a3b", "qwen3.5-2b", "gpt-oss-20b"] {
        assert_agrees(&stand_in(name), 1e-4);
    }
}

/// Trained weights amplify rounding: llama.cpp's own two paths for one file differ about as much.
#[test]
fn a_dense_model_with_a_tied_head_agrees() {
    assert_agrees(&pulled(SMALL), 5e-3);
}

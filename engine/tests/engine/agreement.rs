//! Whole models on our kernels against the same files on llama.cpp's own code.

use std::path::Path;

use crate::support::*;
use numaserve_engine::divergence;
use numaserve_kernels::Kernels;
use numaserve_llama::{Context, Model};

struct Run {
    vocabulary: usize,
    /// Of a prefill's last tokens, and then of some decoded one at a time.
    logits: [Vec<f32>; 2],
    barriers_in_decode: u32,
    operators: Vec<String>,
}

fn run(path: &Path, kernels: Option<Kernels>) -> Run {
    let model = Model::load(path, kernels).unwrap();
    let mut context = Context::new(&model, &settings(512)).unwrap();
    let tokens = model.tokenize(PROSE, true, false).unwrap();
    let prefill = context.decode(&tokens[..200], 64, &NEVER).unwrap().to_vec();
    let before = context.barriers();
    let decode = tokens[200..216]
        .iter()
        .flat_map(|&token| context.decode(&[token], 1, &NEVER).unwrap().to_vec())
        .collect();
    let barriers_in_decode = context.barriers() - before;
    assert_eq!(context.own_nodes() > 0, kernels.is_some(), "the setting decides whose code runs");
    if kernels.is_some() {
        assert!(
            usize::try_from(barriers_in_decode).unwrap() >= 16 * context.own_nodes(),
            "each step ends in one"
        );
    }
    let batches = |context: &mut Context| {
        [1, 20].iter().try_for_each(|&size| context.decode(&tokens[..size], 1, &NEVER).map(drop))
    };
    let operators = context.profile(batches).unwrap().0.into_keys().collect();
    Run { vocabulary: model.vocabulary_size(), logits: [prefill, decode], barriers_in_decode, operators }
}

fn assert_agrees(path: &Path, most_divergence: f64) {
    let _cores = cores();
    let stock = run(path, None);
    for kernels in Kernels::available() {
        let (ours, label) = (run(path, Some(kernels)), format!("{} on {}", path.display(), kernels.name()));
        for (index, phase) in ["prefill", "decode"].iter().enumerate() {
            let divergence = divergence(&stock.logits[index], &ours.logits[index], stock.vocabulary);
            println!("{label}, {phase}: {divergence:.2e}");
            assert!(divergence < most_divergence, "{label}, {phase}: {divergence}");
        }
        let barriers = (ours.barriers_in_decode, stock.barriers_in_decode);
        assert!(barriers.0 * 100 <= barriers.1 * 60, "{label}: barriers {barriers:?}");

        // A fusion that stops matching is still right, only slow, so nothing else would notice.
        let heavy = ["MUL_MAT", "FLASH_ATTN", "GLU", "NORM", "DELTA_NET", "CONV", "CONCAT", "CPY"];
        let is_left =
            |name: &&String| name.starts_with("llama.cpp's") && heavy.iter().any(|op| name.contains(op));
        assert_eq!(ours.operators.iter().find(is_left), None, "{label}");
        let has = |start: &str| ours.operators.iter().any(|name| name.starts_with(start));
        assert_eq!(has("expert product"), has("experts' weighted sum"), "{label}");
    }
}

/// Rounding gives up to 1.3e-5, and one row in 16 dropped from the expert products alone at least 3.8e-5.
#[test]
fn the_stand_ins_agree() {
    for name in ["qwen3-30b-a3b", "qwen3.5-35b-a3b", "qwen3-next-80b-a3b", "qwen3.5-2b", "gpt-oss-20b"] {
        assert_agrees(&stand_in(name), 3e-5);
    }
}

/// Trained weights amplify rounding: llama.cpp's own two paths for one file differ about as much.
#[test]
fn a_dense_model_with_a_tied_head_agrees() {
    assert_agrees(&pulled(SMALL), 5e-3);
}

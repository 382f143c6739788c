//! Whole models on our kernels against the same files on llama.cpp's own code.

use std::path::Path;

use crate::support::*;
use numaserve_kernels::Kernels;
use numaserve_llama::{Context, Model};
use numaserve_worker::divergence;

struct Run {
    vocabulary: usize,
    /// Of a prefill's last tokens, and then of some decoded one at a time.
    logits: [Vec<f32>; 2],
    barriers_in_decode: u32,
    steps_in_a_token: usize,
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
    let steps_in_a_token = context.own_steps();
    assert_eq!(steps_in_a_token > 0, kernels.is_some(), "the setting decides whose code runs");
    assert!(usize::try_from(barriers_in_decode).unwrap() >= 16 * steps_in_a_token, "each step ends in one");
    let batches = |context: &mut Context| {
        [1, 20].iter().try_for_each(|&size| context.decode(&tokens[..size], 1, &NEVER).map(drop))
    };
    let operators = context.profile(batches).unwrap().0.into_keys().collect();
    Run {
        vocabulary: model.vocabulary_size(),
        logits: [prefill, decode],
        barriers_in_decode,
        steps_in_a_token,
        operators,
    }
}

fn assert_agrees(path: &Path, layers: usize, most_divergence: f64) {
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
        // The last sum, its norm and the output head take up to three more.
        assert!(ours.steps_in_a_token <= 8 * layers + 3, "{label}: {} steps", ours.steps_in_a_token);

        // A fusion that stops matching is still right, only slow, so nothing else would notice.
        let heavy = [
            "MUL_MAT",
            "FLASH_ATTN",
            "GLU",
            "NORM",
            "DELTA_NET",
            "CONV",
            "CONCAT",
            "CPY",
            "ARGSORT",
            "SILU",
            "ADD_ID",
        ];
        let is_left =
            |name: &&String| name.starts_with("llama.cpp's") && heavy.iter().any(|op| name.contains(op));
        assert_eq!(ours.operators.iter().find(is_left), None, "{label}");
        let has = |start: &str| ours.operators.iter().any(|name| name.starts_with(start));
        assert!(has("rotary embedding"), "{label}");
        assert_eq!(has("expert product"), has("experts' weighted sum"), "{label}");
    }
}

/// Rounding gives up to 1.3e-5, and one row in 16 dropped from the expert products alone at least 3.8e-5.
#[test]
fn the_stand_ins_agree() {
    let hybrids = ["qwen3.5-35b-a3b", "qwen3-next-80b-a3b", "qwen3.5-2b"].map(|name| (name, 4));
    for (name, layers) in hybrids.into_iter().chain([("qwen3-30b-a3b", 2), ("gpt-oss-20b", 2)]) {
        assert_agrees(&stand_in(name), layers, 3e-5);
    }
}

/// Trained weights amplify rounding: llama.cpp's own two paths for one file differ about as much.
#[test]
fn a_dense_model_with_a_tied_head_agrees() {
    assert_agrees(&pulled(SMALL), 30, 5e-3);
}

#[test]
fn the_last_feed_forward_is_skipped_for_tokens_without_logits() {
    let _cores = cores();
    for name in ["qwen35moe", "qwen3next", "gpt-oss"] {
        let model = load_with_best_kernels(&generated(&format!("tiny-models/{name}.gguf")));
        let mut context = Context::new(&model, &settings(512)).unwrap();
        let mut work_for = |outputs| {
            let decode = |context: &mut Context| context.decode(&[1; 64], outputs, &NEVER).map(drop);
            context.profile(decode).unwrap().1.integer_multiply_adds
        };
        let (one_output, head) = (work_for(1) - work_for(0), model.vocabulary_size() * model.output_width());
        assert!(one_output > head, "{name}: an output costs no more than its head");
    }
}

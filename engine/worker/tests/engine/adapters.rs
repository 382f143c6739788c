//! LoRA adapters on our kernels, against llama.cpp's own code.

use numaserve_kernels::Kernels;
use numaserve_llama::{Context, Model};
use numaserve_worker::divergence;

use crate::support::*;

/// Of a prefill's last tokens, and then of some decoded one at a time.
fn logits(name: &str, kernels: Option<Kernels>, scale: f32) -> (Vec<f32>, usize) {
    let model = Model::load(&generated(&format!("tiny-models/{name}.gguf")), kernels).unwrap();
    let model =
        model.with_adapter(&generated(&format!("tiny-models/heads/{name}-adapter.gguf")), scale).unwrap();
    let (mut context, tokens) =
        (Context::new(&model, &settings(512)).unwrap(), random_tokens(&model, 1, 116));
    let mut logits = context.decode(&tokens[..100], 32, &NEVER).unwrap().to_vec();
    tokens[100..].iter().for_each(|&token| logits.extend(&*context.decode(&[token], 1, &NEVER).unwrap()));
    (logits, model.vocabulary_size())
}

#[test]
fn an_adapter_changes_the_logits_as_it_does_in_llama_cpp() {
    let _cores = cores();
    for name in ["llama", "qwen35moe"] {
        let [(without, _), (half, _), (stock, vocabulary)] =
            [0.0, 0.5, 1.0].map(|scale| logits(name, None, scale));
        for kernels in Kernels::available() {
            let ours = logits(name, Some(kernels), 1.0).0;
            let [ours, half, without] =
                [&ours, &half, &without].map(|other| divergence(&stock, other, vocabulary));
            println!("{name}: ours {ours:.1e}, half the scale {half:.1e}, no adapter {without:.1e}");
            assert!(20.0 * ours < half && half < without, "{name}: {ours} {half} {without}");
        }
    }
}

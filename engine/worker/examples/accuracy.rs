//! How far a quantized model is from its f16 original, on our kernels and on llama.cpp's own code:
//!
//! `cargo run --release --workspace --example accuracy -- F16.gguf QUANTIZED.gguf TEXT_FILE`

use std::error::Error;
use std::num::NonZeroUsize;
use std::sync::atomic::AtomicBool;

use nix::sched::{CpuSet, sched_getaffinity};
use numaserve_kernels::Kernels;
use numaserve_llama::{BATCH_TOKENS, Context, ContextSettings, Model};
use numaserve_worker::divergence;

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [original, quantized, text] = &arguments[..] else {
        return Err("give an f16 GGUF, a quantized GGUF of the same model, and a text file".into());
    };
    let allowed = sched_getaffinity(nix::unistd::Pid::this())?;
    let cpus = (0..CpuSet::count()).filter(|&cpu| allowed.is_set(cpu) == Ok(true)).collect();
    let most_outputs = NonZeroUsize::try_from(BATCH_TOKENS)?;
    let settings = ContextSettings { most_outputs, ..ContextSettings::new(BATCH_TOKENS, cpus) };
    let text = std::fs::read_to_string(text)?;

    // Every position of every whole chunk of the text.
    let logits = |path: &str, kernels| -> Result<(usize, Vec<f32>), Box<dyn Error>> {
        let model = Model::load(path.as_ref(), kernels)?;
        let (mut context, mut logits) = (Context::new(&model, &settings)?, Vec::new());
        for chunk in model.tokenize(&text, true, false)?.chunks_exact(BATCH_TOKENS) {
            context.clear();
            logits.extend_from_slice(context.decode(chunk, chunk.len(), &AtomicBool::new(false))?);
        }
        Ok((model.vocabulary_size(), logits))
    };
    let (vocabulary, reference) = logits(original, None)?;
    let stock = divergence(&reference, &logits(quantized, None)?.1, vocabulary);
    println!(
        "mean KL divergence from f16 over {} positions\nllama.cpp    {stock:.5}",
        reference.len() / vocabulary
    );
    for kernels in Kernels::available() {
        let ours = divergence(&reference, &logits(quantized, Some(kernels))?.1, vocabulary);
        println!("{:<12} {ours:.5}  ({:.3} times)", kernels.name(), ours / stock);
    }
    Ok(())
}

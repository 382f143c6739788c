//! Tiny random models of many architectures, on our kernels against llama.cpp's own code.
//!
//! `tests/tools/tiny_models.py` writes them so that rounding cannot change a choice of experts. The
//! bounds therefore hold for every token, and one wrong row at the edge of a tile fails.

use std::path::Path;

use crate::support::*;
use numaserve_kernels::{Kernels, MOST_EXACT_TOKENS};
use numaserve_llama::{CacheType, Context, ContextSettings, Model};

/// The most [`relative_error`] that rounding explains, over a phase's tokens: about twice what it gives.
#[derive(Clone, Copy)]
struct Bound {
    mean: f64,
    worst: f64,
}

const FINE: Bound = Bound { mean: 0.06, worst: 0.11 };
/// For weights in blocks of 256, the inputs are rounded with one scale for as many.
const COARSE: Bound = Bound { mean: 0.11, worst: 0.23 };

const MODELS: [(&str, Bound); 24] = [
    ("bloom", FINE),
    ("deepseek2", FINE),
    ("gemma2", COARSE),
    ("gemma3", FINE),
    ("gemma4", FINE),
    ("gpt-oss", FINE),
    ("granitehybrid", COARSE),
    ("granitemoe", COARSE),
    ("grids", COARSE),
    ("lfm2", FINE),
    ("llama", COARSE),
    ("low-bits", COARSE),
    ("mixtral", COARSE),
    ("olmo2", FINE),
    ("phi2", FINE),
    ("phi3", FINE),
    ("qwen2", FINE),
    ("qwen2moe", FINE),
    ("qwen3", COARSE),
    ("qwen35", FINE),
    ("qwen35moe", COARSE),
    ("qwen3moe", COARSE),
    ("qwen3next", COARSE),
    ("rwkv6qwen2", FINE),
];

/// Each phase's name and the sizes of its batches. They run in turn, on one sequence.
const PHASES: [(&str, &[usize]); 4] =
    [("long prefill", &[301]), ("short batches", &[5, 2]), ("medium batch", &[41]), ("decode", &[1; 12])];

/// For each phase, a row of logits for each token.
type Logits = [Vec<Vec<f32>>; PHASES.len()];

fn logits(path: &Path, kernels: Option<Kernels>) -> Logits {
    logits_with(path, kernels, &settings(512))
}

fn logits_with(path: &Path, kernels: Option<Kernels>, settings: &ContextSettings) -> Logits {
    let model = Model::load(path, kernels).unwrap_or_else(|error| panic!("{}: {error}", path.display()));
    let mut context = Context::new(&model, settings).unwrap();
    let logits = logits_in(&model, &mut context, PHASES.map(|(_, batches)| batches));
    // Or llama.cpp would be compared with itself.
    let operators = context.profile(|context| context.decode(&[1], 1, &NEVER).map(drop)).unwrap().0;
    let ran = |name: &str| operators.keys().any(|operator| operator.contains(name));
    assert_eq!(ran("product"), kernels.is_some(), "{}: {operators:?}", path.display());
    let has_alibi = path.ends_with("bloom.gguf");
    assert!(has_alibi || !ran("FLASH_ATTN"), "{}: {operators:?}", path.display());
    logits
}

fn logits_in(model: &Model, context: &mut Context, phases: [&[usize]; PHASES.len()]) -> Logits {
    let mut tokens = random_tokens(model, 0, 512).into_iter();
    phases.map(|batches| {
        let mut rows = Vec::new();
        for &size in batches {
            let batch: Vec<_> = tokens.by_ref().take(size).collect();
            let logits = context.decode(&batch, size, &NEVER).unwrap();
            rows.extend(logits.chunks(model.vocabulary_size()).map(<[f32]>::to_vec));
        }
        rows
    })
}

/// The distance between two rows of logits, as a share of the reference's length.
fn relative_error(reference: &[f32], tested: &[f32]) -> f64 {
    let distance: f64 = reference.iter().zip(tested).map(|(a, b)| f64::from(a - b).powi(2)).sum();
    let length: f64 = reference.iter().map(|&a| f64::from(a).powi(2)).sum();
    (distance / length).sqrt()
}

/// The phases that differ by more than rounding.
fn disagreements(label: &str, bound: Bound, reference: &Logits, tested: &Logits) -> Vec<String> {
    let mut found = Vec::new();
    for ((phase, _), (reference, tested)) in PHASES.iter().zip(reference.iter().zip(tested)) {
        let errors: Vec<_> = reference.iter().zip(tested).map(|(a, b)| relative_error(a, b)).collect();
        let mean = errors.iter().sum::<f64>() / errors.len() as f64;
        let (token, &worst) = errors.iter().enumerate().max_by(|a, b| a.1.total_cmp(b.1)).unwrap();
        let report = format!("{label}, {phase}: mean {mean:.4}, worst {worst:.4} at token {token}");
        println!("{report}");
        let agrees = mean < bound.mean && worst < bound.worst; // false for a NaN
        if !agrees {
            found.push(report);
        }
    }
    found
}

#[test]
fn every_architecture_agrees() {
    let _cores = cores();
    let mut failures = Vec::new();
    for (name, bound) in MODELS {
        let path = generated(&format!("tiny-models/{name}.gguf"));
        let stock = logits(&path, None);
        for kernels in Kernels::available() {
            let label = format!("{name} on {}", kernels.name());
            failures.extend(disagreements(&label, bound, &stock, &logits(&path, Some(kernels))));
        }
    }
    assert!(failures.is_empty(), "{failures:#?}");
}

#[test]
fn the_bits_are_the_same_for_1_2_7_and_20_threads() {
    let (_cores, kernels) = (cores(), Some(Kernels::available()[0]));
    for (name, _) in MODELS {
        // One real thread takes the parts in turn, so the operators that ggml runs are divided alike in every run.
        let one_cpu = || ContextSettings { cpus: settings(512).cpus[..1].to_vec(), ..settings(512) };
        let split = |parts| {
            logits_with(
                &generated(&format!("tiny-models/{name}.gguf")),
                kernels,
                &ContextSettings { parts, ..one_cpu() },
            )
        };
        let whole = split(1);
        for parts in [2, 7, 20] {
            assert!(split(parts) == whole, "{name} in {parts} parts");
        }
    }
}

#[test]
fn the_bits_are_the_same_when_decode_has_threads_of_its_own() {
    let (_cores, kernels) = (cores(), Some(Kernels::available()[0]));
    for name in ["gpt-oss", "llama", "qwen35moe"] {
        let path = generated(&format!("tiny-models/{name}.gguf"));
        let apart = ContextSettings { decode_cpus: Some(settings(512).cpus[1..].to_vec()), ..settings(512) };
        assert!(logits_with(&path, kernels, &apart) == logits(&path, kernels), "{name}");
    }
}

/// The batches pass 320 keys, where attention's chunks grow, and the windows move on within them.
#[test]
fn each_token_of_a_short_batch_gets_the_bits_that_it_would_get_alone() {
    let _cores = cores();
    let quantized = ["gemma2", "gpt-oss", "llama", "qwen35"].map(|name| (name, CacheType::Q8_0));
    let mut failures = Vec::new();
    // These leave work to llama.cpp, which sums otherwise in a batch: ALiBi, IQ1_S, and rows of an odd length.
    let names =
        MODELS.iter().map(|(name, _)| *name).filter(|name| !["bloom", "mixtral", "olmo2"].contains(name));
    for (name, cache_type) in names.map(|name| (name, CacheType::F16)).chain(quantized) {
        for kernels in Kernels::available() {
            let model = Model::load(&generated(&format!("tiny-models/{name}.gguf")), Some(kernels)).unwrap();
            let in_batches = |sizes: &[usize]| {
                let mut context =
                    Context::new(&model, &ContextSettings { cache_type, ..settings(512) }).unwrap();
                let mut tokens = random_tokens(&model, 0, 512).into_iter();
                let mut decode = |size, outputs| {
                    context
                        .decode(&Vec::from_iter(tokens.by_ref().take(size)), outputs, &NEVER)
                        .unwrap()
                        .to_vec()
                };
                decode(245, 0);
                sizes.iter().flat_map(|&size| decode(size, size)).map(f32::to_bits).collect::<Vec<_>>()
            };
            let sizes = [MOST_EXACT_TOKENS, 2, 3, 4, 5, 8, 9, 13, 1, MOST_EXACT_TOKENS];
            if in_batches(&sizes) != in_batches(&vec![1; sizes.iter().sum()]) {
                failures.push(format!("{name} with {cache_type:?} on {}", kernels.name()));
            }
        }
    }
    assert_eq!(failures, [""; 0]);
}

#[test]
fn choosing_how_to_stream_changes_no_bit() {
    let (_cores, model) = (cores(), load_with_best_kernels(&generated("tiny-models/qwen35moe.gguf")));
    let [untried, tried] = [false, true].map(|tries| {
        let mut context = Context::new(&model, &settings(512)).unwrap();
        assert!(!tries || context.choose_streaming().unwrap().is_some());
        [3, 5, 8].map(|token| context.decode(&[token], 1, &NEVER).unwrap().to_vec())
    });
    assert!(untried == tried);
}

/// `scripts/test-avx512` runs this one under the emulator, so it is short.
#[test]
fn whole_models_agree_on_the_demanded_kernels() {
    let _cores = cores();
    let demanded = std::env::var("NUMASERVE_TEST_ISA").unwrap_or(Kernels::available()[0].name().into());
    let kernels =
        Kernels::available().into_iter().find(|kernels| kernels.name() == demanded).expect("the CPU has it");
    for (name, bound) in
        MODELS.into_iter().filter(|(name, _)| ["gpt-oss", "llama", "qwen35moe"].contains(name))
    {
        let [stock, ours] = [None, Some(kernels)].map(|kernels| {
            let model = Model::load(&generated(&format!("tiny-models/{name}.gguf")), kernels).unwrap();
            let context = &mut Context::new(&model, &settings(512)).unwrap();
            assert_eq!(context.has_exact_drafts().unwrap(), kernels.is_some(), "{name}");
            logits_in(&model, context, [&[21], &[5, 2], &[9], &[1; 3]])
        });
        assert_eq!(disagreements(&format!("{name} on {demanded}"), bound, &stock, &ours), [""; 0]);
    }
}

#[test]
fn a_quantized_cache_agrees() {
    let (_cores, settings) = (cores(), ContextSettings { cache_type: CacheType::Q8_0, ..settings(512) });
    for name in ["gemma2", "gpt-oss", "llama", "qwen35"] {
        let path = generated(&format!("tiny-models/{name}.gguf"));
        let [stock, ours] =
            [None, Some(Kernels::available()[0])].map(|kernels| logits_with(&path, kernels, &settings));
        assert_eq!(disagreements(name, COARSE, &stock, &ours), [""; 0]);
    }
}

/// The control: each model's twin has lost one row in 16 of a single tensor.
#[test]
fn a_dropped_lane_is_noticed_in_every_architecture() {
    let _cores = cores();
    for (name, bound) in MODELS {
        let stock = logits(&generated(&format!("tiny-models/{name}.gguf")), None);
        let twin = generated(&format!("tiny-models/damaged/{name}.gguf"));
        let ours = logits(&twin, Some(Kernels::available()[0]));
        let noticed = disagreements(&format!("damaged {name}"), bound, &stock, &ours);
        assert_eq!(noticed.len(), PHASES.len(), "{name}: every phase must notice, but only {noticed:#?}");
    }
}

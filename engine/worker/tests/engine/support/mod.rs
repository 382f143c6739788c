//! What the tests on real models share.

pub mod cached;

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use nix::sched::{CpuSet, sched_getaffinity};
use numaserve_kernels::Kernels;
use numaserve_llama::{BATCH_TOKENS, ContextSettings, Model, Token};
use numaserve_models::ModelSource;

pub const SMALL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
pub const PROSE: &str = include_str!("../../../../../LICENSE-APACHE");
pub static NEVER: AtomicBool = AtomicBool::new(false);

/// Threads that spin need their cores to themselves, so every test holds this.
pub fn cores() -> MutexGuard<'static, ()> {
    static CORES: Mutex<()> = Mutex::new(());
    CORES.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn pulled(name: &str) -> PathBuf {
    name.parse::<ModelSource>().unwrap().resolve().unwrap()
}

pub fn stand_in(name: &str) -> PathBuf {
    generated(&format!("stand-ins/{name}.gguf"))
}

/// A file or folder that the Makefile writes under `target`.
pub fn generated(name: &str) -> PathBuf {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../target").join(name);
    assert!(path.exists(), "{} is missing: `make test` writes it", path.display());
    path
}

pub fn load_with_best_kernels(path: &Path) -> Model {
    Model::load(path, Some(Kernels::available()[0])).unwrap()
}

pub fn settings(tokens: usize) -> ContextSettings {
    // Read once, before any context has pinned this thread.
    static CPUS: LazyLock<Vec<usize>> = LazyLock::new(|| {
        let allowed = sched_getaffinity(nix::unistd::Pid::from_raw(0)).unwrap();
        (0..CpuSet::count()).filter(|&cpu| allowed.is_set(cpu).unwrap()).take(4).collect()
    });
    ContextSettings {
        most_outputs: NonZeroUsize::new(BATCH_TOKENS).unwrap(),
        ..ContextSettings::new(tokens, CPUS.clone())
    }
}

pub fn random_tokens(model: &Model, seed: u64, count: usize) -> Vec<Token> {
    let (mut rng, size) = (fastrand::Rng::with_seed(seed), Token::try_from(model.vocabulary_size()).unwrap());
    (0..count).map(|_| rng.i32(0..size)).collect()
}

pub fn log_probabilities(logits: &[f32]) -> Vec<f64> {
    let top = f64::from(logits.iter().copied().fold(f32::MIN, f32::max));
    let total: f64 = logits.iter().map(|&logit| (f64::from(logit) - top).exp()).sum();
    logits.iter().map(|&logit| f64::from(logit) - top - total.ln()).collect()
}

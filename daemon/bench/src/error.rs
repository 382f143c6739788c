//! Why a benchmark has no report.

use std::path::PathBuf;

#[derive(Debug, thiserror::Error)]
pub enum BenchError {
    #[error("--profile times the operators of our executor, which --kernels off bypasses; leave one out")]
    NothingToProfile,
    #[error("a depth of {depth} is beyond this model's context; the most is {most}")]
    TooDeep { depth: usize, most: usize },
    #[error("cannot run {}: {problem}; give the path of a llama-server binary", path.display())]
    NotAPeer { path: PathBuf, problem: String },
    #[error(
        "our kernels disagree with llama.cpp's own code in {phase} (KL divergence {divergence:.1e}, limit \
         {limit:.1e}), so no speed was measured; serve this model with --kernels off"
    )]
    Incorrect { phase: &'static str, divergence: f64, limit: f64 },
    #[error("{}:{line}: {problem}", path.display())]
    Workload { path: PathBuf, line: usize, problem: String },
    #[error("cannot {} {}: {}", .0, .1.display(), .2)]
    File(&'static str, PathBuf, std::io::Error),
    #[error("{} exists; choose another --output, or replace it with --force", .0.display())]
    WouldReplace(PathBuf),
    #[error("with the settings of --set, {0}")]
    BadSetting(String),
    #[error("cannot {task}: {problem}")]
    Measurement { task: &'static str, problem: String },
    #[error("cannot measure {name}: {problem}")]
    Server { name: String, problem: String },
}

impl BenchError {
    /// Whether the command's arguments are at fault.
    pub fn is_permanent(&self) -> bool {
        matches!(
            self,
            Self::NothingToProfile
                | Self::TooDeep { .. }
                | Self::NotAPeer { .. }
                | Self::Workload { .. }
                | Self::File("read", ..)
                | Self::WouldReplace(_)
                | Self::BadSetting(_)
        )
    }
}

//! How a worker can end.

use std::process::ExitStatus;
use std::time::Duration;

use numaserve_protocol::StartFailure;

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("{}", .0.reason)]
    Refused(StartFailure),
    #[error("the worker could not be run: {0}")]
    Process(#[from] std::io::Error),
    #[error("its model's file has been written to, and no longer holds what the other replicas loaded")]
    FileChanged,
    #[error("the worker ended ({status}){stderr_tail}")]
    Exited { status: ExitStatus, stderr_tail: String },
    #[error(
        "the kernel killed the worker because its node or its control group ran out of memory; free some, or \
         choose a smaller --context"
    )]
    OutOfMemory,
    #[error("something other than the kernel killed the worker with SIGKILL")]
    Killed,
    #[error("the worker made no progress for {0:?}")]
    Stalled(Duration),
    #[error("the worker broke off a request or would not stop one")]
    Unresponsive,
    #[error("placement is strict, and {}", .0.join(", and "))]
    Misplaced(Vec<String>),
}

impl Failure {
    /// As `/status` has it.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Refused(_) | Self::Process(_) | Self::FileChanged => "load_failed",
            Self::Exited { .. } => "exited",
            Self::OutOfMemory => "out_of_memory",
            Self::Killed => "killed",
            Self::Stalled(_) => "stalled",
            Self::Unresponsive => "unresponsive",
            Self::Misplaced(_) => "misplaced",
        }
    }

    pub fn may_be_the_models_fault(&self) -> bool {
        matches!(
            self,
            Self::Refused(_) | Self::Process(_) | Self::FileChanged | Self::Exited { .. } | Self::OutOfMemory
        )
    }

    pub fn is_permanent(&self) -> bool {
        matches!(self, Self::Refused(StartFailure { permanent: true, .. }))
    }
}

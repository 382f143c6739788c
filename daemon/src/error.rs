//! Why a command failed, and the exit status that says whether to try again.

use std::io::ErrorKind;
use std::path::PathBuf;
use std::process::ExitCode;

use numaserve_bench::BenchError;
use numaserve_models::ModelError;
use serde::{Deserialize, Serialize};

use crate::config::ConfigError;
use crate::host::{BAD_INPUT, BindError, TopologyError};
use crate::plan::PlanError;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Config(#[from] ConfigError),
    #[error(transparent)]
    Model(#[from] ModelError),
    #[error(transparent)]
    Topology(#[from] TopologyError),
    #[error(transparent)]
    Plan(#[from] PlanError),
    #[error(transparent)]
    Bench(#[from] BenchError),
    #[error("cannot load {}: {reason}", model.display())]
    Load { model: PathBuf, reason: String, permanent: bool },
    #[error("placement is strict, so replica {0} may not run: {1}")]
    Unbound(usize, BindError),
    #[error("stopped by a signal")]
    Interrupted,
    #[error("cannot listen on {0}: {1}; stop what holds the address, or choose another with --listen")]
    Listen(String, std::io::Error),
    #[error("no daemon gave its status at {0} ({1}); start one, or give its address with --listen")]
    NoStatus(String, String),
    #[error(
        "no daemon on this machine answered for {0} ({1}); give the address that it was started with, with --listen"
    )]
    NoControl(String, std::io::Error),
    #[error("not reloaded: {0}")]
    NotReloaded(#[from] NotReloaded),
    #[error("cannot {0}: {1}")]
    Host(&'static str, std::io::Error),
}

/// For `map_err`: makes the error "cannot {task}: ...".
pub fn cannot(task: &'static str) -> impl FnOnce(std::io::Error) -> Error {
    move |error| Error::Host(task, error)
}

/// A failed reload, as the control socket reports it.
#[derive(Debug, Serialize, Deserialize, thiserror::Error)]
#[error("{reason}")]
pub struct NotReloaded {
    pub reason: String,
    pub is_bad_input: bool,
}

impl Error {
    pub fn exit_code(&self) -> ExitCode {
        if self.is_bad_input() { BAD_INPUT.into() } else { ExitCode::FAILURE }
    }

    pub fn is_bad_input(&self) -> bool {
        match self {
            Self::Config(_) | Self::Unbound(..) | Self::Topology(TopologyError::BadFile(..)) => true,
            Self::Model(error) => error.is_permanent(),
            Self::Plan(error) => error.is_permanent(),
            Self::Bench(error) => error.is_permanent(),
            Self::Load { permanent, .. } => *permanent,
            Self::Listen(_, error) => {
                matches!(error.kind(), ErrorKind::InvalidInput | ErrorKind::PermissionDenied)
            }
            Self::NotReloaded(error) => error.is_bad_input,
            Self::Topology(_)
            | Self::NoControl(..)
            | Self::Interrupted
            | Self::NoStatus(..)
            | Self::Host(..) => false,
        }
    }
}

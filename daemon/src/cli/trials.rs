//! What `bench` and `tune` share: their child processes, their checked configs, and their end on a signal.

use std::io;
use std::path::PathBuf;
use std::process::{Child, Command};

use numaserve_bench::{BenchError, Host, Setting, Setup, Subject};

use crate::config::{Config, ConfigText, LogFormat, ModelFlags, Secrets, ServeArguments, Sources};
use crate::error::{Error, cannot};
use crate::host::launcher::Launcher;
use crate::host::{Binder, Machine};
use crate::serve::{ModelFiles, StopSignals};

pub struct BoundHost {
    pub launcher: Launcher,
    /// For what the children leave behind: a killed daemon's sockets, and the log that a peer writes unasked.
    pub scratch: PathBuf,
    /// False for trials of a config, whose paths are relative to our own directory.
    pub works_in_scratch: bool,
}

impl BoundHost {
    /// For trials, in which each daemon places its own replicas.
    pub fn anywhere(machine: &Machine, scratch: PathBuf) -> Result<Self, Error> {
        let launcher = Launcher::new(&Binder::new()?, &machine.cpus(), &[]);
        Ok(Self { launcher, scratch, works_in_scratch: false })
    }
}

impl Host for BoundHost {
    fn numaserve(&self) -> Command {
        self.launcher.numaserve()
    }

    fn spawn(&self, mut command: Command) -> io::Result<Child> {
        command.env("TMPDIR", &self.scratch);
        if self.works_in_scratch {
            command.current_dir(&self.scratch);
        }
        Host::spawn(&self.launcher, command)
    }
}

/// Gives `work` a scratch folder.
pub fn until_stopped(
    work: impl FnOnce(PathBuf) -> Result<String, Error> + Send + 'static,
) -> Result<String, Error> {
    super::logging::start(LogFormat::Text)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.map_err(cannot("start threads"))?;
    let scratch = tempfile::Builder::new().prefix("numaserve-").tempdir();
    let scratch = scratch.map_err(cannot("make a temporary folder"))?;
    let report = runtime.block_on(async {
        let mut signals = StopSignals::listen().map_err(cannot("handle signals"))?;
        let folder = scratch.path().into();
        tokio::select! {
            report = tokio::task::spawn_blocking(move || work(folder)) => {
                report.map_err(|error| Error::Host("run the benchmark", error.into()))?
            }
            () = signals.next() => Err(Error::Interrupted),
        }
    });
    // After a signal a turn may still be under way. Its server dies with us.
    runtime.shutdown_background();
    report
}

pub fn config_of(setup: &Setup) -> Result<Config, String> {
    let text = ConfigText { path: "the config".into(), text: Ok(setup.text()) };
    Config::from_text(Some(text), ServeArguments::default(), Secrets::Skip).map_err(|error| error.to_string())
}

/// Checks the config and fetches its models now, because a trial's daemon would show no progress.
pub fn prepare(subject: &Subject, settings: Vec<Setting>) -> Result<(Setup, Config), Error> {
    let sources = Sources { model: subject.model.clone(), config: subject.config.clone() };
    Config::without_secrets(sources, ModelFlags::default())?.require_model()?;
    let setup = Setup::read(subject.config.as_deref(), subject.model.as_deref())?.with(settings);
    let config = config_of(&setup).map_err(BenchError::BadSetting)?;
    for model in &config.models {
        ModelFiles::fetch(&model.source, &model.engine)?;
    }
    Ok((setup, config))
}

//! `numaserve serve`: reads the config, starts the log, and runs the daemon.

use crate::config::{Config, Credentials, Secrets, ServeArguments};
use crate::error::Error;

pub fn serve(arguments: ServeArguments) -> Result<(), Error> {
    let config =
        Config::resolve(arguments.clone(), Secrets::Read(&Credentials::default()))?.require_model()?;
    super::logging::start(config.log_format)?;
    crate::serve::serve(arguments, config)
}

//! Where the log goes, and in what form.

use std::io::{IsTerminal, stderr};

use tracing_subscriber::filter::LevelFilter;
use tracing_subscriber::fmt;
use tracing_subscriber::prelude::*;

use crate::config::LogFormat;
use crate::error::{Error, cannot};

pub fn start(format: LogFormat) -> Result<(), Error> {
    let lines = fmt::layer().with_target(false).with_writer(stderr);
    let layer = match format {
        LogFormat::Text => lines.with_ansi(stderr().is_terminal()).boxed(),
        LogFormat::Json => lines.json().flatten_event(true).boxed(),
        LogFormat::Journald => {
            let journal = tracing_journald::layer().map_err(cannot("log to journald"))?;
            // Its default is a step higher, at which `journalctl` prints every line in bold.
            let priorities = tracing_journald::PriorityMappings {
                info: tracing_journald::Priority::Informational,
                ..Default::default()
            };
            journal.with_field_prefix(None).with_priority_mappings(priorities).boxed()
        }
    };
    tracing_subscriber::registry().with(layer).with(LevelFilter::INFO).init();
    Ok(())
}

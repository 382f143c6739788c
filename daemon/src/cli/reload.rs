//! `numaserve reload`: has a running daemon read its config again.

use crate::config::{Config, DaemonArguments};
use crate::display::counted;
use crate::error::Error;
use crate::serve::control::{self, Changes, Reloaded};

pub fn reload(arguments: &DaemonArguments) -> Result<String, Error> {
    let reloaded = control::reload(&Config::address(arguments)?)?;
    if arguments.json {
        return Ok(serde_json::json!(reloaded).to_string());
    }
    let Reloaded { changes: Changes { replaced_replicas, added_models, removed_models }, revoked_keys } =
        reloaded;
    let mut report = format!("Reloaded; {} replaced", counted(replaced_replicas, "replica"));
    for (what, names) in [("added", added_models), ("removed", removed_models), ("revoked", revoked_keys)] {
        report.extend((!names.is_empty()).then(|| format!("; {what}: {}", names.join(", "))));
    }
    Ok(report)
}

//! `numaserve reload`: has a running daemon read its config again.

use crate::config::{Config, DaemonArguments};
use crate::display::counted;
use crate::error::Error;
use crate::serve::control;

pub fn reload(arguments: &DaemonArguments) -> Result<String, Error> {
    let reloaded = control::reload(&Config::address(arguments)?)?;
    let replaced = format!("Reloaded; {} replaced", counted(reloaded.replaced_replicas, "replica"));
    Ok(if arguments.json {
        serde_json::json!(reloaded).to_string()
    } else if reloaded.revoked_keys.is_empty() {
        replaced
    } else {
        format!("{replaced}; revoked: {}", reloaded.revoked_keys.join(", "))
    })
}

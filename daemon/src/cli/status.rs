//! `numaserve status`: a running daemon's `/status`, as a table.

use std::time::Duration;

use serde_json::Value;
use ureq::Agent;

use crate::config::{Config, DaemonArguments};
use crate::display::{counted, percent, ranges, size, table};
use crate::error::Error;
use crate::serve::control;

const TIMEOUT: Duration = Duration::from_secs(10);

/// How a field's value is shown, if it has one.
type Show = fn(&Value) -> Option<String>;

const COLUMNS: [(&str, &str, Show); 13] = [
    ("REPLICA", "id", number),
    ("MODEL", "model", text),
    ("STATE", "state", text),
    ("PID", "pid", number),
    ("NODES", "nodes", indexes),
    ("CPUS", "cpus", indexes),
    ("KERNELS", "kernels", text),
    ("POLICY", "memory_policy", text),
    ("MEMORY", "resident_bytes", bytes),
    ("LOCAL", "local_memory_ratio", ratio),
    ("HUGE", "huge_page_ratio", ratio),
    ("LOCKED", "locked_memory_ratio", ratio),
    ("SWAPPED", "swapped_bytes", bytes),
];

fn number(value: &Value) -> Option<String> {
    value.as_u64().map(|number| number.to_string())
}

fn text(value: &Value) -> Option<String> {
    value.as_str().map(String::from)
}

fn indexes(value: &Value) -> Option<String> {
    let indexes: Vec<u16> = serde_json::from_value(value.clone()).ok()?;
    Some(ranges(&Vec::from_iter(indexes.into_iter().map(usize::from))))
}

fn bytes(value: &Value) -> Option<String> {
    value.as_u64().map(size)
}

fn ratio(value: &Value) -> Option<String> {
    value.as_f64().map(percent)
}

pub fn status(arguments: &DaemonArguments) -> Result<String, Error> {
    let address = Config::address(arguments)?;
    // A daemon on this machine is asked through its control socket, which works under TLS too.
    let status = control::status(&address).or_else(|_| fetch(&address));
    let status = status.map_err(|error| Error::NoStatus(address, error.to_string()))?;
    Ok(if arguments.json { format!("{status:#}") } else { describe(&status) })
}

fn fetch(address: &str) -> Result<Value, Box<dyn std::error::Error>> {
    let agent: Agent = Agent::config_builder().proxy(None).timeout_global(Some(TIMEOUT)).build().into();
    let body = agent.get(format!("http://{address}/status")).call()?.body_mut().read_to_vec()?;
    let status = serde_json::from_slice(&body).ok().filter(|status: &Value| status["replicas"].is_array());
    Ok(status.ok_or("something else answers there")?)
}

fn describe(status: &Value) -> String {
    let replicas = status["replicas"].as_array().map_or(&[][..], Vec::as_slice);
    if replicas.is_empty() {
        return "The daemon is still fetching and sizing its models.".into();
    }
    let row =
        |replica: &Value| COLUMNS.map(|(_, field, show)| show(&replica[field]).unwrap_or("-".into())).into();
    let heading = COLUMNS.map(|(heading, ..)| heading.to_owned()).into();
    let mut report = table(std::iter::once(heading).chain(replicas.iter().map(row)));
    for replica in replicas {
        let problems = replica["placement_problems"].as_array().into_iter().flatten().filter_map(text);
        report.extend(problems.map(|problem| format!("Replica {} is misplaced: {problem}\n", replica["id"])));
        report.extend(
            text(&replica["last_failure"])
                .map(|cause| format!("Replica {}'s last failure: {cause}\n", replica["id"])),
        );
    }
    let waiting = status["waiting"].as_u64().and_then(|waiting| waiting.try_into().ok());
    report + &format!("{} waiting", counted(waiting.unwrap_or_default(), "request"))
}

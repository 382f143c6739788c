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

const REQUEST_COLUMNS: [(&str, &str, Show); 8] = [
    ("KEY", "key", text),
    ("MODEL", "model", text),
    ("STATE", "state", text),
    ("REPLICA", "replica", number),
    ("AGE", "age_seconds", seconds),
    ("PROMPT", "prompt_tokens", number),
    ("PREFILLED", "prefilled_tokens", number),
    ("GENERATED", "generated_tokens", number),
];

fn seconds(value: &Value) -> Option<String> {
    value.as_f64().map(|seconds| format!("{seconds:.1} s"))
}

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
    let mut report = table_of(&COLUMNS, replicas);
    for replica in replicas {
        let problems = replica["placement_problems"].as_array().into_iter().flatten().filter_map(text);
        report.extend(problems.map(|problem| format!("Replica {} is misplaced: {problem}\n", replica["id"])));
        report.extend(
            text(&replica["last_failure"])
                .map(|cause| format!("Replica {}'s last failure: {cause}\n", replica["id"])),
        );
    }
    if let Some(requests) = status["requests"].as_array().filter(|requests| !requests.is_empty()) {
        report += &format!("\n{}", table_of(&REQUEST_COLUMNS, requests));
    }
    let waiting = status["waiting"].as_u64().and_then(|waiting| waiting.try_into().ok());
    report + &format!("{} waiting", counted(waiting.unwrap_or_default(), "request"))
}

fn table_of(columns: &[(&str, &str, Show)], items: &[Value]) -> String {
    let row = |item: &Value| {
        columns.iter().map(|(_, field, show)| show(&item[field]).unwrap_or("-".into())).collect()
    };
    table(
        std::iter::once(columns.iter().map(|&(heading, ..)| heading.into()).collect())
            .chain(items.iter().map(row)),
    )
}

//! `numaserve doctor`: checks the host, and gives the fix for each finding.

mod bandwidth;
mod settings;

use std::path::Path;

use clap::Args;
use nix::sys::resource::{Resource, getrlimit};
use serde::Serialize;
use serde_json::json;

use crate::config::{Config, LogFormat, ModelFlags, Sources};
use crate::display::{counted, listed, percent, size, table};
use crate::error::Error;
use crate::host::launcher::Launcher;
use crate::host::{Binder, Machine};
use crate::plan::{Plan, PlanError};
use crate::serve::demands;

#[derive(Args)]
pub struct DoctorArguments {
    #[command(flatten)]
    pub sources: Sources,
    /// Print the findings as JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Level {
    Ok,
    Warning,
    /// The host does not say.
    Unknown,
}

#[derive(Debug, Serialize)]
struct Finding {
    check: &'static str,
    level: Level,
    found: String,
    fix: Option<String>,
}

impl Finding {
    fn ok(check: &'static str, found: impl Into<String>) -> Self {
        Self { check, level: Level::Ok, found: found.into(), fix: None }
    }

    fn warning(check: &'static str, found: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { level: Level::Warning, fix: Some(fix.into()), ..Self::ok(check, found) }
    }

    fn unknown(check: &'static str, found: impl Into<String>) -> Self {
        Self { level: Level::Unknown, ..Self::ok(check, found) }
    }

    fn rows(&self) -> impl Iterator<Item = Vec<String>> {
        let level = format!("{:?}", self.level).to_lowercase();
        let fix = self.fix.as_ref().map(|fix| vec![String::new(), String::new(), format!("fix: {fix}")]);
        std::iter::once(vec![level, self.check.replace('_', " "), self.found.clone()]).chain(fix)
    }
}

pub fn doctor(DoctorArguments { sources, json }: DoctorArguments) -> Result<String, Error> {
    super::logging::start(LogFormat::Text)?;
    let config = Config::without_secrets(sources, ModelFlags::default())?;
    let (binder, demands) = (Binder::new()?, demands(&config, &Machine::detect()?)?);
    // Again, since an import may have changed what is free.
    let machine = Machine::detect()?;
    let plan = Plan::new(&machine, &demands);
    let replicas = plan.iter().flat_map(|plan| &plan.replicas);
    let largest_replica = replicas.map(|replica| replica.footprint.bytes()).max().filter(|&bytes| bytes > 0);

    let root = Path::new("/");
    let mut findings = vec![
        instruction_set(),
        sockets(&machine),
        binding(&binder, &machine),
        cpu_quota(&machine),
        settings::huge_pages(root),
        settings::numa_balancing(root, machine.nodes.len()),
        settings::governor(root, &machine.cpus()),
        settings::swap(root),
        settings::memlock(lockable_bytes(), largest_replica),
    ];
    findings.extend((!config.models.is_empty()).then(|| fit(&plan)));
    findings.extend(plan.iter().filter(|_| !config.models.is_empty()).map(formats));
    let nodes = bandwidth::measure(&binder, &machine, &demands);
    findings.extend(nodes.iter().map(|node| node.finding(&nodes)));
    Ok(if json {
        format!("{:#}", json!({"findings": findings, "nodes": nodes}))
    } else {
        table(findings.iter().flat_map(Finding::rows))
    })
}

/// A CPU that can run none of our kernels never gets this far.
fn instruction_set() -> Finding {
    match numaserve_worker::fastest_kernels() {
        Some("avx512-vnni") => Finding::ok("instruction_set", "AVX-512 VNNI, which our fastest kernels use"),
        Some("neon-i8mm") => {
            Finding::ok("instruction_set", "NEON with i8mm, which our fastest kernels for Arm use")
        }
        Some("neon") => Finding::warning(
            "instruction_set",
            "NEON but no i8mm, so the slower kernels run",
            "i8mm takes Graviton3, AmpereOne, Grace or later",
        ),
        _ => Finding::warning(
            "instruction_set",
            "AVX2 but no AVX-512 VNNI, so the slower kernels run",
            "in a virtual machine, pass the host's CPU model through; \
             otherwise it takes Cascade Lake, Zen 4 or later",
        ),
    }
}

fn sockets(machine: &Machine) -> Finding {
    match machine.nodes.iter().find(|node| node.hides_sockets()) {
        Some(node) => Finding::warning(
            "sockets",
            format!("the firmware shows {} as the one node {}", listed("socket", &node.sockets), node.id),
            "turn node interleaving off (or NUMA on) in the firmware; \
             give a virtual machine a node for each socket",
        ),
        None => Finding::ok(
            "sockets",
            format!("{}, and none spans sockets", counted(machine.nodes.len(), "node")),
        ),
    }
}

fn binding(binder: &Binder, machine: &Machine) -> Finding {
    let first_node: Vec<_> = machine.nodes.iter().take(1).map(|node| node.id).collect();
    match Launcher::new(binder, &machine.cpus(), &first_node).unbound {
        Some(error) => Finding::warning(
            "binding",
            format!("a replica would run, but {error}"),
            "under Docker add --cap-add SYS_NICE; under systemd, do not filter the @resources system calls",
        ),
        None => Finding::ok("binding", "CPUs and memory can be bound"),
    }
}

fn cpu_quota(machine: &Machine) -> Finding {
    let cores: usize = machine.cores().count();
    match machine.cpu_quota {
        Some(quota) if quota < cores as f64 => Finding::warning(
            "cpu_quota",
            format!(
                "a quota of {quota} CPUs lets {} of {} compute",
                machine.most_threads(),
                counted(cores, "core")
            ),
            "lift it (CPUQuota= in systemd, --cpus in Docker), \
             and limit by a cpuset instead (AllowedCPUs=, --cpuset-cpus)",
        ),
        _ => Finding::ok("cpu_quota", format!("none keeps us from any of {}", counted(cores, "core"))),
    }
}

/// `None` if there is no limit.
fn lockable_bytes() -> Option<u64> {
    const CAP_IPC_LOCK: u64 = 1 << 14;
    let status = procfs::process::Process::myself().and_then(|process| process.status());
    let is_exempt = status.is_ok_and(|status| status.capeff & CAP_IPC_LOCK != 0);
    let (limit, _) = getrlimit(Resource::RLIMIT_MEMLOCK).ok()?;
    (!is_exempt && limit != nix::libc::RLIM_INFINITY).then_some(limit)
}

fn fit(plan: &Result<Plan, PlanError>) -> Finding {
    match plan {
        Ok(plan @ Plan { replicas, machine, .. }) => {
            let bytes = size(machine.nodes.iter().map(|node| plan.planned_bytes(node.id)).sum());
            Finding::ok("fit", format!("{} would take {bytes}", counted(replicas.len(), "replica")))
        }
        Err(error) => Finding::warning("fit", error.to_string(), "try other settings with `numaserve plan`"),
    }
}

fn formats(plan: &Plan) -> Finding {
    let firsts =
        plan.replicas.iter().filter(|replica| replica.place == 0 && replica.footprint.declined_weights > 0);
    let shares = Vec::from_iter(
        firsts.map(|replica| format!("{} of {}", percent(replica.footprint.declined_share()), replica.name)),
    );
    if shares.is_empty() {
        return Finding::ok("formats", "no weights are in a format that our kernels lack");
    }
    Finding::warning(
        "formats",
        format!(
            "our kernels lack the format of {}, which runs on llama.cpp's slower code",
            shares.join(" and ")
        ),
        "choose a quantization of two bits or more, such as IQ2_XXS, Q2_K or Q4_K_M",
    )
}

#[cfg(test)]
mod tests {
    use hwlocality::cpu::cpuset::CpuSet;

    use super::*;

    #[test]
    fn hidden_sockets_and_a_quota_are_found() {
        let plain = Machine::synthetic("pack:2 [numa] core:4 pu:2", &CpuSet::full());
        let hidden = Machine::synthetic("[numa] pack:2 core:4 pu:2", &CpuSet::full());
        assert_eq!((sockets(&plain).level, sockets(&hidden).level), (Level::Ok, Level::Warning));
        let under = |quota| cpu_quota(&Machine { cpu_quota: quota, ..plain.clone() });
        assert_eq!((under(None).level, under(Some(8.0)).level), (Level::Ok, Level::Ok));
        assert_eq!(under(Some(2.5)).found, "a quota of 2.5 CPUs lets 2 of 8 cores compute");
    }
}

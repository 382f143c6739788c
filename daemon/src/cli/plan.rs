//! `numaserve plan`: what would run where, and why.

use std::path::PathBuf;

use clap::Args;

use crate::config::{Config, LogFormat, ModelFlags, Sources};
use crate::error::Error;
use crate::host::Machine;
use crate::plan::Plan;
use crate::serve::demands;

#[derive(Args)]
pub struct PlanArguments {
    #[command(flatten)]
    pub sources: Sources,
    #[command(flatten)]
    pub flags: ModelFlags,
    /// Plan for the machine that this file of hwloc's describes (`lstopo FILE.xml` writes one)
    #[arg(long, value_name = "FILE.xml")]
    pub topology: Option<PathBuf>,
    /// Print the plan as JSON
    #[arg(long)]
    pub json: bool,
}

pub fn plan(PlanArguments { sources, flags, topology, json }: PlanArguments) -> Result<String, Error> {
    // For the files of a `models_folder` that are left out.
    super::logging::start(LogFormat::Text)?;
    let config = Config::without_secrets(sources, flags)?;
    let machine = topology.as_deref().map_or_else(Machine::detect, Machine::from_xml_file)?;
    let plan = Plan::new(&machine, &demands(&config, &machine)?)?;
    Ok(if json { format!("{:#}", plan.to_json()) } else { plan.to_string() })
}

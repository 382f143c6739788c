//! `numaserve tune`: gives the search its models and the planned threads.

use numaserve_bench::TuneArguments;
use numaserve_models::{ModelSource, cache_folder};

use super::trials::{BoundHost, config_of, prepare, until_stopped};
use crate::error::Error;
use crate::host::Machine;
use crate::plan::Plan;
use crate::serve::demands;

pub fn tune(arguments: TuneArguments) -> Result<String, Error> {
    until_stopped(move |scratch| {
        let machine = Machine::detect()?;
        let (host, check) = (BoundHost::anywhere(&machine, scratch)?, |setup: &_| config_of(setup).map(drop));
        numaserve_bench::tune(&arguments, &host, &cache_folder()?, check, |subject| {
            let (setup, config) = prepare(subject, Vec::new())?;
            for model in &arguments.draft_model {
                model.parse::<ModelSource>()?.resolve()?;
            }
            Ok((setup, Plan::new(&machine, &demands(&config, &machine)?)?.replicas.swap_remove(0).threads))
        })
    })
}

//! Why there is no plan.

use std::fmt;

use crate::display::{counted, listed, size};

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum PlanError {
    #[error("no NUMA node has both memory and a CPU that this process may use; widen its cpuset or affinity")]
    NoNodes,
    #[error(
        "{replicas} replicas need a physical core each, but only {cores} can be used{}; lower --replicas, or serve fewer models",
        if *under_quota { " under the CPU quota" } else { "" }
    )]
    TooManyReplicas { replicas: usize, cores: usize, under_quota: bool },
    #[error("no core is left for a replica of `{0}`; lower `replicas`, or widen its `nodes` or `cpus`")]
    NoCoreLeft(String),
    #[error(
        "`{model}` asks for {}, but this process may use only {}",
        listed(kind, asked),
        listed(kind, usable)
    )]
    Unusable { model: String, kind: &'static str, asked: Vec<usize>, usable: Vec<usize> },
    #[error("`{model}` asks for {} outside its `nodes`; leave out one of the two keys", listed("CPU", cpus))]
    CpusOutsideNodes { model: String, cpus: Vec<usize> },
    #[error(
        "`{}` and `{}` both ask for the core of CPU {cpu}, and replicas never share one",
        models[0], models[1]
    )]
    SharedCore { models: [String; 2], cpu: usize },
    #[error(
        "`{model}` asks for {threads} threads, but a replica of it can have only {}; lower `threads` and \
         `prefill_threads`", counted(*cores, "physical core")
    )]
    TooManyThreads { model: String, threads: usize, cores: usize },
    #[error(
        "the replicas ask for {threads} threads in all, but the CPU quota allows {most}; lower `threads`"
    )]
    BeyondQuota { threads: usize, most: usize },
    #[error("{0}; choose a smaller quantization, a smaller --context or fewer replicas")]
    DoesNotFit(Shortage),
    #[error("{0}; it would fit if other programs gave up their memory")]
    DoesNotFitNow(Shortage),
}

impl PlanError {
    pub fn is_permanent(&self) -> bool {
        !matches!(self, Self::DoesNotFitNow(_))
    }
}

#[derive(Debug, PartialEq, Eq)]
pub struct Shortage {
    pub model: String,
    pub context: usize,
    pub needed: u64,
    /// How many replicas had their memory already.
    pub placed: usize,
    /// What is left in each place that it could use, by the place's name.
    pub available: Vec<(String, u64)>,
}

impl fmt::Display for Shortage {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { model, context, needed, placed, available } = self;
        let bytes = |bytes: u64| format!("{bytes} bytes ({})", size(bytes));
        let places: Vec<_> =
            available.iter().map(|(place, left)| format!("{place} has {}", bytes(*left))).collect();
        let after = if *placed > 0 {
            format!("after {}, ", counted(*placed, "other replica"))
        } else {
            String::new()
        };
        write!(
            formatter,
            "`{model}` does not fit: a replica needs {} at a context of {context}, but {after}{} available",
            bytes(*needed),
            places.join(" and "),
        )
    }
}

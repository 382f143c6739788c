//! Has this replica lend its cores while it is idle, and borrow its siblings' while it is not.

use std::sync::{Arc, OnceLock};

use numaserve_kernels::{Kernels, Streaming};
use numaserve_llama::{CACHE_COPY_BYTES, Context, LANE_BYTES, Lender, Model, Siblings};
use numaserve_protocol::{LendingSpec, Threads, lending_bytes};

const _: () = assert!(
    (CACHE_COPY_BYTES + 64 * LANE_BYTES) as u64 <= lending_bytes(64),
    "the plan counts too little for lending"
);

/// It does nothing until it is started, which is later than the threads that ask about it.
#[derive(Clone, Default)]
pub(crate) struct Lending(Arc<OnceLock<Arc<Lender>>>);

impl Lending {
    pub(crate) fn start(
        &self,
        (model, context): (&Arc<Model>, &mut Context),
        arithmetic: (Kernels, Streaming),
        Threads { prefill, decode, are_loose }: &Threads,
        spec: &LendingSpec,
    ) -> std::io::Result<()> {
        let LendingSpec { edition, sockets, own_id, siblings } = spec.clone();
        let siblings = Siblings { edition, sockets, own_seat: own_id, others: siblings };
        // The decode threads' CPUs come first, because a sibling's decode uses only the first lanes.
        let cpus = decode.iter().chain(prefill.iter().filter(|cpu| !decode.contains(cpu)));
        let cpus = Vec::from_iter(cpus.map(|&cpu| (!are_loose).then_some(cpu)));
        context.borrow_from(siblings.clone());
        let lender = Lender::start(Arc::clone(model), arithmetic, &cpus, &siblings)?;
        self.0.get_or_init(|| lender);
        Ok(())
    }

    pub(crate) fn pausing<T>(&self, own_work: impl FnOnce() -> T) -> T {
        match self.0.get() {
            Some(lender) => lender.pausing(own_work),
            None => own_work(),
        }
    }

    /// The replica that it is computing for.
    pub(crate) fn owner(&self) -> Option<usize> {
        self.0.get()?.owner()
    }
}

//! Has this replica lend its cores while it is idle, and borrow its siblings' while it is not.

use std::sync::{Arc, OnceLock};

use numaserve_kernels::{Kernels, Streaming};
use numaserve_llama::{
    Context, ContextSettings, INPUT_COPY_BYTES, LANE_BYTES, Lender, MASK_BYTES, Model, Siblings,
};
use numaserve_protocol::{LendingSpec, MAILBOX_NAME, lending_bytes};

const _: () = assert!(
    (64 * (MASK_BYTES + LANE_BYTES) + INPUT_COPY_BYTES) as u64 <= lending_bytes(64, 1),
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
        settings: &ContextSettings,
        spec: &LendingSpec,
    ) -> std::io::Result<()> {
        let LendingSpec { edition, sockets, core_flags, own_place, siblings, cache_bytes } = spec.clone();
        let siblings = &Siblings { edition, sockets, core_flags, own_seat: own_place, others: siblings };
        context.borrow_from(siblings)?;
        let mailbox =
            (&*format!("{MAILBOX_NAME}{own_place}"), cache_bytes.try_into().map_err(std::io::Error::other)?);
        let lender = Lender::start(Arc::clone(model), arithmetic, settings, siblings, mailbox)?;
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

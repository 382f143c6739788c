//! Finds out which idle replicas are helping a busy one. Workers arrange that among themselves.

use std::convert::Infallible;
use std::time::Duration;

use futures_util::future::join_all;
use numaserve_protocol::Progress;
use tokio::time::sleep;

use super::{Lease, Pool};
use crate::dispatch::scheduler::ReplicaId;
use crate::dispatch::worker::Worker;

const BETWEEN_LOOKS: Duration = Duration::from_secs(1);

impl Pool {
    /// Keeps `lending_to` up to date until it is dropped.
    pub(crate) async fn watch_lenders(&self, lease: &Lease) -> Infallible {
        let (owner, _watch) = (lease.id, Watch { pool: self, owner: lease.id });
        let place = self.lock().replica_mut(lease.replica).map(|replica| replica.seat.place);
        loop {
            sleep(BETWEEN_LOOKS).await;
            let ask = |(replica, worker): (ReplicaId, Worker)| async move {
                let is_helping =
                    matches!(worker.probe().await, Some(Ok(Progress::Lending { to })) if Some(to) == place);
                if let Some(lender) = self.lock().replica_mut(replica) {
                    // If it helps another owner, that one's watch says so.
                    let lending_to = &mut lender.worker.lending_to;
                    *lending_to = if is_helping { Some(owner) } else { lending_to.filter(|&to| to != owner) };
                }
            };
            join_all(self.workers_beside(lease.replica).into_iter().map(ask)).await;
        }
    }

    fn workers_beside(&self, owner: ReplicaId) -> Vec<(ReplicaId, Worker)> {
        let state = self.lock();
        let others =
            state.replicas_of(self.id).filter(|(id, replica)| *id != owner && !replica.seat.claim.is_reader);
        others.filter_map(|(id, _)| Some((id, state.worker(id)?))).collect()
    }
}

/// When a request ends, nobody is helping with it.
struct Watch<'a> {
    pool: &'a Pool,
    owner: usize,
}

impl Drop for Watch<'_> {
    fn drop(&mut self) {
        for entry in self.pool.lock().replicas.values_mut() {
            entry.replica.worker.lending_to.take_if(|to| *to == self.owner);
        }
    }
}

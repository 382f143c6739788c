//! Finds out which idle replicas are helping a busy one. Workers arrange that among themselves.

use std::convert::Infallible;
use std::time::Duration;

use futures_util::future::join_all;
use numaserve_protocol::Progress;
use tokio::time::sleep;

use super::Pool;
use crate::dispatch::worker::Worker;

const BETWEEN_LOOKS: Duration = Duration::from_secs(1);

impl Pool {
    /// Keeps `lending_to` up to date until it is dropped. `owner` is the id of the replica that has a request.
    pub(crate) async fn watch_lenders(&self, owner: usize) -> Infallible {
        let _watch = Watch { pool: self, owner };
        loop {
            sleep(BETWEEN_LOOKS).await;
            let ask = |(replica, worker): (usize, Worker)| async move {
                let answer = worker.probe().await;
                let is_helping = matches!(answer, Some(Ok(Progress::Lending { to })) if to == owner);
                let lending_to = &mut self.lock().replicas[replica].worker.lending_to;
                // If it helps another owner, that one's watch says so.
                *lending_to = if is_helping { Some(owner) } else { lending_to.filter(|&to| to != owner) };
            };
            join_all(self.workers_beside(owner).into_iter().map(ask)).await;
        }
    }

    fn workers_beside(&self, owner: usize) -> Vec<(usize, Worker)> {
        let state = self.lock();
        let others = (0..state.replicas.len()).filter(|&replica| state.replicas[replica].seat.id != owner);
        others.filter_map(|replica| Some((replica, state.worker(replica)?))).collect()
    }
}

/// When a request ends, nobody is helping with it.
struct Watch<'a> {
    pool: &'a Pool,
    owner: usize,
}

impl Drop for Watch<'_> {
    fn drop(&mut self) {
        for replica in &mut self.pool.lock().replicas {
            replica.worker.lending_to.take_if(|to| *to == self.owner);
        }
    }
}

//! HAProxy's agent check: one line for each connection, which says how much to send here.

use tokio::io::AsyncWriteExt;
use tokio::net::TcpListener;

use crate::dispatch::pool::Snapshot;
use crate::http::connections::accept;
use crate::observe::Observer;

pub(crate) async fn serve(observer: &Observer, listener: TcpListener) {
    loop {
        let mut stream = accept(&listener).await;
        let weight = observer.fleet.snapshots().iter().map(free_percent).min().unwrap_or_default();
        // HAProxy keeps a state until it is told the opposite, so the healthy line undoes both others.
        let line = match weight {
            _ if observer.is_draining() => "drain\n".into(),
            0 => "down #no replica is ready\n".into(),
            _ => format!("up ready {weight}%\n"),
        };
        // A new connection has room for a line, so this does not wait.
        drop(stream.write_all(line.as_bytes()).await);
    }
}

/// 100 when all replicas are idle, 50 when all are busy, and less as the queue grows. It is 0 only if the model is not ready.
fn free_percent(pool: &Snapshot) -> usize {
    let percent = (100 * pool.serving()).div_ceil((pool.replicas.len() + pool.demand_for_cores).max(1));
    percent.max(pool.is_ready.into())
}

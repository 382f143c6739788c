//! The control socket: a Unix socket in the abstract namespace, named after the address that the daemon serves.
//! It needs no folder and is never left behind. A client sends one word, and gets one line of JSON.

use std::io::{self, Write};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net as unix;
use std::sync::Arc;
use std::time::Duration;

use numaserve_router::App;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::cli::DaemonArguments;
use crate::config::Config;
use crate::display::counted;
use crate::error::Error;

const PATIENCE: Duration = Duration::from_secs(10);
const WAIT_FOR_DESCRIPTOR: Duration = Duration::from_millis(50);
const MOST_STRANGERS: usize = 16;

#[derive(Serialize, Deserialize)]
pub struct Reloaded {
    pub replaced_replicas: usize,
}

#[derive(Debug, Serialize, Deserialize, thiserror::Error)]
#[error("{reason}")]
pub struct NotReloaded {
    pub reason: String,
    pub is_bad_input: bool,
}

/// An order to reload, which is the way to say how it went.
pub type Order = oneshot::Sender<Result<Reloaded, NotReloaded>>;

fn name(address: SocketAddr) -> io::Result<unix::SocketAddr> {
    unix::SocketAddr::from_abstract_name(format!("numaserve/{address}"))
}

pub fn listen(address: SocketAddr) -> io::Result<UnixListener> {
    let listener = unix::UnixListener::bind_addr(&name(address)?)?;
    listener.set_nonblocking(true)?;
    UnixListener::from_std(listener)
}

pub async fn serve(listener: UnixListener, app: Arc<App>, orders: mpsc::Sender<Order>) {
    let mut strangers = JoinSet::new();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            sleep(WAIT_FOR_DESCRIPTOR).await;
            continue;
        };
        while strangers.try_join_next().is_some() {}
        let is_trusted =
            stream.peer_cred().is_ok_and(|peer| [0, nix::unistd::geteuid().as_raw()].contains(&peer.uid()));
        if is_trusted {
            tokio::spawn(answer(stream, Arc::clone(&app), Some(orders.clone())));
        } else if strangers.len() < MOST_STRANGERS {
            strangers.spawn(answer(stream, Arc::clone(&app), None));
        }
    }
}

async fn answer(
    mut stream: UnixStream,
    app: Arc<App>,
    orders: Option<mpsc::Sender<Order>>,
) -> io::Result<()> {
    let mut word = [0; 6];
    timeout(PATIENCE, stream.read_exact(&mut word)).await??;
    let refused = |reason: &str| Err(NotReloaded { reason: reason.into(), is_bad_input: false });
    let line = match (&word, orders) {
        (b"status", _) => app.status().to_string(),
        (b"reload", Some(orders)) => {
            let (order, outcome) = oneshot::channel();
            drop(orders.send(order).await);
            serde_json::to_string(&outcome.await.unwrap_or_else(|_| refused("the daemon is stopping")))?
        }
        (b"reload", None) => {
            serde_json::to_string(&refused("only root and the daemon's own user may reload it"))?
        }
        _ => return Ok(()),
    };
    timeout(PATIENCE, stream.write_all(line.as_bytes())).await?
}

/// A daemon that listens on every address is found by any of this machine's.
fn connect(address: &str) -> io::Result<unix::UnixStream> {
    let own =
        address.to_socket_addrs()?.filter(|address| std::net::UdpSocket::bind((address.ip(), 0)).is_ok());
    let mut names = own.flat_map(|address| {
        [address.ip(), Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()]
            .map(|ip| (ip, address.port()).into())
    });
    names
        .find_map(|address| unix::UnixStream::connect_addr(&name(address).ok()?).ok())
        .ok_or(io::ErrorKind::ConnectionRefused.into())
}

fn ask<T: serde::de::DeserializeOwned>(
    address: &str,
    word: &[u8; 6],
    patience: Option<Duration>,
) -> io::Result<T> {
    let mut stream = connect(address)?;
    stream.set_read_timeout(patience)?;
    stream.write_all(word)?;
    Ok(serde_json::from_reader(io::BufReader::new(stream))?)
}

pub fn status(address: &str) -> io::Result<Value> {
    ask(address, b"status", Some(PATIENCE))
}

pub fn reload(arguments: &DaemonArguments) -> Result<String, Error> {
    let address = Config::address(arguments)?;
    let outcome = ask::<Result<Reloaded, NotReloaded>>(&address, b"reload", None);
    let reloaded = outcome.map_err(|error| Error::NoControl(address, error))??;
    Ok(if arguments.json {
        serde_json::json!(reloaded).to_string()
    } else {
        format!("Reloaded; {} replaced", counted(reloaded.replaced_replicas, "replica"))
    })
}

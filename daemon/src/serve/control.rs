//! The control socket: a Unix socket in the abstract namespace, named after the address that the daemon serves.
//! It needs no folder and is never left behind. A client sends one word, and gets one line of JSON. After `reload`
//! it sends a line of JSON too, with the secrets that only root can read.

use std::io::{self, Write};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net as unix;
use std::sync::Arc;
use std::time::Duration;

use nix::sys::socket::{getsockopt, sockopt};
use nix::unistd::User;
use numaserve_router::App;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::config::{Credentials, SECRETS_FOLDER};
use crate::error::{Error, NotReloaded, cannot};

const TIMEOUT: Duration = Duration::from_secs(10);
const WAIT_FOR_DESCRIPTOR: Duration = Duration::from_millis(50);
const MOST_UNTRUSTED_CLIENTS: usize = 16;
const MOST_LINE_BYTES: u64 = 4 << 20;
/// Whom the packaged unit runs as.
const SERVICE_USER: &str = "numaserve";

#[derive(Serialize, Deserialize)]
pub struct Changes {
    pub replaced_replicas: usize,
    pub added_models: Vec<String>,
    pub removed_models: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub struct Reloaded {
    #[serde(flatten)]
    pub changes: Changes,
    pub revoked_keys: Vec<String>,
}

pub type Answer = oneshot::Sender<Result<Reloaded, NotReloaded>>;

pub struct ReloadRequest {
    pub credentials: Credentials,
    pub answer: Answer,
}

fn name(address: SocketAddr) -> io::Result<unix::SocketAddr> {
    unix::SocketAddr::from_abstract_name(format!("numaserve/{address}"))
}

pub fn listen(address: SocketAddr) -> io::Result<UnixListener> {
    let listener = unix::UnixListener::bind_addr(&name(address)?)?;
    listener.set_nonblocking(true)?;
    UnixListener::from_std(listener)
}

pub async fn serve(listener: UnixListener, app: Arc<App>, requests: mpsc::Sender<ReloadRequest>) {
    let mut untrusted = JoinSet::new();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            sleep(WAIT_FOR_DESCRIPTOR).await;
            continue;
        };
        while untrusted.try_join_next().is_some() {}
        let is_trusted =
            stream.peer_cred().is_ok_and(|peer| [0, nix::unistd::geteuid().as_raw()].contains(&peer.uid()));
        if is_trusted {
            tokio::spawn(answer(stream, Arc::clone(&app), Some(requests.clone())));
        } else if untrusted.len() < MOST_UNTRUSTED_CLIENTS {
            untrusted.spawn(answer(stream, Arc::clone(&app), None));
        }
    }
}

async fn answer(
    mut stream: UnixStream,
    app: Arc<App>,
    requests: Option<mpsc::Sender<ReloadRequest>>,
) -> io::Result<()> {
    let mut word = [0; 6];
    timeout(TIMEOUT, stream.read_exact(&mut word)).await??;
    let refused = |reason: &str| Err(NotReloaded { reason: reason.into(), is_bad_input: false });
    let line = match (&word, requests) {
        (b"status", _) => app.status().to_string(),
        (b"reload", Some(requests)) => {
            let credentials = serde_json::from_slice(&next_line(&mut stream).await?)?;
            let (answer, outcome) = oneshot::channel();
            drop(requests.send(ReloadRequest { credentials, answer }).await);
            serde_json::to_string(&outcome.await.unwrap_or_else(|_| refused("the daemon is stopping")))?
        }
        (b"reload", None) => {
            // Left unread, it would reset the connection before the client has the answer.
            timeout(TIMEOUT, stream.read(&mut [0; 64])).await??;
            serde_json::to_string(&refused("only root and the daemon's own user may reload it"))?
        }
        _ => return Ok(()),
    };
    timeout(TIMEOUT, stream.write_all(line.as_bytes())).await?
}

async fn next_line(stream: &mut UnixStream) -> io::Result<Vec<u8>> {
    let mut line = Vec::new();
    timeout(TIMEOUT, BufReader::new(stream.take(MOST_LINE_BYTES)).read_until(b'\n', &mut line)).await??;
    Ok(line)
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

fn ask<T: serde::de::DeserializeOwned>(mut stream: unix::UnixStream, question: &str) -> io::Result<T> {
    stream.write_all(question.as_bytes())?;
    Ok(serde_json::from_reader(io::BufReader::new(stream))?)
}

pub fn status(address: &str) -> io::Result<Value> {
    let stream = connect(address)?;
    stream.set_read_timeout(Some(TIMEOUT))?;
    ask(stream, "status")
}

/// Any user can take a name in the abstract namespace, so the secrets go only to the service's process or user.
fn credentials_for(stream: &unix::UnixStream) -> io::Result<Credentials> {
    let peer = getsockopt(stream, sockopt::PeerCredentials)?;
    let is_service = std::env::var("MAINPID").is_ok_and(|pid| pid == peer.pid().to_string())
        || User::from_name(SERVICE_USER).ok().flatten().is_some_and(|user| user.uid.as_raw() == peer.uid());
    if is_service && nix::unistd::geteuid().is_root() {
        Credentials::of_folder(SECRETS_FOLDER.as_ref())
    } else {
        Ok(Credentials::default())
    }
}

pub fn reload(address: &str) -> Result<Reloaded, Error> {
    let no_control = |error| Error::NoControl(address.into(), error);
    let stream = connect(address).map_err(no_control)?;
    let credentials = credentials_for(&stream).map_err(cannot("read the service's secrets"))?;
    let question = format!("reload{}\n", serde_json::json!(credentials));
    Ok(ask::<Result<Reloaded, NotReloaded>>(stream, &question).map_err(no_control)??)
}

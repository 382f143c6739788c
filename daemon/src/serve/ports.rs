//! The sockets that the daemon listens on.

use std::net::SocketAddr;

use listenfd::ListenFd;
use tokio::net::{TcpListener, UnixListener, lookup_host};

use super::control;
use crate::config::Config;
use crate::error::{Error, cannot};

/// The socket that systemd holds for us, if it does.
pub fn inherited() -> Result<Option<std::net::TcpListener>, Error> {
    ListenFd::from_env().take_tcp_listener(0).map_err(cannot("use the socket that was passed in"))
}

pub struct Ports {
    pub public: TcpListener,
    pub address: PublicAddress,
    pub is_inherited: bool,
    pub agent: Option<TcpListener>,
    pub control: Option<UnixListener>,
}

impl Ports {
    pub async fn open(config: &Config, inherited: Option<std::net::TcpListener>) -> Result<Self, Error> {
        let cannot_listen = |error| Error::Listen(config.listen.clone(), error);
        let is_inherited = inherited.is_some();
        let public = match inherited {
            Some(listener) => listener.set_nonblocking(true).and_then(|()| TcpListener::from_std(listener)),
            None => TcpListener::bind(&config.listen).await,
        };
        let public = public.map_err(cannot_listen)?;
        let address = public.local_addr().map_err(cannot_listen)?;
        let mut agent = None;
        if let Some(address) = &config.agent_listen {
            let listener = TcpListener::bind(address).await;
            let listener = agent.insert(listener.map_err(|error| Error::Listen(address.clone(), error))?);
            tracing::info!("agent checks are answered at {}", listener.local_addr().map_err(cannot_listen)?);
        }
        // `numaserve reload` goes by the config, which says nothing of systemd's socket.
        let configured = if is_inherited {
            lookup_host(&config.listen).await.map_err(cannot_listen)?.next()
        } else {
            None
        };
        let control = control::listen(configured.filter(|address| address.port() != 0).unwrap_or(address))
            .inspect_err(|error| tracing::warn!("there is no control socket ({error}); reload with SIGHUP"));
        Ok(Self { public, address: PublicAddress(address), is_inherited, agent, control: control.ok() })
    }
}

/// The public port's address.
#[derive(Clone, Copy)]
pub struct PublicAddress(SocketAddr);

impl PublicAddress {
    pub fn url(self, config: &Config) -> String {
        format!("{}://{}", if config.tls.is_some() { "https" } else { "http" }, self.0)
    }

    pub fn warn_if_open(self, config: &Config) {
        if config.keys.is_empty() && !self.0.ip().to_canonical().is_loopback() {
            tracing::warn!(
                "NO API KEYS ARE SET, and {} is not a loopback address: ANYONE who can reach it can use this server; \
                 add a [[key]] table to the config",
                self.0
            );
        }
    }
}

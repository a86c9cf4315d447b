//! Binding the listening sockets.

use std::io::{self, ErrorKind};
use std::net::{Ipv6Addr, SocketAddr};

use anyhow::{Context, Result, ensure};
use tokio::net::{TcpListener, TcpSocket};

use super::keepalive::Keepalive;
use super::{Config, Listener};

/// The listen backlog. Many clients that reconnect at once need a large one; the operating system
/// caps it at its own limit.
const BACKLOG: u32 = 16 << 10;

pub type Addresses = Vec<(Listener, SocketAddr)>;

/// Returns the sockets and their addresses: first one for each of `config.listeners`, in that
/// order, and then those on `[::1]`.
pub fn bind_all(config: &Config, keepalive: Keepalive) -> Result<(Vec<TcpListener>, Addresses)> {
    let bind = |&(listener, address): &(Listener, SocketAddr)| {
        let has_tls = config.tls.is_some();
        ensure!(has_tls || !listener.is_tls(), "{listener} needs tls-cert and tls-key");
        let is_movable = config.movable.contains(&listener);
        let socket = match listen(address, keepalive) {
            Err(error) if error.kind() == ErrorKind::AddrInUse && is_movable => {
                tracing::warn!("{address} is in use, so {listener} takes a free port");
                listen(SocketAddr::new(address.ip(), 0), keepalive)
            }
            bound => bound,
        };
        let socket =
            socket.with_context(|| format!("cannot listen for {listener} on {address}"))?;
        let address = socket.local_addr()?;
        Ok((socket, (listener, address)))
    };
    let mut bound = Result::<Vec<_>>::from_iter(config.listeners.iter().map(bind))?;
    let dual_stack =
        bound.iter().filter(|(_, (listener, _))| config.ipv6_loopback.contains(listener));
    let ipv6_sockets = Vec::from_iter(dual_stack.filter_map(|&(_, (listener, address))| {
        let address = SocketAddr::from((Ipv6Addr::LOCALHOST, address.port()));
        Some((listen_if_available(listener, address, keepalive)?, (listener, address)))
    }));
    bound.extend(ipv6_sockets);
    Ok(bound.into_iter().unzip())
}

/// A machine without IPv6 is normal. A port in use is a warning, because clients of `localhost` may
/// reach the other program.
fn listen_if_available(
    listener: Listener,
    address: SocketAddr,
    keepalive: Keepalive,
) -> Option<TcpListener> {
    let log_error = |error: &io::Error| match error.kind() {
        ErrorKind::AddrInUse => {
            tracing::warn!("cannot listen for {listener} on {address}: {error}")
        }
        _ => tracing::debug!("cannot listen for {listener} on {address}: {error}"),
    };
    listen(address, keepalive).inspect_err(log_error).ok()
}

pub fn listen(address: SocketAddr, keepalive: Keepalive) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    keepalive.enable(&socket)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

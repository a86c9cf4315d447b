//! The connections between nodes: one for each pair, shared by all groups and queues.

mod connection;
mod dialing;
mod fragments;
#[cfg(test)]
mod fuzz;
mod peers;
mod tls;
mod wire;

use std::io;

use futures_util::future::BoxFuture;
use tokio::io::{AsyncRead, AsyncWrite};

pub(crate) use connection::PeerConnection;
pub(crate) use dialing::{REDIAL_INTERVAL_MAX, dial};
pub(crate) use peers::{Peers, listen, wait_for_hello};
pub(crate) use tls::SECRET_CHARS_MIN;
pub use tls::Tls;
pub(crate) use wire::{Hello, HelloResponse, RpcRequest, RpcResponse};

/// A bidirectional byte stream.
pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<S: AsyncRead + AsyncWrite + Send + Unpin> Stream for S {}

/// A connection to an authenticated peer.
pub type Connection = Box<dyn Stream>;

/// A future that authenticates an incoming connection.
pub type Handshake = BoxFuture<'static, io::Result<Connection>>;

/// How nodes connect to each other. A peer that it authenticates is fully trusted.
pub trait Transport: Send + Sync {
    /// Connects to the node at `address`. Fails with `PermissionDenied` if that node does not
    /// authenticate.
    fn connect<'a>(&'a self, address: &'a str) -> BoxFuture<'a, io::Result<Connection>>;

    /// Returns every address that the host name in `address` has.
    fn resolve<'a>(&'a self, address: &'a str) -> BoxFuture<'a, io::Result<Vec<String>>> {
        Box::pin(async move { Ok(vec![address.into()]) })
    }

    /// Waits for the next connection.
    fn accept(&self) -> BoxFuture<'_, io::Result<Handshake>>;
}

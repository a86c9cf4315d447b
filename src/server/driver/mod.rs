//! Drives one connection: moves bytes between a socket and an adapter, and runs its timers.
//!
//! [`lifecycle`] is the state machine, and does no I/O. [`socket_loop`] reads and writes the
//! socket, reports the events to the state machine, and performs its actions.

mod adapter_slot;
mod coalescing;
mod io_buffers;
mod lifecycle;
mod scheduler;
mod socket_loop;

use std::net::SocketAddr;
use std::sync::Arc;

use tokio::net::TcpStream;
use trivium_broker::adapter::{Adapter, Peer};

use super::ServerState;
use super::connections::ConnectionId;
use adapter_slot::AdapterSlot;
pub use coalescing::Ticker;
pub use scheduler::Scheduler;
use socket_loop::Driver;

/// A newly accepted connection's peer address, id and server state.
pub struct AcceptedConnection {
    pub address: SocketAddr,
    pub(super) server_state: Arc<ServerState>,
    pub(super) connection_id: ConnectionId,
}

impl AcceptedConnection {
    /// Spawns a task that drives the adapter from `create_adapter` over `stream`, until the
    /// connection ends.
    pub fn spawn<A: Adapter + 'static>(
        self,
        stream: TcpStream,
        create_adapter: impl FnOnce(Peer) -> A + Send + 'static,
    ) {
        let Self { address, server_state, connection_id } = self;
        let local_address = stream.local_addr().unwrap_or(address);
        let create_adapter = move |waker| {
            Box::new(create_adapter(Peer::new(address, local_address, waker))) as Box<dyn Adapter>
        };
        Driver::spawn(
            AdapterSlot::Pending(Box::new(create_adapter)),
            stream,
            server_state,
            connection_id,
        );
    }
}

//! Opens a connection to a peer: directly, or else through another node that relays its bytes.

use std::io;
use std::time::Duration;

use tokio::time::{sleep, timeout};
use trivium_broker::cluster::NodeId;

use super::connection::IDLE_TIMEOUT;
use super::wire::{self, FrameReader, FrameWriter};
use super::{Hello, HelloResponse, Transport};
use crate::cluster::NodeContext;
use crate::view::ClusterView;

/// The timeout for connecting, and for the first frame in each direction.
pub(super) const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(2);

/// The timeout for the response to a join, which includes a catalog change.
const JOIN_TIMEOUT: Duration = Duration::from_secs(10);

/// Of two nodes, the one with the lower id dials at this interval. The other waits longer, so it
/// dials only if the first does not know it or its address.
pub(super) const REDIAL_INTERVAL: Duration = Duration::from_millis(100);
const FALLBACK_REDIAL_INTERVAL: Duration = Duration::from_millis(700);

/// The longest time between two attempts of a running member to dial a peer that was unreachable.
pub const REDIAL_INTERVAL_MAX: Duration =
    HANDSHAKE_TIMEOUT.saturating_add(FALLBACK_REDIAL_INTERVAL);

/// A relay is used once it has reached the peer for this much longer than the redial interval.
const RELAY_DELAY: Duration = Duration::from_millis(400);

/// While a connection is relayed, the redial interval is this many times longer.
const RELAYED_REDIAL_FACTOR: u32 = 10;

pub(super) type ConnectionHalves = (FrameReader, FrameWriter);

/// A connection whose handshake is complete.
pub(super) struct Link {
    pub halves: ConnectionHalves,
    pub is_relayed: bool,
}

pub async fn dial(
    transport: &dyn Transport,
    address: &str,
    hello: Hello,
) -> io::Result<(HelloResponse, ConnectionHalves)> {
    let connection = timeout(HANDSHAKE_TIMEOUT, transport.connect(address)).await??;
    send_hello(wire::split_connection(connection), hello).await
}

async fn send_hello(
    (mut reader, mut writer): ConnectionHalves,
    hello: Hello,
) -> io::Result<(HelloResponse, ConnectionHalves)> {
    let reply_timeout =
        if matches!(hello, Hello::Join { .. }) { JOIN_TIMEOUT } else { HANDSHAKE_TIMEOUT };
    writer.send(hello).await?;
    Ok((timeout(reply_timeout, reader.read()).await??, (reader, writer)))
}

impl NodeContext {
    pub(super) async fn dial_until_connected(&self, peer: NodeId) -> Link {
        tokio::select! {
            biased;
            link = self.dial_directly(peer, self.get_redial_interval(peer)) => link,
            link = self.dial_through_relay(peer) => link,
        }
    }

    /// Returns a direct connection to replace a relayed one.
    pub(super) async fn redial_relayed(&self, peer: NodeId) -> Link {
        self.dial_directly(peer, self.get_redial_interval(peer) * RELAYED_REDIAL_FACTOR).await
    }

    /// Connects `halves`, which have sent [`Hello::Relay`], to the node `to` until either end closes.
    pub(super) async fn run_relay(
        &self,
        mut halves: ConnectionHalves,
        to: NodeId,
    ) -> io::Result<u64> {
        let address = self.get_address(to).ok_or(io::ErrorKind::NotFound)?;
        let target = timeout(HANDSHAKE_TIMEOUT, self.transport.connect(&address)).await??;
        halves.1.send(HelloResponse::Connected).await?;
        halves.0.set_read_timeout(HANDSHAKE_TIMEOUT + IDLE_TIMEOUT);
        wire::splice(halves, target).await
    }

    async fn dial_directly(&self, peer: NodeId, interval: Duration) -> Link {
        let mut last_error = String::new();
        loop {
            sleep(interval).await;
            let Some(address) = self.get_address(peer) else { continue };
            let reason = match dial(&*self.transport, &address, self.build_hello(peer, false)).await
            {
                Ok((HelloResponse::Connected, halves)) => {
                    return Link { halves, is_relayed: false };
                }
                Ok((HelloResponse::Removed, _)) => {
                    self.fail_as_removed();
                    continue;
                }
                Ok((HelloResponse::Rejected(reason), _)) => reason,
                Ok((HelloResponse::Joined(..), _)) => continue,
                Err(error) => error.to_string(),
            };
            if reason != last_error {
                let node = self.get_node_name(peer);
                tracing::info!(node, address, "cannot reach a node: {}", reason.escape_debug());
                last_error = reason;
            }
        }
    }

    async fn dial_through_relay(&self, peer: NodeId) -> Link {
        let find_relay = |view: &ClusterView| {
            let reaches_peer = |node: &NodeId| {
                view.statuses.get(node).is_some_and(|status| status.direct_peers.contains(&peer))
            };
            view.statuses.get(&self.id)?.direct_peers.iter().copied().find(reaches_peer)
        };
        loop {
            self.wait_for_view(|view| find_relay(view).is_some()).await;
            sleep(self.get_redial_interval(peer) + RELAY_DELAY).await;
            let relay = find_relay(&self.view.borrow());
            let hello = Hello::Relay { cluster_id: self.identity.cluster_id, to: peer };
            if let Some(address) = relay.and_then(|relay| self.get_address(relay))
                && let Ok((HelloResponse::Connected, halves)) =
                    dial(&*self.transport, &address, hello).await
                && let Ok((HelloResponse::Connected, halves)) =
                    send_hello(halves, self.build_hello(peer, true)).await
            {
                return Link { halves, is_relayed: true };
            }
        }
    }

    fn build_hello(&self, peer: NodeId, is_relayed: bool) -> Hello {
        Hello::Connect {
            cluster_id: self.identity.cluster_id,
            from: self.id,
            to: peer,
            address: self.get_address(self.id).unwrap_or_default(),
            to_name: self.get_node_name(peer).unwrap_or_default(),
            is_relayed,
        }
    }

    fn get_address(&self, node: NodeId) -> Option<String> {
        Some(self.membership.borrow().nodes.get(&node)?.address.clone())
    }

    fn get_redial_interval(&self, peer: NodeId) -> Duration {
        if self.id < peer { REDIAL_INTERVAL } else { FALLBACK_REDIAL_INTERVAL }
    }
}

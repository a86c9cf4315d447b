//! Maintains a connection to each peer, and accepts connections from peers and joining nodes.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{sleep, timeout};
use trivium_broker::cluster::NodeId;

use super::dialing::{ConnectionHalves, HANDSHAKE_TIMEOUT, Link, REDIAL_INTERVAL};
use super::{Handshake, Hello, HelloResponse, Transport, wire};
use crate::NodeInfo;
use crate::cluster::NodeContext;
use crate::membership::MembershipCommand;

/// Beyond this many concurrent handshakes the oldest are aborted, so that idle sockets cannot lock
/// out peers.
const HANDSHAKES_MAX: usize = 32;

/// A relayed connection counts as a fault once it has lasted this long.
const RELAY_FAULT_DELAY: Duration = Duration::from_secs(3);

/// For each peer, the channel that passes accepted connections to its connection task.
#[derive(Default)]
pub struct Peers(Mutex<BTreeMap<NodeId, mpsc::UnboundedSender<Link>>>);

/// The incoming connections that have not sent their [`Hello`] yet.
#[derive(Default)]
struct Acceptor {
    handshakes: JoinSet<io::Result<(io::Result<Hello>, ConnectionHalves)>>,
    /// Oldest first.
    order: VecDeque<AbortHandle>,
}

impl Acceptor {
    /// Waits for the next connection to send its first frame.
    async fn accept(&mut self, transport: &dyn Transport) -> (io::Result<Hello>, ConnectionHalves) {
        let Self { handshakes, order } = self;
        loop {
            tokio::select! {
                biased;
                Some(done) = handshakes.join_next() => match done {
                    Ok(Ok(connection)) => return connection,
                    Ok(Err(error)) => tracing::debug!("an incoming peer connection failed: {error}"),
                    Err(_aborted) => {}
                },
                accepted = transport.accept() => match accepted {
                    Ok(handshake) => order.push_back(handshakes.spawn(read_hello(handshake))),
                    Err(_) => sleep(REDIAL_INTERVAL).await,
                },
            }
            order.retain(|handshake| !handshake.is_finished());
            order
                .drain(..order.len().saturating_sub(HANDSHAKES_MAX))
                .for_each(|oldest| oldest.abort());
        }
    }
}

/// Accepts peer connections forever.
pub async fn listen(context: Arc<NodeContext>) {
    let mut acceptor = Acceptor::default();
    loop {
        let (hello, halves) = acceptor.accept(&*context.transport).await;
        context.spawn(context.clone().handle_hello(hello, halves));
    }
}

/// Accepts connections until one sends a [`Hello`] that satisfies `predicate`, and returns that.
/// Every connection is closed without an answer, so its caller retries.
pub async fn wait_for_hello(
    transport: &dyn Transport,
    predicate: impl Fn(&Hello) -> bool,
) -> Hello {
    let mut acceptor = Acceptor::default();
    loop {
        if let (Ok(hello), _) = acceptor.accept(transport).await
            && predicate(&hello)
        {
            return hello;
        }
    }
}

/// Reads the first frame. A decoding error is returned with the connection, so that a peer of
/// another version gets a response with this node's version.
async fn read_hello(handshake: Handshake) -> io::Result<(io::Result<Hello>, ConnectionHalves)> {
    let (mut reader, writer) =
        wire::split_connection(timeout(HANDSHAKE_TIMEOUT, handshake).await??);
    Ok((timeout(HANDSHAKE_TIMEOUT, reader.read()).await?, (reader, writer)))
}

impl NodeContext {
    /// Keeps a connection to `peer` from now on.
    pub fn connect_to(self: &Arc<Self>, peer: NodeId) {
        self.ensure_connection(peer);
    }

    /// Starts the task that maintains the connection to `peer` if necessary, and returns its
    /// channel.
    pub(super) fn ensure_connection(self: &Arc<Self>, peer: NodeId) -> mpsc::UnboundedSender<Link> {
        let mut peers = self.peers.0.lock();
        let spawn_task = || {
            let (sender, accepted) = mpsc::unbounded_channel();
            self.spawn(self.clone().maintain_connection(peer, accepted));
            sender
        };
        peers.entry(peer).or_insert_with(spawn_task).clone()
    }

    async fn handle_hello(self: Arc<Self>, hello: io::Result<Hello>, mut halves: ConnectionHalves) {
        let hello_response = match hello {
            Err(error) => HelloResponse::Rejected(error.to_string()),
            Ok(Hello::Unknown) => HelloResponse::Rejected("it is of an earlier release".into()),
            Ok(Hello::Join { id, node_info, .. }) => self.handle_join(id, node_info).await,
            Ok(Hello::Relay { cluster_id, to }) => {
                if cluster_id == self.identity.cluster_id {
                    let _ = self.run_relay(halves, to).await;
                }
                return;
            }
            Ok(Hello::Connect { cluster_id: cluster, address, to_name, .. })
                if cluster != self.identity.cluster_id =>
            {
                // If the name differs, the dialing node only has a stale address that this node has
                // since reused.
                if to_name == self.identity.name {
                    self.handle_cluster_conflict(&address);
                }
                HelloResponse::Rejected("it is a node of another cluster".into())
            }
            Ok(Hello::Connect { from, .. }) if self.membership.borrow().removed.contains(&from) => {
                HelloResponse::Removed
            }
            Ok(Hello::Connect { to, .. }) if to != self.id => {
                HelloResponse::Rejected("another node has that address".into())
            }
            // An unknown node is accepted, since it may have the catalog entry that adds it.
            Ok(Hello::Connect { from, is_relayed, .. }) => {
                if halves.1.send(HelloResponse::Connected).await.is_ok() {
                    let _ = self.ensure_connection(from).send(Link { halves, is_relayed });
                }
                return;
            }
        };
        let _ = halves.1.send(hello_response).await;
    }

    /// Takes this node and its peers out of service until it restarts: two clusters list it as a
    /// member, and clients of both would get confirms for separate copies of the same queues.
    fn handle_cluster_conflict(&self, caller_address: &str) {
        let (caller_address, name) = (caller_address.escape_debug(), &self.identity.name);
        self.update_status(|status| {
            status.cluster_conflict.get_or_insert_with(|| {
                format!(
                    "the node at {caller_address} belongs to a different cluster that also has a \
                     member named '{name}' at the same address, so this node confirms nothing. \
                     Stop the nodes of one of the two clusters, and restart '{name}'"
                )
            });
        });
    }

    async fn handle_join(self: &Arc<Self>, id: NodeId, node_info: NodeInfo) -> HelloResponse {
        let rejection = match self.is_isolated() {
            true => Some("it waits for the majority of its cluster".into()),
            false => {
                self.change_membership(MembershipCommand::Join(id, node_info)).await.get_error()
            }
        };
        let joined = || {
            HelloResponse::Joined(
                self.identity.cluster_id,
                Box::new(self.membership.borrow().clone()),
            )
        };
        rejection.map_or_else(joined, HelloResponse::Rejected)
    }

    async fn maintain_connection(
        self: Arc<Self>,
        peer: NodeId,
        mut accepted: mpsc::UnboundedReceiver<Link>,
    ) {
        let connection_loop = async {
            let mut next = None;
            for serial in 0.. {
                let Link { halves, is_relayed } = match next.take() {
                    Some(link) => link,
                    None => tokio::select! {
                        biased;
                        Some(link) = accepted.recv() => link,
                        link = self.dial_until_connected(peer) => link,
                    },
                };
                tracing::info!(node = self.get_node_name(peer), is_relayed, "connected to a node");
                tokio::select! {
                    biased;
                    link = accepted.recv() => next = link,
                    link = self.monitor_link(peer, is_relayed) => next = Some(link),
                    error = self.run_connection(peer, serial, halves) => {
                        let node = self.get_node_name(peer);
                        match error.kind() {
                            io::ErrorKind::UnexpectedEof => tracing::warn!(node, "a node closed its connection"),
                            _ => tracing::warn!(node, "lost the connection to a node: {error}"),
                        }
                    }
                }
                self.remove_connection(peer);
            }
        };
        let mut membership = self.membership.subscribe();
        tokio::select! {
            biased;
            _ = membership.wait_for(|membership| membership.removed.contains(&peer)) => {}
            () = connection_loop => {}
        }
        self.remove_connection(peer);
    }

    /// Reports the kind of the connection to `peer`. If it is relayed, returns a direct one as soon as
    /// there is one.
    async fn monitor_link(&self, peer: NodeId, is_relayed: bool) -> Link {
        if !is_relayed {
            self.update_status(|status| _ = status.direct_peers.insert(peer));
            return std::future::pending().await;
        }
        let report_fault = async {
            sleep(RELAY_FAULT_DELAY).await;
            tracing::warn!(
                node = self.get_node_name(peer),
                "a node is reached only through a relay"
            );
            self.update_status(|status| _ = status.relayed_peers.insert(peer));
            std::future::pending().await
        };
        tokio::select! {
            biased;
            link = self.redial_relayed(peer) => link,
            never = report_fault => never,
        }
    }
}

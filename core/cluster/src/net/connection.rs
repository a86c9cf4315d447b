//! One connection to a peer, which carries RPCs and consumer messages in both directions.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};
use tokio::time::sleep;
use trivium_broker::cluster::{ConsumerMessage, NodeId, Responder};

use super::fragments::FragmentingWriter;
use super::wire::{Frame, FrameReader, FrameWriter, parse_frame};
use super::{RpcRequest, RpcResponse};
use crate::cluster::NodeContext;

/// The interval between heartbeats on an otherwise idle connection.
const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(400);

/// A connection is closed after this long without input, which is about when the groups that the
/// peer led have elected other leaders.
pub(super) const IDLE_TIMEOUT: Duration = Duration::from_millis(1500);

pub struct PeerConnection {
    /// Distinguishes this connection from other connections to the same peer.
    pub serial: u64,
    /// Unbounded, since every sender waits for a response or has its own flow control.
    frames: mpsc::UnboundedSender<Frame>,
    /// `None` once the connection is closed.
    pending_calls: Mutex<Option<BTreeMap<u64, oneshot::Sender<RpcResponse>>>>,
    next_call_id: AtomicU64,
}

impl PeerConnection {
    /// Returns `None` if the connection closes before the response arrives.
    async fn call(&self, call: RpcRequest) -> Option<RpcResponse> {
        let (id, (sender, receiver)) =
            (self.next_call_id.fetch_add(1, Relaxed), oneshot::channel());
        self.pending_calls.lock().as_mut()?.insert(id, sender);
        self.frames.send(Frame::Request(id, call)).ok()?;
        receiver.await.ok()
    }
}

impl NodeContext {
    /// Sends `call` to `node`, which may be this node. Returns `None` if it is unreachable, or this node stops.
    pub async fn call(self: &Arc<Self>, node: NodeId, call: RpcRequest) -> Option<RpcResponse> {
        if node == self.id {
            let (sender, receiver) = oneshot::channel();
            self.handle_call(call, |result| drop(sender.send(result)));
            return receiver.await.ok();
        }
        let connection = self.view.borrow().connections.get(&node)?.clone();
        self.stopping.run_until_cancelled(connection.call(call)).await?
    }

    pub fn send_message(&self, node: NodeId, message: ConsumerMessage) {
        if node == self.id {
            self.broker_handle.handle_consumer_message(node, message);
        } else if let Some(connection) = self.view.borrow().connections.get(&node) {
            let _ = connection.frames.send(Frame::Message(message));
        }
    }

    /// Runs a connection until it fails.
    pub(super) async fn run_connection(
        self: &Arc<Self>,
        peer: NodeId,
        serial: u64,
        halves: (FrameReader, FrameWriter),
    ) -> io::Error {
        let (frames, outgoing) = mpsc::unbounded_channel();
        let pending_calls = Mutex::new(Some(BTreeMap::new()));
        let connection =
            Arc::new(PeerConnection { serial, frames, pending_calls, next_call_id: 0.into() });
        self.update_view(|view| drop(view.connections.insert(peer, connection.clone())));
        self.broker_handle.handle_connection_change(peer);
        let Err(error) = tokio::select! {
            result = self.read_frames(peer, &connection, halves.0) => result,
            result = self.write_frames(outgoing, halves.1) => result,
        };
        error
    }

    /// Removes the state of the closed connection to `peer`.
    pub(super) fn remove_connection(&self, peer: NodeId) {
        self.update_view(|view| {
            view.connections
                .remove(&peer)
                .and_then(|connection| connection.pending_calls.lock().take());
            view.statuses.remove(&peer);
        });
        self.update_status(|status| {
            status.direct_peers.remove(&peer);
            status.relayed_peers.remove(&peer);
        });
        self.peer_catalog_indexes.send_modify(|catalog_indexes| _ = catalog_indexes.remove(&peer));
        self.broker_handle.handle_connection_change(peer);
    }

    async fn read_frames(
        self: &Arc<Self>,
        peer: NodeId,
        connection: &PeerConnection,
        mut reader: FrameReader,
    ) -> io::Result<std::convert::Infallible> {
        reader.set_read_timeout(IDLE_TIMEOUT);
        let mut fragments = Vec::new();
        loop {
            let mut frame = reader.read().await?;
            if let Frame::Fragment(bytes, is_last) = &frame {
                fragments.extend_from_slice(bytes);
                if *is_last {
                    frame = parse_frame(&std::mem::take(&mut fragments))?;
                }
            }
            match frame {
                Frame::Fragment(..) | Frame::Unknown => {}
                Frame::CatalogIndex(index) => {
                    self.peer_catalog_indexes.send_if_modified(|catalog_indexes| {
                        catalog_indexes.insert(peer, index) != Some(index)
                    });
                }
                Frame::Clock(reading) => self.broker_handle.handle_clock_reading(reading),
                Frame::Status(status) => {
                    self.update_view(|view| drop(view.statuses.insert(peer, status)))
                }
                Frame::Message(message) => {
                    self.broker_handle.handle_consumer_message(peer, message)
                }
                Frame::Request(id, call) => {
                    let frames = connection.frames.clone();
                    self.handle_call(call, move |result| {
                        drop(frames.send(Frame::Response(id, result)))
                    });
                }
                Frame::Response(id, result) => {
                    let caller = connection
                        .pending_calls
                        .lock()
                        .as_mut()
                        .and_then(|calls| calls.remove(&id));
                    caller.map(|caller| caller.send(result));
                }
            }
        }
    }

    async fn write_frames(
        &self,
        mut frames: mpsc::UnboundedReceiver<Frame>,
        writer: FrameWriter,
    ) -> io::Result<std::convert::Infallible> {
        let mut writer = FragmentingWriter::new(writer);
        let (mut applied, mut status) =
            (self.catalog_index.subscribe(), self.own_status.subscribe());
        applied.mark_changed();
        status.mark_changed();
        writer.feed(Frame::Clock(self.broker_handle.read_clock())).await?;
        loop {
            let frame = tokio::select! {
                biased;
                _ = applied.changed() => Frame::CatalogIndex(*applied.borrow_and_update()),
                _ = status.changed() => Frame::Status(status.borrow_and_update().clone()),
                Some(frame) = frames.recv() => frame,
                () = std::future::ready(()), if writer.has_backlog() => {
                    writer.flush().await?;
                    continue;
                }
                () = sleep(HEARTBEAT_INTERVAL) => Frame::CatalogIndex(*applied.borrow()),
            };
            writer.feed(frame).await?;
            for _ in 0..frames.len() {
                let Ok(frame) = frames.try_recv() else { break };
                writer.feed(frame).await?;
            }
            writer.flush().await?;
        }
    }

    /// Calls that need not wait are handled synchronously, and therefore in the order received.
    fn handle_call(
        self: &Arc<Self>,
        call: RpcRequest,
        respond: impl FnOnce(RpcResponse) + Send + Sync + 'static,
    ) {
        match call {
            RpcRequest::Query(query) => self.broker_handle.handle_query(
                query,
                Responder::new(|response| respond(RpcResponse::Query(response))),
            ),
            RpcRequest::Unknown => respond(RpcResponse::Unsupported),
            RpcRequest::Submit(None, batch) => respond(self.execute_batch(batch)),
            call => {
                let context = self.clone();
                self.spawn(async move {
                    respond(
                        context.handle_replica_call(call).await.unwrap_or(RpcResponse::NotFound),
                    )
                });
            }
        }
    }
}

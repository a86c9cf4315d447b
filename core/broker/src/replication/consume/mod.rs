//! Consuming from a queue that is replicated or on another node.
//!
//! A [proxy queue](proxy_queue) on the client's node and a [remote consumer](remote_consumer) on
//! the queue's owner exchange [`ToOwner`] and [`ToProxy`] messages.
//!
//! | Event | Message | Proxy queue | Remote consumer |
//! |---|---|---|---|
//! | The client subscribes | `Open` | `Opening` | `Subscribed` |
//! | The client gets a message | `Open` | `Opening` | `Getting`, then `Stopped` |
//! | The owner accepts | `Opened` | `Opened`; `Open` once the client has the result | |
//! | The queue dispatches | `Deliver` | Buffers the entries | Keeps them unsettled |
//! | The client settles | `Update` | | Settles them in the queue |
//! | The client unsubscribes | `Update` with `unsettled_seqs` | `Stopped` | `Stopped` |
//! | The last entry is settled | `Update` | Removed, if `Stopped` | Removed, if `Stopped` |
//! | The leader changes | `Closed` | Sends `Open` to the new leader | Removed |
//! | The consumer conflicts with an exclusive one | `ExclusiveConflict` | Reports that to the client | Not created |

pub(crate) mod proxy_queue;
pub(crate) mod remote_consumer;

use serde::{Deserialize, Serialize};

use super::queue::snapshot::WireEntry;
use super::state::ReplicationState;
use super::{Action, NodeId};
use crate::model::message::table::TableBuf;
use crate::model::settlement::{Ack, Outcome};
use crate::queue::storage::entry::Seq;
use remote_consumer::RemoteConsumerId;

/// A message between a proxy queue and its remote consumer.
#[derive(Serialize, Deserialize)]
pub struct ConsumerMessage {
    pub(crate) remote_id: RemoteConsumerId,
    pub(crate) kind: ConsumerMessageKind,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum ConsumerMessageKind {
    ToOwner(ToOwner),
    ToProxy(ToProxy),
    /// A message of a later release, which is ignored.
    #[serde(other)]
    Unknown,
}

/// A message from a proxy queue to its remote consumer.
#[derive(Serialize, Deserialize)]
pub(crate) enum ToOwner {
    /// Opens the remote consumer, with the user's record if the user has topic permissions.
    Open(ConsumeRequest, Option<TableBuf>),
    Update(ProxyUpdate),
}

/// A message from a remote consumer to its proxy queue.
#[derive(Serialize, Deserialize)]
pub(crate) enum ToProxy {
    /// The remote consumer is open. For a `get`, the value is how many ready messages remain.
    Opened(u64),
    Deliver(Vec<WireEntry>),
    /// This consumer or an existing one requires exclusive use of the queue.
    ExclusiveConflict,
    /// The remote consumer is closed, because the queue is deleted or has another leader.
    Closed,
    /// Whether the queue has another consumer as its single active one.
    Standby(bool),
}

/// The kind of remote consumer that a proxy queue requests.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) enum ConsumeRequest {
    /// `channel_prefetch` is the prefetch of the consumer's channel, or zero.
    Consume {
        ack: Ack,
        credit: u32,
        channel_prefetch: u32,
        priority: i32,
        is_exclusive: bool,
    },
    Get,
}

/// The changes that a proxy queue reports to its remote consumer.
#[derive(Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct ProxyUpdate {
    /// Set once the consumer has unsubscribed, to the entries that it still has. All others were
    /// never delivered.
    pub unsettled_seqs: Option<Vec<Seq>>,
    pub settled: Vec<(Seq, Outcome)>,
    /// How many bytes have left the proxy, which the remote consumer may send again.
    pub freed_bytes: u64,
    /// The new prefetch of the consumer's channel.
    pub channel_prefetch: Option<u32>,
}

impl ReplicationState {
    fn send_to_owner(&self, node: NodeId, remote_id: RemoteConsumerId, message: ToOwner) {
        let kind = ConsumerMessageKind::ToOwner(message);
        self.send_action(Action::Send(node, ConsumerMessage { remote_id, kind }));
    }

    fn send_to_proxy(&self, node: NodeId, remote_id: RemoteConsumerId, message: ToProxy) {
        let kind = ConsumerMessageKind::ToProxy(message);
        self.send_action(Action::Send(node, ConsumerMessage { remote_id, kind }));
    }

    /// Passes a message from the node `from` to its remote consumer or proxy queue.
    pub fn handle_consumer_message(
        &self,
        from: NodeId,
        ConsumerMessage { remote_id, kind }: ConsumerMessage,
    ) {
        match kind {
            ConsumerMessageKind::Unknown => {}
            ConsumerMessageKind::ToOwner(ToOwner::Open(request, auth_record)) => {
                self.open_remote_consumer((from, remote_id), request, auth_record);
            }
            ConsumerMessageKind::ToOwner(ToOwner::Update(update)) => {
                self.update_remote_consumer((from, remote_id), update);
            }
            ConsumerMessageKind::ToProxy(message) => {
                let proxy = self.proxies.lock().get(&remote_id).cloned();
                if let Some(proxy) = proxy {
                    proxy.with_lock(|guard| {
                        proxy_queue::handle_consumer_message(guard, remote_id, message)
                    });
                }
            }
        }
    }
}

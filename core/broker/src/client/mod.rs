//! The Client API: everything that a connection can do, whatever its protocol.
//!
//! Publishes and settlements accumulate until [`Client::flush`], so that the frames of one read
//! cost one lock per queue. Every call that could observe them flushes first.
//!
//! Nothing here blocks. A call whose effect must reach the disk returns a [`CommitToken`], and the
//! adapter replies once [`Client::is_done`] returns true for it. A call that in a cluster needs
//! another node's response is `async`, and on a single node is ready when it is first polled. Its
//! future must be polled to its end, which an [`Operation`](crate::adapter::Operation) ensures.

pub(crate) mod channel;
pub(crate) mod confirms;
pub(crate) mod consume;
pub(crate) mod filter;
pub(crate) mod flow_control;
pub(crate) mod flush;
pub(crate) mod input;
pub(crate) mod permission;
pub(crate) mod publish;
pub(crate) mod queue_ref;
pub(crate) mod replicated;
pub(crate) mod retain;
pub(crate) mod settle;
pub(crate) mod slow_consumer;
pub(crate) mod topology;
pub(crate) mod trace;
pub(crate) mod transaction;
pub(crate) mod unacked;
pub(crate) mod unsubscribe;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use slab::Slab;
use smallvec::SmallVec;
use thin_vec::ThinVec;

use crate::auth::permissions::CachedPermissions;
use crate::auth::user::User;
use crate::context::connection_info::{ClientName, ConnectionInfo, Introduction};
use crate::context::outbox::{MemoryGrant, Outbox, PendingDelivery, Signal};
use crate::model::clock::Timestamp;
use crate::model::commit_token::CommitToken;
use crate::model::error::Result;
use crate::model::ids::Id;
pub use crate::model::ids::{ChannelId, SubscriptionId};
use crate::model::peer::Peer;
use crate::queue::Queue;
use crate::replication::Responder;
use crate::vhost::Vhost;
use crate::vhost::command::VhostCommand;
use crate::vhost::connections::ConnectionKey;

/// An event for a client, other than a delivery or a confirm.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ClientEvent {
    /// The subscription has ended, because its queue was deleted.
    Cancelled(SubscriptionId),
    /// A delivery has been unacknowledged for too long. The adapter closes the channel.
    AckTimeout(ChannelId, crate::model::error::Error),
    /// The user may no longer read a queue or a message in it, and the subscription has ended. The
    /// adapter closes the channel.
    Forbidden(ChannelId, crate::model::error::Error),
    /// The user's permissions have changed. Before it takes another delivery, the adapter checks
    /// the bindings that it has made on the client's behalf.
    AccessChanged,
    /// Publishes must wait, for this reason.
    Blocked(&'static str),
    /// Publishes are accepted again.
    Unblocked,
    /// The adapter closes the connection, for this reason.
    Closed(Box<str>),
}

/// One connection's session in a vhost. Dropping it requeues its unacknowledged deliveries, and
/// deletes its exclusive queues.
pub struct Client {
    vhost: Arc<Vhost>,
    permissions: CachedPermissions,
    connection_key: Option<ConnectionKey>,
    outbox: Arc<Outbox>,
    /// Deliveries taken from the outbox, and not yet returned to the adapter.
    inbox: thin_vec::IntoIter<PendingDelivery>,
    /// Accounts for the deliveries in `inbox`, and for those that the adapter has not yet written.
    inbox_grant: Option<Box<MemoryGrant>>,
    input_reservation: Option<Box<input::InputReservation>>,
    channels: Slab<channel::Channel>,
    subscriptions: Slab<consume::Subscription>,
    /// The work since the last flush. An idle client has none.
    pending: Option<Box<publish::PendingWork>>,
    pending_confirms: Option<Box<confirms::PendingConfirms>>,
    /// The commit token for which this client last requested a wake-up.
    awaited_token: CommitToken,
    /// When the client paused for a cluster's routing lease, or [`Timestamp::NEVER`].
    lease_wait_start: Timestamp,
    /// Covers every flush and commit so far.
    flushed_token: CommitToken,
    exclusive_queues: SmallVec<[Arc<Queue>; 1]>,
    blocked: Option<Box<flow_control::BlockedState>>,
}

impl Client {
    pub(crate) fn new(
        vhost: Arc<Vhost>,
        user: User,
        peer: &Peer,
        introduction: Introduction<'_>,
    ) -> Result<Self> {
        let permissions = CachedPermissions::new(&vhost.name, &user)?;
        let connection_info = ConnectionInfo::new(&vhost, user, peer, introduction);
        vhost.context.memory.client_count.fetch_add(1, Relaxed);
        Ok(Self {
            vhost,
            permissions,
            connection_key: None,
            outbox: Arc::new(Outbox::new(peer.waker.clone(), connection_info)),
            inbox: ThinVec::new().into_iter(),
            inbox_grant: None,
            input_reservation: None,
            // Most clients never have more than one of each, so this minimizes the memory per
            // client.
            channels: Slab::with_capacity(1),
            subscriptions: Slab::with_capacity(1),
            pending: None,
            pending_confirms: None,
            awaited_token: CommitToken::DONE,
            lease_wait_start: Timestamp::NEVER,
            flushed_token: CommitToken::DONE,
            exclusive_queues: SmallVec::new(),
            blocked: None,
        })
    }

    fn id(&self) -> Id {
        self.outbox.connection_info.id
    }

    /// The authenticated user.
    pub fn user(&self) -> &User {
        &self.outbox.connection_info.user
    }

    /// The vhost and the client id, if the connection's [`Introduction`] has a client id.
    pub fn name(&self) -> Option<&ClientName> {
        self.outbox.connection_info.client_name.as_ref()
    }

    /// Wakes the task that drives this client.
    pub fn wake(&self) {
        self.outbox.waker.wake_by_ref();
    }

    /// Whether the work that `commit_token` covers is durable. If not, the client is woken when it
    /// is.
    #[inline]
    pub fn is_done(&mut self, commit_token: CommitToken) -> bool {
        let context = &self.vhost.context;
        if context.is_done(commit_token) {
            return true;
        }
        // An earlier wake-up suffices, since the adapter then calls again.
        if !commit_token.covers(self.awaited_token) || context.is_done(self.awaited_token) {
            self.awaited_token = commit_token;
            context.wake_when_done(commit_token, &self.outbox.waker);
        }
        false
    }

    /// Returns the next event. Call it after taking deliveries, even if the output was full.
    pub fn next_event(&mut self) -> Option<ClientEvent> {
        if self.blocked.is_some()
            && let Some(event) = self.poll_blocking_event()
        {
            return Some(event);
        }
        if self.input_reservation.is_some()
            && let Some(event) = self.poll_input_timeout()
        {
            return Some(event);
        }
        loop {
            let signal = self.outbox.lock().signals.pop()?;
            let event = match signal {
                Signal::QueueDeleted(subscription) if !self.is_queue_deleted(subscription) => None,
                Signal::QueueDeleted(subscription) => {
                    self.unsubscribe(subscription);
                    Some(ClientEvent::Cancelled(subscription))
                }
                Signal::CheckAcks(channel) => self.check_ack_timeout(channel),
                Signal::Forbidden(channel, error) => Some(ClientEvent::Forbidden(channel, *error)),
                Signal::ReviewAccess => self.review_access(),
                Signal::Close(reason) => Some(ClientEvent::Closed(reason)),
            };
            if event.is_some() {
                return event;
            }
        }
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        let cancelled = self.close_all_channels();
        if let Some(replication) = &self.vhost.context.replication {
            cancelled.delete_unused(replication, Responder::none);
        }
        for queue in std::mem::take(&mut self.exclusive_queues) {
            self.vhost.post_command(VhostCommand::DeleteQueue(queue.id));
        }
        self.stop_blocking();
        self.release_input();
        self.unregister();
        self.vhost.context.memory.client_count.fetch_sub(1, Relaxed);
    }
}

//! The deliveries and signals that queues have produced for one connection, and that it has not yet
//! taken.
//!
//! A queue pushes while it holds its own lock, which decides the order. The connection takes
//! everything at once, and encodes it with no lock held.

use std::num::NonZeroU32;
use std::sync::Arc;
use std::task::Waker;

use parking_lot::{Mutex, MutexGuard};
use smallvec::SmallVec;
use thin_vec::ThinVec;

use super::connection_info::ConnectionInfo;
use super::memory::large_bodies::BodyPermit;
use super::memory::pool::Charge;
use super::memory::{BATCH_BYTES_MIN, MemoryBudget};
use crate::model::clock::Timestamp;
use crate::model::error::Error;
use crate::model::ids::{ChannelId, SubscriptionId};
use crate::model::message::Message;
use crate::queue::storage::InFlightSlot;
use crate::queue::storage::entry::{Flags, Seq};

/// Beyond this many deliveries, growing the vector by doubling costs comparatively little.
const RESERVED_DELIVERIES_MAX: u64 = 256;

/// A message that a queue has dispatched, and that the connection has not yet taken.
pub(crate) struct PendingDelivery {
    pub message: Message,
    pub seq: Seq,
    pub deadline: Timestamp,
    /// The entry's slot in its queue; `None` if the queue has already removed it.
    pub slot: Option<InFlightSlot>,
    pub subscription: SubscriptionId,
    pub requeue_count: u32,
    pub flags: Flags,
    pub needs_ack: bool,
    /// The delivery carries `requeue_count` as `x-delivery-count`.
    pub has_delivery_count: bool,
    /// The queue's acknowledgement timeout.
    pub ack_timeout_ms: Option<NonZeroU32>,
}

/// A notification for the connection's client to handle.
pub(crate) enum Signal {
    QueueDeleted(SubscriptionId),
    /// One of the channel's deliveries may be overdue.
    CheckAcks(ChannelId),
    /// The user's permissions have changed.
    ReviewAccess,
    /// One of the channel's subscriptions has been ended by a topic permission.
    Forbidden(ChannelId, Box<Error>),
    /// The connection is to be closed, for this reason.
    Close(Box<str>),
}

pub(crate) struct Outbox {
    pub waker: Waker,
    pub connection_info: ConnectionInfo,
    state: Mutex<OutboxState>,
}

#[derive(Default)]
pub(crate) struct OutboxState {
    pub deliveries: ThinVec<PendingDelivery>,
    bytes: u32,
    /// How far beyond [`BATCH_BYTES_MIN`] `bytes` may grow, which `grant` accounts for.
    extra_bytes: u32,
    grant: Option<Box<MemoryGrant>>,
    pub signals: ThinVec<Signal>,
    /// Subscriptions that were blocked because this outbox was full. The connection resumes them.
    pub blocked_subscriptions: ThinVec<SubscriptionId>,
    pub channel_credits: SmallVec<[ChannelCredit; 1]>,
    /// The connection has been woken since it last took deliveries.
    is_woken: bool,
}

/// Accounts for the memory of a batch of deliveries, until the connection has written them.
pub(crate) struct MemoryGrant {
    charge: Charge,
    pub body_permits: Vec<Arc<BodyPermit>>,
}

impl MemoryGrant {
    pub fn new(memory: &MemoryBudget) -> Box<Self> {
        Box::new(Self { charge: memory.output.charge(0), body_permits: Vec::new() })
    }
}

/// A limit on unacknowledged deliveries that all of a channel's subscriptions share.
pub(crate) struct ChannelCredit {
    pub channel: ChannelId,
    /// How many more unacknowledged deliveries the channel may have.
    pub credit: i32,
    /// Subscriptions that were blocked for lack of credit, in FIFO order.
    pub blocked_subscriptions: ThinVec<SubscriptionId>,
}

impl Outbox {
    pub fn new(waker: Waker, connection_info: ConnectionInfo) -> Self {
        Self { waker, connection_info, state: Mutex::default() }
    }

    #[inline]
    pub fn lock(&self) -> MutexGuard<'_, OutboxState> {
        self.state.lock()
    }

    /// Queues `signal`, and returns the waker that the caller must wake.
    pub fn post_signal(&self, signal: Signal) -> &Waker {
        self.lock().signals.push(signal);
        &self.waker
    }

    /// Signals the connection to close with `reason`.
    pub fn close(&self, reason: &str) {
        self.post_signal(Signal::Close(reason.into())).wake_by_ref();
    }
}

impl OutboxState {
    /// Whether another delivery may be pushed, after taking more of the budget if necessary.
    /// Together with the limit on unwritten output, this bounds the memory of a consumer that stops
    /// reading.
    #[inline]
    pub fn ensure_capacity(&mut self, memory: &MemoryBudget) -> bool {
        self.bytes < BATCH_BYTES_MIN as u32 + self.extra_bytes || self.try_grow(memory)
    }

    fn try_grow(&mut self, memory: &MemoryBudget) -> bool {
        let capacity = memory.get_output_bytes_max().min(8 * self.bytes as usize);
        if capacity <= self.bytes as usize {
            return false;
        }
        self.extra_bytes = (capacity - BATCH_BYTES_MIN) as u32;
        self.grant.get_or_insert_with(|| MemoryGrant::new(memory)).charge.resize(capacity);
        true
    }

    pub fn add_body_permit(&mut self, memory: &MemoryBudget, permit: Arc<BodyPermit>) {
        self.grant.get_or_insert_with(|| MemoryGrant::new(memory)).body_permits.push(permit);
    }

    pub fn has_body_permits(&self) -> bool {
        self.grant.as_ref().is_some_and(|grant| !grant.body_permits.is_empty())
    }

    pub fn release_body_permits(&mut self) {
        self.grant.iter_mut().for_each(|grant| grant.body_permits.clear());
    }

    /// Whether the deliveries may include messages that the user has just lost permission to read.
    #[inline]
    pub fn needs_access_review(&self) -> bool {
        self.signals.iter().any(|signal| matches!(signal, Signal::ReviewAccess))
    }

    #[inline]
    pub fn find_channel_credit(&mut self, channel: ChannelId) -> Option<&mut ChannelCredit> {
        self.channel_credits.iter_mut().find(|channel_credit| channel_credit.channel == channel)
    }

    /// Allocates for `count` deliveries in an empty outbox, up to [`RESERVED_DELIVERIES_MAX`] and
    /// within `bytes_max`.
    #[inline]
    pub fn reserve(&mut self, count: u64, bytes_max: usize) {
        if self.deliveries.is_empty() {
            let count = count.min(RESERVED_DELIVERIES_MAX) as usize;
            self.deliveries.reserve(count.min(bytes_max / size_of::<PendingDelivery>()));
        }
    }

    #[inline]
    pub fn push(&mut self, pending_delivery: PendingDelivery) {
        self.bytes += pending_delivery.message.memory_bytes() as u32;
        self.deliveries.push(pending_delivery);
    }

    pub fn take_channel_credit(&mut self, channel: ChannelId) -> Option<ChannelCredit> {
        let index = self
            .channel_credits
            .iter()
            .position(|channel_credit| channel_credit.channel == channel)?;
        Some(self.channel_credits.swap_remove(index))
    }

    /// Adds `credit` to `channel`, if it has a prefetch limit.
    pub fn add_channel_credit(&mut self, channel: ChannelId, credit: u32) {
        if let Some(channel_credit) = self.find_channel_credit(channel) {
            channel_credit.credit = channel_credit.credit.saturating_add_unsigned(credit);
        }
    }

    /// Removes a blocked subscription whose channel has credit again.
    pub fn pop_resumable(&mut self) -> Option<SubscriptionId> {
        let predicate = |channel_credit: &&mut ChannelCredit| {
            channel_credit.credit > 0 && !channel_credit.blocked_subscriptions.is_empty()
        };
        self.channel_credits
            .iter_mut()
            .find(predicate)
            .map(|channel_credit| channel_credit.blocked_subscriptions.remove(0))
    }

    /// Returns true if the caller must wake the connection.
    #[inline]
    pub fn claim_wake(&mut self) -> bool {
        !std::mem::replace(&mut self.is_woken, true)
    }

    /// Returns the deliveries, and the grant to keep until they are written.
    #[inline]
    pub fn take_deliveries(&mut self) -> (ThinVec<PendingDelivery>, Option<Box<MemoryGrant>>) {
        (self.bytes, self.extra_bytes, self.is_woken) = (0, 0, false);
        (std::mem::take(&mut self.deliveries), self.grant.take())
    }
}

//! Counts every discarded message by reason.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use serde::{Deserialize, Serialize};

/// Why a message was removed without being delivered.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum DiscardReason {
    /// No queue matched, and the publisher did not ask for the message to be returned.
    Unroutable,
    /// A consumer rejected the message without requeueing it.
    Rejected,
    /// The message's TTL elapsed.
    Expired,
    /// The queue exceeded a length limit.
    MaxLength,
    /// The message was requeued more often than the queue's delivery limit.
    DeliveryLimit,
    /// Dead-lettering the message would have formed a cycle.
    Cycle,
    /// The queue was purged or deleted.
    Purged,
    /// The message was best-effort, and its subscriber was offline or too far behind.
    SlowSubscriber,
    /// The subscriber's protocol cannot represent the message.
    Unrepresentable,
    /// An exchange discarded the message deliberately.
    Dropped,
    /// An exchange had seen the message's key before.
    Duplicate,
    /// The message was delayed, and was cancelled or its exchange was deleted.
    Cancelled,
    /// The exchange type panicked or is missing. The publisher got a nack.
    PluginFailed,
    /// Topic permissions deny the message to its MQTT session, or to its queue's dead-letter
    /// exchange.
    Forbidden,
}

impl DiscardReason {
    /// Every reason.
    pub const ALL: [Self; 14] = [
        Self::Unroutable,
        Self::Rejected,
        Self::Expired,
        Self::MaxLength,
        Self::DeliveryLimit,
        Self::Cycle,
        Self::Purged,
        Self::SlowSubscriber,
        Self::Unrepresentable,
        Self::Dropped,
        Self::Duplicate,
        Self::Cancelled,
        Self::PluginFailed,
        Self::Forbidden,
    ];

    /// The reason's name in `x-death` and in logs.
    pub fn name(self) -> &'static str {
        match self {
            Self::Unroutable => "unroutable",
            Self::Rejected => "rejected",
            Self::Expired => "expired",
            Self::MaxLength => "maxlen",
            Self::DeliveryLimit => "delivery_limit",
            Self::Cycle => "cycle",
            Self::Purged => "purged",
            Self::SlowSubscriber => "slow_subscriber",
            Self::Unrepresentable => "unrepresentable",
            Self::Dropped => "dropped",
            Self::Duplicate => "duplicate",
            Self::Cancelled => "cancelled",
            Self::PluginFailed => "plugin_failed",
            Self::Forbidden => "forbidden",
        }
    }
}

/// How many messages have been discarded since startup. A message that is dead-lettered into
/// another queue does not count.
#[derive(Debug, Default)]
pub struct DiscardCounters([AtomicU64; DiscardReason::ALL.len()]);

impl DiscardCounters {
    /// Adds `count` to the counter for `reason`.
    pub fn add(&self, reason: DiscardReason, count: u64) {
        self.0[reason as usize].fetch_add(count, Relaxed);
    }

    /// Returns the count for `reason`.
    pub fn get(&self, reason: DiscardReason) -> u64 {
        self.0[reason as usize].load(Relaxed)
    }
}

//! A queue's effective configuration: its arguments merged with its policies.

use std::num::NonZeroU32;
use std::sync::Arc;

use super::QueueOptions;
use super::retry::RetryPolicy;
use crate::model::arguments::{CONSUMER_TIMEOUT, TRANSIENT_BACKLOG, as_number};
use crate::model::clock::Timestamp;
use crate::model::message::Message;
use crate::model::message::table::Value;
use crate::model::policy::AppliedPolicies;
use crate::model::settlement::Outcome;

/// What happens to a publish when its queue is at a length limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Overflow {
    #[default]
    DropHead,
    Reject,
    RejectAndDeadLetter,
}

/// A quorum queue without `x-max-priority` has two priorities, as in RabbitMQ: normal up to this
/// message priority, and high above it.
const QUORUM_NORMAL_PRIORITY_MAX: u8 = 4;

/// The memory to reserve for a paged backlog, and for each of its priorities above the first. That includes
/// what a checkpoint needs for its pages.
const BACKLOG_BYTES: u64 = 1 << 10;
const BACKLOG_BYTES_PER_PRIORITY: u64 = 2 << 10;

/// How a queue maps a message's priority to a priority level.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Priorities {
    /// One level for each priority up to this value.
    UpTo(u8),
    NormalAndHigh,
}

impl Default for Priorities {
    fn default() -> Self {
        Self::UpTo(0)
    }
}

/// The purpose of a queue.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum QueueKind {
    #[default]
    Normal,
    /// Stores an exchange's delayed messages.
    Delay,
    /// A delay queue whose exchange's plugin is missing, so that no message can be routed.
    SuspendedDelay,
    /// Buffers the deliveries of a replicated or remote queue for one consumer.
    Proxy,
}

impl QueueKind {
    /// The due time of a recovered entry that has no `Delayed` record. In a delay queue that entry
    /// was being forwarded, so it is due at once. `None` for a normal queue.
    pub fn default_due_time(self) -> Option<Timestamp> {
        (self != Self::Normal).then_some(Timestamp(0))
    }
}

#[derive(Debug, Default)]
pub(crate) struct QueueConfig {
    pub kind: QueueKind,
    pub options: Arc<QueueOptions>,
    pub policies: AppliedPolicies,
    pub message_ttl_ms: Option<u64>,
    pub expires_ms: Option<u64>,
    pub max_length: Option<u64>,
    pub max_bytes: Option<u64>,
    pub overflow: Overflow,
    pub priorities: Priorities,
    pub dead_letter_exchange: Option<Box<str>>,
    pub dead_letter_key: Option<Box<str>>,
    /// A dead letter that no queue accepts is retried until one does.
    pub retries_dead_letters: bool,
    pub single_active_consumer: bool,
    pub delivery_limit: Option<u64>,
    pub retry: Option<RetryPolicy>,
    /// Redeliveries carry `x-delivery-count`, and the count is kept on disk.
    pub counts_deliveries: bool,
    pub ack_timeout_ms: Option<NonZeroU32>,
    pub transient_backlog_bytes: Option<u64>,
}

impl QueueConfig {
    /// Merges `options` and `policies`, both of which have been validated.
    pub fn new(options: &QueueOptions, policies: AppliedPolicies) -> Self {
        let arguments = options.arguments.as_table();
        let get_value =
            |name: &str| policies.get_effective_value(&name.as_bytes()[2..], arguments.get(name));
        // A negative delivery limit means none.
        let get_number = |name| u64::try_from(get_value(name)?.as_int()?).ok();
        let get_text = |name| get_value(name).and_then(Value::as_str);
        let (dead_letter_exchange, delivery_limit) =
            (get_text("x-dead-letter-exchange"), get_number("x-delivery-limit"));
        let build_retry = |only_outcome| {
            Some(RetryPolicy {
                only_outcome,
                min_ms: get_number("x-delayed-retry-min")?,
                max_ms: get_number("x-delayed-retry-max").unwrap_or(u64::MAX),
                multiplier: get_value("x-delayed-retry-multiplier").and_then(as_number),
                jitter: get_value("x-delayed-retry-jitter").and_then(as_number).unwrap_or(0.0),
            })
        };
        let retry = match get_text("x-delayed-retry-type") {
            Some("all") => build_retry(None),
            Some("failed") => build_retry(Some(Outcome::Fail)),
            Some("returned") => build_retry(Some(Outcome::Requeue)),
            _ => None,
        };
        Self {
            kind: QueueKind::Normal,
            retry,
            options: Arc::new(options.clone()),
            message_ttl_ms: get_number("x-message-ttl"),
            expires_ms: get_number("x-expires"),
            max_length: get_number("x-max-length"),
            max_bytes: get_number("x-max-length-bytes"),
            overflow: match get_text("x-overflow") {
                Some("reject-publish") => Overflow::Reject,
                Some("reject-publish-dlx") => Overflow::RejectAndDeadLetter,
                _ => Overflow::DropHead,
            },
            priorities: match get_number("x-max-priority") {
                None if options.is_quorum() => Priorities::NormalAndHigh,
                max_priority => Priorities::UpTo(max_priority.unwrap_or(0) as u8),
            },
            dead_letter_exchange: dead_letter_exchange.map(Into::into),
            dead_letter_key: get_text("x-dead-letter-routing-key").map(Into::into),
            retries_dead_letters: dead_letter_exchange.is_some()
                && get_text("x-dead-letter-strategy") == Some("at-least-once"),
            single_active_consumer: arguments.is_set("x-single-active-consumer"),
            delivery_limit,
            counts_deliveries: options.is_quorum() || delivery_limit.is_some() || retry.is_some(),
            ack_timeout_ms: get_number(CONSUMER_TIMEOUT).and_then(to_ack_timeout),
            transient_backlog_bytes: get_number(TRANSIENT_BACKLOG),
            policies,
        }
    }

    pub fn for_delay_queue(kind: QueueKind, durable: bool) -> Arc<Self> {
        let options = Arc::new(QueueOptions { durable, ..QueueOptions::default() });
        Arc::new(Self { kind, options, ..Self::default() })
    }

    /// The additional memory of the queue while it has a backlog at each priority. Publishers can cause
    /// that in all queues at once.
    pub fn estimate_backlog_bytes(&self) -> u64 {
        let max_priority: u64 = match self.priorities {
            Priorities::UpTo(max_priority) => max_priority.into(),
            Priorities::NormalAndHigh => 1,
        };
        BACKLOG_BYTES + max_priority * BACKLOG_BYTES_PER_PRIORITY
    }

    /// The priority of the level that `message` is enqueued in.
    #[inline]
    pub fn get_priority(&self, message: &Message) -> u8 {
        match self.priorities {
            Priorities::UpTo(max_priority) => message.priority().min(max_priority),
            Priorities::NormalAndHigh => (message.priority() > QUORUM_NORMAL_PRIORITY_MAX).into(),
        }
    }

    /// Whether `messages` messages with `bytes` of bodies exceed a length limit.
    #[inline]
    pub fn is_over_length(&self, messages: u64, bytes: u64) -> bool {
        self.max_length.is_some_and(|max| messages > max)
            || self.max_bytes.is_some_and(|max| bytes > max)
    }
}

/// Converts an acknowledgement timeout. Zero is none, and over 49 days is clamped.
pub(crate) fn to_ack_timeout(ms: u64) -> Option<NonZeroU32> {
    NonZeroU32::new(ms.try_into().unwrap_or(u32::MAX))
}

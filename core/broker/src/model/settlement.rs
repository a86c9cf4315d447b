//! Acknowledgement modes, and the outcomes of a delivery.

use serde::{Deserialize, Serialize};

/// Which deliveries wait for an acknowledgement.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Ack {
    /// None: a message is removed once the adapter has taken it.
    Auto,
    /// All deliveries.
    #[default]
    Manual,
    /// Persistent messages that were not routed [at best effort](crate::exchange::destination::BEST_EFFORT).
    IfReliable,
}

/// How a consumer settles a delivery.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Outcome {
    /// The message is removed.
    Ack,
    /// The message returns to its original position in the queue.
    Requeue,
    /// Like `Requeue`, after a failed attempt. Only a queue with delayed retries distinguishes the
    /// two.
    Fail,
    /// Like `Requeue`, after browsing the message or because the broker stops. It is not a delivery
    /// attempt, so it neither counts toward a delivery limit nor waits for a retry.
    Seen,
    /// The message is dead-lettered, or discarded.
    Reject,
}

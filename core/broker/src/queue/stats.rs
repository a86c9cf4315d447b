//! A queue's statistics.

use serde::{Deserialize, Serialize};

use crate::model::counts::Counts;

/// A queue's current contents and cumulative counters.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct QueueFigures {
    /// How many messages are ready for a consumer.
    pub ready: u64,
    /// The total body size of the ready messages.
    pub ready_bytes: u64,
    /// How many messages are delivered and unacknowledged.
    pub unacked: u64,
    /// The total body size of the unacknowledged messages.
    pub unacked_bytes: u64,
    /// How many messages are waiting for a delayed retry.
    pub delayed: u64,
    /// The total body size of the delayed messages.
    pub delayed_bytes: u64,
    /// How many messages are waiting to be dead-lettered.
    pub dying: u64,
    /// How many consumers the queue has.
    pub consumers: usize,
    /// The memory that the queue's messages use.
    pub memory_bytes: u64,
    /// The queue's message counters since the broker started.
    pub counts: Counts,
}

impl QueueFigures {
    /// The total number of messages in the queue, in any state.
    pub fn messages(&self) -> u64 {
        self.ready + self.unacked + self.delayed + self.dying
    }
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct QueueCounts {
    pub ready: u64,
    /// How many messages are ready or scheduled.
    pub backlog: u64,
    pub consumers: usize,
}

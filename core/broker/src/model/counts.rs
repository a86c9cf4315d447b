//! Message counters for a connection, a queue or a vhost.

use std::iter::Sum;
use std::ops::AddAssign;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use serde::{Deserialize, Serialize};

/// Message counts since the broker started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counts {
    /// How many messages were published, or accepted by a queue.
    pub published: u64,
    /// How many messages were delivered to a consumer or returned by a `get`.
    pub delivered: u64,
    /// How many of the delivered messages a client may have received before.
    pub redelivered: u64,
    /// How many messages were acknowledged.
    pub acked: u64,
}

impl AddAssign for Counts {
    fn add_assign(&mut self, delta: Self) {
        self.published += delta.published;
        self.delivered += delta.delivered;
        self.redelivered += delta.redelivered;
        self.acked += delta.acked;
    }
}

impl Sum for Counts {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        let mut sum = Self::default();
        parts.for_each(|part| sum += part);
        sum
    }
}

/// [`Counts`] that one client writes and any thread reads.
#[derive(Default)]
pub(crate) struct Counters {
    pub published: Counter,
    pub delivered: Counter,
    pub redelivered: Counter,
    pub acked: Counter,
}

impl Counters {
    pub fn read(&self) -> Counts {
        Counts {
            published: self.published.get(),
            delivered: self.delivered.get(),
            redelivered: self.redelivered.get(),
            acked: self.acked.get(),
        }
    }

    pub fn add(&self, delta: Counts) {
        self.published.add(delta.published);
        self.delivered.add(delta.delivered);
        self.redelivered.add(delta.redelivered);
        self.acked.add(delta.acked);
    }
}

/// A counter with a single writer, so adding needs no atomic read-modify-write.
#[derive(Default)]
pub(crate) struct Counter(AtomicU64);

impl Counter {
    #[inline]
    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }

    #[inline]
    pub fn set(&self, value: u64) {
        self.0.store(value, Relaxed);
    }

    #[inline]
    pub fn add(&self, delta: u64) {
        self.set(self.get() + delta);
    }
}

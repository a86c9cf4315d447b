//! Checks the size and order of one connection's deliveries.

use anyhow::{Result, anyhow, ensure};

use super::PayloadHeader;
use crate::scenario::{Feature, Flow};

/// Latency is sampled for one delivery in this many. It is prime, so samples cover every position
/// in a write.
const SAMPLE_INTERVAL: u32 = 61;

/// With a smaller window, a message costs far more than timing it, so every message is sampled.
const SAMPLE_ALL_BELOW_WINDOW: u64 = 100;

/// Checks and counts the deliveries and confirms that a protocol's decoder reports.
pub struct DeliveryChecker {
    /// Deliveries since the event loop last collected them.
    pub delivered: u64,
    /// Messages confirmed since the event loop last collected them.
    pub confirmed: u64,
    /// The send times of the deliveries sampled for latency.
    pub sampled_ns: Vec<u64>,
    body_size: usize,
    /// The next expected sequence number of each stream.
    next_sequences: Vec<u64>,
    order: Order,
    sample_interval: u32,
    sample_countdown: u32,
}

/// The required order of the sequence numbers that one consumer receives.
#[derive(PartialEq)]
enum Order {
    Consecutive,
    /// Gaps are allowed, since other consumers receive the missing numbers.
    Increasing,
    /// Messages arrive in deadline order, or are too short for a sequence number.
    Any,
}

impl DeliveryChecker {
    pub fn new(flow: &Flow) -> Self {
        let is_shuffled = matches!(flow.feature, Feature::RandomDelay { .. });
        let sample_all = flow.window < SAMPLE_ALL_BELOW_WINDOW || is_shuffled;
        Self {
            delivered: 0,
            confirmed: 0,
            sampled_ns: Vec::new(),
            body_size: flow.size,
            next_sequences: vec![0; flow.publishers * flow.streams_per_publisher()],
            order: match flow.is_shared() {
                _ if is_shuffled || flow.size < PayloadHeader::BYTES => Order::Any,
                true => Order::Increasing,
                false => Order::Consecutive,
            },
            sample_interval: if sample_all { 1 } else { SAMPLE_INTERVAL },
            sample_countdown: 1,
        }
    }

    /// Records a delivery. Fails if `size` is wrong, or if `header` violates its stream's order.
    #[inline]
    pub fn record_delivery(&mut self, header: PayloadHeader, size: usize) -> Result<()> {
        ensure!(size == self.body_size, "a body of {} bytes arrived as {size}", self.body_size);
        match self.next_sequences.get_mut(usize::from(header.stream)) {
            Some(expected) if *expected == header.sequence => *expected += 1,
            Some(expected) if self.order == Order::Increasing && *expected < header.sequence => {
                *expected = header.sequence + 1
            }
            Some(_) if self.order == Order::Any => {}
            expected => return Err(build_order_error(header.sequence, expected.copied())),
        }
        self.delivered += 1;
        self.sample_countdown -= 1;
        if self.sample_countdown == 0 {
            self.sample_countdown = self.sample_interval;
            self.sampled_ns.extend((size >= PayloadHeader::BYTES).then_some(header.sent_ns));
        }
        Ok(())
    }
}

#[cold]
fn build_order_error(sequence: u64, expected: Option<u64>) -> anyhow::Error {
    match expected {
        Some(expected) if sequence < expected => anyhow!("message {sequence} arrived twice"),
        Some(expected) => {
            anyhow!("message {expected} was lost or reordered: received {sequence} instead")
        }
        None => anyhow!("a message arrived that no publisher sent"),
    }
}

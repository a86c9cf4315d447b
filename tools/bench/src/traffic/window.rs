//! Flow control for one route: how many messages its publishers may send now.

use std::fmt;

use anyhow::{Result, ensure};

use crate::scenario::{ConfirmMode, Flow};

/// Limits how far publishers may be ahead of the slowest consumer and of the broker's confirms.
pub struct Window {
    size: u64,
    batch: u64,
    confirm_mode: ConfirmMode,
    /// Publishing stops when `sent` reaches this.
    quota: u64,
    sent: u64,
    confirmed: u64,
    /// The delivery count of each consumer.
    delivered: Vec<u64>,
    /// The minimum of `delivered`. `slowest_count` consumers have that count, and `delivered` is
    /// scanned again only when the last of them advances, so a wide fan-out costs one scan per
    /// round.
    slowest: u64,
    slowest_count: usize,
}

impl Window {
    pub fn new(flow: &Flow, quota: u64) -> Self {
        Self {
            size: flow.window,
            batch: flow.batch,
            confirm_mode: flow.confirm_mode,
            quota,
            sent: 0,
            confirmed: 0,
            delivered: Vec::new(),
            slowest: 0,
            slowest_count: 0,
        }
    }

    /// Adds a consumer that must receive every message, including those already sent, and returns
    /// its index.
    pub fn add_consumer(&mut self) -> usize {
        self.delivered.push(0);
        self.update_slowest();
        self.delivered.len() - 1
    }

    pub fn sent(&self) -> u64 {
        self.sent
    }

    /// Takes credit for one write, up to `sent_max` in all, and returns the number of messages in it.
    pub fn claim_credit(&mut self, sent_max: u64) -> Option<u64> {
        let capacity = self.size.saturating_sub(self.in_flight());
        let credit = capacity.min(self.quota.min(sent_max).saturating_sub(self.sent));
        let count = credit.min(self.batch);
        // A channel accepts nothing more until its commit is acknowledged, and transactions of
        // varying size would make brokers incomparable.
        let may_send = match self.confirm_mode {
            ConfirmMode::Transaction => count == self.batch && self.confirmed == self.sent,
            ConfirmMode::None | ConfirmMode::Confirm => count > 0,
        };
        may_send.then(|| {
            self.sent += count;
            count
        })
    }

    pub fn record_confirms(&mut self, count: u64) -> Result<()> {
        self.confirmed += count;
        ensure!(self.confirmed <= self.sent, "more confirms than messages: {self}");
        Ok(())
    }

    pub fn record_deliveries(&mut self, consumer: usize, count: u64) -> Result<()> {
        let before = self.delivered[consumer];
        ensure!(before + count <= self.sent, "more deliveries than messages: {self}");
        self.delivered[consumer] += count;
        if count > 0 && before == self.slowest {
            self.slowest_count -= 1;
            if self.slowest_count == 0 {
                self.update_slowest();
            }
        }
        Ok(())
    }

    /// Grants no more credit.
    pub fn close(&mut self) {
        self.quota = self.sent;
    }

    /// Whether every message has been sent and accounted for.
    pub fn is_complete(&self) -> bool {
        self.sent == self.quota && self.in_flight() == 0
    }

    fn in_flight(&self) -> u64 {
        let confirmed =
            if self.confirm_mode == ConfirmMode::None { self.sent } else { self.confirmed };
        let delivered = if self.delivered.is_empty() { self.sent } else { self.slowest };
        self.sent - confirmed.min(delivered)
    }

    fn update_slowest(&mut self) {
        self.slowest = self.delivered.iter().copied().min().unwrap_or(0);
        self.slowest_count = self.delivered.iter().filter(|&&count| count == self.slowest).count();
    }
}

impl fmt::Display for Window {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} sent", self.sent)?;
        if self.confirm_mode != ConfirmMode::None {
            write!(f, ", {} confirmed", self.confirmed)?;
        }
        if !self.delivered.is_empty() {
            write!(f, ", {} delivered", self.slowest)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::catalog::AMQP;

    fn build_window(confirm_mode: ConfirmMode, quota: u64) -> Window {
        Window::new(&Flow { window: 10, batch: 4, confirm_mode, ..AMQP }, quota)
    }

    fn claim_all(window: &mut Window) -> Vec<u64> {
        std::iter::from_fn(|| window.claim_credit(u64::MAX)).collect()
    }

    #[test]
    fn the_slowest_consumer_limits_publishing() {
        let mut window = build_window(ConfirmMode::None, u64::MAX);
        let (fast, slow) = (window.add_consumer(), window.add_consumer());
        assert_eq!(claim_all(&mut window), [4, 4, 2]);
        window.record_deliveries(fast, 10).unwrap();
        assert_eq!(window.claim_credit(u64::MAX), None);
        window.record_deliveries(slow, 3).unwrap();
        assert_eq!(claim_all(&mut window), [3]);
    }

    #[test]
    fn transactions_are_full_size_and_sequential() {
        let mut window = build_window(ConfirmMode::Transaction, u64::MAX);
        window.add_consumer();
        for _ in 0..2 {
            assert_eq!(claim_all(&mut window), [4]);
            window.record_confirms(4).unwrap();
        }
        assert_eq!(window.claim_credit(u64::MAX), None);
    }

    #[test]
    fn a_late_consumer_must_receive_the_whole_backlog() {
        let mut window = build_window(ConfirmMode::Confirm, 12);
        while let Some(count) = window.claim_credit(u64::MAX) {
            assert!(!window.is_complete());
            window.record_confirms(count).unwrap();
        }
        assert!(window.is_complete());
        let consumer = window.add_consumer();
        assert_eq!(window.claim_credit(u64::MAX), None);
        assert!(!window.is_complete());
        window.record_deliveries(consumer, 12).unwrap();
        assert!(window.is_complete());
        assert!(window.record_deliveries(consumer, 1).is_err());
    }
}

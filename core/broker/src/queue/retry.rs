//! Back-off: the delay before a requeued message is delivered again.

use crate::model::settlement::Outcome;

/// A queue's `x-delayed-retry-*` arguments.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RetryPolicy {
    /// The only outcome that is delayed; `None` delays both requeues and failures.
    pub only_outcome: Option<Outcome>,
    pub min_ms: u64,
    pub max_ms: u64,
    /// The factor between consecutive delays. Without it, each delay is `min_ms` longer.
    pub multiplier: Option<f64>,
    /// Up to this fraction of a delay is subtracted at random, so that messages that failed
    /// together are not retried together.
    pub jitter: f64,
}

impl RetryPolicy {
    /// The delay after requeue number `requeue_count`, or `None` if `outcome` is not delayed.
    /// `random` is from 0 to 1.
    pub fn get_delay_ms(self, outcome: Outcome, requeue_count: u32, random: f64) -> Option<u64> {
        let factor = match self.multiplier {
            // Zero times infinity would not be zero.
            Some(multiplier) => multiplier.powf(f64::from(requeue_count) - 1.0).min(f64::MAX),
            None => requeue_count.into(),
        };
        let full_ms = (self.min_ms as f64 * factor).min(self.max_ms as f64);
        let delay_ms = (full_ms * (1.0 - self.jitter * random)) as u64;
        (delay_ms > 0 && self.only_outcome.is_none_or(|only| only == outcome)).then_some(delay_ms)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn zero_minimum_gives_no_delay_with_any_multiplier() {
        let retry = RetryPolicy {
            only_outcome: None,
            min_ms: 0,
            max_ms: u64::MAX,
            multiplier: Some(1000.0),
            jitter: 0.0,
        };
        assert_eq!(retry.get_delay_ms(Outcome::Requeue, 200, 0.0), None);
    }
}

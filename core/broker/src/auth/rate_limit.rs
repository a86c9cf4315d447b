//! Rate limiting of failed password logins.
//!
//! Delaying a rejection does not slow an attacker, who can infer it from the absence of a quick
//! success and try the next password on another connection. So each pair of address and user has a
//! quota, and no password is checked while that is exhausted. A repeated password does not count
//! again, so devices with an outdated password do not lock out others at the same address.

use std::hash::{BuildHasher, RandomState};
use std::net::IpAddr;
use std::num::NonZeroU32;

use foldhash::HashMap;
use parking_lot::Mutex;

use crate::model::clock::Timestamp;

const MINUTE_US: u64 = 60_000_000;

/// The most pairs of address and user that are tracked, at about 100 bytes each.
const RECORDS_MAX: usize = 1 << 16;

/// How many hashes of recent passwords are stored per pair, to detect repeats.
const RECENT_PASSWORD_COUNT: usize = 8;

#[derive(Default)]
pub(crate) struct LoginRateLimiter {
    /// Randomly keyed, so that its hashes reveal nothing about a password.
    hasher: RandomState,
    records: Mutex<HashMap<u64, Record>>,
}

#[derive(Default)]
struct Record {
    /// When the full quota is available again.
    restored_at_us: u64,
    recent_password_hashes: [u64; RECENT_PASSWORD_COUNT],
}

/// A login attempt with one password, for one user, from one address.
pub(crate) struct LoginAttempt<'a> {
    limiter: &'a LoginRateLimiter,
    limiter_key: u64,
    password_hash: u64,
    now_us: u64,
    cost_us: u64,
}

impl LoginRateLimiter {
    /// Returns `None` if the quota is exhausted. The quota is `per_minute` attempts, which may all
    /// come in one burst.
    pub fn begin_attempt(
        &self,
        (network, user): (IpAddr, &str),
        password: &[u8],
        per_minute: NonZeroU32,
        now: Timestamp,
    ) -> Option<LoginAttempt<'_>> {
        let (limiter_key, password_hash) =
            (self.hasher.hash_one((network, user)), self.hasher.hash_one(password));
        let (now_us, cost_us) = (now.0 * 1000, MINUTE_US / u64::from(per_minute.get()));
        let is_exhausted = |record: &Record| record.restored_at_us + cost_us > now_us + MINUTE_US;
        let is_allowed = !self.records.lock().get(&limiter_key).is_some_and(is_exhausted);
        is_allowed.then_some(LoginAttempt {
            limiter: self,
            limiter_key,
            password_hash,
            now_us,
            cost_us,
        })
    }
}

impl LoginAttempt<'_> {
    /// Charges the attempt to the quota, because its password is wrong or not yet verified.
    pub fn record_failure(self) {
        let mut records = self.limiter.records.lock();
        if records.len() == RECORDS_MAX {
            // The records furthest from their limit are evicted, so flooding the table gains an
            // attacker little.
            let mut times = Vec::from_iter(records.values().map(|record| record.restored_at_us));
            let median = *times.select_nth_unstable(RECORDS_MAX / 2).1;
            records.retain(|_, record| record.restored_at_us > median);
        }
        let record = records.entry(self.limiter_key).or_default();
        if !record.recent_password_hashes.contains(&self.password_hash) {
            record.recent_password_hashes.rotate_right(1);
            record.recent_password_hashes[0] = self.password_hash;
            record.restored_at_us = record.restored_at_us.max(self.now_us) + self.cost_us;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn failures_for_other_users_do_not_reset_the_limit() {
        let limiter = LoginRateLimiter::default();
        let try_login = |user: &str, password: u8| {
            let (limiter_key, per_minute) =
                (([10, 0, 0, 1].into(), user), NonZeroU32::new(2).unwrap());
            limiter
                .begin_attempt(limiter_key, &[password], per_minute, Timestamp(1))
                .map(LoginAttempt::record_failure)
                .is_some()
        };
        assert!(try_login("admin", 1) && try_login("admin", 2));
        assert!((0..2 * RECORDS_MAX).all(|user| try_login(&user.to_string(), 1)));
        assert!(!try_login("admin", 3) && limiter.records.lock().len() <= RECORDS_MAX);
    }
}

//! Keeps a consumer that does not read or acknowledge from using the memory of others.

use std::sync::atomic::Ordering::Relaxed;

use super::Client;
use crate::model::output::Output;

/// The memory of an unacknowledged delivery, in its queue and in its channel.
const UNACKED_BYTES: u64 = 128;

/// A client may always have this many unacknowledged deliveries.
const UNACKED_COUNT_MIN: u64 = 1024;

impl Client {
    /// Ends a round of deliveries to `output`. The client is closed if it has stopped reading, and
    /// holds large messages whose memory other queues wait for.
    #[inline]
    pub fn finish_deliveries(&mut self, output: &Output) {
        if output.is_stalled {
            self.close_if_holding_contended_memory();
        }
    }

    /// Releases the memory that is reserved for deliveries, when the adapter stops taking them
    /// although its output is not full. Nothing else would free it if the client stays silent.
    pub fn suspend_deliveries(&mut self) {
        self.inbox_grant.iter_mut().for_each(|grant| grant.body_permits.clear());
        self.outbox.lock().release_body_permits();
    }

    /// Whether memory is short, and this client has more than its part of the unacknowledged
    /// deliveries, which cannot be paged out. It gets no more until one of those changes.
    #[inline]
    pub(super) fn has_excess_unacked(&self) -> bool {
        let context = &self.vhost.context;
        if !context.memory.limits_unacked.load(Relaxed) {
            return false;
        }
        let client_count = context.memory.client_count.load(Relaxed) as u64;
        let count_max =
            (context.settings.cache_bytes / UNACKED_BYTES / client_count).max(UNACKED_COUNT_MIN);
        let unacked_counts = self.channels.iter().map(|(_, channel)| channel.unacked.len());
        let has_excess = unacked_counts.sum::<usize>() as u64 > count_max;
        if has_excess {
            context.memory.throttled_consumers.lock().insert(self.id(), self.outbox.waker.clone());
        }
        has_excess
    }

    #[cold]
    fn close_if_holding_contended_memory(&self) {
        let has_permits = self.outbox.lock().has_body_permits()
            || self.inbox_grant.as_ref().is_some_and(|grant| !grant.body_permits.is_empty());
        if has_permits && self.vhost.context.memory.large_bodies.reservations.has_waiters() {
            let reason = "the client has stopped reading, and others wait for its memory";
            tracing::warn!(user = self.user().name(), "closing a connection: {reason}");
            self.outbox.close(reason);
        }
    }
}

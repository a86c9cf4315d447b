//! Publisher flow control: back-pressure from the disk and the cluster, and alarms.

use super::{Client, ClientEvent};
use crate::model::clock::Timestamp;
use crate::model::time_slice;
use crate::model::timers::Timer;

/// Acknowledgements share a socket with publishes. So under an alarm, a client with unacknowledged
/// deliveries may publish this much more, to reach the acknowledgements that could clear the alarm.
const ALARM_ALLOWANCE_BYTES: u64 = 1 << 20;

/// A client that is blocked for this long and still has unacknowledged deliveries is closed, which
/// requeues them.
const BLOCKED_CONSUMER_TIMEOUT_MS: u64 = 60_000;

/// The work of a declaration or a similar method, in the units of a time slice.
const METHOD_WORK: i32 = 32;

/// The state of a client that has published under an alarm.
pub(super) struct BlockedState {
    reason: &'static str,
    is_notified: bool,
    allowance_bytes: u64,
    timer: Timer,
}

impl BlockedState {
    pub fn consume_allowance(&mut self, bytes: u64) {
        self.allowance_bytes = self.allowance_bytes.saturating_sub(bytes);
    }
}

impl Client {
    /// Whether the adapter may process a publish now. If not, it leaves the frame unread and pauses
    /// until the client is woken.
    #[inline]
    pub fn may_publish(&mut self) -> bool {
        if !self.has_time_for(1) {
            return false;
        }
        match self.vhost.context.alarms.get_reason() {
            None => self.may_finish_publish(),
            Some(_) if self.has_reservation_before_alarm() => self.may_publish_reserved_message(),
            Some(reason) => self.block_publisher(reason) && self.may_route() || self.pause_input(),
        }
    }

    /// Whether the adapter may process the last frame of a publish that has begun. No alarm delays
    /// that, since only finishing the message frees its memory.
    #[inline]
    pub fn may_finish_publish(&mut self) -> bool {
        !self.is_log_behind() && self.may_route() || self.pause_input()
    }

    /// Whether too much waits to be written to the log. If so, the client is woken when it has been.
    #[inline]
    pub(super) fn is_log_behind(&mut self) -> bool {
        let backpressure_position = self.vhost.context.store.get_backpressure_position();
        backpressure_position.is_some_and(|position| !self.is_done(position.into()))
    }

    /// Whether the adapter may process a frame other than a publish or a settlement now. If not, it
    /// leaves the frame unread, and is polled again after other connections.
    #[inline]
    pub fn may_continue(&mut self) -> bool {
        self.has_time_for(METHOD_WORK)
    }

    /// Finishes a suspended flush first, or the next frame would force it to run to its end.
    #[inline]
    fn has_time_for(&mut self, unit_count: i32) -> bool {
        if let Some(pending) = &mut self.pending {
            pending.is_awaiting_publishes = false;
            if pending.suspended.is_some() {
                self.flush_incrementally();
            }
        }
        let should_yield = time_slice::should_yield(unit_count);
        if should_yield && let Some(pending) = &mut self.pending {
            pending.is_awaiting_publishes = true;
        }
        !should_yield
    }

    /// In a cluster, routing needs a lease, and the other nodes apply back-pressure.
    #[inline]
    fn may_route(&mut self) -> bool {
        self.vhost.context.replication.is_none() || self.may_route_in_cluster()
    }

    /// A slow catalog may renew the lease only after it has expired again. A paused client reads no
    /// input, so a lease that was valid at `lease_wait_start` lets it route its buffered input, up
    /// to its next flush.
    #[inline(never)]
    fn may_route_in_cluster(&mut self) -> bool {
        let context = &self.vhost.context;
        let Some(replication) = &context.replication else { return true };
        let backpressure_token =
            replication.pending_requests.get_backpressure_token(self.flushed_token);
        if !self.pending.as_ref().is_some_and(|pending| pending.is_covered_by_lease) {
            let now = context.settings.clock.now();
            if replication.has_lease_at(self.lease_wait_start) {
                self.pending_mut().is_covered_by_lease = true;
            } else if let Some(renewal_token) = replication.renew_lease(now) {
                self.lease_wait_start = self.lease_wait_start.min(now);
                if self.is_done(renewal_token) {
                    self.wake();
                }
                return false;
            }
            self.lease_wait_start = Timestamp::NEVER;
        }
        backpressure_token.is_none_or(|commit_token| self.is_done(commit_token))
    }

    /// Marks the client as blocked. Returns whether its allowance permits one more publish.
    pub(super) fn block_publisher(&mut self, reason: &'static str) -> bool {
        let context = &self.vhost.context;
        context.alarms.add_waiter(self.id(), &self.outbox.waker);
        let blocked = self.blocked.get_or_insert_with(|| {
            let waker = self.outbox.waker.clone();
            let timer = context
                .timers
                .schedule(context.settings.clock.now().after(BLOCKED_CONSUMER_TIMEOUT_MS), || {
                    waker.wake()
                });
            Box::new(BlockedState {
                reason,
                is_notified: false,
                allowance_bytes: ALARM_ALLOWANCE_BYTES,
                timer,
            })
        });
        blocked.allowance_bytes > 0
            && !context.alarms.has_no_quorum()
            && self.has_unacked_deliveries()
    }

    pub(super) fn poll_blocking_event(&mut self) -> Option<ClientEvent> {
        let context = &self.vhost.context;
        let blocked = self.blocked.as_mut()?;
        if !std::mem::replace(&mut blocked.is_notified, true) {
            return Some(ClientEvent::Blocked(blocked.reason));
        }
        if context.alarms.get_reason().is_none() {
            self.stop_blocking();
            return Some(ClientEvent::Unblocked);
        }
        let has_timed_out = blocked.allowance_bytes == 0
            && blocked.timer.deadline() <= context.settings.clock.now();
        (has_timed_out && self.has_unacked_deliveries()).then(|| {
            self.stop_blocking();
            ClientEvent::Closed(
                "blocked by an alarm for too long while holding unacknowledged messages".into(),
            )
        })
    }

    pub(super) fn stop_blocking(&mut self) {
        if let Some(blocked) = self.blocked.take() {
            self.vhost.context.timers.cancel(blocked.timer);
            self.vhost.context.alarms.remove_waiter(self.id());
        }
    }

    fn has_unacked_deliveries(&self) -> bool {
        self.channels.iter().any(|(_, channel)| channel.iter_outstanding().next().is_some())
    }
}

//! Keeps the broker time of all nodes synchronized, since they compare each other's deadlines.
//!
//! A starting node receives each peer's time when they connect, and so has a majority's before it
//! leads a group. It adopts the time of a running cluster, or else the earliest, so that one fast
//! wall clock expires nothing. From then on the catalog's leader is the reference: a node adopts
//! its time before it serves clients, and later makes only small corrections.

use std::sync::atomic::Ordering::Relaxed;

use serde::{Deserialize, Serialize};

use super::ReplicaHandle;
use crate::context::clock_offset::store_clock_record;
use crate::model::clock::{Clock, MonotonicClock, Timestamp};
use crate::replication::messages::{Query, QueryKind, Response, ResponseKind};
use crate::replication::{Action, GroupId, Owner, Responder};

/// One node's broker time, for a peer.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct ClockReading {
    time: Timestamp,
    is_synchronized: bool,
}

impl ReplicaHandle {
    /// This node's time, to send first on each new peer connection.
    pub fn read_clock(&self) -> ClockReading {
        let clock = &self.broker().settings().clock;
        let is_synchronized =
            matches!(clock, Clock::Monotonic(clock) if clock.is_synchronized.load(Relaxed));
        ClockReading { time: clock.now(), is_synchronized }
    }

    /// Takes a peer's time into account, unless this node has the cluster's time already.
    pub fn handle_clock_reading(&self, peer: ClockReading) {
        let Clock::Monotonic(clock) = &self.broker().settings().clock else { return };
        if clock.is_synchronized.fetch_or(peer.is_synchronized, Relaxed) {
            return;
        }
        let error_ms = peer.time.since(clock.now());
        if is_significant(error_ms) && (peer.is_synchronized || error_ms < 0) {
            clock.set_time(peer.time);
            store_clock_record(self.broker().context());
        }
    }

    /// Moves this node's time towards the reference, by at most `correction_max_ms`, and then
    /// drops `on_done`.
    pub fn synchronize_clock(&self, correction_max_ms: i64, on_done: impl Send + Sync + 'static) {
        let Clock::Monotonic(clock) = self.broker().settings().clock.clone() else { return };
        let (requested_at, context) = (clock.now(), self.replication().context.clone());
        let responder = Responder::new(move |Response(response)| {
            if let (ResponseKind::Time(reference), Some(context)) = (response, context.upgrade()) {
                // The reference was read between the request and now, so only a time outside that
                // interval proves an error.
                let expected = reference.max(requested_at).min(clock.now());
                let error_ms = reference.since(expected);
                let correction_ms = error_ms.clamp(-correction_max_ms, correction_max_ms);
                if correction_ms != 0 {
                    clock.set_time(clock.now().shift(correction_ms));
                }
                // The new offset must be stored ahead of any deadline that is measured by it.
                if is_significant(correction_ms) {
                    store_clock_record(&context);
                }
                clock.is_synchronized.fetch_or(correction_ms == error_ms, Relaxed);
            }
            drop(on_done);
        });
        self.replication().send_action(Action::Query(
            Owner::Group(GroupId::CATALOG),
            Query(QueryKind::Time),
            responder,
        ));
    }
}

fn is_significant(difference_ms: i64) -> bool {
    difference_ms.unsigned_abs() > MonotonicClock::OFFSET_TOLERANCE_MS
}

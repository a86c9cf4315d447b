//! Storing the offset between broker time and the wall clock, so that broker time continues across
//! a restart and advances by the downtime alone.
//!
//! The store has one record under `o`: the offsets, and the broker time at which it was written. That
//! time bounds the next start from below, for a machine that boots with its clock in the past.

use std::sync::Arc;
use std::time::{Duration, Instant};

use trivium_store::SyncPosition;

use super::BrokerContext;
use crate::model::clock::{Clock, MonotonicClock, Timestamp, WallOffsets};
use crate::model::keyspace::KeyValueMap;
use crate::model::message::table::{Table, TableBuf, Value};

const KEY: &[u8] = b"o";

/// The shortest time between two comparisons of the wall clock with broker time.
const MEASURE_INTERVAL: Duration = Duration::from_millis(500);

/// How often the record is rewritten while anything else is appended to the log.
const REFRESH_INTERVAL: Duration = Duration::from_secs(10);

/// Returns the clock that a broker with the stored `values` runs on.
pub(crate) fn restore_clock(configured: Clock, values: &KeyValueMap) -> Clock {
    let Clock::System = configured else { return configured };
    let record = values.0.get(KEY).map(|record| Table::new_unchecked(record)).unwrap_or_default();
    let get_number = |name| record.get(name).and_then(Value::as_int).unwrap_or(0);
    let offsets = WallOffsets {
        current_ms: get_number("wall_offset"),
        max_ms: get_number("wall_offset_max"),
    };
    let earliest = Timestamp(get_number("time") as u64);
    Clock::Monotonic(Arc::new(MonotonicClock::start(offsets, earliest)))
}

/// Appends the current record to the log. Returns the end of the log after it.
pub(crate) fn store_clock_record(context: &BrokerContext) -> SyncPosition {
    let Clock::Monotonic(clock) = &context.settings.clock else { return SyncPosition::DONE };
    let mut log = context.store.append();
    let offsets = clock.measure_wall_offsets();
    let record = TableBuf::default()
        .with("wall_offset", offsets.current_ms)
        .with("wall_offset_max", offsets.max_ms)
        .with("time", clock.now().0 as i64);
    log.put(KEY, record.as_table().as_bytes());
    log.sync_position()
}

/// Keeps the stored record current. This does not use a timer, since a cluster may move broker time
/// back, which postpones timers.
#[derive(Default)]
pub(crate) struct OffsetRecorder {
    measured_at: Option<Instant>,
    stored: Option<StoredRecord>,
}

struct StoredRecord {
    offsets: WallOffsets,
    stored_at: Instant,
    log_end: SyncPosition,
}

impl OffsetRecorder {
    /// Stores the record if it is outdated. Call it at least once a second.
    pub fn update_record(&mut self, context: &BrokerContext) {
        let Clock::Monotonic(clock) = &context.settings.clock else { return };
        let now = Instant::now();
        if self.measured_at.is_some_and(|measured_at| now - measured_at < MEASURE_INTERVAL) {
            return;
        }
        self.measured_at = Some(now);
        let offsets = clock.measure_wall_offsets();
        let is_current = self.stored.as_ref().is_some_and(|stored| {
            stored.offsets == offsets
                && (now - stored.stored_at < REFRESH_INTERVAL
                    || context.store.append().sync_position() == stored.log_end)
        });
        if !is_current {
            self.stored = Some(StoredRecord {
                offsets,
                stored_at: now,
                log_end: store_clock_record(context),
            });
        }
    }
}

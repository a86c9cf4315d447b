//! The rates of change of each queue's, exchange's, connection's and channel's counters.
//!
//! An object whose counters are all zero uses no memory, and one whose counters are constant uses
//! 40 bytes.

use std::time::Instant;

use foldhash::HashMap;
use trivium_broker::Counts;

use crate::json_writer::JsonObjectWriter;

/// Identifies a queue, exchange, connection or channel.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SeriesKey(u64, u16);

impl SeriesKey {
    /// The key of a queue, an exchange or a connection, whose ids are unique across all three.
    pub fn from_id(id: u64) -> Self {
        Self::for_channel(id, 0)
    }

    pub fn for_channel(connection: u64, number: u16) -> Self {
        Self(connection, number)
    }
}

/// An object's [`Counts`], and a queue's ready and unacknowledged messages. For an exchange,
/// `delivered` counts the routed messages.
pub type Counters = (Counts, [u64; 2]);

/// The counters of all objects at one time. Their low 32 bits suffice to compute a difference.
pub struct Readings {
    time: Instant,
    counters: Vec<(SeriesKey, [u32; 6])>,
}

impl Default for Readings {
    fn default() -> Self {
        Self { time: Instant::now(), counters: Vec::new() }
    }
}

impl Readings {
    pub fn add(&mut self, key: SeriesKey, (counts, [ready, unacked]): Counters) {
        let Counts { published, delivered, redelivered, acked } = counts;
        let counters = [published, delivered, redelivered, acked, ready, unacked];
        if counters != [0; 6] {
            self.counters.push((key, counters.map(|number| number as u32)));
        }
    }

    /// Computes the rates since the `previous` readings.
    pub fn compute_rates(&mut self, previous: &Self) -> Rates {
        self.counters.sort_unstable_by_key(|&(key, _)| key);
        self.counters.shrink_to_fit();
        let seconds = self.time.duration_since(previous.time).as_secs_f32();
        // The first readings are taken immediately at start-up, and have no predecessor.
        if seconds < 1.0 {
            return Rates::default();
        }
        let mut older = previous.counters.iter().peekable();
        let rates = self.counters.iter().filter_map(|&(key, new_values)| {
            while older.next_if(|(other, _)| *other < key).is_some() {}
            let old_values =
                older.next_if(|(other, _)| *other == key).map_or([0; 6], |entry| entry.1);
            let deltas = std::array::from_fn(|index| {
                new_values[index].wrapping_sub(old_values[index]).cast_signed()
            });
            // A channel number can be reused, and its counters then restart at zero.
            let is_continued = deltas[..4].iter().all(|&delta: &i32| delta >= 0);
            (new_values != old_values && is_continued)
                .then(|| (key, deltas.map(|delta| delta as f32 / seconds)))
        });
        Rates(rates.collect())
    }
}

/// The rates of the objects whose counters changed in the last interval.
#[derive(Default)]
pub struct Rates(HashMap<SeriesKey, [f32; 6]>);

impl Rates {
    /// Returns the rates of `key`, in the order of [`Counters`].
    pub fn get_rates(&self, key: SeriesKey) -> [f64; 6] {
        self.0.get(&key).map_or([0.0; 6], |rates| rates.map(|rate| super::round_rate(rate.into())))
    }

    /// Writes the `message_stats` of `key`.
    pub fn describe(&self, key: SeriesKey, counts: Counts, out: &mut JsonObjectWriter) {
        describe_counts(counts, || self.get_rates(key), out);
    }
}

pub fn describe_counts(
    counts: Counts,
    rates: impl FnOnce() -> [f64; 6],
    out: &mut JsonObjectWriter,
) {
    out.put_object("message_stats", |out| {
        let [published, delivered, redelivered, acked, ..] = rates();
        out.put_with_rate("publish", counts.published, published);
        out.put_with_rate("deliver", counts.delivered, delivered);
        out.put_with_rate("deliver_get", counts.delivered, delivered);
        out.put_with_rate("redeliver", counts.redelivered, redelivered);
        out.put_with_rate("ack", counts.acked, acked);
    });
}

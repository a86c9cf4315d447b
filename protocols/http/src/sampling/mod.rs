//! Rates and recent history. The core only counts, so its counters are sampled in the background.

mod cumulative;
mod rates;
mod time_series;
mod totals;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use parking_lot::Mutex;
use trivium_broker::admin::Admin;
use trivium_broker::{Broker, Tag, Timestamp};

use self::cumulative::{CountsByProtocol, CumulativeCounts};
use self::rates::Readings;
pub use self::rates::{Rates, SeriesKey, describe_counts};
pub use self::time_series::{History, TimeSeries};
pub use self::totals::Totals;
use crate::SharedState;

/// Short enough for a chart to update smoothly.
const INTERVAL_MIN: Duration = Duration::from_secs(2);
const INTERVAL_MAX: Duration = Duration::from_secs(10);

/// Between `INTERVAL_MIN` and `INTERVAL_MAX`, the sampler sleeps this many times as long as a
/// sample took, so that a broker with very many queues is sampled less often.
const SLEEP_FACTOR: u32 = 400;

/// How far back the node's totals are kept.
pub const HISTORY_S: u64 = 600;

#[derive(Default)]
pub struct Sampler {
    samples: Mutex<Samples>,
    cumulative_counts: Mutex<CumulativeCounts>,
}

#[derive(Default)]
struct Samples {
    rates: Arc<Rates>,
    /// The totals of the whole node, oldest first.
    history: VecDeque<(Timestamp, Totals)>,
    /// The totals of each vhost at the last two samples, older first.
    vhosts: [HashMap<Box<str>, Totals>; 2],
}

pub async fn run_sampler(shared: Arc<SharedState>) {
    let mut readings = Readings::default();
    loop {
        let this = shared.clone();
        let sampled = shared.run_blocking(move || {
            this.relay_cache.remove_expired();
            let start = Instant::now();
            (this.sampler.sample(&this.broker.admin(), &readings), start.elapsed())
        });
        let Ok((newer, elapsed)) = sampled.await else { return };
        readings = newer;
        tokio::time::sleep((elapsed * SLEEP_FACTOR).clamp(INTERVAL_MIN, INTERVAL_MAX)).await;
    }
}

impl Sampler {
    pub fn rates(&self) -> Arc<Rates> {
        self.samples.lock().rates.clone()
    }

    /// Updates and returns the node's message counts since its start. A deleted vhost's messages
    /// are included up to the last call before its deletion.
    pub fn update_counts(&self, broker: &Broker) -> CountsByProtocol {
        self.cumulative_counts.lock().update(broker)
    }

    /// Returns the samples of the objects that are visible to `admin`, oldest first.
    pub fn get_node_samples(&self, admin: &Admin) -> Vec<(Timestamp, Totals)> {
        if admin.require(Tag::Monitoring).is_ok() {
            return self.samples.lock().history.iter().copied().collect();
        }
        self.get_vhost_samples(&Vec::from_iter(admin.vhosts().iter().map(|vhost| vhost.name())))
    }

    /// Returns the last two samples, summed over the vhosts `names`.
    pub fn get_vhost_samples(&self, names: &[&str]) -> Vec<(Timestamp, Totals)> {
        let samples = self.samples.lock();
        let latest = samples.history.iter().rev().zip(samples.vhosts.iter().rev()).rev();
        let sum = |by_vhost: &HashMap<_, Totals>| {
            names.iter().filter_map(|&name| by_vhost.get(name)).copied().sum()
        };
        latest.map(|((time, _), vhosts)| (*time, sum(vhosts))).collect()
    }

    fn sample(&self, admin: &Admin, previous: &Readings) -> Readings {
        let mut readings = Readings::default();
        let vhosts = admin.vhosts().into_iter().map(|vhost| {
            (
                vhost.name().into(),
                Totals::from_vhost(admin, &vhost, |series_key, counters| {
                    readings.add(series_key, counters)
                }),
            )
        });
        let vhosts: HashMap<Box<str>, _> = vhosts.collect();
        let totals = vhosts.values().copied().sum::<Totals>().with_node(admin, self);
        let (rates, now) = (readings.compute_rates(previous), admin.broker().now());

        let mut samples = self.samples.lock();
        samples.rates = Arc::new(rates);
        samples.history.retain(|(time, _)| *time <= now && now.0 - time.0 <= HISTORY_S * 1000);
        // Bound the length too, in case the clock does not advance.
        if samples.history.len() as u64 > HISTORY_S / INTERVAL_MIN.as_secs() {
            samples.history.pop_front();
        }
        samples.history.push_back((now, totals));
        samples.vhosts.swap(0, 1);
        samples.vhosts[1] = vhosts;
        readings
    }
}

/// Rounds `rate` to a tenth, as in RabbitMQ, or to a thousandth if it is below 0.1.
pub fn round_rate(rate: f64) -> f64 {
    let scale = if rate.abs() < 0.1 { 1000.0 } else { 10.0 };
    (rate * scale).round() / scale
}

//! The node's monotonic message counters. The core counts per vhost and drops a deleted vhost's
//! counts, but Prometheus interprets a decreasing counter as a restart.

use foldhash::HashMap;
use trivium_broker::admin::VhostView;
use trivium_broker::{Broker, Counts, Protocol};

pub type CountsByProtocol = [Counts; Protocol::ALL.len()];

#[derive(Default)]
pub struct CumulativeCounts {
    /// Each vhost's counts at the last reading.
    last_counts: HashMap<Box<str>, CountsByProtocol>,
    sum: CountsByProtocol,
}

impl CumulativeCounts {
    /// Adds the increase since the last update, and returns the sum, which never decreases.
    pub fn update(&mut self, broker: &Broker) -> CountsByProtocol {
        let before = std::mem::take(&mut self.last_counts);
        for vhost in broker.admin().vhosts() {
            let (current, previous) = (read_counts(&vhost), before.get(vhost.name()));
            for (protocol, sum) in self.sum.iter_mut().enumerate() {
                *sum += compute_increase(
                    previous.map(|previous| previous[protocol]).unwrap_or_default(),
                    current[protocol],
                );
            }
            self.last_counts.insert(vhost.name().into(), current);
        }
        self.sum
    }
}

fn read_counts(vhost: &VhostView) -> CountsByProtocol {
    let mut counts = CountsByProtocol::default();
    vhost.traffic().for_each(|traffic| counts[traffic.protocol as usize] = traffic.counts);
    counts
}

/// A count that has decreased belongs to a new vhost with the same name as a deleted one.
fn compute_increase(previous: Counts, current: Counts) -> Counts {
    let increase = |previous: u64, current: u64| current.checked_sub(previous).unwrap_or(current);
    Counts {
        published: increase(previous.published, current.published),
        delivered: increase(previous.delivered, current.delivered),
        redelivered: increase(previous.redelivered, current.redelivered),
        acked: increase(previous.acked, current.acked),
    }
}

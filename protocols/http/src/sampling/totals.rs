//! The summed statistics of a vhost or of the node.

use std::iter::Sum;

use serde::{Deserialize, Serialize};
use trivium_broker::admin::{Admin, VhostView};
use trivium_broker::{Counts, DiscardReason, Protocol};

use super::Sampler;
use super::rates::{Counters, SeriesKey};
use crate::peers::ByName;

/// In a cluster, a node counts only the queues and delayed messages that it serves.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Totals {
    /// By protocol.
    #[serde(with = "ByName::<Protocol>")]
    pub connections: [u64; Protocol::ALL.len()],
    #[serde(with = "ByName::<Protocol>")]
    pub counts: [Counts; Protocol::ALL.len()],
    pub channels: u64,
    pub consumers: u64,
    /// `exchanges` and `queues` count all declared objects, and so are equal on every node.
    pub exchanges: u64,
    pub queues: u64,
    pub queues_served: u64,
    pub messages: u64,
    pub ready: u64,
    pub ready_bytes: u64,
    pub unacked: u64,
    pub delayed: u64,
    pub held: u64,
    /// `discards`, `memory_bytes` and `disk_free_bytes` are per node, and are not summed.
    #[serde(with = "ByName::<DiscardReason>")]
    pub discards: [u64; DiscardReason::ALL.len()],
    pub memory_bytes: u64,
    pub disk_free_bytes: u64,
}

impl Totals {
    /// Returns the current totals of the objects that are visible to `admin`.
    pub fn from_node(admin: &Admin, sampler: &Sampler) -> Self {
        let vhosts = admin.vhosts().into_iter();
        let sum: Self = vhosts.map(|vhost| Self::from_vhost(admin, &vhost, |_, _| ())).sum();
        sum.with_node(admin, sampler)
    }

    /// Scans each object in `vhost` once, and passes its counters to `record`.
    pub fn from_vhost(
        admin: &Admin,
        vhost: &VhostView,
        mut record: impl FnMut(SeriesKey, Counters),
    ) -> Self {
        let (mut totals, name) = (Self::default(), Some(vhost.name()));
        for traffic in vhost.traffic() {
            totals.connections[traffic.protocol as usize] = traffic.connections as u64;
            totals.counts[traffic.protocol as usize] = traffic.counts;
        }
        // A vhost that has just been deleted counts as empty.
        for queue in admin.queues(name).unwrap_or_default() {
            let stats = queue.figures();
            // Record a follower replica too, so that its rates do not spike when this node becomes
            // leader.
            record(SeriesKey::from_id(queue.id()), (stats.counts, [stats.ready, stats.unacked]));
            totals.queues += 1;
            if !queue.is_served_here() {
                continue;
            }
            totals.queues_served += 1;
            totals.consumers += stats.consumers as u64;
            totals.messages += stats.messages();
            totals.ready += stats.ready;
            totals.ready_bytes += stats.ready_bytes;
            totals.unacked += stats.unacked;
            totals.delayed += stats.delayed;
        }
        for exchange in admin.exchanges(name).unwrap_or_default() {
            let status = exchange.status();
            totals.exchanges += 1;
            totals.held += if exchange.is_served_here() { status.held } else { 0 };
            let (published, delivered) = (status.published, status.routed);
            let counts = Counts { published, delivered, ..Counts::default() };
            record(SeriesKey::from_id(exchange.id()), (counts, [0; 2]));
        }
        for connection in admin.connections(name).unwrap_or_default() {
            record(SeriesKey::from_id(connection.id()), (connection.counts(), [0; 2]));
            for channel in connection.channels() {
                totals.channels += 1;
                let series_key = SeriesKey::for_channel(connection.id(), channel.settings.number);
                record(series_key, (channel.counts, [0; 2]));
            }
        }
        totals
    }

    /// Adds the node-level values, if `admin` may see them.
    pub(super) fn with_node(self, admin: &Admin, sampler: &Sampler) -> Self {
        let Ok(node) = admin.node() else { return self };
        Self {
            counts: sampler.update_counts(admin.broker()),
            discards: DiscardReason::ALL.map(|reason| admin.broker().discards().get(reason)),
            memory_bytes: node.memory_bytes,
            disk_free_bytes: node.disk_free_bytes,
            ..self
        }
    }

    /// Returns the message counts of `protocol`, or of all protocols.
    pub fn get_counts(&self, protocol: Option<Protocol>) -> Counts {
        protocol.map_or_else(
            || self.counts.into_iter().sum(),
            |protocol| self.counts[protocol as usize],
        )
    }
}

impl Sum for Totals {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        let mut sum = Self::default();
        for part in parts {
            for protocol in 0..Protocol::ALL.len() {
                sum.connections[protocol] += part.connections[protocol];
                sum.counts[protocol] += part.counts[protocol];
            }
            sum.channels += part.channels;
            sum.consumers += part.consumers;
            sum.exchanges += part.exchanges;
            sum.queues += part.queues;
            sum.queues_served += part.queues_served;
            sum.messages += part.messages;
            sum.ready += part.ready;
            sum.ready_bytes += part.ready_bytes;
            sum.unacked += part.unacked;
            sum.delayed += part.delayed;
            sum.held += part.held;
        }
        sum
    }
}

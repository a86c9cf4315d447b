//! Inspects queues.

use std::sync::Arc;

use super::Admin;
use super::connections::ConsumerView;
use crate::model::error::Result;
use crate::model::ids::ChannelId;
use crate::model::policy::AppliedPolicies;
use crate::queue::stats::QueueFigures;
use crate::queue::{Queue, QueueOptions};
use crate::vhost::Vhost;

/// A queue.
#[derive(Clone)]
pub struct QueueView {
    pub(super) vhost: Arc<Vhost>,
    pub(super) queue: Arc<Queue>,
}

impl QueueView {
    /// The queue's unique id, which differs from that of an earlier queue with the same name.
    pub fn id(&self) -> u64 {
        self.queue.id.0
    }

    /// The queue's name.
    pub fn name(&self) -> &str {
        &self.queue.name
    }

    /// The name of the queue's vhost.
    pub fn vhost(&self) -> &str {
        &self.vhost.name
    }

    /// The options that the queue was declared with.
    pub fn options(&self) -> &QueueOptions {
        &self.queue.options
    }

    /// The [id](crate::admin::connections::ConnectionView::id) of the connection that the queue is exclusive to.
    pub fn owner(&self) -> Option<u64> {
        self.queue.get_exclusive_client().map(|client| client.0)
    }

    /// The policies that apply to the queue.
    pub fn policies(&self) -> AppliedPolicies {
        self.queue.config().policies.clone()
    }

    /// Returns the queue's current statistics.
    pub fn figures(&self) -> QueueFigures {
        self.queue.get_stats()
    }

    /// The `timestamp` property, in seconds, of its next ready message or its oldest unacknowledged
    /// one, whichever is earlier. It may read the disk, and is `None` if that fails.
    pub fn read_head_timestamp(&self) -> Option<u64> {
        if self.figures().messages() == 0 {
            return None;
        }
        let _gc_guard = self.vhost.context.store.append().create_gc_guard();
        self.queue.read_head_timestamp(&self.vhost.context).ok()?
    }

    /// Whether a consumer could take a delivery now.
    pub fn has_consumer_capacity(&self) -> bool {
        let mut consumers = self.queue.list_consumers().into_iter();
        consumers
            .any(|(consumer, is_active)| is_active && consumer.credit > 0 && !consumer.is_blocked)
    }

    /// How many times a message may be requeued, according to the queue's arguments and policies.
    pub fn get_delivery_limit(&self) -> Option<u64> {
        self.queue.config().delivery_limit
    }

    /// Lists the queue's consumers; in a cluster, only those connected to this node.
    pub fn consumers(&self) -> Vec<ConsumerView> {
        let proxies = self
            .vhost
            .context
            .replication
            .iter()
            .flat_map(|replication| replication.list_proxies(self.queue.id));
        let consumers = [self.queue.clone()]
            .into_iter()
            .chain(proxies)
            .flat_map(|queue| queue.list_consumers());
        consumers
            .filter(|(consumer, _)| consumer.channel != ChannelId::REMOTE_CONSUMER)
            .map(|(consumer, is_active)| ConsumerView::new(self, consumer, is_active))
            .collect()
    }
}

impl Admin {
    /// Lists the queues of `vhost`, or of all vhosts, in unspecified order.
    pub fn queues(&self, vhost: Option<&str>) -> Result<Vec<QueueView>> {
        let to_views = |vhost: Arc<Vhost>| {
            vhost
                .list_queues()
                .into_iter()
                .map(move |queue| QueueView { vhost: vhost.clone(), queue })
        };
        Ok(self.select_vhosts(vhost)?.into_iter().flat_map(to_views).collect())
    }

    /// Returns the queue called `name`.
    pub fn queue(&self, vhost: &str, name: &str) -> Result<QueueView> {
        let vhost = self.find_vhost(vhost)?;
        Ok(QueueView { queue: vhost.find_queue(name)?, vhost })
    }
}

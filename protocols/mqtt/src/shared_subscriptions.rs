//! Shared subscriptions. Each is one durable queue, which exists while any session is a member.

use trivium_broker::{Broker, Client, CommitToken, Result};

use crate::queues;
use crate::session::Name;
use crate::topic::Filter;
use crate::wire::QoS;

/// Adds a session to a group. This precedes [`declare_group`], so that the last member to leave
/// cannot delete a queue that a new member has just declared.
pub async fn join_group(broker: &Broker, member: &Name, filter: Filter<'_>) -> Result<()> {
    broker
        .add_queue_reference(member.vhost(), &get_queue_name(filter), member.client_id())
        .await
        .map(drop)
}

/// Declares the queue and the binding of a group that the caller has joined, and returns the queue
/// name.
pub async fn declare_group(
    client: &mut Client,
    filter: Filter<'_>,
) -> Result<(String, CommitToken)> {
    let queue = get_queue_name(filter);
    client.declare_queue(&queue, queues::build_share_options()).await?;
    let binding = filter.to_binding(QoS::AtLeastOnce);
    let commit_token = client.bind(binding.for_queue(&queue)).await?;
    Ok((queue, commit_token))
}

/// Removes a session from a group, and deletes the queue if it was the last member.
pub async fn leave_group(broker: &Broker, member: &Name, filter: Filter<'_>) {
    crate::log_cleanup_error(
        broker
            .remove_queue_reference(member.vhost(), &get_queue_name(filter), member.client_id())
            .await,
    );
}

pub fn get_queue_name(filter: Filter<'_>) -> String {
    queues::get_share_queue_name(filter.share().unwrap_or_default())
}

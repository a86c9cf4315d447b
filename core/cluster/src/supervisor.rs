//! The node's background loops: its incarnation, its replicas, periodic maintenance and quorum
//! monitoring.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::time::{Instant, sleep};
use trivium_broker::cluster::{GroupId, Owner};

use crate::NodeInfo;
use crate::bootstrap::StoredValues;
use crate::cluster::NodeContext;
use crate::membership::{ClusterMembership, MembershipCommand};
use crate::raft::Replica;

/// How often alarms and lags are reported, and logs trimmed.
const MAINTENANCE_INTERVAL: Duration = Duration::from_millis(500);

/// A node that reaches a quorum but no catalog leader for this long is also considered isolated.
const LEADERLESS_TIMEOUT: Duration = Duration::from_secs(4);

/// Every `CLOCK_SYNC_TICKS` maintenance intervals, a running node corrects its time by at most
/// `CLOCK_CORRECTION_MAX_MS`. That is 0.1%, ten times the drift of an inaccurate hardware clock.
const CLOCK_SYNC_TICKS: usize = 20;
const CLOCK_CORRECTION_MAX_MS: i64 = 10;

/// Begins an incarnation, and a new one whenever the cluster marks this node as down.
pub async fn maintain_incarnation(context: Arc<NodeContext>, node_info: NodeInfo) {
    let (id, boot, mut membership) =
        (context.id, context.identity.boot_number, context.membership.subscribe());
    let get_own_incarnation = |membership: &ClusterMembership| {
        membership.nodes.get(&id).filter(|node| node.boot_number == boot)?.incarnation
    };
    loop {
        if context
            .change_membership(MembershipCommand::Up(id, boot, node_info.clone()))
            .await
            .get_error()
            .is_some()
        {
            return context.fail_as_removed();
        }
        let (on_done, synchronized) = oneshot::channel::<()>();
        context.broker_handle.synchronize_clock(i64::MAX, on_done);
        let _ = synchronized.await;
        let incarnation = get_own_incarnation(&membership.borrow());
        if let Some(incarnation) = incarnation {
            context.broker_handle.begin_incarnation(incarnation);
        }
        context.incarnation.send_replace(incarnation);
        let _ = membership.wait_for(|membership| get_own_incarnation(membership).is_none()).await;
        context.incarnation.send_replace(None);
        tracing::warn!(
            "this node was marked down; closing all client connections and rejoining the \
                 cluster"
        );
    }
}

/// Starts the replicas that the placement assigns to this node, and drops the others.
pub async fn reconcile_replicas(context: Arc<NodeContext>) -> io::Result<()> {
    let (mut membership, mut erased_hard_states) =
        (context.membership.subscribe(), StoredValues(Default::default()));
    loop {
        // A stale membership could drop a replica that has been reassigned to this node.
        let latest_catalog_index = context.peer_catalog_indexes.borrow().values().copied().max();
        context.wait_until_catalog_applied(latest_catalog_index.unwrap_or(0)).await;
        let current = membership.borrow_and_update().clone();
        current
            .nodes
            .keys()
            .filter(|&&node| node != context.id)
            .for_each(|&node| context.connect_to(node));
        for group in GroupId::iter_shards() {
            match (
                current.placement(group).replicas.contains(&context.id),
                context.find_replica(group),
            ) {
                (true, None) => {
                    let replica = Replica::start(&context, group, &erased_hard_states).await?;
                    context.replicas.write().insert(group, replica);
                }
                (false, Some(replica)) => {
                    context.replicas.write().remove(&group);
                    replica.erase(&context, &mut erased_hard_states).await?;
                }
                _ => {}
            }
        }
        let _ = membership.changed().await;
    }
}

pub async fn run_maintenance(context: Arc<NodeContext>) {
    for tick in 0_usize.. {
        sleep(MAINTENANCE_INTERVAL).await;
        let replicas = Vec::from_iter(context.replicas.read().values().cloned());
        for replica in &replicas {
            replica.run_maintenance(&context).await;
        }
        // Check one replica per tick, since the check wakes it.
        if let Some(replica) = replicas.get(tick % replicas.len().max(1))
            && let Some(reason) = replica.check_failure().await
            && context
                .find_replica(replica.group)
                .is_some_and(|current| Arc::ptr_eq(&current, replica))
        {
            (context.on_failure)(reason);
        }
        if tick % CLOCK_SYNC_TICKS == 0 {
            context.broker_handle.synchronize_clock(CLOCK_CORRECTION_MAX_MS, ());
        }
        let has_alarm = context.broker_handle.has_alarm();
        context.update_status(|status| {
            status.has_alarm = has_alarm;
            let apply_lags =
                replicas.iter().map(|replica| (replica.group, replica.get_apply_lag()));
            status.apply_lags = apply_lags.filter(|&(_, lag)| lag > 0).collect();
            for replica in &replicas {
                status
                    .leader_claims
                    .entry(replica.group)
                    .and_modify(|claim| claim.lags = replica.get_voter_lags());
            }
        });
    }
}

/// Blocks publishers while this node could route with stale bindings, or a node with replicas has
/// an alarm. The alarm of a node that cannot write is ignored, since blocking would not help it.
pub async fn monitor_quorum(context: Arc<NodeContext>) {
    let (mut view, mut incarnation) = (context.view.subscribe(), context.incarnation.subscribe());
    let mut leader_seen_at = Instant::now();
    loop {
        let voters = context.membership.borrow().placement(GroupId::CATALOG).replicas.clone();
        let (leader, has_quorum, has_peer_alarm) = {
            let (view, membership) = (view.borrow_and_update(), context.membership.borrow());
            let has_replica = |node| {
                GroupId::iter_shards()
                    .any(|group| membership.placement(group).replicas.contains(node))
            };
            let mut peers = view.statuses.iter().filter(|(node, _)| **node != context.id);
            let has_peer_alarm = peers.any(|(node, status)| {
                status.has_alarm && status.disk_fault.is_none() && has_replica(node)
            });
            (
                view.find_leader(Owner::Group(GroupId::CATALOG)),
                view.has_quorum(voters),
                has_peer_alarm,
            )
        };
        let conflict =
            view.borrow().statuses.values().find_map(|status| status.cluster_conflict.clone());
        let was_isolated = context.is_isolated();
        let is_catalog_current = match leader {
            Some(leader) if was_isolated => {
                let latest_catalog_index =
                    context.peer_catalog_indexes.borrow().get(&leader.node).copied().unwrap_or(0);
                tokio::time::timeout(
                    MAINTENANCE_INTERVAL,
                    context.wait_until_catalog_applied(latest_catalog_index),
                )
                .await
                .is_ok()
            }
            Some(_) => true,
            None => !was_isolated && has_quorum && leader_seen_at.elapsed() < LEADERLESS_TIMEOUT,
        };
        let has_incarnation = incarnation.borrow_and_update().is_some();
        match &conflict {
            Some(reason) => context.broker_handle.set_out_of_service(reason),
            None => context.broker_handle.clear_out_of_service(),
        }
        let is_isolated = !is_catalog_current || !has_incarnation || conflict.is_some();
        context.broker_handle.set_block_reasons(is_isolated, has_peer_alarm);
        context.isolated.send_replace(is_isolated);
        match (was_isolated, is_isolated) {
            (false, true) => {
                tracing::warn!(
                    "cannot reach a majority of the cluster; publishes are not confirmed"
                )
            }
            (true, false) => tracing::info!("connected to a majority of the cluster"),
            _ => {}
        }
        tokio::select! {
            biased;
            _ = view.changed() => {}
            _ = incarnation.changed() => {}
            () = sleep(MAINTENANCE_INTERVAL), if is_isolated || leader.is_none() => {}
        }
        if leader.is_some() {
            leader_seen_at = Instant::now();
        }
    }
}

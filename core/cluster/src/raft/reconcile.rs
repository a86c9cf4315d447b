//! A leader's background work: reconciling its group's voters with the placement and, for the
//! catalog, detecting failed nodes.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use openraft::async_runtime::WatchReceiver;
use openraft::{ChangeMembers, EmptyNode, LogIdOptionExt};
use tokio::time::{Instant, sleep};
use trivium_broker::cluster::{GroupId, NodeId, Owner};

use super::Replica;
use super::leader::LeaderError;
use super::state_machine::Proposal;
use crate::cluster::NodeContext;
use crate::membership::{ClusterMembership, MembershipCommand};

/// The interval between reconciliation steps while a group has not converged.
const RECONCILE_INTERVAL: Duration = Duration::from_millis(100);

/// A replica that is at most this many entries behind has caught up.
const LAG_MAX: u64 = 8;

/// A node's incarnation is ended when the catalog's leader has had no connection to it for this
/// long: long enough to reconnect after a brief outage, and short enough to release its clients'
/// queues before they reconnect.
const NODE_DOWN_TIMEOUT: Duration = Duration::from_secs(5);

enum ReconcileResult {
    /// Nothing can be done until the membership or the connections change.
    Converged,
    /// More steps are needed.
    Pending,
    TransferLeader(NodeId),
}

impl Replica {
    /// Returns how many entries each replica is behind, if this replica leads and the lag is known.
    fn get_replica_lags(&self) -> BTreeMap<NodeId, Option<u64>> {
        let metrics = self.raft.data_metrics();
        let metrics = metrics.borrow_watched();
        let get_lag = |matched: u64| metrics.last_log.index().unwrap_or(0).saturating_sub(matched);
        let replication = metrics.replication.iter().flatten();
        replication.map(|(&node, matched)| (node, matched.index().map(get_lag))).collect()
    }

    /// Returns how many entries each voter is behind, if that is known.
    pub fn get_voter_lags(&self) -> Vec<(NodeId, Option<u64>)> {
        let lags = self.get_replica_lags();
        self.raft.voter_ids().map(|node| (node, lags.get(&node).copied().flatten())).collect()
    }

    /// Returns how many committed entries this replica has yet to apply.
    pub fn get_apply_lag(&self) -> u64 {
        let unapplied = self.get_unapplied_indexes();
        unapplied.end.saturating_sub(unapplied.start)
    }

    /// Moves replicas while this node should lead, and returns the node that should succeed it.
    pub(super) async fn reconcile(&self, context: &Arc<NodeContext>) -> NodeId {
        // With a faulty disk, a reconciliation step may never end.
        tokio::select! {
            biased;
            successor = self.wait_for_successor_if_faulty(context) => successor,
            successor = self.reconcile_placement(context) => successor,
        }
    }

    /// Repeats reconciliation steps until the placement calls for another leader, and returns that.
    async fn reconcile_placement(&self, context: &Arc<NodeContext>) -> NodeId {
        let (mut membership, mut view) = (context.membership.subscribe(), context.view.subscribe());
        loop {
            view.mark_unchanged();
            // A stale membership could undo the previous leader's changes.
            let leader = view.borrow().find_leader(Owner::Group(GroupId::CATALOG));
            let latest_catalog_index = leader.and_then(|leader| {
                context.peer_catalog_indexes.borrow().get(&leader.node).copied()
            });
            context.wait_until_catalog_applied(latest_catalog_index.unwrap_or(0)).await;
            let current = membership.borrow_and_update().clone();
            let result = self.reconcile_step(context, &current).await.unwrap_or_else(|error| {
                tracing::debug!(group = self.group.index(), "reconciliation failed: {error}");
                ReconcileResult::Pending
            });
            match result {
                ReconcileResult::TransferLeader(successor) => return successor,
                ReconcileResult::Pending => sleep(RECONCILE_INTERVAL).await,
                ReconcileResult::Converged => tokio::select! {
                    biased;
                    _ = membership.changed() => {}
                    _ = view.changed() => {}
                    () = context.shutdown_started.cancelled(), if !context.shutdown_started.is_cancelled() => {}
                },
            }
        }
    }

    /// Waits until this node's disk is faulty and a healthy voter could lead instead, and returns that.
    async fn wait_for_successor_if_faulty(&self, context: &NodeContext) -> NodeId {
        loop {
            context.wait_for_view(|view| !view.is_healthy(context.id)).await;
            let voters = context.membership.borrow().placement(self.group).desired_voters.clone();
            if let Some(&successor) = voters.iter().find(|&&node| self.can_take_over(context, node))
            {
                return successor;
            }
            sleep(RECONCILE_INTERVAL).await;
        }
    }

    /// Whether `node` is a healthy voter that has caught up.
    fn can_take_over(&self, context: &NodeContext, node: NodeId) -> bool {
        let is_healthy = context.view.borrow().is_healthy(node);
        is_healthy
            && self.raft.voter_ids().any(|voter| voter == node)
            && self.has_caught_up(context, node)
    }

    fn has_caught_up(&self, context: &NodeContext, node: NodeId) -> bool {
        let apply_lag = context.view.borrow().get_apply_lag(node, self.group);
        let lag = self.get_replica_lags().remove(&node).flatten();
        lag.is_some_and(|lag| lag + apply_lag <= LAG_MAX)
    }

    /// Performs one reconciliation step.
    async fn reconcile_step(
        &self,
        context: &Arc<NodeContext>,
        membership: &ClusterMembership,
    ) -> Result<ReconcileResult, LeaderError> {
        let placement = membership.placement(self.group);
        let raft_membership = self.raft.server_metrics().borrow_watched().membership_config.clone();
        let voters = BTreeSet::from_iter(raft_membership.voter_ids());
        let is_up =
            |node: &NodeId| membership.is_up(*node) && context.view.borrow().is_reachable(*node);
        let is_healthy = |node: &NodeId| context.view.borrow().is_healthy(*node);

        // The first desired voter leads, and any other only while that one cannot.
        let may_keep_leading = placement.desired_voters.contains(&context.id)
            && !context.shutdown_started.is_cancelled();
        let successors =
            placement.desired_voters.iter().take(if may_keep_leading { 1 } else { usize::MAX });
        let successors = Vec::from_iter(
            successors.filter(|&node| *node != context.id && is_up(node) && is_healthy(node)),
        );
        if let Some(&&successor) =
            successors.iter().find(|&&&node| self.can_take_over(context, node))
        {
            return Ok(ReconcileResult::TransferLeader(successor));
        }

        // Every node is a learner of the catalog. A leader stays a voter until it has transferred
        // leadership.
        let mut desired_voters = BTreeSet::from_iter(placement.desired_voters.iter().copied());
        let is_desired_voter = !desired_voters.insert(context.id);
        let learners = membership.nodes.keys().filter(|_| self.group == GroupId::CATALOG);
        let desired_nodes = BTreeSet::from_iter(desired_voters.iter().chain(learners).copied());
        let present = BTreeSet::from_iter(raft_membership.nodes().map(|(&node, _)| node));
        let (missing, surplus) =
            (&desired_nodes - &present, &(&present - &desired_nodes) - &voters);
        let change = if !missing.is_empty() {
            ChangeMembers::AddNodes(missing.into_iter().map(|node| (node, EmptyNode {})).collect())
        } else if !surplus.is_empty() {
            ChangeMembers::RemoveNodes(surplus)
        } else if raft_membership.get_joint_config()[..] != [desired_voters.clone()] {
            if !(&desired_voters - &voters)
                .iter()
                .all(|node| is_up(node) && self.has_caught_up(context, *node))
            {
                return Ok(ReconcileResult::Pending);
            }
            // A quorum of the new voters must be reachable.
            if !context.view.borrow().has_quorum(desired_voters.iter().copied()) {
                return Ok(ReconcileResult::Pending);
            }
            ChangeMembers::ReplaceAllVoters(desired_voters)
        } else {
            if is_desired_voter && !placement.is_converged {
                // The voters may have been changed by an entry that is not committed yet.
                self.write_proposal(Proposal::default()).await?;
                context
                    .change_membership(MembershipCommand::Converged(self.group, placement.version))
                    .await;
            }
            return Ok(if successors.is_empty() {
                ReconcileResult::Converged
            } else {
                ReconcileResult::Pending
            });
        };
        self.raft
            .change_membership(change, true)
            .await
            .map_err(|error| LeaderError::ChangeMembership(error.into()))?;
        Ok(ReconcileResult::Pending)
    }

    /// As the catalog's leader, ends the incarnation of each node that is unreachable for
    /// [`NODE_DOWN_TIMEOUT`]. Only time during this leadership counts, so a node that resumes from
    /// a pause marks no peer as down.
    pub(super) async fn detect_failed_nodes(&self, context: &NodeContext) -> Infallible {
        if self.group != GroupId::CATALOG {
            return std::future::pending().await;
        }
        let mut disconnected_since = BTreeMap::new();
        loop {
            sleep(NODE_DOWN_TIMEOUT / 10).await;
            let mut incarnations = context.membership.borrow().get_incarnations();
            incarnations.retain(|_, node| !context.view.borrow().is_reachable(*node));
            disconnected_since.retain(|incarnation, _| incarnations.contains_key(incarnation));
            for (incarnation, node) in incarnations {
                if disconnected_since.entry(incarnation).or_insert_with(Instant::now).elapsed()
                    >= NODE_DOWN_TIMEOUT
                {
                    let membership_commands = vec![MembershipCommand::Down(node, incarnation)];
                    let proposal = Proposal { membership_commands, ..Proposal::default() };
                    if let Err(error) = self.write_proposal(proposal).await {
                        tracing::debug!("cannot mark node {node} as down: {error}");
                    }
                }
            }
        }
    }
}

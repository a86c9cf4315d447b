//! Cluster commands: showing nodes, waiting for them, and moving replicas off and onto them.

use std::cell::Cell;

use serde_json::{Value, json};

use super::column::{as_items, format_plain};
use super::error::{CtlError, ExitStatus, NotFoundExt, Result};
use super::node::poll_until_available;
use super::{Ctl, status};

#[derive(clap::Subcommand)]
#[command(rename_all = "snake_case")]
pub enum Command {
    /// Show the cluster's nodes, their shards and their lag
    ClusterStatus,
    /// Wait until this many nodes are running and have a quorum
    AwaitOnlineNodes { count: usize },
    /// Move a node's replicas to the others, and wait until they have moved
    Drain {
        name: String,
        /// Drain it even if that leaves one copy of the data
        #[arg(long)]
        force: bool,
    },
    /// Let a drained node store replicas again
    Revive { name: String },
    /// Drain a node and remove it permanently, and wait until it is removed
    ForgetClusterNode { name: String },
}

impl Command {
    pub fn run(self, ctl: &Ctl) -> Result {
        let format_unknown_node = |name| format!("the cluster has no node named '{name}'");
        match self {
            Self::ClusterStatus => status::print_cluster_status(ctl),
            Self::AwaitOnlineNodes { count } => wait_for_online_nodes(ctl, count),
            Self::Drain { name, force } => {
                ctl.out.print_banner(format!("Draining node {name} ..."));
                let result = ctl
                    .request(&["nodes", &name, "drain"])?
                    .query("force", force.then_some(true))
                    .post(json!({}));
                result.or_not_found(ExitStatus::BadData, format_unknown_node(&name))?;
                wait_for_replica_moves(ctl, &name, |_| true)
            }
            Self::Revive { name } => {
                ctl.out.print_banner(format!("Reviving node {name} ..."));
                let result = ctl.request(&["nodes", &name, "revive"])?.post(json!({}));
                result.or_not_found(ExitStatus::BadData, format_unknown_node(&name)).map(drop)
            }
            Self::ForgetClusterNode { name } => {
                // A node stops when it is removed, so it could never confirm its own removal.
                let cluster = ctl.request(&["cluster"])?.columns("node,clustered").get()?;
                if cluster["clustered"] == true && cluster["node"] == name {
                    let text = format!("'{name}' cannot forget itself: ask another node");
                    return Err(CtlError::new(ExitStatus::Usage, text));
                }
                ctl.out.print_banner(format!("Removing node {name} from the cluster ..."));
                ctl.request(&["nodes", &name])?
                    .delete()
                    .or_not_found(ExitStatus::BadData, format_unknown_node(&name))?;
                wait_for_replica_moves(ctl, &name, |node| node["name"] != name)
            }
        }
    }
}

fn wait_for_online_nodes(ctl: &Ctl, count: usize) -> Result {
    ctl.out.print_banner(format!("Will wait for at least {count} nodes to be running ..."));
    poll_until_available(ctl, || {
        let cluster = fetch_cluster(ctl)?;
        let running = as_items(&cluster["nodes"]).iter().filter(|node| node["running"] == true);
        match running.count().max(1) {
            running if running >= count => Ok(()),
            running => {
                Err(build_retryable_error(format!("{running} of {count} nodes are running")))
            }
        }
    })
}

/// Waits until the node `name` has no replica, and all nodes satisfy `predicate`.
fn wait_for_replica_moves(ctl: &Ctl, name: &str, predicate: impl Fn(&Value) -> bool) -> Result {
    let last_reported = Cell::new(String::new());
    poll_until_available(ctl, || {
        let cluster = fetch_cluster(ctl)?;
        let replicas =
            as_items(&cluster["groups"]).iter().flat_map(|group| as_items(&group["replicas"]));
        let remaining = replicas.filter(|replica| replica["node"] == name).count();
        let stopped_members = describe_stopped_members(&cluster, name);
        let progress = format!("Replicas left on {name}: {remaining}{stopped_members}");
        if last_reported.replace(progress.clone()) != progress && remaining > 0 {
            ctl.out.print_banner(progress);
        }
        if remaining == 0 && as_items(&cluster["nodes"]).iter().all(&predicate) {
            return Ok(());
        }
        Err(build_retryable_error(format!(
            "{name} still has {remaining} replicas{stopped_members}. They continue to move, as cluster_status \
                 shows"
        )))
    })
}

/// Names the members other than `name` that are not running, since no replica can move to them.
fn describe_stopped_members(cluster: &Value, name: &str) -> String {
    let stopped = as_items(&cluster["nodes"])
        .iter()
        .filter(|node| node["name"] != name && node["role"] == "member" && node["running"] != true);
    stopped.map(|node| format!(", waiting for {} to run", format_plain(&node["name"]))).collect()
}

/// Fetches the cluster status. Fails with a retryable error if the node has no quorum.
fn fetch_cluster(ctl: &Ctl) -> Result<Value> {
    let cluster = ctl.request(&["cluster"])?.get()?;
    match cluster["has_majority"] == true {
        true => Ok(cluster),
        false => Err(build_retryable_error(describe_lost_quorum(&cluster))),
    }
}

fn build_retryable_error(reason: String) -> CtlError {
    CtlError::new(ExitStatus::Unavailable, reason)
}

pub fn describe_lost_quorum(cluster: &Value) -> String {
    let node = format_plain(&cluster["node"]);
    format!("{node} cannot reach a majority of the cluster's nodes, so it confirms nothing")
}

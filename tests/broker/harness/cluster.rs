//! A cluster of in-process brokers.

use std::ops::Index;

use trivium::broker::admin::ClusterStatus;
use trivium::{ClusterConfig, Config};

use super::{StoppedBroker, TestBroker, wait_until};

pub const SECRET: &str = "a secret of the tests' own";

/// The nodes `n0`, `n1` and so on, each `None` while it is not running.
pub struct TestCluster(Vec<Option<TestBroker>>);

/// Configures a cluster node that joins through `seed_node`, or bootstraps if that is `None`.
pub fn configure_node(config: &mut Config, name: &str, seed_node: Option<&TestBroker>) {
    let mut cluster = ClusterConfig::new("127.0.0.1:0", SECRET.into());
    cluster.join = seed_node.map(|node| node.server.cluster_address().unwrap().into());
    cluster.bootstrap = seed_node.is_none();
    (config.cluster, config.settings.node_name) = (Some(cluster), name.into());
}

impl TestBroker {
    pub fn get_cluster_status(&self) -> ClusterStatus {
        self.server.broker().admin().cluster().unwrap()
    }
}

impl StoppedBroker {
    /// Restarts a node on its previous peer `address`, which the other nodes have stored.
    pub async fn start_at(mut self, address: &str) -> TestBroker {
        self.config.cluster.as_mut().unwrap().address = address.into();
        self.start().await
    }
}

impl TestCluster {
    /// Starts `size` nodes, and waits until replica placement has converged.
    pub async fn start(size: usize) -> Self {
        Self::from_first_node(
            TestBroker::start_with(|config| configure_node(config, "n0", None)).await,
            size,
        )
        .await
    }

    /// Adds nodes to the running node `first` up to `size`, and waits until replica placement has
    /// converged.
    pub async fn from_first_node(first: TestBroker, size: usize) -> Self {
        let mut cluster = Self(vec![Some(first)]);
        while cluster.0.len() < size {
            cluster.add_node(|_| ()).await;
        }
        cluster.wait_until_stable().await;
        cluster
    }

    /// Starts one more node.
    pub async fn add_node(&mut self, configure: impl FnOnce(&mut Config)) {
        self.0.push(None);
        self.replace_node(self.0.len() - 1, configure).await;
    }

    /// Starts a node with an empty data directory to replace the stopped node at `index`.
    pub async fn replace_node(&mut self, index: usize, configure: impl FnOnce(&mut Config)) {
        let joined = TestBroker::start_with(|config| {
            configure_node(config, &format!("n{index}"), self.running_nodes().next());
            configure(config);
        });
        self.0[index] = Some(joined.await);
    }

    /// Returns the node at `index` and marks it as not running. To its peers, dropping it looks
    /// like a crash.
    pub fn take_node(&mut self, index: usize) -> TestBroker {
        self.0[index].take().unwrap()
    }

    pub fn restore_node(&mut self, index: usize, broker: TestBroker) {
        self.0[index] = Some(broker);
    }

    pub fn running_nodes(&self) -> impl Iterator<Item = &TestBroker> {
        self.0.iter().flatten()
    }

    /// Waits until each running node has a majority, and sees every group with a running leader and
    /// no replica move in progress.
    pub async fn wait_until_stable(&self) {
        let is_stable = |status: ClusterStatus| {
            let is_running = |name: &String| {
                status.nodes.iter().any(|node| node.name == *name && node.is_running)
            };
            status.has_majority
                && status.nodes.iter().filter(|node| node.is_running).count()
                    == self.running_nodes().count()
                && status
                    .groups
                    .iter()
                    .all(|group| group.leader.as_ref().is_some_and(is_running) && !group.is_moving)
        };
        wait_until("a stable cluster", async || {
            self.running_nodes().all(|broker| is_stable(broker.get_cluster_status()))
        })
        .await;
    }

    /// Returns the index of the node that leads `queue` in the default vhost.
    pub fn find_queue_leader(&self, queue: &str) -> usize {
        let is_leader = |node: &TestBroker| {
            node.server.broker().admin().queue("/", queue).unwrap().node().unwrap().is_here
        };
        self.0.iter().position(|node| node.as_ref().is_some_and(is_leader)).unwrap()
    }
}

impl Index<usize> for TestCluster {
    type Output = TestBroker;

    fn index(&self, index: usize) -> &TestBroker {
        self.0[index].as_ref().unwrap()
    }
}

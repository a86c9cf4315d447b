//! Tests of multi-node clusters.

mod bootstrap;
mod failures;
mod membership;
mod operators;
mod queues;
mod sessions;
mod waiting;

use crate::harness::amqp::{AmqpClient, persistent_properties};
use crate::harness::cluster::{SECRET, TestCluster};
use crate::harness::http::HttpClient;
use crate::harness::{BrokerProcess, HasListeners, wait_until, with_timeout};

const IN_SERVICE_CHECK: &str = "health/checks/is-in-service";

async fn wait_until_in_service(node: &impl HasListeners) {
    let http = HttpClient::as_guest(node);
    wait_until("the node to be in service", async || {
        http.get_status("GET", IN_SERVICE_CHECK).await == 200
    })
    .await;
}

/// Starts two in-process nodes, and `n2` in a process that can be paused.
async fn start_with_pausable_node() -> (TestCluster, BrokerProcess) {
    let cluster = TestCluster::start(2).await;
    let seed_address = cluster[0].server.cluster_address().unwrap();
    let flags = ["--node-name", "n2", "--cluster", "127.0.0.1:0", "--join", seed_address];
    let pausable_node =
        BrokerProcess::start_with_env(&flags, &[("TRIVIUM_CLUSTER_SECRET", SECRET)]);
    wait_until_balanced_on_three_nodes(&cluster).await;
    (cluster, pausable_node)
}

async fn wait_until_balanced_on_three_nodes(cluster: &TestCluster) {
    wait_until("the third node's replicas and leaderships", async || {
        let groups = cluster[0].get_cluster_status().groups;
        groups.iter().all(|group| group.replicas.len() == 3 && !group.is_moving)
            && groups.iter().skip(1).filter(|group| group.leader.as_deref() == Some("n2")).count()
                == 8
    })
    .await;
}

fn build_numbered_bodies(range: std::ops::Range<u32>) -> Vec<String> {
    range.map(|number| number.to_string()).collect()
}

/// Publishes persistent messages to `queue` without waiting in between, then waits for all
/// confirms.
async fn publish_batch(amqp: &AmqpClient, queue: &str, bodies: &[String]) {
    let mut confirms = Vec::new();
    for body in bodies.iter().map(String::as_bytes) {
        let publish = amqp.basic_publish(
            "".into(),
            queue.into(),
            Default::default(),
            body,
            persistent_properties(),
        );
        confirms.push(publish.await.unwrap());
    }
    for confirm in confirms {
        assert!(with_timeout("a confirm", confirm).await.unwrap().is_ack());
    }
}

//! An import or a vhost deletion is atomic.

use crate::harness::amqp::*;
use crate::harness::cluster::TestCluster;
use crate::harness::http::*;
use crate::harness::{BrokerProcess, HasListeners, wait_until};

/// Large enough that a change spans many log sync intervals.
const QUEUE_COUNT: usize = 5000;

/// Builds definitions of the vhost `shop`, with a user and `queue_count` bound queues.
fn build_definitions(queue_count: usize) -> Json {
    let names = || (0..queue_count).map(|index| format!("q{index}"));
    let binding = |name| {
        json!({
            "vhost": "shop", "source": "amq.direct", "destination": name,
            "destination_type": "queue", "routing_key": name,
        })
    };
    json!({
        "vhosts": [{"name": "shop"}],
        "users": [{"name": "ann", "password": "secret", "tags": ""}],
        "permissions": [{"user": "ann", "vhost": "shop", "configure": ".*", "write": ".*", "read": ".*"}],
        "queues": Json::from_iter(names().map(|name| json!({"vhost": "shop", "name": name, "durable": true}))),
        "bindings": Json::from_iter(names().map(binding)),
    })
}

/// Counts the queues, bindings and permissions in `shop`, if it exists.
async fn count_definitions(broker: &impl HasListeners) -> Option<[usize; 3]> {
    let export = HttpClient::as_guest(broker).get("definitions").await;
    let count = |list: &str, field: &str| {
        export[list].as_array().unwrap().iter().filter(|item| item[field] == "shop").count()
    };
    (count("vhosts", "name") == 1)
        .then(|| ["queues", "bindings", "permissions"].map(|list| count(list, "vhost")))
}

/// Sends a request, and kills and restarts the broker once `GET path` returns `status`.
async fn crash_during(
    process: &mut BrokerProcess,
    (method, request_path, body): (&'static str, &'static str, Json),
    (path, status): (&str, u16),
) {
    let (http, requester) = (HttpClient::as_guest(process), HttpClient::as_guest(process));
    let request =
        tokio::spawn(async move { requester.try_request(method, request_path, body).await });
    wait_until("the change's first effects", async || http.get_status("GET", path).await == status)
        .await;
    process.crash_and_restart();
    request.await.unwrap();
}

#[tokio::test]
async fn a_crash_during_an_import_keeps_all_of_it_or_none() {
    let mut process = BrokerProcess::start(&[]);
    let request = ("POST", "definitions", build_definitions(QUEUE_COUNT));
    crash_during(&mut process, request, ("queues/shop/q1000", 200)).await;
    let counts = count_definitions(&process).await;
    assert!(counts.is_none_or(|counts| counts == [QUEUE_COUNT, QUEUE_COUNT, 1]), "{counts:?}");
}

#[tokio::test]
async fn a_crash_during_a_vhost_deletion_keeps_all_of_it_or_none() {
    let mut process = BrokerProcess::start(&[]);
    HttpClient::as_guest(&process).post("definitions", build_definitions(QUEUE_COUNT)).await;
    let request = ("DELETE", "vhosts/shop", Json::Null);
    crash_during(&mut process, request, ("queues/shop/q1000", 404)).await;
    let counts = count_definitions(&process).await;
    assert!(counts.is_none_or(|counts| counts == [QUEUE_COUNT, QUEUE_COUNT, 1]), "{counts:?}");
}

#[tokio::test]
async fn a_lower_priority_policy_of_an_import_never_takes_effect() {
    let (broker, amqp) = start_with_queue(table! {}).await;
    amqp.publish_to_queue("q", &["a", "b", "c"]).await;
    let policy = |name: &str, priority: i64, max_length: u64| {
        json!({
            "vhost": "/", "name": name, "pattern": "q", "priority": priority,
            "definition": {"max-length": max_length},
        })
    };
    let policies = [policy("low", 0, 1), policy("high", 1, 100)];
    HttpClient::as_guest(&broker).post("definitions", json!({"policies": policies})).await;
    assert_eq!(amqp.drain_queue("q").await, ["a", "b", "c"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_import_reaches_every_node_of_a_cluster() {
    let cluster = TestCluster::start(3).await;
    let mut definitions = build_definitions(100);
    let transient = json!({"vhost": "/", "name": "transient", "durable": false});
    definitions["queues"].as_array_mut().unwrap().push(transient);
    HttpClient::as_guest(&cluster[1]).post("definitions", definitions).await;
    for node in cluster.running_nodes() {
        assert_eq!(count_definitions(node).await, Some([100, 100, 1]));
    }
    assert_eq!(cluster.find_queue_leader("transient"), 1);
    let ann = AmqpClient::log_in(&cluster[2], "ann", "secret", "shop").await.unwrap();
    ann.publish("amq.direct", "q99", "routed", persistent_properties()).await;
    assert_eq!(ann.drain_queue("q99").await, ["routed"]);
}

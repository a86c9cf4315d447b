//! Routes and fields that tools written for RabbitMQ rely on.

use lapin::protocol::{AMQPClass, connection};
use lapin::types::AMQPValue;

use super::start_broker;
use crate::harness::amqp::*;
use crate::harness::cluster::TestCluster;
use crate::harness::http::*;
use crate::harness::raw_amqp::RawAmqpClient;
use crate::harness::wait_until;

#[tokio::test]
async fn a_binding_is_deleted_however_its_key_is_encoded() {
    const PATH: &str = "bindings/%2F/e/amq.topic/q/q";
    let (_broker, http) = start_broker().await;
    http.put("queues/%2F/q", Json::Null).await;
    for key in ["orders.#", "a.*", "a/b", "a:b", "a b", "a+b", "a~b", "100%", "%41", "é"] {
        for is_encoded_twice in [false, true] {
            http.post(PATH, json!({"routing_key": key})).await;
            let listed = http.get(PATH).await[0]["properties_key"].clone();
            let given = if is_encoded_twice { listed.as_str().unwrap() } else { key };
            let path = format!("{PATH}/{}", encode_path_segment(given));
            assert_eq!(http.get(&path).await["routing_key"], key);
            assert_eq!(http.get_status("DELETE", &path).await, 204, "{path}");
            assert_eq!(http.get_status("DELETE", &path).await, 404, "{path}");
        }
    }
    http.post(PATH, json!({"routing_key": "a.#", "arguments": {"k": 1}})).await;
    assert_eq!(http.get_status("DELETE", &format!("{PATH}/a.%23")).await, 404);
    let listed = http.get(PATH).await[0]["properties_key"].clone();
    assert_eq!(
        http.get_status("DELETE", &format!("{PATH}/{}", listed.as_str().unwrap())).await,
        204
    );
    assert_eq!(http.get("bindings/%2F/e/missing/q/q").await, json!([]));
}

#[tokio::test]
async fn a_missing_object_has_the_standard_reason() {
    let (_broker, http) = start_broker().await;
    for path in ["queues/%2F/é", "exchanges/%2F/x", "users/u", "vhosts/v", "policies/v/p"] {
        for method in ["GET", "DELETE"] {
            let response = http.request(method, &path.replace('é', "%C3%A9"), Json::Null).await;
            let expected = json!({"error": "Object Not Found", "reason": "Not Found"});
            assert_eq!((response.status, response.json()), (404, expected), "{method} {path}");
            assert!(response.header("x-trivium-detail").unwrap().starts_with("no%20"));
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn every_node_reports_a_queue_head_timestamp_and_consumer_utilisation() {
    let cluster = TestCluster::start(2).await;
    let amqp = AmqpClient::connect(&cluster[0]).await;
    amqp.declare_queue("q", table! {}).await;
    let wait_for_fields = async |timestamp: Option<u64>, utilisation: f64| {
        let expected =
            json!({"head_message_timestamp": timestamp, "consumer_utilisation": utilisation});
        for http in cluster.running_nodes().map(HttpClient::as_guest) {
            let path = "queues?columns=head_message_timestamp,consumer_utilisation";
            wait_until(&expected.to_string(), async || http.get(path).await[0] == expected).await;
        }
    };
    wait_for_fields(None, 0.0).await;
    for timestamp in [100, 200] {
        amqp.publish("", "q", "m", persistent_properties().with_timestamp(timestamp)).await;
    }
    wait_for_fields(Some(100), 0.0).await;
    let mut consumer = amqp.consume("q", 1).await;
    for timestamp in [100, 200] {
        let delivery = receive_delivery(&mut consumer).await;
        wait_for_fields(Some(timestamp), 0.0).await;
        ack(&delivery).await;
    }
    wait_for_fields(None, 1.0).await;
}

#[tokio::test]
async fn a_head_timestamp_is_read_from_disk_after_a_restart() {
    let (broker, amqp) = start_with_queue(table! {}).await;
    amqp.publish("", "q", "m", persistent_properties().with_timestamp(100)).await;
    let broker = broker.restart().await;
    assert_eq!(
        HttpClient::as_guest(&broker).get("queues/%2F/q").await["head_message_timestamp"],
        100
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn the_memory_breakdown_is_that_of_the_named_node() {
    let cluster = TestCluster::start(2).await;
    let (amqp, http) = (AmqpClient::connect(&cluster[0]).await, HttpClient::as_guest(&cluster[1]));
    amqp.queue_declare("q".into(), Default::default(), table! {}).await.unwrap();
    amqp.publish_to_queue("q", &[&"m".repeat(100_000)]).await;
    let memory = http.get("nodes/n0/memory").await["memory"].take();
    let categories = memory.as_object().unwrap().values().filter_map(Json::as_u64);
    assert_eq!(memory["total"]["rss"], categories.sum::<u64>());
    assert!(memory["queue_procs"].as_u64() >= Some(100_000), "{memory}");
    assert_eq!(http.get("nodes/n1?memory=true").await["memory"]["queue_procs"], 0);
    assert_json_contains(
        &http.get("nodes/n0/memory/relative").await,
        json!({"memory": {"total": 100, "queue_procs": 1}}),
    );
    assert_eq!(http.get_status("GET", "nodes/n2/memory").await, 404);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_queue_without_a_leader_fails_its_health_check() {
    const CHECK: &str = "health/checks/quorum-queues-without-elected-leaders";
    let mut cluster = TestCluster::start(2).await;
    let http = HttpClient::as_guest(&cluster[0]);
    http.put("queues/%2F/q", json!({"durable": true, "arguments": {"x-queue-type": "quorum"}}))
        .await;
    let replicas = http.get("queues/quorum/%2F/q/status").await;
    let leader =
        replicas.as_array().unwrap().iter().find(|replica| replica["Raft State"] == "leader");
    assert_eq!(leader.unwrap()["Node Name"], format!("n{}", cluster.find_queue_leader("q")));
    assert_eq!(http.get_status("GET", &format!("{CHECK}/all-vhosts/")).await, 200);
    assert_eq!(http.get_status("GET", "healthchecks/node/n1").await, 200);

    drop(cluster.take_node(1));
    let path = format!("{CHECK}/vhost/%2F/pattern/%5Eq");
    wait_until("the check to fail", async || http.get_status("GET", &path).await == 503).await;
    assert_eq!(http.get_status("GET", &format!("{CHECK}/all-vhosts/pattern/other")).await, 200);
}

#[tokio::test]
async fn operator_policies_and_vhost_limits_are_parameters() {
    const LIMITS: &str = "parameters/vhost-limits/%2F/limits";
    const POLICY: &str = "parameters/operator_policy/%2F/p";
    let (_broker, http) = start_broker().await;
    let policy = json!({"value": {"pattern": "", "definition": {"max-length": 1}}});
    let policymaker = http.add_user("u", "policymaker", Some(".*")).await;
    assert_eq!(policymaker.request("PUT", POLICY, policy.clone()).await.status, 401);
    assert_eq!(http.put(POLICY, policy.clone()).await, 201);
    assert_json_contains(&http.get("operator-policies/%2F/p").await, policy["value"].clone());
    assert_eq!(http.put(LIMITS, json!({"value": {"max-queues": 1}})).await, 201);
    assert_eq!(http.put(LIMITS, json!({"value": {"max-connections": 2}})).await, 204);
    assert_eq!(http.get(LIMITS).await["value"], json!({"max-connections": 2}));
    assert_eq!(http.get_field_values("parameters", "name").await, json!(["limits", "p"]));
    assert_eq!(http.get("all-configuration").await, http.get("definitions").await);
    for path in [LIMITS, POLICY] {
        assert_eq!(policymaker.get_status("DELETE", path).await, 401);
        assert_eq!(
            [http.get_status("DELETE", path).await, http.get_status("GET", path).await],
            [204, 404]
        );
    }
}

#[tokio::test]
async fn the_overview_has_cluster_tags_and_contexts_and_a_password_can_be_hashed() {
    let (_broker, http) = start_broker().await;
    http.put("global-parameters/cluster_tags", json!({"value": {"region": "east"}})).await;
    let overview = http.get("overview").await;
    assert_eq!(overview["cluster_tags"], json!({"region": "east"}));
    assert!(
        collect_field(&overview["contexts"], "description")
            .as_array()
            .unwrap()
            .contains(&json!("http"))
    );
    let hash = http.get("auth/hash_password/secret").await["ok"].take();
    http.put("users/u", json!({"password_hash": hash, "tags": "management"})).await;
    assert_eq!(http.as_user("u", "secret").get_status("GET", "whoami").await, 200);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_amqp_handshake_has_the_cluster_name() {
    let cluster = TestCluster::start(2).await;
    let assert_name = async |expected: &str| {
        for node in cluster.running_nodes() {
            let mut raw_client = RawAmqpClient::connect(node).await;
            raw_client.write(b"AMQP\0\0\x09\x01").await;
            let (_, AMQPClass::Connection(connection::AMQPMethod::Start(start))) =
                raw_client.read_method().await
            else {
                panic!("expected connection.start");
            };
            assert_eq!(
                start.server_properties.inner()["cluster_name"],
                AMQPValue::LongString(expected.into())
            );
            assert_eq!(HttpClient::as_guest(node).get("cluster-name").await["name"], expected);
        }
    };
    assert_name("n0").await;
    HttpClient::as_guest(&cluster[1]).put("cluster-name", json!({"name": "production"})).await;
    assert_name("production").await;
}

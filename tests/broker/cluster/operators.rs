//! The HTTP API, metrics, tracing and `trivium ctl` cover the whole cluster through any node.

use lapin::options::QueueDeclareOptions;
use tokio::task::spawn_blocking;
use trivium::Listener;

use crate::harness::amqp::*;
use crate::harness::cluster::TestCluster;
use crate::harness::http::*;
use crate::harness::mqtt::{AtLeastOnce, MqttClient, clean_session, persistent_session};
use crate::harness::{BrokerProcess, HasListeners, TestBroker, wait_until};

const MISSING_NODES_HEADER: &str = "x-trivium-missing-nodes";

/// Runs `trivium ctl` against `node`. Returns stdout, or the exit code and stderr on failure.
async fn run_ctl(node: &TestBroker, line: &str) -> Result<String, (i32, String)> {
    let (mut command, url) =
        (BrokerProcess::new_command(), format!("http://{}", node.address(Listener::Http)));
    command.args(["ctl", "-s", "--url", &url, "--user", "guest", "--password", "guest"]);
    command.args(line.split(' '));
    let output = spawn_blocking(move || command.output().unwrap()).await.unwrap();
    match output.status.code().unwrap() {
        0 => Ok(String::from_utf8(output.stdout).unwrap()),
        code => Err((code, String::from_utf8(output.stderr).unwrap())),
    }
}

async fn get_cluster_status(node: &TestBroker) -> Json {
    serde_json::from_str(&run_ctl(node, "cluster_status --formatter json").await.unwrap()).unwrap()
}

async fn get_metric(node: &TestBroker, page: &str, name: &str) -> Option<u64> {
    let text = HttpClient::as_guest(node).request("GET", page, Json::Null).await.text;
    text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok())
}

async fn get_health_status(node: &TestBroker, name: &str) -> u16 {
    HttpClient::as_guest(node).get_status("GET", &format!("health/checks/{name}")).await
}

#[tokio::test(flavor = "multi_thread")]
async fn a_node_is_drained_revived_and_forgotten() {
    let mut cluster = TestCluster::start(3).await;
    let amqp = AmqpClient::connect(&cluster[0]).await;
    amqp.declare_queue("q", table! {}).await;
    amqp.publish_to_queue("q", &["kept"]).await;
    run_ctl(&cluster[0], "await_online_nodes 3").await.unwrap();
    let (code, error) = run_ctl(&cluster[0], "await_online_nodes 4 -t 1").await.unwrap_err();
    assert!(code == 75 && error.contains("3 of 4 nodes"), "{error}");
    let member = json!({"role": "member", "running": true, "shards_led": 8, "shards_held": 24});
    assert_json_contains(
        &get_cluster_status(&cluster[1]).await,
        json!({
            "cluster_name": "n0", "running_nodes": ["n0", "n1", "n2"], "has_majority": true,
            "nodes": [member, member, member], "leaderless": [], "moving": [],
        }),
    );

    run_ctl(&cluster[0], "drain n2").await.unwrap();
    let http = HttpClient::as_guest(&cluster[0]);
    let drained = json!({"being_drained": true, "running": true, "shards_held": 0});
    assert_json_contains(&http.get("nodes/n2").await, drained);
    assert_eq!(get_health_status(&cluster[0], "node-is-quorum-critical").await, 503);
    assert_eq!(get_health_status(&cluster[2], "is-in-service").await, 503);
    assert_eq!(get_health_status(&cluster[2], "virtual-hosts").await, 200);
    let (_, error) = run_ctl(&cluster[0], "drain n1").await.unwrap_err();
    assert!(error.contains("force the drain"), "{error}");
    run_ctl(&cluster[0], "revive n2").await.unwrap();
    cluster.wait_until_stable().await;
    assert_json_contains(&http.get("nodes/n2").await, member);
    wait_until("the node not to be quorum-critical", async || {
        get_health_status(&cluster[0], "node-is-quorum-critical").await == 200
    })
    .await;

    assert_eq!(run_ctl(&cluster[0], "drain n9").await.unwrap_err().0, 65);
    assert_eq!(run_ctl(&cluster[0], "forget_cluster_node n0").await.unwrap_err().0, 64);
    drop(cluster.take_node(2));
    run_ctl(&cluster[0], "forget_cluster_node n2").await.unwrap();
    assert_eq!(http.get_field_values("nodes", "name").await, json!(["n0", "n1"]));
    cluster.wait_until_stable().await;
    assert_eq!(run_ctl(&cluster[1], "list_queues").await.unwrap(), "q\t1\n");
}

#[tokio::test(flavor = "multi_thread")]
async fn every_node_reports_the_same_statistics_and_counts_each_message_once() {
    let cluster = TestCluster::start(3).await;
    let (first, last) =
        (AmqpClient::connect(&cluster[0]).await, AmqpClient::connect(&cluster[2]).await);
    first.declare_queue("q", table! {}).await;
    first.publish_to_queue("q", &["a", "b"]).await;
    last.publish_to_queue("q", &["c"]).await;
    let exclusive = QueueDeclareOptions { exclusive: true, ..Default::default() };
    last.queue_declare("own".into(), exclusive, table! {}).await.unwrap();
    first.publish_to_queue("own", &["d"]).await;
    let mut consumer = last.consume("q", 1).await;
    receive_delivery(&mut consumer).await;

    let (leader, all_nodes) =
        (format!("n{}", cluster.find_queue_leader("q")), json!(["n0", "n1", "n2"]));
    let (mut ready, mut queues, mut listed) = (0, 0, Vec::new());
    for node in cluster.running_nodes() {
        let http = HttpClient::as_guest(node);
        assert_json_contains(
            &http.get("queues?sort=messages&sort_reverse=true").await,
            json!([
                {"name": "q", "messages_ready": 2, "messages_unacknowledged": 1, "consumers": 1,
                    "node": leader, "leader": leader, "members": all_nodes, "online": all_nodes},
                {"name": "own", "messages": 1, "node": "n2", "leader": null,
                    "owner_pid_details": {"peer_host": "127.0.0.1"}},
            ]),
        );
        let consumers = json!({"consumer_details": [{"channel_details": {"node": "n2"}}]});
        assert_json_contains(&http.get("queues/%2F/q").await, consumers);
        assert_json_contains(
            &http.get("overview").await,
            json!({
                "object_totals": {"connections": 2, "queues": 2, "consumers": 1},
                "queue_totals": {"messages": 4}, "message_stats": {"publish": 4, "deliver": 1},
            }),
        );
        assert_eq!(http.get("vhosts/%2F").await["messages"], 4);
        let exchange = http.get("exchanges/%2F/amq.default").await;
        assert_eq!(exchange["message_stats"]["publish_in"], 4);
        ready += get_metric(node, "/metrics", "rabbitmq_queue_messages_ready").await.unwrap();
        queues += get_metric(node, "/metrics", "rabbitmq_queues").await.unwrap();
        let queue_metric = r#"rabbitmq_queue_messages{vhost="/",queue="q"}"#;
        listed.extend(get_metric(node, "/metrics/per-object", queue_metric).await);
        assert_eq!(get_metric(node, "/metrics", "trivium_cluster_shards_led").await, Some(8));
    }
    assert_eq!((ready, queues, listed), (3, 2, vec![3]));

    MqttClient::connect_and_subscribe(&cluster[0], persistent_session("d"), "t", AtLeastOnce)
        .await
        .disconnect()
        .await;
    first.publish("amq.topic", "t", "e", persistent_properties()).await;
    for node in cluster.running_nodes() {
        assert_eq!(
            HttpClient::as_guest(node).get_field_values("mqtt/sessions", "messages").await,
            json!([1])
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_connections_of_all_nodes_are_one_list() {
    let cluster = TestCluster::start(3).await;
    let mut devices = Vec::new();
    for number in 0..7 {
        devices.push(
            MqttClient::connect(&cluster[number % 3], clean_session(&format!("d{number}"))).await,
        );
    }
    let http = HttpClient::as_guest(&cluster[1]);
    let sorted = "connections?sort=client_id&sort_reverse=true&columns=client_id,node,name";
    let nodes = json!(["n0", "n2", "n1", "n0", "n2", "n1", "n0"]);
    assert_eq!(http.get_field_values(sorted, "node").await, nodes);
    let page = http.get(&format!("{sorted}&page=2&page_size=3")).await;
    assert_json_contains(&page, json!({"page_count": 3, "total_count": 7, "item_count": 3}));
    assert_eq!(collect_field(&page, "client_id"), json!(["d3", "d2", "d1"]));
    assert_eq!(http.get_status("GET", &format!("{sorted}&page=4&page_size=3")).await, 400);

    // The remote node applies the permissions of the requesting user.
    let path =
        format!("connections/{}", encode_path_segment(page["items"][0]["name"].as_str().unwrap()));
    let member = http.add_user("member", "management", Some(".*")).await;
    let monitor = http.add_user("monitor", "monitoring", None).await;
    assert_eq!(member.get("connections").await, json!([]));
    assert_eq!(member.get_status("DELETE", &path).await, 404);
    assert_eq!(monitor.get(&path).await["client_id"], "d3");
    assert_eq!(monitor.get_status("DELETE", &path).await, 401);
    http.delete(&path).await;
    devices[3].read_to_end().await;

    let amqp = AmqpClient::log_in(&cluster[2], "member", "member", "%2f").await.unwrap();
    amqp.declare_queue("q", table! {}).await;
    let _consumer = amqp.consume("q", 1).await;
    let channel = &member.get("channels").await[0];
    let name = |named: &Json| encode_path_segment(named["name"].as_str().unwrap());
    let consumers = json!({"node": "n2", "consumer_details": [{"queue": {"name": "q"}}]});
    assert_json_contains(&member.get(&format!("channels/{}", name(channel))).await, consumers);
    let channels_path = format!("connections/{}/channels", name(&channel["connection_details"]));
    assert_eq!(member.get_field_values(&channels_path, "number").await, json!([1]));
    assert_eq!(run_ctl(&cluster[0], "list_consumers queue_name node").await.unwrap(), "q\tn2\n");
    assert_eq!(monitor.get_status("DELETE", "connections/username/member").await, 401);
    http.delete("connections/username/member").await;
    wait_until("the connection to close", async || member.get("connections").await == json!([]))
        .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn messages_are_browsed_moved_and_released_through_any_node() {
    let cluster = TestCluster::start(3).await;
    let amqp = AmqpClient::connect(&cluster[0]).await;
    amqp.declare_queue("from", table! {}).await;
    amqp.declare_bound_queue("to", "amq.topic", "t").await;
    amqp.publish_to_queue("from", &["a", "b", "c"]).await;
    let later =
        json!({"mqtt_topic": "$delayed/900/t", "payload": "d", "properties": {"delivery_mode": 2}});
    HttpClient::as_guest(&cluster[0]).add_user("powerless", "management", Some("^$")).await;
    for (number, node) in cluster.running_nodes().enumerate() {
        let http = HttpClient::as_guest(node);
        let unprivileged = http.as_user("powerless", "powerless");
        assert_eq!(unprivileged.get_status("GET", "queues/%2F/from/messages").await, 401);
        let remaining = json!(["a", "b", "c"][number..]);
        assert_eq!(http.get_field_values("queues/%2F/from/messages", "payload").await, remaining);
        let one = json!({"destination": "to", "count": 1});
        assert_eq!(http.post("queues/%2F/from/move", one).await["moved"], 1);

        http.post("publish/%2F", later.clone()).await;
        assert_json_contains(
            &http.get("held").await,
            json!([{"exchange": "amq.topic", "messages": 1}]),
        );
        assert_eq!(http.get_field_values("held/%2F/amq.topic", "payload").await, json!(["d"]));
        assert_eq!(http.post("held/%2F/amq.topic/release", Json::Null).await["messages"], 1);
        wait_until("the release", async || http.get("held").await == json!([])).await;
    }
    assert_eq!(amqp.drain_queue("to").await, ["a", "d", "b", "d", "c", "d"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_trace_follows_a_message_from_node_to_node() {
    let mut cluster = TestCluster::start(3).await;
    let (publisher, reader) =
        (AmqpClient::connect(&cluster[0]).await, AmqpClient::connect(&cluster[2]).await);
    publisher.declare_queue("q", table! {}).await;
    let mut consumer = reader.consume("q", 1).await;
    let mut trace = HttpClient::as_guest(&cluster[1]).stream_lines("trace/%2F?queue=q").await;
    assert_eq!(trace.read_line().await.unwrap()["event"], "started");
    publisher.publish_to_queue("q", &["a"]).await;
    let published = trace.read_line().await.unwrap();
    assert_json_contains(&published, json!({"event": "published", "node": "n0", "queues": ["q"]}));
    let delivery = receive_delivery(&mut consumer).await;
    let step = |event| json!({"event": event, "node": "n2", "queue": "q", "trace_id": published["trace_id"]});
    assert_json_contains(&trace.read_line().await.unwrap(), step("delivered"));
    ack(&delivery).await;
    assert_json_contains(&trace.read_line().await.unwrap(), step("acked"));

    let stopped = cluster.take_node(0).stop().await;
    assert_eq!(trace.read_line().await.unwrap(), json!({"event": "missing", "nodes": ["n0"]}));
    cluster.restore_node(0, stopped.start().await);
    assert_eq!(trace.read_line().await.unwrap(), json!({"event": "missing", "nodes": []}));
}

#[tokio::test(flavor = "multi_thread")]
async fn alarms_and_lost_nodes_are_reported() {
    let mut cluster = TestCluster::start(3).await;
    let http = HttpClient::as_guest(&cluster[0]);
    http.put("queues/%2F/q", json!({"durable": true})).await;
    http.put("nodes/n2/limits", json!({"memory_bytes": 1})).await;
    wait_until("the alarm is on", async || get_health_status(&cluster[0], "alarms").await == 503)
        .await;
    assert_eq!(get_health_status(&cluster[0], "local-alarms").await, 200);
    assert_eq!(http.get("overview").await["alarms"], json!([{"node": "n2", "resource": "memory"}]));
    let publish_is_blocked_as = async |reason| {
        let message = json!({"routing_key": "q", "payload": ""});
        let response = http.request("POST", "exchanges/%2F/amq.default/publish", message).await;
        response.status == 503 && response.text.contains(reason)
    };
    wait_until("publishers are blocked", async || publish_is_blocked_as("low on").await).await;

    drop(cluster.take_node(2));
    let is_down = async || cluster[0].get_cluster_status().nodes.iter().any(|node| node.is_down);
    let status = http.get_status("GET", "connections").await;
    assert!(status == 503 || is_down().await, "a list without the node's connections has {status}");
    wait_until("the node to be marked down", is_down).await;
    cluster.wait_until_stable().await;
    for path in ["overview", "queues", "connections?page=1", "exchanges", "nodes"] {
        let response = http.request("GET", path, Json::Null).await;
        assert_eq!(
            (response.status, response.header(MISSING_NODES_HEADER)),
            (200, Some("n2")),
            "{path}"
        );
    }
    assert_eq!(http.get_field_values("nodes", "running").await, json!([true, true, false]));
    assert_json_contains(
        &http.get("queues/%2F/q").await,
        json!({"state": "running", "online": ["n0", "n1"]}),
    );
    assert_eq!(get_health_status(&cluster[0], "is-in-service").await, 200);
    assert_eq!(get_health_status(&cluster[0], "node-is-quorum-critical").await, 503);
    assert_eq!(get_metric(&cluster[0], "/metrics", "trivium_cluster_nodes_up").await, Some(2));

    drop(cluster.take_node(1));
    wait_until("the node to lose its majority", async || {
        get_health_status(&cluster[0], "is-in-service").await == 503
    })
    .await;
    let response = http.request("GET", "health/checks/ready-to-serve-clients", Json::Null).await;
    assert!(response.status == 503 && response.text.contains("majority"), "{response:?}");
    let status = get_cluster_status(&cluster[0]).await;
    assert_json_contains(&status, json!({"has_majority": false, "running_nodes": ["n0"]}));
    assert_eq!(get_metric(&cluster[0], "/metrics", "trivium_cluster_has_majority").await, Some(0));
    assert_eq!(http.get_status("PUT", "vhosts/v").await, 503);
    for path in [
        "mqtt/sessions",
        "mqtt/sessions/%2F/device",
        "connections/unknown",
        "connections",
        "channels?page=1",
        "consumers",
    ] {
        assert_eq!(http.get_status("GET", path).await, 503, "{path}");
    }
    assert!(publish_is_blocked_as("cut off").await);
    wait_until("the queue is down", async || http.get("queues/%2F/q").await["state"] == "down")
        .await;
    assert_eq!(http.get_status("GET", "queues/%2F/q/messages").await, 503);
}

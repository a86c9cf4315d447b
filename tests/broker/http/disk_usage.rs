//! The report of what occupies the disk.

use super::start_broker;
use crate::harness::amqp::*;
use crate::harness::http::*;
use crate::harness::mqtt::{
    AtLeastOnce, MqttClient, build_publish, build_retained, persistent_session,
};
use crate::harness::{BrokerProcess, HasListeners, wait_until};

/// Leaves a session without a connection, with one message of `body_bytes`.
async fn create_offline_session(
    broker: &impl HasListeners,
    http: &HttpClient,
    client_id: &str,
    body_bytes: usize,
) {
    let session = persistent_session(client_id);
    MqttClient::connect_and_subscribe(broker, session, client_id, AtLeastOnce)
        .await
        .disconnect()
        .await;
    let path = format!("mqtt/sessions/%2F/{client_id}");
    wait_until("the session is offline", async || http.get(&path).await["connected"] == false)
        .await;
    let mut publisher = MqttClient::connect_anonymous(broker).await;
    publisher.publish(build_publish(client_id, vec![0; body_bytes], AtLeastOnce)).await;
}

#[tokio::test]
async fn the_report_lists_every_kind_of_owner_by_size() {
    let (broker, http) = start_broker().await;
    create_offline_session(&broker, &http, "abandoned", 5000).await;
    let amqp = AmqpClient::connect(&broker).await;
    amqp.declare_queue("q", table! {}).await;
    amqp.publish_to_queue("q", &[&"x".repeat(2000), &"x".repeat(2000)]).await;
    let _consumer = amqp.consume("q", 1).await;
    let mut device = MqttClient::connect_and_subscribe(
        &broker,
        persistent_session("online"),
        "own",
        AtLeastOnce,
    )
    .await;
    device.publish(build_publish("$delayed/3600/later", [0; 3000], AtLeastOnce)).await;
    device.publish(build_retained("state", &"x".repeat(2000), AtLeastOnce)).await;
    device.publish(build_publish("own", [0; 1000], AtLeastOnce)).await;

    let usage = http.get("disk-usage").await;
    let expected = json!({
        "largest": [
            {"kind": "offline_session", "vhost": "/", "name": "abandoned", "messages": 1, "bytes": 5000},
            {"kind": "queue", "name": "q", "messages": 2, "bytes": 4000},
            {"kind": "exchange", "name": "amq.topic", "messages": 1, "bytes": 3000},
            {"kind": "retained", "vhost": "/", "messages": 1},
            {"kind": "queue", "messages": 1, "bytes": 1000},
        ],
        "offline_sessions": {"count": 1, "messages": 1, "bytes": 5000, "partial": false},
    });
    assert_json_contains(&usage, expected);
    let get_bytes = |field: &str| usage["file_system"][field].as_u64().unwrap();
    assert!(get_bytes("data_directory_bytes") > get_bytes("reserve_bytes") + 10_000);
    assert!(
        get_bytes("data_directory_bytes") + get_bytes("other_files_bytes")
            <= get_bytes("total_bytes")
    );

    let node = http.get("overview").await["node"].take();
    let path = format!("nodes/{}/disk-usage", encode_path_segment(node.as_str().unwrap()));
    assert_eq!(http.get(&path).await["largest"], usage["largest"]);
    assert_eq!(http.get_status("GET", "nodes/unknown/disk-usage").await, 404);
}

#[tokio::test]
async fn the_session_totals_include_sessions_that_are_not_listed() {
    let (broker, http) = start_broker().await;
    for number in 1..=12 {
        create_offline_session(&broker, &http, &format!("device{number}"), number).await;
    }
    let usage = http.get("disk-usage").await;
    assert_eq!(collect_field(&usage["largest"], "bytes"), Json::from_iter((3..=12).rev()));
    assert_json_contains(&usage["offline_sessions"], json!({"count": 12, "bytes": 78}));
}

#[tokio::test]
async fn a_user_sees_only_the_usage_of_its_own_vhosts() {
    let (broker, http) = start_broker().await;
    create_offline_session(&broker, &http, "abandoned", 100).await;
    let outsider = http.add_user("outsider", "management", None).await;
    let no_sessions = json!({"count": 0, "messages": 0, "bytes": 0, "partial": false});
    assert_eq!(
        outsider.get("disk-usage").await,
        json!({"largest": [], "offline_sessions": no_sessions})
    );
    let usage = http.add_user("member", "management", Some(".*")).await.get("disk-usage").await;
    assert_eq!(collect_field(&usage["largest"], "name"), json!(["abandoned"]));
    assert_eq!(usage.get("file_system"), None);
}

#[tokio::test]
async fn a_disk_alarm_logs_an_offline_session() {
    let broker = BrokerProcess::start(&[]);
    let http = HttpClient::as_guest(&broker);
    create_offline_session(&broker, &http, "abandoned", 5000).await;
    let node = http.get("overview").await["node"].take();
    let path = format!("nodes/{}/limits", encode_path_segment(node.as_str().unwrap()));
    http.put(&path, json!({"disk_free_bytes": 1_u64 << 60})).await;
    let expected = r#"offline MQTT session "abandoned" in vhost "/" (1 messages, 5000 bytes)"#;
    wait_until("the session is logged", async || broker.read_log().contains(expected)).await;
}

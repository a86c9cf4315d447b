//! Queues, exchanges, bindings and vhosts.

use trivium::Listener;

use super::start_broker;
use crate::harness::amqp::*;
use crate::harness::http::*;
use crate::harness::stomp::StompClient;
use crate::harness::{BrokerProcess, wait_until};

#[tokio::test]
async fn a_queue_is_declared_counted_purged_and_deleted() {
    let (broker, http) = start_broker().await;
    let arguments = json!({"x-max-length": 9, "own": {"list": [1.5, null, "é", true]}});
    let queue = json!({"durable": "true", "arguments": arguments});
    assert_eq!(http.put("queues/%2F/q", queue.clone()).await, 201);
    assert_eq!(http.put("queues/%2F/q", queue).await, 204);
    assert!(
        http.expect_bad_request("PUT", "queues/%2F/q", json!({})).await.contains("inequivalent")
    );

    let amqp = AmqpClient::connect(&broker).await;
    amqp.publish_to_queue("q", &["a", "b", "c"]).await;
    let _unacked = amqp.get_message("q").await;
    let expected = json!({
        "name": "q", "vhost": "/", "type": "classic", "durable": true, "arguments": arguments,
        "messages": 3, "messages_ready": 2, "messages_unacknowledged": 1, "consumers": 0,
        "message_stats": {"publish": 3, "deliver_get": 1}, "effective_policy_definition": {},
    });
    assert_json_contains(&http.get("queues/%2F/q").await, expected);
    assert!(
        http.expect_bad_request("DELETE", "queues/%2F/q?if-empty=true", json!({}))
            .await
            .contains("empty")
    );
    http.delete("queues/%2F/q/contents").await;
    assert_eq!(amqp.get_ready_count("q").await, Some(0));
    http.delete("queues/%2F/q").await;
    assert_eq!(http.get_status("DELETE", "queues/%2F/q").await, 404);
    assert_eq!(http.get_status("PUT", "queues/%2F/amq.mine").await, 401);
}

#[tokio::test]
async fn exchange_type_defaults_to_direct_and_paths_name_the_default_exchange() {
    let (_broker, http) = start_broker().await;
    let name = "<b>/é ?#%+";
    let path = format!("exchanges/%2F/{}", encode_path_segment(name));
    assert_eq!([http.put(&path, Json::Null).await, http.put(&path, json!({})).await], [201, 204]);
    assert_json_contains(
        &http.get(&path).await,
        json!({"name": name, "type": "direct", "durable": false}),
    );
    assert_eq!(http.get("exchanges/%2F/amq.default/").await["name"], "");
    assert_eq!(http.get_status("DELETE", "exchanges/%2F/amq.default").await, 401);
    http.expect_bad_request("PUT", "exchanges/%2F/x", json!({"type": "nope"})).await;
    http.delete(&path).await;
    assert_eq!(http.request("GET", &path, Json::Null).await.json()["error"], "Object Not Found");
}

#[tokio::test]
async fn a_binding_is_accessible_at_its_location_header() {
    let (broker, http) = start_broker().await;
    let amqp = AmqpClient::connect(&broker).await;
    amqp.declare_queue("q", table! {}).await;
    let mut locations = Vec::new();
    for binding in [
        json!({"routing_key": ""}),
        json!({"routing_key": "a b/~.#"}),
        json!({"routing_key": "k", "arguments": {"z": 1, "a": 2}}),
    ] {
        let response = http.request("POST", "bindings/%2F/e/amq.topic/q/q", binding.clone()).await;
        let location =
            format!("bindings/%2F/e/amq.topic/q/{}", response.header("location").unwrap());
        assert_json_contains(&http.get(&location).await, binding);
        locations.push(location);
    }
    let keys = http.get_field_values("queues/%2F/q/bindings", "properties_key").await;
    assert_eq!(keys.as_array().unwrap()[..3], ["q", "~", "a+b%2F%7E.%23"]);
    amqp.publish("amq.topic", "k", "x", persistent_properties()).await;
    assert_eq!(amqp.get_ready_count("q").await, Some(1));
    for location in locations {
        http.delete(&location).await;
        assert_eq!(http.get_status("DELETE", &location).await, 404);
    }
    http.post("bindings/%2F/e/amq.direct/e/amq.fanout", json!({})).await;
    assert_eq!(
        http.get_field_values("bindings", "destination_type").await,
        json!(["queue", "exchange"])
    );
    let sources =
        http.get_field_values("exchanges/%2F/amq.fanout/bindings/destination", "source").await;
    assert_eq!(sources, json!(["amq.direct"]));
    let implicit =
        http.get_field_values("exchanges/%2F/amq.default/bindings/source", "routing_key").await;
    assert_eq!(implicit, json!(["q"]));
}

#[tokio::test]
async fn deleting_a_vhost_removes_its_connections_contents_and_permissions() {
    let (broker, http) = start_broker().await;
    http.put("vhosts/v", json!({"description": "d", "tags": "a, b"})).await;
    assert_eq!(http.put("vhosts/v", json!({"default_queue_type": "quorum"})).await, 204);
    assert_json_contains(
        &http.get("vhosts/v").await,
        json!({"description": "d", "tags": ["a", "b"]}),
    );
    http.put("queues/v/q", json!({"durable": true})).await;
    assert_eq!(http.get("queues/v/q").await["type"], "quorum");
    http.put("policies/v/p", json!({"pattern": "", "definition": {"max-length": 1}})).await;
    let mut stomp = StompClient::open(&broker, Listener::Stomp).await;
    stomp.send_connect("accept-version:1.2\nhost:v").await;
    assert_eq!(
        http.get_field_values("vhosts/v/connections", "protocol").await,
        json!(["STOMP 1-2"])
    );

    http.delete("vhosts/v").await;
    stomp.read_error().await;
    wait_until("the connection to close", async || http.get("connections").await == json!([]))
        .await;
    assert_eq!(http.get_field_values("permissions", "vhost").await, json!(["/"]));
    let broker = broker.restart().await;
    let http = HttpClient::as_guest(&broker);
    assert_eq!(http.put("vhosts/v", Json::Null).await, 201);
    assert_eq!([http.get("queues/v").await, http.get("policies/v").await], [json!([]), json!([])]);
}

#[tokio::test]
async fn a_change_is_durable_before_its_response() {
    let mut broker = BrokerProcess::start(&[]);
    let http = HttpClient::as_guest(&broker);
    http.put("vhosts/v", Json::Null).await;
    http.put("queues/v/q", json!({"durable": true})).await;
    let message = json!({"routing_key": "q", "payload": "x", "properties": {"delivery_mode": 2}});
    http.post("exchanges/v/amq.default/publish", message).await;
    broker.crash_and_restart();
    assert_eq!(HttpClient::as_guest(&broker).get("queues/v/q").await["messages"], 1);
}

#[tokio::test]
async fn an_invalid_body_is_rejected_with_the_error_location() {
    let (_broker, http) = start_broker().await;
    let deep = format!(r#"{{"arguments":{}1{}}}"#, r#"{"a":"#.repeat(80), "}".repeat(80));
    let long = format!(r#"{{"arguments":{{"{}":1}}}}"#, "n".repeat(256));
    for (body, reason) in [
        ("[]", "expected a JSON object"),
        ("{\n\"durable\": 3}", "durable: expected true or false at line 2"),
        (r#"{"arguments": {"a": 18446744073709551615}}"#, "arguments.a: invalid value"),
        (r#"{"arguments": {"x-max-length": "3"}}"#, "expected an integer"),
        ("{} {}", "trailing characters"),
        (&deep, "arguments: expected an object"),
        (&long, "up to 255 bytes"),
    ] {
        let response = http.request_raw("PUT", "queues/%2F/q", body.into()).await;
        assert!(response.status == 400 && response.text.contains(reason), "{response:?}");
    }
    assert_eq!(http.get_status("PUT", "queues/%2F/%FF").await, 400);
    assert_eq!(http.get("queues").await, json!([]));
}

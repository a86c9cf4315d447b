//! Topic permissions apply on indirect routes, and do not affect other clients.

use lapin::options::BasicGetOptions;

use super::messages::{NO_SECRETS, bind_exchange, publish_keys, start_with_ann, try_publish};
use super::*;
use crate::harness::amqp::{ack, get_body_text, persistent_properties, receive_delivery, table};
use crate::harness::http::{HttpClient, json};
use crate::harness::wait_until;

#[tokio::test]
async fn a_publish_is_refused_if_it_could_be_dead_lettered_with_a_forbidden_key() {
    let (broker, guest) = start_with_ann([NO_SECRETS, ".*"]).await;
    guest.declare_queue("last", table! { "x-dead-letter-exchange" => "amq.topic" }).await;
    guest.bind_queue("last", "amq.fanout", "", table! {}).await;
    guest.declare_queue("first", table! { "x-dead-letter-exchange" => "amq.fanout" }).await;
    guest.bind_queue("first", "amq.headers", "", table! {}).await;
    let ann = connect_amqp(&broker, "ann").await;
    for exchange in ["amq.fanout", "amq.headers"] {
        assert!(
            !try_publish(&ann, exchange, "secret.forged", persistent_properties()).await,
            "{exchange}"
        );
        assert!(try_publish(&ann, exchange, "public", persistent_properties()).await, "{exchange}");
    }
}

#[tokio::test]
async fn a_policymaker_with_write_patterns_cannot_route_messages_by_policy() {
    let (broker, _guest) = start_with_ann([NO_SECRETS, ".*"]).await;
    let http = HttpClient::as_guest(&broker);
    let policymaker = http.add_user("lee", "policymaker", Some(".*")).await;
    set_topic_permissions(&broker, "lee", [NO_SECRETS, ".*"]);
    for (key, value, expected) in [
        ("dead-letter-routing-key", json!("secret.forged"), 401),
        ("dead-letter-exchange", json!("amq.fanout"), 401),
        ("max-length", json!(1), 201),
    ] {
        let policy = json!({"pattern": "^q$", "definition": {key: value}});
        let response = policymaker.request("PUT", "/api/policies/%2F/p", policy).await;
        assert_eq!(response.status, expected, "{key}");
    }
}

#[tokio::test]
async fn a_delayed_message_is_authorized_again_when_it_is_due() {
    let broker = TestBroker::with_manual_clock().await;
    add_user(&broker, "ann");
    set_topic_permissions(&broker, "ann", [NO_SECRETS, ".*"]);
    let (guest, ann) = (AmqpClient::connect(&broker).await, connect_amqp(&broker, "ann").await);
    guest.declare_bound_queue("q", "amq.topic", "#").await;
    bind_exchange(&guest, "amq.topic", "amq.fanout", "").await;
    ann.declare_exchange("later", "x-delayed-message", table! { "x-delayed-type" => "fanout" })
        .await;
    for key in ["secret.forged", "public"] {
        let properties = persistent_properties().with_headers(table! { "x-delay" => 1000 });
        assert!(try_publish(&ann, "later", key, properties).await);
    }
    bind_exchange(&ann, "amq.fanout", "later", "").await;
    broker.advance_clock(2000);
    wait_until("the allowed message", async || guest.get_ready_count("q").await > Some(0)).await;
    assert_eq!(guest.drain_queue("q").await, ["public"]);
}

#[tokio::test]
async fn the_firehose_copy_of_a_dead_letter_is_authorized_by_its_original_key() {
    let (broker, guest) = start_with_ann([".*", NO_SECRETS]).await;
    HttpClient::as_guest(&broker).request("PUT", "/api/vhosts/%2F", json!({"tracing": true})).await;
    let ann = connect_amqp(&broker, "ann").await;
    ann.declare_bound_queue("copies", "amq.rabbitmq.trace", "deliver.dead").await;
    guest.declare_queue("dead", table! {}).await;
    let arguments = table! {
        "x-message-ttl" => 0, "x-dead-letter-exchange" => "", "x-dead-letter-routing-key" => "dead"
    };
    guest.declare_queue("source", arguments).await;
    guest.bind_queue("source", "amq.topic", "#", table! {}).await;
    let mut dead_letters = guest.consume("dead", 0).await;
    publish_keys(&guest, "amq.topic", &["secret.plan", "public"]).await;
    assert_eq!(get_body_text(&receive_delivery(&mut dead_letters).await), "secret.plan");
    assert_eq!(
        get_body_text(&receive_delivery(&mut ann.consume("copies", 0).await).await),
        "public"
    );
}

#[tokio::test]
async fn withheld_messages_count_towards_a_length_limit() {
    for (overflow, expected) in
        [("reject-publish", ["secret.1", "secret.2"]), ("drop-head", ["secret.3", "secret.4"])]
    {
        let broker = TestBroker::with_manual_clock().await;
        add_user(&broker, "ann");
        set_topic_permissions(&broker, "ann", [".*", NO_SECRETS]);
        let guest = AmqpClient::connect(&broker).await;
        guest.declare_queue("q", table! { "x-max-length" => 2, "x-overflow" => overflow }).await;
        guest.bind_queue("q", "amq.topic", "#", table! {}).await;
        let _consumer = connect_amqp(&broker, "ann").await.consume("q", 0).await;
        for key in ["secret.1", "secret.2", "secret.3", "secret.4"] {
            try_publish(&guest, "amq.topic", key, persistent_properties()).await;
        }
        assert_eq!(guest.drain_queue("q").await, expected, "{overflow}");
    }
}

#[tokio::test]
async fn a_get_withholds_no_message_from_an_authorized_consumer() {
    let (broker, guest) = start_with_ann([".*", NO_SECRETS]).await;
    guest.declare_bound_queue("q", "amq.topic", "#").await;
    let mut consumer = guest.consume("q", 1).await;
    publish_keys(&guest, "amq.topic", &["secret.1", "secret.2", "public"]).await;
    let ann = connect_amqp(&broker, "ann").await;
    assert!(ann.basic_get("q".into(), BasicGetOptions::default()).await.unwrap().is_none());
    for expected in ["secret.1", "secret.2", "public"] {
        let delivery = receive_delivery(&mut consumer).await;
        assert_eq!(get_body_text(&delivery), expected);
        ack(&delivery).await;
    }
}

#[tokio::test]
async fn importing_an_export_leaves_a_binding_limited_by_its_author() {
    let (broker, guest) = start_with_ann([".*", NO_SECRETS]).await;
    connect_amqp(&broker, "ann").await.declare_bound_queue("q", "amq.topic", "#").await;
    let http = HttpClient::as_guest(&broker);
    let response = http.request("POST", "/api/definitions", http.get("definitions").await).await;
    assert!(response.status < 300, "{}", response.status);
    publish_keys(&guest, "amq.topic", &["secret.plan", "public"]).await;
    assert_eq!(guest.drain_queue("q").await, ["public"]);
}

#[tokio::test]
async fn a_revoked_binding_stops_if_its_author_can_read_any_queue_downstream() {
    for (dead_letter_exchange, read_pattern, expected) in [
        ("", "^last$", vec![]),
        ("amq.direct", "^last$", vec![]),
        ("with-alternate", "^last$", vec![]),
        // The binding's creator cannot read the routed messages, so the binding stays active for
        // other users.
        ("", "^unrelated$", vec!["feed"]),
        ("amq.direct", "^$", vec!["feed"]),
    ] {
        let (broker, guest) = start_with_ann([".*", ".*"]).await;
        let ann = connect_amqp(&broker, "ann").await;
        guest.declare_bound_queue("last", "amq.direct", "last").await;
        let alternate = table! { "alternate-exchange" => "amq.direct" };
        ann.declare_exchange("with-alternate", "fanout", alternate).await;
        let arguments = table! {
            "x-message-ttl" => 0,
            "x-dead-letter-exchange" => dead_letter_exchange,
            "x-dead-letter-routing-key" => "last"
        };
        ann.declare_queue("first", arguments).await;
        ann.bind_queue("first", "amq.fanout", "", table! {}).await;
        guest.bind_queue("first", "amq.direct", "end", table! {}).await;
        set_permissions(&broker, "/", "ann", ["", "", read_pattern]);

        let broker = broker.restart().await;
        let guest = AmqpClient::connect(&broker).await;
        let mut consumer = guest.consume("last", 0).await;
        publish_keys(&guest, "amq.fanout", &["feed"]).await;
        publish_keys(&guest, "amq.direct", &["end"]).await;
        for expected in expected.into_iter().chain(["end"]) {
            let received = get_body_text(&receive_delivery(&mut consumer).await);
            assert_eq!(received, expected, "{dead_letter_exchange:?}, {read_pattern}");
        }
    }
}

//! Topic permissions apply to each message, regardless of wildcard, binding or protocol.

use lapin::BasicProperties;
use lapin::options::QueueDeclareOptions;
use lapin::types::FieldTable;
use trivium::broker::DiscardReason;

use super::*;
use crate::harness::amqp::{
    ack, expect_amqp_error, get_body_text, persistent_properties, receive_bodies, receive_delivery,
    table,
};
use crate::harness::cluster::TestCluster;
use crate::harness::http::{HttpClient, collect_field, json};
use crate::harness::mqtt::{
    build_publish, build_retained, get_payload_text, get_payload_texts, options_with_qos,
    persistent_session,
};
use crate::harness::wait_until;

/// A read pattern that accepts the binding key `#`.
pub const NO_SECRETS: &str = r"^(?!secret\.)";

/// Starts a broker with the user `ann`, who has the topic `patterns`, and connects as `guest`.
pub async fn start_with_ann(patterns: [&str; 2]) -> (TestBroker, AmqpClient) {
    let broker = TestBroker::start().await;
    add_user(&broker, "ann");
    set_topic_permissions(&broker, "ann", patterns);
    let guest = AmqpClient::connect(&broker).await;
    (broker, guest)
}

/// Publishes one message for each key, with the key as its body.
pub async fn publish_keys(publisher: &AmqpClient, exchange: &str, keys: &[&str]) {
    for key in keys {
        publisher.publish(exchange, key, key, persistent_properties()).await;
    }
}

pub async fn bind_exchange(client: &AmqpClient, destination: &str, source: &str, key: &str) {
    let (destination, source, key) = (destination.into(), source.into(), key.into());
    client.exchange_bind(destination, source, key, Default::default(), table! {}).await.unwrap();
}

/// Whether a publish is confirmed. It uses a new channel, so that a rejection does not close
/// `client`'s.
pub async fn try_publish(
    client: &AmqpClient,
    exchange: &str,
    key: &str,
    properties: BasicProperties,
) -> bool {
    let channel = client.open_channel().await;
    channel.confirm_select(Default::default()).await.unwrap();
    let (exchange, body) = (exchange.into(), key.as_bytes());
    let publish = channel.basic_publish(exchange, key.into(), Default::default(), body, properties);
    publish.await.unwrap().await.is_ok_and(|confirmation| confirmation.is_ack())
}

async fn try_declare(client: &AmqpClient, arguments: FieldTable) -> lapin::Result<lapin::Queue> {
    let channel = client.open_channel().await;
    channel.queue_declare("".into(), QueueDeclareOptions::default(), arguments).await
}

#[tokio::test]
async fn a_wildcard_delivers_no_key_that_the_read_pattern_denies() {
    for (pattern, binding_key, filter, forbidden, allowed) in [
        (NO_SECRETS, "#", "#", "secret.plan", "public.news"),
        (r"^rooms\.[^.]+$", "rooms.#", "rooms/#", "rooms.a.private", "rooms.a"),
    ] {
        let (broker, guest) = start_with_ann(["", pattern]).await;
        let service = connect_amqp(&broker, "ann").await;
        service.declare_bound_queue("q", "amq.topic", binding_key).await;
        let mut browser = connect_stomp(&broker, "ann").await;
        browser.subscribe(&format!("/topic/{binding_key}"), "").await;
        let mut device = connect_mqtt(&broker, "ann", clean_session("live")).await;
        assert_eq!(device.subscribe(filter, options_with_qos(AtLeastOnce), 0).await, 1);
        let mut member = connect_mqtt(&broker, "ann", clean_session("member")).await;
        assert_eq!(
            member.subscribe(&format!("$share/g/{filter}"), options_with_qos(AtLeastOnce), 0).await,
            1
        );
        let stored = with_credentials("ann", PASSWORD, persistent_session("stored"));
        MqttClient::connect_and_subscribe(&broker, stored.clone(), filter, AtLeastOnce)
            .await
            .disconnect()
            .await;

        publish_keys(&guest, "amq.topic", &[forbidden, forbidden, allowed]).await;
        assert_eq!(guest.drain_queue("q").await, [allowed]);
        assert_eq!(browser.read_message().await.text(), allowed);
        for mut client in [device, member, MqttClient::connect(&broker, stored).await] {
            assert_eq!(get_payload_text(&client.receive().await), allowed);
        }
        assert_eq!(broker.get_discard_count(DiscardReason::Forbidden), 4);

        let mut publisher = MqttClient::connect_anonymous(&broker).await;
        for key in [forbidden, allowed] {
            publisher.publish(build_retained(&key.replace('.', "/"), key, AtLeastOnce)).await;
        }
        let connect = with_credentials("ann", PASSWORD, clean_session("late"));
        let mut late =
            MqttClient::connect_and_subscribe(&broker, connect, filter, AtLeastOnce).await;
        assert_eq!(get_payload_text(&late.receive().await), allowed);
        assert!(!late.has_delivery().await);
    }
}

#[tokio::test]
async fn forbidden_messages_do_not_count_towards_mqtt_receive_maximum() {
    let (broker, guest) = start_with_ann(["", NO_SECRETS]).await;
    let connect = Connect { receive_max: 1.try_into().ok(), ..persistent_session("d") };
    let connect = with_credentials("ann", PASSWORD, connect);
    MqttClient::connect_and_subscribe(&broker, connect.clone(), "#", AtLeastOnce)
        .await
        .disconnect()
        .await;
    publish_keys(&guest, "amq.topic", &["secret.a", "secret.b", "a", "secret.c", "b"]).await;
    let mut device = MqttClient::connect(&broker, connect).await;
    assert_eq!(get_payload_texts(&[device.receive().await, device.receive().await]), ["a", "b"]);
}

#[tokio::test]
async fn no_exchange_binding_dead_letter_or_firehose_bypasses_a_read_pattern() {
    let (broker, guest) = start_with_ann([".*", NO_SECRETS]).await;
    let ann = connect_amqp(&broker, "ann").await;
    ann.declare_exchange("own", "fanout", table! {}).await;
    bind_exchange(&ann, "own", "amq.topic", "#").await;
    ann.declare_bound_queue("via-own", "own", "").await;
    bind_exchange(&guest, "amq.topic", "amq.fanout", "").await;
    ann.declare_bound_queue("via-upstream", "amq.topic", "#").await;
    let rewrite = table! {
        "x-message-ttl" => 0, "x-dead-letter-exchange" => "",
        "x-dead-letter-routing-key" => "dead",
    };
    guest.declare_queue("dead", table! {}).await;
    guest.declare_queue("expiring", rewrite).await;
    guest.bind_queue("expiring", "amq.topic", "#", table! {}).await;
    ann.declare_bound_queue("firehose", "amq.rabbitmq.trace", "publish.amq.topic").await;
    get_admin(&broker).configure_vhost("/", |options| options.is_tracing = true).unwrap();

    publish_keys(&guest, "amq.topic", &["secret.a", "a"]).await;
    assert_eq!(ann.drain_queue("dead").await, ["a"]);
    assert_eq!(ann.drain_queue("firehose").await, ["a"]);
    publish_keys(&guest, "amq.fanout", &["secret.b", "b"]).await;
    assert_eq!(ann.drain_queue("via-own").await, ["a", "b"]);
    assert_eq!(ann.drain_queue("via-upstream").await, ["a", "b"]);
}

/// Checks that messages forbidden to `ann` go only to `guest`, when both consume from a queue that
/// `guest` has bound.
async fn check_withholding(ann_node: &TestBroker, guest_node: &TestBroker) {
    let (ann, guest) = (connect_amqp(ann_node, "ann").await, AmqpClient::connect(guest_node).await);
    guest.declare_bound_queue("q", "amq.topic", "#").await;
    publish_keys(&guest, "amq.topic", &["secret.1", "a", "secret.2", "b"]).await;
    let first = ann.get_message("q").await.unwrap();
    assert_eq!(get_body_text(&first), "a");
    ack(&first).await;
    let mut restricted = ann.consume("q", 10).await;
    assert_eq!(receive_bodies(&mut restricted, 1).await, ["b"]);

    let mut unrestricted = guest.consume("q", 1).await;
    publish_keys(&guest, "amq.topic", &["secret.3", "secret.4"]).await;
    for expected in ["secret.1", "secret.2", "secret.3", "secret.4"] {
        let delivery = receive_delivery(&mut unrestricted).await;
        assert_eq!((get_body_text(&delivery), delivery.redelivered), (expected.into(), false));
        ack(&delivery).await;
    }
    guest.basic_cancel(unrestricted.tag(), Default::default()).await.unwrap();
    publish_keys(&guest, "amq.topic", &["secret.5", "c"]).await;
    assert_eq!(receive_bodies(&mut restricted, 1).await, ["c"]);
    assert_eq!(guest.drain_queue("q").await, ["secret.5"]);
}

#[tokio::test]
async fn a_shared_queue_keeps_forbidden_messages_for_other_consumers() {
    let broker = TestBroker::with_manual_clock().await;
    add_user(&broker, "ann");
    set_topic_permissions(&broker, "ann", ["", NO_SECRETS]);
    check_withholding(&broker, &broker).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn topic_permissions_apply_on_every_cluster_node() {
    let cluster = TestCluster::start(3).await;
    add_user(&cluster[0], "ann");
    set_topic_permissions(&cluster[0], "ann", ["", NO_SECRETS]);
    let (ann, guest) =
        (connect_amqp(&cluster[1], "ann").await, AmqpClient::connect(&cluster[2]).await);
    ann.declare_bound_queue("own", "amq.topic", "#").await;
    publish_keys(&guest, "amq.topic", &["secret.a", "a"]).await;
    assert_eq!(guest.drain_queue("own").await, ["a"]);
    check_withholding(&cluster[1], &cluster[2]).await;
}

#[tokio::test]
async fn a_shared_subscription_gives_each_message_to_a_member_who_may_read_it() {
    let (broker, guest) = start_with_ann(["", NO_SECRETS]).await;
    let connect = with_credentials("ann", PASSWORD, clean_session("restricted"));
    let mut restricted =
        MqttClient::connect_and_subscribe(&broker, connect, "$share/g/#", AtLeastOnce).await;
    let mut other = MqttClient::connect_and_subscribe(
        &broker,
        clean_session("other"),
        "$share/g/#",
        AtLeastOnce,
    )
    .await;
    let keys = ["secret.1", "secret.2", "secret.3", "secret.4"];
    publish_keys(&guest, "amq.topic", &keys).await;
    for key in keys {
        assert_eq!(get_payload_text(&other.receive().await), key);
    }
    assert!(!restricted.has_delivery().await);
}

#[tokio::test]
async fn a_consumer_that_loses_a_topic_is_closed_and_the_message_stays() {
    let (broker, guest) = start_with_ann([".*", ".*"]).await;
    guest.declare_bound_queue("q", "amq.topic", "#").await;
    let ann = connect_amqp(&broker, "ann").await;
    let _consumer = ann.consume("q", 10).await;
    set_topic_permissions(&broker, "ann", [".*", NO_SECRETS]);
    publish_keys(&guest, "amq.topic", &["secret.a"]).await;
    wait_until("the channel's close", async || !ann.status().connected()).await;
    let delivery = guest.get_message("q").await.unwrap();
    assert_eq!((get_body_text(&delivery), delivery.redelivered), ("secret.a".into(), false));
}

#[tokio::test]
async fn a_binding_routes_only_keys_that_its_creator_may_still_read() {
    let (broker, _) = start_with_ann([".*", ".*"]).await;
    let ann = connect_amqp(&broker, "ann").await;
    ann.declare_bound_queue("q", "amq.topic", "#").await;
    ann.bind_queue("q", "amq.fanout", "", table! {}).await;
    set_topic_permissions(&broker, "ann", [".*", r"^public\."]);
    set_permissions(&broker, "/", "ann", [".*", ".*", r"^(q|amq\.topic)$"]);

    let broker = broker.restart().await;
    let guest = AmqpClient::connect(&broker).await;
    let route = async || {
        publish_keys(&guest, "amq.topic", &["secret.a", "public.a"]).await;
        publish_keys(&guest, "amq.fanout", &["fanout"]).await;
        guest.drain_queue("q").await
    };
    assert_eq!(route().await, ["public.a"]);
    set_permissions(&broker, "/", "ann", ALLOW_ALL);
    assert_eq!(route().await, ["public.a", "fanout"]);
    get_admin(&broker).delete_user("ann").unwrap();
    assert_eq!(route().await, ["secret.a", "public.a", "fanout"]);
}

#[tokio::test]
async fn an_administrator_takes_ownership_of_a_binding_by_redeclaring_it() {
    let (broker, guest) = start_with_ann([".*", ".*"]).await;
    connect_amqp(&broker, "ann").await.declare_bound_queue("q", "amq.direct", "k").await;
    set_permissions(&broker, "/", "ann", ["", "", "^q$"]);
    publish_keys(&guest, "amq.direct", &["k"]).await;
    assert_eq!(guest.get_ready_count("q").await, Some(0));

    HttpClient::as_guest(&broker)
        .post("bindings/%2F/e/amq.direct/q/q", json!({"routing_key": "k"}))
        .await;
    let broker = broker.restart().await;
    publish_keys(&AmqpClient::connect(&broker).await, "amq.direct", &["k"]).await;
    assert_eq!(connect_amqp(&broker, "ann").await.drain_queue("q").await, ["k"]);
}

#[tokio::test]
async fn a_username_does_not_match_the_start_of_a_longer_one() {
    for own_pattern in [r"^{username}\.", r"^(?!x){username}\."] {
        let (broker, guest) = start_with_ann([own_pattern, own_pattern]).await;
        add_user(&broker, "ann.lee");
        set_topic_permissions(&broker, "ann.lee", [own_pattern, own_pattern]);
        let (ann, ann_lee) =
            (connect_amqp(&broker, "ann").await, connect_amqp(&broker, "ann.lee").await);
        ann.declare_bound_queue("short", "amq.topic", "ann.#").await;
        ann_lee.declare_bound_queue("long", "amq.topic", "ann.lee.#").await;
        assert!(try_publish(&ann_lee, "amq.topic", "ann.lee.own", persistent_properties()).await);
        assert!(try_publish(&ann, "amq.topic", "ann.leek.own", persistent_properties()).await);
        assert!(!try_publish(&ann, "amq.topic", "ann.lee.forged", persistent_properties()).await);
        assert_eq!(guest.drain_queue("short").await, ["ann.leek.own"]);
        assert_eq!(guest.drain_queue("long").await, ["ann.lee.own"]);
    }
}

#[tokio::test]
async fn no_exchange_binding_or_delay_bypasses_a_write_pattern() {
    let (broker, guest) = start_with_ann([r"^ann\.", ".*"]).await;
    guest.declare_bound_queue("q", "amq.topic", "#").await;
    let ann = connect_amqp(&broker, "ann").await;
    ann.declare_exchange("own", "fanout", table! {}).await;
    bind_exchange(&ann, "amq.topic", "own", "").await;
    bind_exchange(&guest, "amq.topic", "amq.fanout", "").await;
    guest
        .declare_exchange("later", "x-delayed-message", table! { "x-delayed-type" => "fanout" })
        .await;
    bind_exchange(&guest, "amq.topic", "later", "").await;
    guest
        .declare_exchange("alternating", "direct", table! { "alternate-exchange" => "amq.topic" })
        .await;

    for exchange in ["own", "amq.fanout", "later", "alternating"] {
        let properties = persistent_properties().with_headers(table! { "x-delay" => 1 });
        try_publish(&ann, exchange, "bob.forged", properties.clone()).await;
        assert!(try_publish(&ann, exchange, "ann.own", properties).await, "{exchange}");
        wait_until("the allowed message", async || guest.get_ready_count("q").await > Some(0))
            .await;
        assert_eq!(guest.drain_queue("q").await, ["ann.own"], "{exchange}");
    }
}

#[tokio::test]
async fn no_dead_letter_bypasses_a_write_pattern() {
    let (broker, guest) = start_with_ann([r"^ann\.", ".*"]).await;
    guest.declare_bound_queue("q", "amq.topic", "#").await;
    bind_exchange(&guest, "amq.topic", "amq.direct", "bob.forged").await;
    let ann = connect_amqp(&broker, "ann").await;
    let fixed_key =
        table! { "x-dead-letter-exchange" => "amq.topic", "x-dead-letter-routing-key" => "bob.x" };
    assert_eq!(expect_amqp_error(try_declare(&ann, fixed_key).await).0, 403);
    for exchange in ["amq.topic", "amq.direct"] {
        let arguments = table! { "x-message-ttl" => 0, "x-dead-letter-exchange" => exchange };
        ann.declare_queue(&format!("to-{exchange}"), arguments).await;
        ann.bind_queue(&format!("to-{exchange}"), "amq.fanout", "", table! {}).await;
    }

    let broker = broker.restart().await;
    let guest = AmqpClient::connect(&broker).await;
    publish_keys(&guest, "amq.fanout", &["bob.forged", "ann.own"]).await;
    assert_eq!(guest.drain_queue("q").await, ["ann.own"]);
    assert_eq!(broker.get_discard_count(DiscardReason::Forbidden), 2);
}

#[tokio::test]
async fn no_other_exchange_forges_a_topic_for_an_mqtt_session() {
    let (broker, _guest) = start_with_ann([r"^ann\.", ".*"]).await;
    let mut device =
        MqttClient::connect_and_subscribe(&broker, persistent_session("bob"), "bob/#", AtLeastOnce)
            .await;
    let ann = connect_amqp(&broker, "ann").await;
    ann.bind_queue("mqtt-subscription-bob", "amq.fanout", "", table! {}).await;
    assert!(!try_publish(&ann, "amq.fanout", "bob.reboot", persistent_properties()).await);
    MqttClient::connect_anonymous(&broker)
        .await
        .publish(build_publish("bob/hello", "hello", AtLeastOnce))
        .await;
    assert_eq!(get_payload_text(&device.receive().await), "hello");
}

#[tokio::test]
async fn the_management_api_shows_and_moves_no_forbidden_message() {
    let (broker, guest) = start_with_ann([".*", ".*"]).await;
    let http = HttpClient::as_guest(&broker).add_user("operator", "policymaker", Some(".*")).await;
    set_topic_permissions(&broker, "operator", [r"^public\.", NO_SECRETS]);
    guest.declare_bound_queue("q", "amq.topic", "#").await;
    guest.declare_queue("target", table! {}).await;
    let mut trace = http.stream_lines("trace/%2F?exchange=amq.topic").await;
    assert_eq!(trace.read_line().await.unwrap()["event"], "started");
    publish_keys(&guest, "amq.topic", &["secret.a", "a"]).await;

    assert_eq!(trace.read_line().await.unwrap()["routing_key"], "a");
    let page = http.get("queues/%2F/q/messages").await;
    assert_eq!(
        (collect_field(&page, "routing_key"), collect_field(&page, "position")),
        (json!(["a"]), json!([1]))
    );
    let moved = http.post("queues/%2F/q/move", json!({"destination": "target"})).await;
    assert_eq!((&moved["moved"], &moved["left"]), (&json!(1), &json!(1)));
    let request = json!({"count": 5, "ackmode": "ack_requeue_false", "encoding": "auto"});
    assert_eq!(http.post("queues/%2F/q/get", request).await, json!([]));
    assert_eq!(guest.drain_queue("q").await, ["secret.a"]);

    let policy = json!({"pattern": "q", "definition": {"dead-letter-exchange": "amq.topic"}});
    assert_eq!(http.request("PUT", "policies/%2F/p", policy).await.status, 401);
}

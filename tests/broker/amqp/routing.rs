//! Exchanges and bindings.

use lapin::options::*;
use lapin::types::{AMQPValue, FieldArray, FieldTable};
use lapin::{BasicProperties, ExchangeKind};
use trivium::broker::DiscardReason;

use crate::harness::amqp::*;

fn with_headers(headers: FieldTable) -> BasicProperties {
    persistent_properties().with_headers(headers)
}

async fn bind_exchange(amqp: &AmqpClient, source: &str, destination: &str) {
    amqp.exchange_bind(
        destination.into(),
        source.into(),
        "#".into(),
        Default::default(),
        table! {},
    )
    .await
    .unwrap();
}

async fn try_declare_exchange(
    amqp: &AmqpClient,
    name: &str,
    exchange_type: &str,
    options: ExchangeDeclareOptions,
) -> lapin::Result<()> {
    amqp.open_channel()
        .await
        .exchange_declare(
            name.into(),
            ExchangeKind::Custom(exchange_type.into()),
            options,
            table! {},
        )
        .await
}

#[tokio::test]
async fn direct_fanout_and_topic_exchanges_match_as_rabbitmq_does() {
    let (_broker, amqp) = start_with_queue(table! {}).await;
    let keys = ["", ".", "a", "a.b", "a.b.c", "lazy*", "lazybones"];
    let cases: [(_, _, &[&str]); 11] = [
        ("amq.direct", "a.b", &["a.b"]),
        ("amq.direct", "#", &[]),
        ("amq.fanout", "a", &keys),
        ("amq.topic", "#", &keys),
        ("amq.topic", "", &[""]),
        ("amq.topic", "*", &["a", "lazy*", "lazybones"]),
        ("amq.topic", "*.*", &[".", "a.b"]),
        ("amq.topic", "a.*", &["a.b"]),
        ("amq.topic", "a.*.c.#", &["a.b.c"]),
        ("amq.topic", "#.b.#", &["a.b", "a.b.c"]),
        ("amq.topic", "lazy*", &["lazy*"]),
    ];
    for (exchange, pattern, _) in cases {
        amqp.declare_bound_queue(&format!("q {exchange} {pattern}"), exchange, pattern).await;
    }
    for exchange in ["amq.direct", "amq.fanout", "amq.topic"] {
        for key in keys {
            amqp.publish(exchange, key, key, persistent_properties()).await;
        }
    }
    for (exchange, pattern, expected) in cases {
        assert_eq!(
            amqp.drain_queue(&format!("q {exchange} {pattern}")).await,
            expected,
            "{exchange} {pattern}"
        );
    }
}

#[tokio::test]
async fn a_headers_exchange_has_four_ways_to_match() {
    let (_broker, amqp) = start_with_queue(table! {}).await;
    let cases: [(_, &[&str]); 4] = [
        ("all", &["a", "both"]),
        ("any", &["a", "both"]),
        ("all-with-x", &["both"]),
        ("any-with-x", &["a", "x", "both"]),
    ];
    for (mode, _) in cases {
        amqp.declare_queue(mode, table! {}).await;
        amqp.bind_queue(
            mode,
            "amq.headers",
            "",
            table! { "x-match" => mode, "a" => 1, "x-b" => AMQPValue::Void },
        )
        .await;
    }
    for (body, headers) in [
        ("a", table! { "a" => AMQPValue::ShortInt(1) }),
        ("text", table! { "a" => "1" }),
        ("x", table! { "x-b" => "anything" }),
        ("both", table! { "a" => 1, "x-b" => true }),
    ] {
        amqp.publish("amq.headers", "", body, with_headers(headers)).await;
    }
    for (mode, expected) in cases {
        assert_eq!(amqp.drain_queue(mode).await, expected, "{mode}");
    }
    let invalid_bind = amqp.queue_bind(
        "q".into(),
        "amq.headers".into(),
        "".into(),
        Default::default(),
        table! { "x-match" => "most" },
    );
    assert_eq!(expect_amqp_error(invalid_bind.await).0, 406);
}

#[tokio::test]
async fn an_exchange_cycle_delivers_once_with_the_original_exchange_name() {
    let (_broker, amqp) = start_with_queue(table! {}).await;
    amqp.declare_exchange("outer", "topic", table! {}).await;
    try_declare_exchange(
        &amqp,
        "inner",
        "fanout",
        ExchangeDeclareOptions { internal: true, ..Default::default() },
    )
    .await
    .unwrap();
    for (source, destination) in [("outer", "inner"), ("inner", "outer"), ("inner", "inner")] {
        bind_exchange(&amqp, source, destination).await;
        amqp.bind_queue("q", source, "#", table! {}).await;
    }
    amqp.publish("outer", "k", "once", persistent_properties()).await;
    assert_eq!(amqp.get_message("q").await.unwrap().exchange.as_str(), "outer");
    assert_eq!(amqp.get_ready_count("q").await, Some(0));
    assert_eq!(amqp.publish_expecting_error("inner", persistent_properties()).await.0, 403);
}

#[tokio::test]
async fn an_unroutable_message_goes_to_the_alternate_exchange_or_is_returned_or_counted() {
    let (broker, amqp) = start_with_queue(table! {}).await;
    amqp.declare_exchange("x", "direct", table! { "alternate-exchange" => "amq.fanout" }).await;
    let returned =
        amqp.publish("x", "k", "back", persistent_properties()).await.take_message().unwrap();
    assert_eq!(
        (returned.reply_code, returned.reply_text.as_str(), &*returned.data),
        (312, "NO_ROUTE", &b"back"[..])
    );
    amqp.basic_publish(
        "x".into(),
        "k".into(),
        Default::default(),
        b"gone",
        persistent_properties(),
    )
    .await
    .unwrap()
    .await
    .unwrap();
    assert_eq!(broker.get_discard_count(DiscardReason::Unroutable), 1);

    amqp.bind_queue("q", "amq.fanout", "", table! {}).await;
    amqp.declare_bound_queue("matched", "x", "known").await;
    for key in ["known", "unknown"] {
        assert!(
            amqp.publish("x", key, key, persistent_properties()).await.take_message().is_none()
        );
    }
    assert_eq!(amqp.drain_queue("q").await, ["unknown"]);
}

#[tokio::test]
async fn cc_and_bcc_add_keys_and_only_cc_is_seen() {
    let (_broker, amqp) = start_with_queue(table! {}).await;
    amqp.declare_queue("copy", table! {}).await;
    amqp.declare_queue("blind", table! {}).await;
    let keys = |keys: [&str; 2]| {
        AMQPValue::FieldArray(FieldArray::from(Vec::from(keys.map(IntoAmqpValue::into_amqp_value))))
    };
    amqp.publish(
        "",
        "q",
        "a",
        with_headers(table! { "CC" => keys(["copy", "q"]), "BCC" => keys(["blind", "copy"]) }),
    )
    .await;
    for queue in ["q", "copy", "blind"] {
        let delivery = amqp.get_message(queue).await.unwrap();
        assert_eq!(delivery.properties.headers(), &Some(table! { "CC" => keys(["copy", "q"]) }));
        assert_eq!(amqp.get_ready_count(queue).await, Some(0));
    }
    assert_eq!(
        amqp.publish_expecting_error("", with_headers(table! { "CC" => "copy" })).await.0,
        406
    );
}

#[tokio::test]
async fn removing_the_last_binding_cascades_through_auto_delete_exchanges() {
    let (_broker, amqp) = start_with_queue(table! {}).await;
    for name in ["first", "second"] {
        try_declare_exchange(
            &amqp,
            name,
            "fanout",
            ExchangeDeclareOptions { auto_delete: true, ..Default::default() },
        )
        .await
        .unwrap();
    }
    bind_exchange(&amqp, "first", "second").await;
    amqp.bind_queue("q", "second", "", table! {}).await;
    let if_unused = ExchangeDeleteOptions { if_unused: true, nowait: false };
    assert!(
        expect_amqp_error(
            amqp.open_channel().await.exchange_delete("first".into(), if_unused).await
        )
        .1
        .ends_with("in use")
    );
    amqp.queue_delete("q".into(), Default::default()).await.unwrap();
    assert_eq!(
        amqp.publish_expecting_error("first", persistent_properties()).await,
        (404, "NOT_FOUND - no exchange 'first' in vhost '/'".into())
    );
}

#[tokio::test]
async fn bind_and_unbind_are_idempotent() {
    let (_broker, amqp) = start_with_queue(table! {}).await;
    for _ in 0..2 {
        // An empty queue name and routing key both default to the queue that was declared last.
        amqp.bind_queue("", "amq.direct", "", table! {}).await;
    }
    amqp.publish("amq.direct", "q", "bound", persistent_properties()).await;
    for _ in 0..2 {
        amqp.queue_unbind("q".into(), "amq.direct".into(), "q".into(), table! {}).await.unwrap();
        amqp.publish("amq.direct", "q", "unbound", persistent_properties()).await;
    }
    assert_eq!(amqp.drain_queue("q").await, ["bound"]);
}

#[tokio::test]
async fn built_in_exchanges_cannot_be_changed() {
    let (_broker, amqp) = start_with_queue(table! {}).await;
    let durable = ExchangeDeclareOptions { durable: true, ..Default::default() };
    try_declare_exchange(&amqp, "amq.topic", "topic", durable).await.unwrap();
    for (name, exchange_type, code) in [
        ("amq.topic", "direct", 406),
        ("amq.new", "topic", 403),
        ("", "direct", 403),
        ("x", "unheard-of", 406),
    ] {
        assert_eq!(
            expect_amqp_error(try_declare_exchange(&amqp, name, exchange_type, durable).await).0,
            code,
            "{name}"
        );
    }
    assert_eq!(
        expect_amqp_error(
            amqp.open_channel().await.exchange_delete("amq.topic".into(), Default::default()).await
        )
        .0,
        403
    );
    assert_eq!(
        expect_amqp_error(
            amqp.queue_bind("q".into(), "".into(), "k".into(), Default::default(), table! {}).await
        )
        .0,
        403
    );
}

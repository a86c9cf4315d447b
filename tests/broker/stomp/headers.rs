use lapin::BasicProperties;
use lapin::types::AMQPValue;
use trivium::Listener;

use crate::harness::TestBroker;
use crate::harness::amqp::*;
use crate::harness::stomp::StompClient;

on_every_transport!(
    headers_become_properties,
    properties_become_headers,
    no_value_forges_a_header_or_a_frame,
    no_header_overrides_a_reserved_header,
    no_routing_key_forges_a_header,
    incoming_headers_are_unescaped,
    whitespace_padding_does_not_bypass_reserved_headers,
);

const PROPERTIES: &str = "content-type:text/plain\ncontent-encoding:gzip\ncorrelation-id:c\n\
    expiration:60000\namqp-message-id:m\ntype:t\nuser-id:guest\napp-id:a\npersistent:true\n\
    priority:3\ntimestamp:1700000000\nreply-to:/queue/r\ncolour:red";

fn build_properties() -> BasicProperties {
    persistent_properties()
        .with_content_type("text/plain".into())
        .with_content_encoding("gzip".into())
        .with_correlation_id("c".into())
        .with_expiration("60000".into())
        .with_message_id("m".into())
        .with_type("t".into())
        .with_user_id("guest".into())
        .with_app_id("a".into())
        .with_priority(3)
        .with_timestamp(1_700_000_000)
        .with_reply_to("/queue/r".into())
        .with_headers(table! { "colour" => "red" })
}

/// Publishes over AMQP with `properties`, and returns the MESSAGE's headers after the four that are
/// always present.
async fn receive_headers(
    version: &str,
    transport: Listener,
    properties: BasicProperties,
) -> String {
    let broker = TestBroker::start().await;
    let mut client = StompClient::connect_with_version(&broker, transport, version).await;
    client.subscribe("/queue/q", "").await;
    AmqpClient::connect(&broker).await.publish("", "q", "", properties).await;
    let [message] = &client.receive_pending().await[..] else { panic!("expected one message") };
    let lines = message.headers[4..].iter().map(|(name, value)| format!("{name}:{value}"));
    lines.collect::<Vec<_>>().join("\n")
}

async fn headers_become_properties(transport: Listener) {
    let broker = TestBroker::start().await;
    let (amqp, mut client) =
        (AmqpClient::connect(&broker).await, StompClient::connect(&broker, transport).await);
    let head = format!("SEND\ndestination:q\ncontent-length:0\n{PROPERTIES}\ncolour:blue\nack:x");
    client.send_with_receipt(&head, "").await;
    assert_eq!(amqp.get_message("q").await.unwrap().properties, build_properties());
    client.send("q", "plain").await;
    assert_eq!(amqp.get_message("q").await.unwrap().properties, BasicProperties::default());
}

async fn properties_become_headers(transport: Listener) {
    assert_eq!(receive_headers("1.2", transport, build_properties()).await, PROPERTIES);
    let headers = table! { "n" => -7, "flag" => true, "table" => AMQPValue::FieldTable(table! {}) };
    let properties = BasicProperties::default().with_delivery_mode(1).with_reply_to("r".into());
    assert_eq!(
        receive_headers("1.2", transport, properties.with_headers(headers)).await,
        "reply-to:/reply-queue/r\nn:-7"
    );
}

async fn no_value_forges_a_header_or_a_frame(transport: Listener) {
    let headers = table! {
        "a" => "1\nforged:yes",
        "b" => "1\rforged:yes",
        "c" => "1\0MESSAGE",
        "d:forged" => "yes",
        "e" => "back\\slash:colon",
        "f" => AMQPValue::LongString(vec![0xff].into()),
        "" => "nameless",
    };
    let properties = BasicProperties::default().with_type("\n\n".into()).with_headers(headers);
    for (version, expected) in [
        ("1.0", r"e:back\slash:colon"),
        ("1.1", r"type:\n\n a:1\nforged\cyes d\cforged:yes e:back\\slash\ccolon"),
        ("1.2", r"type:\n\n a:1\nforged\cyes b:1\rforged\cyes d\cforged:yes e:back\\slash\ccolon"),
    ] {
        assert_eq!(
            receive_headers(version, transport, properties.clone()).await,
            expected.replace(' ', "\n")
        );
    }
}

async fn no_header_overrides_a_reserved_header(transport: Listener) {
    let headers = table! {
        "destination" => "x", "subscription" => "x", "message-id" => "x", "ack" => "x",
        "redelivered" => "x", "content-length" => 9, "user-id" => "admin", "content-type" => "x",
        "type" => "free",
    };
    let properties =
        BasicProperties::default().with_content_type("a/b".into()).with_headers(headers);
    assert_eq!(receive_headers("1.2", transport, properties).await, "content-type:a/b\ntype:free");
}

async fn no_routing_key_forges_a_header(transport: Listener) {
    let broker = TestBroker::start().await;
    let mut client = StompClient::connect_with_version(&broker, transport, "1.0").await;
    client.subscribe("/topic/#", "").await;
    AmqpClient::connect(&broker)
        .await
        .publish("amq.topic", "k\nforged:yes", "", persistent_properties())
        .await;
    assert_eq!(&client.read_message().await["destination"], "/topic/k%0Aforged:yes");
}

async fn incoming_headers_are_unescaped(transport: Listener) {
    let broker = TestBroker::start().await;
    let amqp = AmqpClient::connect(&broker).await;
    for (version, value) in [("1.0", r"\c\n\\"), ("1.1", ":\n\\"), ("1.2", ":\n\\")] {
        let mut client = StompClient::connect_with_version(&broker, transport, version).await;
        client.send_with_receipt("SEND\ndestination:q\nk:\\c\\n\\\\", "").await;
        assert_eq!(
            get_header(&amqp.get_message("q").await.unwrap(), "k"),
            Some(&value.into_amqp_value())
        );
    }
}

async fn whitespace_padding_does_not_bypass_reserved_headers(transport: Listener) {
    let broker = TestBroker::start().await;
    let mut client = StompClient::connect(&broker, transport).await;
    client.subscribe("/queue/q", "").await;
    let padded = "user-id :admin\n\tpersistent:true\n\u{feff}user-id\u{a0}:admin\n free :yes";
    client.send_with_receipt(&format!("SEND\ndestination:q\n{padded}"), "").await;
    assert_eq!(client.read_message().await.headers[4..], [(" free ".to_owned(), "yes".to_owned())]);
}

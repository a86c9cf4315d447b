//! Runs every operation without each required permission in turn, and then with exactly the
//! required ones.

use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use lapin::ExchangeKind::Direct;
use trivium::broker::Permission::{self, Configure, Read, Write};
use trivium::broker::admin::NewPassword;

use self::Requirement::{Key, Name};
use super::*;
use crate::harness::amqp::{expect_amqp_error, table};
use crate::harness::mqtt::{
    Packet, Publish, build_publish, build_retained, options_with_qos, persistent_session,
    to_packet_id,
};
use crate::harness::with_timeout;

/// The user that attempts each operation. It has the management tag.
const USER: &str = "u";

#[derive(Clone, Copy, Debug)]
enum Requirement {
    /// A permission on the queue or exchange whose whole name matches this pattern.
    Name(Permission, &'static str),
    /// A permission on this routing key of `amq.topic`.
    Key(Permission, &'static str),
}

struct Operation {
    name: &'static str,
    requirements: &'static [Requirement],
    /// Returns whether the operation was allowed. Any error other than the protocol's access error
    /// fails the test.
    attempt: fn(&TestBroker) -> LocalBoxFuture<'_, bool>,
}

/// Builds operations from entries of the form `[required permissions] => |broker| is_allowed;`.
macro_rules! operations {
    ($([$($need:expr),*] => |$broker:ident| $attempt:expr;)*) => {
        vec![$(Operation {
            name: stringify!($attempt),
            requirements: &[$($need),*],
            attempt: |$broker| async move { $attempt }.boxed_local(),
        }),*]
    };
}

/// Calls a method of a lapin channel, converting each `$text` to a short string.
macro_rules! call {
    ($broker:expr, $method:ident($($text:literal),* $(; $($rest:expr),*)?)) => {
        is_allowed(connect_amqp($broker, USER).await.$method($($text.into(),)* $($($rest),*)?).await)
    };
}

const WRITE_TOPIC: Requirement = Name(Write, "amq.topic");
const READ_TOPIC: Requirement = Name(Read, "amq.topic");
const WRITE_DEFAULT: Requirement = Name(Write, "amq.default");

fn list_amqp_operations() -> Vec<Operation> {
    fn default<T: Default>() -> T {
        T::default()
    }
    operations! {
        [Name(Configure, "new")] => |broker| call!(broker, queue_declare("new"; default(), default()));
        [Name(Configure, "amq.gen-.*")] => |broker| call!(broker, queue_declare(""; default(), default()));
        [Name(Configure, "new"), Name(Read, "new"), Name(Write, "x")] =>
            |broker| call!(broker, queue_declare("new"; default(), table! { "x-dead-letter-exchange" => "x" }));
        [] => |broker| connect_amqp(broker, USER).await.get_ready_count("q").await.is_some();
        [Name(Configure, "q")] => |broker| call!(broker, queue_delete("q"; default()));
        [Name(Read, "q")] => |broker| call!(broker, queue_purge("q"; default()));
        [Name(Configure, "new")] => |broker| call!(broker, exchange_declare("new"; Direct, default(), default()));
        [Name(Configure, "new"), Name(Read, "new"), Name(Write, "x")] =>
            |broker| call!(broker, exchange_declare("new"; Direct, default(), table! { "alternate-exchange" => "x" }));
        [Name(Configure, "x")] => |broker| call!(broker, exchange_delete("x"; default()));
        [Name(Write, "q"), READ_TOPIC, Key(Read, "k")] =>
            |broker| call!(broker, queue_bind("q", "amq.topic", "k"; default(), default()));
        [Name(Write, "q"), READ_TOPIC, Key(Read, "k")] =>
            |broker| call!(broker, queue_unbind("q", "amq.topic", "k"; default()));
        [Name(Write, "x"), READ_TOPIC, Key(Read, "k")] =>
            |broker| call!(broker, exchange_bind("x", "amq.topic", "k"; default(), default()));
        [Name(Write, "x"), READ_TOPIC, Key(Read, "k")] =>
            |broker| call!(broker, exchange_unbind("x", "amq.topic", "k"; default(), default()));
        [Name(Read, "q")] => |broker| call!(broker, basic_get("q"; default()));
        [Name(Read, "q")] => |broker| call!(broker, basic_consume("q", ""; default(), default()));
        [WRITE_DEFAULT] => |broker| try_amqp_publish(broker, "", "q", default()).await;
        [Name(Write, "x")] => |broker| try_amqp_publish(broker, "x", "k", default()).await;
        [WRITE_TOPIC, Key(Write, "k")] => |broker| try_amqp_publish(broker, "amq.topic", "k", default()).await;
        [WRITE_TOPIC, Key(Write, "k"), Key(Write, "hidden")] => |broker| {
            let keys = lapin::types::AMQPValue::FieldArray(vec![
                lapin::types::AMQPValue::LongString("hidden".into())].into());
            try_amqp_publish(broker, "amq.topic", "k", table! { "BCC" => keys }).await
        };
        [WRITE_TOPIC, Key(Write, "k")] => |broker| {
            let channel = connect_amqp(broker, USER).await.open_channel().await;
            channel.tx_select().await.unwrap();
            channel.basic_publish("amq.topic".into(), "k".into(), default(), b"", default()).await.unwrap();
            channel.tx_commit().await.is_ok()
        };
    }
}

fn list_mqtt_operations() -> Vec<Operation> {
    const SESSION_QUEUE: &str = "mqtt-subscription-d";
    const SHARED_QUEUE: &str = "mqtt-share-g/k";
    operations! {
        [WRITE_TOPIC, Key(Write, "a.b")] => |broker| try_mqtt_publish(broker, build_publish("a/b", "", AtLeastOnce)).await;
        [WRITE_TOPIC, Key(Write, "k")] => |broker| try_mqtt_publish(broker, build_retained("k", "set", AtLeastOnce)).await;
        [WRITE_TOPIC, Key(Write, "k")] => |broker| try_mqtt_publish(broker, build_retained("k", "", AtLeastOnce)).await;
        [WRITE_TOPIC, Key(Write, "k")] => |broker| try_mqtt_publish(broker, build_publish("$delayed/9/k", "", AtLeastOnce)).await;
        [WRITE_TOPIC, Key(Write, "k")] => |broker| try_mqtt_will(broker, "k").await;
        [WRITE_TOPIC, Key(Write, "k")] => |broker| try_mqtt_will(broker, "$delayed/9/k").await;
        [Name(Configure, SESSION_QUEUE), Name(Write, SESSION_QUEUE), Name(Read, SESSION_QUEUE), READ_TOPIC, Key(Read, "kept")] => |broker| {
            let mut client = connect_mqtt(broker, USER, clean_session("d")).await;
            let is_allowed = is_authorized(client.subscribe("kept", options_with_qos(AtLeastOnce), 0).await);
            assert_eq!(client.has_delivery().await, is_allowed, "the retained message");
            client.disconnect().await;
            is_allowed
        };
        [Name(Configure, SHARED_QUEUE), Name(Write, SHARED_QUEUE), Name(Read, SHARED_QUEUE), READ_TOPIC, Key(Read, "k")] => |broker| {
            let mut client = connect_mqtt(broker, USER, clean_session("d")).await;
            let code = client.subscribe("$share/g/k", options_with_qos(AtLeastOnce), 0).await;
            client.disconnect().await;
            is_authorized(code)
        };
    }
}

fn list_stomp_operations() -> Vec<Operation> {
    const SESSION_QUEUE: &str = "stomp-subscription-.*";
    operations! {
        [Name(Configure, "new"), WRITE_DEFAULT] => |broker| try_stomp_frame(broker, "SEND\ndestination:/queue/new").await;
        [WRITE_DEFAULT] => |broker| try_stomp_frame(broker, "SEND\ndestination:/amq/queue/q").await;
        [Name(Write, "x")] => |broker| try_stomp_frame(broker, "SEND\ndestination:/exchange/x/k").await;
        [WRITE_TOPIC, Key(Write, "k")] => |broker| try_stomp_frame(broker, "SEND\ndestination:/topic/k").await;
        [Name(Write, "x"), Name(Configure, "amq.gen-.*"), Name(Read, "amq.gen-.*")] =>
            |broker| try_stomp_frame(broker, "SEND\ndestination:/exchange/x/k\nreply-to:/temp-queue/t").await;
        [Name(Configure, "q"), Name(Read, "q")] => |broker| try_stomp_frame(broker, "SUBSCRIBE\nid:s\ndestination:/queue/q").await;
        [Name(Read, "q")] => |broker| try_stomp_frame(broker, "SUBSCRIBE\nid:s\ndestination:/amq/queue/q").await;
        [Name(Configure, SESSION_QUEUE), Name(Write, SESSION_QUEUE), Name(Read, SESSION_QUEUE), Name(Read, "x")] =>
            |broker| try_stomp_frame(broker, "SUBSCRIBE\nid:s\ndestination:/exchange/x/k").await;
        [Name(Configure, SESSION_QUEUE), Name(Write, SESSION_QUEUE), Name(Read, SESSION_QUEUE), READ_TOPIC, Key(Read, "k")] =>
            |broker| try_stomp_frame(broker, "SUBSCRIBE\nid:s\ndestination:/topic/k").await;
    }
}

#[tokio::test]
async fn every_operation_needs_its_permissions_and_no_others() {
    let broker = TestBroker::start().await;
    let tags = Some(vec!["management".into()]);
    get_admin(&broker).put_user(USER, NewPassword::Plain(PASSWORD), tags).unwrap();
    MqttClient::connect_anonymous(&broker)
        .await
        .publish(build_retained("kept", "value", AtLeastOnce))
        .await;
    let owner = AmqpClient::connect(&broker).await;
    let operations = [list_amqp_operations(), list_mqtt_operations(), list_stomp_operations()]
        .into_iter()
        .flatten();
    for Operation { name, requirements, attempt } in operations {
        reset_resources(&owner).await;
        for omitted in 0..=requirements.len() {
            let granted = (0..).zip(requirements).filter(|(index, _)| *index != omitted);
            grant_permissions(
                &broker,
                &Vec::from_iter(granted.map(|(_, requirement)| *requirement)),
            );
            let (is_allowed, omitted) =
                (with_timeout(name, attempt(&broker)).await, requirements.get(omitted));
            assert_eq!(is_allowed, omitted.is_none(), "{name} without {omitted:?}");
        }
    }
}

#[tokio::test]
async fn a_rejected_subscription_creates_and_deletes_no_queue() {
    let broker = TestBroker::start().await;
    add_user(&broker, USER);
    set_permissions(&broker, "/", USER, [".*", ".*", "^amq"]);
    AmqpClient::connect(&broker).await.declare_queue("mqtt-share-g/k", table! {}).await;
    let mut client = connect_mqtt(&broker, USER, persistent_session("d")).await;
    for filter in ["k", "$share/g/k"] {
        assert_eq!(
            client.subscribe(filter, options_with_qos(AtLeastOnce), 0).await,
            NOT_AUTHORIZED
        );
    }
    assert!(!try_stomp_frame(&broker, "SUBSCRIBE\nid:s\ndestination:/topic/k").await);
    let queues = get_admin(&broker).queues(None).unwrap();
    assert_eq!(Vec::from_iter(queues.iter().map(|queue| queue.name())), ["mqtt-share-g/k"]);
}

/// Declares the queue `q` and the exchange `x`, and deletes the queue and the exchange `new`.
async fn reset_resources(owner: &AmqpClient) {
    owner.declare_queue("q", table! {}).await;
    owner.declare_exchange("x", "direct", table! {}).await;
    owner.queue_delete("new".into(), Default::default()).await.unwrap();
    owner.exchange_delete("new".into(), Default::default()).await.unwrap();
}

fn grant_permissions(broker: &TestBroker, requirements: &[Requirement]) {
    let pattern = |is_for_keys, permission| {
        let texts =
            requirements.iter().filter_map(|requirement| match (*requirement, is_for_keys) {
                (Name(kind, text), false) | (Key(kind, text), true) if kind == permission => {
                    Some(text)
                }
                _ => None,
            });
        Vec::from_iter(texts.map(|text| format!("^{text}$"))).join("|")
    };
    let names = Permission::ALL.map(|permission| pattern(false, permission));
    set_permissions(broker, "/", USER, names.each_ref().map(String::as_str));
    set_topic_permissions(broker, USER, [&pattern(true, Write), &pattern(true, Read)]);
}

fn is_allowed<T>(result: lapin::Result<T>) -> bool {
    result.is_ok() || {
        let (code, text) = expect_amqp_error(result);
        assert!(code == 403 && text.ends_with("in vhost '/' refused for user 'u'"), "{text}");
        false
    }
}

async fn try_amqp_publish(
    broker: &TestBroker,
    exchange: &str,
    key: &str,
    headers: lapin::types::FieldTable,
) -> bool {
    let (channel, options) = (connect_amqp(broker, USER).await, Default::default());
    let properties = lapin::BasicProperties::default().with_headers(headers);
    let confirm = channel.basic_publish(exchange.into(), key.into(), options, b"", properties);
    is_allowed(confirm.await.unwrap().await)
}

fn is_authorized(code: u8) -> bool {
    assert!(code < 0x80 || code == NOT_AUTHORIZED, "{code:#x}");
    code != NOT_AUTHORIZED
}

async fn try_mqtt_publish(broker: &TestBroker, message: Publish) -> bool {
    let mut client = connect_mqtt(broker, USER, clean_session("")).await;
    client.send_publish(message, to_packet_id(1)).await;
    match client.read_response().await {
        Packet::Disconnect(disconnect) => is_authorized(disconnect.reason_code as u8),
        other => matches!(other, Packet::PublishAck(_)),
    }
}

async fn try_mqtt_will(broker: &TestBroker, topic: &str) -> bool {
    let client = connect_mqtt(broker, USER, with_will(topic, 0, clean_session(""))).await;
    is_authorized(client.connack.reason_code as u8)
}

async fn try_stomp_frame(broker: &TestBroker, head: &str) -> bool {
    let mut client = connect_stomp(broker, USER).await;
    client.send_frame(&format!("{head}\nreceipt:r"), "").await;
    let response = client.read_frame().await;
    assert!(
        response.get_header("message").is_none_or(|title| title == "access_refused"),
        "{response:?}"
    );
    response.command == "RECEIPT"
}

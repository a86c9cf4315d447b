//! Users, permissions and tokens, on every protocol.

mod changes;
mod logins;
mod messages;
mod mqtt;
mod operations;
mod routes;
mod tokens;
mod vhosts;

use trivium::Listener;
use trivium::broker::admin::{Admin, NewPassword, Permissions, TopicPermissions};

use crate::harness::amqp::AmqpClient;
use crate::harness::mqtt::{AtLeastOnce, Connect, MqttClient, build_will, clean_session};
use crate::harness::stomp::StompClient;
use crate::harness::{HasListeners, TestBroker};

/// The password of every user that [`add_user`] creates.
const PASSWORD: &str = "sesame";

const ALLOW_ALL: [&str; 3] = [".*"; 3];

/// MQTT's reason codes.
const NOT_AUTHORIZED: u8 = 0x87;
const ADMINISTRATIVE_ACTION: u8 = 0x98;

fn get_admin(broker: &TestBroker) -> Admin {
    broker.server.broker().admin()
}

/// Creates a user without tags and with full permissions in `/`.
fn add_user(broker: &TestBroker, user: &str) {
    get_admin(broker).put_user(user, NewPassword::Plain(PASSWORD), None).unwrap();
    set_permissions(broker, "/", user, ALLOW_ALL);
}

fn set_permissions(broker: &TestBroker, vhost: &str, user: &str, patterns: [&str; 3]) {
    let [configure, write, read] = patterns.map(String::from);
    let permissions =
        Permissions { user: user.into(), vhost: vhost.into(), configure, write, read };
    get_admin(broker).set_permissions(&permissions).unwrap();
}

/// Sets the keys that a user may write and read on `amq.topic` in `/`.
fn set_topic_permissions(broker: &TestBroker, user: &str, patterns: [&str; 2]) {
    let [write, read] = patterns.map(String::from);
    let [user, vhost, exchange] = [user, "/", "amq.topic"].map(String::from);
    let permissions = TopicPermissions { user, vhost, exchange, write, read };
    get_admin(broker).set_topic_permissions(&permissions).unwrap();
}

async fn connect_amqp(broker: &impl HasListeners, user: &str) -> AmqpClient {
    AmqpClient::log_in(broker, user, PASSWORD, "%2f").await.unwrap()
}

fn with_credentials(user: &str, password: &str, connect: Connect) -> Connect {
    Connect { username: Some(user.into()), password: Some(password.to_owned().into()), ..connect }
}

async fn connect_mqtt(broker: &impl HasListeners, user: &str, connect: Connect) -> MqttClient {
    MqttClient::connect(broker, with_credentials(user, PASSWORD, connect)).await
}

fn with_will(topic: &str, delay_s: u32, connect: Connect) -> Connect {
    let will = build_will(topic, &connect.client_id, delay_s);
    Connect { last_will: Some(will), ..connect }
}

/// Connects over STOMP. Returns `None` if the CONNECT is rejected.
async fn try_connect_stomp(
    broker: &impl HasListeners,
    user: &str,
    password: &str,
) -> Option<StompClient> {
    let mut client = StompClient::open(broker, Listener::Stomp).await;
    let headers = format!("accept-version:1.2\nlogin:{user}\npasscode:{password}");
    let response = client.send_connect(&headers).await;
    (response.get_header("message") != Some("Bad CONNECT")).then_some(client)
}

async fn connect_stomp(broker: &impl HasListeners, user: &str) -> StompClient {
    try_connect_stomp(broker, user, PASSWORD).await.unwrap()
}

/// Whether `user` can log in to `/`. Asserts that all three protocols agree.
async fn can_log_in(broker: &impl HasListeners, user: &str, password: &str) -> bool {
    let (amqp, mqtt, stomp) = tokio::join!(
        AmqpClient::log_in(broker, user, password, "%2f"),
        MqttClient::connect(broker, with_credentials(user, password, clean_session(""))),
        try_connect_stomp(broker, user, password),
    );
    assert_eq!([mqtt.connack.reason_code as u8 == 0, stomp.is_some()], [amqp.is_ok(); 2], "{user}");
    amqp.is_ok()
}

/// Starts a broker that rejects logins without delay.
async fn start_without_login_delay(configure: impl FnOnce(&mut trivium::Config)) -> TestBroker {
    TestBroker::start_with(|config| {
        config.settings.access.rejection_delay = std::time::Duration::ZERO;
        configure(config);
    })
    .await
}

//! Login, negotiated limits, and connection termination.

use std::num::NonZeroU16;

use trivium::broker::admin::{NewPassword, Permissions};

use crate::harness::TestBroker;
use crate::harness::amqp::AmqpClient;
use crate::harness::http::HttpClient;
use crate::harness::mqtt::*;

#[tokio::test]
async fn a_user_name_may_begin_with_a_vhost() {
    let broker = TestBroker::start().await;
    for (user, password, reason) in [
        ("guest", "guest", 0),
        ("/:guest", "guest", 0),
        ("guest", "wrong", 0x86),
        ("guest", "", 0x86),
        ("elsewhere:guest", "guest", 0x87),
    ] {
        let connect = Connect {
            username: Some(user.into()),
            password: Some(password.into()),
            ..clean_session("d")
        };
        assert_eq!(
            MqttClient::connect(&broker, connect).await.connack.reason_code as u8,
            reason,
            "{user}"
        );
    }
}

const MAC_ADDRESS: &str = "02:ab:cd:ef:01:23";

/// Adds a user with the password `secret`, who may use the resources that match `pattern`.
fn add_user(broker: &TestBroker, user: &str, vhost: &str, pattern: &str) {
    let admin = broker.server.broker().admin();
    admin.put_user(user, NewPassword::Plain("secret"), None).unwrap();
    let [user, vhost, configure, write, read] =
        [user, vhost, pattern, pattern, pattern].map(String::from);
    admin.set_permissions(&Permissions { user, vhost, configure, write, read }).unwrap();
}

async fn log_in(
    broker: &TestBroker,
    user_name: &str,
    password: Option<&'static str>,
) -> MqttClient {
    let (username, password) = (Some(user_name.into()), password.map(Into::into));
    MqttClient::connect(broker, Connect { username, password, ..clean_session("d") }).await
}

/// The users of the open connections in `vhost`.
fn list_users(broker: &TestBroker, vhost: &str) -> Vec<String> {
    let connections = broker.server.broker().admin().connections(Some(vhost)).unwrap();
    connections.iter().map(|connection| connection.user().into()).collect()
}

#[tokio::test]
async fn a_user_name_may_contain_colons() {
    let broker = TestBroker::start().await;
    for vhost in ["02", "plant:a"] {
        assert_eq!(
            HttpClient::as_guest(&broker).get_status("PUT", &format!("vhosts/{vhost}")).await,
            201
        );
    }
    for (user_name, vhost, user) in [
        (MAC_ADDRESS, "/", MAC_ADDRESS),
        ("pump:7", "/", "pump:7"),
        ("plant:a:pump", "plant:a", "pump"),
        ("plant:a:02:ab:cd:ef:01:23", "plant:a", MAC_ADDRESS),
    ] {
        add_user(&broker, user, vhost, ".*");
        let device = log_in(&broker, user_name, Some("secret")).await;
        assert_eq!(device.connack.reason_code as u8, 0, "{user_name}");
        assert_eq!(list_users(&broker, vhost), [user]);
        device.disconnect().await;
    }
}

#[tokio::test]
async fn a_name_without_a_password_is_the_anonymous_user() {
    let broker = TestBroker::start_with(|config| {
        config.settings.access.anonymous_user = Some("public".into());
        config.settings.access.rejection_delay = std::time::Duration::ZERO;
    })
    .await;
    add_user(&broker, "public", "/", "^$");
    add_user(&broker, "operator", "/", ".*");
    for user_name in ["operator", "guest", "unknown", "pump:7", "/:operator", MAC_ADDRESS] {
        for password in [None, Some("")] {
            let mut device = log_in(&broker, user_name, password).await;
            assert_eq!(list_users(&broker, "/"), ["public"], "{user_name}");
            assert_eq!(device.subscribe("t", options_with_qos(AtLeastOnce), 0).await, 0x87);
            device.disconnect().await;
        }
    }
    assert_eq!(log_in(&broker, "operator", Some("wrong")).await.connack.reason_code as u8, 0x86);
    assert!(AmqpClient::log_in(&broker, "operator", "", "%2f").await.is_err());
}

#[tokio::test]
async fn a_refused_login_does_not_take_a_session_over() {
    let broker = TestBroker::start().await;
    let mut device = MqttClient::connect(&broker, clean_session("d")).await;
    let mut rejected_client =
        MqttClient::connect(&broker, Connect { username: Some("x".into()), ..clean_session("d") })
            .await;
    assert_eq!(rejected_client.read_to_end().await, b"");
    device.ping().await;
}

#[tokio::test]
async fn an_authentication_method_is_refused() {
    let broker = TestBroker::start().await;
    let connect = Connect { auth_method: Some("SCRAM-SHA-1".into()), ..clean_session("d") };
    assert_eq!(MqttClient::connect(&broker, connect).await.connack.reason_code as u8, 0x8c);
}

#[tokio::test]
async fn an_assigned_client_id_resumes_its_session() {
    let broker = TestBroker::start().await;
    let first = MqttClient::connect(&broker, persistent_session("")).await.connack;
    let second = MqttClient::connect(&broker, persistent_session("")).await.connack;
    assert_ne!(first.assigned_client_id, second.assigned_client_id);
    let resumed =
        MqttClient::connect(&broker, persistent_session(&first.assigned_client_id.unwrap()))
            .await
            .connack;
    assert_eq!((resumed.session_present, resumed.assigned_client_id), (true, None));
}

#[tokio::test]
async fn by_default_keep_alive_and_session_expiry_are_not_capped() {
    let broker = TestBroker::start().await;
    let connack =
        MqttClient::connect(&broker, Connect { keep_alive: 7200, ..persistent_session("d") })
            .await
            .connack;
    let (receive_max, max_packet_size) = (to_packet_id(1024), Some(16 << 20));
    let expected =
        ConnectAck { receive_max, max_packet_size, topic_alias_max: 64, ..Default::default() };
    assert_eq!(connack, expected);
}

#[tokio::test]
async fn configured_caps_are_announced_and_enforced() {
    let broker = TestBroker::start_with(|config| {
        config.mqtt.keep_alive_max_s = NonZeroU16::new(1);
        config.mqtt.session_expiry_max_s = 60;
    })
    .await;
    let mut device =
        MqttClient::connect(&broker, Connect { keep_alive: 0, ..persistent_session("d") }).await;
    assert_eq!(device.connack.server_keepalive_sec, Some(1));
    assert_eq!(device.connack.session_expiry_interval_secs, Some(60));
    assert_eq!(device.read_disconnect_reason().await, 0x8d);
}

#[tokio::test]
async fn shutdown_sends_disconnect_with_a_reason_code() {
    let broker = TestBroker::start().await;
    let mut device = MqttClient::connect_anonymous(&broker).await;
    let (reason, _) =
        tokio::join!(async move { device.read_disconnect_reason().await }, broker.restart());
    assert_eq!(reason, 0x8b);
}

#[tokio::test]
async fn packets_pipelined_after_connect_are_answered_in_order() {
    let broker = TestBroker::start().await;
    let mut device = MqttClient::open_socket(&broker).await;
    // A CONNECT with a persistent session, whose CONNACK waits for a sync; then a PINGREQ, and a
    // malformed packet.
    device.write(b"\x10\x13\0\x04MQTT\x05\0\0\0\x05\x11\0\0\0\x09\0\x01d\xc0\0\xc1\0").await;
    assert!(matches!(device.read_response().await, Packet::ConnectAck(_)));
    assert_eq!(device.read_response().await, Packet::PingResponse);
    assert_eq!(device.read_disconnect_reason().await, 0x81);
}

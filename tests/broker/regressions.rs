//! Minimal tests of single defaults that protect data or access. The broader tests of the same
//! behaviour reach these checks only after other steps have succeeded.

use lapin::BasicProperties;
use tempfile::{NamedTempFile, TempDir};
use trivium::Listener;

use crate::harness::amqp::*;
use crate::harness::http::*;
use crate::harness::mqtt::{AtLeastOnce, MqttClient, get_payload_texts, persistent_session};
use crate::harness::tls::CertificateAuthority;
use crate::harness::{BrokerProcess, HasListeners, TestBroker};

async fn accepts_password(http: &HttpClient, user: &str, password: &str) -> bool {
    http.as_user(user, password).get_status("GET", "whoami").await == 200
}

fn write_definitions_file(definitions: Json) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, definitions.to_string()).unwrap();
    file
}

#[tokio::test]
async fn a_put_without_a_password_removes_the_old_password() {
    let broker = TestBroker::start().await;
    let http = HttpClient::as_guest(&broker);
    http.add_user("ann", "management", None).await;
    assert!(accepts_password(&http, "ann", "ann").await);
    http.put("users/ann", json!({"tags": "management"})).await;
    assert!(!accepts_password(&http, "ann", "ann").await, "the old password is still accepted");
}

#[test]
fn required_client_certificates_keep_the_default_mqtt_listener_on_loopback() {
    let (authority, data_dir) = (CertificateAuthority::new(), TempDir::new().unwrap());
    let mut command = BrokerProcess::new_command();
    command.arg("serve").arg("--data-dir").arg(data_dir.path()).current_dir(&authority.directory);
    command.args(["--bind=0.0.0.0", "--tls-cert=server.pem", "--tls-key=server.key"]);
    command.arg("--tls-ca=ca.pem");
    let listeners = Listener::ALL.iter().chain(Listener::TLS);
    let configured = listeners.filter(|&&listener| listener != Listener::Mqtt);
    command.args(configured.map(|listener| format!("--{listener}=127.0.0.1:0")));
    let address = BrokerProcess::from_command(command, data_dir).address(Listener::Mqtt);
    assert!(address.ip().is_loopback(), "mqtt listens on {address}");
}

#[tokio::test]
async fn an_imported_federation_policy_outranks_a_message_ttl() {
    let (broker, amqp) = start_with_queue(table! {}).await;
    let policies = json!([
        {"name": "federate", "pattern": "q", "priority": 10, "definition": {"federation-upstream-set": "all"}},
        {"name": "expire", "pattern": "q", "definition": {"message-ttl": 0}},
    ]);
    HttpClient::as_guest(&broker).post("definitions/%2F", json!({"policies": policies})).await;
    amqp.publish_to_queue("q", &["kept"]).await;
    assert_eq!(amqp.drain_queue("q").await, ["kept"]);
}

#[tokio::test]
async fn a_delivery_limit_policy_drops_no_message_of_a_classic_queue() {
    let (broker, amqp) = start_with_queue(table! {}).await;
    let policy = json!({"pattern": ".*", "definition": {"delivery-limit": 1}});
    HttpClient::as_guest(&broker).put("policies/%2F/limit", policy).await;
    amqp.publish_to_queue("q", &["kept"]).await;
    for _ in 0..3 {
        requeue(&amqp.get_message("q").await.expect("the message was dropped")).await;
    }
}

#[tokio::test]
async fn a_changed_password_survives_a_restart_with_definitions() {
    let user =
        json!({"name": "ann", "password_hash": hash_password("old"), "tags": "administrator"});
    let file = write_definitions_file(json!({"users": [user]}));
    let mut broker = BrokerProcess::start(&["--definitions", file.path().to_str().unwrap()]);
    let change = json!({"password_hash": hash_password("new"), "tags": "administrator"});
    HttpClient::as_guest(&broker).as_user("ann", "old").put("users/ann", change).await;
    broker.crash_and_restart();
    let http = HttpClient::as_guest(&broker);
    let accepted =
        [accepts_password(&http, "ann", "old").await, accepts_password(&http, "ann", "new").await];
    assert_eq!(accepted, [false, true]);
}

#[tokio::test]
async fn a_transient_message_that_is_moved_to_an_offline_session_is_delivered() {
    let (broker, amqp) = start_with_queue(table! {}).await;
    MqttClient::connect_and_subscribe(&broker, persistent_session("d"), "t", AtLeastOnce)
        .await
        .disconnect()
        .await;
    amqp.bind_queue("q", "amq.topic", "other", table! {}).await;
    amqp.publish("amq.topic", "other", "moved", BasicProperties::default()).await;
    let request = json!({"destination": "mqtt-subscription-d"});
    assert_eq!(HttpClient::as_guest(&broker).post("queues/%2F/q/move", request).await["moved"], 1);
    let received = MqttClient::connect(&broker, persistent_session("d")).await.drain().await;
    assert_eq!(get_payload_texts(&received), ["moved"]);
}

#[test]
fn a_binding_to_a_queue_that_the_export_omits_does_not_stop_the_start() {
    let binding = json!({
        "vhost": "/", "source": "amq.topic", "destination": "exclusive",
        "destination_type": "queue", "routing_key": "#",
    });
    let export =
        json!({"rabbit_version": "4.2.5", "vhosts": [{"name": "/"}], "bindings": [binding]});
    let file = write_definitions_file(export);
    let broker = BrokerProcess::start(&["--definitions", file.path().to_str().unwrap()]);
    assert!(broker.read_log().contains("queue 'exclusive'"), "{}", broker.read_log());
}

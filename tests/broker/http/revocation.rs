//! Revoked access takes effect, and one user cannot disconnect another.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use jsonwebtoken::{EncodingKey, Header};
use trivium::broker::{Clock, TokenKey};

use super::browser::log_in;
use super::start_broker;
use crate::harness::TestBroker;
use crate::harness::cluster::TestCluster;
use crate::harness::http::*;
use crate::harness::mqtt::{AtLeastOnce, MqttClient, persistent_session};

async fn start_trace(http: &HttpClient) -> JsonLineStream {
    let mut trace = http.stream_lines("trace/%2F").await;
    assert_eq!(trace.read_line().await, Some(json!({"event": "started"})));
    trace
}

#[tokio::test(flavor = "multi_thread")]
async fn restoring_a_tag_does_not_revive_a_browser_session() {
    let cluster = TestCluster::start(2).await;
    let http = HttpClient::as_guest(&cluster[0]);
    http.add_user("u", "management", Some(".*")).await;
    let browser = log_in(&cluster[1], "u").await;
    let mut trace = start_trace(&browser).await;
    http.add_user("u", "", None).await;
    http.add_user("u", "management", None).await;
    assert_eq!(browser.get_status("GET", "whoami").await, 401);
    assert_eq!(trace.read_line().await, None);
}

#[tokio::test]
async fn a_trace_ends_when_its_access_is_revoked() {
    let (broker, http) = start_broker().await;
    for (method, path, body) in [
        ("DELETE", "login", Json::Null),
        ("PUT", "users/u", json!({"password_hash": hash_password("new")})),
        ("PUT", "users/u", json!({"password_hash": hash_password("u"), "tags": "management"})),
        ("DELETE", "permissions/%2F/u", Json::Null),
        ("DELETE", "users/u", Json::Null),
        ("DELETE", "vhosts/%2F", Json::Null),
    ] {
        http.add_user("u", "administrator", Some(".*")).await;
        let browser = log_in(&broker, "u").await;
        let mut trace = start_trace(&browser).await;
        assert_eq!(browser.request(method, path, body).await.status, 204, "{method} {path}");
        assert_eq!(trace.read_line().await, None, "{method} {path}");
    }
}

#[tokio::test]
async fn a_trace_ends_when_its_token_or_session_expires() {
    const SECRET: &[u8] = b"the key that signs this test's token";
    const START_SECONDS: u64 = 4_000_000_000;
    let broker = TestBroker::start_with(|config| {
        config.settings.clock = Clock::Manual(Arc::new(AtomicU64::new(START_SECONDS * 1000)));
        config.settings.access.tokens.keys.set(vec![TokenKey::shared(SECRET).unwrap()]);
    })
    .await;
    let scope = "rabbitmq.read:*/* rabbitmq.tag:management";
    let claims =
        json!({"sub": "ann", "aud": "rabbitmq", "exp": START_SECONDS + 60, "scope": scope});
    let key = EncodingKey::from_secret(SECRET).unwrap();
    let token = jsonwebtoken::encode(&Header::default(), &claims, &key).unwrap();
    let bearer =
        HttpClient::as_guest(&broker).with_header("authorization", &format!("Bearer {token}"));
    let traces = [start_trace(&bearer).await, start_trace(&log_in(&broker, "guest").await).await];
    broker.advance_clock(8 * 3_600_000 + 1);
    for mut trace in traces {
        assert_eq!(trace.read_line().await, None);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn only_its_user_or_an_administrator_deletes_a_connected_mqtt_session() {
    const PATH: &str = "mqtt/sessions/%2F/device";
    let cluster = TestCluster::start(2).await;
    for node in cluster.running_nodes() {
        let administrator = HttpClient::as_guest(node);
        let owner = administrator.add_user("owner", "management", Some(".*")).await;
        let other = administrator.add_user("other", "monitoring", Some(".*")).await;
        for permitted in [owner, administrator] {
            let mut connect = persistent_session("device");
            (connect.username, connect.password) = (Some("owner".into()), Some("owner".into()));
            let mut device =
                MqttClient::connect_and_subscribe(&cluster[0], connect, "t", AtLeastOnce).await;
            assert_eq!(other.get_status("DELETE", PATH).await, 401);
            device.ping().await;
            assert_eq!(permitted.get_status("DELETE", PATH).await, 204);
            device.read_disconnect_reason().await;
            assert_eq!(other.get_status("DELETE", PATH).await, 404);
        }
    }
}

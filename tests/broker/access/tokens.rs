//! JSON Web Tokens as passwords.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use jsonwebtoken::jwk::{Jwk, JwkSet};
use jsonwebtoken::{Algorithm, DecodingKey, EncodingKey, Header};
use serde_json::{Value, json};
use tempfile::TempDir;
use trivium::broker::{Clock, TokenKey};

use super::*;
use crate::harness::amqp::{expect_amqp_error, persistent_properties, table};
use crate::harness::cluster::TestCluster;
use crate::harness::http::HttpClient;
use crate::harness::mqtt::{options_with_qos, persistent_session};
use crate::harness::{BrokerProcess, wait_until};

const SECRET: &[u8] = b"a key that the issuer has as well";
const START_S: u64 = 4_000_000_000;

/// Starts a broker that accepts tokens signed with [`SECRET`], with a manual clock at [`START_S`].
async fn start_broker() -> TestBroker {
    start_without_login_delay(|config| {
        config.settings.clock = Clock::Manual(Arc::new(AtomicU64::new(START_S * 1000)));
        config.settings.access.tokens.keys.set(vec![TokenKey::shared(SECRET).unwrap()]);
    })
    .await
}

/// Builds claims that give `ann` full permissions for a minute, then applies `overrides`. A null
/// removes a claim.
fn build_claims(overrides: Value) -> Value {
    let scope = "rabbitmq.configure:*/* rabbitmq.write:*/*/* rabbitmq.read:*/*/*";
    let mut claims =
        json!({ "sub": "ann", "aud": "rabbitmq", "exp": START_S + 60, "scope": scope });
    let fields = claims.as_object_mut().unwrap();
    fields.extend(overrides.as_object().unwrap().clone());
    fields.retain(|_, value| !value.is_null());
    claims
}

fn build_token(overrides: Value) -> String {
    let key = EncodingKey::from_secret(SECRET).unwrap();
    jsonwebtoken::encode(&Header::default(), &build_claims(overrides), &key).unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_token_is_valid_on_the_other_cluster_nodes() {
    let cluster = TestCluster::start(2).await;
    let tokens = &cluster[0].server.broker().settings().access.tokens;
    tokens.keys.set(vec![TokenKey::shared(SECRET).unwrap()]);
    let _remote_client = crate::harness::amqp::AmqpClient::connect(&cluster[1]).await;
    let token = build_token(json!({ "scope": "rabbitmq.tag:administrator" }));
    let http =
        HttpClient::as_guest(&cluster[0]).with_header("authorization", &format!("Bearer {token}"));
    assert_eq!(http.get_field_values("connections", "node").await, json!(["n1"]));
}

#[tokio::test]
async fn only_a_valid_token_for_this_broker_is_accepted() {
    let broker = start_broker().await;
    for (overrides, expected) in [
        (json!({}), true),
        (json!({ "aud": ["other", "rabbitmq"], "scope": ["rabbitmq.read:%2F/q"] }), true),
        (json!({ "sub": null, "client_id": "service" }), true),
        (json!({ "groups": "g".repeat(11_000) }), true),
        (json!({ "sub": null }), false),
        (json!({ "exp": null }), false),
        (json!({ "exp": START_S }), false),
        (json!({ "nbf": START_S + 3600 }), false),
        (json!({ "aud": null }), false),
        (json!({ "aud": "other" }), false),
        (json!({ "scope": "other.read:*/*" }), false),
        (json!({ "scope": "rabbitmq.read:elsewhere/* rabbitmq.tag:administrator" }), false),
    ] {
        assert_eq!(
            can_log_in(&broker, "any", &build_token(overrides.clone())).await,
            expected,
            "{overrides}"
        );
    }
    let other_key = EncodingKey::from_secret(&[7; 32]).unwrap();
    let forged =
        jsonwebtoken::encode(&Header::default(), &build_claims(json!({})), &other_key).unwrap();
    // The header `{"alg":"none"}`, and no signature.
    let unsigned = format!("eyJhbGciOiJub25lIn0.{}.", forged.split('.').nth(1).unwrap());
    assert!(
        !can_log_in(&broker, "any", &forged).await && !can_log_in(&broker, "any", &unsigned).await
    );
}

#[tokio::test]
async fn scopes_limit_names_and_keys() {
    let broker = start_broker().await;
    let scope = "rabbitmq.configure:%2F/mqtt-* rabbitmq.write:%2F/mqtt-* rabbitmq.read:%2F/mqtt-* \
        rabbitmq.read:*/amq.topic/users.{sub}.* rabbitmq.write:*/amq.topic/news.*";
    let token = build_token(json!({ "scope": scope }));
    let mut mqtt =
        MqttClient::connect(&broker, with_credentials("", &token, clean_session("d"))).await;
    assert_eq!(mqtt.subscribe("users/ann/#", options_with_qos(AtLeastOnce), 0).await, 1);
    assert_eq!(
        mqtt.subscribe("users/bob/#", options_with_qos(AtLeastOnce), 0).await,
        NOT_AUTHORIZED
    );

    let amqp = AmqpClient::log_in(&broker, "any", &token, "%2f").await.unwrap();
    assert!(!amqp.publish("amq.topic", "news.today", "", persistent_properties()).await.is_nack());
    for exchange in ["amq.topic", "amq.direct"] {
        let (code, text) = amqp.publish_expecting_error(exchange, persistent_properties()).await;
        assert!(code == 403 && text.ends_with("refused for user 'ann'"), "{text}");
    }
}

#[tokio::test]
async fn a_scope_without_a_key_part_grants_no_topic() {
    let broker = start_broker().await;
    let scope = "rabbitmq.configure:*/* rabbitmq.write:*/* rabbitmq.read:*/* \
        rabbitmq.read:*/amq.topic/users.{sub}.*";
    let token = build_token(json!({ "scope": scope }));
    let mut mqtt =
        MqttClient::connect(&broker, with_credentials("", &token, clean_session("d"))).await;
    assert_eq!(mqtt.subscribe("users/ann/#", options_with_qos(AtLeastOnce), 0).await, 1);
    assert_eq!(mqtt.subscribe("#", options_with_qos(AtLeastOnce), 0).await, NOT_AUTHORIZED);

    let amqp = AmqpClient::log_in(&broker, "any", &token, "%2f").await.unwrap();
    assert_eq!(amqp.publish_expecting_error("amq.topic", persistent_properties()).await.0, 403);
    amqp.declare_bound_queue("q", "amq.direct", "k").await;
    amqp.publish("amq.direct", "k", "direct", persistent_properties()).await;
    let guest = AmqpClient::connect(&broker).await;
    guest.bind_queue("q", "amq.topic", "#", table! {}).await;
    for key in ["users.bob.inbox", "users.ann.inbox"] {
        guest.publish("amq.topic", key, key, persistent_properties()).await;
    }
    assert_eq!(amqp.drain_queue("q").await, ["direct", "users.ann.inbox"]);
}

#[tokio::test]
async fn a_queue_only_token_reads_every_message_routed_to_the_queue() {
    let broker = start_broker().await;
    let guest = AmqpClient::connect(&broker).await;
    guest.declare_bound_queue("q", "amq.topic", "#").await;
    guest.publish("amq.topic", "orders.new", "order", persistent_properties()).await;
    let token = build_token(json!({ "scope": "rabbitmq.read:*/*" }));
    let worker = AmqpClient::log_in(&broker, "any", &token, "%2f").await.unwrap();
    assert_eq!(worker.drain_queue("q").await, ["order"]);
}

#[tokio::test]
async fn a_claim_matches_one_routing_key_word() {
    let broker = start_broker().await;
    let scope = "rabbitmq.configure:*/* rabbitmq.write:*/* rabbitmq.read:*/mqtt-* \
        rabbitmq.read:*/amq.topic/users.{sub}.*";
    let token = build_token(json!({ "sub": "ann.lee", "scope": scope }));
    let mut mqtt =
        MqttClient::connect(&broker, with_credentials("", &token, clean_session("d"))).await;
    assert_eq!(mqtt.subscribe("users/ann.lee/#", options_with_qos(AtLeastOnce), 0).await, 1);
    assert_eq!(
        mqtt.subscribe("users/ann/lee/#", options_with_qos(AtLeastOnce), 0).await,
        NOT_AUTHORIZED
    );
}

#[tokio::test]
async fn expiry_closes_the_connections_that_have_not_renewed() {
    let (broker, first) = (start_broker().await, build_token(json!({})));
    let log_in = async || AmqpClient::log_in(&broker, "any", &first, "%2f").await.unwrap();
    let (expiring, renewing, changing_user) = (log_in().await, log_in().await, log_in().await);
    renewing.declare_bound_queue("wills", "amq.topic", "gone").await;
    let connect = with_credentials("", &first, with_will("gone", 0, clean_session("d")));
    let mut mqtt = MqttClient::connect(&broker, connect).await;
    let stomp = try_connect_stomp(&broker, "", &first).await.unwrap();
    let renew = async |client: &AmqpClient, overrides| {
        client.connection.update_secret(build_token(overrides).as_str().into(), "".into()).await
    };
    assert_eq!(expect_amqp_error(renew(&changing_user, json!({ "sub": "bob" })).await).0, 530);
    renew(&renewing, json!({ "exp": START_S + 120, "scope": "rabbitmq.read:*/*" })).await.unwrap();
    assert_eq!(renewing.publish_expecting_error("", persistent_properties()).await.0, 403);

    broker.advance_clock(60_000);
    assert_eq!(mqtt.read_disconnect_reason().await, ADMINISTRATIVE_ACTION);
    assert_eq!(stomp.read_error().await.text(), "credential expired\n");
    wait_until("the expired connection to close", async || {
        !expiring.connection.status().connected()
    })
    .await;
    assert_eq!(renewing.drain_queue("wills").await, ["d"]);
    broker.advance_clock(60_000);
    wait_until("the renewed connection to close", async || {
        !renewing.connection.status().connected()
    })
    .await;
}

#[tokio::test]
async fn a_will_authorized_by_a_token_survives_a_restart() {
    let broker = start_broker().await;
    let observer = AmqpClient::connect(&broker).await;
    observer.declare_queue("wills", table! {}).await;
    observer.bind_queue("wills", "amq.topic", "gone", table! {}).await;
    let connect = with_credentials(
        "",
        &build_token(json!({})),
        with_will("gone", 600, persistent_session("d")),
    );
    MqttClient::connect(&broker, connect).await.drop_connection().await;
    let broker = broker.restart().await;
    broker.advance_clock(601_000);
    assert_eq!(AmqpClient::connect(&broker).await.drain_queue("wills").await, ["d"]);
}

#[tokio::test]
async fn public_keys_come_from_files_and_decide_the_algorithm() {
    let [in_pem, in_set, unknown] =
        [(); 3].map(|()| rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap());
    let signer =
        |pair: &rcgen::KeyPair| EncodingKey::from_ec_pem(pair.serialize_pem().as_bytes()).unwrap();
    let public = DecodingKey::from_ec_pem(in_set.public_key_pem().as_bytes()).unwrap();
    let set =
        JwkSet { keys: vec![Jwk::from_decoding_key(&public, Some(Algorithm::ES256)).unwrap()] };
    let key_dir = TempDir::new().unwrap();
    let write_key_flag = |name: &str, text: String| {
        let path = key_dir.path().join(name);
        std::fs::write(&path, format!("\u{feff}{}", text.replace('\n', "\r\n"))).unwrap();
        format!("--{name}={}", path.display())
    };
    let broker = BrokerProcess::start(&[
        &write_key_flag("jwt-public-key", in_pem.public_key_pem()),
        &write_key_flag("jwt-jwks", serde_json::to_string_pretty(&set).unwrap()),
        "--jwt-issuer=us",
    ]);
    let public_as_secret = EncodingKey::from_secret(in_pem.public_key_pem().as_bytes()).unwrap();
    for (algorithm, key, issuer, expected) in [
        (Algorithm::ES256, signer(&in_pem), "us", true),
        (Algorithm::ES256, signer(&in_set), "us", true),
        (Algorithm::ES256, signer(&in_set), "them", false),
        (Algorithm::ES256, signer(&unknown), "us", false),
        (Algorithm::HS256, public_as_secret, "us", false),
    ] {
        let claims = build_claims(json!({ "iss": issuer }));
        let token = jsonwebtoken::encode(&Header::new(algorithm), &claims, &key).unwrap();
        assert_eq!(can_log_in(&broker, "any", &token).await, expected, "{algorithm:?} {issuer}");
    }
}

#[tokio::test]
async fn a_changed_key_file_is_reloaded_unless_it_is_invalid() {
    let pairs =
        [(); 2].map(|()| rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap());
    let [old, new] = pairs.each_ref().map(|pair| {
        let key = EncodingKey::from_ec_pem(pair.serialize_pem().as_bytes()).unwrap();
        jsonwebtoken::encode(&Header::new(Algorithm::ES256), &build_claims(json!({})), &key)
            .unwrap()
    });
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, pairs[0].public_key_pem()).unwrap();
    let broker = BrokerProcess::start(&[&format!("--jwt-public-key={}", file.path().display())]);

    std::fs::write(&file, "half a key").unwrap();
    wait_until("the warning", async || broker.read_log().contains("keeping the old keys")).await;
    assert!(can_log_in(&broker, "any", &old).await);

    std::fs::write(&file, pairs[1].public_key_pem()).unwrap();
    wait_until("the new key", async || can_log_in(&broker, "any", &new).await).await;
    assert!(!can_log_in(&broker, "any", &old).await);
}

#[tokio::test]
async fn a_token_sent_as_the_user_name_is_not_logged() {
    let (broker, token) = (BrokerProcess::start(&[]), build_token(json!({})));
    assert_eq!(
        HttpClient::as_guest(&broker).as_user(&token, "").get_status("GET", "whoami").await,
        401
    );
    let mut stomp = StompClient::open(&broker, Listener::Stomp).await;
    assert_eq!(stomp.send_connect(&format!("login:{token}\npasscode:x")).await.command, "ERROR");
    assert!(AmqpClient::log_in(&broker, &token, "x", "%2f").await.is_err());
    let log = broker.read_log();
    assert!(log.contains("user '(a token)'") && !log.contains(&token[..20]), "{log}");
}

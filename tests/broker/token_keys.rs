//! The files that contain JWT verification keys.

use std::fs;

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE, URL_SAFE_NO_PAD};
use jsonwebtoken::{Algorithm, EncodingKey, Header};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use serde_json::json;
use tempfile::{NamedTempFile, TempDir};

use crate::harness::amqp::AmqpClient;
use crate::harness::{BrokerProcess, expect_command_error, wait_until};

/// Writes `contents` to a file, and returns the file and the flag that gives it to `setting`.
fn write_key_file(setting: &str, contents: impl ToString) -> (NamedTempFile, String) {
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, contents.to_string()).unwrap();
    let flag = format!("--{setting}={}", file.path().display());
    (file, flag)
}

fn get_start_error(setting: &str, contents: impl ToString) -> String {
    let ((_file, flag), data_dir) = (write_key_file(setting, contents), TempDir::new().unwrap());
    // The missing file stops a broker that accepts the keys.
    expect_command_error(
        BrokerProcess::build_serve_command(data_dir.path())
            .args([&flag, "--definitions=missing.json"]),
    )
}

fn generate_key_pair() -> KeyPair {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap()
}

async fn log_in(
    broker: &BrokerProcess,
    algorithm: Algorithm,
    key: &EncodingKey,
) -> lapin::Result<AmqpClient> {
    let claims = json!({
        "sub": "ann", "aud": "rabbitmq", "exp": 4_000_000_000u64, "scope": "rabbitmq.read:*/*",
    });
    let token = jsonwebtoken::encode(&Header::new(algorithm), &claims, key).unwrap();
    AmqpClient::log_in(broker, "any", &token, "%2f").await
}

async fn log_in_with_key_pair(broker: &BrokerProcess, pair: &KeyPair) -> lapin::Result<AmqpClient> {
    let key = EncodingKey::from_ec_pem(pair.serialize_pem().as_bytes()).unwrap();
    log_in(broker, Algorithm::ES256, &key).await
}

async fn accepts_key_pair(broker: &BrokerProcess, pair: &KeyPair) -> bool {
    log_in_with_key_pair(broker, pair).await.is_ok()
}

#[test]
fn a_short_shared_key_in_a_key_set_is_refused() {
    let build_jwk = |len| json!({ "kty": "oct", "k": URL_SAFE_NO_PAD.encode(vec![7; len]) });
    for len in [0, 1, 31] {
        let error = get_start_error("jwt-jwks", json!({ "keys": [build_jwk(32), build_jwk(len)] }));
        assert!(error.contains("keys[1]") && error.contains("at least 32 bytes"), "{error}");
    }
}

#[tokio::test]
async fn a_key_set_may_use_padded_base64_and_hold_encryption_keys() {
    let (pair, secret, wrapping_key) = (generate_key_pair(), [0xfb; 32], [1; 32]);
    let (x, y) = pair.public_key_raw()[1..].split_at(32);
    let keys = json!([
        { "kty": "EC", "crv": "P-256", "x": URL_SAFE.encode(x), "y": URL_SAFE.encode(y) },
        { "kty": "oct", "k": STANDARD.encode(secret) },
        { "kty": "oct", "alg": "A128KW", "k": URL_SAFE_NO_PAD.encode([1; 16]) },
        { "kty": "oct", "key_ops": ["wrapKey"], "k": URL_SAFE_NO_PAD.encode(wrapping_key) },
    ]);
    let (_file, flag) = write_key_file("jwt-jwks", json!({ "keys": keys }));
    let broker = BrokerProcess::start(&[&flag]);
    assert!(accepts_key_pair(&broker, &pair).await);
    for (secret, expected) in [(secret, true), (wrapping_key, false)] {
        let key = EncodingKey::from_secret(&secret).unwrap();
        assert_eq!(log_in(&broker, Algorithm::HS256, &key).await.is_ok(), expected);
    }
}

#[tokio::test]
async fn every_key_of_a_pem_file_is_used_except_those_of_a_certificates_issuers() {
    let [first, second, certified] = [(); 3].map(|()| generate_key_pair());
    let mut params = CertificateParams::default();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.distinguished_name.push(DnType::CommonName, "CA");
    let ca = CertifiedIssuer::self_signed(params, generate_key_pair()).unwrap();
    let certificate = CertificateParams::default().signed_by(&certified, &ca).unwrap();
    let blocks = [first.public_key_pem(), second.public_key_pem(), certificate.pem(), ca.pem()];
    let (_file, flag) = write_key_file("jwt-public-key", blocks.join("a comment\n"));
    let broker = BrokerProcess::start(&[&flag]);
    for (pair, expected) in [(&first, true), (&second, true), (&certified, true), (ca.key(), false)]
    {
        assert_eq!(accepts_key_pair(&broker, pair).await, expected);
    }

    let truncated = first.public_key_pem() + &second.public_key_pem()[..60];
    let error = get_start_error("jwt-public-key", truncated);
    assert!(error.contains("PEM block 2"), "{error}");
}

#[tokio::test]
async fn removing_a_key_closes_only_the_connections_that_it_verified() {
    let [removed, kept] = [(); 2].map(|()| generate_key_pair());
    let both = removed.public_key_pem() + &kept.public_key_pem();
    let (file, flag) = write_key_file("jwt-public-key", both);
    let broker = BrokerProcess::start(&[&flag]);
    let closed = log_in_with_key_pair(&broker, &removed).await.unwrap();
    let open = log_in_with_key_pair(&broker, &kept).await.unwrap();

    fs::write(&file, kept.public_key_pem()).unwrap();
    wait_until("the connection to close", async || !closed.connection.status().connected()).await;
    assert!(open.connection.create_channel().await.is_ok());
}

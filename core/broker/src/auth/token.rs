//! JSON Web Tokens as passwords.

use std::sync::{Arc, Weak};

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use jsonwebtoken::jwk::{AlgorithmParameters, Jwk, JwkSet, KeyOperations, PublicKeyUse};
use jsonwebtoken::{Algorithm, DecodingKey, DecodingKeyKind, Validation};
use parking_lot::RwLock;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Map, Value as Json};

use super::users::check_user_name;
use crate::model::clock::{Clock, Timestamp};
use crate::model::error::{Result, broker_error};

/// Anyone who has seen one token can brute-force the key offline. RFC 7518 requires this length for
/// HS256.
const SECRET_BYTES_MIN: usize = 32;

/// The largest accepted token. Typical tokens are under half of this, and it fits in every
/// protocol's login.
const TOKEN_BYTES_MAX: usize = 15 << 10;

/// The allowed clock skew: a token is used as soon as it is issued, and the issuer's clock may be
/// ahead.
const CLOCK_SKEW_MS: u64 = 60_000;

/// Which tokens are accepted.
#[derive(Clone)]
pub struct TokenSettings {
    /// The keys that verify signatures. With no key, no token is accepted.
    pub keys: TokenKeys,
    /// The required audience. Followed by a dot, it is also the prefix of the scopes.
    pub resource_server_id: String,
    /// The required value of the `iss` claim.
    pub issuer: Option<String>,
    /// The claim that names the user, with precedence over `sub` and `client_id`.
    pub user_claim: Option<String>,
}

impl Default for TokenSettings {
    fn default() -> Self {
        let resource_server_id = "rabbitmq".into();
        Self { keys: TokenKeys::default(), resource_server_id, issuer: None, user_claim: None }
    }
}

/// The current verification keys. Clones share them, so a clone can change a running broker's keys.
#[derive(Clone, Default)]
pub struct TokenKeys(Arc<RwLock<KeySet>>);

#[derive(Default)]
struct KeySet {
    /// These are the only strong references, so a removed key's [`Claims::key`] is dangling.
    keys: Vec<Arc<TokenKey>>,
    listeners: Vec<Weak<dyn KeyListener>>,
}

/// Is notified when a [`TokenKeys`] has changed.
pub(crate) trait KeyListener: Send + Sync {
    fn handle_key_change(self: Arc<Self>);
}

impl TokenKeys {
    /// Verifies tokens with `keys` from now on, and ends the logins that a removed key verified.
    pub fn set(&self, keys: Vec<TokenKey>) {
        let mut set = self.0.write();
        let reuse_existing = |key: TokenKey| {
            let existing = set.keys.iter().find(|existing| existing.is_same(&key));
            existing.cloned().unwrap_or_else(|| Arc::new(key))
        };
        set.keys = keys.into_iter().map(reuse_existing).collect();
        let listeners = Vec::from_iter(set.listeners.iter().filter_map(Weak::upgrade));
        drop(set);
        listeners.into_iter().for_each(KeyListener::handle_key_change);
    }

    /// Makes [`TokenKeys::set`] notify `listener`.
    pub(crate) fn add_listener(&self, listener: Weak<dyn KeyListener>) {
        let listeners = &mut self.0.write().listeners;
        listeners.retain(|listener| listener.strong_count() > 0);
        listeners.push(listener);
    }
}

/// A key that verifies signatures. The key determines the algorithm, so a token cannot make the
/// broker use a public key as a shared secret.
#[derive(Clone)]
pub struct TokenKey {
    id: Option<String>,
    key: DecodingKey,
    algorithms: Vec<Algorithm>,
}

impl TokenKey {
    /// Creates a key from a `secret` shared with the issuer, for HS256, HS384 and HS512.
    pub fn shared(secret: &[u8]) -> Result<Self> {
        let key =
            DecodingKey::from_secret(secret).ok().filter(|_| secret.len() >= SECRET_BYTES_MIN);
        key.map(Self::new).ok_or_else(|| {
            broker_error!(
                PreconditionFailed,
                "a shared key must have at least {SECRET_BYTES_MIN} bytes"
            )
        })
    }

    /// An RSA, P-256, P-384 or Ed25519 public key, from one PEM block.
    pub fn from_pem(pem: &[u8]) -> Result<Self> {
        if let count @ 2.. = memchr::memmem::find_iter(pem, b"-----BEGIN ").count() {
            return Err(broker_error!(PreconditionFailed, "expected one PEM block, found {count}"));
        }
        let decoders =
            [DecodingKey::from_rsa_pem, DecodingKey::from_ec_pem, DecodingKey::from_ed_pem];
        let key = decoders.iter().find_map(|decode| decode(pem).ok());
        key.filter(|_| memchr::memmem::find(pem, b"PRIVATE KEY").is_none())
            .map(Self::new)
            .ok_or_else(|| broker_error!(PreconditionFailed, "expected a public key in PEM format"))
    }

    /// The keys for signatures in a JSON Web Key Set. A shared key that is too short is an error.
    pub fn from_jwks(json: &str) -> Result<Vec<Self>> {
        let set: JwkSet = serde_json::from_str(json).map_err(|error| {
            broker_error!(PreconditionFailed, "invalid JSON Web Key Set at line {}", error.line())
        })?;
        let mut keys = Vec::new();
        for (index, jwk) in
            set.keys.into_iter().enumerate().filter(|(_, jwk)| is_for_signatures(jwk))
        {
            let key = Self::from_jwk(jwk)
                .map_err(|error| broker_error!(PreconditionFailed, "keys[{index}]: {error}"))?;
            if key.is_none() {
                tracing::warn!(
                    "ignoring keys[{index}] of the key set: it is malformed or of an unsupported type"
                );
            }
            keys.extend(key);
        }
        Some(keys)
            .filter(|keys| !keys.is_empty())
            .ok_or_else(|| broker_error!(PreconditionFailed, "the set has no key for signatures"))
    }

    /// `None` for a key that cannot be decoded, which RFC 7517 says to ignore.
    fn from_jwk(mut jwk: Jwk) -> Result<Option<Self>> {
        normalize_base64(&mut jwk.algorithm);
        let key = match &jwk.algorithm {
            AlgorithmParameters::OctetKey(key) => {
                let secret = URL_SAFE_NO_PAD.decode(&key.value).ok();
                secret.map(|secret| Self::shared(&secret)).transpose()?
            }
            _ => DecodingKey::from_jwk(&jwk).ok().map(Self::new),
        };
        Ok(key.map(|key| Self {
            algorithms: get_algorithm(&jwk).map_or(key.algorithms, |algorithm| vec![algorithm]),
            id: jwk.common.key_id,
            ..key
        }))
    }

    fn new(key: DecodingKey) -> Self {
        Self { id: None, algorithms: key.family().algorithms().into(), key }
    }

    /// Whether `other` verifies the same tokens.
    fn is_same(&self, other: &Self) -> bool {
        (&self.id, &self.algorithms, self.get_material())
            == (&other.id, &other.algorithms, other.get_material())
    }

    fn get_material(&self) -> [&[u8]; 2] {
        match self.key.kind() {
            DecodingKeyKind::SecretOrDer(bytes) => [bytes, &[]],
            DecodingKeyKind::RsaModulusExponent { n, e } => [n, e],
        }
    }
}

/// The signature algorithm that `jwk` is restricted to.
fn get_algorithm(jwk: &Jwk) -> Option<Algorithm> {
    jwk.common.key_algorithm.as_ref()?.to_string().parse().ok()
}

/// Whether `use`, `key_ops` and `alg` each allow signatures or are absent.
fn is_for_signatures(jwk: &Jwk) -> bool {
    let is_signature_operation =
        |operation: &_| matches!(operation, KeyOperations::Sign | KeyOperations::Verify);
    let operations = jwk.common.key_operations.as_ref();
    jwk.common.public_key_use != Some(PublicKeyUse::Encryption)
        && operations.is_none_or(|operations| operations.iter().any(is_signature_operation))
        && (jwk.common.key_algorithm.is_none() || get_algorithm(jwk).is_some())
}

/// Converts key material to unpadded base64url. Some issuers pad it, or use the standard alphabet.
fn normalize_base64(parameters: &mut AlgorithmParameters) {
    let fields = match parameters {
        AlgorithmParameters::EllipticCurve(key) => vec![&mut key.x, &mut key.y],
        AlgorithmParameters::RSA(key) => vec![&mut key.n, &mut key.e],
        AlgorithmParameters::OctetKey(key) => vec![&mut key.value],
        AlgorithmParameters::OctetKeyPair(key) => vec![&mut key.x],
        _ => Vec::new(),
    };
    for field in fields {
        *field = field.trim_end_matches('=').replace('+', "-").replace('/', "_");
    }
}

/// The claims of a valid token.
pub(crate) struct Claims {
    pub user: String,
    /// The scopes for this broker, without their prefix.
    pub scopes: Vec<String>,
    pub expires_at: Timestamp,
    /// The key that verified the token. `None` for claims from a stored session's record.
    pub key: Option<Weak<TokenKey>>,
}

/// Whether `text` has three dot-separated parts, of which the first begins with a base64-encoded
/// `{`.
pub(crate) fn looks_like_token(text: &[u8]) -> bool {
    text.starts_with(b"ey") && memchr::memchr_iter(b'.', text).count() == 2
}

impl TokenSettings {
    /// Whether `password` should be tried as a token.
    pub(crate) fn is_token(&self, password: &[u8]) -> bool {
        looks_like_token(password) && !self.keys.0.read().keys.is_empty()
    }

    /// Verifies `token` and returns its claims. A token's times are wall-clock times; its expiry is
    /// returned in broker time.
    pub(crate) fn parse_token(&self, token: &[u8], clock: &Clock) -> Result<Claims> {
        let now = clock.get_wall_time();
        let build_error = |reason: &str| broker_error!(AccessRefused, "invalid JWT: {reason}");
        let (claims, key) = self.verify(token).map_err(|reason| build_error(&reason))?;
        let get_time = |name| Some(Timestamp((claims.get(name)?.as_f64()? * 1000.0) as u64));
        let expires_at = get_time("exp")
            .filter(|&time| time > now)
            .ok_or_else(|| build_error("exp is not in the future, so the token has expired"))?;
        if get_time("nbf").is_some_and(|time| time > now.after(CLOCK_SKEW_MS)) {
            return Err(build_error(
                "nbf is later than the current time plus the allowed clock skew",
            ));
        }
        let mut names = self.user_claim.as_deref().into_iter().chain(["sub", "client_id"]);
        let user = names.find_map(|name| claims.get(name)?.as_str());
        let user = user.filter(|user| check_user_name(user).is_ok());
        let user = user.ok_or_else(|| build_error("no claim contains a valid user name"))?;
        let lists = match claims.get("scope") {
            Some(Json::Array(lists)) => &lists[..],
            list => list.map(std::slice::from_ref).unwrap_or_default(),
        };
        let prefix = format!("{}.", self.resource_server_id);
        let scopes = lists.iter().filter_map(Json::as_str).flat_map(str::split_whitespace);
        let scopes =
            scopes.filter_map(|scope| substitute_claims(scope.strip_prefix(&prefix)?, &claims));
        let expires_at = Timestamp(clock.now().0.saturating_add(expires_at.0 - now.0));
        Ok(Claims { user: user.into(), scopes: scopes.collect(), expires_at, key: Some(key) })
    }

    /// Checks everything except `exp` and `nbf`, which are compared with the broker's clock.
    fn verify(&self, token: &[u8]) -> Result<(Map<String, Json>, Weak<TokenKey>), String> {
        if token.len() > TOKEN_BYTES_MAX {
            return Err(format!("the token exceeds {TOKEN_BYTES_MAX} bytes"));
        }
        let header = jsonwebtoken::decode_header(token).map_err(|_| "cannot decode the header")?;
        let mut validation = Validation::new(header.alg);
        validation.validate_exp = false;
        validation.set_required_spec_claims(&["exp", "aud"]);
        validation.set_audience(&[&self.resource_server_id]);
        if let Some(issuer) = &self.issuer {
            validation.required_spec_claims.insert("iss".into());
            validation.set_issuer(&[issuer]);
        }
        let mut reason = "no key matches the header's alg and kid".into();
        let set = self.keys.0.read();
        for key in set.keys.iter().filter(|key| key.algorithms.contains(&header.alg)) {
            if key.id.is_none() || header.kid.is_none() || key.id == header.kid {
                match jsonwebtoken::decode(token, &key.key, &validation) {
                    Ok(token) => return Ok((token.claims, Arc::downgrade(key))),
                    Err(error) => reason = error.to_string().escape_debug().to_string(),
                }
            }
        }
        Err(reason)
    }
}

/// Replaces each `{name}` with the string claim of that name. A scope is dropped if its claim
/// contains a wildcard, which would cover other users' keys in a binding. In the key part a claim
/// is one word, with `/` for `.` as in an MQTT topic level; otherwise `ann` would have the keys of
/// `ann.lee`.
fn substitute_claims(scope: &str, claims: &Map<String, Json>) -> Option<String> {
    let mut parts = scope.split('{');
    let mut output = parts.next()?.to_owned();
    for part in parts {
        let claim = part.split_once('}').filter(|(name, _)| *name != "vhost");
        match claim.and_then(|(name, remaining)| Some((claims.get(name)?.as_str()?, remaining))) {
            Some((value, _)) if value.contains(['*', '#']) => return None,
            Some((value, remaining)) if output.matches('/').count() == 2 => {
                output.extend([&encode_scope_part(&value.replace('.', "/")), remaining])
            }
            Some((value, remaining)) => output.extend([&encode_scope_part(value), remaining]),
            None => output.extend(["{", part]),
        }
    }
    (output.len() <= TOKEN_BYTES_MAX).then_some(output)
}

/// Percent-encodes `text`, so that it matches literally in a scope.
pub(super) fn encode_scope_part(text: &str) -> String {
    utf8_percent_encode(text, NON_ALPHANUMERIC).to_string()
}

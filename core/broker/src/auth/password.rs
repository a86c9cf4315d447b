//! Stored passwords: a salt, followed by a digest of the salt and the password.

use std::sync::OnceLock;

use argon2::{Argon2, Params};
use base64::prelude::{BASE64_STANDARD, Engine};
use md5::Md5;
use sha2::{Digest, Sha256, Sha512};
use subtle::ConstantTimeEq;

use crate::model::error::{Result, broker_error};

/// Argon2id with 19 MiB, two passes and one lane: OWASP's recommended minimum. Stored hashes do not
/// record these parameters, so other values need another algorithm name.
const ARGON2_MEMORY_KIB: u32 = 19 << 10;
const ARGON2_PASSES: u32 = 2;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Algorithm {
    Sha256,
    Sha512,
    Md5,
    Argon2,
}

impl Algorithm {
    const ALL: [Self; 4] = [Self::Sha256, Self::Sha512, Self::Md5, Self::Argon2];

    fn name(self) -> &'static str {
        match self {
            Self::Sha256 => "rabbit_password_hashing_sha256",
            Self::Sha512 => "rabbit_password_hashing_sha512",
            Self::Md5 => "rabbit_password_hashing_md5",
            Self::Argon2 => "trivium_password_hashing_argon2id",
        }
    }

    fn salt_len(self) -> usize {
        if self == Self::Argon2 { 16 } else { 4 }
    }

    fn digest_len(self) -> usize {
        match self {
            Self::Md5 => 16,
            Self::Sha256 | Self::Argon2 => 32,
            Self::Sha512 => 64,
        }
    }

    pub(crate) fn compute_digest(self, salt: &[u8], password: &[u8]) -> Vec<u8> {
        fn compute_salted<D: Digest>(salt: &[u8], password: &[u8]) -> Vec<u8> {
            D::new().chain_update(salt).chain_update(password).finalize().to_vec()
        }
        match self {
            Self::Sha256 => compute_salted::<Sha256>(salt, password),
            Self::Sha512 => compute_salted::<Sha512>(salt, password),
            Self::Md5 => compute_salted::<Md5>(salt, password),
            Self::Argon2 => {
                let mut digest = vec![0; self.digest_len()];
                Params::new(ARGON2_MEMORY_KIB, ARGON2_PASSES, 1, None)
                    .map(|params| Argon2::new(argon2::Algorithm::Argon2id, <_>::default(), params))
                    .and_then(|argon2| argon2.hash_password_into(password, salt, &mut digest))
                    .expect("the argon2 parameters are valid, and 19 MiB can be allocated");
                digest
            }
        }
    }
}

/// A salted password hash, in the form that definitions files use.
#[derive(Clone, PartialEq, Eq)]
pub struct PasswordHash {
    algorithm: Algorithm,
    bytes: Box<[u8]>,
}

impl PasswordHash {
    /// Parses a `password_hash` and its `hashing_algorithm`, which defaults to RabbitMQ's SHA-256.
    pub fn import(base64: &str, algorithm: Option<&str>) -> Result<Self> {
        let name = algorithm.unwrap_or(Algorithm::Sha256.name());
        let algorithm = Algorithm::ALL.into_iter().find(|algorithm| algorithm.name() == name);
        let algorithm = algorithm.ok_or_else(|| {
            broker_error!(PreconditionFailed, "unknown hashing algorithm '{name}'")
        })?;
        match BASE64_STANDARD.decode(base64) {
            Ok(bytes) if bytes.len() == algorithm.salt_len() + algorithm.digest_len() => {
                Ok(Self { algorithm, bytes: bytes.into() })
            }
            _ => Err(broker_error!(
                PreconditionFailed,
                "password_hash is not a valid base64-encoded {name} hash"
            )),
        }
    }

    /// Hashes `password` with RabbitMQ's salted SHA-256, the default algorithm of definitions
    /// files.
    pub fn sha256(password: &str) -> Self {
        Self::from_password(password.as_bytes(), Algorithm::Sha256)
    }

    /// The `password_hash` value for a definitions file.
    pub fn to_base64(&self) -> String {
        BASE64_STANDARD.encode(&self.bytes)
    }

    /// The `hashing_algorithm` value for a definitions file.
    pub fn algorithm(&self) -> &'static str {
        self.algorithm.name()
    }

    /// Whether the algorithm is argon2, the only one that RabbitMQ cannot verify.
    pub fn is_argon2(&self) -> bool {
        self.algorithm == Algorithm::Argon2
    }

    pub(crate) fn from_password(password: &[u8], algorithm: Algorithm) -> Self {
        let mut salt = vec![0; algorithm.salt_len()];
        getrandom::fill(&mut salt).expect("the system's random number generator is available");
        let digest = algorithm.compute_digest(&salt, password);
        Self { algorithm, bytes: [salt, digest].concat().into() }
    }

    /// As in RabbitMQ, an empty password never matches.
    fn matches(&self, password: &[u8]) -> bool {
        let (salt, digest) = self.bytes.split_at(self.algorithm.salt_len());
        !password.is_empty() && self.algorithm.compute_digest(salt, password).ct_eq(digest).into()
    }
}

/// A user's password. A password change replaces the whole value, which discards `verified`.
pub(crate) struct Password {
    pub hash: PasswordHash,
    /// The password was imported as a hash, or is the default password of `guest`. It is never
    /// rehashed, so that it can be exported to the system it came from.
    pub is_imported: bool,
    /// A fast hash of the password that argon2 has verified, kept only in memory. All later logins
    /// are accepted or rejected with it.
    verified: OnceLock<PasswordHash>,
}

impl Password {
    pub fn new(hash: PasswordHash, is_imported: bool) -> Self {
        Self { hash, is_imported, verified: OnceLock::new() }
    }

    /// Takes tens of milliseconds with argon2.
    pub(crate) fn from_plaintext(password: &[u8], algorithm: Algorithm) -> Self {
        let stored = Self::new(PasswordHash::from_password(password, algorithm), false);
        stored.cache_verified(password);
        stored
    }

    /// Whether `candidate` is the password, or `None` if deciding that needs argon2.
    pub(crate) fn check_without_argon2(&self, candidate: &[u8]) -> Option<bool> {
        let fast_hash = if self.hash.is_argon2() { self.verified.get()? } else { &self.hash };
        Some(fast_hash.matches(candidate))
    }

    /// May take tens of milliseconds.
    pub(crate) fn check(&self, candidate: &[u8]) -> bool {
        self.check_without_argon2(candidate).unwrap_or_else(|| {
            let is_correct = self.hash.matches(candidate);
            if is_correct {
                self.cache_verified(candidate);
            }
            is_correct
        })
    }

    fn cache_verified(&self, password: &[u8]) {
        if self.hash.is_argon2() {
            self.verified.get_or_init(|| PasswordHash::from_password(password, Algorithm::Sha256));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn argon2_is_needed_until_the_correct_password_is_verified() {
        let stored = Password::new(PasswordHash::from_password(b"right", Algorithm::Argon2), false);
        assert!(!stored.check(b"wrong"));
        assert_eq!(stored.check_without_argon2(b"right"), None);
        assert!(stored.check(b"right"));
        assert_eq!(stored.check_without_argon2(b"right"), Some(true));
        assert_eq!(stored.check_without_argon2(b"wrong"), Some(false));
    }

    #[test]
    fn empty_password_never_matches() {
        assert!(!Password::from_plaintext(b"", Algorithm::Sha256).check(b""));
    }
}

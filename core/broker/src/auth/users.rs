//! The registry of stored users.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Unbounded};

use foldhash::HashMap;
use parking_lot::{Mutex, RwLock};

use super::permission_pattern::{PermissionPattern, is_separator};
use super::rate_limit::LoginRateLimiter;
use super::user::User;
use super::verifier::Verifier;
use crate::model::error::{Error, Result, broker_error};
use crate::model::limits::NAME_BYTES_MAX;

#[derive(Default)]
pub(crate) struct UserRegistry {
    pub(crate) by_name: RwLock<BTreeMap<Box<str>, User>>,
    /// Interned patterns, since many users typically have the same ones.
    patterns: Mutex<HashMap<Box<str>, PermissionPattern>>,
    pub(crate) verifier: Verifier,
    pub(crate) rate_limiter: LoginRateLimiter,
    /// Held while an admin call runs argon2, so that concurrent calls need the memory of only one.
    pub(crate) hashing_lock: Mutex<()>,
}

/// Fails if `name` is not a valid user name.
pub fn check_user_name(name: &str) -> Result<()> {
    if name.is_empty() || name.contains(char::is_control) {
        let requirement = "a user name must not be empty or contain control characters";
        return Err(broker_error!(PreconditionFailed, "{requirement}"));
    }
    crate::model::message::check_len("user name", name.as_bytes(), NAME_BYTES_MAX)
}

impl UserRegistry {
    pub fn get(&self, name: &str) -> Option<User> {
        self.by_name.read().get(name).cloned()
    }

    pub fn get_or_error(&self, name: &str) -> Result<User> {
        self.get(name).ok_or_else(|| build_no_user_error(name))
    }

    /// Returns all users, sorted by name.
    pub fn list_users(&self) -> Vec<User> {
        self.by_name.read().values().cloned().collect()
    }

    pub fn intern_pattern(&self, text: &str) -> PermissionPattern {
        let mut patterns = self.patterns.lock();
        if patterns.len() == patterns.capacity() {
            patterns.retain(|_, pattern| !pattern.is_unused());
            let len = patterns.len();
            patterns.reserve(len + 1);
        }
        patterns.entry(text.into()).or_insert_with(|| PermissionPattern::new(text)).clone()
    }

    /// Blocks while argon2 runs.
    pub fn check_password(&self, user: &User, candidate: &[u8]) -> bool {
        let password = user.read_record().password.clone();
        let _hashing_guard = self.hashing_lock.lock();
        password.is_some_and(|password| password.check(candidate))
    }
}

/// Adds `user`, and marks each name that is now a prefix of another in whole words.
pub(crate) fn insert_user(users: &mut BTreeMap<Box<str>, User>, user: User) {
    let name = user.name();
    for (index, _) in name.bytes().enumerate().filter(|&(_, byte)| is_separator(byte)) {
        if let Some(shorter) = users.get(&name[..index]) {
            shorter.mark_as_name_prefix();
        }
    }
    let later = users.range::<str, _>((Excluded(name), Unbounded));
    let mut suffixes = later.map_while(|(other, _)| other.strip_prefix(name));
    if suffixes.any(|suffix| is_separator(suffix.as_bytes()[0])) {
        user.mark_as_name_prefix();
    }
    users.insert(user.name().into(), user);
}

pub(crate) fn build_no_user_error(name: &str) -> Error {
    broker_error!(NotFound, "no user '{name}'")
}

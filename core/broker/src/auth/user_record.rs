//! A user's mutable state, and its encoding as tables.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use super::password::{Password, PasswordHash};
use super::permission_pattern::PermissionPattern;
use super::permissions::{PermissionPatterns, VhostPermissions};
use super::token::{Claims, TokenKey};
use crate::model::clock::Timestamp;
use crate::model::message::table::{ArrayBuf, Table, TableBuf, Value};

/// Limits on what one user may have open, across all vhosts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct UserLimits {
    /// Connections of any protocol.
    pub max_connections: Option<u64>,
    /// AMQP channels.
    pub max_channels: Option<u64>,
}

#[derive(Default)]
pub(crate) struct UserRecord {
    pub password: Option<Arc<Password>>,
    /// Incremented when the password or the tags change.
    pub credential_serial: u32,
    pub tags: Vec<String>,
    pub limits: UserLimits,
    /// By vhost. A token's permissions are created on first access to each vhost.
    pub permissions: BTreeMap<Box<str>, Arc<VhostPermissions>>,
    /// A token's scopes.
    pub scopes: Vec<String>,
    /// A token's expiry.
    pub expires_at: Option<Timestamp>,
    /// The key that verified a token.
    pub token_key: Option<Weak<TokenKey>>,
    pub is_deleted: bool,
}

impl UserRecord {
    pub(super) fn from_token(Claims { scopes, expires_at, key, .. }: Claims) -> Self {
        let tags = scopes.iter().filter_map(|scope| scope.strip_prefix("tag:")).map(Into::into);
        let (tags, expires_at) = (tags.collect(), Some(expires_at));
        Self { tags, scopes, expires_at, token_key: key, ..Self::default() }
    }

    /// Copies the fields that are stored under the user's own key.
    pub(crate) fn clone_without_permissions(&self) -> Self {
        let Self { credential_serial, limits, .. } = *self;
        let (password, tags) = (self.password.clone(), self.tags.clone());
        Self { password, credential_serial, tags, limits, ..Self::default() }
    }

    /// Takes the stored fields from `new`. An unchanged password keeps its cached verification.
    pub(crate) fn update_from(&mut self, new: Self) {
        let get_hash = |user_record: &Self| {
            user_record.password.as_ref().map(|password| password.hash.clone())
        };
        if get_hash(self) != get_hash(&new) {
            self.password = new.password;
        }
        (self.credential_serial, self.tags, self.limits) =
            (new.credential_serial, new.tags, new.limits);
    }

    /// Makes all clients fetch their permissions again.
    pub(crate) fn invalidate_permissions(&mut self) {
        std::mem::take(&mut self.permissions)
            .values()
            .for_each(|permissions| permissions.invalidate());
    }

    /// Encodes a stored user. Its permissions are stored under separate keys.
    pub(crate) fn encode(&self) -> TableBuf {
        let encode_limit =
            |limit: Option<u64>| limit.and_then(|max| max.try_into().ok()).unwrap_or(-1);
        let mut record = TableBuf::default()
            .with("tags", &to_text_array(self.tags.iter().map(String::as_str)))
            .with("max_connections", encode_limit(self.limits.max_connections))
            .with("max_channels", encode_limit(self.limits.max_channels))
            .with("serial", i64::from(self.credential_serial));
        if let Some(password) = &self.password {
            record.push("hash", password.hash.to_base64().as_str());
            record.push("algorithm", password.hash.algorithm());
            record.push("imported", password.is_imported);
        }
        record
    }

    pub(crate) fn decode(record: Table<'_>) -> crate::model::error::Result<Self> {
        let get_text = |name| record.get(name).and_then(Value::as_str);
        let get_unsigned = |name| u64::try_from(record.get(name)?.as_int()?).ok();
        let hash = get_text("hash").map(|hash| PasswordHash::import(hash, get_text("algorithm")));
        let to_password = |hash| Arc::new(Password::new(hash, record.is_set("imported")));
        Ok(Self {
            password: hash.transpose()?.map(to_password),
            credential_serial: get_unsigned("serial").unwrap_or(0) as u32,
            tags: iter_texts(record.get("tags")).map(Into::into).collect(),
            limits: UserLimits {
                max_connections: get_unsigned("max_connections"),
                max_channels: get_unsigned("max_channels"),
            },
            ..Self::default()
        })
    }
}

impl PermissionPatterns {
    pub(crate) fn encode(&self) -> TableBuf {
        let mut topics = TableBuf::default();
        for (exchange, key_patterns) in &self.topics {
            topics.push(
                &**exchange,
                &to_text_array(key_patterns.iter().map(PermissionPattern::as_str)),
            );
        }
        let names = to_text_array(self.names.iter().flatten().map(PermissionPattern::as_str));
        TableBuf::default().with("names", &names).with("topics", &topics)
    }

    pub(crate) fn decode(record: Table<'_>, compile: impl Fn(&str) -> PermissionPattern) -> Self {
        let decode_patterns = |array| Vec::from_iter(iter_texts(array).map(&compile));
        let topics = record.get("topics").and_then(Value::as_table).unwrap_or_default();
        let topics = topics.fields().filter_map(|field| {
            let key_patterns = decode_patterns(Some(field.value)).try_into().ok()?;
            Some((String::from_utf8_lossy(field.name).into(), key_patterns))
        });
        Self {
            names: decode_patterns(record.get("names")).try_into().ok(),
            topics: topics.collect(),
        }
    }
}

pub(super) fn to_text_array<'a>(texts: impl Iterator<Item = &'a str>) -> ArrayBuf {
    texts.map(Value::from).collect()
}

pub(super) fn iter_texts(array: Option<Value<'_>>) -> impl Iterator<Item = &str> {
    array.into_iter().flat_map(Value::items).filter_map(Value::as_str)
}

//! The identity for which a permission is checked: a client, or a user who is not connected to this
//! node.

use std::fmt;

use super::permission_pattern::Variables;
use super::permissions::{Permission, RequiredKeys, to_permission_name};
use super::user::User;
use super::users::UserRegistry;
use crate::model::clock::Clock;
use crate::model::error::{Error, broker_error};
use crate::model::message::table::{Table, TableBuf, Value};

/// What permission checks need to know about a vhost's exchanges.
pub(crate) trait ExchangeLookup {
    /// Whether the exchange `name` exists and has the type `topic`.
    fn is_topic(&self, name: &[u8]) -> bool;
}

/// The client whose permissions are checked, and its vhost.
pub(crate) struct AuthContext<'a> {
    pub user: &'a User,
    pub vhost_name: &'a str,
    pub users: &'a UserRegistry,
    pub exchanges: &'a dyn ExchangeLookup,
    pub client_id: Option<&'a str>,
    /// The client's keys are MQTT topics, with `/` and `.` swapped.
    pub swaps_keys: bool,
}

impl AuthContext<'_> {
    /// Serializes the identity for [`Principal::from_record`], for use after a restart or on
    /// another node.
    pub fn to_record(&self) -> TableBuf {
        let mut record = self.user.to_record();
        if let Some(client_id) = self.client_id {
            record.push("client_id", client_id);
        }
        record.with("swaps_keys", self.swaps_keys)
    }

    #[inline]
    pub(super) fn get_variables(&self) -> Variables<'_> {
        Variables {
            values: [Some(self.user.name()), Some(self.vhost_name), self.client_id],
            is_swapped: false,
            rejects_wildcards: false,
            other_users: self.user.is_name_prefix().then_some(self.users),
        }
    }

    #[inline]
    pub(super) fn get_key_variables(&self, permission: Permission) -> Variables<'_> {
        let rejects_wildcards = permission == Permission::Read;
        Variables { is_swapped: self.swaps_keys, rejects_wildcards, ..self.get_variables() }
    }

    #[cold]
    pub fn build_access_error(
        &self,
        permission: Permission,
        resource: fmt::Arguments<'_>,
    ) -> Error {
        let (permission, vhost, user) = (permission.name(), self.vhost_name, self.user.name());
        broker_error!(
            AccessRefused,
            "{permission} access to {resource} in vhost '{vhost}' refused for user '{user}'"
        )
    }

    #[cold]
    pub fn build_key_error(
        &self,
        permission: Permission,
        exchange: &[u8],
        keys: RequiredKeys<'_>,
    ) -> Error {
        let keys = match keys {
            RequiredKeys::One(key) => format!("topic '{}'", String::from_utf8_lossy(key)),
            RequiredKeys::Any => "any topic".into(),
            RequiredKeys::All => "all topics".into(),
        };
        let exchange = String::from_utf8_lossy(to_permission_name(exchange));
        self.build_access_error(permission, format_args!("{keys} in exchange '{exchange}'"))
    }
}

/// An owned [`AuthContext`] that outlives the client's call: the author of a binding, or a queue's
/// consumer.
#[derive(Clone)]
pub(crate) struct Principal {
    pub user: User,
    pub client_id: Option<Box<str>>,
    pub swaps_keys: bool,
}

impl Principal {
    pub fn new(auth_context: &AuthContext<'_>) -> Self {
        let client_id = auth_context.client_id.map(Into::into);
        Self { user: auth_context.user.clone(), client_id, swaps_keys: auth_context.swaps_keys }
    }

    pub fn from_record(record: Table<'_>, users: &UserRegistry, clock: &Clock) -> Self {
        Self {
            user: User::from_record(record, users, clock),
            client_id: record.get("client_id").and_then(Value::as_str).map(Into::into),
            swaps_keys: record.is_set("swaps_keys"),
        }
    }
}

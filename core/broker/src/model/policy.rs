//! Policies: arguments that an operator gives to all queues or exchanges whose names match.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::arguments::check_policy_key;
use super::error::{Result, broker_error};
use super::limits::NAME_BYTES_MAX;
use super::message::table::{Field, Table, TableBuf, Value};
use super::pattern::Pattern;

pub(crate) const ALTERNATE_EXCHANGE_KEY: &str = "alternate-exchange";

/// Keys for RabbitMQ's mirrors, storage engines and plugins. They are stored, and have no effect.
const IGNORED_KEYS: &[&str] = &[
    "ha-mode",
    "ha-params",
    "ha-sync-mode",
    "ha-sync-batch-size",
    "ha-promote-on-shutdown",
    "ha-promote-on-failure",
    "queue-master-locator",
    "target-group-size",
    "max-age",
    "stream-max-segment-size-bytes",
    "stream-filter-size-bytes",
    "initial-cluster-size",
    "consumer-disconnected-timeout",
    "federation-upstream",
    "federation-upstream-set",
    "federation-upstream-pattern",
    "shards-per-node",
    "routing-key",
];

/// The keys that RabbitMQ supports only for streams.
const STREAM_KEYS: &[&str] = &["max-age", "stream-max-segment-size-bytes", "initial-cluster-size"];

/// The keys that RabbitMQ supports for quorum queues and not for classic queues.
const QUORUM_KEYS: &[&str] = &[
    "delivery-limit",
    "dead-letter-strategy",
    "max-in-memory-length",
    "max-in-memory-bytes",
    "target-group-size",
];

/// The keys that RabbitMQ supports for classic queues and not for quorum queues.
const CLASSIC_KEYS: &[&str] = &[
    "queue-mode",
    "queue-master-locator",
    "ha-mode",
    "ha-params",
    "ha-sync-mode",
    "ha-promote-on-shutdown",
    "ha-promote-on-failure",
];

/// Who sets a policy. At most one policy of each kind applies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum PolicyKind {
    /// Set by a vhost's users. A queue's own arguments take precedence, but of two limits the
    /// smaller applies.
    User,
    /// Set by the broker's operator. It takes precedence over arguments and user policies, but of
    /// two limits the smaller applies.
    Operator,
}

/// The kinds of resource that a policy applies to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ApplyTo {
    /// Queues and exchanges.
    #[default]
    All,
    /// Exchanges.
    Exchanges,
    /// Queues of any type.
    Queues,
    /// Queues that are not declared as quorum queues.
    ClassicQueues,
    /// Queues that are declared as quorum queues.
    QuorumQueues,
    /// Nothing, since there are no streams.
    Streams,
}

impl ApplyTo {
    const NAMES: [(Self, &str); 6] = [
        (Self::All, "all"),
        (Self::Exchanges, "exchanges"),
        (Self::Queues, "queues"),
        (Self::ClassicQueues, "classic_queues"),
        (Self::QuorumQueues, "quorum_queues"),
        (Self::Streams, "streams"),
    ];

    /// The value of RabbitMQ's `apply-to` field.
    pub fn name(self) -> &'static str {
        Self::NAMES[self as usize].1
    }

    /// Parses the `apply-to` value `name`.
    pub fn parse(name: &str) -> Result<Self> {
        let found = Self::NAMES.into_iter().find(|(_, known_name)| *known_name == name);
        found.map(|(apply_to, _)| apply_to).ok_or_else(|| {
            let names = Self::NAMES.map(|(_, name)| name).join(", ");
            broker_error!(PreconditionFailed, "apply-to '{name}' is not one of {names}")
        })
    }

    fn covers(self, resource_kind: Self) -> bool {
        self == resource_kind
            || self == Self::All
            || (self == Self::Queues && resource_kind != Self::Exchanges)
    }
}

/// A policy. Of those that match a name, the one with the highest priority applies; ties go to the
/// first by name.
#[derive(Clone, Debug)]
pub struct Policy {
    /// The policy's name.
    pub name: String,
    /// Whether it is a user policy or an operator policy.
    pub kind: PolicyKind,
    /// The names that the policy applies to.
    pub pattern: Pattern,
    /// The kinds of resource that the policy applies to.
    pub apply_to: ApplyTo,
    /// The policy's priority among those that match.
    pub priority: i64,
    /// Queue arguments without their `x-`, and `alternate-exchange`.
    pub definition: TableBuf,
}

impl Policy {
    pub(crate) fn check(&self) -> Result<()> {
        crate::model::message::check_len("policy name", self.name.as_bytes(), NAME_BYTES_MAX)?;
        let build_error =
            |reason| broker_error!(PreconditionFailed, "invalid policy '{}': {reason}", self.name);
        if self.definition.as_table().is_empty() {
            return Err(build_error("the definition is empty".into()));
        }
        for Field { name, value, .. } in self.definition.as_table().fields() {
            let key = &*String::from_utf8_lossy(name);
            let result = match key {
                ALTERNATE_EXCHANGE_KEY => {
                    Some(value.as_str().map(drop).ok_or("expected a string".into()))
                }
                _ if IGNORED_KEYS.contains(&key) => Some(Ok(())),
                _ => check_policy_key(key, value),
            };
            result
                .ok_or_else(|| build_error(format!("'{key}' is not a recognised policy setting")))?
                .map_err(|reason| build_error(format!("{key}: {reason}")))?;
        }
        Ok(())
    }

    /// Whether the policy applies to the queue or exchange `name` of kind `resource_kind`.
    ///
    /// As in RabbitMQ, a policy with a key of another queue type is skipped entirely: otherwise a
    /// retention policy for streams would truncate queues. That rule does not apply if `apply_to`
    /// equals `resource_kind`.
    pub(crate) fn applies_to(&self, resource_kind: ApplyTo, name: &str) -> bool {
        let unsupported_keys: &[&[&str]] = match resource_kind {
            _ if self.apply_to == resource_kind => &[],
            ApplyTo::ClassicQueues => &[STREAM_KEYS, QUORUM_KEYS],
            ApplyTo::QuorumQueues => &[STREAM_KEYS, CLASSIC_KEYS],
            _ => &[],
        };
        let has_key = |key: &&str| self.definition.as_table().get(key).is_some();
        self.apply_to.covers(resource_kind)
            && self.pattern.matches(name)
            && !unsupported_keys.iter().any(|keys| keys.iter().any(has_key))
    }

    pub(crate) fn encode(&self) -> TableBuf {
        TableBuf::default()
            .with("name", self.name.as_str())
            .with("operator", self.kind == PolicyKind::Operator)
            .with("pattern", self.pattern.as_str())
            .with("apply_to", self.apply_to.name())
            .with("priority", self.priority)
            .with("definition", Value::Table(self.definition.as_table()))
    }

    pub(crate) fn decode(table: Table<'_>) -> Result<Self> {
        let get_text = |name| table.get(name).and_then(Value::as_str).unwrap_or_default();
        Ok(Self {
            name: get_text("name").into(),
            kind: if table.is_set("operator") { PolicyKind::Operator } else { PolicyKind::User },
            pattern: Pattern::from_stored(get_text("pattern")),
            apply_to: ApplyTo::parse(get_text("apply_to"))?,
            priority: table.get("priority").and_then(Value::as_int).unwrap_or(0),
            definition: table
                .get("definition")
                .and_then(Value::as_table)
                .unwrap_or_default()
                .into(),
        })
    }
}

/// The policies of a vhost.
#[derive(Default)]
pub(crate) struct Policies(pub BTreeMap<(PolicyKind, String), Arc<Policy>>);

impl Policies {
    pub fn find_applicable(&self, resource_kind: ApplyTo, name: &str) -> AppliedPolicies {
        let find_best = |kind| {
            let applies = |policy: &&Arc<Policy>| {
                policy.kind == kind && policy.applies_to(resource_kind, name)
            };
            self.0.values().filter(applies).min_by_key(|policy| Reverse(policy.priority)).cloned()
        };
        AppliedPolicies {
            user: find_best(PolicyKind::User),
            operator: find_best(PolicyKind::Operator),
        }
    }
}

/// The policies that apply to one queue or exchange.
#[derive(Clone, Debug, Default)]
pub struct AppliedPolicies {
    /// The [user policy](PolicyKind::User).
    pub user: Option<Arc<Policy>>,
    /// The [operator policy](PolicyKind::Operator).
    pub operator: Option<Arc<Policy>>,
}

impl AppliedPolicies {
    /// Returns the merged definition of both policies.
    pub fn definition(&self) -> TableBuf {
        let (user, operator) = (get_definition(&self.user), get_definition(&self.operator));
        let fields = operator
            .fields()
            .chain(user.fields().filter(|field| operator.get(field.name).is_none()));
        let mut merged = TableBuf::default();
        for Field { name, .. } in fields {
            if let Some(value) = self.get_effective_value(name, None) {
                merged.push(name, value);
            }
        }
        merged
    }

    /// Returns the effective value of `key`, given the value that the resource was `declared` with.
    pub(crate) fn get_effective_value<'a>(
        &'a self,
        key: &[u8],
        declared: Option<Value<'a>>,
    ) -> Option<Value<'a>> {
        let (user, operator) = (get_definition(&self.user), get_definition(&self.operator));
        [operator.get(key), declared, user.get(key)].into_iter().flatten().reduce(|first, next| {
            // A negative limit means unlimited, so it compares as the largest.
            match (first, next) {
                (Value::Int(a), Value::Int(b)) if (b as u64) < (a as u64) => next,
                _ => first,
            }
        })
    }

    /// Whether the policy `name` of `kind` is one of these.
    pub(crate) fn contains(&self, kind: PolicyKind, name: &str) -> bool {
        [&self.user, &self.operator]
            .into_iter()
            .flatten()
            .any(|policy| policy.kind == kind && policy.name == name)
    }

    pub(crate) fn is_same(&self, other: &Self) -> bool {
        let get_pointer = |policy: &Option<Arc<Policy>>| policy.as_ref().map(Arc::as_ptr);
        get_pointer(&self.user) == get_pointer(&other.user)
            && get_pointer(&self.operator) == get_pointer(&other.operator)
    }
}

fn get_definition(policy: &Option<Arc<Policy>>) -> Table<'_> {
    policy.as_ref().map(|policy| policy.definition.as_table()).unwrap_or_default()
}

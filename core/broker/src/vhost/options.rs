//! A vhost's options. The store has them as a table, under `v` and the vhost's name.

use std::sync::atomic::Ordering::Relaxed;

use super::Vhost;
use crate::model::error::{Result, broker_error};
use crate::model::limits::NAME_BYTES_MAX;
use crate::model::message::table::{ArrayBuf, Table, TableBuf, Value};

pub(crate) const PREFIX: u8 = b'v';

/// A vhost's description and limits.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct VhostOptions {
    /// Free text for operators.
    pub description: String,
    /// Labels, which the broker does not interpret.
    pub tags: Vec<String>,
    /// A durable queue that is declared without a type is a quorum queue.
    pub defaults_to_quorum: bool,
    /// The firehose is on: `amq.rabbitmq.trace` gets a copy of each publish and delivery.
    pub is_tracing: bool,
    /// The maximum number of connections.
    pub max_connections: Option<u64>,
    /// The maximum number of queues.
    pub max_queues: Option<u64>,
    /// Deleting the vhost is rejected.
    pub is_protected_from_deletion: bool,
}

impl VhostOptions {
    pub(crate) fn decode(table: Table<'_>) -> Self {
        let get_limit = |name| u64::try_from(table.get(name)?.as_int()?).ok();
        let tags = table.get("tags").into_iter().flat_map(Value::items).filter_map(Value::as_str);
        Self {
            description: table.get("description").and_then(Value::as_str).unwrap_or("").into(),
            tags: tags.map(Into::into).collect(),
            defaults_to_quorum: table.is_set("quorum"),
            is_tracing: table.is_set("tracing"),
            max_connections: get_limit("max_connections"),
            max_queues: get_limit("max_queues"),
            is_protected_from_deletion: table.is_set("protected"),
        }
    }

    pub(crate) fn encode(&self) -> TableBuf {
        let encode_limit =
            |limit: Option<u64>| limit.and_then(|count| count.try_into().ok()).unwrap_or(-1);
        let tags: ArrayBuf = self.tags.iter().map(|tag| Value::from(tag.as_str())).collect();
        TableBuf::default()
            .with("description", self.description.as_str())
            .with("tags", &tags)
            .with("quorum", self.defaults_to_quorum)
            .with("tracing", self.is_tracing)
            .with("max_connections", encode_limit(self.max_connections))
            .with("max_queues", encode_limit(self.max_queues))
            .with("protected", self.is_protected_from_deletion)
    }
}

/// Validates a vhost's `name`. Stored keys terminate it with a zero byte, and AMQP limits its
/// length.
pub(crate) fn check_vhost_name(name: &str) -> Result<()> {
    if name.is_empty() || name.contains('\0') {
        return Err(broker_error!(
            PreconditionFailed,
            "vhost name {name:?} must not be empty or contain NUL"
        ));
    }
    crate::model::message::check_len("vhost name", name.as_bytes(), NAME_BYTES_MAX)
}

impl Vhost {
    pub fn options(&self) -> VhostOptions {
        self.options.read().clone()
    }

    /// Replaces the options, and stores them.
    pub fn configure(&self, new: VhostOptions) -> Result<()> {
        let mut options = self.options.write();
        self.check_not_deleted()?;
        *options = new;
        self.is_tracing.store(options.is_tracing, Relaxed);
        self.context
            .store
            .append()
            .put(&self.build_options_key(), options.encode().as_table().as_bytes());
        Ok(())
    }

    pub(super) fn delete_options(&self) {
        let _options_guard = self.options.write();
        self.context.store.append().delete(&self.build_options_key());
    }

    fn build_options_key(&self) -> Vec<u8> {
        [&[PREFIX], self.name.as_bytes()].concat()
    }
}

//! The stored definitions of exchanges, queues and bindings: a table under `d` and the id. A single
//! node stores only the durable ones.
//!
//! Ids are big-endian and increasing, so reading in key order finds a binding's source and target
//! before the binding.

use std::sync::Arc;

use foldhash::HashSet;
use trivium_store::{Recovered, Store};

use super::bindings::{BindingKey, BindingTarget, Bindings};
use super::exchanges::ExchangeOptions;
use super::{Vhost, retained};
use crate::model::commit_token::CommitToken;
use crate::model::error::{Error, Result};
use crate::model::ids::{DEFAULT_VHOST, Id};
use crate::model::keyspace::KeyValueMap;
use crate::model::message::table::{ArrayBuf, Table, TableBuf, Value};
use crate::queue::{Queue, QueueOptions};
use crate::replication::raft_log::RaftLogStore;

const PREFIX: u8 = b'd';

/// The stored definitions of all vhosts, oldest first.
pub(crate) struct Definitions<'a>(pub &'a KeyValueMap);

impl<'a> Definitions<'a> {
    /// Yields each definition with its id and its vhost's name.
    pub fn iter(self) -> impl Iterator<Item = (Id, &'a str, Table<'a>)> {
        self.0.scan_prefix(&[PREFIX]).filter_map(|(id, value)| {
            let (id, definition) =
                (Id(u64::from_be_bytes(id.try_into().ok()?)), Table::new_unchecked(value));
            Some((id, definition.get("vhost")?.as_str()?, definition))
        })
    }
}

/// Declares a queue for each journal whose queue is neither declared nor deleted, and returns their
/// names.
pub(crate) fn declare_orphan_queues(store: &Store, recovered: &mut Recovered) -> Vec<String> {
    let deleted: HashSet<_> = recovered.deleted_keys.iter().map(|key| &key[..]).collect();
    let mut names = Vec::new();
    for (id, key) in recovered.journals.keys().map(|&id| (id, build_store_key(Id(id)))) {
        if !recovered.values.contains_key(&key[..])
            && !deleted.contains(&key[..])
            && !RaftLogStore::has_id(id)
            && id != retained::journal::JOURNAL_ID
        {
            let name = format!("rescued-{id}");
            let definition =
                TableBuf::default().with("queue", name.as_str()).with("vhost", DEFAULT_VHOST);
            store.append().put(&key, definition.as_table().as_bytes());
            recovered.values.insert(key.into(), definition.as_table().as_bytes().into());
            names.push(name);
        }
    }
    names.sort();
    names
}

fn get_id(definition: Table<'_>, name: &str) -> Id {
    Id(definition.get(name).and_then(Value::as_int).unwrap_or(0) as u64)
}

/// Returns the binding that `definition` describes, if it describes one.
fn parse_binding_key(definition: Table<'_>) -> Option<BindingKey> {
    let arguments = definition.get("arguments").and_then(Value::as_table).unwrap_or_default();
    let key = definition.get("binding")?.as_str()?;
    Some(BindingKey::new(
        get_id(definition, "source"),
        get_id(definition, "target"),
        key,
        arguments,
    ))
}

fn build_store_key(id: Id) -> [u8; 9] {
    let mut key = [PREFIX; 9];
    key[1..].copy_from_slice(&id.0.to_be_bytes());
    key
}

/// Writes the definitions of one vhost to the store.
pub(super) struct DefinitionWriter<'a> {
    store: &'a Store,
    vhost_name: &'a str,
}

impl DefinitionWriter<'_> {
    pub fn write_exchange(&self, id: Id, name: &str, options: &ExchangeOptions) -> CommitToken {
        let definition = TableBuf::default()
            .with("exchange", name)
            .with("type", options.kind.as_str())
            .with("auto_delete", options.auto_delete)
            .with("internal", options.internal);
        let definition =
            if options.durable { definition } else { definition.with("transient", true) };
        self.write_definition(id, definition, options.arguments.as_table())
    }

    pub fn write_queue(
        &self,
        id: Id,
        name: &str,
        options: &QueueOptions,
        client: Id,
        author: Option<&TableBuf>,
    ) -> CommitToken {
        let mut definition =
            TableBuf::default().with("queue", name).with("auto_delete", options.auto_delete);
        if !options.is_stored() {
            definition.push("transient", !options.durable);
            definition.push("exclusive", options.exclusive);
            definition.push("creator", client.0 as i64);
        }
        if let Some(author) = author {
            definition.push("author", author);
        }
        self.write_definition(id, definition, options.arguments.as_table())
    }

    pub fn write_binding(
        &self,
        id: Id,
        binding_key: &BindingKey,
        authors: &[TableBuf],
    ) -> CommitToken {
        let mut definition = TableBuf::default()
            .with("binding", binding_key.key())
            .with("source", binding_key.source.0 as i64)
            .with("target", binding_key.target.0 as i64);
        if !authors.is_empty() {
            definition.push("authors", &ArrayBuf::from_iter(authors.iter().map(Value::from)));
        }
        self.write_definition(id, definition, binding_key.arguments())
    }

    fn write_definition(&self, id: Id, definition: TableBuf, arguments: Table<'_>) -> CommitToken {
        let definition =
            definition.with("vhost", self.vhost_name).with("arguments", Value::Table(arguments));
        let mut log = self.store.append();
        log.put(&build_store_key(id), definition.as_table().as_bytes());
        log.sync_position().into()
    }
}

impl Vhost {
    pub(super) fn create_definition_writer(&self) -> DefinitionWriter<'_> {
        DefinitionWriter { store: &self.context.store, vhost_name: &self.name }
    }

    pub(super) fn delete_definition(&self, bindings: &mut Bindings, id: Id) {
        let mut log = self.context.store.append();
        log.delete(&build_store_key(id));
        bindings.last_change_token = log.sync_position().into();
    }

    /// Creates what `definition` describes. Returns its queue, or an exchange's delay queue.
    pub fn restore_definition(&self, id: Id, definition: Table<'_>) -> Result<Option<Arc<Queue>>> {
        let get_text = |name| definition.get(name).and_then(Value::as_str);
        let get_id_field = |name| get_id(definition, name);
        let arguments: TableBuf =
            definition.get("arguments").and_then(Value::as_table).unwrap_or_default().into();
        let (durable, auto_delete) =
            (!definition.is_set("transient"), definition.is_set("auto_delete"));
        if let Some(name) = get_text("queue") {
            let exclusive = definition.is_set("exclusive");
            let options = QueueOptions { durable, exclusive, auto_delete, arguments };
            let author = definition.get("author").and_then(Value::as_table).map(Into::into);
            return self
                .add_queue(Some(id), name, options, get_id_field("creator"), author)
                .map(Some);
        }
        if let Some(name) = get_text("exchange") {
            let (kind, internal) =
                (get_text("type").unwrap_or_default().into(), definition.is_set("internal"));
            let exchange = self.add_exchange(
                Some(id),
                name,
                ExchangeOptions { kind, durable, auto_delete, internal, arguments },
            )?;
            return Ok(Some(exchange.delay_queue.clone()));
        }
        if let Some(binding_key) = parse_binding_key(definition) {
            let mut bindings = self.bindings.lock();
            let authors = definition.get("authors").into_iter().flat_map(Value::items);
            let authors = authors.filter_map(Value::as_table).map(Into::into).collect();
            match self.add_binding(&mut bindings, Some(id), binding_key, authors) {
                // A crash came between the deletion of the source or target and that of its
                // bindings.
                Err(Error::NotFound(_)) => self.delete_definition(&mut bindings, id),
                other => drop(other?),
            }
        }
        Ok(None)
    }

    /// Creates and stores what a peer's `definition` describes.
    pub fn add_definition(&self, id: Id, definition: Table<'_>) -> Result<()> {
        self.context.store.append().put(&build_store_key(id), definition.as_bytes());
        self.restore_definition(id, definition).map(drop)
    }

    /// Removes what a stored definition describes.
    pub fn remove_definition(&self, id: Id, definition: Table<'_>) {
        match (self.find_target(id), parse_binding_key(definition)) {
            (Some(BindingTarget::Queue(queue)), _) => self.remove_queue(&queue),
            (Some(BindingTarget::Exchange(exchange)), _) => {
                let mut bindings = self.bindings.lock();
                self.remove_exchange(&mut bindings, &exchange);
                self.remove_bindings_of(&mut bindings, BindingTarget::Exchange(exchange));
            }
            (None, Some(binding_key))
                if let Some(target) = self.find_target(binding_key.target) =>
            {
                self.remove_binding(&mut self.bindings.lock(), &binding_key, &target);
            }
            (None, _) => {}
        }
    }
}

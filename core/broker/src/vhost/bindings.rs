//! The bindings of a vhost, indexed by source and by target.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::Vhost;
use super::authors::{AuthorsByBinding, BindingAuthors};
use super::command::BindingSpec;
use super::exchanges::Exchange;
use crate::exchange::Binding;
use crate::exchange::destination::{BEST_EFFORT, Destination};
use crate::exchange::types::catch_plugin_panic;
use crate::model::commit_token::CommitToken;
use crate::model::error::{Result, broker_error};
use crate::model::ids::Id;
use crate::model::limits::KEY_BYTES_MAX;
use crate::model::message::table::{Table, TableBuf};
use crate::queue::Queue;

/// The queue or exchange that a binding routes to.
#[derive(Clone)]
pub(crate) enum BindingTarget {
    Queue(Arc<Queue>),
    Exchange(Arc<Exchange>),
}

/// The identity of a binding: its source, target, key and arguments.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct BindingKey {
    pub target: Id,
    pub source: Id,
    /// The key's length in two bytes, the key, and the arguments sorted by name. It is one
    /// allocation, since every subscribed device has a binding.
    encoded: Box<[u8]>,
}

#[derive(Default)]
pub(super) struct Bindings {
    by_key: BTreeMap<BindingKey, BindingRecord>,
    pub authors: AuthorsByBinding,
    /// The `(source, target)` pair of each binding.
    endpoints: BTreeSet<(Id, Id)>,
    /// Covers the latest durable binding or deletion. A request that finds its work already done
    /// returns this, since that work may not be synced yet.
    pub last_change_token: CommitToken,
}

#[derive(Clone, Copy)]
#[repr(Rust, packed)]
struct BindingRecord {
    id: Id,
    is_to_exchange: bool,
    /// The source and the target are durable, or the broker is in a cluster.
    is_stored: bool,
}

impl BindingTarget {
    pub fn id(&self) -> Id {
        match self {
            Self::Queue(queue) => queue.id,
            Self::Exchange(exchange) => exchange.id,
        }
    }

    pub fn name(&self) -> &str {
        match self {
            Self::Queue(queue) => &queue.name,
            Self::Exchange(exchange) => &exchange.name,
        }
    }

    fn is_durable(&self) -> bool {
        match self {
            Self::Queue(queue) => queue.is_durable(),
            Self::Exchange(exchange) => exchange.options.durable,
        }
    }
}

impl BindingKey {
    pub fn new(source: Id, target: Id, key: &str, arguments: Table<'_>) -> Self {
        let mut fields: Vec<_> = arguments.fields().collect();
        fields.sort_by_key(|field| field.name);
        let (key_len, arguments) = (key.len() as u16, TableBuf::from_iter(fields));
        let encoded =
            [&key_len.to_be_bytes(), key.as_bytes(), arguments.as_table().as_bytes()].concat();
        Self { target, source, encoded: encoded.into() }
    }

    pub fn key(&self) -> &str {
        str::from_utf8(self.split().0).expect("the key was encoded from a `str`")
    }

    fn split(&self) -> (&[u8], &[u8]) {
        self.encoded[2..].split_at(u16::from_be_bytes([self.encoded[0], self.encoded[1]]).into())
    }

    pub fn arguments(&self) -> Table<'_> {
        Table::new_unchecked(self.split().1)
    }

    fn to_binding<'a>(&'a self, record: &BindingRecord, target: &'a str) -> Binding<'a> {
        let arguments = self.arguments();
        let destination = Destination {
            binding: record.id,
            target: self.target,
            is_exchange: record.is_to_exchange,
            is_best_effort: arguments.is_set(BEST_EFFORT),
            condition: 0,
        };
        Binding { key: self.key(), arguments, target, destination }
    }
}

impl Bindings {
    fn get_commit_token(&self, record: &BindingRecord) -> CommitToken {
        if record.is_stored { self.last_change_token } else { CommitToken::DONE }
    }

    pub fn has_any_from(&self, source: Id) -> bool {
        self.iter_targets(source).next().is_some()
    }

    pub fn iter_targets(&self, source: Id) -> impl Iterator<Item = Id> {
        self.endpoints.range((source, Id(0))..=(source, Id(u64::MAX))).map(|(_, target)| *target)
    }

    fn iter_from(&self, source: Id) -> impl Iterator<Item = &BindingKey> {
        self.iter_targets(source).flat_map(move |target| self.iter_to(target, Some(source)))
    }

    /// Yields the bindings to `target`: all of them, or those from `source`.
    fn iter_to(&self, target: Id, source: Option<Id>) -> impl Iterator<Item = &BindingKey> {
        let first = BindingKey::new(source.unwrap_or(Id(0)), target, "", Table::default());
        let predicate = move |binding_key: &&BindingKey| {
            binding_key.target == target && source.is_none_or(|source| binding_key.source == source)
        };
        self.by_key.range(first..).map(|(binding_key, _)| binding_key).take_while(predicate)
    }
}

impl Vhost {
    /// Binds `source` to the result of `find_target`, which is called while nothing can be deleted.
    pub fn bind(
        &self,
        source: &str,
        find_target: impl FnOnce() -> Result<BindingTarget>,
        key: &str,
        arguments: Table<'_>,
        author: Option<TableBuf>,
    ) -> Result<CommitToken> {
        crate::model::message::check_key("binding key", key.as_bytes())?;
        let mut bindings = self.bindings.lock();
        let (source, target) = (self.find_exchange(source)?, find_target()?);
        let binding_key = BindingKey::new(source.id, target.id(), key, arguments);
        match bindings.by_key.get(&binding_key) {
            Some(&existing) => {
                self.update_authors(&mut bindings, existing, author);
                Ok(bindings.get_commit_token(&existing))
            }
            None => {
                self.check_binding_count(bindings.by_key.len() + 1)?;
                self.check_router(&source)?;
                self.add_binding(&mut bindings, None, binding_key, Vec::from_iter(author))
            }
        }
    }

    pub fn has_binding(&self, spec: &BindingSpec) -> bool {
        let (Ok(source), Ok(target)) =
            (self.find_exchange(&spec.source), self.find_binding_target(spec))
        else {
            return false;
        };
        let binding_key =
            BindingKey::new(source.id, target.id(), &spec.key, spec.arguments.as_table());
        self.bindings.lock().by_key.contains_key(&binding_key)
    }

    /// Checks that the vhost's limit allows `added_count` more bindings.
    pub fn check_binding_capacity(&self, added_count: usize) -> Result<()> {
        self.check_binding_count(self.bindings.lock().by_key.len() + added_count)
    }

    fn check_binding_count(&self, count: usize) -> Result<()> {
        let (name, limit) = (&self.name, self.context.settings.bindings_max);
        (count <= limit).then_some(()).ok_or_else(|| {
            broker_error!(
                PreconditionFailed,
                "binding limit in vhost '{name}' ({limit}) is reached"
            )
        })
    }

    /// Adds `author` to an existing binding that is declared again. An `author` of `None` is an
    /// operator, and clears the authors. A binding without authors gains none.
    fn update_authors(
        &self,
        bindings: &mut Bindings,
        record: BindingRecord,
        author: Option<TableBuf>,
    ) {
        let id = record.id;
        let Some(authors) = bindings.authors.get_mut(&id) else { return };
        match author.map(|author_record| authors.add_record(author_record)) {
            Some(false) => return,
            Some(true) => {}
            None => authors.records.clear(),
        }
        let authors = &bindings.authors[&id];
        self.refresh_binding_filter(bindings, id, authors);
        if record.is_stored {
            bindings.last_change_token = self.create_definition_writer().write_binding(
                id,
                &authors.binding_key,
                &authors.records,
            );
        }
        if authors.records.is_empty() {
            bindings.authors.remove(&id);
        }
    }

    pub fn unbind(
        &self,
        source: &str,
        target: Option<BindingTarget>,
        key: &str,
        arguments: Table<'_>,
    ) -> CommitToken {
        let mut bindings = self.bindings.lock();
        if let (Ok(source), Some(target)) = (self.find_exchange(source), target)
            && key.len() <= KEY_BYTES_MAX
        {
            let binding_key = BindingKey::new(source.id, target.id(), key, arguments);
            if let Some(auto_deleted_source) =
                self.remove_binding(&mut bindings, &binding_key, &target)
            {
                self.remove_bindings_of(&mut bindings, auto_deleted_source);
            }
        }
        bindings.last_change_token
    }

    pub fn get_last_change_token(&self) -> CommitToken {
        self.bindings.lock().last_change_token
    }

    pub fn list_bindings(&self) -> Vec<BindingKey> {
        self.bindings.lock().by_key.keys().cloned().collect()
    }

    pub fn list_bindings_from(&self, source: Id) -> Vec<BindingKey> {
        self.bindings.lock().iter_from(source).cloned().collect()
    }

    pub fn list_bindings_to(&self, target: Id) -> Vec<BindingKey> {
        self.bindings.lock().iter_to(target, None).cloned().collect()
    }

    /// Returns the binding from `source` that produced a router's `destination`, unless that is
    /// implicit.
    pub fn find_binding(&self, source: Id, destination: Destination) -> Option<BindingKey> {
        let bindings = self.bindings.lock();
        let mut binding_keys = bindings.iter_to(destination.target, Some(source));
        binding_keys
            .find(|binding_key| { bindings.by_key[binding_key].id } == destination.binding)
            .cloned()
    }

    /// Creates a binding, or restores the one with `stored_id`.
    pub(super) fn add_binding(
        &self,
        bindings: &mut Bindings,
        stored_id: Option<Id>,
        binding_key: BindingKey,
        author_records: Vec<TableBuf>,
    ) -> Result<CommitToken> {
        let (Some(source), Some(target)) =
            (self.find_exchange_by_id(binding_key.source), self.find_target(binding_key.target))
        else {
            return Err(broker_error!(
                NotFound,
                "the binding's source or destination no longer exists"
            ));
        };
        let record = BindingRecord {
            id: stored_id.unwrap_or_else(|| self.context.new_id()),
            is_to_exchange: matches!(target, BindingTarget::Exchange(_)),
            is_stored: self.context.should_store(source.options.durable && target.is_durable()),
        };
        let (id, authors) = (record.id, BindingAuthors { binding_key, records: author_records });
        let binding_key = &authors.binding_key;
        // The filter is installed first, so that no message passes the binding without it.
        if !authors.records.is_empty() {
            self.refresh_binding_filter(bindings, id, &authors);
        }
        let bind_result = match &mut source.routing.write().router {
            Ok(router) => {
                catch_plugin_panic(|| router.bind(binding_key.to_binding(&record, target.name())))
                    .flatten()
            }
            Err(_) => Ok(()),
        };
        match (bind_result, stored_id) {
            (Ok(()), _) => {}
            (Err(reason), None) => {
                source.routing.write().filters.remove(&id);
                return Err(broker_error!(PreconditionFailed, "{reason}"));
            }
            (Err(reason), Some(_)) => self.put_out_of_service(
                &source,
                format!("its router rejects a stored binding: {reason}"),
            ),
        }
        if record.is_stored && stored_id.is_none() {
            bindings.last_change_token =
                self.create_definition_writer().write_binding(id, binding_key, &authors.records);
        }
        let commit_token = bindings.get_commit_token(&record);
        bindings.endpoints.insert((binding_key.source, binding_key.target));
        if authors.records.is_empty() {
            bindings.by_key.insert(authors.binding_key, record);
        } else {
            bindings.by_key.insert(binding_key.clone(), record);
            bindings.authors.insert(id, authors);
        }
        Ok(commit_token)
    }

    /// Removes the bindings to and from a deleted `target`, and recursively those of each
    /// auto-delete exchange that loses its last binding.
    pub(super) fn remove_bindings_of(&self, bindings: &mut Bindings, target: BindingTarget) {
        let mut removed = vec![target];
        while let Some(target) = removed.pop() {
            let binding_keys: Vec<_> = bindings
                .iter_to(target.id(), None)
                .chain(bindings.iter_from(target.id()))
                .cloned()
                .collect();
            // A binding from the deleted exchange has no router left to notify, so its target is
            // not needed.
            removed.extend(
                binding_keys
                    .iter()
                    .filter_map(|binding_key| self.remove_binding(bindings, binding_key, &target)),
            );
        }
    }

    /// Removes a binding. Returns its source if that was auto-deleted as a result.
    pub(super) fn remove_binding(
        &self,
        bindings: &mut Bindings,
        binding_key: &BindingKey,
        target: &BindingTarget,
    ) -> Option<BindingTarget> {
        let record = bindings.by_key.remove(binding_key)?;
        let id = record.id;
        let had_authors = bindings.authors.remove(&id).is_some();
        if record.is_stored {
            self.delete_definition(bindings, record.id);
        }
        if bindings.iter_to(binding_key.target, Some(binding_key.source)).next().is_none() {
            bindings.endpoints.remove(&(binding_key.source, binding_key.target));
        }
        let source = self.find_exchange_by_id(binding_key.source)?;
        if let Ok(router) = &mut source.routing.write().router {
            // After a panic the router may still return the destination, which is ignored once its
            // target is deleted.
            let _ = catch_plugin_panic(|| {
                router.unbind(binding_key.to_binding(&record, target.name()))
            });
        }
        if had_authors {
            source.routing.write().filters.remove(&id);
        }
        let should_auto_delete = source.options.auto_delete && !bindings.has_any_from(source.id);
        (should_auto_delete && !self.context.is_replacing_catalog()).then(|| {
            self.remove_exchange(bindings, &source);
            BindingTarget::Exchange(source)
        })
    }

    pub fn find_target(&self, id: Id) -> Option<BindingTarget> {
        self.targets.get(&id).map(|target| target.clone())
    }

    pub fn find_exchange_by_id(&self, id: Id) -> Option<Arc<Exchange>> {
        if let BindingTarget::Exchange(exchange) = self.find_target(id)? {
            Some(exchange)
        } else {
            None
        }
    }
}

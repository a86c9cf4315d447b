//! The catalog on one node: applies its commands, or replaces it with a snapshot.

use std::sync::atomic::Ordering::SeqCst;

use trivium_store as store;

use super::ReplicaHandle;
use crate::context::catalog_command::{CatalogCommand, CatalogResult};
use crate::model::error::Result;
use crate::model::ids::Id;
use crate::model::keyspace::{CATALOG_PREFIXES, KeyValueMap};
use crate::vhost::definitions::Definitions;
use crate::vhost::options::PREFIX as VHOSTS;

/// A Raft entry's index is shifted left by this to form the ids of what it declares, so that they
/// are equal on every node. The lower bits hold the command's index in the entry, and a counter.
pub(crate) const INDEX_SHIFT: u32 = 24;
const COMMAND_SHIFT: u32 = 4;

impl ReplicaHandle {
    pub(super) fn apply_catalog_command(
        &self,
        command: CatalogCommand,
        (index, command_index): (u64, usize),
    ) -> Result<CatalogResult> {
        let context = self.broker().context();
        let (first_id, next_id) = (
            Id(index << INDEX_SHIFT | (command_index as u64) << COMMAND_SHIFT),
            context.get_next_id(),
        );
        // An earlier command in this entry may have used more than its `1 << COMMAND_SHIFT` ids.
        let is_same_entry = next_id.0 >> INDEX_SHIFT == index;
        context.set_next_id(if is_same_entry { first_id.max(next_id) } else { first_id });
        self.broker().apply_command(command)
    }

    /// The stored values that make up the catalog, which exclude retained messages. Blocks on the disk.
    pub(super) fn read_catalog(&self) -> store::Result<KeyValueMap> {
        let predicate =
            |key: &[u8]| key.first().is_some_and(|prefix| CATALOG_PREFIXES.contains(prefix));
        self.store().read_values(predicate).map(KeyValueMap)
    }

    /// Replaces the catalog `old` with `new`. Only differences are applied, so that clients of
    /// unchanged definitions are not affected.
    pub(super) fn replace_catalog(&self, old: &KeyValueMap, new: &KeyValueMap) {
        let broker = self.broker();
        let (removed_values, added) = (old.difference(new), new.difference(old));
        let log_error = |outcome: Result<_>| {
            if let Err(error) = outcome {
                tracing::warn!(
                    "cannot apply a definition from the catalog snapshot: {:?}",
                    error.to_string()
                );
            }
        };
        self.replication().is_replacing_catalog.store(true, SeqCst);
        for (id, vhost, definition) in
            Vec::from_iter(Definitions(&removed_values).iter()).into_iter().rev()
        {
            if let Some(vhost) = broker.find_vhost(vhost) {
                vhost.remove_definition(id, definition);
            }
        }
        for (name, _) in added.scan_prefix(&[VHOSTS]) {
            broker.ensure_vhost(&String::from_utf8_lossy(name));
        }
        // In key order a user precedes its permissions, and a vhost's deletion follows that of its
        // contents.
        let removed =
            removed_values.0.keys().filter(|key| !new.0.contains_key(*key)).map(|key| (key, None));
        for (key, value) in
            added.0.iter().map(|(key, value)| (key, Some(&value[..]))).chain(removed)
        {
            // A removed value may already have been deleted with its user or vhost, so errors are
            // ignored.
            let outcome = CatalogCommand::from_stored_value(key, value)
                .map(|command| broker.apply_command(command).map(drop));
            if let (Some(outcome), Some(_)) = (outcome, value) {
                log_error(outcome);
            }
        }
        for (id, vhost, definition) in Definitions(&added).iter() {
            if let Some(vhost) = broker.find_vhost(vhost) {
                log_error(vhost.add_definition(id, definition));
            }
        }
        // A filter depends on downstream bindings, which may have been added after its own.
        broker.list_vhosts().iter().for_each(|vhost| vhost.refresh_binding_filters(None));
        self.replication().is_replacing_catalog.store(false, SeqCst);
    }
}

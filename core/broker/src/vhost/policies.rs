//! Changing a vhost's policies. The store has each under `p`, the vhost's name, a zero byte, the
//! policy's kind and its name.

use std::sync::Arc;

use super::Vhost;
use crate::model::error::Result;
use crate::model::keyspace::KeyValueMap;
use crate::model::message::table::Table;
use crate::model::policy::{ApplyTo, Policy, PolicyKind};
use crate::queue::config::QueueConfig;
use crate::queue::{Queue, QueueOptions};

pub(super) const PREFIX: u8 = b'p';

impl Vhost {
    pub fn list_policies(&self) -> Vec<Arc<Policy>> {
        self.policies.read().0.values().cloned().collect()
    }

    /// Sets the policy `name` to `record`, or with `None` removes it, and returns whether it
    /// existed. It takes effect with [`Vhost::apply_policies`].
    pub fn store_policy(
        &self,
        kind: PolicyKind,
        name: &str,
        record: Option<&[u8]>,
    ) -> Result<bool> {
        let policy =
            record.map(|record| Policy::decode(Table::new_unchecked(record))).transpose()?;
        let _bindings_guard = self.bindings.lock();
        let (stored_key, key) = (self.build_policy_key(kind, name), (kind, name.to_owned()));
        let old = match policy {
            Some(policy) => {
                self.check_not_deleted()?;
                self.context.store.append().put(&stored_key, policy.encode().as_table().as_bytes());
                self.policies.write().0.insert(key, Arc::new(policy))
            }
            None => {
                self.context.store.append().delete(&stored_key);
                self.policies.write().0.remove(&key)
            }
        };
        Ok(old.is_some())
    }

    /// Applies the current policies to all exchanges and queues, and rebuilds the binding filters.
    pub fn apply_policies(&self) {
        self.apply_policies_to(|_| true);
    }

    /// Like [`Vhost::apply_policies`], when only the policy `name` has changed. The other policies are
    /// matched only against the queues that this one applied to or applies to now.
    pub(super) fn apply_policy_change(&self, kind: PolicyKind, name: &str) {
        // The copy on which a batch is recorded has no messages and no clients.
        if self.context.recorded_commands.lock().is_some() {
            return;
        }
        let policy = self.policies.read().0.get(&(kind, name.to_owned())).cloned();
        self.apply_policies_to(|queue| {
            let applies = |policy: &Arc<Policy>| {
                policy.applies_to(get_resource_kind(&queue.options), &queue.name)
            };
            policy.as_ref().is_some_and(applies) || queue.config().policies.contains(kind, name)
        });
    }

    fn apply_policies_to(&self, is_affected: impl Fn(&Queue) -> bool) {
        // A change of the policies takes this lock, so none comes between reading and applying them.
        // It is released for each item, so that declarations do not wait for all of them.
        for exchange in self.list_exchanges() {
            let _bindings_guard = self.bindings.lock();
            exchange.apply_policies(
                self.policies.read().find_applicable(ApplyTo::Exchanges, &exchange.name),
            );
        }
        let mut changed = self.list_queues();
        changed.retain(|queue| {
            let _bindings_guard = self.bindings.lock();
            is_affected(queue)
                && queue.update_config(self.get_queue_config(&queue.name, &queue.options))
        });
        // A filter depends on the dead-letter and alternate exchanges downstream of its binding.
        self.refresh_binding_filters(None);
        // A new configuration may discard or dead-letter many messages.
        for queue in changed {
            queue.with_lock_in_vhost(self, |guard| guard.restart_expiry_timeout());
        }
    }

    pub fn restore_policies(&self, values: &KeyValueMap) -> Result<()> {
        for (_, value) in values.scan_prefix(&self.build_key_prefix(PREFIX)) {
            let policy = Policy::decode(Table::new_unchecked(value))?;
            self.policies.write().0.insert((policy.kind, policy.name.clone()), Arc::new(policy));
        }
        Ok(())
    }

    /// Returns the configuration for the queue `name`, whose `options` have been validated.
    pub(super) fn get_queue_config(&self, name: &str, options: &QueueOptions) -> Arc<QueueConfig> {
        let policies = self.policies.read().find_applicable(get_resource_kind(options), name);
        let config = &mut *self.last_config.lock();
        if *config.options != *options || !config.policies.is_same(&policies) {
            *config = Arc::new(QueueConfig::new(options, policies));
        }
        config.clone()
    }

    fn build_policy_key(&self, kind: PolicyKind, name: &str) -> Vec<u8> {
        [&self.build_key_prefix(PREFIX), &[kind as u8][..], name.as_bytes()].concat()
    }
}

fn get_resource_kind(options: &QueueOptions) -> ApplyTo {
    if options.is_quorum() { ApplyTo::QuorumQueues } else { ApplyTo::ClassicQueues }
}

//! Recovers a single node's stored sessions at startup. No other thread uses the registry yet, so
//! nothing here waits.

use std::sync::Arc;

use async_lock::Mutex;
use pollster::FutureExt;

use super::{Registry, SessionEntry, SessionState};
use crate::records::{RecordError, RecordKey};
use crate::session::Name;
use crate::shared_subscriptions;

impl Registry {
    pub(super) fn recover(&self, records: Vec<(Vec<u8>, Vec<u8>)>) {
        let broker = &self.broker;
        for (key, value) in records {
            if let Err(error) =
                RecordKey::decode(&key).and_then(|key| self.restore_record(key, &value))
            {
                tracing::warn!("ignoring the MQTT record '{}': {error}", key.escape_ascii());
            }
        }
        // A crash ends the sessions that are not stored, but leaves their group memberships.
        for [vhost, queue, client_id] in broker.list_queue_references() {
            let entry = self.find_entry(&Name::new(&vhost, &client_id));
            if !entry.is_some_and(|entry| entry.lock_blocking().session.is_member_of(&queue)) {
                let _ = broker.remove_queue_reference(&vhost, &queue, &client_id).block_on();
            }
        }
        // A crash can interrupt the deletion of a vhost.
        self.list_names()
            .iter()
            .filter(|name| !broker.has_vhost(name.vhost()))
            .for_each(|name| crate::log_cleanup_error(self.discard_session(name).block_on()));
        let entries: Vec<_> = self.entries.iter().map(|entry| entry.clone()).collect();
        for entry_lock in entries {
            let mut entry = entry_lock.lock_arc_blocking();
            let session = &mut entry.session;
            session.expiry_s = session.expiry_s.min(self.settings.session_expiry_max_s);
            // A crash closed the session's connection; the current time is an upper bound.
            if matches!(entry.state, SessionState::Interrupted) {
                let disconnected_at = broker.now();
                entry.state = SessionState::Offline { disconnected_at };
                entry.session.save(&self.store, Some(disconnected_at));
            }
            self.schedule_timer(&entry);
        }
    }

    fn restore_record(&self, key: RecordKey<'_>, value: &[u8]) -> Result<(), RecordError> {
        let broker = &self.broker;
        match key {
            RecordKey::Session { vhost, client_id } => {
                let mut entry = SessionEntry::new(Name::new(vhost, client_id));
                entry.restore_record(key, value, broker)?;
                self.entries.insert(entry.session.name.clone(), Arc::new(Mutex::new(entry)));
            }
            RecordKey::InFlight { vhost, client_id }
            | RecordKey::Subscription { vhost, client_id, .. } => {
                let name = Name::new(vhost, client_id);
                let entry_lock = self.find_entry(&name).ok_or(RecordError::MissingSession)?;
                entry_lock.lock_blocking().restore_record(key, value, broker)?;
                if let RecordKey::Subscription { filter, .. } = key
                    && filter.is_shared()
                {
                    // Data format 2 did not store a group's members as references to its queue.
                    let _ = shared_subscriptions::join_group(broker, &name, filter).block_on();
                }
            }
            // Leaving with an empty client id deletes the group if no stored session has joined it.
            RecordKey::Group { vhost, filter } => {
                shared_subscriptions::leave_group(broker, &Name::new(vhost, ""), filter).block_on();
                self.store.delete_record(key);
            }
        }
        Ok(())
    }
}

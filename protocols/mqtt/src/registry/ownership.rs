//! Session ownership in a cluster. A node has a session in memory only while its client is
//! connected there. Otherwise the session exists only as records, which the next node that needs it
//! claims.

use trivium_broker::cluster::ClaimedSession;
use trivium_broker::{Client, Result};

use super::{Registry, SessionEntry, SessionState};
use crate::session::Name;

impl Registry {
    /// Claims the session for this node, unless `client` is not authorized to take it over.
    pub(super) async fn claim_for_client(
        &self,
        entry: &mut SessionEntry,
        client: &mut Client,
        clean_start: bool,
    ) -> Result<()> {
        if !self.store.is_replicated() {
            return Ok(());
        }
        if entry.is_connected() {
            entry.session.check_takeover(client, clean_start)?;
        } else {
            let name = &entry.session.name;
            let found = self.store.find_session(name).await?;
            let stored_entry = SessionEntry::from_records(name, &found.values, &self.broker);
            stored_entry.session.check_takeover(client, clean_start)?;
        }
        self.claim_session(entry).await
    }

    /// Claims the session for this node from its current owner.
    pub(super) async fn claim_session(&self, entry: &mut SessionEntry) -> Result<()> {
        let claimed = self.store.claim_session(&entry.session.name).await?;
        self.apply_claim(entry, claimed);
        Ok(())
    }

    fn apply_claim(&self, entry: &mut SessionEntry, claimed: Option<ClaimedSession>) {
        // A connected session here is newer than its records.
        if let Some(claimed) = claimed
            && (!claimed.was_owner || !entry.is_connected())
        {
            self.load_session(entry, claimed);
        }
    }

    /// Handles the will and the expiry of a session that no node owns.
    pub async fn run_due_tasks(&self, name: &Name) {
        let entry = &mut self.lock_entry(name).await;
        if entry.is_connected() {
            return;
        }
        match self.store.claim_unowned_session(name).await {
            Ok(Some(claimed)) => {
                self.load_session(entry, claimed);
                self.handle_offline_session(entry).await;
            }
            _ => self.remove_entry(entry),
        }
    }

    /// Ends the connection of a session that another node has claimed. With `unless_owned`, the session
    /// stays if this node has claimed it again, though a QoS 2 commit in progress still closes its connection.
    pub async fn evict(&self, name: &Name, unless_owned: bool) {
        let Some(entry_lock) = self.find_entry(name) else { return };
        let mut entry = self.evictions.interrupt_commits_until(name, entry_lock.lock()).await;
        if entry.state.is_removed() || unless_owned && self.store.is_owner(name).await {
            return;
        }
        entry.state.disconnect();
        entry.state = SessionState::Evicted;
        self.remove_entry(&mut entry);
        if entry.session.is_stored
            && entry.session.has_queue
            && let Some(mut client) = crate::connect_as_broker(&self.broker, name.vhost())
        {
            // The response proves that the queue has requeued this connection's deliveries, which
            // must happen before the next connection gets any.
            let _ = client.inspect_queue(&entry.session.queue_name()).await;
        }
    }

    fn load_session(&self, entry: &mut SessionEntry, claimed: ClaimedSession) {
        entry.state.disconnect();
        let SessionEntry { session, state, .. } =
            SessionEntry::from_records(&entry.session.name, &claimed.values, &self.broker);
        entry.session = session;
        // Without a disconnect time, the last connection was taken over or lost with its node; the
        // current time is an upper bound.
        let disconnected_at = state.disconnected_at().unwrap_or_else(|| self.broker.now());
        entry.state = SessionState::Offline { disconnected_at };
    }
}

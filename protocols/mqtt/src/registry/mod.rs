//! The session registry, and the lifecycle of sessions between connections: takeover, wills and
//! expiry.
//!
//! Lock order: one session entry, the core's atomic write, the core's internal locks. No thread
//! waits for an entry while it holds a shard of the map.

mod entry;
mod evictions;
mod ownership;
mod recovery;
mod state;

use std::pin::pin;
use std::sync::{Arc, Weak};

use async_lock::Mutex;
use dashmap::DashMap;
use foldhash::fast::RandomState;
use trivium_broker::adapter::Timer;
use trivium_broker::{Broker, CommitToken, Error, Result, Timestamp};

pub use entry::{LockedEntry, SessionEntry, SessionHandle};
use evictions::Evictions;
use state::SessionState;

use crate::Settings;
use crate::attachment::Attachment;
use crate::session::{Name, Will};
use crate::store::{OfflineOwner, SessionStore};

pub struct Registry {
    pub broker: Broker,
    pub store: SessionStore,
    pub settings: Settings,
    pub evictions: Evictions,
    entries: DashMap<Name, Arc<Mutex<SessionEntry>>, RandomState>,
    /// The timer of each offline session, for its will or its expiry, whichever is earlier. Timers
    /// are stored separately so that connected sessions use no memory for them, and change under
    /// the entry's lock.
    timers: DashMap<Name, Timer, RandomState>,
    weak_self: Weak<Self>,
}

/// The session parameters of a CONNECT.
pub struct AttachRequest {
    pub name: Name,
    pub clean_start: bool,
    pub expiry_s: u32,
    pub will: Option<Will>,
}

pub struct Attached {
    pub session_handle: SessionHandle,
    pub is_resumed: bool,
    /// The identifiers whose PUBREL must be sent again.
    pub released_ids: Vec<u16>,
    pub commit_token: CommitToken,
}

impl Registry {
    /// Creates the registry. On a single node, it recovers the stored sessions.
    pub fn new(broker: Broker, settings: Settings) -> Arc<Self> {
        let (entries, timers, evictions) = Default::default();
        let registry = Arc::new_cyclic(|weak_self| Self {
            store: SessionStore::new(broker.clone()),
            broker,
            settings,
            evictions,
            entries,
            timers,
            weak_self: weak_self.clone(),
        });
        if let Some(records) = registry.store.take_recovered() {
            registry.recover(records);
        }
        registry
    }

    /// Attaches a new connection to a session, and disconnects the previous one.
    pub async fn attach(
        &self,
        request: AttachRequest,
        mut attachment: Attachment,
    ) -> Result<Attached> {
        let entry = &mut self.lock_entry(&request.name).await;
        let claimed =
            self.claim_for_client(entry, &mut attachment.client, request.clean_start).await;
        claimed.inspect_err(|_| self.remove_unless_connected(entry))?;
        let take_over = pin!(async {
            let allowed = entry.session.check_takeover(&mut attachment.client, request.clean_start);
            let attached = match allowed {
                Ok(()) => self.attach_entry(entry, request, attachment).await,
                Err(error) => Err(error),
            };
            if !entry.is_connected() {
                self.handle_offline_session(entry).await;
            }
            attached
        });
        self.broker.run_atomically(take_over).await
    }

    /// Detaches a connection from its session, unless a takeover already has. Returns the session's entry.
    pub async fn detach(&self, session_handle: &SessionHandle) -> LockedEntry {
        let mut entry = session_handle.entry.lock_arc().await;
        if entry.get_attached(session_handle).is_some() {
            let detach = pin!(async {
                self.detach_entry(&mut entry);
                if !entry.state.is_removed() {
                    self.handle_offline_session(&mut entry).await;
                }
            });
            self.broker.run_atomically(detach).await;
        }
        entry
    }

    /// Ends a session of a deleted vhost without publishing its will. The core closes its
    /// connection.
    pub async fn discard_session(&self, name: &Name) -> Result<()> {
        let mut entry = self.lock_claimed_entry(name).await?;
        entry.session.will = None;
        self.broker.run_atomically(pin!(self.remove_session(&mut entry))).await;
        Ok(())
    }

    async fn remove_session(&self, entry: &mut SessionEntry) {
        entry.session.end(&self.store).await;
        self.store.release_ended_session(&entry.session.name);
        self.remove_entry(entry);
    }

    fn remove_unless_connected(&self, entry: &mut SessionEntry) {
        if !entry.is_connected() {
            self.remove_entry(entry);
        }
    }

    /// Removes `entry` from the map.
    fn remove_entry(&self, entry: &mut SessionEntry) {
        // Cancel first, while no other entry can have a timer under this name.
        self.cancel_timer(entry);
        self.entries.remove(&entry.session.name);
        entry.state.mark_removed();
    }

    /// Lists the sessions on this node.
    pub fn list_names(&self) -> Vec<Name> {
        self.entries.iter().map(|entry| entry.key().clone()).collect()
    }

    pub fn find_entry(&self, name: &Name) -> Option<Arc<Mutex<SessionEntry>>> {
        self.entries.get(name).map(|entry| entry.clone())
    }

    /// Ends a session permanently, and closes its connection as a takeover would.
    pub async fn end_session(&self, name: &Name) -> Result<()> {
        let mut entry = self.lock_claimed_entry(name).await?;
        let end = pin!(async {
            self.detach_entry(&mut entry);
            entry.session.expiry_s = 0;
            self.handle_offline_session(&mut entry).await;
        });
        self.broker.run_atomically(end).await;
        Ok(())
    }

    /// Locks the entry for `name`, and claims its session.
    async fn lock_claimed_entry(&self, name: &Name) -> Result<LockedEntry> {
        let mut entry = self.lock_entry(name).await;
        let claimed = self.claim_session(&mut entry).await;
        claimed.inspect_err(|_| self.remove_unless_connected(&mut entry))?;
        Ok(entry)
    }

    /// Locks the entry for `name`. Creates the entry if there is none.
    async fn lock_entry(&self, name: &Name) -> LockedEntry {
        loop {
            let create_entry = || Arc::new(Mutex::new(SessionEntry::new(name.clone())));
            let entry_lock = self.entries.entry(name.clone()).or_insert_with(create_entry).clone();
            let entry = entry_lock.lock_arc().await;
            if !entry.state.is_removed() {
                return entry;
            }
        }
    }

    async fn attach_entry(
        &self,
        entry: &mut LockedEntry,
        request: AttachRequest,
        mut attachment: Attachment,
    ) -> Result<Attached> {
        if entry.is_connected() {
            self.detach_entry(entry);
        }
        let now = self.broker.now();
        if entry.will_due_at() <= now {
            entry.session.publish_will(&self.store).await;
        }
        let mut is_resumed =
            entry.session.is_stored && !request.clean_start && entry.expires_at() > now;
        let session = &mut entry.session;
        if is_resumed && session.has_queue {
            match attachment.consume_session_queue(session).await {
                // Deleting its queue is how an operator ends a session.
                Err(Error::NotFound(_)) => is_resumed = false,
                other => other?,
            }
        }
        let mut commit_token = CommitToken::DONE;
        if !is_resumed {
            commit_token = session.end(&self.store).await;
            session.is_stored = request.expiry_s > 0;
            if session.is_stored && self.store.is_replicated() {
                // The publish ids must differ from those of an earlier session with this client id.
                session.in_flight.publish_sequence = fastrand::u32(1..);
            }
        }
        session.remove_forbidden_subscriptions(&mut attachment.client, &self.store).await;
        for (filter, options) in
            session.subscriptions.iter().filter(|(filter, _)| filter.is_shared())
        {
            attachment.consume_shared(filter, options).await?;
        }
        (session.expiry_s, session.will) = (request.expiry_s, request.will);
        session.user = Some(attachment.client.user().clone());
        let commit_token = commit_token.merge(session.save_connected(&self.store));
        let released_ids = session.in_flight.iter_released_ids().collect();
        self.cancel_timer(entry);
        entry.state = SessionState::Connected(Box::new(attachment));
        entry.generation = entry.generation.wrapping_add(1);
        Ok(Attached {
            session_handle: SessionHandle {
                entry: LockedEntry::source(entry).clone(),
                generation: entry.generation,
            },
            is_resumed,
            released_ids,
            commit_token,
        })
    }

    /// Dropping the attachment requeues its deliveries, and deletes the queue of a session that is
    /// not stored.
    fn detach_entry(&self, entry: &mut SessionEntry) {
        entry.state.disconnect();
        if !entry.state.is_removed() {
            entry.state = SessionState::Offline { disconnected_at: self.broker.now() };
        }
        entry.session.in_flight.suspend();
        entry.session.save_in_flight(&self.store);
    }

    /// Expires an offline session or publishes its will if either is due, and schedules the next
    /// deadline.
    async fn handle_offline_session(&self, entry: &mut LockedEntry) {
        let (session, now) = (&entry.session, self.broker.now());
        if !session.is_stored || session.expiry_s == 0 || entry.expires_at() <= now {
            return self.remove_session(entry).await;
        }
        if entry.will_due_at() <= now {
            entry.session.publish_will(&self.store).await;
        }
        entry.session.save(&self.store, entry.state.disconnected_at());
        match self.store.release_offline_session(&entry.session.name, entry.due_at()) {
            OfflineOwner::Registry => self.schedule_timer(entry),
            OfflineOwner::Cluster => self.remove_entry(entry),
        }
    }

    fn schedule_timer(&self, entry: &LockedEntry) {
        self.cancel_timer(entry);
        let due = entry.due_at();
        if due != Timestamp::NEVER {
            let (registry, entry_lock) =
                (self.weak_self.clone(), Arc::downgrade(LockedEntry::source(entry)));
            let callback = move || {
                if let (Some(registry), Some(entry_lock)) =
                    (registry.upgrade(), entry_lock.upgrade())
                {
                    registry.broker.spawn(registry.clone().on_timer(entry_lock));
                }
            };
            self.timers
                .insert(entry.session.name.clone(), self.broker.timers().schedule(due, callback));
        }
    }

    async fn on_timer(self: Arc<Self>, entry_lock: Arc<Mutex<SessionEntry>>) {
        let mut entry = entry_lock.lock_arc().await;
        if !entry.is_connected() && !entry.state.is_removed() {
            self.broker.run_atomically(pin!(self.handle_offline_session(&mut entry))).await;
        }
    }

    fn cancel_timer(&self, entry: &SessionEntry) {
        if let Some((_, timer)) = self.timers.remove(&entry.session.name) {
            self.broker.timers().cancel(timer);
        }
    }
}

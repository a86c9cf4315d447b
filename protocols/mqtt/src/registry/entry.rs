//! A registry entry: a session with its lifecycle state, and the deadlines that follow from both.

use std::sync::Arc;

use async_lock::{Mutex, MutexGuardArc};
use trivium_broker::cluster::SessionValues;
use trivium_broker::{Broker, Timestamp};

use super::SessionState;
use crate::attachment::Attachment;
use crate::records::{RecordError, RecordKey};
use crate::session::{InFlightState, NEVER_EXPIRES, Name, Session};
use crate::wire::SubscriptionOptions;

/// The registry entry for one client id.
pub struct SessionEntry {
    pub session: Session,
    pub(super) state: SessionState,
    /// Incremented for each connection, so that a connection can detect a takeover.
    pub(super) generation: u32,
}

/// A locked entry. In a cluster the lock is held while other nodes respond, so waiting for it is `async`.
pub type LockedEntry = MutexGuardArc<SessionEntry>;

/// A connection's handle to its session.
#[derive(Clone)]
pub struct SessionHandle {
    pub entry: Arc<Mutex<SessionEntry>>,
    pub(super) generation: u32,
}

impl SessionEntry {
    pub(super) fn new(name: Name) -> Self {
        Self { session: Session::new(name), state: SessionState::New, generation: 0 }
    }

    /// Builds an entry from a session's `records` in a cluster, and skips the invalid ones. With no
    /// records, the session is new.
    pub fn from_records(name: &Name, records: &SessionValues, broker: &Broker) -> Self {
        let mut entry = Self::new(name.clone());
        for (key, value) in records {
            let _ = RecordKey::decode(key).and_then(|key| entry.restore_record(key, value, broker));
        }
        entry
    }

    /// Restores one record. The session record must be restored first.
    pub(super) fn restore_record(
        &mut self,
        key: RecordKey<'_>,
        value: &[u8],
        broker: &Broker,
    ) -> Result<(), RecordError> {
        match key {
            RecordKey::Session { .. } => {
                let (session, disconnected_at) =
                    Session::decode(&self.session.name, value, broker)?;
                self.session = session;
                self.state = match disconnected_at {
                    Some(disconnected_at) => SessionState::Offline { disconnected_at },
                    None => SessionState::Interrupted,
                };
            }
            RecordKey::InFlight { .. } => {
                self.session.in_flight =
                    InFlightState::decode(value).ok_or(RecordError::InvalidInFlightState)?;
            }
            RecordKey::Subscription { filter, .. } => {
                self.session.subscriptions.insert(filter, SubscriptionOptions::decode(value)?);
            }
            RecordKey::Group { .. } => return Err(RecordError::InvalidKey),
        }
        Ok(())
    }

    pub fn is_connected(&self) -> bool {
        self.state.is_connected()
    }

    #[inline]
    pub fn is_evicted(&self) -> bool {
        matches!(self.state, SessionState::Evicted)
    }

    /// Returns the session and its attachment, unless the connection with `session_handle` has been
    /// taken over.
    #[inline]
    pub fn get_attached(
        &mut self,
        session_handle: &SessionHandle,
    ) -> Option<(&mut Session, &mut Attachment)> {
        (self.generation == session_handle.generation).then(|| self.get_connected())?
    }

    /// Returns the session and its attachment, if it has a connection.
    #[inline]
    pub fn get_connected(&mut self) -> Option<(&mut Session, &mut Attachment)> {
        Some((&mut self.session, self.state.attachment_mut()?))
    }

    pub(super) fn expires_at(&self) -> Timestamp {
        match self.session.expiry_s {
            NEVER_EXPIRES => Timestamp::NEVER,
            expiry_s => self.calculate_deadline(expiry_s),
        }
    }

    pub(super) fn will_due_at(&self) -> Timestamp {
        let will = self.session.will.as_ref();
        will.map_or(Timestamp::NEVER, |will| self.calculate_deadline(will.delay_s()))
    }

    /// When the session expires or its will is due, whichever is earlier, unless the client
    /// reconnects.
    pub(super) fn due_at(&self) -> Timestamp {
        self.expires_at().min(self.will_due_at())
    }

    /// Returns the time `delay_s` after the disconnect. Only an offline session has deadlines.
    fn calculate_deadline(&self, delay_s: u32) -> Timestamp {
        match self.state.disconnected_at() {
            Some(disconnected_at) => disconnected_at.after(u64::from(delay_s) * 1000),
            None => Timestamp::NEVER,
        }
    }
}

//! The messages that are too large for a connection's share of the output, while they are being
//! delivered. Each counts once, however many connections write it.

use std::sync::{Arc, Weak};

use foldhash::HashMap;
use parking_lot::Mutex;
use trivium_store::BlobId;

use super::reservations::{Reservation, ReservationPool};
use crate::model::message::Message;

pub(crate) struct LargeBodies {
    pub reservations: Arc<ReservationPool>,
    permits: Mutex<HashMap<BodyKey, Weak<BodyPermit>>>,
}

/// Identifies a message in memory, or on disk.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum BodyKey {
    Address(usize),
    Blob(BlobId),
}

/// Accounts for one large message until the last connection has written it.
pub(crate) struct BodyPermit {
    pub message: Message,
    blob: Option<BlobId>,
    large_bodies: Arc<LargeBodies>,
    _reservation: Reservation,
}

impl BodyKey {
    pub fn from_message(message: &Message) -> Self {
        Self::Address(message.as_bytes().as_ptr().addr())
    }
}

impl LargeBodies {
    pub(super) fn new(capacity: usize) -> Arc<Self> {
        Arc::new(Self { reservations: ReservationPool::new(capacity), permits: Mutex::default() })
    }

    pub fn find_permit(&self, key: BodyKey) -> Option<Arc<BodyPermit>> {
        self.permits.lock().get(&key)?.upgrade()
    }

    /// Returns the permit of `message`. A new one uses the granted `reservation`, or overdraws the
    /// pool. Queues that wait to read the same `blob` are woken, and share the message.
    pub fn get_or_add_permit(
        self: &Arc<Self>,
        message: &Message,
        blob: Option<BlobId>,
        reservation: Option<Reservation>,
    ) -> Arc<BodyPermit> {
        if let Some(permit) = self.find_permit(BodyKey::from_message(message)) {
            return permit;
        }
        let _reservation =
            reservation.unwrap_or_else(|| self.reservations.overdraw(message.as_bytes().len()));
        let (message, large_bodies) = (message.clone(), self.clone());
        let permit = Arc::new(BodyPermit { message, blob, large_bodies, _reservation });
        self.permits.lock().extend(permit.iter_keys().map(|key| (key, Arc::downgrade(&permit))));
        if let Some(blob) = blob {
            self.reservations.wake_tagged(blob.position);
        }
        permit
    }
}

impl BodyPermit {
    fn iter_keys(&self) -> impl Iterator<Item = BodyKey> {
        self.blob.map(BodyKey::Blob).into_iter().chain([BodyKey::from_message(&self.message)])
    }
}

impl Drop for BodyPermit {
    fn drop(&mut self) {
        let mut permits = self.large_bodies.permits.lock();
        for key in self.iter_keys() {
            // Another permit may have taken the key since.
            if permits.get(&key).is_some_and(|permit| permit.strong_count() == 0) {
                permits.remove(&key);
            }
        }
    }
}

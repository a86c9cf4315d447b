//! Reserves memory for a large message at the front of a queue, before it is read from disk or
//! delivered. Until then it stays in its queue, so slow consumers hold a bounded amount.

use std::sync::{Arc, Weak};
use std::task::Wake;

use trivium_store::BlobId;

use super::Queue;
use super::guard::QueueGuard;
use super::persistence::load_plan::READ_AHEAD_BYTES_MIN;
use crate::context::memory::large_bodies::{BodyKey, BodyPermit, LargeBodies};
use crate::context::memory::reservations::Reservation;
use crate::model::clock::Timestamp;
use crate::model::message::Message;

/// The memory for a queue's front message.
pub(crate) enum Admission {
    /// The request is waiting, or has been granted.
    Requested(Reservation),
    /// The message is in memory and accounted for, and no connection has taken it yet.
    Permitted(Arc<BodyPermit>),
}

/// Requests the admission of one locked queue's front message.
pub(crate) struct AdmissionRequest<'a> {
    pub queue: &'a Arc<Queue>,
    pub large_bodies: &'a Arc<LargeBodies>,
    pub admission: &'a mut Option<Box<Admission>>,
}

/// Updates a queue on the timer thread, since the waking thread may hold another queue's lock.
struct QueueWaker(Weak<Queue>);

impl Wake for QueueWaker {
    fn wake(self: Arc<Self>) {
        if let Some(vhost) = self.0.upgrade().and_then(|queue| queue.vhost.upgrade()) {
            let update = move || _ = self.0.upgrade().map(|queue| queue.with_lock(|_| ()));
            vhost.context.timers.schedule(Timestamp(0), update);
        }
    }
}

impl AdmissionRequest<'_> {
    /// Whether the message in `blob` may be loaded. If not, the queue is updated when it may.
    pub fn may_load(&mut self, blob: BlobId) -> bool {
        match self.large_bodies.find_permit(BodyKey::Blob(blob)) {
            Some(permit) => {
                *self.admission = Some(Box::new(Admission::Permitted(permit)));
                true
            }
            None => self.reserve(blob.len as usize, Some(blob)),
        }
    }

    /// Returns the permit to deliver `message`. Without one, the queue is updated when it can get it.
    #[cold]
    pub fn take_permit(
        &mut self,
        message: &Message,
        blob: Option<BlobId>,
    ) -> Option<Arc<BodyPermit>> {
        let is_admitted = self.large_bodies.find_permit(BodyKey::from_message(message)).is_some()
            || self.reserve(message.as_bytes().len(), blob);
        is_admitted.then(|| self.convert_to_permit(message, blob))
    }

    /// Accounts for the front `message`, which has just been loaded from `blob`.
    pub fn record_load(&mut self, message: &Message, blob: BlobId) {
        let permit = self.convert_to_permit(message, Some(blob));
        *self.admission = Some(Box::new(Admission::Permitted(permit)));
    }

    fn convert_to_permit(&mut self, message: &Message, blob: Option<BlobId>) -> Arc<BodyPermit> {
        let (reservation, _earlier_permit) = match self.admission.take().map(|admission| *admission)
        {
            Some(Admission::Requested(reservation)) => {
                (Some(reservation).filter(Reservation::is_granted), None)
            }
            other => (None, other),
        };
        self.large_bodies.get_or_add_permit(message, blob, reservation)
    }

    fn reserve(&mut self, bytes: usize, blob: Option<BlobId>) -> bool {
        if let Some(Admission::Requested(reservation)) = self.admission.as_deref()
            && reservation.bytes() == bytes
        {
            return reservation.is_granted();
        }
        *self.admission = None;
        let create_waker = || Arc::new(QueueWaker(Arc::downgrade(self.queue))).into();
        let tag = blob.map(|blob| blob.position);
        let reservation = self.large_bodies.reservations.request(bytes, tag, create_waker);
        let is_granted = reservation.is_granted();
        *self.admission = Some(Box::new(Admission::Requested(reservation)));
        is_granted
    }
}

impl Admission {
    pub fn is_waiting(&self) -> bool {
        matches!(self, Self::Requested(reservation) if !reservation.is_granted())
    }

    fn get_message_len(&self) -> usize {
        match self {
            Self::Requested(reservation) => reservation.bytes(),
            Self::Permitted(permit) => permit.message.as_bytes().len(),
        }
    }
}

impl QueueGuard<'_> {
    pub(crate) fn request_admission(&mut self) -> AdmissionRequest<'_> {
        let large_bodies = &self.context.memory.large_bodies;
        AdmissionRequest { queue: self.queue, large_bodies, admission: &mut self.state.admission }
    }

    /// Evicts a front message that was kept for a consumer which then could not take it.
    pub(super) fn evict_oversized_front(&mut self, share_bytes: u64) {
        let bytes_max = share_bytes.max(READ_AHEAD_BYTES_MIN) as usize;
        if self.state.admission.is_none()
            && self.storage_mut().front().is_some_and(|entry| entry.get_message_len() > bytes_max)
        {
            self.storage_mut().evict_front_body();
        }
    }

    /// Follows a dispatch. Releases the admission unless a reader waits for its message, and evicts
    /// that message if neither a permit nor the queue's share of the cache accounts for it.
    #[inline]
    pub(super) fn update_admission(&mut self) {
        let Some(admission) = &self.state.admission else { return };
        let front_len = self.state.storage.front().map(|entry| entry.get_message_len());
        let has_reader = self.state.consumers.has_ready() || !self.state.get_waiters.is_empty();
        let is_needed = has_reader && front_len == Some(admission.get_message_len());
        if (!is_needed || admission.is_waiting())
            && self.state.storage.memory_bytes > self.get_cache_share().memory_bytes
        {
            self.storage_mut().evict_front_body();
        }
        self.state.admission.take_if(|_| !is_needed);
    }
}

//! Withholds messages from consumers whose topic permissions deny them.
//!
//! Such a message is kept, within the queue's limits, since another user may be entitled to it. It
//! stays at the front if another consumer may take it. Otherwise it goes on the queue's schedule,
//! which pages to disk, so that the messages behind it are delivered, and is offered again later.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::Queue;
use super::config::{Overflow, QueueKind};
use super::consumers::ConsumerId;
use super::guard::QueueGuard;
use super::storage::QueueStorage;
use super::storage::entry::{Entry, MessageTotals, Seq};
use crate::auth::allowed::AllowedAddresses;
use crate::auth::permissions::CachedPermissions;
use crate::auth::principal::Principal;
use crate::model::discards::DiscardReason;
use crate::model::message::Message;
use crate::model::message::table::TableBuf;
use crate::vhost::Vhost;

/// A withheld message is offered again after this long, plus a millisecond for each one that is
/// waiting and for each [`OFFERED_BYTES_PER_MS`] of those. That bounds the work to 1,000 messages
/// and 4 MB a second, however many there are.
const OFFER_DELAY_MS: u64 = 1000;
const OFFERED_BYTES_PER_MS: u64 = 4000;

/// The identity of a consumer whose topic permissions may deny some messages.
pub(crate) struct ConsumerAuth {
    principal: Principal,
    /// A warning about withholding a message from this consumer has been logged.
    is_warning_logged: AtomicBool,
}

/// A [`ConsumerAuth`] with its current permissions, for one dispatch from one queue.
pub(super) struct ReadFilter<'a> {
    principal: &'a Principal,
    queue: &'a Queue,
    vhost: Arc<Vhost>,
    permissions: CachedPermissions,
    cache: AllowedAddresses,
}

/// A consumer that has been denied the front message of its queue.
pub(super) struct Denial {
    pub consumer_id: ConsumerId,
    pub seq: Seq,
    pub consumer_auth: Arc<ConsumerAuth>,
}

impl ConsumerAuth {
    pub fn new(principal: Principal) -> Arc<Self> {
        Arc::new(Self { principal, is_warning_logged: false.into() })
    }

    pub fn to_record(&self, vhost: &Vhost) -> TableBuf {
        vhost.get_principal_auth_context(&self.principal).to_record()
    }

    /// `None` if nothing is withheld: the user has no key patterns now, or has lost the vhost and
    /// is about to be disconnected, which requeues whatever it has been dispatched.
    pub(super) fn create_filter<'a>(&'a self, queue: &'a Queue) -> Option<ReadFilter<'a>> {
        let vhost = queue.vhost.upgrade()?;
        let permissions = CachedPermissions::new(&vhost.name, &self.principal.user).ok()?;
        let filter = ReadFilter {
            principal: &self.principal,
            queue,
            vhost,
            permissions,
            cache: Default::default(),
        };
        (!filter.permissions.allows_any_message()).then_some(filter)
    }
}

impl ReadFilter<'_> {
    /// Returns the sequence number of the front entry, if its message is in memory and the
    /// permissions deny it.
    pub fn check_front(&mut self, storage: &mut QueueStorage) -> Option<Seq> {
        let entry = storage.front()?;
        (!self.allows(entry.message.as_ref()?)).then_some(entry.seq)
    }

    fn allows(&mut self, message: &Message) -> bool {
        let (auth_context, permissions) = (
            self.vhost.get_principal_auth_context(self.principal),
            self.permissions.get_last_fetched(),
        );
        permissions.allows_next_message_in(
            &auth_context,
            &self.queue.name,
            message,
            &mut self.cache,
        )
    }
}

impl QueueGuard<'_> {
    /// Continues dispatching after a consumer has been denied the front message. That consumer is
    /// skipped until another takes the message, or the message is withheld because none may.
    #[cold]
    pub(super) fn dispatch_after_denial(&mut self, first: Denial, share_bytes: u64) {
        let (mut next, mut skipped) = (Some(first), Vec::<Denial>::new());
        loop {
            if let Some(denial) = next {
                let is_known_readable = skipped.last().is_some_and(|last| last.seq == denial.seq);
                if !is_known_readable && !self.is_front_readable() {
                    self.withhold_front(&denial.consumer_auth);
                }
                skipped.push(denial);
            } else if skipped.is_empty() {
                return;
            } else if skipped.iter().all(|denial| Some(denial.seq) == self.get_front_seq()) {
                break;
            }
            let front = self.get_front_seq();
            for denial in skipped.extract_if(.., |denial| Some(denial.seq) != front) {
                self.state.consumers.mark_ready_if_eligible(denial.consumer_id);
            }
            next = self.dispatch_until_denied(share_bytes);
        }
        skipped
            .into_iter()
            .for_each(|denial| self.state.consumers.mark_ready_if_eligible(denial.consumer_id));
    }

    fn get_front_seq(&mut self) -> Option<Seq> {
        self.storage_mut().front().map(|entry| entry.seq)
    }

    /// Withholds the front messages that `consumer_auth` may not read. Returns false at one that
    /// must stay in front, because a consumer may have it.
    pub(super) fn withhold_until_readable(&mut self, consumer_auth: &ConsumerAuth) -> bool {
        let Some(mut filter) = consumer_auth.create_filter(self.queue) else { return true };
        while filter.check_front(self.storage_mut()).is_some() {
            if self.is_front_readable() {
                return false;
            }
            self.withhold_front(consumer_auth);
        }
        true
    }

    /// The totals of the scheduled messages, if withheld ones may be among them. They count towards
    /// a length limit that rejects publishes.
    #[inline]
    pub(super) fn get_withheld_totals(&self) -> MessageTotals {
        if self.state.has_withheld {
            self.state.storage.get_scheduled_totals()
        } else {
            MessageTotals::default()
        }
    }

    /// Whether any active consumer may take the front message.
    fn is_front_readable(&mut self) -> bool {
        let front = self.state.storage.front().and_then(|entry| entry.message.as_ref());
        let Some(message) = front else { return true };
        self.state.consumers.iter_active().any(|consumer| {
            let filter = consumer
                .auth
                .as_ref()
                .and_then(|consumer_auth| consumer_auth.create_filter(self.queue));
            filter.is_none_or(|mut filter| filter.allows(message))
        })
    }

    /// Puts the front message on the schedule, since `consumer_auth` may not read it.
    fn withhold_front(&mut self, consumer_auth: &ConsumerAuth) {
        let Some(entry) = self.storage_mut().take_front(|_| true) else { return };
        if !consumer_auth.is_warning_logged.swap(true, Relaxed) {
            tracing::warn!(
                queue = ?self.queue.name,
                user = ?consumer_auth.principal.user.name(),
                "the queue withholds messages that the user's topic permissions refuse"
            );
        }
        self.state.has_withheld = true;
        let scheduled = self.state.storage.get_scheduled_totals();
        let (count, bytes) = (scheduled.messages + 1, scheduled.bytes + u64::from(entry.body_len));
        if self.config.overflow == Overflow::DropHead && self.config.is_over_length(count, bytes) {
            let Some(oldest) = self.take_first_withheld() else {
                return self.discard(entry, DiscardReason::MaxLength);
            };
            self.discard(oldest, DiscardReason::MaxLength);
        }
        let delay_ms = OFFER_DELAY_MS + scheduled.messages + scheduled.bytes / OFFERED_BYTES_PER_MS;
        let due = self.now().after(delay_ms).min(entry.deadline);
        self.schedule_entry(entry, due);
    }

    /// Makes up to `count_max` withheld messages ready at once, for a consumer without restrictions.
    pub(super) fn offer_withheld(&mut self, count_max: usize) {
        for _ in 0..count_max {
            if self.config.kind != QueueKind::Normal || !self.has_capacity_for_due() {
                return;
            }
            let Some(entry) = self.take_first_withheld() else { return };
            self.storage_mut().reinsert(entry);
        }
    }

    /// Takes the resident scheduled entry that is due first, unless it has been requeued: such an
    /// entry may be a delayed retry, which keeps its due time.
    fn take_first_withheld(&mut self) -> Option<Entry> {
        let (&key, entry) = self.state.storage.schedule.as_ref()?.resident.first_key_value()?;
        if entry.requeue_count == 0 { self.take_scheduled(key) } else { None }
    }
}

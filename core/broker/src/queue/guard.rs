//! The guard of a locked queue, and the work that it defers until the queue is unlocked.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;

use smallvec::SmallVec;

use super::config::{Overflow, QueueConfig, QueueKind};
use super::forward::ForwardJob;
use super::persistence::load_plan::request_load;
use super::stats::QueueCounts;
use super::storage::QueueStorage;
use super::storage::entry::{Entry, MessageTotals, Seq};
use super::{ActiveState, LockedQueue, Queue};
use crate::context::BrokerContext;
use crate::context::outbox::Signal;
use crate::context::trace::EventRef;
use crate::model::clock::Timestamp;
use crate::model::commit_token::CommitToken;
use crate::model::counts::Counts;
use crate::model::discards::DiscardReason;
use crate::replication::consume::proxy_queue::send_proxy_update;
use crate::replication::state::ReplicaRole;
use crate::vhost::Vhost;

/// Deleting an expired queue is asynchronous in a cluster, and is retried after this delay.
const DELETION_RETRY_MS: u64 = 100;

/// Work that must not run under a queue's lock: waking tasks, and forwarding entries to other
/// queues.
#[derive(Default)]
#[must_use]
pub(crate) struct DeferredWork {
    pub(super) wakers: SmallVec<[Waker; 2]>,
    pub(super) forward_jobs: VecDeque<ForwardJob>,
    /// On a single node, covers everything that has been journaled while this work was collected.
    /// In a cluster, it covers the requests that were forwarded.
    pub commit_token: CommitToken,
}

impl DeferredWork {
    /// Continues work whose earlier part `commit_token` covers.
    #[inline]
    pub fn after(commit_token: CommitToken) -> Self {
        Self { commit_token, ..Self::default() }
    }

    #[inline]
    pub fn run(mut self, vhost: &Vhost) -> CommitToken {
        loop {
            self.wakers.drain(..).for_each(Waker::wake);
            let Some(job) = self.forward_jobs.pop_front() else { return self.commit_token };
            job.execute(vhost, &mut self);
        }
    }
}

/// A locked queue that has not been deleted.
pub(crate) struct QueueGuard<'a> {
    pub(crate) queue: &'a Arc<Queue>,
    pub(crate) state: &'a mut ActiveState,
    pub(crate) config: &'a Arc<QueueConfig>,
    pub counts: &'a mut Counts,
    pub(crate) context: &'a BrokerContext,
    pub(super) deferred: &'a mut DeferredWork,
    pub role: ReplicaRole,
    /// The current time, read at most once and only by a queue that has deadlines.
    now: Option<Timestamp>,
}

impl Queue {
    /// Runs `work` under the lock, then dispatches, expires and journals. The caller runs
    /// `deferred` later. Returns `None` if the queue is deleted.
    #[inline]
    pub fn with_lock_deferred<T>(
        self: &Arc<Self>,
        context: &BrokerContext,
        deferred: &mut DeferredWork,
        work: impl FnOnce(&mut QueueGuard<'_>) -> T,
    ) -> Option<T> {
        let mut locked = self.locked.lock();
        let mut guard = QueueGuard::new(self, &mut locked, context, deferred)?;
        guard.expire_entries();
        let result = work(&mut guard);
        guard.finish_update();
        locked.state.compact_if_idle();
        Some(result)
    }

    /// Like [`Queue::with_lock_deferred`], and then runs the deferred work and returns its commit
    /// token.
    pub fn with_lock_in_vhost<T>(
        self: &Arc<Self>,
        vhost: &Vhost,
        work: impl FnOnce(&mut QueueGuard<'_>) -> T,
    ) -> Option<(T, CommitToken)> {
        let mut deferred = DeferredWork::default();
        let result = self.with_lock_deferred(&vhost.context, &mut deferred, work);
        let commit_token = deferred.run(vhost);
        Some((result?, commit_token))
    }

    /// Like [`Queue::with_lock_in_vhost`], for a caller that has no vhost and needs no commit
    /// token.
    pub fn with_lock<T>(
        self: &Arc<Self>,
        work: impl FnOnce(&mut QueueGuard<'_>) -> T,
    ) -> Option<T> {
        self.with_lock_in_vhost(&*self.vhost.upgrade()?, work).map(|(result, _)| result)
    }

    /// Deletes the queue after `delay_ms`, if it has no consumer then.
    pub fn delete_if_unused_after(self: &Arc<Self>, delay_ms: u64) {
        let Some(vhost) = self.vhost.upgrade() else { return };
        let (queue, due) =
            (Arc::downgrade(self), vhost.context.settings.clock.now().after(delay_ms));
        vhost.context.timers.schedule(due, move || {
            if let Some(queue) = queue.upgrade()
                && let Some(vhost) = queue.vhost.upgrade()
            {
                vhost.delete_queue_if(&queue, |guard| guard.consumer_count() == 0);
            }
        });
    }

    fn on_timer(self: &Arc<Self>) {
        let Some(vhost) = self.vhost.upgrade() else { return };
        let is_expired = self.with_lock_in_vhost(&vhost, |guard| {
            guard.clear_timer();
            guard.is_queue_expired()
        });
        if matches!(is_expired, Some((true, _))) {
            vhost.delete_queue_if(self, |guard| guard.is_queue_expired());
        }
    }
}

impl<'a> QueueGuard<'a> {
    #[inline]
    pub(super) fn new(
        queue: &'a Arc<Queue>,
        LockedQueue { state, config, counts }: &'a mut LockedQueue,
        context: &'a BrokerContext,
        deferred: &'a mut DeferredWork,
    ) -> Option<Self> {
        let role = match &context.replication {
            None => ReplicaRole::Local,
            Some(_) if config.kind == QueueKind::Proxy => ReplicaRole::Proxy,
            Some(replication) => replication.get_role(queue),
        };
        let state = state.activate(config)?;
        Some(Self { queue, state, config, counts, context, deferred, role, now: None })
    }

    /// Whether this node delivers, expires and dead-letters the queue's messages.
    #[inline]
    pub fn is_serving(&self) -> bool {
        matches!(self.role, ReplicaRole::Local | ReplicaRole::Leader)
    }

    pub fn get_counts(&self) -> QueueCounts {
        QueueCounts {
            ready: self.ready_count(),
            backlog: self.backlog_count(),
            consumers: self.consumer_count(),
        }
    }

    pub fn ready_count(&self) -> u64 {
        self.state.storage.ready.messages
    }

    pub fn consumer_count(&self) -> usize {
        self.state.consumers.len()
    }

    /// Restarts the `x-expires` timeout.
    pub fn restart_expiry_timeout(&mut self) {
        if self.config.expires_ms.is_some() {
            self.state.last_used = self.now();
        }
    }

    /// How many messages are ready or scheduled.
    pub fn backlog_count(&self) -> u64 {
        self.state.storage.get_backlog_count()
    }

    /// Removes the ready and scheduled messages, and returns their count.
    pub fn purge(&mut self) -> u64 {
        self.count_backlog_as_discarded();
        self.state.storage.purge(self.queue.is_durable())
    }

    /// Counts and traces the discarding of `entry`.
    pub(crate) fn count_discard(&self, entry: &Entry, reason: DiscardReason) {
        self.context.discards.add(reason, 1);
        self.trace(entry, || EventRef::discarded(entry.message.as_ref(), reason));
    }

    /// Records a trace event for `entry`.
    #[inline]
    pub(crate) fn trace<'h>(&self, entry: &Entry, build_event: impl FnOnce() -> EventRef<'h>) {
        if self.role != ReplicaRole::Follower {
            let location = Some((&**self.queue, entry.seq));
            self.context
                .tracer
                .record(&self.queue.vhost, || EventRef { location, ..build_event() });
        }
    }

    fn count_discarded_range(&self, seqs: Range<Seq>, messages: u64, reason: DiscardReason) {
        self.context.discards.add(reason, messages);
        self.context.tracer.record_discards(self.queue, seqs, messages, reason);
    }

    fn count_backlog_as_discarded(&mut self) {
        let reason = if self.config.kind == QueueKind::Normal {
            DiscardReason::Purged
        } else {
            DiscardReason::Cancelled
        };
        if self.is_serving() {
            self.count_discarded_range(Seq(0)..Seq(u64::MAX), self.backlog_count(), reason);
        }
    }

    /// Deletes the queue and notifies its consumers. Returns how many messages were ready or
    /// scheduled.
    pub fn delete(&mut self) -> u64 {
        let count = self.backlog_count();
        self.count_backlog_as_discarded();
        self.clear_timer();
        let accounted_bytes = self.state.accounted_bytes;
        let old = std::mem::replace(
            self.state,
            ActiveState { is_deleted: true, accounted_bytes, ..ActiveState::default() },
        );
        for consumer in old.consumers.iter() {
            self.deferred.wakers.push(
                consumer.outbox.post_signal(Signal::QueueDeleted(consumer.subscription)).clone(),
            );
        }
        self.deferred.wakers.extend(old.get_waiters);
        count
    }

    #[inline]
    pub(crate) fn now(&mut self) -> Timestamp {
        *self.now.get_or_insert_with(|| self.context.settings.clock.now())
    }

    #[inline]
    pub(crate) fn storage_mut(&mut self) -> &mut QueueStorage {
        &mut self.state.storage
    }

    /// Dead-letters `entry` if the queue has a dead-letter exchange, and otherwise removes it.
    pub(crate) fn discard(&mut self, mut entry: Entry, reason: DiscardReason) {
        if self.config.dead_letter_exchange.is_some() {
            entry.dead_letter_reason = Some(reason);
            self.storage_mut().journal.record_dead_letter(&entry);
            self.queue_for_forwarding(entry);
        } else {
            self.storage_mut().journal_removal(&entry);
            self.count_discard(&entry, reason);
        }
    }

    #[inline]
    pub(super) fn expire_entries(&mut self) {
        if self.storage_mut().next_deadline() != Timestamp::NEVER && self.is_serving() {
            let now = self.now();
            while let Some(entry) = self.storage_mut().take_expired(now) {
                self.discard(entry, DiscardReason::Expired);
            }
        }
    }

    /// Expires the paged entries that have a copy in memory. The loader reads the others.
    #[inline]
    fn expire_paged_entries(&mut self) {
        if self.state.storage.get_paged_deadline().is_some() {
            let now = self.now();
            while let Some(expired) = self.storage_mut().take_expired_copies(now) {
                expired.into_iter().for_each(|entry| self.discard(entry, DiscardReason::Expired));
            }
        }
    }

    /// Does the work that follows every update. Dispatch comes first: a ready consumer gets a
    /// message whose TTL is zero, and length limits count only the messages that have to wait.
    fn finish_update(&mut self) {
        match self.role {
            ReplicaRole::Local | ReplicaRole::Leader => {
                self.process_due_entries();
                self.dispatch();
                self.expire_entries();
                self.expire_paged_entries();
                self.enforce_length_limit();
                self.start_forwarding();
            }
            ReplicaRole::Follower => self.cancel_waiting_forwards(),
            ReplicaRole::Proxy => {
                self.dispatch();
                send_proxy_update(self);
            }
        }
        self.update_admission();
        self.write_and_replicate_journal();
        self.storage_mut().shrink_to_fit();
        request_load(self);
        if self.is_serving() {
            self.set_timer();
        }
        self.update_memory_usage();
    }

    /// Appends the pending journal commands to the log, and returns them. This requests no sync:
    /// unless a client waits for the commit token, the store writes them lazily.
    #[inline]
    pub fn write_local_journal(&mut self) -> Option<Vec<u8>> {
        let commands = self.storage_mut().journal.take()?;
        let mut log = self.context.store.append();
        log.write_journal(self.queue.id.0, &commands);
        if self.context.replication.is_none() {
            self.deferred.commit_token = log.sync_position().into();
        }
        Some(commands)
    }

    /// Appends the pending journal commands to the log. A leader also proposes them to its followers.
    #[inline]
    pub fn write_and_replicate_journal(&mut self) {
        if let Some(commands) = self.write_local_journal()
            && let Some(replication) = &self.context.replication
            && self.role == ReplicaRole::Leader
        {
            self.replicate_commands(replication, commands);
        }
    }

    /// Applies `drop-head`. Without a dead-letter exchange, a whole page is dropped unread, or
    /// publishers could outrun the disk.
    fn enforce_length_limit(&mut self) {
        let config = self.config;
        let is_over = |ready: MessageTotals| config.is_over_length(ready.messages, ready.bytes);
        while config.overflow == Overflow::DropHead && is_over(self.state.storage.ready) {
            if self.is_excess_being_delivered() {
                break;
            }
            if let Some(entry) = self.storage_mut().take_front(|_| true) {
                self.discard(entry, DiscardReason::MaxLength);
            } else if config.dead_letter_exchange.is_none()
                && let Some(page) = self.storage_mut().remove_front_page(is_over)
            {
                self.count_discarded_range(
                    page.seqs,
                    page.ready.messages,
                    DiscardReason::MaxLength,
                );
            } else {
                break;
            }
        }
    }

    /// Whether a consumer waits only for the disk, and the queue is at most a page over its limit.
    /// Those messages would have been delivered had they been in memory.
    fn is_excess_being_delivered(&mut self) -> bool {
        let (settings, ready) = (&self.context.settings, self.state.storage.ready);
        let messages = ready.messages.saturating_sub(settings.page_entries as u64);
        self.state.consumers.has_ready()
            && self.storage_mut().front().is_none_or(|entry| entry.message.is_none())
            && !self
                .config
                .is_over_length(messages, ready.bytes.saturating_sub(settings.cache_bytes))
    }

    fn get_queue_expiry_time(&self) -> Timestamp {
        match self.config.expires_ms {
            Some(expires_ms)
                if self.consumer_count() == 0 && !self.state.is_deleted && self.is_serving() =>
            {
                self.state.last_used.after(expires_ms)
            }
            _ => Timestamp::NEVER,
        }
    }

    fn is_queue_expired(&mut self) -> bool {
        self.get_queue_expiry_time() <= self.now()
    }

    /// Schedules a timer for the next deadline. An earlier timer is left to fire, so that most
    /// updates do not take the timers' lock.
    fn set_timer(&mut self) {
        // The loader handles a page that is already due.
        let paged_deadline =
            self.state.storage.get_paged_deadline().filter(|&deadline| deadline > self.now());
        let resident_deadline =
            self.state.storage.next_deadline().min(self.get_schedule_deadline());
        let mut queue_expiry = self.get_queue_expiry_time();
        if queue_expiry != Timestamp::NEVER && queue_expiry <= self.now() {
            queue_expiry = self.now().after(DELETION_RETRY_MS);
        }
        let deadline =
            resident_deadline.min(paged_deadline.unwrap_or(Timestamp::NEVER)).min(queue_expiry);
        if deadline < self.state.timer.map_or(Timestamp::NEVER, |timer| timer.deadline()) {
            self.clear_timer();
            let queue = Arc::downgrade(self.queue);
            let job = move || {
                if let Some(queue) = queue.upgrade() {
                    queue.on_timer();
                }
            };
            self.state.timer = Some(self.context.timers.schedule(deadline, job));
        }
    }

    fn clear_timer(&mut self) {
        if let Some(timer) = self.state.timer.take() {
            self.context.timers.cancel(timer);
        }
    }

    pub(super) fn update_memory_usage(&mut self) {
        let memory_bytes = self.state.storage.memory_bytes + self.state.storage.get_spare_bytes();
        let delta = memory_bytes
            .wrapping_sub(std::mem::replace(&mut self.state.accounted_bytes, memory_bytes));
        if delta != 0 {
            self.context.cached_bytes.fetch_add(delta, Relaxed);
        }
    }
}

//! Applies a client's pending publishes and settlements, at once or over several time slices.

use super::Client;
use super::publish::PendingWork;
use crate::model::commit_token::CommitToken;
use crate::queue::guard::DeferredWork;
use crate::vhost::routing::batch::PublishBatch;

/// A flush of a wide batch that has reached only some of its queues.
pub(super) struct SuspendedFlush {
    work: Box<PendingWork>,
    /// Covers the queues that have been reached.
    commit_token: CommitToken,
}

impl Client {
    /// Applies the publishes and settlements so far, and returns a commit token that covers them.
    /// In a cluster, the token covers only the publishes.
    #[inline]
    pub fn flush(&mut self) -> CommitToken {
        if self.pending.is_none() { CommitToken::DONE } else { self.flush_and_inspect(|_| ()) }
    }

    /// Flushes, and returns a commit token that also covers earlier flushes, which other calls may
    /// have made.
    pub fn flush_all(&mut self) -> CommitToken {
        self.flush();
        self.flushed_token
    }

    /// Like [`Client::flush`], but a fan-out to many queues stops when the
    /// [time slice](crate::adapter::TimeSlice) expires. The next flush of either kind continues it.
    #[inline]
    pub fn flush_incrementally(&mut self) {
        match &self.pending {
            None => {}
            Some(pending) if pending.suspended.is_some() || pending.batch.is_wide() => {
                self.flush_wide_batch()
            }
            Some(_) => _ = self.flush(),
        }
    }

    /// Flushes, and passes the enqueued batch to `inspect`.
    pub(super) fn flush_and_inspect(&mut self, inspect: impl FnOnce(&PublishBatch)) -> CommitToken {
        let Some(mut pending) = self.pending.take() else { return CommitToken::DONE };
        let earlier_token = match pending.suspended.take() {
            None => CommitToken::DONE,
            Some(SuspendedFlush { work, commit_token }) => {
                self.finish_flush(work, commit_token, |_| ())
            }
        };
        earlier_token.merge(self.finish_flush(pending, CommitToken::DONE, inspect))
    }

    #[cold]
    fn flush_wide_batch(&mut self) {
        let Some(mut pending) = self.pending.take() else { return };
        if let Some(suspended) = pending.suspended.take() {
            pending.suspended = self.resume_flush(suspended);
        }
        if pending.suspended.is_some() {
            self.pending = Some(pending);
        } else if !pending.batch.is_wide() || !self.charge_for_suspension(&mut pending) {
            self.finish_flush(pending, CommitToken::DONE, |_| ());
        } else if pending.is_awaiting_publishes && !pending.batch.is_full() {
            // Locking each queue costs far more than adding the buffered publishes first.
            self.pending = Some(pending);
        } else {
            let flush = SuspendedFlush { work: pending, commit_token: CommitToken::DONE };
            if let Some(suspended) = self.resume_flush(flush) {
                self.pending_mut().suspended = Some(suspended);
            }
        }
    }

    /// Returns whether the budget has room for keeping `pending` between polls.
    fn charge_for_suspension(&self, pending: &mut PendingWork) -> bool {
        let pool = &self.vhost.context.memory.suspended_batches;
        if pending.suspension_charge.is_some() || pool.get_free_bytes() > 0 {
            pending.suspension_charge = Some(pool.charge(pending.batch.get_memory_bytes()));
        }
        pending.suspension_charge.is_some()
    }

    /// Continues `flush`, and returns it if the time slice has expired first.
    fn resume_flush(&mut self, mut flush: SuspendedFlush) -> Option<SuspendedFlush> {
        let mut deferred = DeferredWork::after(flush.commit_token);
        let is_finished =
            flush.work.batch.enqueue_incrementally(&self.vhost.context, &mut deferred);
        flush.commit_token = deferred.run(&self.vhost);
        if !is_finished {
            return Some(flush);
        }
        self.finish_flush(flush.work, flush.commit_token, |_| ());
        None
    }

    /// Publishes are applied first, so that on a single node a crash cannot keep a consumer's
    /// acknowledgement and lose what it published before that. In a cluster, only a transaction has
    /// that guarantee.
    #[inline]
    fn finish_flush(
        &mut self,
        mut work: Box<PendingWork>,
        earlier_token: CommitToken,
        inspect: impl FnOnce(&PublishBatch),
    ) -> CommitToken {
        let mut deferred = DeferredWork::after(earlier_token);
        work.batch.enqueue(&self.vhost.context, &mut deferred);
        self.add_pending_confirms(&mut work, &deferred);
        inspect(&work.batch);
        self.flush_settlements(&mut work.settlements, &mut deferred);
        work.recycle();
        let commit_token = deferred.run(&self.vhost);
        self.record_flushed(commit_token);
        commit_token
    }

    #[inline]
    pub(super) fn record_flushed(&mut self, commit_token: CommitToken) {
        if let Some(replication) = &self.vhost.context.replication {
            self.flushed_token = replication.pending_requests.remove_done_lanes(self.flushed_token);
        }
        self.flushed_token = self.flushed_token.merge(commit_token);
    }
}

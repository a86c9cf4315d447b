//! Publisher confirms, which a client receives in the order that it requested them.

use std::collections::VecDeque;

use super::Client;
use super::publish::PendingWork;
use crate::context::BrokerContext;
use crate::context::outbox::Outbox;
use crate::model::commit_token::{Awaited, CommitToken};
use crate::model::error::Result;
use crate::model::ids::ChannelId;
use crate::model::protocol::Protocol;
use crate::queue::guard::DeferredWork;
use crate::replication::calls::build_unavailable_error;
use crate::replication::forward::SharedFailures;

/// Whether the broker has taken responsibility for a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Confirm {
    /// The channel that requested the confirm.
    pub channel: ChannelId,
    /// The value that the adapter passed when it requested the confirm.
    pub token: u64,
    /// False if a full queue rejected the message, a plugin failed, a cluster could not store it,
    /// or it was mandatory and its queues have just been deleted. Other queues may still have it.
    pub accepted: bool,
}

/// The index of a confirm's message in its batch.
#[derive(Clone, Copy)]
pub(crate) struct BatchIndex {
    pub index: u32,
    /// The confirm is a nack if all the message's queues turn out to be deleted.
    pub needs_queue: bool,
}

/// What an unflushed confirm waits for.
#[derive(Clone, Copy)]
pub(crate) enum ConfirmDependency {
    /// The enqueueing of a message in the client's batch.
    Message(BatchIndex),
    Commit(CommitToken),
}

/// The flushed confirms that the adapter has not yet taken. An idle client has none.
#[derive(Default)]
pub(super) struct PendingConfirms {
    /// Each confirm, with the commit token that it waits for.
    confirms: VecDeque<(CommitToken, Confirm)>,
    /// The flushes whose messages other nodes may still reject.
    unresolved_flushes: VecDeque<UnresolvedFlush>,
}

struct UnresolvedFlush {
    commit_token: CommitToken,
    failures: SharedFailures,
    /// For each confirm with that commit token: its channel, its message's index, and its number of
    /// queues.
    entries: Vec<(ChannelId, BatchIndex, u32)>,
}

impl PendingConfirms {
    pub fn remove_closed(&mut self, is_closed: impl Fn(&ChannelId) -> bool) {
        self.confirms.retain(|(_, confirm)| !is_closed(&confirm.channel));
        self.unresolved_flushes.retain_mut(|flush| {
            flush.entries.retain(|(channel, ..)| !is_closed(channel));
            !flush.entries.is_empty()
        });
    }

    /// Turns confirms into nacks for the failures of the leading flushes that are done. A flush that
    /// waits for an unreachable node stays unresolved, and wakes the client when its response
    /// arrives.
    fn apply_failures(&mut self, context: &BrokerContext, outbox: &Outbox) {
        let mut flush_index = 0;
        while let Some(flush) = self
            .unresolved_flushes
            .get(flush_index)
            .filter(|flush| context.is_done(flush.commit_token))
        {
            let Some(failures) = flush.failures.poll_result(&outbox.waker) else {
                flush_index += 1;
                continue;
            };
            // An MQTT publisher has no guarantee for sessions that ended with their node, and
            // before version 5 it cannot be sent a nack.
            let should_reject_lost =
                failures.is_node_lost && outbox.connection_info.protocol != Protocol::Mqtt;
            let confirms = self
                .confirms
                .iter_mut()
                .filter(|(commit_token, _)| *commit_token == flush.commit_token);
            for (&(_, batch_index, queue_count), (_, confirm)) in
                flush.entries.iter().take_while(|_| !failures.is_empty()).zip(confirms)
            {
                let are_all_queues_deleted = (batch_index.needs_queue || should_reject_lost)
                    && failures.get_deleted_count(batch_index.index) == queue_count;
                confirm.accepted &= !are_all_queues_deleted
                    && !failures.rejections.contains_key(&batch_index.index);
            }
            self.unresolved_flushes.remove(flush_index);
        }
    }
}

impl Client {
    /// Requests a [`Confirm`] once `commit_token` is done, after all confirms requested before.
    pub fn confirm_after(&mut self, commit_token: CommitToken, channel: ChannelId, token: u64) {
        self.pending_mut().confirms.push((
            ConfirmDependency::Commit(commit_token),
            Confirm { channel, token, accepted: true },
        ));
    }

    /// Returns the next completed confirm, in the order that they were requested and flushed.
    #[inline]
    pub fn next_confirm(&mut self) -> Option<Confirm> {
        let pending_confirms = &self.pending_confirms.as_ref()?.confirms;
        let (Some(&(commit_token, _)), Some(&(last_token, _))) =
            (pending_confirms.front(), pending_confirms.back())
        else {
            self.pending_confirms = None;
            return None;
        };
        if !self.is_done(commit_token) {
            // Later confirms wait too, so the store's writer must continue after this commit token.
            if !self.awaited_token.covers(last_token)
                && matches!(last_token.to_awaited(), Awaited::Sync(_))
            {
                self.vhost.context.store.wake_writer();
            }
            return None;
        }
        let pending_confirms = self.pending_confirms.as_mut()?;
        if !pending_confirms.unresolved_flushes.is_empty() {
            pending_confirms.apply_failures(&self.vhost.context, &self.outbox);
            if pending_confirms
                .unresolved_flushes
                .iter()
                .take_while(|flush| self.vhost.context.is_done(flush.commit_token))
                .any(|flush| flush.commit_token == commit_token)
            {
                return None;
            }
        }
        pending_confirms.confirms.pop_front().map(|(_, confirm)| confirm)
    }

    /// The tokens of the flushed confirms that may be nacks. In a cluster that is all of them, until
    /// [`Client::wait_for_confirm_outcomes`] has had every response.
    pub fn iter_rejected_tokens(&mut self) -> impl Iterator<Item = u64> {
        let is_outcome_known = self.vhost.context.replication.as_ref().is_none_or(|replication| {
            replication.pending_requests.is_done(self.flushed_token)
                && self.iter_unresolved_failures().all(SharedFailures::is_complete)
        });
        if let Some(pending_confirms) = self.pending_confirms.as_mut().filter(|_| is_outcome_known)
        {
            pending_confirms.apply_failures(&self.vhost.context, &self.outbox);
        }
        let confirms = self
            .pending_confirms
            .iter()
            .flat_map(|pending_confirms| &pending_confirms.confirms)
            .map(|(_, confirm)| confirm);
        confirms
            .filter(move |confirm| !confirm.accepted || !is_outcome_known)
            .map(|confirm| confirm.token)
    }

    /// Waits until other nodes have accepted or rejected all flushed messages. That includes a node that
    /// is unreachable and not yet marked down. Fails if a message's outcome stays unknown.
    pub async fn wait_for_confirm_outcomes(&mut self) -> Result<()> {
        let Some(replication) = &self.vhost.context.replication else { return Ok(()) };
        self.wait_for_forwarded().await?;
        for failures in Vec::from_iter(self.iter_unresolved_failures()) {
            failures.wait_until_complete(replication).await?;
            if failures.has_unknown_outcome() {
                return Err(build_unavailable_error());
            }
        }
        Ok(())
    }

    fn iter_unresolved_failures(&self) -> impl Iterator<Item = &SharedFailures> {
        let flushes = self.pending_confirms.iter().flat_map(|pending| &pending.unresolved_flushes);
        flushes.map(|flush| &flush.failures)
    }

    /// Queues the confirms of a batch that has been enqueued.
    pub(super) fn add_pending_confirms(
        &mut self,
        pending: &mut PendingWork,
        deferred: &DeferredWork,
    ) {
        let PendingWork { batch, confirms, .. } = pending;
        if confirms.is_empty() {
            return;
        }
        let pending_confirms = self.pending_confirms.get_or_insert_default();
        if let Some((_, failures)) = batch.get_forwarded() {
            let get_batch_entry = |(dependency, confirm): &(ConfirmDependency, Confirm)| {
                let ConfirmDependency::Message(batch_index) = *dependency else { return None };
                let staged = batch.get_staged(batch_index.index as usize);
                staged.is_durable.then_some((confirm.channel, batch_index, staged.queue_count))
            };
            let entries = Vec::from_iter(confirms.iter().filter_map(get_batch_entry));
            // Flushes are resolved in order, so each must have a confirm that delays the later ones.
            if !entries.is_empty() {
                let commit_token = deferred.commit_token;
                let flush = UnresolvedFlush { commit_token, failures, entries };
                pending_confirms.unresolved_flushes.push_back(flush);
            }
        }
        pending_confirms.confirms.extend(confirms.drain(..).map(|(dependency, confirm)| {
            match dependency {
                ConfirmDependency::Commit(commit_token) => (commit_token, confirm),
                ConfirmDependency::Message(BatchIndex { index, needs_queue }) => {
                    let staged = batch.get_staged(index as usize);
                    let commit_token =
                        if staged.is_durable { deferred.commit_token } else { CommitToken::DONE };
                    let is_rejected =
                        staged.is_rejected || needs_queue && staged.are_all_queues_deleted(0);
                    (commit_token, Confirm { accepted: !is_rejected, ..confirm })
                }
            }
        }));
    }
}

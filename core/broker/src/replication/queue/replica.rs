//! Enqueueing in a replicated queue: the leader decides, and each replica applies the decision.

use serde::{Deserialize, Serialize};
use trivium_store::GcGuard;

use crate::model::clock::Timestamp;
use crate::model::discards::DiscardReason;
use crate::model::message::Message;
use crate::queue::config::QueueKind;
use crate::queue::enqueue::{EnqueueDecision, EntryAttributes, MessageRef, StagedMessage};
use crate::queue::guard::QueueGuard;
use crate::queue::storage::entry::{Flags, MessageTotals, Seq};
use crate::queue::storage::journal::Journal;
use crate::replication::messages::LeaderUpdateKind;
use crate::replication::state::{ReplicaRole, ReplicationState};

/// One queue's decision about one message of a replicated command.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct PreparedEntry {
    pub index: u32,
    decision: ReplicatedDecision,
}

/// The outcomes of an [`EnqueueDecision`] that replicas must apply, and a delay queue's.
#[derive(Clone, Copy, Serialize, Deserialize)]
enum ReplicatedDecision {
    Accept(EntryAttributes),
    /// The queue is full, and dead-letters the messages that it rejects.
    RejectAndDeadLetter,
    DelayUntil(Timestamp),
}

impl QueueGuard<'_> {
    /// Decides on the referenced messages without enqueueing them. `incoming` totals the messages
    /// that have been prepared before and not yet applied.
    pub fn prepare_enqueue(
        &mut self,
        message_refs: &[MessageRef],
        due_times: &[Timestamp],
        messages: &[Message],
        incoming: &mut MessageTotals,
        mut on_rejected: impl FnMut(u32),
    ) -> Vec<PreparedEntry> {
        let mut prepared = Vec::with_capacity(message_refs.len());
        for (ref_index, &MessageRef { index, guarantee }) in message_refs.iter().enumerate() {
            let message = &messages[index as usize];
            if let Some(&due) = due_times.get(ref_index) {
                prepared
                    .push(PreparedEntry { index, decision: ReplicatedDecision::DelayUntil(due) });
                continue;
            }
            let decision = match self.decide_enqueue(message, guarantee, *incoming) {
                EnqueueDecision::Accept(attributes) => {
                    *incoming = incoming.with(message);
                    ReplicatedDecision::Accept(attributes)
                }
                EnqueueDecision::Drop => continue,
                EnqueueDecision::Reject => {
                    on_rejected(index);
                    continue;
                }
                EnqueueDecision::RejectAndDeadLetter(_) => {
                    on_rejected(index);
                    ReplicatedDecision::RejectAndDeadLetter
                }
            };
            prepared.push(PreparedEntry { index, decision });
        }
        prepared
    }

    /// Enqueues the `prepared` entries, whose messages are in the log. All are durable, or the
    /// replicas' sequence numbers would differ after a restart.
    pub fn apply_enqueue(
        &mut self,
        prepared: &[PreparedEntry],
        staged_messages: &mut [StagedMessage],
        gc_guard: &mut Option<GcGuard>,
    ) {
        self.write_and_replicate_journal();
        let (cache_share, mut rejected) = (self.get_cache_share(), Vec::new());
        for &PreparedEntry { index, decision } in prepared {
            let staged = &mut staged_messages[index as usize];
            let Some(message) = staged.take_message() else { continue };
            match decision {
                ReplicatedDecision::Accept(attributes) => {
                    self.append_message(
                        message,
                        Flags::DURABLE,
                        attributes,
                        staged,
                        gc_guard,
                        cache_share,
                    );
                }
                ReplicatedDecision::RejectAndDeadLetter => {
                    let never = (Timestamp::NEVER, false);
                    let mut entry = self.build_entry(message, staged, Flags::DURABLE, never);
                    self.storage_mut().assign_seq(0, &mut entry);
                    rejected.push(entry);
                }
                ReplicatedDecision::DelayUntil(due) => self.add_delayed_entry(message, staged, due),
            }
        }
        self.page_out_if_exhausted(cache_share);
        // Each replica makes these changes itself, so they are not replicated.
        self.write_local_journal();
        rejected.into_iter().for_each(|entry| self.discard(entry, DiscardReason::MaxLength));
    }

    /// Proposes the journal `commands` to the queue's followers.
    pub(crate) fn replicate_commands(
        &mut self,
        replication: &ReplicationState,
        mut commands: Vec<u8>,
    ) {
        // Removing everything is shorter, and also removes entries that an earlier leader left on a
        // replica.
        if self.state.storage.is_empty() {
            let mut removal_journal = Journal::default();
            for level in &self.state.storage.levels {
                removal_journal.record_range_removal(
                    Seq::first(level.next_seq.priority())..level.next_seq,
                    true,
                );
            }
            commands = removal_journal.take().unwrap_or_default();
        }
        replication.propose_update(
            self.queue.id,
            LeaderUpdateKind::Journal(self.queue.id, commands.into()),
        );
    }

    /// Tells the followers of an auto-delete queue whether it has a consumer.
    pub(crate) fn replicate_consumer_presence(&self) {
        if let Some(replication) = &self.context.replication
            && self.role == ReplicaRole::Leader
            && self.queue.options.auto_delete
            && self.consumer_count() <= 1
        {
            let (id, is_consumed) = (self.queue.id, self.consumer_count() > 0);
            replication.set_consumed(id, is_consumed);
            replication.propose_update(id, LeaderUpdateKind::Consumed(id, is_consumed));
        }
    }

    /// Starts serving the entries of an earlier leader, which may have delivered them.
    pub fn become_leader(&mut self) {
        debug_assert!(self.role == ReplicaRole::Leader);
        self.restart_expiry_timeout();
        if self.config.kind != QueueKind::Normal {
            while let Some(entry) = self.storage_mut().take_front(|_| true) {
                self.queue_for_forwarding(entry);
            }
            return;
        }
        self.storage_mut().mark_redelivered();
    }
}

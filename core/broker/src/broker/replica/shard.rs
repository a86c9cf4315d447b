//! Leadership changes of a shard, and preparing and applying its commands.

use std::sync::atomic::Ordering::SeqCst;

use foldhash::{HashMap, HashSet};
use trivium_store as store;

use super::ReplicaHandle;
use crate::model::ids::Id;
use crate::queue::enqueue::StagedMessage;
use crate::queue::storage::entry::MessageTotals;
use crate::replication::GroupId;
use crate::replication::conditional_delete::FenceState;
use crate::replication::consume::remote_consumer::AUTO_DELETE_DELAY_MS;
use crate::replication::forward::{EnqueueRequest, RejectedMessage, RejectionReason};
use crate::replication::messages::{
    Command, CommandKind, LeaderUpdate, LeaderUpdateKind, PreparedEnqueue, Request, RequestKind,
    Response, ResponseKind,
};

/// Turns requests into the commands of one Raft entry. The previous entry must have been applied.
pub struct EntryBuilder<'a> {
    broker_handle: &'a ReplicaHandle,
    /// The messages that this entry's commands add to each queue so far.
    incoming: HashMap<Id, MessageTotals>,
    /// The keys that this entry's commands add to the publish history so far.
    publish_keys: HashSet<u64>,
}

impl ReplicaHandle {
    /// Completes the updates of `group` whose effects this replica has deferred. May block on disk I/O.
    pub fn apply_deferred_updates(&self, group: GroupId) -> store::Result<()> {
        let replication = self.replication();
        let queues = replication.list_queues(group);
        queues.iter().try_for_each(|queue| queue.apply_deferred_changes(replication))
    }

    /// Starts serving the queues of `group`. Everything that earlier leaders committed must have
    /// been applied, [completely](ReplicaHandle::apply_deferred_updates).
    pub fn become_leader(&self, group: GroupId) {
        let (replication, shard) = (self.replication(), self.replication().shard(group));
        shard.updates.lock().clear();
        replication.remove_proposed_fences(group);
        shard.led_since.store(replication.now().0, SeqCst);
        shard.is_local_leader.store(true, SeqCst);
        if group != GroupId::CATALOG {
            for queue in replication.list_queues(group) {
                queue.with_lock(|guard| guard.become_leader());
                if shard.consumed_queues.lock().contains(&queue.id) {
                    queue.delete_if_unused_after(AUTO_DELETE_DELAY_MS);
                }
            }
            replication.schedule_session_timers(group);
        }
    }

    /// Stops serving the queues of `group`. Its updates so far can still be
    /// [taken](ReplicaHandle::take_updates).
    pub fn step_down(&self, group: GroupId) {
        let replication = self.replication();
        if replication.shard(group).is_local_leader.swap(false, SeqCst) && group != GroupId::CATALOG
        {
            replication.close_remote_consumers_in_group(group);
            // Locking a queue as a follower cancels the forwarding of its pending dead letters.
            replication.list_queues(group).iter().for_each(|queue| _ = queue.with_lock(|_| ()));
            replication.schedule_session_timers(group);
        }
    }

    /// Takes the changes that this node has made as the leader of `group` since the last call.
    pub fn take_updates(&self, group: GroupId) -> Vec<LeaderUpdate> {
        std::mem::take(&mut self.replication().shard(group).updates.lock())
    }

    /// Begins the next entry of a group that this node leads.
    pub fn begin_entry(&self) -> EntryBuilder<'_> {
        EntryBuilder {
            broker_handle: self,
            incoming: HashMap::default(),
            publish_keys: HashSet::default(),
        }
    }

    /// Applies a leader's update; this is idempotent. It may block on disk I/O, so it must not be
    /// called within an atomic write.
    pub fn apply_update(&self, LeaderUpdate(update): &LeaderUpdate) -> store::Result<()> {
        let (LeaderUpdateKind::Journal(id, _)
        | LeaderUpdateKind::ExchangeState(id, ..)
        | LeaderUpdateKind::Consumed(id, _)) = update;
        let Some(queue) = self.replication().find_queue(*id) else { return Ok(()) };
        let Some(vhost) = queue.vhost.upgrade() else { return Ok(()) };
        match update {
            LeaderUpdateKind::Consumed(_, is_consumed) => {
                self.replication().set_consumed(*id, *is_consumed)
            }
            LeaderUpdateKind::Journal(_, commands) => {
                queue.apply_journal(self.replication(), commands)?
            }
            LeaderUpdateKind::ExchangeState(_, now, keys) => {
                if let Some(exchange) = vhost.find_exchange_by_id(*id) {
                    exchange.store_keys(&vhost.context, keys.iter().cloned(), *now);
                }
            }
        }
        Ok(())
    }

    /// Applies a committed command, within the atomic write that records its entry as applied.
    /// `position` is the entry's index and the command's number in it, counted from 1.
    pub fn apply_command(&self, Command(command): Command, position: (u64, usize)) -> Response {
        Response(match command {
            CommandKind::Catalog(command) => {
                ResponseKind::Catalog(self.apply_catalog_command(command, position))
            }
            CommandKind::Enqueue(enqueue) => self.apply_enqueue(enqueue),
            CommandKind::EnqueueOnce(enqueue, group, keys) => {
                self.replication().record_publish_keys(self.store(), group, &keys);
                self.apply_enqueue(enqueue)
            }
            CommandKind::Session(session_key, command) => {
                self.replication().apply_session_command(self.store(), session_key, command)
            }
            CommandKind::Noop => ResponseKind::Done,
            CommandKind::Respond(response) => response,
            CommandKind::Fence(fence, counts) => {
                self.replication().with_queue(fence.queue, |_| {
                    self.replication().add_fence(fence, FenceState::Committed)
                });
                ResponseKind::Counts(counts)
            }
        })
    }

    /// Executes a request whose owner is this node, and not a Raft group.
    pub fn execute_request(&self, Request(request): Request) -> Response {
        match request {
            RequestKind::Enqueue(request) => return Response(self.enqueue_locally(request)),
            RequestKind::Fence(fence) => return Response(self.replication().try_fence(fence, 0)),
            RequestKind::Evict(session_key) => self.replication().evict_session(session_key, ()),
            RequestKind::Acked(id, seqs) => {
                _ = self.replication().with_queue(id, |guard| guard.ack_ready_entries(&seqs))
            }
            RequestKind::Catalog(_)
            | RequestKind::CatalogBefore(..)
            | RequestKind::Session(..)
            | RequestKind::Barrier => {}
        }
        Response::DONE
    }

    fn apply_enqueue(
        &self,
        PreparedEnqueue { messages, queues, rejected }: PreparedEnqueue,
    ) -> ResponseKind {
        let mut staged = Vec::from_iter(messages.into_iter().map(StagedMessage::new));
        let mut log = self.store().append();
        let mut gc_guard = Some(log.create_gc_guard());
        for prepared in queues.iter().flat_map(|(_, prepared)| prepared) {
            let staged = &mut staged[prepared.index as usize];
            staged.remaining_queue_count += 1;
            if let (None, Some(message)) = (staged.blob, &staged.message) {
                staged.blob = Some(log.write_blob(message.as_bytes()));
            }
        }
        drop(log);
        for (queue, prepared) in queues {
            self.replication().with_queue(queue, |guard| {
                guard.apply_enqueue(&prepared, &mut staged, &mut gc_guard)
            });
        }
        if rejected.is_empty() { ResponseKind::Done } else { ResponseKind::Rejected(rejected) }
    }

    fn enqueue_locally(&self, mut request: EnqueueRequest) -> ResponseKind {
        // The catalog's publish history is that of this node's transient queues.
        let (replication, group) = (self.replication(), GroupId::CATALOG);
        let new_keys =
            replication.remove_repeated_enqueues(group, &mut request, &HashSet::default());
        let EnqueueRequest { messages, queues: enqueues, .. } = request;
        let mut staged = Vec::from_iter(messages.into_iter().map(StagedMessage::new));
        let message_refs = enqueues.iter().flat_map(|queue_enqueue| &queue_enqueue.message_refs);
        message_refs
            .for_each(|message_ref| staged[message_ref.index as usize].remaining_queue_count += 1);
        let (mut gc_guard, mut rejected) = (None, Vec::new());
        for queue_enqueue in enqueues {
            let is_fenced = self.replication().with_queue(queue_enqueue.queue, |guard| {
                guard.enqueue(&queue_enqueue.message_refs, &mut staged, &mut gc_guard);
                self.replication().get_fence(queue_enqueue.queue).if_empty
            });
            let Some(is_fenced) = is_fenced else {
                rejected.extend(queue_enqueue.reject_all(RejectionReason::Deleted));
                continue;
            };
            let rejections = queue_enqueue.reject_all(if is_fenced {
                RejectionReason::Fenced
            } else {
                RejectionReason::Full
            });
            rejected.extend(rejections.filter(|rejection| {
                std::mem::take(&mut staged[rejection.index as usize].is_rejected)
            }));
        }
        if let Some(keys) = new_keys.exclude_rejected(&rejected) {
            replication.record_publish_keys(self.store(), group, &keys);
        }
        ResponseKind::Rejected(rejected)
    }
}

impl EntryBuilder<'_> {
    /// Decides everything that replicas could decide differently, such as which messages are
    /// rejected and when they expire.
    pub fn prepare_command(&mut self, Request(request): Request) -> Command {
        Command(match request {
            RequestKind::CatalogBefore(deadline, _)
                if deadline <= self.broker_handle.replication().now() =>
            {
                CommandKind::Respond(ResponseKind::RetryLater)
            }
            RequestKind::Catalog(command) | RequestKind::CatalogBefore(_, command) => {
                CommandKind::Catalog(command)
            }
            RequestKind::Enqueue(request) => self.prepare_enqueue(request),
            RequestKind::Session(session_key, command) => {
                CommandKind::Session(session_key, command)
            }
            RequestKind::Barrier | RequestKind::Evict(_) => CommandKind::Noop,
            RequestKind::Fence(fence) => {
                let incoming =
                    self.incoming.get(&fence.queue).map_or(0, |incoming| incoming.messages);
                match self.broker_handle.replication().try_fence(fence, incoming) {
                    ResponseKind::Counts(counts) if fence.condition.is_met(counts) => {
                        CommandKind::Fence(fence, counts)
                    }
                    response => CommandKind::Respond(response),
                }
            }
            RequestKind::Acked(id, seqs) => {
                self.broker_handle
                    .replication()
                    .with_queue(id, |guard| guard.ack_ready_entries(&seqs));
                CommandKind::Noop
            }
        })
    }

    fn prepare_enqueue(&mut self, mut request: EnqueueRequest) -> CommandKind {
        let Some(first) = request.queues.first() else { return CommandKind::Noop };
        let (replication, group) =
            (self.broker_handle.replication(), GroupId::from_queue_id(first.queue));
        let new_keys =
            replication.remove_repeated_enqueues(group, &mut request, &self.publish_keys);
        let enqueue = self.decide_enqueues(request);
        match new_keys.exclude_rejected(&enqueue.rejected) {
            None => CommandKind::Enqueue(enqueue),
            Some(keys) => {
                self.publish_keys.extend(keys.iter());
                CommandKind::EnqueueOnce(enqueue, group, keys)
            }
        }
    }

    fn decide_enqueues(
        &mut self,
        EnqueueRequest { mut messages, queues: enqueues, .. }: EnqueueRequest,
    ) -> PreparedEnqueue {
        let (mut queues, mut rejected) = (Vec::new(), Vec::new());
        for queue_enqueue in enqueues {
            if self.broker_handle.replication().get_fence(queue_enqueue.queue).if_empty {
                rejected.extend(queue_enqueue.reject_all(RejectionReason::Fenced));
                continue;
            }
            let on_rejected = |index| {
                rejected.push(RejectedMessage {
                    index,
                    queue: queue_enqueue.queue,
                    reason: RejectionReason::Full,
                })
            };
            let incoming = self.incoming.entry(queue_enqueue.queue).or_default();
            let prepared =
                self.broker_handle.replication().with_queue(queue_enqueue.queue, |guard| {
                    guard.prepare_enqueue(
                        &queue_enqueue.message_refs,
                        &queue_enqueue.due_times,
                        &messages,
                        incoming,
                        on_rejected,
                    )
                });
            match prepared {
                None => rejected.extend(queue_enqueue.reject_all(RejectionReason::Deleted)),
                Some(prepared) if prepared.is_empty() => {}
                Some(prepared) => queues.push((queue_enqueue.queue, prepared)),
            }
        }
        if queues.is_empty() {
            messages.clear();
        }
        PreparedEnqueue { messages, queues, rejected }
    }
}

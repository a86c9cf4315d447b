//! Forwards a batch's messages to the owners of their queues.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::task::Waker;

use foldhash::HashMap;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::messages::{Request, RequestKind, Response, ResponseKind};
use super::publish_history::PublishId;
use super::state::{CompletionGuard, ReplicationState};
use super::{Action, Job, Owner, Responder};
use crate::context::BrokerContext;
use crate::model::clock::Timestamp;
use crate::model::commit_token::CommitToken;
use crate::model::discards::DiscardReason;
use crate::model::error::Result;
use crate::model::ids::{Id, Incarnation};
use crate::model::message::Message;
use crate::queue::Queue;
use crate::queue::enqueue::{Guarantee, MessageRef, StagedMessage};

/// An [`EnqueueRequest`] is sent when it reaches this size, so that no Raft entry takes long enough
/// to replicate to trigger an election. Only a transaction or a retained replay has more for one
/// owner.
const REQUEST_BYTES_TARGET: usize = 4 << 20;

/// Messages for the queues of one owner. Each is included once, however many of those queues get
/// it.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct EnqueueRequest {
    pub messages: Vec<Message>,
    pub queues: Vec<QueueEnqueue>,
    /// The ids of the messages that must be enqueued only once, by index.
    pub publish_ids: BTreeMap<u32, PublishId>,
    /// The incarnation of the node that sends the request.
    pub origin: Incarnation,
}

/// The messages of an [`EnqueueRequest`] that one queue gets.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct QueueEnqueue {
    pub queue: Id,
    pub message_refs: Vec<MessageRef>,
    /// For a delay queue, the due time of each referenced message.
    pub due_times: Vec<Timestamp>,
}

impl EnqueueRequest {
    pub fn estimate_bytes(&self) -> usize {
        let ref_count: usize =
            self.queues.iter().map(|queue_enqueue| 1 + queue_enqueue.message_refs.len()).sum();
        let message_bytes: u64 = self.messages.iter().map(Message::memory_bytes).sum();
        message_bytes as usize + ref_count * size_of::<MessageRef>()
    }
}

/// A message of an [`EnqueueRequest`] that a queue has not accepted.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct RejectedMessage {
    pub index: u32,
    pub queue: Id,
    pub reason: RejectionReason,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum RejectionReason {
    Full,
    /// The queue has a delete fence.
    Fenced,
    /// The queue was deleted after the message was routed.
    Deleted,
}

impl QueueEnqueue {
    pub(crate) fn reject_all(
        &self,
        reason: RejectionReason,
    ) -> impl Iterator<Item = RejectedMessage> {
        self.message_refs.iter().map(move |message_ref| RejectedMessage {
            index: message_ref.index,
            queue: self.queue,
            reason,
        })
    }
}

/// The failures of a forwarded batch, shared with its pending requests. They are final once the
/// batch's commit token is done, except for messages whose node is unreachable.
#[derive(Clone, Default)]
pub(crate) struct SharedFailures(Arc<Mutex<ForwardFailures>>);

/// The failures of a forwarded batch, keyed by each message's index in the batch.
#[derive(Default)]
pub(crate) struct ForwardFailures {
    pub rejections: BTreeMap<u32, Rejection>,
    /// How many of each message's queues were found deleted.
    deleted_counts: BTreeMap<u32, u32>,
    /// Some of the deleted queues were transient, and were lost with their node.
    pub is_node_lost: bool,
    /// The messages that wait for an unreachable node, with the commit token of their request.
    unreachable_requests: Vec<(CommitToken, Vec<u32>)>,
    /// Woken when a request in `unreachable_requests` gets its response.
    waker: Option<Waker>,
    /// Run when `unreachable_requests` becomes empty.
    on_complete: Vec<Job>,
}

#[derive(Clone, Default)]
pub(crate) struct Rejection {
    /// The queues that were full or fenced.
    pub queues: Vec<Id>,
    /// A queue had a delete fence. Its deletion may still fail, and it would then need the message.
    pub is_fenced: bool,
    /// An owner could not be reached, and may or may not have the message.
    pub is_outcome_unknown: bool,
}

impl SharedFailures {
    /// Takes the result now. Messages that wait for an unreachable node get an unknown outcome.
    pub fn take(&self) -> ForwardFailures {
        let mut failures = std::mem::take(&mut *self.0.lock());
        for (_, indexes) in std::mem::take(&mut failures.unreachable_requests) {
            failures.mark_outcome_unknown(&indexes);
        }
        failures
    }

    /// Runs `job` once no message waits for an unreachable node. The batch's commit token must be
    /// done.
    pub fn when_complete(&self, job: Job) {
        let mut failures = self.0.lock();
        if failures.unreachable_requests.is_empty() {
            drop(failures);
            job();
        } else {
            failures.on_complete.push(job);
        }
    }

    /// Whether no message waits for an unreachable node.
    pub fn is_complete(&self) -> bool {
        self.0.lock().unreachable_requests.is_empty()
    }

    /// Whether an owner could not be reached, and may or may not have a message.
    pub fn has_unknown_outcome(&self) -> bool {
        self.0.lock().rejections.values().any(|rejection| rejection.is_outcome_unknown)
    }

    /// Waits until the result [is complete](SharedFailures::when_complete).
    pub async fn wait_until_complete(&self, replication: &ReplicationState) -> Result<()> {
        if !self.is_complete() {
            let respond_when_complete = |responder: Responder| {
                self.when_complete(Box::new(|| responder.send(Response::DONE)))
            };
            replication.begin_call(respond_when_complete).await?;
        }
        Ok(())
    }

    /// Takes the result if it is complete. Otherwise `waker` is woken when that may have changed.
    pub fn poll_result(&self, waker: &Waker) -> Option<ForwardFailures> {
        let mut failures = self.0.lock();
        if failures.unreachable_requests.is_empty() {
            return Some(std::mem::take(&mut failures));
        }
        failures.waker = Some(waker.clone());
        None
    }
}

impl ForwardFailures {
    pub fn is_empty(&self) -> bool {
        self.rejections.is_empty() && self.deleted_counts.is_empty()
    }

    pub fn get_deleted_count(&self, index: u32) -> u32 {
        self.deleted_counts.get(&index).copied().unwrap_or(0)
    }

    /// Whether a message has reached none of its queues, of which some were lost with their node.
    pub fn has_lost_message(&self, get_queue_count: impl Fn(u32) -> u32) -> bool {
        self.is_node_lost
            && self.deleted_counts.iter().any(|(&index, &count)| count == get_queue_count(index))
    }

    fn mark_outcome_unknown(&mut self, indexes: &[u32]) {
        for &index in indexes {
            self.rejections.entry(index).or_default().is_outcome_unknown = true;
        }
    }

    fn add(&mut self, index: u32, RejectedMessage { queue, reason, .. }: RejectedMessage) {
        if reason == RejectionReason::Deleted {
            *self.deleted_counts.entry(index).or_default() += 1;
        } else {
            let rejection = self.rejections.entry(index).or_default();
            rejection.queues.push(queue);
            rejection.is_fenced |= reason == RejectionReason::Fenced;
        }
    }
}

/// Groups a batch's messages into one request per owner, and sends them.
pub(crate) struct BatchForwarder<'a> {
    replication: &'a ReplicationState,
    /// By the messages' indexes in the batch.
    pub publish_ids: BTreeMap<u32, PublishId>,
    builders: BTreeMap<Owner, RequestBuilder>,
    failures: SharedFailures,
    commit_token: CommitToken,
}

#[derive(Default)]
struct RequestBuilder {
    enqueue_request: EnqueueRequest,
    /// Each message's index in the batch. `request_indexes` is the inverse.
    batch_indexes: Vec<u32>,
    request_indexes: HashMap<u32, u32>,
    bytes: usize,
}

impl ReplicationState {
    pub fn create_forwarder(&self) -> BatchForwarder<'_> {
        let (publish_ids, builders, failures, commit_token) = Default::default();
        BatchForwarder { replication: self, publish_ids, builders, failures, commit_token }
    }
}

impl BatchForwarder<'_> {
    /// Adds the referenced `staged_messages` for `queue`. Their confirms then wait for the commit
    /// token.
    pub fn add_queue(
        &mut self,
        queue: &Queue,
        message_refs: &[MessageRef],
        due_times: &[Timestamp],
        staged_messages: &mut [StagedMessage],
    ) {
        let Some(owner) = self.replication.get_owner(queue) else {
            if let Some(context) = self.replication.get_context() {
                context.discards.add(DiscardReason::Purged, message_refs.len() as u64);
            }
            return message_refs.iter().for_each(|message_ref| {
                staged_messages[message_ref.index as usize].queue_count -= 1
            });
        };
        let mut remaining = message_refs.iter().enumerate().peekable();
        while remaining.peek().is_some() {
            let builder = self.builders.entry(owner).or_default();
            let mut queue_enqueue =
                QueueEnqueue { queue: queue.id, message_refs: Vec::new(), due_times: Vec::new() };
            while let Some((ref_index, message_ref)) =
                remaining.next_if(|_| builder.bytes < REQUEST_BYTES_TARGET)
            {
                let staged = &mut staged_messages[message_ref.index as usize];
                staged.is_durable = true;
                queue_enqueue.message_refs.push(MessageRef {
                    index: builder.add_message(message_ref.index, staged),
                    ..*message_ref
                });
                queue_enqueue.due_times.extend(due_times.get(ref_index));
                builder.bytes += size_of::<MessageRef>();
            }
            builder.enqueue_request.queues.push(queue_enqueue);
            if builder.bytes >= REQUEST_BYTES_TARGET {
                let full_builder = std::mem::take(builder);
                self.send_request(owner, full_builder);
            }
        }
    }

    /// Sends the remaining requests. The commit token covers everything that was added.
    pub fn finish(mut self) -> (CommitToken, SharedFailures) {
        for (owner, builder) in std::mem::take(&mut self.builders) {
            if !builder.batch_indexes.is_empty() {
                self.send_request(owner, builder);
            }
        }
        (self.commit_token, self.failures)
    }

    fn send_request(
        &mut self,
        owner: Owner,
        RequestBuilder { mut enqueue_request, batch_indexes, .. }: RequestBuilder,
    ) {
        let get_id = |(index, batch_index)| Some((index, *self.publish_ids.get(batch_index)?));
        enqueue_request.publish_ids = (0..).zip(&batch_indexes).filter_map(get_id).collect();
        enqueue_request.origin = self.replication.incarnation();
        let is_for_node = matches!(owner, Owner::Node(_));
        let queues = enqueue_request.queues.iter().filter(|_| is_for_node);
        let lost_with_node = queues
            .clone()
            .flat_map(|queue_enqueue| queue_enqueue.reject_all(RejectionReason::Deleted))
            .collect();
        let needs_response = queues
            .flat_map(|queue_enqueue| &queue_enqueue.message_refs)
            .any(|message_ref| message_ref.guarantee > Guarantee::BestEffort);
        let request = Request(RequestKind::Enqueue(enqueue_request));
        let (commit_token, completion_guard) = self.replication.issue_commit_token(owner, &request);
        let pending = Arc::new(PendingEnqueue {
            context: self.replication.context.clone(),
            failures: self.failures.clone(),
            commit_token,
            completion_guard: Mutex::new(Some(completion_guard)),
            batch_indexes,
            lost_with_node,
        });
        let pending_for_unreachable = needs_response.then(|| pending.clone());
        let mut responder =
            Responder::new(move |Response(response)| pending.handle_response(response));
        if let Some(pending) = pending_for_unreachable {
            responder.on_unreachable = Some(Box::new(move || pending.handle_unreachable()));
        }
        self.replication.send_action(Action::Submit(owner, request, responder));
        self.commit_token = self.commit_token.merge(commit_token);
    }
}

/// An [`EnqueueRequest`] that has been sent and has no response yet.
struct PendingEnqueue {
    context: Weak<BrokerContext>,
    failures: SharedFailures,
    commit_token: CommitToken,
    completion_guard: Mutex<Option<CompletionGuard>>,
    /// Each message's index in its batch.
    batch_indexes: Vec<u32>,
    /// The rejections to record if the target node has left the cluster.
    lost_with_node: Vec<RejectedMessage>,
}

impl PendingEnqueue {
    /// Completes the commit token, which later tokens in its lane wait for. Only this batch's
    /// confirms keep waiting for the response.
    fn handle_unreachable(&self) {
        let Some(completion_guard) = self.completion_guard.lock().take() else { return };
        self.failures
            .0
            .lock()
            .unreachable_requests
            .push((self.commit_token, self.batch_indexes.clone()));
        drop(completion_guard);
    }

    fn handle_response(&self, response: ResponseKind) {
        let mut failures = self.failures.0.lock();
        let rejected = match &response {
            ResponseKind::Rejected(rejected) => rejected,
            ResponseKind::NotFound => &self.lost_with_node,
            _ => &[][..],
        };
        for rejected_message in rejected {
            if let Some(&index) = self.batch_indexes.get(rejected_message.index as usize) {
                failures.add(index, *rejected_message);
            }
        }
        match response {
            ResponseKind::Unavailable => failures.mark_outcome_unknown(&self.batch_indexes),
            ResponseKind::NotFound => failures.is_node_lost = true,
            _ => {}
        }
        failures.unreachable_requests.retain(|(token, _)| *token != self.commit_token);
        let waker = failures.waker.take();
        let jobs = failures
            .unreachable_requests
            .is_empty()
            .then(|| std::mem::take(&mut failures.on_complete));
        drop(failures);
        let deleted_count = rejected
            .iter()
            .filter(|rejection| rejection.reason == RejectionReason::Deleted)
            .count();
        if deleted_count > 0
            && let Some(context) = self.context.upgrade()
        {
            context.discards.add(DiscardReason::Purged, deleted_count as u64);
        }
        let completion_guard = self.completion_guard.lock().take();
        drop(completion_guard);
        if let Some(waker) = waker {
            waker.wake();
        }
        jobs.into_iter().flatten().for_each(|job| job());
    }
}

impl RequestBuilder {
    fn add_message(&mut self, index: u32, staged: &StagedMessage) -> u32 {
        *self.request_indexes.entry(index).or_insert_with(|| {
            let message = staged.message.clone().expect("no local queue has taken the message yet");
            self.bytes += message.memory_bytes() as usize;
            self.enqueue_request.messages.push(message);
            self.batch_indexes.push(index);
            self.batch_indexes.len() as u32 - 1
        })
    }
}

//! Forwards requests to their owners, in order and exactly once.
//!
//! A node has one batch in flight to each owner, and the next batch contains the requests queued
//! meanwhile. Each batch has a serial, and is resent whenever its owner changes. The owner stores
//! each node's last serial and responses, to detect duplicates.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep, timeout, timeout_at};
use trivium_broker::cluster::{GroupId, NodeId, Owner, Query, Request, Responder, Response};

use crate::cluster::NodeContext;
use crate::membership::MembershipCommand;
use crate::net::{RpcRequest, RpcResponse};

/// The timeout for a request to a shard, which spans several elections. Without it, a shard that
/// has lost its quorum would block its publishers for good.
const SHARD_REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

/// The delay before retrying a node that replied that it is not the owner, unless the owner changes
/// first.
const RETRY_INTERVAL: Duration = Duration::from_millis(20);

/// A batch takes no more requests once it has this size.
const BATCH_BYTES_TARGET: usize = 2 << 20;

/// The maximum bytes buffered for the transient queues of an unreachable node, in case it
/// reconnects.
const BUFFERED_BYTES_MAX: usize = 64 << 20;

/// How long a catalog change waits for peers to apply it. A slower peer is far behind.
const PEER_APPLY_TIMEOUT: Duration = Duration::from_secs(2);

/// While this many connects and disconnects are pending, a batch of session changes waits for more. They
/// are spread over all shards, so each would otherwise cost a Raft round of its own.
const LINGER_CHANGE_COUNT_MIN: u32 = 32;

/// The wait grows by this much for each pending connect or disconnect, up to [`LINGER_TIME_MAX`].
const LINGER_TIME_PER_CHANGE: Duration = Duration::from_micros(125);
const LINGER_TIME_MAX: Duration = Duration::from_millis(20);

#[derive(Clone, Serialize, Deserialize)]
pub struct RequestBatch {
    pub origin: NodeId,
    /// The origin's boot number, and the batch's sequence number within that boot.
    pub serial: (u64, u64),
    /// The index up to which the origin had applied the catalog. The items may refer to those
    /// declarations.
    pub catalog_index: u64,
    pub items: Vec<BatchItem>,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum BatchItem {
    Broker(Request),
    Membership(MembershipCommand),
}

/// The serial and the responses of the last batch that an owner executed for a node.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct DedupRecord {
    pub serial: (u64, u64),
    pub responses: Vec<Response>,
}

#[derive(Default)]
pub struct Forwarders {
    request_senders: Mutex<BTreeMap<Owner, mpsc::UnboundedSender<QueuedRequest>>>,
    /// For the batches whose owner is this node itself.
    dedup_records: Mutex<BTreeMap<NodeId, DedupRecord>>,
    /// The latest catalog index that a peer did not apply in time. Until it has, its routing lease
    /// stays expired, so no later change waits for it.
    overdue_catalog_index: AtomicU64,
    /// How many [ownership changes](Request::is_ownership_change) have no response yet.
    pending_ownership_change_count: AtomicU32,
}

impl Forwarders {
    fn get_linger_time(&self) -> Option<Duration> {
        let count = self.pending_ownership_change_count.load(Relaxed);
        (count >= LINGER_CHANGE_COUNT_MIN)
            .then(|| LINGER_TIME_MAX.min(LINGER_TIME_PER_CHANGE * count))
    }
}

struct QueuedRequest {
    item: BatchItem,
    responder: Responder,
    queued_at: Instant,
}

impl BatchItem {
    pub fn estimate_bytes(&self) -> usize {
        match self {
            Self::Broker(request) => request.estimate_bytes(),
            Self::Membership(_) => size_of::<MembershipCommand>(),
        }
    }

    fn is_request(&self, predicate: fn(&Request) -> bool) -> bool {
        matches!(self, Self::Broker(request) if predicate(request))
    }
}

impl NodeContext {
    pub fn submit_item(self: &Arc<Self>, owner: Owner, item: BatchItem, responder: Responder) {
        if item.is_request(Request::is_ownership_change) {
            self.forwarders.pending_ownership_change_count.fetch_add(1, Relaxed);
        }
        let mut request_senders = self.forwarders.request_senders.lock();
        let request_sender = request_senders.entry(owner).or_insert_with(|| {
            let (request_sender, receiver) = mpsc::unbounded_channel();
            let (context, backlog) = (self.clone(), VecDeque::new());
            self.spawn(
                RequestForwarder { context, owner, receiver, backlog, batch_count: 0 }.run(),
            );
            request_sender
        });
        let _ = request_sender.send(QueuedRequest { item, responder, queued_at: Instant::now() });
    }

    /// Submits a membership `command`, and waits without a timeout until it is applied.
    pub async fn change_membership(self: &Arc<Self>, command: MembershipCommand) -> Response {
        let (sender, receiver) = oneshot::channel();
        let responder = Responder::new(|response| drop(sender.send(response)));
        self.submit_item(Owner::Group(GroupId::CATALOG), BatchItem::Membership(command), responder);
        receiver.await.expect("a responder sends a response even if it is dropped")
    }

    pub async fn send_query(self: Arc<Self>, owner: Owner, query: Query, responder: Responder) {
        let accept_response = |result| match result {
            RpcResponse::Query(response) if !response.is_not_leader() => Some(response),
            _ => None,
        };
        let query_future =
            self.call_owner(owner, || RpcRequest::Query(query.clone()), accept_response);
        tokio::select! {
            biased;
            response = query_future => responder.send(response),
            () = self.wait_until_down(owner) => responder.send(Response::NOT_FOUND),
            // Dropping `responder` reports that the cluster is unavailable.
            () = sleep(SHARD_REQUEST_TIMEOUT) => {}
        }
    }

    /// Executes a batch whose owner is this node.
    pub fn execute_batch(&self, batch: RequestBatch) -> RpcResponse {
        let mut dedup_records = self.forwarders.dedup_records.lock();
        let dedup_record = dedup_records.entry(batch.origin).or_default();
        if batch.serial > dedup_record.serial {
            let execute_item = |item| match item {
                BatchItem::Broker(request) => self.broker_handle.execute_request(request),
                BatchItem::Membership(_) => Response::DONE,
            };
            let responses = batch.items.into_iter().map(execute_item).collect();
            *dedup_record = DedupRecord { serial: batch.serial, responses };
        }
        RpcResponse::Submit(dedup_record.responses.clone(), 0)
    }

    /// Calls the node that is currently `owner`, and retries until `accept` returns `Some`.
    async fn call_owner<T>(
        self: &Arc<Self>,
        owner: Owner,
        build_request: impl Fn() -> RpcRequest,
        accept: impl Fn(RpcResponse) -> Option<T>,
    ) -> T {
        loop {
            let leader = self.view.borrow().find_leader(owner);
            let call_future = async {
                let Some(leader) = leader else { return std::future::pending().await };
                loop {
                    match self.call(leader.node, build_request()).await.and_then(&accept) {
                        Some(result) => return result,
                        None => sleep(RETRY_INTERVAL).await,
                    }
                }
            };
            tokio::select! {
                biased;
                result = call_future => return result,
                () = self.wait_for_view(|view| view.find_leader(owner) != leader) => {}
            }
        }
    }

    /// Waits until `owner` is a node that is unreachable and whose incarnation has ended.
    async fn wait_until_down(&self, owner: Owner) {
        let Owner::Node(node) = owner else { return std::future::pending().await };
        self.wait_for_view(|view| !view.is_reachable(node)).await;
        let _ = self.membership.subscribe().wait_for(|membership| !membership.is_up(node)).await;
    }

    /// Waits until the connected peers have applied the catalog up to `index`. Once a client has
    /// the reply for a binding, it may immediately publish through another node.
    async fn wait_until_applied_by_peers(&self, index: u64) {
        let incarnations = self.membership.borrow().get_incarnations();
        let overdue_index = &self.forwarders.overdue_catalog_index;
        let is_applied = |peer_catalog_indexes: &BTreeMap<NodeId, u64>| {
            incarnations
                .values()
                .filter_map(|node| peer_catalog_indexes.get(node))
                .all(|&applied| applied >= index || applied < overdue_index.load(Relaxed))
        };
        let mut peer_catalog_indexes = self.peer_catalog_indexes.subscribe();
        if timeout(PEER_APPLY_TIMEOUT, peer_catalog_indexes.wait_for(is_applied)).await.is_err() {
            overdue_index.fetch_max(index, Relaxed);
        }
    }
}

struct RequestForwarder {
    context: Arc<NodeContext>,
    owner: Owner,
    receiver: mpsc::UnboundedReceiver<QueuedRequest>,
    /// The requests already taken from `receiver`, which are sent first.
    backlog: VecDeque<QueuedRequest>,
    batch_count: u64,
}

impl RequestForwarder {
    async fn run(mut self) {
        let mut has_timed_out = false;
        while let Some((batch, responders, queued_at)) = self.next_batch().await {
            let (context, owner) = (self.context.clone(), self.owner);
            let group = if let Owner::Group(group) = owner { Some(group) } else { None };
            let extract_responses = |result| match result {
                RpcResponse::Submit(responses, index) => Some((responses, index)),
                _ => None,
            };
            let send_future = context.call_owner(
                owner,
                || RpcRequest::Submit(group, batch.clone()),
                extract_responses,
            );
            match owner {
                // Catalog changes have no timeout, since abandoning a cleanup would leak its
                // resources.
                Owner::Group(GroupId::CATALOG) => {
                    let ((responses, index), context) = (send_future.await, context.clone());
                    let has_changes =
                        !batch.items.iter().all(|item| item.is_request(Request::is_barrier));
                    self.context.spawn(async move {
                        context.wait_until_catalog_applied(index).await;
                        if has_changes {
                            context.wait_until_applied_by_peers(index).await;
                        }
                        send_responses(responders, responses);
                    });
                }
                // After a timeout, a batch fails at once while the shard has no leader. Dropping
                // `responders` reports that the cluster is unavailable.
                Owner::Group(_)
                    if has_timed_out && context.view.borrow().find_leader(owner).is_none() => {}
                Owner::Group(_) => {
                    let result = timeout_at(queued_at + SHARD_REQUEST_TIMEOUT, send_future).await;
                    has_timed_out =
                        result.map(|(responses, _)| send_responses(responders, responses)).is_err();
                }
                Owner::Node(node) => {
                    let mut responders = responders;
                    tokio::select! {
                        biased;
                        (responses, _) = send_future => send_responses(responders, responses),
                        () = context.wait_until_down(owner) => send_responses(responders, std::iter::repeat(Response::NOT_FOUND)),
                        () = self.buffer_while_disconnected(node, &mut responders) => {}
                    }
                }
            }
            let changes =
                batch.items.iter().filter(|item| item.is_request(Request::is_ownership_change));
            context
                .forwarders
                .pending_ownership_change_count
                .fetch_sub(changes.count() as u32, Relaxed);
        }
    }

    /// Buffers requests while `node` is unreachable, and reports the delay to each so that it does
    /// not block the requests for other nodes. A request beyond the buffer fails. Never ends.
    async fn buffer_while_disconnected(&mut self, node: NodeId, responders: &mut [Responder]) {
        loop {
            self.context.wait_for_view(|view| !view.is_reachable(node)).await;
            let waiting = self.backlog.iter_mut().map(|request| &mut request.responder);
            responders.iter_mut().chain(waiting).for_each(Responder::report_unreachable);
            let mut bytes: usize =
                self.backlog.iter().map(|request| request.item.estimate_bytes()).sum();
            while let Some(mut request) = tokio::select! {
                biased;
                () = self.context.wait_for_view(|view| view.is_reachable(node)) => None,
                request = self.receiver.recv() => request,
            } {
                request.responder.report_unreachable();
                bytes += request.item.estimate_bytes();
                if bytes <= BUFFERED_BYTES_MAX {
                    self.backlog.push_back(request);
                }
            }
        }
    }

    /// Returns the next batch, each item's responder, and when the first item was queued.
    async fn next_batch(&mut self) -> Option<(RequestBatch, Vec<Responder>, Instant)> {
        let first = match self.backlog.pop_front() {
            Some(request) => request,
            None => self.receiver.recv().await?,
        };
        let (queued_at, mut next) = (first.queued_at, Some(first));
        let (mut items, mut responders, mut bytes) = (Vec::new(), Vec::new(), 0);
        let mut linger_time = self.context.forwarders.get_linger_time();
        while let Some(QueuedRequest { item, responder, .. }) = next.take() {
            bytes += item.estimate_bytes();
            linger_time.take_if(|_| !item.is_request(Request::is_session_change));
            items.push(item);
            responders.push(responder);
            if bytes < BATCH_BYTES_TARGET {
                next = self.backlog.pop_front().or_else(|| self.receiver.try_recv().ok());
                if let (None, Some(linger_time)) = (&next, linger_time) {
                    let receive = timeout_at(queued_at + linger_time, self.receiver.recv());
                    next = receive.await.ok().flatten();
                }
            }
        }
        self.batch_count += 1;
        let NodeContext { id, identity, catalog_index, .. } = &*self.context;
        let (serial, catalog_index) =
            ((identity.boot_number, self.batch_count), *catalog_index.borrow());
        Some((RequestBatch { origin: *id, serial, catalog_index, items }, responders, queued_at))
    }
}

fn send_responses(responders: Vec<Responder>, responses: impl IntoIterator<Item = Response>) {
    responders
        .into_iter()
        .zip(responses)
        .for_each(|(responder, response)| responder.send(response));
}

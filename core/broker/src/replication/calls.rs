//! Requests and queries whose response the caller awaits.

use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Waker};

use bytes::Bytes;
use parking_lot::Mutex;

use super::messages::{Query, QueryKind, Request, RequestKind, Response, ResponseKind};
use super::state::ReplicationState;
use super::{Action, GroupId, NodeId, Owner, Responder};
use crate::context::BrokerContext;
use crate::context::catalog_command::{CatalogCommand, CatalogResult};
use crate::model::clock::Timestamp;
use crate::model::commit_token::CommitToken;
use crate::model::error::{Error, Result, broker_error};
use crate::model::ids::Id;
use crate::model::timers::Timer;
use crate::queue::Queue;
use crate::queue::stats::QueueCounts;

/// Requests time out sooner than this. It bounds the waits that nothing else would end.
const RESPONSE_TIMEOUT_MS: u64 = 15_000;

/// The response to a request that has been sent. Dropping it does not cancel the request.
pub(crate) struct PendingResponse {
    slot: Arc<Mutex<ResponseSlot>>,
    context: Weak<BrokerContext>,
    deadline: Timestamp,
    /// Scheduled by the first poll that finds no response.
    timer: Option<Timer>,
}

#[derive(Default)]
struct ResponseSlot {
    response: Option<ResponseKind>,
    waker: Option<Waker>,
}

impl ReplicationState {
    /// Sends `request` to `owner`.
    pub fn call_owner(&self, owner: Owner, request: RequestKind) -> PendingResponse {
        self.begin_call(|responder| {
            self.send_action(Action::Submit(owner, Request(request), responder))
        })
    }

    /// Sends `query` to `owner`.
    pub fn query_owner(&self, owner: Owner, query: QueryKind) -> PendingResponse {
        self.begin_call(|responder| self.send_action(Action::Query(owner, Query(query), responder)))
    }

    /// Sends `command`. The response comes once every reachable node has applied it, and commands that
    /// are pending together share a Raft entry.
    pub fn call_catalog(&self, command: CatalogCommand) -> PendingResponse {
        self.call_owner(Owner::Group(GroupId::CATALOG), RequestKind::Catalog(command))
    }

    /// Sends a query about `queue` to its owner. Returns `None` if the queue is deleted.
    pub async fn query_queue(
        &self,
        queue: &Queue,
        build_query: fn(Id) -> QueryKind,
    ) -> Result<Option<QueueCounts>> {
        let Some(owner) = self.get_owner(queue) else { return Ok(None) };
        let response = self.query_owner(owner, build_query(queue.id)).await?;
        Ok(if let ResponseKind::Counts(counts) = response { Some(counts) } else { None })
    }

    pub async fn query_service(&self, node: NodeId, request: Bytes) -> Result<Bytes> {
        match self.query_owner(Owner::Node(node), QueryKind::Service(request)).await? {
            ResponseKind::Service(response_bytes) => Ok(response_bytes),
            _ => Err(broker_error!(Storage, "cluster node {node} does not respond")),
        }
    }

    /// Waits until the changes to `queue` so far are on a majority of its replicas.
    pub async fn wait_for_queue_commit(&self, queue: &Queue) -> Result<()> {
        if let Some(owner @ Owner::Group(_)) = self.get_owner(queue) {
            self.call_owner(owner, RequestKind::Barrier).await?;
        }
        Ok(())
    }

    pub async fn wait_until_done(&self, commit_token: CommitToken) -> Result<()> {
        if !self.pending_requests.is_done(commit_token) {
            let respond_when_done = |responder: Responder| {
                self.run_when_done(commit_token, Box::new(|| responder.send(Response::DONE)))
            };
            self.begin_call(respond_when_done).await?;
        }
        Ok(())
    }

    /// Passes a responder to `send`. On a node without quorum the call fails without that.
    pub fn begin_call(&self, send: impl FnOnce(Responder)) -> PendingResponse {
        self.begin_call_with_timeout(RESPONSE_TIMEOUT_MS, send)
    }

    pub fn begin_call_with_timeout(
        &self,
        timeout_ms: u64,
        send: impl FnOnce(Responder),
    ) -> PendingResponse {
        let (slot, deadline) =
            (Arc::<Mutex<ResponseSlot>>::default(), self.now().after(timeout_ms));
        let has_quorum = self.get_context().is_some_and(|context| !context.alarms.has_no_quorum());
        let responder_slot = slot.clone();
        let responder =
            Responder::new(move |Response(response)| fill_slot(&responder_slot, response));
        if has_quorum {
            send(responder);
        }
        PendingResponse { slot, context: self.context.clone(), deadline, timer: None }
    }
}

impl PendingResponse {
    /// Waits for the response to [`ReplicationState::call_catalog`].
    pub async fn wait_for_catalog_result(&mut self) -> Result<CatalogResult> {
        match self.await? {
            ResponseKind::Catalog(result) => result,
            _ => Err(broker_error!(
                Storage,
                "the cluster did not report the result of the catalog command"
            )),
        }
    }
}

impl Future for PendingResponse {
    type Output = Result<ResponseKind>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut slot = self.slot.lock();
        match slot.response.take() {
            Some(ResponseKind::Unavailable) => return Poll::Ready(Err(build_unavailable_error())),
            Some(response) => return Poll::Ready(Ok(response)),
            None => slot.waker = Some(cx.waker().clone()),
        }
        drop(slot);
        if self.timer.is_none()
            && let Some(context) = self.context.upgrade()
        {
            let slot = self.slot.clone();
            let time_out = move || fill_slot(&slot, ResponseKind::Unavailable);
            self.timer = Some(context.timers.schedule(self.deadline, time_out));
        }
        Poll::Pending
    }
}

impl Drop for PendingResponse {
    fn drop(&mut self) {
        if let Some(timer) = self.timer
            && let Some(context) = self.context.upgrade()
        {
            context.timers.cancel(timer);
        }
    }
}

/// Of a response and a timeout, the first is kept.
fn fill_slot(slot: &Mutex<ResponseSlot>, response: ResponseKind) {
    let mut slot = slot.lock();
    slot.response.get_or_insert(response);
    let waker = slot.waker.take();
    drop(slot);
    if let Some(waker) = waker {
        waker.wake();
    }
}

pub(crate) fn build_unavailable_error() -> Error {
    broker_error!(Storage, "no majority of the cluster's nodes can be reached")
}

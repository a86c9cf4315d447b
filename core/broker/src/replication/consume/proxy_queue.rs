//! A proxy queue: a private local queue that represents a replicated or remote queue for one
//! consumer. A remote consumer on the queue's owner fills it, and receives its acknowledgements.
//!
//! When the owner changes, the proxy opens a new remote consumer there. That resends every entry
//! whose acknowledgement was not committed, and the proxy skips those that its consumer still has
//! or has acknowledged.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use foldhash::HashSet;
use rangemap::RangeSet;

use super::remote_consumer::RemoteConsumerId;
use super::{ConsumeRequest, ProxyUpdate, ToOwner, ToProxy};
use crate::context::BrokerContext;
use crate::context::connection_info::ConnectionInfo;
use crate::context::trace::EventRef;
use crate::context::trace::event::EventKind;
use crate::model::commit_token::CommitToken;
use crate::model::ids::Id;
use crate::model::message::table::TableBuf;
use crate::model::settlement::Outcome;
use crate::queue::config::{QueueConfig, QueueKind};
use crate::queue::guard::QueueGuard;
use crate::queue::storage::entry::{Flags, Seq};
use crate::queue::storage::{InFlightSlot, QueueStorage};
use crate::queue::{ActiveState, Queue};
use crate::replication::messages::{RequestKind, Response};
use crate::replication::queue::snapshot::WireEntry;
use crate::replication::state::ReplicationState;
use crate::replication::{NodeId, Responder};
use crate::vhost::Vhost;

/// Consumed bytes are reported once they reach this, a quarter of a remote consumer's window.
const FREED_BYTES_MIN: u64 = 256 << 10;

/// How many ranges of acknowledged sequence numbers are kept: more than accumulate during one
/// commit.
const ACKED_RANGES_MAX: usize = 4096;

/// The delay before retrying a node that lacks the queue or does not serve it.
const REOPEN_DELAY_MS: u64 = 50;

/// A standby consumer waits this long, so that the active one reaches a new leader first and stays
/// active.
const STANDBY_DELAY_MS: u64 = 500;

pub(crate) struct ProxyQueue {
    source: Arc<Queue>,
    request: ConsumeRequest,
    /// The serialized [`ConsumerAuth`](crate::queue::withhold::ConsumerAuth) that the remote consumer applies.
    auth_record: Option<TableBuf>,
    remote_id: RemoteConsumerId,
    /// The node that has the remote consumer, if one is open.
    owner_node: Option<NodeId>,
    state: ProxyState,
    /// The source queue has another consumer as its single active one.
    pub(crate) is_standby: bool,
    /// The changes not yet sent to the remote consumer.
    update: ProxyUpdate,
    received_bytes: u64,
    /// The most recently acknowledged sequence numbers.
    recent_acks: VecDeque<Range<Seq>>,
    /// Sequence numbers delivered before the last reopening and still unacknowledged. They are not
    /// delivered again.
    unacked_before_reopen: HashSet<Seq>,
    /// Sequence numbers that were delivered before the last reopening and have been acknowledged.
    /// They are acknowledged again if they are resent.
    acked_before_reopen: RangeSet<Seq>,
}

enum ProxyState {
    /// The client waits for the remote consumer to open.
    Opening(Responder),
    /// The client has not yet taken the result of opening.
    Opened(OpenResult),
    Open,
    /// The consumer has unsubscribed. The proxy exists until all its deliveries are settled.
    Stopped,
}

/// The result of opening a proxy queue.
#[derive(Clone, Copy)]
pub(crate) enum OpenResult {
    /// The owner is currently unreachable.
    Pending,
    /// Success. For a `get`, the value is how many ready messages remain.
    Open(u64),
    /// This consumer or an existing one requires exclusive use of the queue.
    ExclusiveConflict,
    Deleted,
}

impl Queue {
    /// Creates a proxy of this queue for `client`, to be [opened](open_proxy) next.
    pub fn create_proxy(&self, vhost: &Vhost, client: Id) -> Arc<Self> {
        let QueueConfig { ack_timeout_ms, counts_deliveries, .. } = *self.config();
        let config = QueueConfig {
            kind: QueueKind::Proxy,
            ack_timeout_ms,
            counts_deliveries,
            ..QueueConfig::default()
        };
        let id = vhost.context.new_client_id();
        Self::new(id, &self.name, config.into(), client, CommitToken::DONE, vhost.weak_self.clone())
    }

    /// If this is a proxy, returns the queue that it represents.
    pub fn get_proxy_source(&self) -> Option<Arc<Self>> {
        self.read_state(|state| Some(state.proxy.as_ref()?.source.clone()))?
    }

    /// Returns the sequence numbers of the in-flight entries in `slots`.
    pub fn get_in_flight_seqs(&self, slots: impl Iterator<Item = InFlightSlot>) -> Vec<Seq> {
        let seqs =
            |state: &ActiveState| slots.map(|slot| state.storage.get_in_flight(slot).seq).collect();
        self.read_state(seqs).unwrap_or_default()
    }
}

/// Requests a remote consumer. Once `responder` is called, call [`finish_opening`].
pub(crate) fn open_proxy(
    guard: &mut QueueGuard<'_>,
    source: &Arc<Queue>,
    request: ConsumeRequest,
    auth_record: Option<TableBuf>,
    responder: Responder,
) {
    let (update, recent_acks, unacked_before_reopen, acked_before_reopen) = Default::default();
    guard.state.proxy = Some(Box::new(ProxyQueue {
        source: source.clone(),
        request,
        auth_record,
        remote_id: RemoteConsumerId { queue: source.id, serial: 0 },
        owner_node: None,
        state: ProxyState::Opening(responder),
        is_standby: false,
        received_bytes: 0,
        update,
        recent_acks,
        unacked_before_reopen,
        acked_before_reopen,
    }));
    reopen_proxy(guard);
}

/// Takes the result of opening, which is `Pending` if the queue has no proxy state.
pub(crate) fn finish_opening(guard: &mut QueueGuard<'_>) -> OpenResult {
    guard.state.proxy.as_mut().map_or(OpenResult::Pending, |proxy| proxy.finish_opening())
}

/// Closes the remote consumer, and opens one on the queue's current owner.
pub(crate) fn reopen_proxy(guard: &mut QueueGuard<'_>) {
    let replication = get_replication(guard.context);
    let Some(proxy) = &mut guard.state.proxy else { return };
    if let Some(old_owner_node) = proxy.owner_node.take() {
        let final_update =
            ProxyUpdate { unsettled_seqs: Some(Vec::new()), ..std::mem::take(&mut proxy.update) };
        replication.send_to_owner(old_owner_node, proxy.remote_id, ToOwner::Update(final_update));
    }
    if matches!(
        (&proxy.state, proxy.request),
        (ProxyState::Stopped, _) | (ProxyState::Opened(_), ConsumeRequest::Get)
    ) {
        return;
    }
    let mut proxies = replication.proxies.lock();
    proxies.remove(&proxy.remote_id);
    proxy.remote_id.serial = guard.context.new_client_id().0;
    // Registered before the leader is looked up, so that no leader change is missed.
    proxies.insert(proxy.remote_id, guard.queue.clone());
    drop(proxies);
    if replication.find_queue(proxy.source.id).is_none() {
        return close_proxy(guard, OpenResult::Deleted);
    }
    if proxy.is_standby {
        schedule_unless_reopened(guard, STANDBY_DELAY_MS, request_remote_consumer);
    } else {
        request_remote_consumer(guard);
    }
}

fn request_remote_consumer(guard: &mut QueueGuard<'_>) {
    let replication = get_replication(guard.context);
    if let Some(proxy) = &mut guard.state.proxy {
        proxy.request_remote_consumer(&mut guard.state.storage, replication);
    }
}

/// Handles a message from the remote consumer `remote_id`, unless that has been closed.
pub(crate) fn handle_consumer_message(
    guard: &mut QueueGuard<'_>,
    remote_id: RemoteConsumerId,
    message: ToProxy,
) {
    let is_current =
        |proxy: &&mut Box<ProxyQueue>| proxy.remote_id == remote_id && proxy.owner_node.is_some();
    let Some(proxy) = guard.state.proxy.as_mut().filter(is_current) else { return };
    match message {
        ToProxy::Opened(remaining_count) => {
            proxy.complete_opening(OpenResult::Open(remaining_count))
        }
        ToProxy::Standby(is_standby) => proxy.is_standby = is_standby,
        ToProxy::Deliver(_) if matches!(proxy.state, ProxyState::Stopped) => {}
        ToProxy::Deliver(entries) => entries
            .into_iter()
            .for_each(|entry| proxy.receive_entry(&mut guard.state.storage, entry)),
        ToProxy::ExclusiveConflict => close_proxy(guard, OpenResult::ExclusiveConflict),
        ToProxy::Closed if get_replication(guard.context).find_queue(remote_id.queue).is_none() => {
            reopen_proxy(guard)
        }
        ToProxy::Closed => schedule_unless_reopened(guard, REOPEN_DELAY_MS, reopen_proxy),
    }
}

pub(crate) fn settle_proxy_entries(
    guard: &mut QueueGuard<'_>,
    client: Option<&ConnectionInfo>,
    slots: impl IntoIterator<Item = (InFlightSlot, Outcome)>,
) {
    for (slot, outcome) in slots {
        let entry = guard.storage_mut().remove_in_flight(slot);
        if outcome == Outcome::Ack && client.is_some() {
            let acked = EventRef::new(EventKind::Acked, entry.message.as_ref());
            guard.trace(&entry, || EventRef { client, ..acked });
        }
        if let Some(proxy) = &mut guard.state.proxy {
            proxy.record_settlement(entry.seq, outcome);
        }
    }
}

/// Sends the settlements and freed capacity since the last call to the remote consumer.
pub(crate) fn send_proxy_update(guard: &mut QueueGuard<'_>) {
    let (replication, has_consumer) = (get_replication(guard.context), guard.consumer_count() > 0);
    let (Some(proxy), storage) = (&mut guard.state.proxy, &mut guard.state.storage) else {
        return;
    };
    proxy.send_update(storage, replication, has_consumer);
    if matches!(proxy.state, ProxyState::Stopped) && storage.is_empty() {
        replication.proxies.lock().remove(&proxy.remote_id);
        guard.state.proxy = None;
    }
}

/// Runs `work` after `delay_ms`, unless the proxy has been reopened by then.
fn schedule_unless_reopened(
    guard: &mut QueueGuard<'_>,
    delay_ms: u64,
    work: fn(&mut QueueGuard<'_>),
) {
    let get_remote_id =
        |guard: &QueueGuard<'_>| guard.state.proxy.as_ref().map(|proxy| proxy.remote_id);
    let (remote_id, due) = (get_remote_id(guard), guard.now().after(delay_ms));
    let work = move |guard: &mut QueueGuard<'_>| {
        if get_remote_id(guard) == remote_id {
            work(guard);
        }
    };
    let queue = Arc::downgrade(guard.queue);
    guard
        .context
        .timers
        .schedule(due, move || _ = queue.upgrade().map(|queue| queue.with_lock(work)));
}

/// Reports `reason` to the client that is opening the proxy, or else cancels its consumer.
fn close_proxy(guard: &mut QueueGuard<'_>, reason: OpenResult) {
    let replication = get_replication(guard.context);
    let Some(proxy) = &mut guard.state.proxy else { return };
    proxy.owner_node = None;
    match proxy.state {
        ProxyState::Opening(_) => proxy.complete_opening(reason),
        ProxyState::Opened(_) => proxy.state = ProxyState::Opened(reason),
        ProxyState::Open | ProxyState::Stopped => {
            replication.proxies.lock().remove(&proxy.remote_id);
            guard.storage_mut().purge(false);
            guard.delete();
        }
    }
}

fn get_replication(context: &BrokerContext) -> &ReplicationState {
    context.replication.as_ref().expect("proxy queues exist only in a cluster")
}

impl ProxyQueue {
    /// Takes the result of opening. From now on the proxy stops when it has no consumer.
    fn finish_opening(&mut self) -> OpenResult {
        match std::mem::replace(&mut self.state, ProxyState::Open) {
            ProxyState::Opened(result) => result,
            _ => OpenResult::Pending,
        }
    }

    /// Limits the remote consumer to `limit`, the prefetch of the local consumer's channel.
    pub fn set_prefetch(&mut self, limit: u32) {
        if let ConsumeRequest::Consume { channel_prefetch, .. } = &mut self.request {
            (*channel_prefetch, self.update.channel_prefetch) = (limit, Some(limit));
        }
    }

    fn request_remote_consumer(
        &mut self,
        storage: &mut QueueStorage,
        replication: &ReplicationState,
    ) {
        if matches!(self.state, ProxyState::Stopped) {
            return;
        }
        self.owner_node = replication.get_owner_node(&self.source);
        if let Some(node) = self.owner_node {
            replication.send_to_owner(
                node,
                self.remote_id,
                ToOwner::Open(self.request, self.auth_record.clone()),
            )
        }
        self.received_bytes = 0;
        self.acked_before_reopen = self.recent_acks.iter().cloned().collect();
        self.unacked_before_reopen = storage.iter_in_flight().map(|entry| entry.seq).collect();
        storage.purge(false);
    }

    fn receive_entry(&mut self, storage: &mut QueueStorage, entry: WireEntry) {
        self.received_bytes += entry.message.memory_bytes();
        if self.acked_before_reopen.contains(&entry.seq) {
            self.update.settled.push((entry.seq, Outcome::Ack));
        } else if self.unacked_before_reopen.is_empty()
            || !self.unacked_before_reopen.contains(&entry.seq)
        {
            // Without `DURABLE` the entry needs no settlement, and the owner has already removed it.
            if !entry.flags.contains(Flags::DURABLE) {
                self.record_ack(entry.seq);
            }
            storage.push_back(entry.into_entry(), usize::MAX);
        }
    }

    #[inline]
    fn record_settlement(&mut self, seq: Seq, outcome: Outcome) {
        self.update.settled.push((seq, outcome));
        let is_from_before_reopen =
            !self.unacked_before_reopen.is_empty() && self.unacked_before_reopen.remove(&seq);
        if outcome == Outcome::Ack {
            self.record_ack(seq);
            self.acked_before_reopen.extend(is_from_before_reopen.then(|| seq..seq.next()));
        }
    }

    /// Sends the pending update. An open proxy stops first if `has_consumer` is false.
    #[inline]
    fn send_update(
        &mut self,
        storage: &mut QueueStorage,
        replication: &ReplicationState,
        has_consumer: bool,
    ) {
        if matches!(self.state, ProxyState::Open) && !has_consumer {
            self.state = ProxyState::Stopped;
            self.update.unsettled_seqs =
                Some(storage.iter_in_flight().map(|entry| entry.seq).collect());
            storage.purge(false);
        }
        if storage.ready.messages == 0 && self.received_bytes >= FREED_BYTES_MIN {
            self.update.freed_bytes = std::mem::take(&mut self.received_bytes);
        }
        let update = std::mem::take(&mut self.update);
        match self.owner_node {
            _ if update == ProxyUpdate::default() => {}
            Some(node) => replication.send_to_owner(node, self.remote_id, ToOwner::Update(update)),
            None => self.ack_without_remote_consumer(replication, &update),
        }
    }

    /// Sends only the acknowledgements in `update`. The source queue has already requeued all
    /// entries of the closed remote consumer, which is right for the other outcomes.
    fn ack_without_remote_consumer(&self, replication: &ReplicationState, update: &ProxyUpdate) {
        let acked = update.settled.iter().filter(|(_, outcome)| *outcome == Outcome::Ack);
        let seqs = Vec::from_iter(acked.map(|&(seq, _)| seq));
        if let Some(owner) = replication.get_owner(&self.source).filter(|_| !seqs.is_empty()) {
            replication.post_request(owner, RequestKind::Acked(self.source.id, seqs));
        }
    }

    fn complete_opening(&mut self, result: OpenResult) {
        if matches!(self.state, ProxyState::Opening(_))
            && let ProxyState::Opening(responder) =
                std::mem::replace(&mut self.state, ProxyState::Opened(result))
        {
            responder.send(Response::DONE);
        }
    }

    fn record_ack(&mut self, seq: Seq) {
        match self.recent_acks.back_mut() {
            Some(range) if range.end == seq => range.end = seq.next(),
            _ => self.recent_acks.push_back(seq..seq.next()),
        }
        if self.recent_acks.len() > ACKED_RANGES_MAX {
            self.recent_acks.pop_front();
        }
    }
}

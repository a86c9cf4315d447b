//! Remote consumers: each consumes from a queue on its owner, on behalf of a proxy queue on any
//! node.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::task::{Wake, Waker};

use foldhash::{HashMap, HashSet};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::{ConsumeRequest, ProxyUpdate, ToProxy};
use crate::auth::user::User;
use crate::context::BrokerContext;
use crate::context::connection_info::{ConnectionInfo, Introduction};
use crate::context::outbox::{Outbox, PendingDelivery};
use crate::model::ids::{ChannelId, Id, SubscriptionId};
use crate::model::limits::UNACKED_MAX;
use crate::model::message::table::TableBuf;
use crate::model::peer::Peer;
use crate::model::settlement::{Ack, Outcome};
use crate::queue::Queue;
use crate::queue::consumers::{Consumer, ConsumerId};
use crate::queue::dispatch::GetResult;
use crate::queue::guard::QueueGuard;
use crate::queue::storage::InFlightSlot;
use crate::queue::storage::entry::{Flags, Seq};
use crate::queue::withhold::ConsumerAuth;
use crate::replication::queue::snapshot::WireEntry;
use crate::replication::state::{ReplicaRole, ReplicationState};
use crate::replication::{Action, GroupId, NodeId, Owner};

/// A remote consumer sends no more while its proxy may have this much buffered: enough to refill
/// the client's outbox while the proxy's update is in transit.
const WINDOW_BYTES: u64 = 1 << 20;

/// An auto-delete queue whose last consumer was on a node that became unreachable waits this long
/// for it to return.
pub(crate) const AUTO_DELETE_DELAY_MS: u64 = 10_000;

/// Identifies a remote consumer among those of one node's proxies. Reopening takes a new serial.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct RemoteConsumerId {
    pub queue: Id,
    pub serial: u64,
}

type RemoteConsumerKey = (NodeId, RemoteConsumerId);

/// The remote consumers on this node. Lock this before any queue.
#[derive(Default)]
pub(crate) struct RemoteConsumers(Mutex<BTreeMap<RemoteConsumerKey, RemoteConsumer>>);

struct RemoteConsumer {
    queue: Arc<Queue>,
    outbox: Arc<Outbox>,
    consumer_auth: Option<Arc<ConsumerAuth>>,
    state: RemoteConsumerState,
    /// The entries that have been sent and not settled.
    unsettled: HashMap<Seq, InFlightSlot>,
    /// The bytes that have been sent and have not left the proxy.
    proxy_buffered_bytes: u64,
    credit: Credit,
    /// The standby status last sent to the proxy. An active consumer stays active.
    is_standby: Option<bool>,
}

/// How many unsettled deliveries a remote consumer may have.
#[derive(Default)]
struct Credit {
    /// The client's consumer prefetch. `limit` is that, capped by its channel's prefetch.
    consumer_limit: u32,
    limit: u32,
    /// How far the credit at the queue exceeds `limit`, since that was lowered.
    excess: u32,
}

impl Credit {
    /// Records `settled_count` settlements and a new `channel_prefetch`, and returns the credit to
    /// add at the queue.
    fn update(&mut self, settled_count: u32, channel_prefetch: Option<u32>) -> u32 {
        let limit = channel_prefetch.map_or(self.limit, |channel_prefetch| {
            if channel_prefetch == 0 {
                self.consumer_limit
            } else {
                self.consumer_limit.min(channel_prefetch)
            }
        });
        let (granted, previous) = (settled_count + limit, self.excess + self.limit);
        (self.limit, self.excess) = (limit, previous.saturating_sub(granted));
        granted.saturating_sub(previous)
    }
}

#[derive(Clone, Copy)]
enum RemoteConsumerState {
    /// Serves a client's `get`, whose message may have to be read from disk.
    Getting,
    Subscribed(ConsumerId),
    /// Unsubscribed. The remote consumer exists until all its deliveries are settled.
    Stopped,
}

/// Schedules a flush of a remote consumer. Flushing at once could deadlock, since the waking thread
/// may hold the [`RemoteConsumers`] lock.
struct FlushWaker(Weak<BrokerContext>, RemoteConsumerKey);

impl Wake for FlushWaker {
    fn wake(self: Arc<Self>) {
        let Some(context) = self.0.upgrade() else { return };
        let Some(replication) = &context.replication else { return };
        replication.send_action(Action::Defer(Box::new(move || {
            if let Some(replication) =
                self.0.upgrade().as_ref().and_then(|context| context.replication.as_ref())
            {
                replication.flush_remote_consumer(self.1);
            }
        })));
    }
}

impl ReplicationState {
    pub(crate) fn open_remote_consumer(
        &self,
        key: RemoteConsumerKey,
        request: ConsumeRequest,
        auth_record: Option<TableBuf>,
    ) {
        let mut remote_consumers = self.remote_consumers.0.lock();
        let (node, id) = key;
        let queue =
            self.find_queue(id.queue).filter(|queue| self.get_role(queue) != ReplicaRole::Follower);
        // A consumer that a delete fence keeps waiting counts as use, so `x-expires` restarts.
        let allows_consumer = |guard: &mut QueueGuard<'_>| {
            guard.restart_expiry_timeout();
            !self.get_fence(id.queue).if_unused
        };
        let queue = queue.filter(|queue| queue.with_lock(allows_consumer) == Some(true));
        let Some(mut remote_consumer) =
            queue.and_then(|queue| RemoteConsumer::new(queue, key, auth_record))
        else {
            return self.send_to_proxy(node, id, ToProxy::Closed);
        };
        if let ConsumeRequest::Consume { ack, credit, channel_prefetch, priority, is_exclusive } =
            request
        {
            // Even without acknowledgements, an entry is kept until it has left the proxy's node.
            let (ack, consumer_limit) =
                if ack == Ack::Auto { (Ack::Manual, UNACKED_MAX) } else { (ack, credit) };
            remote_consumer.credit.consumer_limit = consumer_limit;
            let consumer = Consumer {
                outbox: remote_consumer.outbox.clone(),
                auth: remote_consumer.consumer_auth.clone(),
                channel: ChannelId::REMOTE_CONSUMER,
                subscription: SubscriptionId::REMOTE_CONSUMER,
                ack,
                priority,
                is_exclusive,
                credit: remote_consumer.credit.update(0, Some(channel_prefetch)),
                is_blocked: false,
            };
            let subscribe = |guard: &mut QueueGuard<'_>| {
                allows_consumer(guard).then(|| guard.subscribe(consumer))
            };
            match remote_consumer.queue.with_lock(subscribe).flatten() {
                None => return self.send_to_proxy(node, id, ToProxy::Closed),
                Some(None) => {
                    return self.send_to_proxy(node, id, ToProxy::ExclusiveConflict);
                }
                Some(Some(consumer_id)) => {
                    remote_consumer.state = RemoteConsumerState::Subscribed(consumer_id)
                }
            }
            self.send_to_proxy(node, id, ToProxy::Opened(0));
        }
        remote_consumers.insert(key, remote_consumer);
        drop(remote_consumers);
        self.flush_remote_consumer(key);
    }

    pub(crate) fn update_remote_consumer(&self, key: RemoteConsumerKey, update: ProxyUpdate) {
        self.with_remote_consumer(key, |remote_consumer| {
            remote_consumer
                .queue
                .clone()
                .with_lock(|guard| remote_consumer.apply_update(guard, update))
        });
    }

    /// Closes the remote consumers of a shard that this node no longer leads.
    pub(crate) fn close_remote_consumers_in_group(&self, group: GroupId) {
        let predicate = |_: &RemoteConsumerKey, remote_consumer: &mut RemoteConsumer| {
            self.get_owner(&remote_consumer.queue) == Some(Owner::Group(group))
        };
        for ((node, id), mut remote_consumer) in
            self.remote_consumers.0.lock().extract_if(.., predicate)
        {
            remote_consumer.queue.clone().with_lock(|guard| remote_consumer.stop(guard, &[]));
            self.send_to_proxy(node, id, ToProxy::Closed);
        }
    }

    /// Closes the remote consumers of a disconnected `node`. Its clients may have received all
    /// unsettled entries.
    pub(crate) fn close_remote_consumers_of_node(&self, node: NodeId) {
        for (_, mut remote_consumer) in
            self.remote_consumers.0.lock().extract_if(.., |key, _| key.0 == node)
        {
            let (queue, mut unsettled) = (
                remote_consumer.queue.clone(),
                Vec::from_iter(remote_consumer.unsettled.keys().copied()),
            );
            unsettled.sort_unstable();
            let was_subscribed =
                matches!(remote_consumer.state, RemoteConsumerState::Subscribed(_));
            let settled = unsettled.iter().map(|&seq| (seq, Outcome::Fail)).collect();
            let update =
                ProxyUpdate { unsettled_seqs: Some(unsettled), settled, ..ProxyUpdate::default() };
            queue.with_lock(|guard| remote_consumer.apply_update(guard, update));
            if was_subscribed && queue.options.auto_delete {
                queue.delete_if_unused_after(AUTO_DELETE_DELAY_MS);
            }
        }
    }

    fn flush_remote_consumer(&self, key: RemoteConsumerKey) {
        self.with_remote_consumer(key, |_| Some(()));
    }

    /// Runs `work` and flushes the remote consumer, then removes it if it has finished or its queue
    /// is deleted.
    fn with_remote_consumer(
        &self,
        key: RemoteConsumerKey,
        work: impl FnOnce(&mut RemoteConsumer) -> Option<()>,
    ) {
        let mut remote_consumers = self.remote_consumers.0.lock();
        let Some(remote_consumer) = remote_consumers.get_mut(&key) else { return };
        let send = |message| self.send_to_proxy(key.0, key.1, message);
        if work(remote_consumer).and_then(|()| remote_consumer.flush(send)).is_none() {
            send(ToProxy::Closed);
        } else if !matches!(remote_consumer.state, RemoteConsumerState::Stopped)
            || !remote_consumer.unsettled.is_empty()
        {
            return;
        }
        remote_consumers.remove(&key);
    }
}

impl RemoteConsumer {
    fn new(
        queue: Arc<Queue>,
        key: RemoteConsumerKey,
        auth_record: Option<TableBuf>,
    ) -> Option<Self> {
        let vhost = queue.vhost.upgrade()?;
        let waker = Waker::from(Arc::new(FlushWaker(Arc::downgrade(&vhost.context), key)));
        let peer = Peer::in_process(waker.clone());
        let connection_info =
            ConnectionInfo::new(&vhost, User::broker(), &peer, Introduction::default());
        let outbox = Arc::new(Outbox::new(waker, connection_info));
        let (unsettled, proxy_buffered_bytes, credit, is_standby) = Default::default();
        let consumer_auth =
            auth_record.map(|record| ConsumerAuth::new(vhost.restore_principal(record.as_table())));
        Some(Self {
            queue,
            outbox,
            consumer_auth,
            state: RemoteConsumerState::Getting,
            unsettled,
            proxy_buffered_bytes,
            credit,
            is_standby,
        })
    }

    /// Sends pending deliveries and status to the proxy. Returns `None` if the queue is deleted.
    fn flush(&mut self, send: impl Fn(ToProxy)) -> Option<()> {
        match self.state {
            RemoteConsumerState::Getting => {
                let (id, waker) = (SubscriptionId::REMOTE_CONSUMER, &self.outbox.waker);
                let remaining_count = match self.queue.with_lock(|guard| {
                    guard.get_message(id, Ack::Manual, self.consumer_auth.as_deref(), waker)
                })? {
                    GetResult::Loading => return Some(()),
                    GetResult::Empty => 0,
                    GetResult::Message(pending_delivery, remaining_count) => {
                        send(ToProxy::Deliver(vec![self.record_delivery(pending_delivery)]));
                        remaining_count
                    }
                };
                self.state = RemoteConsumerState::Stopped;
                send(ToProxy::Opened(remaining_count));
            }
            RemoteConsumerState::Subscribed(consumer_id) if self.is_standby != Some(false) => {
                let is_standby = self.queue.with_lock(|guard| guard.is_standby(consumer_id))?;
                if self.is_standby.replace(is_standby) != Some(is_standby) {
                    send(ToProxy::Standby(is_standby));
                }
                self.deliver(consumer_id, send);
            }
            RemoteConsumerState::Subscribed(consumer_id)
                if self.proxy_buffered_bytes < WINDOW_BYTES =>
            {
                self.deliver(consumer_id, send)
            }
            RemoteConsumerState::Subscribed(_) | RemoteConsumerState::Stopped => {}
        }
        self.outbox.lock().signals.is_empty().then_some(())
    }

    fn deliver(&mut self, consumer_id: ConsumerId, send: impl Fn(ToProxy)) {
        let mut outbox = self.outbox.lock();
        let (pending_deliveries, blocked) =
            (outbox.take_deliveries().0, std::mem::take(&mut outbox.blocked_subscriptions));
        drop(outbox);
        let best_effort =
            pending_deliveries.iter().filter(|pending_delivery| !pending_delivery.needs_ack);
        let settled =
            Vec::from_iter(best_effort.filter_map(|pending_delivery| pending_delivery.slot));
        if !pending_deliveries.is_empty() {
            send(ToProxy::Deliver(
                pending_deliveries
                    .into_iter()
                    .map(|pending_delivery| self.record_delivery(pending_delivery))
                    .collect(),
            ));
        }
        if !settled.is_empty() || !blocked.is_empty() {
            self.queue.with_lock(|guard| {
                guard.settle(None, settled.into_iter().map(|slot| (slot, Outcome::Ack)));
                guard.resume(consumer_id);
            });
        }
    }

    /// Records a delivery as sent, and converts it for the proxy. In the result, [`Flags::DURABLE`]
    /// marks an entry whose settlement must be reported.
    fn record_delivery(&mut self, pending_delivery: PendingDelivery) -> WireEntry {
        let PendingDelivery {
            message, seq, deadline, slot, requeue_count, flags, needs_ack, ..
        } = pending_delivery;
        self.unsettled.extend(slot.filter(|_| needs_ack).map(|slot| (seq, slot)));
        self.proxy_buffered_bytes += message.memory_bytes();
        let flags = flags.intersection(Flags::RELIABLE | Flags::REDELIVERED);
        let flags = flags.with(Flags::DURABLE, needs_ack);
        WireEntry {
            message,
            seq,
            flags,
            deadline,
            requeue_count,
            dead_letter_reason: None,
            due: None,
        }
    }

    fn apply_update(&mut self, guard: &mut QueueGuard<'_>, update: ProxyUpdate) {
        let ProxyUpdate { unsettled_seqs, settled, freed_bytes, channel_prefetch } = update;
        self.proxy_buffered_bytes = self.proxy_buffered_bytes.saturating_sub(freed_bytes);
        let take_slot = |(seq, outcome)| Some((self.unsettled.remove(&seq)?, outcome));
        let settled = Vec::from_iter(settled.into_iter().filter_map(take_slot));
        if let Some(unsettled_seqs) = unsettled_seqs {
            self.stop(guard, &unsettled_seqs);
        }
        if let RemoteConsumerState::Subscribed(consumer_id) = self.state {
            guard.add_credit(
                consumer_id,
                self.credit.update(settled.len() as u32, channel_prefetch),
            );
        }
        guard.counts.acked +=
            settled.iter().filter(|(_, outcome)| *outcome == Outcome::Ack).count() as u64;
        guard.settle(None, settled);
    }

    /// Unsubscribes, and returns all entries except `unsettled_seqs` to the queue.
    fn stop(&mut self, guard: &mut QueueGuard<'_>, unsettled_seqs: &[Seq]) {
        if let RemoteConsumerState::Subscribed(consumer_id) =
            std::mem::replace(&mut self.state, RemoteConsumerState::Stopped)
        {
            guard.unsubscribe(&[consumer_id]);
        }
        let pending_deliveries = self.outbox.lock().take_deliveries().0;
        guard.return_undelivered(pending_deliveries);
        let unsettled_seqs = HashSet::from_iter(unsettled_seqs);
        let undelivered = self.unsettled.extract_if(|seq, _| !unsettled_seqs.contains(seq));
        guard.storage_mut().reinsert_in_flight(undelivered.map(|(_, slot)| slot));
    }
}

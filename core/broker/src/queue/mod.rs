//! A queue is data behind a short lock, not a task.
//!
//! Its [`QueueStorage`] is what the log records. Its consumers, timers and
//! cache are local, and are rebuilt after a restart. All work happens through a [`QueueGuard`]:
//! whatever decides an order runs under the lock, and the rest is collected in [`DeferredWork`].
//!
//! An exchange keeps its delayed messages in an internal *delay queue*, which no client can name.

pub(crate) mod admission;
pub(crate) mod browse;
pub(crate) mod cache_share;
pub(crate) mod config;
pub(crate) mod consumers;
pub(crate) mod delay;
pub(crate) mod delay_admin;
pub(crate) mod dispatch;
pub(crate) mod enqueue;
pub(crate) mod forward;
pub(crate) mod guard;
pub(crate) mod idle;
pub(crate) mod paging;
pub(crate) mod persistence;
pub(crate) mod retry;
pub(crate) mod stats;
pub(crate) mod storage;
pub(crate) mod withhold;

use std::sync::{Arc, Weak};
use std::task::Waker;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::model::arguments::QUEUE_TYPE;
use crate::model::clock::Timestamp;
use crate::model::commit_token::CommitToken;
use crate::model::counts::Counts;
use crate::model::ids::Id;
use crate::model::message::table::TableBuf;
use crate::model::timers::Timer;
use crate::replication::consume::proxy_queue::ProxyQueue;
use crate::vhost::Vhost;
use admission::Admission;
use config::QueueConfig;
use consumers::Consumer;
use forward::Forwarder;
use idle::QueueState;
use persistence::loader::LoaderState;
use stats::QueueFigures;
use storage::QueueStorage;

/// How a queue is declared.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct QueueOptions {
    /// The queue and its persistent messages survive a restart.
    pub durable: bool,
    /// Only the declaring connection may use the queue, which is deleted when that connection
    /// closes.
    pub exclusive: bool,
    /// The queue is deleted when its last consumer unsubscribes.
    pub auto_delete: bool,
    /// The `x-` arguments: length limits, TTLs, dead-lettering and others.
    pub arguments: TableBuf,
}

pub(crate) struct Queue {
    pub id: Id,
    pub name: Box<str>,
    pub options: Arc<QueueOptions>,
    /// The client that first declared the queue. A delay queue has its own id here.
    pub creator: Id,
    /// Completes when the declaration is durable.
    pub commit_token: CommitToken,
    pub vhost: Weak<Vhost>,
    locked: Mutex<LockedQueue>,
}

struct LockedQueue {
    state: QueueState,
    /// The arguments merged with the policies.
    config: Arc<QueueConfig>,
    counts: Counts,
}

#[derive(Default)]
pub(crate) struct ActiveState {
    pub(crate) storage: QueueStorage,
    consumers: consumers::Consumers,
    forwarder: Forwarder,
    /// Clients whose `get` waits for the disk.
    get_waiters: Vec<Waker>,
    timer: Option<Timer>,
    pub(crate) proxy: Option<Box<ProxyQueue>>,
    /// `None` unless a reader waits for a large message.
    admission: Option<Box<Admission>>,
    /// The low bits of the queue's delivery count at the last sweep of the cache.
    swept_delivered_count: u16,
    /// When the `x-expires` timeout started.
    last_used: Timestamp,
    /// This queue's part of the broker's `cached_bytes`.
    accounted_bytes: u64,
    /// Topic permissions have withheld a message from a consumer since the queue was last idle.
    has_withheld: bool,
    loader: LoaderState,
    is_deleted: bool,
}

impl Queue {
    pub fn new(
        id: Id,
        name: &str,
        config: Arc<QueueConfig>,
        creator: Id,
        commit_token: CommitToken,
        vhost: Weak<Vhost>,
    ) -> Arc<Self> {
        let options = config.options.clone();
        let locked = Mutex::new(LockedQueue {
            state: QueueState::default(),
            config,
            counts: Counts::default(),
        });
        Arc::new(Self { id, name: name.into(), options, creator, commit_token, vhost, locked })
    }

    /// Whether the queue is journaled. An exclusive queue cannot outlive the process.
    #[inline]
    pub fn is_durable(&self) -> bool {
        self.options.is_stored()
    }

    pub fn is_delay_queue(&self) -> bool {
        self.creator == self.id
    }

    /// The client that owns the queue, if it is exclusive.
    pub fn get_exclusive_client(&self) -> Option<Id> {
        self.options.exclusive.then_some(self.creator)
    }

    pub fn is_deleted(&self) -> bool {
        matches!(self.locked.lock().state, QueueState::Deleted)
    }

    pub fn config(&self) -> Arc<QueueConfig> {
        self.locked.lock().config.clone()
    }

    /// Sets the configuration, which takes effect when the queue is next locked. Returns whether it
    /// changed.
    pub fn update_config(&self, config: Arc<QueueConfig>) -> bool {
        let current = &mut self.locked.lock().config;
        let is_new = !current.policies.is_same(&config.policies) || current.kind != config.kind;
        if is_new {
            *current = config;
        }
        is_new
    }

    pub fn get_stats(&self) -> QueueFigures {
        let locked = self.locked.lock();
        let idle = QueueFigures { counts: locked.counts, ..QueueFigures::default() };
        match &locked.state {
            QueueState::Deleted => idle,
            QueueState::Idle { consumer, .. } => {
                QueueFigures { consumers: consumer.iter().len(), ..idle }
            }
            QueueState::Active(state) => QueueFigures {
                ready: state.storage.ready.messages,
                ready_bytes: state.storage.ready.bytes,
                unacked: state.storage.in_flight_count() as u64 - state.forwarder.totals.messages,
                unacked_bytes: state.storage.in_flight_bytes - state.forwarder.totals.bytes,
                delayed: state.storage.get_scheduled_totals().messages,
                delayed_bytes: state.storage.get_scheduled_totals().bytes,
                dying: state.forwarder.totals.messages
                    + state.storage.get_dead_letter_totals().messages,
                consumers: state.consumers.len(),
                memory_bytes: state.storage.memory_bytes,
                ..idle
            },
        }
    }

    /// Calls `read` without dispatching or expiring. Returns `None` if the queue is idle or
    /// deleted, and so has no messages.
    pub(crate) fn read_state<T>(&self, read: impl FnOnce(&ActiveState) -> T) -> Option<T> {
        if let QueueState::Active(state) = &self.locked.lock().state {
            Some(read(state))
        } else {
            None
        }
    }

    /// Returns each consumer, and whether it is active.
    pub fn list_consumers(&self) -> Vec<(Consumer, bool)> {
        match &self.locked.lock().state {
            QueueState::Deleted => Vec::new(),
            QueueState::Idle { consumer, .. } => {
                consumer.iter().map(|consumer| (consumer.clone(), true)).collect()
            }
            QueueState::Active(state) => {
                let is_standby = state.proxy.as_ref().is_some_and(|proxy| proxy.is_standby);
                let consumers = state.consumers.iter_with_status();
                consumers
                    .map(|(consumer, is_active)| (consumer, is_active && !is_standby))
                    .collect()
            }
        }
    }
}

impl QueueOptions {
    /// Whether it is declared as a quorum queue.
    pub fn is_quorum(&self) -> bool {
        self.arguments.as_table().get(QUEUE_TYPE) == Some("quorum".into())
    }

    pub(crate) fn get_dead_letter_exchange(&self) -> Option<&str> {
        self.arguments.as_table().get("x-dead-letter-exchange")?.as_str()
    }

    #[inline]
    pub(crate) fn is_stored(&self) -> bool {
        self.durable && !self.exclusive
    }
}

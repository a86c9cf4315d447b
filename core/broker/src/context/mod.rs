//! The services that all vhosts share.

pub(crate) mod alarms;
pub(crate) mod catalog_command;
pub(crate) mod clock_offset;
pub(crate) mod connection_info;
pub(crate) mod memory;
pub(crate) mod outbox;
pub(crate) mod parameters;
pub(crate) mod protocol_handler;
pub(crate) mod session_store;
pub(crate) mod settings;
pub(crate) mod tasks;
pub(crate) mod trace;

use std::num::NonZeroU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::task::Waker;

use parking_lot::Mutex;
use trivium_store::Store;

use crate::auth::users::UserRegistry;
use crate::model::clock::Timestamp;
use crate::model::commit_token::{Awaited, CommitToken};
use crate::model::discards::DiscardCounters;
use crate::model::ids::{Id, Incarnation};
use crate::model::timers::Timers;
use crate::queue::config::to_ack_timeout;
use crate::queue::persistence::loader::LoadQueue;
use crate::queue::storage::chain_usage::ChainUsage;
use crate::replication::pending::PendingRequests;
use crate::replication::state::ReplicationState;
use crate::vhost::retained::body_cache::BodyCache;
use alarms::{Alarms, MemoryReader};
use catalog_command::CatalogCommand;
use memory::MemoryBudget;
use parameters::Parameters;
use protocol_handler::ProtocolHandlers;
use session_store::RecoveredSessions;
use settings::Settings;
use tasks::Tasks;
use trace::Tracer;

/// The cache of retained messages is the size of the queue cache divided by this.
const RETAINED_CACHE_DIVISOR: u64 = 16;

pub(crate) struct BrokerContext {
    pub settings: Settings,
    pub store: Store,
    /// `None` on a single node.
    pub replication: Option<Box<ReplicationState>>,
    pub users: UserRegistry,
    pub parameters: Parameters,
    pub timers: Timers,
    pub tasks: Tasks,
    pub load_queue: LoadQueue,
    pub alarms: Alarms,
    pub memory: MemoryBudget,
    pub chain_usage: ChainUsage,
    pub retained_bodies: BodyCache,
    pub discards: DiscardCounters,
    pub tracer: Tracer,
    pub protocol_handlers: ProtocolHandlers,
    pub recovered_sessions: RecoveredSessions,
    /// The memory that all queues' entries use.
    pub cached_bytes: AtomicU64,
    /// Clients are disconnecting because the broker is stopping, which must not auto-delete their
    /// queues.
    pub is_stopping: AtomicBool,
    /// The `consumer_timeout` setting, in milliseconds.
    pub ack_timeout_ms: Option<NonZeroU32>,
    pub started_at: Timestamp,
    pub machine_memory_bytes: u64,
    /// Held during an operator's read-modify-write of a record.
    pub edit_lock: Mutex<()>,
    /// Set in the copy on which [a batch of changes](crate::admin::Admin::apply_atomically) is recorded.
    pub recorded_commands: Mutex<Option<Vec<CatalogCommand>>>,
    /// Binding filters are rebuilt once after a batch of changes, and not for each user in it.
    pub is_applying_batch: AtomicBool,
    next_id: AtomicU64,
    next_client_id: AtomicU64,
}

impl BrokerContext {
    pub fn new(
        mut settings: Settings,
        store: Store,
        first_id: Id,
        replication: Option<Box<ReplicationState>>,
    ) -> Self {
        let machine_memory_bytes =
            MemoryReader::new().map_or(u64::MAX, MemoryReader::read_machine_bytes);
        let alarms = Alarms::new(&settings, machine_memory_bytes, store.disk());
        // Queued messages alone must never keep the memory alarm on.
        let memory_limit_bytes =
            alarms.get_gauge(crate::context::alarms::Alarm::Memory).limit_bytes.load(Relaxed);
        settings.cache_bytes = settings.cache_bytes.min(memory_limit_bytes / 4);
        let memory = MemoryBudget::new(memory_limit_bytes);
        if settings.max_message_bytes > memory.get_message_bytes_max() {
            settings.max_message_bytes = memory.get_message_bytes_max();
            tracing::warn!(
                "max-message-size is lowered to {} bytes, an eighth of memory-limit",
                settings.max_message_bytes
            );
        }
        Self {
            memory,
            chain_usage: ChainUsage::default(),
            retained_bodies: BodyCache::new(settings.cache_bytes / RETAINED_CACHE_DIVISOR),
            ack_timeout_ms: settings
                .consumer_timeout
                .and_then(|timeout| to_ack_timeout(timeout.as_millis() as u64)),
            tracer: Tracer::new(settings.clock.clone()),
            started_at: settings.clock.now(),
            machine_memory_bytes,
            settings,
            store,
            replication,
            users: UserRegistry::default(),
            parameters: Parameters::default(),
            timers: Timers::default(),
            tasks: Tasks::default(),
            protocol_handlers: ProtocolHandlers::default(),
            load_queue: LoadQueue::default(),
            alarms,
            discards: DiscardCounters::default(),
            recovered_sessions: RecoveredSessions::default(),
            cached_bytes: 0.into(),
            is_stopping: false.into(),
            edit_lock: Mutex::default(),
            recorded_commands: Mutex::default(),
            is_applying_batch: false.into(),
            next_id: first_id.0.into(),
            next_client_id: Id::CLIENT.into(),
        }
    }

    pub fn is_stopping(&self) -> bool {
        self.is_stopping.load(Relaxed)
    }

    pub fn new_id(&self) -> Id {
        Id(self.next_id.fetch_add(1, Relaxed))
    }

    pub fn get_next_id(&self) -> Id {
        Id(self.next_id.load(Relaxed))
    }

    pub fn record_command(&self, build_command: impl FnOnce() -> CatalogCommand) {
        if let Some(commands) = &mut *self.recorded_commands.lock() {
            commands.push(build_command());
        }
    }

    pub fn set_next_id(&self, id: Id) {
        self.next_id.store(id.0, Relaxed);
    }

    pub fn new_client_id(&self) -> Id {
        Id(self.next_client_id.fetch_add(1, Relaxed))
    }

    pub fn start_client_ids(&self, incarnation: Incarnation) {
        self.next_client_id
            .store(Id::CLIENT | u64::from(incarnation.0) << Id::INCARNATION_SHIFT, Relaxed);
    }

    /// Whether a definition is stored. In a cluster all are, since the other nodes outlive this
    /// one.
    pub fn should_store(&self, is_durable: bool) -> bool {
        is_durable || self.replication.is_some()
    }

    /// Whether the catalog is being replaced by a snapshot, so that deletions must not cascade.
    pub fn is_replacing_catalog(&self) -> bool {
        self.replication
            .as_ref()
            .is_some_and(|replication| replication.is_replacing_catalog.load(Relaxed))
    }

    #[inline]
    pub fn is_done(&self, commit_token: CommitToken) -> bool {
        match commit_token.to_awaited() {
            Awaited::Sync(position) => self.store.is_synced(position),
            Awaited::Requests { .. } => self.get_pending_requests().is_done(commit_token),
        }
    }

    pub fn wake_when_done(&self, commit_token: CommitToken, waker: &Waker) {
        match commit_token.to_awaited() {
            Awaited::Sync(position) => self.store.wake_when_synced(position, waker),
            Awaited::Requests { .. } => {
                self.get_pending_requests().wake_when_done(commit_token, waker)
            }
        }
    }

    fn get_pending_requests(&self) -> &PendingRequests {
        &self
            .replication
            .as_ref()
            .expect("only a cluster issues tokens for requests")
            .pending_requests
    }
}

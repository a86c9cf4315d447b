//! Measures what occupies this node's disk.

use std::cmp::Reverse;
use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use trivium_store as store;

use super::Broker;
use crate::context::protocol_handler::ProtocolHandler;
use crate::model::protocol::Protocol;
use crate::queue::Queue;
use crate::vhost::Vhost;

/// How many owners a report lists.
const OWNER_COUNT_MAX: usize = 10;

/// In a cluster each session lookup is a request to a shard leader, so a report stops them after
/// this time.
const SESSION_LOOKUP_TIMEOUT: Duration = Duration::from_secs(1);

/// What occupies a node's disk. A message counts for each queue that has it, although it is stored
/// once, and also while it is only in memory.
#[derive(Clone, Debug, Default)]
pub struct DiskUsage {
    /// The owners with the most bytes, largest first.
    pub largest_owners: Vec<SpaceOwner>,
    /// All MQTT sessions without a connection, including those in `largest_owners`.
    pub offline_sessions: OfflineSessions,
    /// `None` for a user who may not monitor the node.
    pub file_system: Option<FileSystemUsage>,
}

/// A resource that stores messages.
#[derive(Clone, Debug)]
pub struct SpaceOwner {
    /// The kind of resource.
    pub kind: SpaceOwnerKind,
    /// The name of its vhost.
    pub vhost: String,
    /// The queue name, exchange name or client id. Empty for retained messages.
    pub name: String,
    /// How many messages it has, in any state.
    pub message_count: u64,
    /// The total size of their bodies; for retained messages, including topics and properties.
    pub bytes: u64,
}

/// The kinds of [`SpaceOwner`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SpaceOwnerKind {
    /// A queue, unless it belongs to an offline session.
    Queue,
    /// The messages that an exchange is delaying.
    Exchange,
    /// An MQTT session without a connection.
    OfflineSession,
    /// The retained messages of a vhost.
    Retained,
}

/// The totals of the MQTT sessions without a connection.
#[derive(Clone, Copy, Debug, Default)]
pub struct OfflineSessions {
    /// How many sessions there are.
    pub session_count: u64,
    /// How many messages they have.
    pub message_count: u64,
    /// The total body size of those messages.
    pub bytes: u64,
    /// A cluster node could not look up every session, so the totals are lower bounds.
    pub is_partial: bool,
}

/// The use of the file system that has the data directory.
#[derive(Clone, Copy, Debug)]
pub struct FileSystemUsage {
    /// The file system's capacity.
    pub total_bytes: u64,
    /// The size of the data directory, including `reserve_bytes`.
    pub data_directory_bytes: u64,
    /// The size of the store's reserve file.
    pub reserve_bytes: u64,
    /// The space that is neither available nor in the data directory.
    pub other_files_bytes: u64,
}

impl Broker {
    /// Measures the messages of `vhosts` on this node, and leaves `file_system` unset. May block.
    pub(crate) fn measure_disk_usage(&self, vhosts: &[Arc<Vhost>]) -> DiskUsage {
        let (mut usage, deadline) = (DiskUsage::default(), Instant::now() + SESSION_LOOKUP_TIMEOUT);
        for vhost in vhosts {
            let mut queues: HashMap<_, _> = (vhost.list_queues().iter())
                .filter_map(|queue| measure_queue(SpaceOwnerKind::Queue, vhost, queue))
                .map(|owner| (owner.name.clone(), owner))
                .collect();
            if let Ok(handler) = self.context().protocol_handlers.get(Protocol::Mqtt) {
                let totals = &mut usage.offline_sessions;
                self.find_offline_sessions(&*handler, vhost, deadline, &mut queues, totals);
            }
            let exchanges = vhost.list_exchanges().into_iter().filter_map(|exchange| {
                measure_queue(SpaceOwnerKind::Exchange, vhost, &exchange.delay_queue)
            });
            let owners = &mut usage.largest_owners;
            owners.extend(queues.into_values().chain(exchanges).chain(measure_retained(vhost)));
            owners.sort_unstable_by(|left, right| left.get_sort_key().cmp(&right.get_sort_key()));
            owners.truncate(OWNER_COUNT_MAX);
        }
        usage
    }

    /// Adds the offline sessions of `vhost` to `totals`, and relabels their entries in `queues`.
    fn find_offline_sessions(
        &self,
        handler: &dyn ProtocolHandler,
        vhost: &Vhost,
        deadline: Instant,
        queues: &mut HashMap<String, SpaceOwner>,
        totals: &mut OfflineSessions,
    ) {
        let should_stop = || {
            let is_unavailable = self.is_stopping() || self.context().alarms.has_no_quorum();
            self.is_clustered() && (is_unavailable || Instant::now() >= deadline)
        };
        let client_ids = (!should_stop()).then(|| handler.list_session_ids(&vhost.name));
        let Some(Ok(mut client_ids)) = client_ids else {
            totals.is_partial = true;
            return;
        };
        // The largest sessions come first, so that a timeout omits only smaller ones.
        client_ids.sort_by_cached_key(|client_id| {
            let queue_name = handler.get_session_queue_name(client_id);
            Reverse(queue_name.and_then(|name| Some(queues.get(&name)?.bytes)))
        });
        for client_id in client_ids {
            let lookup = (!should_stop()).then(|| handler.find_session(&vhost.name, &client_id));
            let Some(Ok(session)) = lookup else {
                totals.is_partial = true;
                return;
            };
            let Some(session) = session.filter(|session| !session.is_connected) else { continue };
            totals.session_count += 1;
            if let Some(owner) = queues.get_mut(&session.queue) {
                (owner.kind, owner.name) = (SpaceOwnerKind::OfflineSession, client_id);
                totals.message_count += owner.message_count;
                totals.bytes += owner.bytes;
            }
        }
    }

    /// Measures the data directory and the rest of its file system. Blocks on disk I/O.
    pub(crate) fn measure_file_system(&self) -> store::Result<FileSystemUsage> {
        let store = &self.context().store;
        let to_error = |cause| store::Error::Io { path: store.disk().path().into(), cause };
        let files = store.disk().list_files().map_err(to_error)?;
        let data_directory_bytes = files.iter().map(|(_, len)| len).sum();
        let space = store.disk().get_space().map_err(to_error)?;
        let used_bytes = space.total_bytes.saturating_sub(space.free_bytes);
        Ok(FileSystemUsage {
            total_bytes: space.total_bytes,
            data_directory_bytes,
            reserve_bytes: store.get_reserved_space()?.allocated_bytes,
            other_files_bytes: used_bytes.saturating_sub(data_directory_bytes),
        })
    }

    /// Logs the disk usage of all vhosts.
    pub(crate) fn log_disk_usage(&self) {
        let mut usage = self.measure_disk_usage(&self.list_vhosts());
        usage.file_system = self
            .measure_file_system()
            .inspect_err(|error| tracing::warn!("cannot measure the data directory: {error}"))
            .ok();
        tracing::warn!("Disk alarm, disk usage: {usage}");
    }
}

/// Returns `None` if `queue` has no messages.
fn measure_queue(kind: SpaceOwnerKind, vhost: &Vhost, queue: &Queue) -> Option<SpaceOwner> {
    let (message_count, bytes) = queue.read_state(|state| {
        let storage = &state.storage;
        let totals =
            storage.ready + storage.get_scheduled_totals() + storage.get_dead_letter_totals();
        (totals.messages + storage.in_flight_count() as u64, totals.bytes + storage.in_flight_bytes)
    })?;
    (message_count > 0).then(|| {
        let (vhost, name) = (vhost.name.to_string(), queue.name.to_string());
        SpaceOwner { kind, vhost, name, message_count, bytes }
    })
}

/// Returns `None` if `vhost` has no retained messages.
fn measure_retained(vhost: &Vhost) -> Option<SpaceOwner> {
    let (mut message_count, mut bytes) = (0, 0);
    vhost.retained.for_each_blob(|blob| {
        message_count += 1;
        bytes += u64::from(blob.len);
    });
    let (kind, vhost) = (SpaceOwnerKind::Retained, vhost.name.to_string());
    (message_count > 0).then(|| SpaceOwner {
        kind,
        vhost,
        name: String::new(),
        message_count,
        bytes,
    })
}

impl SpaceOwner {
    fn get_sort_key(&self) -> (Reverse<(u64, u64)>, &str, &str) {
        (Reverse((self.bytes, self.message_count)), &self.vhost, &self.name)
    }
}

/// Names are escaped, so that they cannot break a log line.
impl fmt::Display for SpaceOwner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { kind, vhost, name, message_count, bytes } = self;
        match kind {
            SpaceOwnerKind::Queue => write!(f, "queue {name:?}"),
            SpaceOwnerKind::Exchange => write!(f, "delayed messages of exchange {name:?}"),
            SpaceOwnerKind::OfflineSession => write!(f, "offline MQTT session {name:?}"),
            SpaceOwnerKind::Retained => write!(f, "retained messages"),
        }?;
        write!(f, " in vhost {vhost:?} ({message_count} messages, {bytes} bytes)")
    }
}

impl fmt::Display for DiskUsage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(FileSystemUsage {
            total_bytes, data_directory_bytes, other_files_bytes, ..
        }) = self.file_system
        {
            write!(
                f,
                "of {total_bytes} bytes, the data directory uses {data_directory_bytes} and other \
                 files use {other_files_bytes}. "
            )?;
        }
        let OfflineSessions { session_count, message_count, bytes, is_partial } =
            self.offline_sessions;
        let bound = if is_partial { "at least " } else { "" };
        write!(
            f,
            "Offline MQTT sessions: {bound}{session_count} ({message_count} messages, {bytes} bytes). "
        )?;
        let owners = Vec::from_iter(self.largest_owners.iter().map(SpaceOwner::to_string));
        write!(f, "Largest: {}", if owners.is_empty() { "none".into() } else { owners.join(", ") })
    }
}

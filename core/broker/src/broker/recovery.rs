//! Builds a broker from a data directory: to serve it, to check it, or to repair it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use trivium_store as store;
use trivium_store::disk::SimulatedDisk;
use trivium_store::{Corruption, Disk, RangeUsageBuilder, Recovered, SpaceUsage, Store};

use super::replica::ReplicaHandle;
use super::{Broker, BrokerInner};
use crate::context::BrokerContext;
use crate::context::clock_offset::restore_clock;
use crate::context::settings::Settings;
use crate::exchange::state::restore_keys;
use crate::model::ids::{DEFAULT_VHOST, Id};
use crate::model::keyspace::{KeyValueMap, NODE_ID_KEY, NODE_PREFIX};
use crate::model::message::table::Table;
use crate::queue::Queue;
use crate::queue::storage::replay::{OnLoss, ReplayedQueue};
use crate::replication::NodeId;
use crate::replication::raft_log::RaftLogStore;
use crate::replication::state::ReplicationState;
use crate::vhost::definitions::{Definitions, declare_orphan_queues};
use crate::vhost::options::{PREFIX as VHOSTS, VhostOptions};
use crate::vhost::{Vhost, retained};

/// The key of a value that the first start writes, so that no later start recreates a deleted
/// default vhost or user.
const HAS_STARTED_KEY: &[u8] = b"i";

/// Why a data directory cannot be opened.
#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    /// The store cannot be read.
    #[error(transparent)]
    Store(#[from] store::Error),
    /// The directory has a definition that this broker would reject.
    #[error("cannot restore a stored definition: {0}")]
    Definition(#[from] crate::model::error::Error),
    /// The directory is a cluster node's, which must not rejoin with less data than it has
    /// acknowledged to its peers.
    #[error(
        "a cluster node's data directory cannot be repaired; replace the node with one that has \
         an empty data directory"
    )]
    Replica,
}

/// The result of reading a whole data directory.
#[derive(Debug, Default)]
pub struct CheckReport {
    /// How many durable queues there are.
    pub queues: u64,
    /// How many messages can be read.
    pub messages: u64,
    /// Each corrupt location.
    pub corruptions: Vec<Corruption>,
    /// The messages that are known to be lost. Corruption can also hide that a message ever
    /// existed.
    pub losses: Vec<LostMessages>,
    /// How many of the corrupt locations account for none of `losses`.
    pub lost_records: usize,
    /// The queues that were created for messages whose own queue's declaration is lost.
    pub recreated_queues: Vec<String>,
}

/// Messages of one queue that cannot be read.
#[derive(Debug, PartialEq, Eq)]
pub struct LostMessages {
    /// The name of the queue or of the exchange that delayed the messages, or a description of the
    /// retained messages of a vhost.
    pub queue: String,
    /// How many messages.
    pub messages: u64,
}

impl Broker {
    /// Opens the data directory on `disk`, or creates one. Nothing runs in the background until
    /// [`Workers`](crate::Workers) are started.
    pub fn open(disk: Arc<dyn Disk>, settings: Settings) -> Result<Self, OpenError> {
        let (store, recovered) = Store::open(disk, settings.store)?;
        Self::restore(store, recovered, settings)
    }

    /// Opens a single node's data directory as the node `id`, which no node may ever have had. It
    /// serves no client, and the directory remains a single node's, until [`ReplicaHandle::enroll`].
    pub fn open_as_new_node(
        disk: Arc<dyn Disk>,
        settings: Settings,
        id: NodeId,
    ) -> Result<ReplicaHandle, OpenError> {
        let (store, mut recovered) = Store::open(disk, settings.store)?;
        recovered.values.insert(NODE_ID_KEY.into(), id.to_le_bytes().into());
        let node =
            Self::restore(store, recovered, settings)?.as_replica().expect("it has a node id");
        node.set_block_reasons(true, false);
        Ok(node)
    }

    fn restore(store: Store, recovered: Recovered, settings: Settings) -> Result<Self, OpenError> {
        let fail_on_loss = &mut |corruption, _| Err(store::Error::Corrupt(corruption));
        let mut usage = SpaceUsage::default();
        let broker = Self::rebuild(store, recovered, settings, |_, replay, _| {
            let replayed = replay(fail_on_loss)?;
            replayed.add_usage_to(&mut usage);
            Ok(replayed)
        })?;
        let mut retained_usage = RangeUsageBuilder::default();
        for vhost in broker.list_vhosts() {
            vhost.retained.for_each_blob(|blob| {
                // A migrated message is not in any file yet.
                if broker.context().store.is_on_disk(blob) {
                    retained_usage.add_blob(blob);
                }
            });
        }
        usage.add_owner([&retained_usage.build()]);
        match broker.context().store.find_missing_files(&usage).pop() {
            Some(corruption) => Err(store::Error::Corrupt(corruption).into()),
            None => Ok(broker),
        }
    }

    /// Creates a broker that keeps everything in memory, for dry runs and tests.
    pub fn in_memory(settings: Settings) -> Result<Self, OpenError> {
        Self::open(Arc::new(SimulatedDisk::new(0)), settings)
    }

    /// Reads everything in a stopped broker's data directory, and changes nothing.
    pub fn check(disk: Arc<dyn Disk>, settings: Settings) -> Result<CheckReport, OpenError> {
        let (store, recovered) = Store::inspect(disk, settings.store)?;
        Ok(Self::recover_lossy(store, recovered, settings)?.1)
    }

    /// Makes a corrupt data directory usable, with everything that can be read. Each corrupt file
    /// is kept under a name that ends in `.damaged`.
    pub fn repair(disk: Arc<dyn Disk>, settings: Settings) -> Result<CheckReport, OpenError> {
        if Store::inspect(disk.clone(), settings.store)?.1.values.contains_key(NODE_ID_KEY) {
            return Err(OpenError::Replica);
        }
        let (store, recovered) = Store::repair(disk, settings.store)?;
        let (broker, report) = Self::recover_lossy(store, recovered, settings)?;
        let checkpoint = broker.write_checkpoint()?;
        let is_corrupt = |name: &str| {
            report.corruptions.iter().any(|corruption| corruption.file.ends_with(name))
        };
        let BrokerContext { store, settings, .. } = broker.context();
        let mark_live = checkpoint.references.create_live_marker(store, settings.cache_bytes);
        store.quarantine_files(is_corrupt, mark_live)?;
        Ok(report)
    }

    fn recover_lossy(
        store: Store,
        mut recovered: Recovered,
        settings: Settings,
    ) -> Result<(Self, CheckReport), OpenError> {
        let mut report = CheckReport {
            corruptions: std::mem::take(&mut recovered.corruptions),
            ..CheckReport::default()
        };
        if !report.corruptions.is_empty() {
            report.recreated_queues = declare_orphan_queues(&store, &mut recovered);
        }
        let mut explained =
            BTreeSet::from_iter(report.corruptions[..recovered.harmless_count].iter().cloned());
        let mut losses = BTreeMap::<String, u64>::new();
        let broker = Self::rebuild(store, recovered, settings, |queue, replay, store| {
            let mut record_loss = |corruption, messages| {
                explained.insert(corruption);
                *losses.entry(queue.name.to_string()).or_default() += messages;
                Ok(())
            };
            let mut replayed = replay(&mut record_loss)?;
            report.messages += replayed.verify(store, &mut record_loss)?;
            report.queues += u64::from(!queue.is_delay_queue());
            Ok(replayed)
        })?;
        for vhost in broker.list_vhosts() {
            vhost.retained.verify(|corruption| {
                explained.insert(corruption);
                *losses
                    .entry(format!("retained messages of vhost '{}'", vhost.name))
                    .or_default() += 1;
            })?;
        }
        report.lost_records =
            report.corruptions.iter().filter(|corruption| !explained.contains(corruption)).count();
        explained.extend(report.corruptions);
        report.corruptions = explained.into_iter().collect();
        report.losses =
            losses.into_iter().map(|(queue, messages)| LostMessages { queue, messages }).collect();
        Ok((broker, report))
    }

    /// Restores all definitions. `recover_queue` gets each queue and a function that replays its
    /// journal, and returns the queue's entries.
    fn rebuild(
        store: Store,
        recovered: Recovered,
        mut settings: Settings,
        mut recover_queue: impl FnMut(
            &Queue,
            &dyn Fn(OnLoss<'_>) -> store::Result<ReplayedQueue>,
            &Store,
        ) -> store::Result<ReplayedQueue>,
    ) -> Result<Self, OpenError> {
        let Recovered { values, mut journals, stopped_cleanly, .. } = recovered;
        let values = KeyValueMap(values);
        settings.clock = restore_clock(settings.clock, &values);
        let definition_ids = Definitions(&values).iter().map(|(id, ..)| id.0);
        let node_id = values.0.get(NODE_ID_KEY).and_then(|id| id.first_chunk()).copied();
        let raft_logs = RaftLogStore::recover(|id| journals.remove(&id));
        let retained_journal = journals.remove(&retained::journal::JOURNAL_ID).unwrap_or_default();
        let last_id = journals.keys().copied().chain(definition_ids).max().unwrap_or(0);
        let next_id = last_id
            .checked_add(1)
            .ok_or(crate::model::error::Error::Malformed("no id is left".into()))?;
        let context = Arc::new_cyclic(|context| {
            let build_replication = |id| {
                Box::new(ReplicationState::new(u64::from_le_bytes(id), context.clone(), raft_logs))
            };
            BrokerContext::new(settings, store, Id(next_id), node_id.map(build_replication))
        });
        let inner = Arc::new(BrokerInner { context: context.clone(), vhosts: Default::default() });
        context.settings.access.tokens.keys.add_listener(Arc::<BrokerInner>::downgrade(&inner));
        let broker = Self(inner);
        let (queues, store) =
            (broker.restore_definitions(&values, retained_journal)?, &context.store);
        for (_, queue) in &queues {
            let journal = journals.remove(&queue.id.0).unwrap_or_default();
            let replay = |on_loss: OnLoss<'_>| {
                ReplayedQueue::new(&journal, store, !stopped_cleanly, on_loss)
            };
            queue.restore(&context, recover_queue(queue, &replay, store)?);
        }
        match &context.replication {
            Some(replication) => {
                replication.restore_sessions(&values);
                replication.restore_publish_histories(&values);
                let node_values = values
                    .scan_prefix(&[NODE_PREFIX])
                    .map(|(key, value)| (key.into(), value.into()));
                replication.recovered_values.lock().extend(node_values);
            }
            None => context.recovered_sessions.restore(values.0),
        }
        // Only now may messages expire: a dead letter must not get ahead of its target's backlog.
        for (vhost, queue) in queues {
            queue.with_lock_in_vhost(&vhost, |_| ());
        }
        Ok(broker)
    }

    /// Restores everything except the queues' entries, and returns the queues.
    fn restore_definitions(
        &self,
        values: &KeyValueMap,
        retained_journal: Vec<u8>,
    ) -> crate::model::error::Result<Vec<(Arc<Vhost>, Arc<Queue>)>> {
        let context = &self.0.context;
        let is_first_start = !values.0.contains_key(HAS_STARTED_KEY);
        let mut vhosts = BTreeMap::new();
        for (name, options) in values.scan_prefix(&[VHOSTS]) {
            let (name, options) = (String::from_utf8_lossy(name), Table::new_unchecked(options));
            let vhost = Vhost::new(&name, VhostOptions::decode(options), context.clone());
            vhosts.insert(vhost.name.clone(), vhost);
        }
        // A repair may have lost a vhost's own record, and kept what was in it.
        let referenced_vhosts = Definitions(values).iter().map(|(_, vhost, _)| vhost);
        for name in referenced_vhosts.chain(is_first_start.then_some(DEFAULT_VHOST)) {
            if !vhosts.contains_key(name) {
                let vhost = Vhost::new(name, VhostOptions::default(), context.clone());
                vhost.configure(VhostOptions::default())?;
                vhosts.insert(name.into(), vhost);
            }
        }
        vhosts.values().try_for_each(|vhost| vhost.restore_policies(values))?;
        let mut queues = Vec::new();
        for (id, vhost, definition) in Definitions(values).iter() {
            let vhost = &vhosts[vhost];
            queues.extend(
                vhost.restore_definition(id, definition)?.map(|queue| (vhost.clone(), queue)),
            );
        }
        retained::journal::replay_journal(&retained_journal, |name| {
            Some(&vhosts.get(name)?.retained)
        });
        drop(retained_journal);
        for vhost in vhosts.values() {
            vhost.add_predeclared_exchanges()?;
            vhost.retained.migrate_values(vhost, values)?;
            vhost.retained.remove_expired(vhost);
            vhost.queue_references.restore(values);
        }
        let exchanges = vhosts.values().flat_map(|vhost| vhost.list_exchanges());
        let exchanges: BTreeMap<_, _> = exchanges.map(|exchange| (exchange.id, exchange)).collect();
        restore_keys(&context.store, values, |id| Some(&exchanges.get(&id)?.state));
        *self.0.vhosts.write() = vhosts;
        context.parameters.restore(values);
        self.restore_users(values, is_first_start)?;
        if is_first_start {
            // The initial user does not count as an operator's change, so the first definitions
            // file may replace it.
            context.parameters.initialize_import_records(&context.store);
            context.store.append().put(HAS_STARTED_KEY, &[]);
        }
        Ok(queues)
    }
}

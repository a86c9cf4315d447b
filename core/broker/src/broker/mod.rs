//! The broker as a whole: its vhosts, connecting to them, and its background tasks.

pub(crate) mod alarms;
pub(crate) mod cache_sweep;
pub(crate) mod catalog;
pub(crate) mod checkpoint;
pub(crate) mod command_batch;
pub(crate) mod disk_usage;
pub(crate) mod log_exchange;
pub(crate) mod login;
pub(crate) mod operation;
pub(crate) mod recovery;
pub(crate) mod replica;
pub(crate) mod sessions;
pub(crate) mod users;
pub(crate) mod workers;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;

use parking_lot::RwLock;
use trivium_store as store;

use crate::auth::user::User;
use crate::client::Client;
use crate::context::BrokerContext;
use crate::context::clock_offset::store_clock_record;
use crate::context::connection_info::Introduction;
use crate::context::memory::MemoryBudget;
use crate::context::settings::Settings;
use crate::model::clock::Timestamp;
use crate::model::discards::DiscardCounters;
use crate::model::error::{Result, broker_error};
use crate::model::ids::DEFAULT_VHOST;
use crate::model::peer::Peer;
use crate::model::timers::Timers;
use crate::queue::Queue;
use crate::vhost::Vhost;

/// A running broker. Clones share it.
#[derive(Clone)]
pub struct Broker(pub(crate) Arc<BrokerInner>);

pub(crate) struct BrokerInner {
    pub context: Arc<BrokerContext>,
    pub vhosts: RwLock<BTreeMap<Box<str>, Arc<Vhost>>>,
}

impl Broker {
    /// Connects `user` to `vhost`. The peer's waker fires whenever the client has a new delivery,
    /// confirm or event.
    pub fn connect(
        &self,
        user: User,
        vhost: &str,
        peer: &Peer,
        introduction: Introduction<'_>,
    ) -> Result<Client> {
        if self.context().replication.as_ref().is_some_and(|replication| !replication.is_active()) {
            return Err(broker_error!(
                NotAllowed,
                "this node waits for the majority of its cluster"
            ));
        }
        let mut client =
            Client::new(self.find_vhost_for_connection(vhost)?, user, peer, introduction)?;
        client.register()?;
        Ok(client)
    }

    /// Creates a client that acts for `user` without being a connection: it is not listed, counts
    /// toward no limit, and is never woken.
    pub fn create_internal_client(
        &self,
        user: User,
        vhost: &str,
        introduction: Introduction<'_>,
    ) -> Result<Client> {
        let peer = Peer::in_process(Waker::noop().clone());
        Client::new(self.find_vhost_for_connection(vhost)?, user, &peer, introduction)
    }

    /// Whether there is a vhost of that name.
    pub fn has_vhost(&self, name: &str) -> bool {
        self.find_vhost(name).is_some()
    }

    /// Whether the broker has only what a first start creates.
    pub fn is_empty(&self) -> bool {
        let vhosts = self.list_vhosts();
        let is_default = |vhost: &Arc<Vhost>| *vhost.name == *DEFAULT_VHOST && vhost.is_empty();
        vhosts.iter().all(is_default)
            && self.context().users.list_users().len() <= 1
            && self.context().parameters.list_global().is_empty()
            && self.context().recovered_sessions.is_empty()
    }

    /// The settings that the broker was opened with.
    pub fn settings(&self) -> &Settings {
        &self.context().settings
    }

    /// The time by the broker's clock, which is monotonic.
    pub fn now(&self) -> Timestamp {
        self.settings().clock.now()
    }

    /// Converts a time by the broker's clock to the time of day.
    pub fn to_wall_time(&self, time: Timestamp) -> Timestamp {
        self.settings().clock.to_wall_time(time)
    }

    /// Runs jobs at their deadlines.
    pub fn timers(&self) -> &Timers {
        &self.context().timers
    }

    /// The memory that connections may use for their buffers.
    #[inline]
    pub fn memory(&self) -> &MemoryBudget {
        &self.context().memory
    }

    /// Whether an alarm or a lost quorum blocks publishers.
    pub fn is_blocking_publishers(&self) -> bool {
        self.context().alarms.get_reason().is_some()
    }

    /// The counts of dropped messages.
    pub fn discards(&self) -> &DiscardCounters {
        &self.context().discards
    }

    /// Announces that clients are about to be disconnected for a shutdown, which must not
    /// auto-delete their queues.
    pub fn begin_stop(&self) {
        self.context().is_stopping.store(true, Relaxed);
    }

    /// Whether [`Broker::begin_stop`] has been called.
    pub fn is_stopping(&self) -> bool {
        self.context().is_stopping()
    }

    #[inline]
    pub(crate) fn context(&self) -> &BrokerContext {
        &self.0.context
    }

    pub(crate) fn find_vhost(&self, name: &str) -> Option<Arc<Vhost>> {
        self.0.vhosts.read().get(name).cloned()
    }

    /// Lists the vhosts, sorted by name.
    pub(crate) fn list_vhosts(&self) -> Vec<Arc<Vhost>> {
        self.0.vhosts.read().values().cloned().collect()
    }

    pub(crate) fn list_queues(&self) -> Vec<Arc<Queue>> {
        self.list_vhosts().iter().flat_map(|vhost| vhost.list_queues()).collect()
    }

    /// Lists the queues, and the exchanges' delay queues.
    pub(crate) fn list_queues_and_delay_queues(&self) -> Vec<Arc<Queue>> {
        let exchanges = self.list_vhosts().into_iter().flat_map(|vhost| vhost.list_exchanges());
        exchanges.map(|exchange| exchange.delay_queue.clone()).chain(self.list_queues()).collect()
    }

    fn find_vhost_for_connection(&self, vhost: &str) -> Result<Arc<Vhost>> {
        self.find_vhost(vhost).ok_or_else(|| broker_error!(NotAllowed, "vhost {vhost} not found"))
    }
}

/// The tasks of [`Workers`](crate::Workers), for a test that chooses when each runs.
impl Broker {
    /// Writes and syncs the log.
    pub fn commit(&self) -> store::Result<()> {
        self.context().store.commit()
    }

    /// Runs the jobs that are due.
    pub fn run_timers(&self) {
        self.timers().run_due(self.now());
    }

    /// Runs one pending disk read for a queue. Returns false if there was none.
    pub fn run_load(&self) -> store::Result<bool> {
        self.context().load_queue.run_next(self.context())
    }

    /// Writes a final checkpoint. All clients must have been dropped.
    pub fn close(&self) -> store::Result<()> {
        self.context().tasks.close();
        self.timers().clear();
        store_clock_record(self.context());
        self.write_checkpoint()?;
        self.context().store.mark_clean_stop()
    }
}

impl Broker {
    /// The name that the cluster was given, or else that of its alphabetically first node.
    pub fn get_cluster_name(&self) -> String {
        let context = self.context();
        let get_first_node_name = || {
            let nodes = context.replication.as_ref()?.get_cluster_admin()?.get_status().nodes;
            nodes.into_iter().map(|node| node.name).min()
        };
        let name = context.parameters.get_cluster_name().or_else(get_first_node_name);
        name.unwrap_or_else(|| context.settings.node_name.clone())
    }
}

//! One simulated machine: its disk, and the node's process.

use std::cell::{Cell, RefCell};
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::task::spawn_local;
use tokio::time::{sleep, timeout};
use trivium_broker::admin::{ClusterStatus, NodeAction};
use trivium_broker::cluster::Responder;
use trivium_broker::store::disk::SimulatedDisk;
use trivium_broker::{Broker, Clock, Settings, store};
use trivium_cluster::{Cluster, Connection, Handshake, NodeInfo, Transport};
use trivium_mqtt::Mqtt;
use turmoil::net::{TcpListener, TcpStream};

use crate::devices::{Devices, serve_devices};
use crate::history::HistoryChecker;
use crate::load;

const PORT: u16 = 25672;

/// After this long, a node that has not been admitted starts over with its current contact.
const JOIN_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Machine {
    pub name: String,
    pub is_gateway: bool,
    pub disk: RefCell<SimulatedDisk>,
    pub disk_state: Cell<DiskState>,
    /// How far the clock has been stepped.
    pub clock_step_ms: Cell<i64>,
    /// When the latest confirmed message of its clients was published, in simulated time.
    pub confirmed_until: Cell<Duration>,
    /// The node that it joins through; `None` for the bootstrap node.
    pub contact: RefCell<Option<String>>,
    pub broker: RefCell<Option<Broker>>,
    /// The pending operator actions.
    pub admin_actions: RefCell<Vec<(String, NodeAction)>>,
    pub is_stop_requested: Cell<bool>,
    /// Its process has ended, and nothing more reaches the disk.
    pub has_ended: Arc<AtomicBool>,
    pub history: Rc<HistoryChecker>,
    pub devices: Rc<Devices>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DiskState {
    Healthy,
    /// Each sync takes half a second.
    Slow,
    Hung,
    Full,
}

impl Machine {
    pub fn set_disk_state(&self, state: DiskState) {
        self.disk_state.set(state);
        let disk = self.disk.borrow();
        disk.set_quota_bytes(if state == DiskState::Full { 0 } else { u64::MAX });
    }

    pub fn get_status(&self) -> Option<ClusterStatus> {
        self.broker.borrow().as_ref()?.admin().cluster()
    }
}

struct Network(TcpListener);

impl Transport for Network {
    fn connect<'a>(&'a self, address: &'a str) -> BoxFuture<'a, io::Result<Connection>> {
        async move { Ok(Box::new(TcpStream::connect(address).await?) as Connection) }.boxed()
    }

    fn accept(&self) -> BoxFuture<'_, io::Result<Handshake>> {
        let accept = async {
            let (stream, _) = self.0.accept().await?;
            Ok(async { Ok(Box::new(stream) as Connection) }.boxed())
        };
        accept.boxed()
    }
}

/// Uses sizes so small that a few hundred messages cause paging, garbage collection and log
/// trimming.
fn build_settings(name: &str, now: &Arc<AtomicU64>) -> Settings {
    Settings {
        node_name: name.into(),
        cache_bytes: 64 << 10,
        page_entries: 8,
        store: store::Options { segment_bytes: 2 << 10, garbage_allowance_bytes: 16 << 10 },
        clock: Clock::Manual(now.clone()),
        ..Settings::default()
    }
}

/// Runs the node from power on until its process ends.
pub async fn run_node(machine: Rc<Machine>) -> turmoil::Result {
    let disk = machine.disk.borrow().clone();
    disk.reboot();
    machine.has_ended.store(false, Relaxed);
    machine.is_stop_requested.set(false);
    let now = Arc::new(AtomicU64::new(0));
    let open = || Broker::open(Arc::new(disk.clone()), build_settings(&machine.name, &now));
    let network = Arc::new(Network(TcpListener::bind(("0.0.0.0", PORT)).await?));
    let (name, is_gateway) = (machine.name.clone(), machine.is_gateway);
    let node_info = NodeInfo { address: format!("{name}:{PORT}"), name, is_gateway };
    let mut broker = open()?;
    while !broker.is_clustered() {
        let contact = machine.contact.borrow().as_ref().map(|name| format!("{name}:{PORT}"));
        if contact.is_none() {
            load::populate_broker(&broker, &machine.history);
        }
        broker.close()?;
        let (disk, settings) = (Arc::new(disk.clone()), build_settings(&machine.name, &now));
        let node = Broker::open_as_new_node(disk, settings, fastrand::u64(..))?;
        let is_enrolled = match contact {
            Some(contact) => {
                let seeds = [contact];
                let joining = trivium_cluster::join(&node, &node_info, &*network, &seeds);
                matches!(timeout(JOIN_TIMEOUT, joining).await, Ok(Ok(())))
            }
            None => trivium_cluster::bootstrap(&node, &node_info).map(|()| true)?,
        };
        broker = if is_enrolled { node.broker().clone() } else { open()? };
    }
    let mqtt = Mqtt::new(broker.clone());
    let background_task = spawn_local(run_background_work(machine.clone(), broker.clone(), now));
    let has_ended = machine.has_ended.clone();
    let on_failure = move |reason: String| {
        assert!(reason.contains("removed") || reason.contains("power is cut"), "{reason}");
        has_ended.store(true, Relaxed);
    };
    let cluster =
        Cluster::start(broker.as_replica().unwrap(), node_info, network, Box::new(on_failure))
            .await?;
    machine.broker.replace(Some(broker.clone()));
    let devices_task = spawn_local(serve_devices(machine.clone(), mqtt.clone()));
    load::serve_clients(&machine, &broker).await;
    devices_task.abort();
    cluster.stop().await;
    background_task.abort();
    // The power may be cut even now.
    let _ = broker.close();
    machine.has_ended.store(true, Relaxed);
    std::future::pending().await
}

/// Does the work of a real node's background threads, at random intervals.
async fn run_background_work(machine: Rc<Machine>, broker: Broker, now: Arc<AtomicU64>) {
    let skew_ms = fastrand::u64(..300);
    while !machine.has_ended.load(Relaxed) {
        let time_ms = turmoil::sim_elapsed().unwrap().as_millis() as u64 + skew_ms;
        now.store(time_ms.saturating_add_signed(machine.clock_step_ms.get()), Relaxed);
        broker.run_timers();
        for (node, action) in machine.admin_actions.take() {
            if let Some(cluster_admin) = broker.as_replica().unwrap().get_cluster_admin() {
                cluster_admin.manage_node(&node, action, Responder::none());
            }
        }
        let write = || {
            if machine.disk_state.get() == DiskState::Hung {
                return Ok(());
            }
            while broker.run_load()? {}
            if fastrand::u32(..200) == 0 { broker.checkpoint().map(drop) } else { broker.commit() }
        };
        if let Err(error) = write()
            && !store::Error::is_transient(&error)
        {
            assert!(error.to_string().contains("power is cut"), "{error}");
            machine.has_ended.store(true, Relaxed);
        }
        let delay_ms = match machine.disk_state.get() {
            DiskState::Slow => 500,
            _ if fastrand::u32(..100) == 0 => 200,
            _ => fastrand::u64(1..15),
        };
        sleep(Duration::from_millis(delay_ms)).await;
    }
}

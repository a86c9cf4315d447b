//! Conditional deletions in a cluster, on one node that leads all groups and commits immediately.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak, mpsc};
use std::thread::{self, JoinHandle};

use pollster::FutureExt;
use trivium_broker::admin::{ClusterAdmin, ClusterStatus, NodeAction};
use trivium_broker::cluster::*;
use trivium_broker::store::disk::SimulatedDisk;
use trivium_broker::*;

use crate::harness::{self, TestBroker};

const NODE: NodeId = 1;

/// Longer than any delete fence lasts, and shorter than a client waits for a response.
const LONG_MS: u64 = 8000;

struct SingleNodeCluster {
    node: ReplicaHandle,
    index: AtomicU64,
    /// How many actions have been sent and not yet run.
    pending_action_count: Arc<AtomicU64>,
    /// How many messages have passed between proxy queues and remote consumers.
    consumer_message_count: AtomicU64,
    /// The next request for this owner is sent to `stalled`, for the test to handle.
    stalled_owner: parking_lot::Mutex<Option<Owner>>,
    stalled: mpsc::Sender<(Request, Responder)>,
}

impl SingleNodeCluster {
    fn start() -> (Arc<Self>, TestBroker, mpsc::Receiver<(Request, Responder)>) {
        let (disk, settings) = (Arc::new(SimulatedDisk::new(0)), harness::build_large_settings());
        let single = Broker::open(disk.clone(), settings.clone()).unwrap();
        let index = single.get_first_catalog_index().into();
        single.close().unwrap();
        let node = Broker::open_as_new_node(disk, settings, NODE).unwrap();
        node.set_block_reasons(false, false);
        let ((action_sender, inbox), (stalled, stalled_receiver)) =
            (mpsc::channel(), mpsc::channel());
        let pending_action_count = Arc::new(AtomicU64::new(0));
        let pending_count = pending_action_count.clone();
        node.connect(DriverHooks {
            send_action: Box::new(move |action| {
                pending_count.fetch_add(1, SeqCst);
                action_sender.send(action).unwrap();
            }),
            run_disk_io: |work| work(),
            cluster_admin: Weak::<StubClusterAdmin>::new(),
        });
        node.set_incarnations([(Incarnation(1), NODE)].into());
        node.begin_incarnation(Incarnation(1));
        for group in GroupId::iter_all() {
            node.become_leader(group);
            node.set_leader(group, Some(NODE));
        }
        let cluster = Arc::new(Self {
            node,
            index,
            pending_action_count,
            consumer_message_count: 0.into(),
            stalled_owner: None.into(),
            stalled,
        });
        let (runner, fixture) = (cluster.clone(), TestBroker::connect(cluster.node.broker()));
        thread::spawn(move || inbox.into_iter().for_each(|action| runner.run_action(action)));
        (cluster, fixture, stalled_receiver)
    }

    fn run_action(&self, action: Action) {
        match action {
            Action::Submit(owner, request, responder) => {
                match self.stalled_owner.lock().take_if(|stalled| *stalled == owner) {
                    Some(_) => self.stalled.send((request, responder)).unwrap(),
                    None if matches!(owner, Owner::Node(_)) => {
                        responder.send(self.node.execute_request(request))
                    }
                    None => self.commit_request((request, responder)),
                }
            }
            Action::Query(_, query, responder) => self.node.handle_query(query, responder),
            Action::Send(_, message) => {
                self.node.handle_consumer_message(NODE, message);
                self.consumer_message_count.fetch_add(1, SeqCst);
            }
            Action::Propose(group) => drop(self.node.take_updates(group)),
            Action::Defer(job) | Action::SpawnBlocking(job) => job(),
        }
        self.pending_action_count.fetch_sub(1, SeqCst);
    }

    /// Advances the clock by `ms`, and waits for all work that is then due.
    fn advance_clock(&self, fixture: &mut TestBroker, ms: u64) {
        fixture.advance_clock(ms);
        loop {
            fixture.flush_and_load().unwrap();
            if self.pending_action_count.load(SeqCst) == 0 && !fixture.broker.run_load().unwrap() {
                return;
            }
            thread::yield_now();
        }
    }

    fn commit_request(&self, (request, responder): (Request, Responder)) {
        let command = self.node.begin_entry().prepare_command(request);
        responder.send(self.node.apply_command(command, (self.index.fetch_add(1, SeqCst), 0)));
    }

    /// Spawns a client that deletes `q` if it is empty (`if_empty`) or else if it is unused, and
    /// stalls its first request for `owner`.
    fn spawn_deletion(&self, if_empty: bool, owner: Owner) -> JoinHandle<Result<u64>> {
        *self.stalled_owner.lock() = Some(owner);
        let mut other = TestBroker::connect(self.node.broker());
        thread::spawn(move || Ok(other.client.delete_queue("q", !if_empty, if_empty).block_on()?.0))
    }
}

struct StubClusterAdmin;

impl ClusterAdmin for StubClusterAdmin {
    fn get_status(&self) -> ClusterStatus {
        unreachable!()
    }

    fn get_node_name(&self, _: NodeId) -> Option<String> {
        unreachable!()
    }

    fn manage_node(&self, _: &str, _: NodeAction, _: Responder) {}
}

fn get_shard_owner(fixture: &TestBroker, queue: &str) -> Owner {
    let queue = fixture.broker.admin().queue(DEFAULT_VHOST, queue).unwrap();
    Owner::Group(queue.node().unwrap().shard.unwrap())
}

/// Advances the clock until `deletion` has finished, and returns its error text.
fn wait_for_rejection(
    cluster: &SingleNodeCluster,
    fixture: &mut TestBroker,
    deletion: JoinHandle<Result<u64>>,
) -> String {
    while !deletion.is_finished() {
        cluster.advance_clock(fixture, 10);
    }
    deletion.join().unwrap().unwrap_err().to_string()
}

#[test]
fn stalled_deletion_does_not_delete_later_messages() {
    let (cluster, mut fixture, stalled) = SingleNodeCluster::start();
    fixture.declare_queue("q", TableBuf::default());
    let deletion = cluster.spawn_deletion(true, Owner::Group(GroupId::CATALOG));
    let stalled_request = stalled.recv().unwrap();
    fixture.advance_clock(LONG_MS);
    fixture.publish_persistent("q", &harness::build_body(1, 0));
    assert_eq!(fixture.count_messages("q"), 1);

    cluster.commit_request(stalled_request);
    assert!(wait_for_rejection(&cluster, &mut fixture, deletion).ends_with("not empty"));
    assert_eq!(fixture.drain_numbers("q"), [1]);
}

#[test]
fn dead_letter_waits_until_an_abandoned_fence_expires() {
    [true, false].into_iter().for_each(assert_dead_letter_waits_for_fence);
}

fn assert_dead_letter_waits_for_fence(durable: bool) {
    let (cluster, mut fixture, stalled) = SingleNodeCluster::start();
    fixture
        .client
        .declare_queue("q", QueueOptions { durable, ..QueueOptions::default() })
        .block_on()
        .unwrap();
    let arguments = TableBuf::default()
        .with("x-message-ttl", 0_i64)
        .with("x-dead-letter-exchange", "")
        .with("x-dead-letter-routing-key", "q");
    fixture.declare_queue("source", arguments);
    let deletion = cluster.spawn_deletion(true, Owner::Group(GroupId::CATALOG));
    let stalled_request = stalled.recv().unwrap();
    fixture.publish_persistent("source", &harness::build_body(1, 0));
    cluster.advance_clock(&mut fixture, 0);
    assert_eq!((fixture.count_messages("source"), fixture.count_messages("q")), (0, 0));

    drop(stalled_request);
    assert!(wait_for_rejection(&cluster, &mut fixture, deletion).contains("no majority"));
    cluster.advance_clock(&mut fixture, LONG_MS);
    assert_eq!(fixture.drain_numbers("q"), [1]);
}

#[test]
fn new_leader_waits_for_consumers_before_it_treats_a_queue_as_unused() {
    let (cluster, mut fixture, stalled) = SingleNodeCluster::start();
    fixture.declare_queue("q", TableBuf::default());
    let deletion = cluster.spawn_deletion(false, get_shard_owner(&fixture, "q"));
    cluster.commit_request(stalled.recv().unwrap());
    fixture.client.subscribe(fixture.channel, "q", Subscribe::default()).block_on().unwrap();
    assert!(wait_for_rejection(&cluster, &mut fixture, deletion).ends_with("in use"));
}

#[test]
fn mandatory_message_is_rejected_if_its_queue_is_deleted_first() {
    let (cluster, mut fixture, stalled) = SingleNodeCluster::start();
    for mandatory in [true, false] {
        fixture.declare_queue("q", TableBuf::default());
        *cluster.stalled_owner.lock() = Some(get_shard_owner(&fixture, "q"));
        fixture.publish_with_confirm(Publish {
            mandatory,
            ..harness::build_publish("", "q", Properties::ONLY_PERSISTENT, b"")
        });
        fixture.client.flush();
        let stalled_request = stalled.recv().unwrap();
        TestBroker::connect(&fixture.broker)
            .client
            .delete_queue("q", false, true)
            .block_on()
            .unwrap();
        cluster.commit_request(stalled_request);
        assert_eq!(fixture.is_rejected(), mandatory);
    }
}

#[test]
fn fenced_transient_queue_rejects_messages() {
    let (cluster, mut fixture, stalled) = SingleNodeCluster::start();
    fixture.client.declare_queue("q", QueueOptions::default()).block_on().unwrap();
    let deletion = cluster.spawn_deletion(true, Owner::Group(GroupId::CATALOG));
    let stalled_request = stalled.recv().unwrap();
    fixture.publish_with_confirm(harness::build_publish("", "q", Properties::ONLY_PERSISTENT, b""));
    assert!(fixture.is_rejected());
    cluster.commit_request(stalled_request);
    assert_eq!(deletion.join().unwrap().unwrap(), 0);
}

#[test]
fn delayed_message_waits_for_capacity_in_a_local_transient_queue() {
    let (cluster, mut fixture, _) = SingleNodeCluster::start();
    let arguments =
        TableBuf::default().with("x-max-length", 1_i64).with("x-overflow", "reject-publish");
    fixture
        .client
        .declare_queue("q", QueueOptions { arguments, ..QueueOptions::default() })
        .block_on()
        .unwrap();
    fixture.publish_persistent("q", &harness::build_body(1, 0));
    let delayed_body = harness::build_body(2, 0);
    fixture
        .client
        .publish_delayed(
            fixture.channel,
            harness::build_publish("", "q", Properties::ONLY_PERSISTENT, &delayed_body),
            10,
            false,
        )
        .unwrap();
    cluster.advance_clock(&mut fixture, 0);
    cluster.advance_clock(&mut fixture, 100);
    assert_eq!(fixture.broker.discards().get(DiscardReason::MaxLength), 1);
    assert_eq!(fixture.drain_numbers("q"), [1]);

    cluster.advance_clock(&mut fixture, LONG_MS);
    assert_eq!(fixture.drain_numbers("q"), [2]);
}

#[test]
fn uncommitted_fence_is_removed_when_the_leader_steps_down() {
    let (cluster, mut fixture, stalled) = SingleNodeCluster::start();
    fixture.declare_queue("q", TableBuf::default());
    let owner = get_shard_owner(&fixture, "q");
    let deletion = cluster.spawn_deletion(true, owner);
    drop(cluster.node.begin_entry().prepare_command(stalled.recv().unwrap().0));
    assert!(deletion.join().unwrap().unwrap_err().to_string().contains("no majority"));
    fixture.publish_with_confirm(harness::build_publish("", "q", Properties::ONLY_PERSISTENT, b""));
    assert!(fixture.is_rejected());

    let Owner::Group(group) = owner else { unreachable!() };
    cluster.node.step_down(group);
    cluster.node.become_leader(group);
    fixture.publish_with_confirm(harness::build_publish("", "q", Properties::ONLY_PERSISTENT, b""));
    assert!(!fixture.is_rejected());
}

#[test]
fn queue_does_not_expire_while_a_fence_blocks_its_consumer() {
    let (cluster, mut fixture, stalled) = SingleNodeCluster::start();
    cluster.advance_clock(&mut fixture, LONG_MS);
    fixture.declare_queue("q", TableBuf::default().with("x-expires", 1000_i64));
    let deletion = cluster.spawn_deletion(false, Owner::Group(GroupId::CATALOG));
    drop(stalled.recv().unwrap());
    deletion.join().unwrap().unwrap_err();

    let mut consumer = TestBroker::connect(&fixture.broker);
    let subscribing = thread::spawn(move || {
        let subscribed =
            consumer.client.subscribe(consumer.channel, "q", Subscribe::default()).block_on();
        subscribed.map(|_| consumer)
    });
    while cluster.consumer_message_count.load(SeqCst) == 0 {
        thread::yield_now();
    }
    (0..100).for_each(|_| cluster.advance_clock(&mut fixture, 100));
    let _consumer = subscribing.join().unwrap().unwrap();
    assert_eq!(fixture.client.inspect_queue("q").block_on().unwrap().consumers, 1);
}

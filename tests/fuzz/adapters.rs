//! Runs random clients, optionally with mutated input, alongside valid clients that must be
//! unaffected.

use std::sync::{Arc, Weak};

use trivium::broker::adapter::{CloseReason, Phase};
use trivium::broker::{Broker, DEFAULT_VHOST, Protocol};
use trivium_mutate::{Rng, fuzz, mutate, one_in, pick, split_randomly};

use crate::harness::{self, Connection, FuzzClient, FuzzHarness, WakeFlag};
use crate::{amqp, mqtt, stomp};

const STEPS: usize = 300;
const CLIENTS: usize = 3;

/// The maximum polling rounds, more than any backlog that a case can build needs.
const ROUNDS_MAX: usize = 2000;

pub type ClientFactory = fn(&mut Rng) -> Box<dyn FuzzClient>;

pub fn create_any_client(random: &mut Rng) -> Box<dyn FuzzClient> {
    pick(random, &[amqp::create_client as ClientFactory, mqtt::create_client, stomp::create_client])(
        random,
    )
}

struct Client {
    connection: Connection,
    generator: Box<dyn FuzzClient>,
    /// The client has sent mutated input, and may not be able to parse the responses.
    is_mutated: bool,
}

impl Client {
    fn new(harness: &FuzzHarness, generator: Box<dyn FuzzClient>) -> Self {
        Self { connection: harness.connect(generator.protocol()), generator, is_mutated: false }
    }

    fn send_frames(&mut self, random: &mut Rng, mutates: bool) {
        let mut bytes = self.generator.generate_frames(random);
        if mutates {
            mutate(random, &mut bytes);
            self.is_mutated = true;
        }
        split_randomly(random, &bytes).into_iter().for_each(|piece| self.connection.write(piece));
    }

    fn read_output(&mut self) {
        let received = self.generator.handle_frames(&self.connection.read());
        assert!(
            received.is_ok() || self.is_mutated,
            "the broker wrote malformed frames: {received:?}"
        );
    }
}

pub struct FuzzCase {
    pub harness: FuzzHarness,
    clients: Vec<Client>,
    /// One subscriber to all of `amq.topic` for each protocol.
    observers: Vec<Client>,
    /// A client that sends messages to itself.
    control_client: Connection,
    wake_flags: Vec<Weak<WakeFlag>>,
}

impl FuzzCase {
    /// Runs random clients for `steps` steps. With `mutates`, some of their input is mutated.
    pub fn run(random: &mut Rng, factory: ClientFactory, mutates: bool, steps: usize) -> Self {
        let mut fuzz_case = Self::new();
        for _ in 0..steps {
            if fuzz_case.clients.len() < CLIENTS {
                let client = Client::new(&fuzz_case.harness, factory(random));
                fuzz_case.wake_flags.push(Arc::downgrade(&client.connection.wake_flag));
                fuzz_case.clients.push(client);
            }
            let index = random.usize(..fuzz_case.clients.len());
            let client = &mut fuzz_case.clients[index];
            let mutates = mutates && one_in(random, 5);
            match random.u16(..400) {
                0 => client
                    .connection
                    .close(pick(random, &[CloseReason::Shutdown, CloseReason::HeartbeatTimeout])),
                1..4 => fuzz_case.check_unaffected_clients(random),
                4..100 => fuzz_case.harness.run_random_background_task(random),
                _ => client.send_frames(random, mutates),
            }
            fuzz_case.clients.iter_mut().filter(|_| random.bool()).for_each(Client::read_output);
            // After a mutated length, the broker may wait for input indefinitely.
            let client = &fuzz_case.clients[index];
            let disconnects = one_in(random, if client.is_mutated { 4 } else { 100 });
            if disconnects || matches!(client.connection.phase(), Phase::Lingering | Phase::Closed)
            {
                fuzz_case.clients.swap_remove(index);
            }
        }
        fuzz_case.check_unaffected_clients(random);
        fuzz_case
    }

    fn new() -> Self {
        let harness = FuzzHarness::new();
        let observers = [
            amqp::create_observer(),
            mqtt::create_observer(4),
            mqtt::create_observer(5),
            stomp::create_observer(),
        ];
        let observers = observers.map(|(generator, handshake)| {
            let mut client = Client::new(&harness, generator);
            client.connection.write(&handshake);
            client
        });
        let mut control_client = harness.connect(Protocol::Stomp);
        control_client.write(b"CONNECT\n\n\0SUBSCRIBE\ndestination:bystander\n\n\0");
        let observers = observers.into();
        Self { harness, clients: Vec::new(), observers, control_client, wake_flags: Vec::new() }
    }

    /// Polls until no connection is woken, and checks that none is still paused.
    fn wait_until_idle(&mut self) {
        self.harness.set_alarm(false);
        for round in 0.. {
            assert!(
                round < ROUNDS_MAX,
                "the connections are still active after {ROUNDS_MAX} rounds"
            );
            self.clients.iter_mut().chain(&mut self.observers).for_each(Client::read_output);
            self.harness.complete_pending_io().unwrap();
            let mut clients = self.clients.iter().chain(&self.observers);
            if !clients.any(|client| client.connection.is_woken()) {
                break;
            }
        }
        let is_stuck = |client: &Client| {
            matches!(client.connection.phase(), Phase::Paused | Phase::AwaitingOperation)
        };
        assert!(!self.clients.iter().any(is_stuck), "a client is paused with no pending wake-up");
    }

    fn check_unaffected_clients(&mut self, random: &mut Rng) {
        self.wait_until_idle();
        assert!(self.observers.iter().all(|observer| observer.connection.phase() == Phase::Open));
        let body = random.u64(..);
        let frame = format!("SEND\ndestination:bystander\npersistent:true\n\n{body}\0");
        self.control_client.write(frame.as_bytes());
        self.harness.complete_pending_io().unwrap();
        let received = String::from_utf8(self.control_client.read()).unwrap();
        assert!(
            received.ends_with(&format!("\n\n{body}\0\n")),
            "the control client received {received:?}"
        );
        assert_eq!(received.matches("MESSAGE").count(), 1);
    }

    /// Disconnects all clients, and checks that only their declarations remain.
    pub fn finish(self) {
        let Self { harness, clients, observers, control_client, wake_flags } = self;
        drop((clients, observers, control_client));
        harness.complete_pending_io().unwrap();
        let admin = harness.broker.admin();
        assert_eq!(admin.connections(None).unwrap().len(), 0);
        for queue in admin.queues(None).unwrap() {
            let (name, stats) = (queue.name(), queue.figures());
            assert_eq!((stats.consumers, stats.unacked, queue.owner()), (0, 0, None), "{name}");
        }
        let report =
            Broker::check(Arc::new(harness.disk.fork()), harness::build_settings()).unwrap();
        assert_eq!((report.corruptions, report.losses), (Vec::new(), Vec::new()));

        for (vhost, id) in admin.session_ids(Protocol::Mqtt, None).unwrap() {
            admin.delete_session(Protocol::Mqtt, &vhost, &id).unwrap();
        }
        admin.delete_vhost(DEFAULT_VHOST).unwrap();
        harness.advance(100_000);
        harness.complete_pending_io().unwrap();
        assert_eq!(admin.node().unwrap().cached_bytes, 0);
        assert!(
            wake_flags.iter().all(|wake_flag| wake_flag.strong_count() == 0),
            "a connection's waker has leaked"
        );
        harness.broker.close().unwrap();
    }
}

fn fuzz_valid(factory: ClientFactory) {
    fuzz(15, |random| FuzzCase::run(random, factory, false, STEPS).finish());
}

fn fuzz_garbled(factory: ClientFactory) {
    fuzz(10, |random| FuzzCase::run(random, factory, true, 2 * STEPS).finish());
}

#[test]
fn valid_amqp() {
    fuzz_valid(amqp::create_client);
}

#[test]
fn valid_mqtt() {
    fuzz_valid(mqtt::create_client);
}

#[test]
fn valid_stomp() {
    fuzz_valid(stomp::create_client);
}

#[test]
fn valid_frames_of_all_protocols() {
    fuzz_valid(create_any_client);
}

#[test]
fn garbled_amqp() {
    fuzz_garbled(amqp::create_client);
}

#[test]
fn garbled_mqtt_3_1() {
    fuzz_garbled(|_| mqtt::create_client_with_level(3));
}

#[test]
fn garbled_mqtt_3_1_1() {
    fuzz_garbled(|_| mqtt::create_client_with_level(4));
}

#[test]
fn garbled_mqtt_5() {
    fuzz_garbled(|_| mqtt::create_client_with_level(5));
}

#[test]
fn garbled_stomp() {
    fuzz_garbled(stomp::create_client);
}

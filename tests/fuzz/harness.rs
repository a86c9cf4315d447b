//! An in-memory broker, and connections that are polled as the server polls them: a connection
//! without new input is polled only if it has been woken.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::task::Wake;

use bytes::Buf;
use trivium::Config;
use trivium::broker::adapter::{Adapter, CloseReason, Output, Peer, Phase};
use trivium::broker::store::disk::SimulatedDisk;
use trivium::broker::{Broker, Clock, Protocol, Settings, store};
use trivium::mqtt::Mqtt;
use trivium_amqp::Amqp;
use trivium_mutate::{Rng, pick};
use trivium_stomp::Stomp;

/// The client's side of a connection.
pub trait FuzzClient {
    fn protocol(&self) -> Protocol;

    /// Generates the next frames, starting with the handshake. They are well formed, but often
    /// semantically invalid.
    fn generate_frames(&mut self, random: &mut Rng) -> Vec<u8>;

    /// Handles complete `frames` from the broker, or describes how they are malformed.
    fn handle_frames(&mut self, frames: &[u8]) -> Result<(), String>;
}

/// Sizes so small that a few dozen messages fill pages, segments and the cache.
pub fn build_settings() -> Settings {
    Settings {
        cache_bytes: 64 << 10,
        page_entries: 4,
        memory_limit_bytes: Some(u64::MAX),
        disk_free_limit_bytes: Some(1 << 20),
        store: store::Options { segment_bytes: 16 << 10, garbage_allowance_bytes: 4 << 10 },
        clock: Clock::Manual(Arc::new(AtomicU64::new(1 << 40))),
        ..Config::on_free_ports("").settings
    }
}

pub struct FuzzHarness {
    pub broker: Broker,
    pub disk: SimulatedDisk,
    amqp: Amqp,
    mqtt: Mqtt,
    stomp: Stomp,
}

impl FuzzHarness {
    pub fn new() -> Self {
        let disk = SimulatedDisk::new(0);
        Self::from_broker(Broker::open(Arc::new(disk.clone()), build_settings()).unwrap(), disk)
    }

    pub fn from_broker(broker: Broker, disk: SimulatedDisk) -> Self {
        let (amqp, mqtt) = (Amqp::new(broker.clone()), Mqtt::new(broker.clone()));
        Self { amqp, mqtt, stomp: Stomp::new(broker.clone(), &[]), broker, disk }
    }

    pub fn connect(&self, protocol: Protocol) -> Connection {
        let wake_flag = Arc::new(WakeFlag::default());
        let peer = Peer::in_process(wake_flag.clone().into());
        let adapter: Box<dyn Adapter> = match protocol {
            Protocol::Amqp => Box::new(self.amqp.accept(peer)),
            Protocol::Mqtt => Box::new(self.mqtt.accept(peer)),
            _ => Box::new(self.stomp.accept(peer)),
        };
        Connection { adapter, wake_flag, input: Vec::new(), output: Output::default() }
    }

    /// Runs one random background task.
    pub fn run_random_background_task(&self, random: &mut Rng) {
        match random.u8(..40) {
            0 => drop(self.broker.checkpoint().unwrap()),
            1..4 => self.set_alarm(random.u8(..4) == 0),
            4..12 => self.advance(pick(random, &[1, 1, 10, 200, 1001, 5001, 70_000])),
            12..20 => drop(self.broker.run_load().unwrap()),
            _ => self.broker.commit().unwrap(),
        }
    }

    pub fn set_alarm(&self, is_on: bool) {
        self.disk.set_free_bytes(if is_on { 1 << 19 } else { 1 << 40 });
        self.broker.poll_disk_alarm();
        // The alarm stays set until the next disk check, and no write fails meanwhile.
        self.disk.set_free_bytes(1 << 40);
    }

    pub fn advance(&self, ms: u64) {
        let Clock::Manual(now) = &self.broker.settings().clock else { unreachable!() };
        now.fetch_add(ms, Relaxed);
        self.broker.run_timers();
    }

    /// Runs all pending timers, loads and syncs.
    pub fn complete_pending_io(&self) -> store::Result<()> {
        self.broker.run_timers();
        while self.broker.run_load()? {
            self.broker.run_timers();
        }
        self.broker.commit()
    }
}

#[derive(Default)]
pub struct WakeFlag(AtomicBool);

impl Wake for WakeFlag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Relaxed);
    }
}

pub struct Connection {
    adapter: Box<dyn Adapter>,
    pub wake_flag: Arc<WakeFlag>,
    input: Vec<u8>,
    output: Output,
}

impl Connection {
    pub fn phase(&self) -> Phase {
        self.adapter.phase()
    }

    pub fn write(&mut self, bytes: &[u8]) {
        self.input.extend_from_slice(bytes);
        if !self.phase().is_paused() {
            self.poll_once();
        }
    }

    pub fn close(&mut self, reason: CloseReason) {
        if !matches!(self.phase(), Phase::Closing | Phase::Lingering | Phase::Closed) {
            self.adapter.close(reason, &mut self.output);
        }
    }

    /// Polls the adapter if it has been woken, and returns all its output.
    pub fn read(&mut self) -> Vec<u8> {
        if self.wake_flag.0.swap(false, Relaxed) {
            self.poll_once();
        }
        if self.output.is_full() {
            self.wake_flag.wake_by_ref();
        }
        self.output.copy_to_bytes(self.output.len()).into()
    }

    pub fn is_woken(&self) -> bool {
        self.wake_flag.0.load(Relaxed)
    }

    fn poll_once(&mut self) {
        if self.phase() != Phase::Closed {
            let consumed = self.adapter.receive(&self.input, &mut self.output);
            self.input.drain(..consumed);
            self.adapter.send(&mut self.output);
        }
    }
}

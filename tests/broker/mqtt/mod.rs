//! MQTT tests: rumqttc for 3.1.1, individual packets for 5.0, and raw bytes for invalid input.

mod connecting;
mod cross_protocol;
mod exactly_once;
mod retained;
mod sessions;
mod shared;
mod topics;
mod v3;
mod version5;
mod violations;
mod websocket;
mod wills;

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use trivium::broker::Clock;

use crate::harness::TestBroker;

/// Starts a broker whose clock moves only through [`advance_seconds`].
async fn start_with_fixed_clock() -> TestBroker {
    let clock = Clock::Manual(Arc::new(AtomicU64::new(1_800_000_000_000)));
    TestBroker::start_with(|config| config.settings.clock = clock).await
}

/// Advances the clock by `seconds` plus 1 ms, and runs the timers that are due.
fn advance_seconds(broker: &TestBroker, seconds: u32) {
    let broker = broker.server.broker();
    let Clock::Manual(now) = &broker.settings().clock else {
        panic!("advance_seconds requires a manual clock")
    };
    now.fetch_add(u64::from(seconds) * 1000 + 1, Relaxed);
    broker.run_timers();
}

//! An MQTT client that measures the broker's responsiveness while a scenario loads it.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use hdrhistogram::Histogram;

use super::args::BrokerArgs;
use super::client::mqtt;
use super::scenario::Protocol;
use super::traffic::LATENCY_DIGITS;
use super::transport::Transport;

/// The time from one PINGREQ to the next, unless the PINGRESP takes longer.
const PING_INTERVAL: Duration = Duration::from_millis(2);

/// A thread that sends PINGREQ on its own connection, until this is stopped or dropped.
pub struct Bystander {
    stop_sender: Sender<()>,
    result_receiver: Receiver<Result<Histogram<u64>>>,
}

impl Bystander {
    /// Connects, and then starts the thread.
    pub fn start(broker: &BrokerArgs) -> Result<Self> {
        let connection = mqtt::connect(broker, Protocol::Mqtt).context("--bystander")?;
        let (stop_sender, stop_receiver) = mpsc::channel();
        let (result_sender, result_receiver) = mpsc::channel();
        thread::spawn(move || result_sender.send(ping_until_stopped(connection, &stop_receiver)));
        Ok(Self { stop_sender, result_receiver })
    }

    /// Waits for the outstanding PINGRESP, and returns the round-trip times in nanoseconds.
    pub fn stop(&self) -> Result<Histogram<u64>> {
        // The send fails only if the thread has already exited, and its result gives the reason.
        self.stop_sender.send(()).ok();
        self.result_receiver.recv()?.context("--bystander")
    }
}

fn ping_until_stopped(
    mut connection: Transport,
    stop_receiver: &Receiver<()>,
) -> Result<Histogram<u64>> {
    let mut round_trips_ns = Histogram::new(LATENCY_DIGITS)?;
    loop {
        let started = Instant::now();
        mqtt::ping(&mut connection)?;
        let round_trip = started.elapsed();
        round_trips_ns.record(round_trip.as_nanos() as u64)?;
        let idle_time = PING_INTERVAL.saturating_sub(round_trip);
        if stop_receiver.recv_timeout(idle_time) != Err(RecvTimeoutError::Timeout) {
            return mqtt::disconnect(&mut connection).map(|()| round_trips_ns);
        }
    }
}

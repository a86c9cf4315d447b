//! The drivers for many MQTT devices with stored sessions.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use mqttbytes::QoS::AtLeastOnce;

use super::ScenarioRun;
use super::flow::measure_publishing;
use super::route::Route;
use crate::client::mqtt;
use crate::meter::Measurement;
use crate::scenario::{Flow, Protocol};
use crate::transport::Transport;

/// How many devices are connected at once when the scenario does not need all of them: enough to
/// share the broker's syncs, and within any limit on open files.
const DEVICES_PER_BATCH: u64 = 500;

/// Times connecting and then reconnecting `count` devices, from the first connection to the last
/// SUBACK.
pub fn run_reconnect(run: &ScenarioRun, count: u64) -> Result<Vec<Measurement>> {
    let measure_connect = |phase, session| {
        let meter = run.start_phase(phase, count)?;
        let mut devices = connect_devices(run, 0..count, session)?;
        subscribe_devices(&mut devices, |index| run.topology.build_name(index))?;
        meter.stop(count)
    };
    let measurements = vec![
        measure_connect("connect", SessionMode::New)?,
        measure_connect("reconnect", SessionMode::Resumed)?,
    ];
    remove_sessions(run, count).map(|_| measurements)
}

/// Times `broadcast_count` publishes to `count` offline sessions, until their PUBACKs. The first is
/// a separate phase, so that the memory after it can be compared with the memory after the last.
pub fn run_offline(
    run: &mut ScenarioRun,
    flow: &Flow,
    count: u64,
    broadcast_count: u64,
) -> Result<Vec<Measurement>> {
    let route = Route::declare(&mut run.topology, flow, 0)?;
    let topic = route.address.key.replace('.', "/");
    let create = measure_in_batches(run, "create", count, SessionMode::New, |devices| {
        subscribe_devices(devices, |_| topic.clone())
    })?;

    let broadcast = measure_publishing(run, &route, "broadcast", 1, count)?;
    let mut measurements = vec![create.with_memory_each(), broadcast.with_memory_each()];
    if broadcast_count > 1 {
        let repeat = measure_publishing(run, &route, "repeat", broadcast_count - 1, count)?;
        measurements.push(repeat.with_memory_each());
    }

    let resume = measure_in_batches(run, "resume", count, SessionMode::Resumed, |devices| {
        devices.iter_mut().try_for_each(|device| {
            let len = mqtt::wait_for_publish(device)?.payload.len();
            ensure!(len == flow.size, "the broadcast arrived as {len} bytes");
            Ok(())
        })
    })?;
    measurements.extend([resume, remove_sessions(run, count)?]);
    Ok(measurements)
}

#[derive(Clone, Copy, PartialEq)]
enum SessionMode {
    Clean,
    New,
    /// The broker must report the session as present.
    Resumed,
}

/// Connects the devices with these `numbers`, sending every CONNECT before reading any CONNACK.
fn connect_devices(
    run: &ScenarioRun,
    numbers: Range<u64>,
    session: SessionMode,
) -> Result<Vec<Transport>> {
    let broker = &run.args.broker;
    let connect_device = |number| {
        run.progress.advance(1)?;
        let connection = Transport::connect(broker, Protocol::Mqtt);
        let connection = connection.with_context(|| {
            format!("device {number} at {}", broker.get_address(Protocol::Mqtt))
        })?;
        mqtt::send_connect(
            connection,
            broker,
            &run.topology.build_name(number),
            session == SessionMode::Clean,
        )
    };
    let mut devices = numbers.map(connect_device).collect::<Result<Vec<_>>>()?;
    for device in &mut devices {
        let is_session_present = mqtt::wait_for_connack(device)?;
        ensure!(is_session_present || session != SessionMode::Resumed, "a session was lost");
    }
    Ok(devices)
}

fn subscribe_devices(devices: &mut [Transport], filter: impl Fn(usize) -> String) -> Result<()> {
    for (index, device) in devices.iter_mut().enumerate() {
        mqtt::subscribe(device, &filter(index), AtLeastOnce)?;
    }
    devices.iter_mut().try_for_each(|device| mqtt::wait_for_suback(device, AtLeastOnce))
}

/// Removes the stored sessions by replacing each with a clean session, which ends with its
/// connection.
fn remove_sessions(run: &ScenarioRun, count: u64) -> Result<Measurement> {
    measure_in_batches(run, "remove", count, SessionMode::Clean, |_| Ok(()))
}

/// Measures a phase in which each batch of devices connects, runs `work` and disconnects.
fn measure_in_batches(
    run: &ScenarioRun,
    phase: &'static str,
    count: u64,
    session: SessionMode,
    work: impl Fn(&mut [Transport]) -> Result<()>,
) -> Result<Measurement> {
    let meter = run.start_phase(phase, count)?;
    for first in (0..count).step_by(DEVICES_PER_BATCH as usize) {
        let mut devices =
            connect_devices(run, first..count.min(first + DEVICES_PER_BATCH), session)?;
        work(&mut devices)?;
        devices.iter_mut().try_for_each(mqtt::disconnect)?;
    }
    meter.stop(count)
}

//! The driver that subscribes to filters among many retained MQTT messages.

use anyhow::{Result, ensure};
use mqttbytes::QoS::AtMostOnce;

use super::ScenarioRun;
use crate::client::mqtt;
use crate::meter::Measurement;
use crate::scenario::Protocol;
use crate::transport::Transport;

/// The number of topics per device, and so of matches per lookup.
const TOPICS_PER_DEVICE: u64 = 10;

const LOOKUP_COUNT: u64 = 1_000;

/// Has three levels like the retained topics, and differs from them only in the last.
const SCAN_FILTER: &str = "+/+/none";

const SCAN_CLIENT_COUNT: u64 = 200;

/// How many publishes are sent before waiting for their acknowledgements.
const BATCH_SIZE: u64 = 1_000;

/// Retains `count` messages, calls `measure_subscriptions` with `count`, and clears the messages.
pub fn run(
    run: &ScenarioRun,
    count: u64,
    measure_subscriptions: fn(&ScenarioRun, u64) -> Result<Measurement>,
) -> Result<Vec<Measurement>> {
    let mut connection = mqtt::connect(&run.args.broker, Protocol::Mqtt)?;
    let retain = publish_retained(run, &mut connection, "retain", count, &[b'.'; 16])?;
    let subscriptions = measure_subscriptions(run, count);
    let clear = publish_retained(run, &mut connection, "clear", count, &[])?;
    mqtt::disconnect(&mut connection)?;
    Ok(vec![retain.with_memory_each(), subscriptions?, clear])
}

fn publish_retained(
    run: &ScenarioRun,
    connection: &mut Transport,
    phase: &'static str,
    count: u64,
    body: &[u8],
) -> Result<Measurement> {
    let meter = run.start_phase(phase, count)?;
    let message = |number: u64| {
        let device = format_device_topic(run, number / TOPICS_PER_DEVICE);
        (format!("{device}/{}", number % TOPICS_PER_DEVICE), body.to_vec())
    };
    for first in (0..count).step_by(BATCH_SIZE as usize) {
        mqtt::publish_all(connection, (first..count.min(first + BATCH_SIZE)).map(message), true)?;
        run.progress.set_position(first)?;
    }
    meter.stop(count)
}

/// If a lookup's cost depends only on its matches, its rate is independent of `count`.
pub fn measure_lookups(run: &ScenarioRun, count: u64) -> Result<Measurement> {
    let device_count = count / TOPICS_PER_DEVICE;
    ensure!(device_count > 0, "--count must be at least {TOPICS_PER_DEVICE}, but is {count}");
    let mut connection = mqtt::connect(&run.args.broker, Protocol::Mqtt)?;
    let meter = run.start_phase("look up", LOOKUP_COUNT)?;
    for _ in 0..LOOKUP_COUNT {
        let prefix = format_device_topic(run, fastrand::u64(..device_count)) + "/";
        mqtt::subscribe(&mut connection, &format!("{prefix}+"), AtMostOnce)?;
        mqtt::wait_for_suback(&mut connection, AtMostOnce)?;
        for _ in 0..TOPICS_PER_DEVICE {
            let topic = mqtt::wait_for_publish(&mut connection)?.topic;
            ensure!(topic.starts_with(&prefix), "{topic} arrived for {prefix}+");
        }
        run.progress.advance(1)?;
    }
    let measurement = meter.stop(LOOKUP_COUNT)?;
    mqtt::disconnect(&mut connection).map(|()| measurement)
}

/// Subscribes all clients to [`SCAN_FILTER`] at once. A broker may send SUBACK before it scans, so
/// the measurement ends when each client also has a PINGRESP.
pub fn measure_scans(run: &ScenarioRun) -> Result<Measurement> {
    let connect = |_| mqtt::connect(&run.args.broker, Protocol::Mqtt);
    let mut clients = (0..SCAN_CLIENT_COUNT).map(connect).collect::<Result<Vec<_>>>()?;
    let meter = run.start_phase("scan", SCAN_CLIENT_COUNT)?;
    for client in &mut clients {
        mqtt::subscribe(client, SCAN_FILTER, AtMostOnce)?;
    }
    for client in &mut clients {
        mqtt::wait_for_suback(client, AtMostOnce)?;
        mqtt::send_pingreq(client)?;
        run.progress.advance(1)?;
    }
    clients.iter_mut().try_for_each(mqtt::wait_for_pingresp)?;
    let measurement = meter.stop(SCAN_CLIENT_COUNT)?;
    clients.iter_mut().try_for_each(mqtt::disconnect).map(|()| measurement)
}

fn format_device_topic(run: &ScenarioRun, number: u64) -> String {
    run.topology.build_name(number).replace('.', "/")
}

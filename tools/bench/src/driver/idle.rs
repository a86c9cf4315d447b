//! The driver that measures the broker's memory per idle connection.

use anyhow::{Context, Result};

use super::ScenarioRun;
use crate::catalog;
use crate::client::{Address, Client, mqtt};
use crate::meter::Measurement;
use crate::scenario::{Flow, Protocol};

/// Connects devices one after another, each subscribing to a topic of its own.
pub fn run(run: &ScenarioRun, protocol: Protocol, count: u64) -> Result<Vec<Measurement>> {
    let flow = Flow { to: protocol, ..catalog::MQTT };
    let meter = run.start_phase("connect", count)?;
    let mut devices = Vec::new();
    for index in 0..count {
        let address =
            Address { exchange: "amq.topic".to_owned(), key: run.topology.build_name(index) };
        let device = Client::connect_consumer(&run.args.broker, &flow, &address, "");
        devices.push(device.with_context(|| format!("device {} of {count}", index + 1))?);
        run.progress.advance(1)?;
    }
    let mut measurement = meter.stop(count)?;

    // Some brokers release a connection's buffers only after it has been idle for a while.
    run.progress.sleep("idle", run.args.duration)?;
    meter.record_memory(&mut measurement)?;

    // Check that every connection is still open: dropped ones would understate the memory use.
    run.progress.begin_phase("check", count);
    for mut device in devices {
        // MQTT's DISCONNECT has no response, so a ping is needed to detect a closed connection.
        if protocol == Protocol::Mqtt {
            mqtt::ping(&mut device.connection)
                .context("the broker closed an idle MQTT connection")?;
        }
        device
            .session
            .close(&mut device.connection)
            .context("the broker closed an idle connection")?;
        run.progress.advance(1)?;
    }
    Ok(vec![measurement.with_memory_each()])
}

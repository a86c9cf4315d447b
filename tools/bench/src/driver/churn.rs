//! The driver for connection churn.

use anyhow::Result;

use super::ScenarioRun;
use crate::catalog;
use crate::client::{Address, Client, amqp};
use crate::meter::Measurement;
use crate::scenario::{Flow, Protocol};

/// Connects and disconnects `count` clients, each with its own queue, which is deleted on
/// disconnect.
pub fn run(run: &ScenarioRun, protocol: Protocol, count: u64) -> Result<Vec<Measurement>> {
    let (broker, flow) = (&run.args.broker, Flow { to: protocol, ..catalog::MQTT });
    let meter = run.start_phase("visit", count)?;
    for index in 0..count {
        let address =
            Address { exchange: "amq.topic".to_owned(), key: run.topology.build_name(index) };
        let mut client = match protocol {
            Protocol::Amqp => amqp::connect_exclusive_consumer(broker, &flow, &address)?,
            _ => Client::connect_consumer(broker, &flow, &address, "")?,
        };
        client.session.close(&mut client.connection)?;
        run.progress.advance(1)?;
    }
    Ok(vec![meter.stop(count)?])
}

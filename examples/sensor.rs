//! A sensor with a will and retained state, feeding an AMQP worker.
//!
//! The sensor keeps its state in a retained message, and leaves a will that replaces it. So when
//! its power fails, the worker is notified, and a display that connects later gets the state.
//!
//! ```sh
//! cargo run --example sensor
//! ```

use std::net::SocketAddr;

use anyhow::{Context, Result};
use futures_util::StreamExt;
use lapin::options::QueueDeclareOptions;
use rumqttc::QoS::AtLeastOnce;
use rumqttc::{AsyncClient, Event, Incoming, LastWill, MqttOptions};
use trivium::{Config, Listener, Server};

const STATE: &str = "tanks/7/state";
const LEVEL: &str = "tanks/7/level";

#[tokio::main]
async fn main() -> Result<()> {
    let data_dir = tempfile::tempdir()?;
    let server = Server::start(Config::on_free_ports(data_dir.path())).await?;
    let (connection, mut jobs) = start_worker(server.address(Listener::Amqp)).await?;

    let mut options = build_options("tank-7", server.address(Listener::Mqtt));
    options.set_last_will(LastWill::new(STATE, "offline", AtLeastOnce, true));
    let (sensor, mut event_loop) = AsyncClient::new(options, 1);
    for (topic, value) in [(STATE, "online"), (LEVEL, "82 %"), (LEVEL, "79 %")] {
        sensor.publish(topic, AtLeastOnce, topic == STATE, value).await?;
        while !matches!(event_loop.poll().await?, Event::Incoming(Incoming::PubAck(_))) {}
        process_job(&mut jobs).await?;
    }
    show_state(server.address(Listener::Mqtt)).await?;

    println!("the sensor loses power");
    drop(event_loop);
    process_job(&mut jobs).await?;
    show_state(server.address(Listener::Mqtt)).await?;

    connection.close(200, "OK".into()).await?;
    server.stop().await
}

fn build_options(client_id: &str, broker: SocketAddr) -> MqttOptions {
    MqttOptions::new(client_id, broker.ip().to_string(), broker.port())
}

/// Consumes from a durable queue that is bound to all tank topics.
async fn start_worker(broker: SocketAddr) -> Result<(lapin::Connection, lapin::Consumer)> {
    let uri = format!("amqp://{broker}");
    let connection = lapin::Connection::connect(&uri, Default::default()).await?;
    let channel = connection.create_channel().await?;
    let (queue, no_arguments) = (|| "tanks".into(), Default::default);
    channel.queue_declare(queue(), QueueDeclareOptions::durable(), no_arguments()).await?;
    channel
        .queue_bind(
            queue(),
            "amq.topic".into(),
            "tanks.#".into(),
            Default::default(),
            no_arguments(),
        )
        .await?;
    let jobs =
        channel.basic_consume(queue(), "".into(), Default::default(), no_arguments()).await?;
    Ok((connection, jobs))
}

async fn process_job(jobs: &mut lapin::Consumer) -> Result<()> {
    let job = jobs.next().await.context("the worker was cancelled")??;
    println!("the AMQP worker gets  {}  {}", job.routing_key, String::from_utf8_lossy(&job.data));
    job.ack(Default::default()).await?;
    Ok(())
}

/// Connects a new display, which receives the retained state.
async fn show_state(broker: SocketAddr) -> Result<()> {
    let (display, mut event_loop) = AsyncClient::new(build_options("display", broker), 1);
    display.subscribe("tanks/+/state", AtLeastOnce).await?;
    loop {
        if let Event::Incoming(Incoming::Publish(state)) = event_loop.poll().await? {
            let value = String::from_utf8_lossy(&state.payload);
            println!("a new display finds   {}  {value}", state.topic);
            return Ok(());
        }
    }
}

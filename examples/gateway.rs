//! One broker, three protocols: a thermometer publishes over MQTT, and each reading reaches both an
//! AMQP worker and a STOMP dashboard. The topic `greenhouse/north/temperature` is the routing key
//! `greenhouse.north.temperature` on `amq.topic`, and nothing has to be set up for that.
//!
//! ```sh
//! cargo run --example gateway
//! ```

use std::net::SocketAddr;

use anyhow::{Context, Result, ensure};
use futures_util::StreamExt;
use lapin::options::QueueDeclareOptions;
use rumqttc::{AsyncClient, Event, Incoming, MqttOptions, QoS};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use trivium::{Config, Listener, Server};

const READINGS: [(&str, &str); 3] =
    [("north", "21.5 °C"), ("south", "24.0 °C"), ("north", "21.7 °C")];

#[tokio::main]
async fn main() -> Result<()> {
    let data_dir = tempfile::tempdir()?;
    let server = Server::start(Config::on_free_ports(data_dir.path())).await?;

    let mut worker = Worker::start(server.address(Listener::Amqp)).await?;
    let mut dashboard = Dashboard::start(server.address(Listener::Stomp)).await?;
    let mut thermometer = Thermometer::new(server.address(Listener::Mqtt));
    for (bed, reading) in READINGS {
        thermometer.publish_reading(bed, reading).await?;
        worker.process_reading().await?;
        dashboard.show_reading().await?;
        println!();
    }

    drop((thermometer, dashboard));
    worker.connection.close(200, "OK".into()).await?;
    server.stop().await
}

fn print_row(label: &str, address: &str, reading: &str) {
    println!("{label:<26}{address:<38}{reading}");
}

struct Thermometer {
    client: AsyncClient,
    events: rumqttc::EventLoop,
}

impl Thermometer {
    fn new(broker: SocketAddr) -> Self {
        let options = MqttOptions::new("thermometer", broker.ip().to_string(), broker.port());
        let (client, events) = AsyncClient::new(options, 1);
        Self { client, events }
    }

    /// The PUBACK comes once the worker's queue has the reading on disk.
    async fn publish_reading(&mut self, bed: &str, reading: &str) -> Result<()> {
        let topic = format!("greenhouse/{bed}/temperature");
        self.client.publish(&topic, QoS::AtLeastOnce, false, reading).await?;
        while !matches!(self.events.poll().await?, Event::Incoming(Incoming::PubAck(_))) {}
        print_row("MQTT thermometer sends", &topic, reading);
        Ok(())
    }
}

struct Worker {
    connection: lapin::Connection,
    readings: lapin::Consumer,
}

impl Worker {
    async fn start(broker: SocketAddr) -> Result<Self> {
        let uri = format!("amqp://guest:guest@{broker}/%2f");
        let connection = lapin::Connection::connect(&uri, Default::default()).await?;
        let channel = connection.create_channel().await?;
        let (queue, exchange, pattern) = ("readings", "amq.topic", "greenhouse.#");
        channel
            .queue_declare(queue.into(), QueueDeclareOptions::durable(), Default::default())
            .await?;
        channel
            .queue_bind(
                queue.into(),
                exchange.into(),
                pattern.into(),
                Default::default(),
                Default::default(),
            )
            .await?;
        let readings = channel
            .basic_consume(queue.into(), "".into(), Default::default(), Default::default())
            .await?;
        Ok(Self { connection, readings })
    }

    async fn process_reading(&mut self) -> Result<()> {
        let delivery = self.readings.next().await.context("the consumer was cancelled")??;
        print_row(
            "AMQP worker gets",
            delivery.routing_key.as_str(),
            str::from_utf8(&delivery.data)?,
        );
        delivery.ack(Default::default()).await?;
        Ok(())
    }
}

/// A minimal STOMP client; the protocol is simple enough to need no library.
struct Dashboard(BufReader<TcpStream>);

impl Dashboard {
    async fn start(broker: SocketAddr) -> Result<Self> {
        let mut dashboard = Self(BufReader::new(TcpStream::connect(broker).await?));
        dashboard.0.write_all(b"CONNECT\naccept-version:1.2\nhost:localhost\n\n\0").await?;
        dashboard.expect_frame("CONNECTED").await?;
        let subscribe =
            "SUBSCRIBE\nid:1\ndestination:/topic/greenhouse.*.temperature\nreceipt:1\n\n\0";
        dashboard.0.write_all(subscribe.as_bytes()).await?;
        dashboard.expect_frame("RECEIPT").await?;
        Ok(dashboard)
    }

    async fn show_reading(&mut self) -> Result<()> {
        let frame = self.expect_frame("MESSAGE").await?;
        let (head, body) = frame.split_once("\n\n").context("the frame has no body")?;
        let destination = head.lines().find_map(|line| line.strip_prefix("destination:"));
        print_row(
            "STOMP dashboard gets",
            destination.context("the frame has no destination")?,
            body,
        );
        Ok(())
    }

    async fn expect_frame(&mut self, command: &str) -> Result<String> {
        let mut frame = Vec::new();
        self.0.read_until(0, &mut frame).await?;
        let frame = str::from_utf8(&frame)?.trim_matches(['\n', '\0']);
        ensure!(frame.starts_with(command), "expected {command}, got {frame:?}");
        Ok(frame.to_owned())
    }
}

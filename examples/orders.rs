//! A shop that cancels the orders that are not paid in time.
//!
//! With each order it publishes a reminder to itself, which a delayed exchange holds until the time
//! to pay is up. The reminder is on disk once it is confirmed, so the shop needs no timer of its own
//! and can be restarted meanwhile, as can the broker.
//!
//! ```sh
//! cargo run --example orders
//! ```

use std::collections::HashSet;

use anyhow::{Context, Result, ensure};
use futures_util::StreamExt;
use lapin::options::{ExchangeDeclareOptions, QueueDeclareOptions};
use lapin::types::{AMQPValue, FieldTable};
use lapin::{BasicProperties, Channel, Connection, ExchangeKind};
use trivium::{Config, Listener, Server};

const EXCHANGE: &str = "later";
const OVERDUE: &str = "overdue";
const ORDERS: [&str; 3] = ["teapot", "kettle", "cosy"];

/// A real shop would allow half an hour, or a fortnight.
const TIME_TO_PAY_MS: i64 = 500;

#[tokio::main]
async fn main() -> Result<()> {
    let data_dir = tempfile::tempdir()?;
    let server = Server::start(Config::on_free_ports(data_dir.path())).await?;
    let uri = format!("amqp://{}", server.address(Listener::Amqp));
    let connection = Connection::connect(&uri, Default::default()).await?;
    let channel = connection.create_channel().await?;
    declare_topology(&channel).await?;

    for order in ORDERS {
        schedule_reminder(&channel, order).await?;
        println!("{order}: ordered");
    }
    let paid = HashSet::from(["kettle"]);
    println!("kettle: paid");

    let (options, arguments) = Default::default();
    let mut reminders =
        channel.basic_consume(OVERDUE.into(), "".into(), options, arguments).await?;
    for _ in ORDERS {
        let reminder = reminders.next().await.context("the connection was closed")??;
        let order = str::from_utf8(&reminder.data)?;
        println!(
            "{order}: {}",
            if paid.contains(order) { "on its way" } else { "cancelled, unpaid" }
        );
        reminder.ack(Default::default()).await?;
    }
    connection.close(200, "OK".into()).await?;
    server.stop().await
}

async fn declare_topology(channel: &Channel) -> Result<()> {
    let kind = ExchangeKind::Custom("x-delayed-message".into());
    let options = ExchangeDeclareOptions { durable: true, ..Default::default() };
    let arguments = build_table("x-delayed-type", AMQPValue::LongString("direct".into()));
    channel.exchange_declare(EXCHANGE.into(), kind, options, arguments).await?;
    channel
        .queue_declare(OVERDUE.into(), QueueDeclareOptions::durable(), Default::default())
        .await?;
    let (options, arguments) = Default::default();
    channel.queue_bind(OVERDUE.into(), EXCHANGE.into(), OVERDUE.into(), options, arguments).await?;
    Ok(channel.confirm_select(Default::default()).await?)
}

async fn schedule_reminder(channel: &Channel, order: &str) -> Result<()> {
    let headers = build_table("x-delay", AMQPValue::LongLongInt(TIME_TO_PAY_MS));
    let properties = BasicProperties::default().with_delivery_mode(2).with_headers(headers);
    let publish = channel.basic_publish(
        EXCHANGE.into(),
        OVERDUE.into(),
        Default::default(),
        order.as_bytes(),
        properties,
    );
    ensure!(publish.await?.await?.is_ack(), "the broker rejected the reminder");
    Ok(())
}

fn build_table(name: &str, value: AMQPValue) -> FieldTable {
    let mut table = FieldTable::default();
    table.insert(name.into(), value);
    table
}

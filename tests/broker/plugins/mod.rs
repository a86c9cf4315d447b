//! The bundled exchange types through each protocol, and the broker's handling of plugin failures.

mod dedup_and_hash;
mod delayed;
mod failures;

use lapin::BasicProperties;
use lapin::types::FieldTable;

use crate::harness::amqp::{AmqpClient, persistent_properties};

fn with_headers(headers: FieldTable) -> BasicProperties {
    persistent_properties().with_headers(headers)
}

async fn bind_exchanges(amqp: &AmqpClient, source: &str, target: &str, key: &str) {
    let (options, arguments) = Default::default();
    amqp.exchange_bind(target.into(), source.into(), key.into(), options, arguments).await.unwrap();
}

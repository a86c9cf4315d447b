//! Trivium is a message broker for AMQP 0-9-1, MQTT and STOMP.
//!
//! This library is the `trivium` command ([`cli`]), and a [`Server`] to embed in a program or a test:
//!
//! ```
//! use trivium::{Config, Listener, Server};
//!
//! # #[tokio::main]
//! # async fn main() -> anyhow::Result<()> {
//! let data_dir = tempfile::tempdir()?;
//! let server = Server::start(Config::on_free_ports(data_dir.path())).await?;
//! println!("amqp://{}", server.address(Listener::Amqp));
//! server.stop().await
//! # }
//! ```

pub mod cli;
mod server;

/// The allocator that the `trivium` command uses, for a binary of your own to use too.
pub use mimalloc::MiMalloc as Allocator;
pub use server::{ClientCert, ClusterConfig, Config, Listener, LoginFrom, Server, TlsConfig};
pub use trivium_broker as broker;
pub use trivium_common::Secret;
pub use trivium_mqtt as mqtt;

//! End-to-end tests: each starts a broker, and connects to it over sockets.

mod access;
mod amqp;
mod cluster;
mod coalescing;
mod compatibility;
mod config;
mod crash_recovery;
mod ctl;
mod data_safety;
mod durability;
mod failed_sync;
mod harness;
mod http;
mod limits;
mod mqtt;
mod overload;
mod plugins;
mod regressions;
mod server;
mod stomp;
mod storage;
mod tls;
mod token_keys;
mod unauthenticated;

//! Seeded fuzz tests of the parsers and the adapters, in one thread and with no sockets.
//! `trivium_mutate` says how to run them for longer, and how to repeat a failure.

mod adapters;
mod amqp;
mod data_dir;
mod definitions;
mod generators;
mod harness;
mod mqtt;
mod stomp;
mod tables;

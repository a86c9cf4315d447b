//! Values and pure functions that every other layer uses: messages, ids, time, errors, limits,
//! counters, queue arguments, policies and patterns.

pub(crate) mod arguments;
pub(crate) mod clock;
pub(crate) mod commit_token;
pub(crate) mod counts;
pub(crate) mod discards;
pub(crate) mod error;
pub(crate) mod ids;
pub(crate) mod keyspace;
pub mod limits;
pub(crate) mod message;
pub(crate) mod mqtt_names;
pub(crate) mod output;
pub(crate) mod pattern;
pub(crate) mod peer;
pub(crate) mod policy;
pub(crate) mod protocol;
pub(crate) mod settlement;
pub(crate) mod time_slice;
pub(crate) mod timers;

//! Trivium's model: messages, exchanges and queues, and the API through which protocols use them.
//! This crate knows no wire protocol and does no network I/O.
//!
//! | Audience | Start at |
//! |---|---|
//! | Plugin authors | [`exchange::ExchangeType`], and [`testing::TestExchange`] to test one. They also use [`Message`], [`Table`], [`Value`] and [`Timestamp`] |
//! | Embedders | [`Broker`], [`Settings`], and [`admin::Admin`], whose [`Client`] declares, publishes and consumes. [`Workers`] run the background tasks |
//! | Protocol adapters | [`adapter::Adapter`], which logs in and gets a [`Client`]. Every rule is enforced there, once for all protocols |
//! | The cluster driver | [`cluster::ReplicaHandle`] |

pub mod adapter;
pub mod admin;
mod auth;
mod broker;
mod client;
pub mod cluster;
mod context;
pub mod exchange;
mod model;
mod queue;
mod replication;
pub mod testing;
mod vhost;

pub use auth::AccessSettings;
pub use auth::password::PasswordHash;
pub use auth::permissions::Permission;
pub use auth::token::{TokenKey, TokenKeys, TokenSettings};
pub use auth::user::{Tag, User};
pub use auth::user_record::UserLimits;
pub use auth::users::check_user_name;
pub use broker::Broker;
pub use broker::checkpoint::CheckpointStats;
pub use broker::log_exchange::LogExchange;
pub use broker::login::{Credentials, Login};
pub use broker::recovery::{CheckReport, LostMessages, OpenError};
pub use broker::workers::Workers;
pub use client::Client;
pub use client::confirms::Confirm;
pub use client::consume::{Delivery, GetResponse, Subscribe};
pub use client::publish::Publish;
pub use client::settle::DeliveryTags;
pub use client::topology::{Bind, QueueStatus, Target};
pub use context::alarms::Alarm;
pub use context::connection_info::{ChannelSettings, ClientName, Introduction};
pub use context::protocol_handler::{Address, Session};
pub use context::settings::Settings;
pub use model::clock::{Clock, MonotonicClock, Timestamp};
pub use model::commit_token::CommitToken;
pub use model::counts::Counts;
pub use model::discards::{DiscardCounters, DiscardReason};
pub use model::error::{Error, Result};
pub use model::ids::{ChannelId, DEFAULT_VHOST, SubscriptionId};
pub use model::limits;
pub use model::message::properties::Properties;
pub use model::message::table::{Array, ArrayBuf, Field, Table, TableBuf, Value};
pub use model::message::{Message, Parts};
pub use model::pattern::Pattern;
pub use model::policy::{AppliedPolicies, ApplyTo, Policy, PolicyKind};
pub use model::protocol::Protocol;
pub use model::settlement::{Ack, Outcome};
pub use queue::QueueOptions;
pub use trivium_store as store;
pub use vhost::exchanges::ExchangeOptions;
pub use vhost::options::VhostOptions;

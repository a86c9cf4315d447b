//! The API's route handlers, one module per resource type.

pub mod addresses;
pub mod bindings;
pub mod browsing;
pub mod cluster;
pub mod connections;
pub mod disk_usage;
pub mod exchanges;
pub mod features;
pub mod health;
pub mod held;
pub mod memory;
pub mod messages;
pub mod mqtt;
pub mod nodes;
pub mod overview;
pub mod parameters;
pub mod permissions;
pub mod policies;
pub mod queue_stats;
pub mod queues;
pub mod quorum;
pub mod quotas;
pub mod trace;
pub mod users;
pub mod vhosts;

//! A queue's disk reads: loading pages and bodies, quarantine after a read error, and recovery.

pub(crate) mod load_plan;
pub(crate) mod loader;
pub(crate) mod quarantine;
pub(crate) mod restore;

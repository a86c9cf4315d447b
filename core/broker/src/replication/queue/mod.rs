//! What a replicated queue does as a leader and as a follower.

pub(crate) mod follower;
pub(crate) mod replica;
pub(crate) mod snapshot;

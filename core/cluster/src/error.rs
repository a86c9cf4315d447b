//! The errors that prevent a node from starting as a cluster member.

use std::io;

/// A fatal startup error.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The secret is short enough to guess.
    #[error("the cluster's secret needs at least {} characters", crate::net::SECRET_CHARS_MIN)]
    ShortSecret,
    /// The address for peers cannot be used.
    #[error("cannot listen for peers on {0}: {1}")]
    Listen(String, io::Error),
    /// Joining would discard the contents of the data directory.
    #[error(
        "this node holds data of its own, which joining would discard; use an empty data directory"
    )]
    HasData,
    /// The contact node did not admit this node.
    #[error("cannot join through {0}: {1}")]
    Join(String, String),
    /// The data directory belongs to a node with a different name.
    #[error("the data directory belongs to the node '{0}'")]
    NameMismatch(String),
    /// The store has failed.
    #[error(transparent)]
    Store(#[from] trivium_broker::store::Error),
    /// The cluster metadata in the data directory is missing or invalid.
    #[error("cannot read the cluster metadata in the data directory: {0}")]
    Metadata(#[from] io::Error),
}

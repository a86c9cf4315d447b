//! Errors for rejected operations. A rejection leaves the broker unchanged; the protocol adapter
//! decides its effect on the client.

use serde::{Deserialize, Serialize};

/// The result of a client's operation.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why an operation was rejected. The texts follow RabbitMQ's, which client libraries match on.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
pub enum Error {
    /// The user lacks permission for the operation.
    #[error("{0}")]
    AccessRefused(Box<str>),
    /// The queue or exchange does not exist.
    #[error("{0}")]
    NotFound(Box<str>),
    /// The queue is exclusive to another connection.
    #[error("{0}")]
    ResourceLocked(Box<str>),
    /// The request is invalid, or conflicts with an existing definition.
    #[error("{0}")]
    PreconditionFailed(Box<str>),
    /// The connection must be closed.
    #[error("{0}")]
    NotAllowed(Box<str>),
    /// The encoded properties or table are invalid.
    #[error("{0}")]
    Malformed(Box<str>),
    /// A temporary failure: memory is exhausted, a disk read or write failed, which only the Admin
    /// API waits for, or the cluster was unreachable. The operation may have taken effect, or may
    /// still do so.
    #[error("{0}")]
    Storage(Box<str>),
}

impl From<trivium_store::Error> for Error {
    fn from(error: trivium_store::Error) -> Self {
        Self::Storage(error.to_string().into())
    }
}

/// Creates an [`Error`] of the given kind from a format string.
macro_rules! broker_error {
    ($kind:ident, $($text:tt)+) => {
        $crate::model::error::Error::$kind(format!($($text)+).into())
    };
}

pub(crate) use broker_error;

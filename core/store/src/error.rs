//! Store errors, classified by whether the caller can retry or must stop.

use std::path::{Path, PathBuf};
use std::{fmt, io};

use rustix::io::Errno;

/// The result of a store operation.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a store operation failed. Only a [transient](Error::is_transient) error may be retried.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Another process has locked the data directory.
    #[error("the data directory {0} is in use by another broker")]
    InUse(PathBuf),
    /// The data directory was written by a later release.
    #[error(
        "the data directory {data_dir} has format version {version}, and this release reads \
             up to {}; upgrade Trivium",
        crate::FORMAT_VERSION
    )]
    NewerFormat {
        /// The data directory.
        data_dir: PathBuf,
        /// The directory's format version.
        version: u32,
    },
    /// The stored bytes differ from those that were written.
    #[error("{0}; `trivium store check --repair` keeps all that is readable")]
    Corrupt(Corruption),
    /// A system call failed.
    #[error("cannot use {path}: {cause}")]
    Io {
        /// The file or directory.
        path: PathBuf,
        /// The operating system's error.
        cause: io::Error,
    },
    /// A sync failed. The operating system may have dropped the data and would report a second sync
    /// as successful, so durability can no longer be guaranteed.
    #[error("cannot sync {0}")]
    Sync(String),
}

impl Error {
    /// Whether the cause is a lack of space or of file descriptors, which leaves the store intact.
    pub fn is_transient(&self) -> bool {
        let Self::Io { cause, .. } = self else { return false };
        is_out_of_space(cause)
            || matches!(Errno::from_io_error(cause), Some(Errno::MFILE | Errno::NFILE))
    }

    /// Whether a read found corrupt bytes, or the device could not read them (`EIO`).
    pub fn is_unreadable_data(&self) -> bool {
        match self {
            Self::Io { cause, .. } => Errno::from_io_error(cause) == Some(Errno::IO),
            other => matches!(other, Self::Corrupt(_)),
        }
    }

    pub(crate) fn io(path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Io { path: path.to_owned(), cause }
    }
}

/// Whether `error` reports a full disk or an exceeded quota.
pub(crate) fn is_out_of_space(error: &io::Error) -> bool {
    matches!(Errno::from_io_error(error), Some(Errno::NOSPC | Errno::DQUOT))
}

/// The location of corrupt or missing data.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Corruption {
    /// The affected file, or the data directory if no file can be named.
    pub file: PathBuf,
    /// The offset in `file` at which the corruption begins.
    pub offset: u64,
    /// The kind of corruption.
    pub reason: &'static str,
}

impl Corruption {
    pub(crate) const CHECKSUM: &str = "record checksum mismatch";
    pub(crate) const TRUNCATED: &str = "the file is truncated";
    pub(crate) const MISSING: &str = "the file is missing";
}

impl fmt::Display for Corruption {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} is damaged at offset {}: {}", self.file.display(), self.offset, self.reason)
    }
}

//! The errors that close a connection. The titles, and most of the texts, are RabbitMQ's.

use trivium_broker::Error as BrokerError;
use trivium_broker::adapter::Output;

use crate::frame::{FrameWriter, Version};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The contents of an ERROR frame, boxed to keep a `Result` small on the message path.
#[derive(Debug)]
pub struct Error(Box<ErrorDetails>);

#[derive(Debug)]
struct ErrorDetails {
    title: &'static str,
    detail: String,
    /// The header that identifies the frame or subscription that caused the error.
    extra_header: Option<(&'static str, Vec<u8>)>,
}

/// Makes an [`Error`] from a title and a format string.
macro_rules! error {
    ($title:expr, $($detail:tt)+) => {
        $crate::error::Error::new($title, format!($($detail)+))
    };
}

pub(crate) use error;

impl Error {
    #[cold]
    pub fn new(title: &'static str, detail: String) -> Self {
        Self(Box::new(ErrorDetails { title, detail, extra_header: None }))
    }

    /// Adds the header `name` if `value` is `Some`.
    pub fn with_header(mut self, name: &'static str, value: Option<&[u8]>) -> Self {
        self.0.extra_header = value.map(|value| (name, value.to_vec()));
        self
    }

    pub fn write(&self, version: Version, output: &mut Output) {
        let mut frame = FrameWriter::begin(b"ERROR\n", version, output);
        frame.write_header(b"message", self.0.title.as_bytes());
        frame.write_header(b"content-type", b"text/plain");
        frame.write_header(b"version", Version::SUPPORTED.as_bytes());
        if let Some((name, value)) = &self.0.extra_header {
            frame.write_header(name.as_bytes(), value);
        }
        frame.finish(self.0.detail.as_bytes());
    }
}

impl std::fmt::Display for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}: {:?}", self.0.title, self.0.detail.trim_end())
    }
}

impl From<BrokerError> for Error {
    #[cold]
    fn from(error: BrokerError) -> Self {
        let title = match error {
            BrokerError::AccessRefused(_) => "access_refused",
            BrokerError::NotFound(_) => "not_found",
            BrokerError::ResourceLocked(_) => "resource_locked",
            BrokerError::PreconditionFailed(_) | BrokerError::Malformed(_) => "precondition_failed",
            BrokerError::NotAllowed(_) => "not_allowed",
            BrokerError::Storage(_) => "internal_error",
        };
        error!(title, "{} - {error}", title.to_ascii_uppercase())
    }
}

//! Command errors and exit codes.

use std::process::ExitCode;

use super::output;

pub type Result<T = ()> = std::result::Result<T, CtlError>;

/// The exit codes of `rabbitmqctl`, which are those of `sysexits.h`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ExitStatus {
    /// The reader has closed standard output, as `head` does.
    ClosedPipe = 0,
    Usage = 64,
    BadData = 65,
    NoUser = 67,
    Unavailable = 69,
    Software = 70,
    Timeout = 75,
    NoPermission = 77,
}

impl From<ExitStatus> for ExitCode {
    fn from(exit_status: ExitStatus) -> Self {
        Self::from(exit_status as u8)
    }
}

#[derive(Debug)]
pub struct CtlError {
    pub exit_status: ExitStatus,
    pub message: String,
    /// The HTTP status, if the error is a response from the broker.
    pub http_status: Option<u16>,
}

impl CtlError {
    pub fn new(exit_status: ExitStatus, message: impl Into<String>) -> Self {
        Self { exit_status, message: message.into(), http_status: None }
    }

    pub fn report(self) -> ExitCode {
        if self.exit_status != ExitStatus::ClosedPipe {
            output::print_warning("Error:");
            output::print_warning(&self.message);
        }
        self.exit_status.into()
    }
}

/// Handles a 404 response from the broker.
pub trait NotFoundExt<T>: Sized {
    /// Maps a 404 to `None`.
    fn optional(self) -> Result<Option<T>>;

    /// Maps a 404 to an error with `exit_status` and `message`.
    fn or_not_found(self, exit_status: ExitStatus, message: impl Into<String>) -> Result<T> {
        self.optional()?.ok_or_else(|| CtlError::new(exit_status, message))
    }
}

impl<T> NotFoundExt<T> for Result<T> {
    fn optional(self) -> Result<Option<T>> {
        match self {
            Err(CtlError { http_status: Some(404), .. }) => Ok(None),
            other => other.map(Some),
        }
    }
}

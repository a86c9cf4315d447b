//! AMQP exceptions: a reply code, which determines whether the channel or the connection is closed,
//! and a reply text.

use trivium_broker::Error;

use crate::frame::MethodId;

pub(crate) type Result<T, E = AmqpError> = std::result::Result<T, E>;

/// A reply code, and its name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ReplyCode(pub u16, pub &'static str);

impl ReplyCode {
    pub const NO_ROUTE: Self = Self(312, "NO_ROUTE");
    pub const CONNECTION_FORCED: Self = Self(320, "CONNECTION_FORCED");
    pub const ACCESS_REFUSED: Self = Self(403, "ACCESS_REFUSED");
    pub const NOT_FOUND: Self = Self(404, "NOT_FOUND");
    pub const RESOURCE_LOCKED: Self = Self(405, "RESOURCE_LOCKED");
    pub const PRECONDITION_FAILED: Self = Self(406, "PRECONDITION_FAILED");
    pub const FRAME_ERROR: Self = Self(501, "FRAME_ERROR");
    pub const COMMAND_INVALID: Self = Self(503, "COMMAND_INVALID");
    pub const CHANNEL_ERROR: Self = Self(504, "CHANNEL_ERROR");
    pub const UNEXPECTED_FRAME: Self = Self(505, "UNEXPECTED_FRAME");
    pub const RESOURCE_ERROR: Self = Self(506, "RESOURCE_ERROR");
    pub const NOT_ALLOWED: Self = Self(530, "NOT_ALLOWED");
    pub const NOT_IMPLEMENTED: Self = Self(540, "NOT_IMPLEMENTED");
    pub const INTERNAL_ERROR: Self = Self(541, "INTERNAL_ERROR");

    pub fn with_reason(self, reason: impl std::fmt::Display) -> AmqpError {
        AmqpError(Box::new(ErrorDetails {
            code: self,
            text: format!("{} - {reason}", self.1),
            method: MethodId::NONE,
        }))
    }
}

/// Boxed, so that results on the message path stay small.
#[derive(Debug)]
pub(crate) struct AmqpError(Box<ErrorDetails>);

#[derive(Debug)]
struct ErrorDetails {
    code: ReplyCode,
    text: String,
    method: MethodId,
}

impl AmqpError {
    /// Records the `method` that caused the error, unless one is already recorded.
    pub fn with_method(mut self, method: MethodId) -> Self {
        if self.0.method == MethodId::NONE {
            self.0.method = method;
        }
        self
    }

    pub fn closes_only_channel(&self) -> bool {
        (400..500).contains(&self.0.code.0)
    }

    pub fn code(&self) -> u16 {
        self.0.code.0
    }

    pub fn method(&self) -> MethodId {
        self.0.method
    }

    /// The reply text, with NULs escaped and truncated to the 255 bytes of a short string.
    pub fn text(&self) -> String {
        match self.0.text.replace('\0', "\\0") {
            text if text.len() > 255 => format!("{}...", &text[..text.floor_char_boundary(252)]),
            text => text,
        }
    }
}

impl From<Error> for AmqpError {
    fn from(error: Error) -> Self {
        let code = match error {
            Error::AccessRefused(_) => ReplyCode::ACCESS_REFUSED,
            Error::NotFound(_) => ReplyCode::NOT_FOUND,
            Error::ResourceLocked(_) => ReplyCode::RESOURCE_LOCKED,
            Error::PreconditionFailed(_) => ReplyCode::PRECONDITION_FAILED,
            Error::NotAllowed(_) => ReplyCode::NOT_ALLOWED,
            Error::Malformed(_) => ReplyCode::FRAME_ERROR,
            Error::Storage(_) => ReplyCode::INTERNAL_ERROR,
        };
        code.with_reason(error)
    }
}

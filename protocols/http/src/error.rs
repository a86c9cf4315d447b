//! API errors, in RabbitMQ's JSON format.

use std::fmt;

use axum::http::{HeaderName, StatusCode};
use axum::response::{IntoResponse, Response};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::json;
use trivium_broker::Error;

use crate::context::build_json_response;

pub type Result<T, E = ApiError> = std::result::Result<T, E>;

/// In a 404 whose `reason` is only `Not Found`, names the missing object. It is percent-encoded.
pub const DETAIL_HEADER: HeaderName = HeaderName::from_static("x-trivium-detail");

/// An error response. It displays as its reason.
#[derive(Debug)]
pub struct ApiError {
    status: StatusCode,
    error_code: &'static str,
    reason: String,
    detail: Option<String>,
}

impl ApiError {
    pub(crate) fn new(
        status: StatusCode,
        error_code: &'static str,
        reason: impl fmt::Display,
    ) -> Self {
        Self { status, error_code, reason: reason.to_string(), detail: None }
    }

    pub(crate) fn bad_request(reason: impl fmt::Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "bad_request", reason)
    }

    pub(crate) fn not_found() -> Self {
        Self::new(StatusCode::NOT_FOUND, "Object Not Found", "Not Found")
    }

    pub(crate) fn is_not_found(&self) -> bool {
        self.status == StatusCode::NOT_FOUND
    }

    /// Gives a 404 the reason `Not Found`, which typed clients compare, and keeps its own as the detail.
    pub(crate) fn use_standard_reason(self) -> Self {
        let standard = Self::not_found();
        match self.is_not_found() && self.reason != standard.reason {
            true => Self { detail: Some(self.reason), ..standard },
            false => self,
        }
    }

    /// The request has no valid credentials.
    pub(crate) fn unauthenticated(reason: impl fmt::Display) -> Self {
        Self::new(StatusCode::UNAUTHORIZED, "not_authorized", reason)
    }

    pub(crate) fn unavailable(reason: impl fmt::Display) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, "service_unavailable", reason)
    }

    pub(crate) fn internal(reason: impl fmt::Display) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, "internal_server_error", reason)
    }

    /// Converts the error to a 400 whose reason is prefixed with `part`, the invalid part of the
    /// body.
    pub(crate) fn with_context(self, part: impl fmt::Display) -> Self {
        Self::bad_request(format_args!("{part}: {self}"))
    }
}

/// RabbitMQ responds with 401 where other APIs use 403.
impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        match error {
            Error::AccessRefused(_) | Error::NotAllowed(_) => {
                Self::new(StatusCode::UNAUTHORIZED, "not_authorised", error)
            }
            Error::NotFound(_) => Self { reason: error.to_string(), ..Self::not_found() },
            Error::Storage(_) => Self::unavailable(error),
            _ => Self::bad_request(error),
        }
    }
}

impl fmt::Display for ApiError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.reason)
    }
}

impl std::error::Error for ApiError {}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let body = json!({"error": self.error_code, "reason": self.reason});
        let encode = |detail: String| utf8_percent_encode(&detail, NON_ALPHANUMERIC).to_string();
        let headers = self.detail.map(|detail| [(DETAIL_HEADER, encode(detail))]);
        (headers, build_json_response(self.status, body.to_string())).into_response()
    }
}

//! The client of the broker's HTTP API.

use std::cell::Cell;
use std::fmt::{Display, Write};
use std::io::Read;
use std::time::Duration;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode, utf8_percent_encode};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use trivium_http::{DETAIL_HEADER, MISSING_HEADER};
use ureq::http::{self, Method};
use ureq::tls::TlsConfig;

use super::error::{CtlError, ExitStatus, Result};
use super::escape;
use super::output::print_warning;
use super::target::{DataDirResolver, Endpoint, Target};

/// The timeout of a read request, as for `rabbitmqctl list_queues`. A mutation has no default
/// timeout, since its outcome would then be unknown.
pub const READ_TIMEOUT: Duration = Duration::from_secs(60);

/// Enough for a few lost SYN packets.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// Larger than any error body of the broker. It bounds the read of another server's error page.
const ERROR_BODY_BYTES_MAX: u64 = 1 << 20;

/// All characters except those that RFC 3986 calls unreserved.
pub const RESERVED: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

/// A client of one broker's HTTP API.
pub struct ApiClient {
    agent: ureq::Agent,
    endpoint: Endpoint,
    timeout: Option<Duration>,
    has_warned: Cell<bool>,
}

impl ApiClient {
    pub fn from_target(target: &Target, resolve_data_dir: DataDirResolver) -> Result<Self> {
        let endpoint = target.resolve_endpoint(resolve_data_dir)?;
        let tls = TlsConfig::builder()
            .unversioned_rustls_crypto_provider(trivium_common::crypto::provider())
            .root_certs(target.load_root_certs()?);
        // With no proxy and no redirects, the password or token is sent only to the broker.
        let agent = ureq::Agent::config_builder()
            .proxy(None)
            .max_redirects(0)
            .http_status_as_error(false)
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .tls_config(tls.build());
        Ok(Self {
            agent: agent.build().into(),
            endpoint,
            timeout: target.timeout,
            has_warned: false.into(),
        })
    }

    pub fn request(&self, segments: &[&str]) -> Result<Request<'_>> {
        Ok(Request { api: self, path: build_path(segments)?, reason: None })
    }

    pub fn is_local(&self) -> bool {
        self.endpoint.ctl_file.is_some()
    }

    /// Whether the broker has stopped. A local broker closes its listeners before its data
    /// directory, so `ctl.json` is checked instead of the API.
    pub fn has_stopped(&self) -> bool {
        match &self.endpoint.ctl_file {
            Some(ctl_file) => !ctl_file.is_current(),
            None => {
                let response = self.request(&["whoami"]).and_then(Request::get);
                response.is_err_and(|error| error.exit_status == ExitStatus::Unavailable)
            }
        }
    }

    /// Converts a network or protocol `error` to a [`CtlError`] with a hint.
    pub fn to_transport_error(&self, error: impl Into<ureq::Error>) -> CtlError {
        let url = &self.endpoint.url;
        match error.into() {
            ureq::Error::Timeout(_) => CtlError::new(
                ExitStatus::Timeout,
                format!(
                    "the request to the broker at {url} timed out; raise --timeout to wait longer"
                ),
            ),
            error => {
                let hint = match url.starts_with("https") {
                    true => "Is it running there, and does its certificate need --ca-file?",
                    false => "Is it running there?",
                };
                let text = format!("the request to the broker at {url} failed: {error}. {hint}");
                CtlError::new(ExitStatus::Unavailable, text)
            }
        }
    }

    pub fn parse_json<T: DeserializeOwned>(&self, bytes: &[u8]) -> Result<T> {
        serde_json::from_slice(bytes).map_err(|error| {
            let text = format!(
                "{} returned an invalid response for a broker's HTTP API: {error}",
                self.endpoint.url
            );
            CtlError::new(ExitStatus::Unavailable, text)
        })
    }
}

/// Literal route segments that occur in the position of a name, as in `queues/detailed`. They match
/// only without percent-encoding, so an equal name is sent with its first letter encoded.
const LITERAL_SEGMENTS: [&str; 3] = ["detailed", "without-permissions", "bulk-delete"];

fn build_path(segments: &[&str]) -> Result<String> {
    // Servers skip an empty segment, so a request for one object would apply to all of its type.
    if segments.contains(&"") {
        return Err(CtlError::new(ExitStatus::Usage, "a name cannot be empty"));
    }
    let encoded = segments.iter().map(|name| match LITERAL_SEGMENTS.contains(name) {
        true => format!("/%{:02X}{}", name.as_bytes()[0], &name[1..]),
        false => format!("/{}", utf8_percent_encode(name, RESERVED)),
    });
    Ok(format!("/api{}", encoded.collect::<String>()))
}

/// A request builder. The method that sends it chooses the HTTP method.
pub struct Request<'a> {
    api: &'a ApiClient,
    path: String,
    reason: Option<String>,
}

impl Request<'_> {
    /// Adds a query parameter, if it has a value.
    pub fn query(mut self, name: &str, value: Option<impl Display>) -> Self {
        if let Some(value) = value.map(|value| value.to_string()) {
            let separator = if self.path.contains('?') { '&' } else { '?' };
            let _ =
                write!(self.path, "{separator}{name}={}", utf8_percent_encode(&value, RESERVED));
        }
        self
    }

    /// Requests only the comma-separated `fields`.
    pub fn columns(self, fields: &str) -> Self {
        self.query("columns", Some(fields))
    }

    /// Sets the reason that is sent to a client whose connection this request closes.
    pub fn reason(self, reason: &str) -> Self {
        Self { reason: Some(escape::escape_text(reason).into_owned()), ..self }
    }

    pub fn get(self) -> Result<Value> {
        self.send_json(Method::GET, Vec::new())
    }

    pub fn list(self) -> Result<Vec<Value>> {
        self.api.parse_json(&self.send_bytes(Method::GET, Vec::new())?)
    }

    pub fn put(self, body: Value) -> Result {
        self.send_json(Method::PUT, body.to_string().into()).map(drop)
    }

    pub fn post(self, body: Value) -> Result<Value> {
        self.send_json(Method::POST, body.to_string().into())
    }

    pub fn delete(self) -> Result<Value> {
        self.send_json(Method::DELETE, Vec::new())
    }

    /// Sends the request and parses the response. An empty body yields null.
    pub fn send_json(self, method: Method, body: Vec<u8>) -> Result<Value> {
        let response = self.send_bytes(method, body)?;
        if response.is_empty() { Ok(Value::Null) } else { self.api.parse_json(&response) }
    }

    pub fn send_bytes(&self, method: Method, body: Vec<u8>) -> Result<Vec<u8>> {
        let timeout = self.api.timeout.or((method == Method::GET).then_some(READ_TIMEOUT));
        let mut response = Vec::new();
        let read = self.send(method, body, timeout)?.read_to_end(&mut response);
        read.map(|_| response).map_err(|error| self.api.to_transport_error(error))
    }

    /// Opens a streamed response, which ends only at `--timeout`.
    pub fn stream(self) -> Result<impl Read + use<>> {
        self.send(Method::GET, Vec::new(), self.api.timeout)
    }

    fn send(
        &self,
        method: Method,
        body: Vec<u8>,
        timeout: Option<Duration>,
    ) -> Result<ureq::BodyReader<'static>> {
        let ApiClient { agent, endpoint: Endpoint { url, authorization, .. }, .. } = self.api;
        let mut request = http::Request::builder()
            .method(method)
            .uri(format!("{url}{}", self.path))
            .header("authorization", authorization)
            .header("content-type", "application/json");
        if let Some(reason) = &self.reason {
            request = request.header("x-reason", reason.as_bytes());
        }
        let request = request.body(body).map_err(|error| {
            CtlError::new(ExitStatus::BadData, format!("invalid request: {error}"))
        })?;
        let request = agent.configure_request(request).timeout_global(timeout).build();
        let response = agent.run(request).map_err(|error| self.api.to_transport_error(error))?;
        let missing = response.headers().get(MISSING_HEADER).and_then(|value| value.to_str().ok());
        if let Some(nodes) = missing.filter(|_| !self.api.has_warned.replace(true)) {
            print_warning(format!("Warning: no response from {nodes}, so this may be incomplete"));
        }
        let status = response.status();
        let detail =
            response.headers().get(DETAIL_HEADER).map(|value| percent_decode(value.as_bytes()));
        let detail = detail.map(|detail| detail.decode_utf8_lossy().into_owned());
        let reader = response.into_body().into_reader();
        if status.is_success() {
            return Ok(reader);
        }
        let error_body = match detail {
            Some(detail) => json!({"reason": detail}),
            None => serde_json::from_reader(reader.take(ERROR_BODY_BYTES_MAX)).unwrap_or_default(),
        };
        Err(self.to_status_error(status, &error_body))
    }

    fn to_status_error(&self, status: http::StatusCode, error_body: &Value) -> CtlError {
        let reason = match &error_body["reason"] {
            Value::String(reason) => reason.split_whitespace().collect::<Vec<_>>().join(" "),
            Value::Null => format!("{} responded with {status}", self.api.endpoint.url),
            other => other.to_string(),
        };
        let (exit, text) = match status.as_u16() {
            401 | 403 => (
                ExitStatus::NoPermission,
                format!("{reason}: check the user's password, tags and permissions"),
            ),
            404 if reason != "Not Found" && !error_body.is_null() => (ExitStatus::BadData, reason),
            404 => {
                let path = self.path.split('?').next().unwrap_or_default();
                (
                    ExitStatus::BadData,
                    format!("found nothing at {path}: check the names, and --vhost"),
                )
            }
            412 => (ExitStatus::BadData, reason),
            _ => (ExitStatus::Unavailable, reason),
        };
        CtlError { exit_status: exit, message: text, http_status: Some(status.as_u16()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn name_is_encoded_as_one_path_segment() {
        assert_eq!(
            build_path(&["queues", "/", "a b?é%"]).unwrap(),
            "/api/queues/%2F/a%20b%3F%C3%A9%25"
        );
        assert_eq!(build_path(&["held", "/", "x", ""]).unwrap_err().exit_status, ExitStatus::Usage);
    }
}

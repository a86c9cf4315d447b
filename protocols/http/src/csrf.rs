//! Protection against cross-site request forgery, DNS rebinding and framing.

use axum::http::header::{self, AsHeaderName};
use axum::http::request::Parts;
use axum::http::{HeaderValue, StatusCode};
use axum::response::Response;
use trivium_broker::adapter::Peer;

use crate::error::{ApiError, Result};

const CONTENT_SECURITY_POLICY: &str =
    "default-src 'self'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'";

pub fn get_header(request: &Parts, name: impl AsHeaderName) -> Option<&str> {
    Some(request.headers.get(name)?.to_str().unwrap_or_default())
}

/// Rejects a cross-origin request, to which a browser would add a cached password. Browsers send
/// `Sec-Fetch-Site` only to secure origins, and `Origin` with every state-changing request.
pub fn check_same_origin(request: &Parts) -> Result<()> {
    let is_same_origin =
        match (get_header(request, "sec-fetch-site"), get_header(request, header::ORIGIN)) {
            (Some(site), _) => matches!(site, "same-origin" | "none"),
            (None, Some(origin)) => origin.split_once("://").is_some_and(|(_, authority)| {
                get_header(request, header::HOST)
                    .is_some_and(|host| host.eq_ignore_ascii_case(authority))
            }),
            (None, None) => true,
        };
    if is_same_origin {
        return Ok(());
    }
    let reason = "the API rejects cross-origin requests";
    Err(ApiError::new(StatusCode::FORBIDDEN, "forbidden", reason))
}

/// Returns the origin of the page that may have sent `request`. After DNS rebinding, a page's reads
/// have no `Origin` header, so only `Host` identifies it.
pub fn get_origin(request: &Parts, peer: &Peer) -> Option<Box<str>> {
    let scheme = if peer.is_tls { "https" } else { "http" };
    let origin_from_host =
        || get_header(request, header::HOST).map(|host| format!("{scheme}://{host}").into());
    get_header(request, header::ORIGIN).map(Into::into).or_else(origin_from_host)
}

/// Whether `request` comes from the UI's script. A form or a link cannot set the header.
pub fn is_from_ui(request: &Parts) -> bool {
    get_header(request, "x-requested-with") == Some("trivium")
}

/// Returns the name that a path `segment` encodes. Browsers remove `.` and `..` from a URL in any
/// encoding, so the UI prefixes two more dots to a name that consists only of dots.
pub fn strip_dot_padding<'a>(request: &Parts, segment: &'a str) -> &'a str {
    let is_padded = segment.len() > 2 && segment.bytes().all(|byte| byte == b'.');
    if is_padded && is_from_ui(request) { &segment[2..] } else { segment }
}

/// Adds the security and caching headers that every response has.
pub async fn add_security_headers(mut response: Response) -> Response {
    for (name, value) in [
        (header::CONTENT_SECURITY_POLICY, CONTENT_SECURITY_POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::X_FRAME_OPTIONS, "DENY"),
        (header::REFERRER_POLICY, "same-origin"),
        (header::CACHE_CONTROL, "no-store"),
    ] {
        response.headers_mut().entry(name).or_insert(HeaderValue::from_static(value));
    }
    response
}

//! The HTTP upgrade request that opens a WebSocket, and its response.

use memchr::memmem;
use trivium_broker::adapter::Peer;
use tungstenite::handshake::machine::TryParse;
use tungstenite::handshake::server::{Request, Response, create_response, write_response};
use tungstenite::http::header::{
    CONNECTION, CONTENT_LENGTH, ORIGIN, SEC_WEBSOCKET_PROTOCOL, SEC_WEBSOCKET_VERSION,
};
use tungstenite::http::{HeaderName, HeaderValue, StatusCode};

use super::Endpoint;

/// A browser includes its cookies for the host, for which web servers allow about this size.
const REQUEST_BYTES_MAX: usize = 32 << 10;

const END_OF_REQUEST: &[u8] = b"\r\n\r\n";

#[derive(Default)]
pub struct Handshake {
    /// The length of the input that is known not to contain the end of the request, so that a
    /// request that arrives slowly is scanned only once.
    searched_len: usize,
}

pub enum Outcome {
    Upgraded { len: usize, origin: Option<Box<str>>, is_forwarded: bool },
    Rejected,
}

impl Handshake {
    /// Responds to the request at the start of `input`, if it is complete.
    pub fn respond(
        &mut self,
        endpoint: &Endpoint,
        input: &[u8],
        out: &mut Vec<u8>,
    ) -> Option<Outcome> {
        let allowed = &input[..input.len().min(REQUEST_BYTES_MAX)];
        let upgraded = match memmem::find(&allowed[self.searched_len..], END_OF_REQUEST) {
            Some(_) => upgrade(endpoint, allowed),
            None if allowed.len() == REQUEST_BYTES_MAX => {
                Err(StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE)
            }
            None => {
                self.searched_len = input.len().saturating_sub(END_OF_REQUEST.len());
                return None;
            }
        };
        let (response, outcome) =
            upgraded.unwrap_or_else(|status| (build_error_response(status), Outcome::Rejected));
        write_response(out, &response)
            .expect("the headers are ASCII, and writing to a Vec cannot fail");
        Some(outcome)
    }
}

fn upgrade(endpoint: &Endpoint, input: &[u8]) -> Result<(Response, Outcome), StatusCode> {
    let (len, request) = Request::try_parse(input).ok().flatten().ok_or(StatusCode::BAD_REQUEST)?;
    if endpoint.paths.is_some_and(|paths| !paths.contains(&request.uri().path())) {
        return Err(StatusCode::NOT_FOUND);
    }
    let mut response = create_response(&request).map_err(|_| StatusCode::BAD_REQUEST)?;
    let offers = request.headers().get_all(SEC_WEBSOCKET_PROTOCOL).iter();
    let selected = offers
        .flat_map(|offer| offer.to_str().unwrap_or_default().split(','))
        .find_map(|offer| endpoint.subprotocols.iter().find(|known| **known == offer.trim()));
    if let Some(subprotocol) = selected {
        response
            .headers_mut()
            .insert(SEC_WEBSOCKET_PROTOCOL, HeaderValue::from_static(subprotocol));
    }
    let origin = request.headers().get(ORIGIN);
    let origin = origin.map(|origin| String::from_utf8_lossy(origin.as_bytes()).into());
    let is_forwarded = Peer::has_proxy_header(request.headers().keys().map(HeaderName::as_str));
    Ok((response, Outcome::Upgraded { len, origin, is_forwarded }))
}

fn build_error_response(status: StatusCode) -> Response {
    let mut response = Response::default();
    *response.status_mut() = status;
    let headers = [(CONNECTION, "close"), (CONTENT_LENGTH, "0"), (SEC_WEBSOCKET_VERSION, "13")];
    response
        .headers_mut()
        .extend(headers.map(|(name, text)| (name, HeaderValue::from_static(text))));
    response
}

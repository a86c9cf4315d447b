//! The CONNECT frame: negotiation of the version and heart-beats, and authentication.

use std::task::Poll;
use std::time::Duration;

use trivium_broker::adapter::{Heartbeats, Output, Peer, generate_unique_name};
use trivium_broker::{
    Client, Credentials, DEFAULT_VHOST, Error as BrokerError, Introduction, Login, Protocol,
    TableBuf, User,
};

use crate::Stomp;
use crate::error::{Error, Result, error};
use crate::frame::{Frame, FrameWriter, Version, build_header_error, parse_number};
use crate::limits::HEARTBEAT_MS_MIN;
use crate::session::Session;

const SERVER: &str = concat!("Trivium/", env!("CARGO_PKG_VERSION"));

/// A connection times out after this many missed heart-beats.
const MISSED_HEARTBEATS_MAX: u32 = 3;

/// The logins for the two interpretations of a first frame. The specification does not escape that
/// frame, but RabbitMQ unescapes it, so clients of both kinds exist.
#[derive(Default)]
pub struct LoginAttempts {
    literal: Option<Login>,
    unescaped: Option<Login>,
}

/// Replies to a connection's first frame with CONNECTED. After `None`, the caller must pass the
/// frame again with the same `login` when the connection is woken.
pub fn connect(
    stomp: &Stomp,
    peer: &Peer,
    login: &mut Option<Box<LoginAttempts>>,
    frame: &Frame<'_>,
    output: &mut Output,
) -> Result<Option<(Session, Heartbeats)>> {
    if !matches!(frame.command, b"CONNECT" | b"STOMP") {
        return Err(error!("Illegal command", "You must log in using CONNECT first"));
    }
    let version = Version::negotiate(frame.get_text("accept-version")).ok_or_else(|| {
        error!("Version mismatch", "Supported versions are {}\n", Version::SUPPORTED)
    })?;
    let (send_ms, expect_ms) = negotiate_heartbeats(frame)?;
    let attempts = login.get_or_insert_default();
    let Poll::Ready(user) = log_in(stomp, peer, attempts, frame)? else { return Ok(None) };
    let details = TableBuf::default()
        .with("client_properties", &TableBuf::default().with("product", "STOMP client"))
        .with("timeout", i64::from(expect_ms / 1000));
    let introduction = Introduction {
        protocol: Protocol::Stomp,
        version: version.to_numbers(),
        client_id: None,
        details: details.as_table(),
    };
    let client = open_client(stomp, peer, user, frame, introduction)?;

    let name = generate_unique_name("session-");
    let mut connected = FrameWriter::begin(b"CONNECTED\n", Version::V1_0, output);
    connected.write_header(b"server", SERVER.as_bytes());
    connected.write_header(b"session", name.as_bytes());
    connected.write_header(b"heart-beat", format!("{send_ms},{expect_ms}").as_bytes());
    connected.write_header(b"version", version.name().as_bytes());
    connected.finish(b"");

    let interval = |ms: u32| (ms > 0).then(|| Duration::from_millis(ms.into()));
    let heartbeats = Heartbeats {
        // `send_ms` is the longest that the client expects to wait, so half of it leaves a margin
        // for delays.
        send_interval: interval(send_ms / 2),
        receive_timeout: interval(expect_ms).map(|interval| interval * MISSED_HEARTBEATS_MAX),
    };
    Ok(Some((Session::new(client, version, name), heartbeats)))
}

/// Returns the heart-beat intervals of the broker and of the client in milliseconds; zero disables
/// them.
fn negotiate_heartbeats(frame: &Frame<'_>) -> Result<(u32, u32)> {
    let offer = frame.get_text("heart-beat").unwrap_or("0,0");
    let parse_interval = |text: &str| match parse_number(b"heart-beat", text.as_bytes())? {
        0 => Ok(0),
        ms => Result::<_>::Ok(HEARTBEAT_MS_MIN.max(ms)),
    };
    let (sends, expects) = offer
        .split_once(',')
        .ok_or_else(|| build_header_error(b"heart-beat", offer.as_bytes(), "two numbers"))?;
    Ok((parse_interval(expects)?, parse_interval(sends)?))
}

fn log_in(
    stomp: &Stomp,
    peer: &Peer,
    attempts: &mut LoginAttempts,
    frame: &Frame<'_>,
) -> Poll<Result<User>> {
    let poll_login = |login: &mut Option<Login>, frame: &Frame<'_>| {
        let begin = || stomp.broker.log_in(get_credentials(frame, peer), peer);
        login.get_or_insert_with(begin).poll_with(&peer.waker)
    };
    let mut is_pending = match poll_login(&mut attempts.literal, frame) {
        Poll::Ready(Ok(user)) => return Poll::Ready(Ok(user)),
        outcome => outcome.is_pending(),
    };
    if let Some(unescaped) = unescape_frame(frame) {
        is_pending |= match poll_login(&mut attempts.unescaped, &unescaped) {
            Poll::Ready(Ok(user)) => return Poll::Ready(Ok(user)),
            outcome => outcome.is_pending(),
        };
    }
    if is_pending { Poll::Pending } else { Poll::Ready(Err(build_login_error(frame, peer))) }
}

/// `frame` with its headers unescaped, if it has escapes and all are valid.
fn unescape_frame<'a>(frame: &Frame<'a>) -> Option<Frame<'a>> {
    let mut unescaped = frame.clone();
    unescaped.unescape_headers(Version::V1_2).ok()?;
    (unescaped != *frame).then_some(unescaped)
}

fn get_credentials<'a>(frame: &'a Frame<'_>, peer: &Peer) -> Credentials<'a> {
    let user = frame.get_text("login").unwrap_or_default();
    Credentials::from_user_and_password(user, frame.header("passcode").unwrap_or_default(), peer)
}

fn build_login_error(frame: &Frame<'_>, peer: &Peer) -> Error {
    match get_credentials(frame, peer) {
        Credentials::Anonymous => {
            error!("Bad CONNECT", "Access refused without 'login' and 'passcode'")
        }
        Credentials::Certificate => {
            error!("Bad CONNECT", "Access refused for the client certificate")
        }
        Credentials::Password { user: "", .. } => error!(
            "Bad CONNECT",
            "Access refused: 'login' is empty, and 'passcode' is not a valid token"
        ),
        Credentials::Password { user, .. } | Credentials::NameOnly(user) => {
            error!("Bad CONNECT", "Access refused for user '{user}'")
        }
    }
}

fn open_client(
    stomp: &Stomp,
    peer: &Peer,
    user: User,
    frame: &Frame<'_>,
    introduction: Introduction<'_>,
) -> Result<Client> {
    // A client may escape the colon in `host` and have nothing to escape in its credentials.
    let unescaped = unescape_frame(frame);
    let unescaped_host = unescaped.as_ref().and_then(|frame| frame.get_text("host"));
    let host = frame.get_text("host").filter(|host| !host.is_empty()).unwrap_or(DEFAULT_VHOST);
    let host = unescaped_host
        .filter(|name| !name.is_empty() && !stomp.broker.has_vhost(host))
        .unwrap_or(host);
    let connect_to = |vhost| stomp.broker.connect(user.clone(), vhost, peer, introduction);
    let client = match connect_to(host) {
        Err(BrokerError::NotAllowed(_))
            if stomp.is_own_name(host) && !stomp.broker.has_vhost(host) =>
        {
            connect_to(DEFAULT_VHOST)
        }
        result => result,
    };
    client.map_err(|error| {
        tracing::warn!(peer = %peer.address, "refused a STOMP client: {:?}", error.to_string());
        error!("Bad CONNECT", "Virtual host '{host}' access denied")
    })
}

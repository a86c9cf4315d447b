//! The default user of a new broker. Its password is its name, which is public knowledge, so it can
//! log in only from localhost.

use std::net::IpAddr;

use crate::model::error::{Result, broker_error};
use crate::model::peer::Peer;

pub(crate) const GUEST: &str = "guest";

/// Rejects `peer` if it may not log in as `guest`.
pub(crate) fn check_peer(peer: &Peer, allowed_origins: &[String]) -> Result<()> {
    if !peer.is_local() {
        return Err(broker_error!(
            AccessRefused,
            "user '{GUEST}' can only connect via localhost, with no proxy"
        ));
    }
    // Any page open in a browser on this machine can open a WebSocket to localhost.
    if let Some(origin) =
        peer.origin.as_deref().filter(|origin| !is_trusted(origin, allowed_origins))
    {
        let origin = origin.escape_debug();
        return Err(broker_error!(
            AccessRefused,
            "user '{GUEST}' cannot connect from a page of '{origin}'"
        ));
    }
    Ok(())
}

/// Whether `origin` is this machine, or a site that the operator allows. The origin `null` is
/// neither, since any site can create a frame that has it.
fn is_trusted(origin: &str, allowed_origins: &[String]) -> bool {
    let is_allowed = |allowed: &String| allowed.trim_end_matches('/').eq_ignore_ascii_case(origin);
    let authority = origin.strip_prefix("http://").or(origin.strip_prefix("https://"));
    authority.is_some_and(is_loopback) || allowed_origins.iter().any(is_allowed)
}

/// Host names are not resolved, because another site's owner controls what its name resolves to.
fn is_loopback(authority: &str) -> bool {
    let host = match authority.rsplit_once(':') {
        Some((host, port)) if port.parse::<u16>().is_ok() => host,
        _ => authority,
    };
    let address = host.trim_matches(['[', ']']).parse::<IpAddr>();
    host == "localhost" || address.is_ok_and(|address| address.to_canonical().is_loopback())
}

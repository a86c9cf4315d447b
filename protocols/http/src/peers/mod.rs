//! Serves cluster-wide responses from any node.
//!
//! Every node has all definitions, but only its own connections and counters, and only the
//! statistics and messages of the queues that it serves. A handler gets the rest in one of three
//! ways:
//!
//! - It [relays](RequestContext::relay) the request: another node runs the same route and supplies
//!   the reply.
//! - It [gathers](RequestContext::gather_reports) a [`NodeReport`] from each node.
//! - It [opens](RequestContext::open_cursors) a [`Cursor`] on each node, for data that is too large
//!   for one response.
//!
//! The other node acts as the same user, and checks that user's permissions itself. A node that
//! does not respond is named in [`MISSING_HEADER`], and a list that would lack its items fails. A single node sends and encodes
//! nothing.

mod by_name;
mod client;
mod server;

use std::collections::{BTreeSet, HashMap};

use axum::http::HeaderName;
use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub use self::by_name::ByName;
pub use self::client::Cursor;
pub use self::server::{PageSource, RelayCache, handle_peer_request};
use crate::context::{Reply, RequestContext};
use crate::error::{ApiError, Result};
use crate::routes::Handler;

/// Names the nodes whose data is missing from a response.
pub const MISSING_HEADER: HeaderName = HeaderName::from_static("x-trivium-missing-nodes");

/// One node's contribution to a response. `routes.rs` lists all report types.
pub trait NodeReport: Serialize + DeserializeOwned {
    /// Identifies the report type in a peer request.
    const REPORT_NAME: &'static str;

    /// Builds this node's report for the path and query of `context`.
    fn collect(context: &RequestContext) -> Result<Self>;
}

/// Returns the peer-only route that serves the report `T`.
pub const fn report_route<T: NodeReport>() -> (&'static str, Handler) {
    (T::REPORT_NAME, |context| Reply::from_response(encode(&T::collect(context)?)))
}

/// Variants are encoded by index, and nodes may differ in version, so add a new one at the end.
#[derive(Serialize, Deserialize)]
enum PeerRequest {
    Relay(RelayedRequest),
    /// Fetches the next page of the cursor that the request with this id has opened.
    NextPage(String, Vec<usize>),
    Close(String),
}

#[derive(Serialize, Deserialize)]
pub struct RelayedRequest {
    id: String,
    user: Bytes,
    /// A route's method and pattern, or an empty method and a [`NodeReport::REPORT_NAME`].
    pub method: String,
    pub route: String,
    pub segments: Vec<(String, String)>,
    pub query: HashMap<String, String>,
    pub reason: Option<String>,
    pub body: Bytes,
}

#[derive(Clone, Serialize, Deserialize)]
struct PeerResponse {
    status: u16,
    body: Bytes,
    /// The nodes that the responding node has failed to reach.
    missing_nodes: BTreeSet<String>,
}

pub fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).expect("all lengths are known, and writing to a Vec cannot fail")
}

fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    postcard::from_bytes(bytes)
        .map_err(|error| ApiError::unavailable(format_args!("the nodes' versions differ: {error}")))
}

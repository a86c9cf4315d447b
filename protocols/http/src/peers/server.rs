//! Serves requests from the other nodes.
//!
//! These requests take no [permit](SharedState::run_blocking): the requesting node holds one, and
//! two nodes with no free permits would deadlock.

use std::collections::BTreeSet;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use axum::body::to_bytes;
use axum::http::Method;
use axum::response::{IntoResponse, Response};
use foldhash::HashMap;
use futures_util::FutureExt;
use parking_lot::Mutex;

use super::{PeerRequest, PeerResponse, RelayedRequest, decode, encode};
use crate::SharedState;
use crate::context::{Reply, RequestContext};
use crate::error::{ApiError, Result};
use crate::limits::{RELAY_CACHE_TTL, RELAYED_BYTES_MAX};
use crate::routes::{Handler, REPORT_ROUTES, ROUTES};

/// Produces a cursor's next page from the indexes of the requested items. `None` ends the cursor.
pub type PageSource = Box<dyn FnMut(&RequestContext, &[usize]) -> Option<Vec<u8>> + Send>;

/// State cached for other nodes, by request id.
#[derive(Default)]
pub struct RelayCache {
    cursors: ExpiringMap<Mutex<(RequestContext, PageSource)>>,
    /// The responses to mutations. A request can arrive twice, and must not move messages twice.
    mutations: ExpiringMap<OnceLock<PeerResponse>>,
}

/// Values by request id, each with the time of its last use.
type ExpiringMap<T> = Mutex<HashMap<String, (Instant, Arc<T>)>>;

impl RelayCache {
    /// Removes the entries that have been unused for `RELAY_CACHE_TTL`.
    pub fn remove_expired(&self) {
        fn remove_expired_from<T>(map: &ExpiringMap<T>) {
            map.lock().retain(|_, (used_at, value)| {
                if Arc::strong_count(value) > 1 {
                    *used_at = Instant::now();
                }
                used_at.elapsed() < RELAY_CACHE_TTL
            });
        }
        remove_expired_from(&self.cursors);
        remove_expired_from(&self.mutations);
    }

    /// Drops all cursors, whose request contexts keep the service and the broker alive.
    pub fn close_all(&self) {
        self.cursors.lock().clear();
    }

    fn fetch_page(&self, id: &str, indexes: &[usize]) -> Result<Response> {
        let cursor = self.cursors.lock().get_mut(id).map(|(used_at, cursor)| {
            *used_at = Instant::now();
            cursor.clone()
        });
        let page = cursor.and_then(|cursor| {
            let (context, page_source) = &mut *cursor.lock();
            page_source(context, indexes)
        });
        page.map(IntoResponse::into_response).ok_or_else(ApiError::not_found)
    }
}

pub fn handle_peer_request(shared: &Arc<SharedState>, encoded_request: &[u8]) -> Vec<u8> {
    let cache = &shared.relay_cache;
    let response = match decode(encoded_request) {
        Ok(PeerRequest::Relay(request)) if ["", "GET"].contains(&&*request.method) => {
            run_request(shared, request)
        }
        Ok(PeerRequest::Relay(request)) => {
            let new_entry = (Instant::now(), Arc::default());
            let outcome =
                cache.mutations.lock().entry(request.id.clone()).or_insert(new_entry).1.clone();
            outcome.get_or_init(|| run_request(shared, request)).clone()
        }
        Ok(PeerRequest::NextPage(id, indexes)) => {
            PeerResponse::from_response(cache.fetch_page(&id, &indexes))
        }
        Ok(PeerRequest::Close(id)) => {
            cache.cursors.lock().remove(&id);
            PeerResponse::from_response(())
        }
        Err(error) => PeerResponse::from_response(error),
    };
    encode(&response)
}

fn run_request(shared: &Arc<SharedState>, request: RelayedRequest) -> PeerResponse {
    let mut missing = BTreeSet::new();
    let respond = || {
        let (method, route, handler) = find_route(&request).ok_or_else(ApiError::not_found)?;
        let (id, admin) = (request.id.clone(), shared.broker.admin_from_record(&request.user)?);
        let context =
            RequestContext::from_relayed(shared.clone(), admin, (method, route), request)?;
        let reply = context.run_handler(handler)?;
        missing = context.missing_nodes.lock().clone();
        match reply {
            Reply::Buffered(response) => Ok(response),
            Reply::Cursor(first_page, page_source) => {
                let mut cursors = shared.relay_cache.cursors.lock();
                // Check under the lock, so that no cursor is inserted after `close_all`.
                if !shared.server.stopping.is_cancelled() {
                    cursors
                        .insert(id, (Instant::now(), Arc::new(Mutex::new((context, page_source)))));
                }
                Ok(first_page.into_response())
            }
            Reply::Chunked(_, mut chunks) => {
                Ok(Vec::from_iter(std::iter::from_fn(|| chunks(&context))).concat().into_response())
            }
            Reply::Live(..) => Err(ApiError::internal("a live stream cannot be relayed")),
        }
    };
    let response = PeerResponse::from_response(respond());
    PeerResponse { missing_nodes: missing, ..response }
}

fn find_route(request: &RelayedRequest) -> Option<(Method, &'static str, Handler)> {
    let routes = ROUTES.iter().filter(|(method, ..)| *method == *request.method).cloned();
    let reports =
        REPORT_ROUTES.iter().map(|&(report_name, handler)| (Method::GET, report_name, handler));
    routes.chain(reports).find(|(_, route, _)| *route == request.route)
}

impl PeerResponse {
    fn from_response(response: impl IntoResponse) -> Self {
        let (head, body) = response.into_response().into_parts();
        match to_bytes(body, RELAYED_BYTES_MAX).now_or_never() {
            Some(Ok(body)) => {
                Self { status: head.status.as_u16(), body, missing_nodes: <_>::default() }
            }
            _ => Self::from_response(ApiError::bad_request(format_args!(
                "the response is too large to relay between nodes: over {RELAYED_BYTES_MAX} bytes"
            ))),
        }
    }
}

//! Sends requests to the other nodes.

use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use axum::http::{Method, StatusCode};
use serde::de::DeserializeOwned;
use trivium_broker::adapter::generate_unique_name;
use trivium_broker::admin::{ClusterNode, ClusterStatus, NodeRole, Whereabouts};
use trivium_broker::cluster::NodeId;

use super::{NodeReport, PeerRequest, PeerResponse, RelayedRequest, decode, encode};
use crate::SharedState;
use crate::context::{Reply, RequestContext, build_json_response};
use crate::error::{ApiError, Result};
use crate::limits::PEER_TIMEOUT;

/// How often a pending request checks whether its node has become unreachable.
const LINK_CHECK_INTERVAL: Duration = Duration::from_millis(100);

/// A paged response that another node caches until this is dropped.
pub struct Cursor {
    pub node: ClusterNode,
    id: String,
    shared: Arc<SharedState>,
}

impl RequestContext {
    /// The other nodes, running or not.
    pub fn peers(&self) -> impl Iterator<Item = &ClusterNode> {
        self.cluster().into_iter().flat_map(|cluster| self.peers_in(cluster))
    }

    pub fn peers_in<'a>(
        &self,
        cluster: &'a ClusterStatus,
    ) -> impl Iterator<Item = &'a ClusterNode> {
        // A node that is down and is being removed or replaced has no data, so it does not count as
        // missing.
        let nodes =
            cluster.nodes.iter().filter(|node| node.is_running || node.role != NodeRole::Leaving);
        nodes.filter(|node| Some(node.id) != self.shared.broker.node_id())
    }

    /// Relays the request to `node`, and returns that node's reply.
    pub fn relay(&self, node: &ClusterNode) -> Result<Reply> {
        let response = self
            .send_requests(vec![(node, self.build_peer_request(&generate_unique_name("")))])
            .remove(0);
        response.ok_or_else(|| self.build_unavailable_error(Some(node)))?.into_reply()
    }

    /// Runs `handler` here, or relays the request if `location` is another node.
    pub fn run_on_owner(
        &self,
        location: Option<Whereabouts>,
        handler: impl FnOnce() -> Result<Reply>,
    ) -> Result<Reply> {
        match location {
            // A relayed request is not relayed again, since it could loop during a leader change.
            Some(Whereabouts { is_here: false, node, .. }) if !self.is_relayed => {
                let owner = self.peers().find(|peer| Some(peer.id) == node);
                self.relay(owner.ok_or_else(|| self.build_unavailable_error(None))?)
            }
            _ => handler(),
        }
    }

    /// Relays the request to all other nodes, and returns the replies that are not 404.
    pub fn relay_to_all(&self) -> Result<Vec<Reply>> {
        let (id, peers) = (generate_unique_name(""), self.peers().filter(|_| !self.is_relayed));
        let responses =
            self.send_requests(peers.map(|node| (node, self.build_peer_request(&id))).collect());
        let found = responses
            .into_iter()
            .flatten()
            .filter(|response| response.status != StatusCode::NOT_FOUND);
        found.map(PeerResponse::into_reply).collect()
    }

    /// Runs `handler` here, and relays the request to the other nodes if that returns 404. The result
    /// is 503 if only a node that has not responded could have the object.
    pub fn run_on_any_node(&self, handler: impl FnOnce() -> Result<Reply>) -> Result<Reply> {
        match handler() {
            Err(error) if error.is_not_found() => {
                let reply = self.relay_to_all()?.pop();
                reply.ok_or_else(|| self.check_all_responded().err().unwrap_or(error))
            }
            outcome => outcome,
        }
    }

    /// Fails with 503 if a node has not responded, unless it is marked down and so has no connections.
    pub fn check_all_responded(&self) -> Result<()> {
        let missing_nodes = self.missing_nodes.lock();
        if missing_nodes.is_empty() {
            return Ok(());
        }
        let silent = self.peers().find(|node| !node.is_down && missing_nodes.contains(&node.name));
        silent.map_or(Ok(()), |node| Err(self.build_unavailable_error(Some(node))))
    }

    /// Collects a report from each of the other nodes.
    pub fn gather_reports<T: NodeReport>(&self) -> Vec<(&ClusterNode, T)> {
        self.gather_reports_from(self.peers())
    }

    pub fn gather_reports_from<'a, T: NodeReport>(
        &self,
        nodes: impl Iterator<Item = &'a ClusterNode>,
    ) -> Vec<(&'a ClusterNode, T)> {
        let build_request =
            || PeerRequest::Relay(self.build_relayed_request("", "", T::REPORT_NAME));
        let nodes = Vec::from_iter(nodes);
        let reports =
            self.send_and_decode(nodes.iter().map(|&node| (node, build_request())).collect());
        nodes.into_iter().zip(reports).filter_map(|(node, report)| Some((node, report?))).collect()
    }

    /// Relays the request to `nodes`, where its handler replies with a [cursor](Reply::Cursor).
    pub fn open_cursors<'a, T: DeserializeOwned>(
        &self,
        nodes: impl Iterator<Item = &'a ClusterNode>,
    ) -> Vec<(Cursor, T)> {
        let create_cursor = |node: &ClusterNode| Cursor {
            node: node.clone(),
            id: generate_unique_name(""),
            shared: self.shared.clone(),
        };
        let cursors = Vec::from_iter(nodes.map(create_cursor));
        let first_pages = self.send_and_decode(
            cursors
                .iter()
                .map(|cursor| (&cursor.node, self.build_peer_request(&cursor.id)))
                .collect(),
        );
        cursors
            .into_iter()
            .zip(first_pages)
            .filter_map(|(cursor, first_page)| Some((cursor, first_page?)))
            .collect()
    }

    /// Fetches from each cursor the next page, which has the items at the given indexes.
    pub fn fetch_next_pages<'a, T: DeserializeOwned>(
        &self,
        cursors: impl Iterator<Item = (&'a Cursor, Vec<usize>)>,
    ) -> Vec<Option<T>> {
        let requests = cursors.map(|(cursor, indexes)| {
            (&cursor.node, PeerRequest::NextPage(cursor.id.clone(), indexes))
        });
        self.send_and_decode(requests.collect())
    }

    fn build_peer_request(&self, id: &str) -> PeerRequest {
        let method = if self.is_mutation() { &self.method } else { &Method::GET };
        PeerRequest::Relay(self.build_relayed_request(id, method.as_str(), self.route))
    }

    fn build_relayed_request(&self, id: &str, method: &str, route: &str) -> RelayedRequest {
        RelayedRequest {
            id: id.into(),
            user: self.admin.to_record().into(),
            method: method.into(),
            route: route.into(),
            segments: self.segments.clone(),
            query: self.query.clone(),
            reason: self.close_reason.clone(),
            body: self.body.clone(),
        }
    }

    /// A node that returns an error counts as missing, since this node has already validated the
    /// request.
    fn send_and_decode<T: DeserializeOwned>(
        &self,
        requests: Vec<(&ClusterNode, PeerRequest)>,
    ) -> Vec<Option<T>> {
        let nodes = Vec::from_iter(requests.iter().map(|&(node, _)| node));
        let read = |(response, node): (Option<PeerResponse>, &ClusterNode)| {
            let response = response.filter(|response| response.status == StatusCode::OK);
            let value = response.and_then(|response| decode(&response.body).ok());
            if value.is_none() {
                self.missing_nodes.lock().insert(node.name.clone());
            }
            value
        };
        self.send_requests(requests).into_iter().zip(nodes).map(read).collect()
    }

    /// Sends all `requests` concurrently. A mutation has no timeout while its node is reachable.
    fn send_requests(
        &self,
        requests: Vec<(&ClusterNode, PeerRequest)>,
    ) -> Vec<Option<PeerResponse>> {
        if requests.is_empty() {
            return Vec::new();
        }
        let (is_mutation, start) = (self.is_mutation(), Instant::now());
        let (sender, receiver) = mpsc::channel();
        let (mut responses, mut pending) = (vec![None; requests.len()], Vec::new());
        for (index, (node, request)) in requests.iter().enumerate() {
            // Skip a node that has already failed during this request.
            if node.is_running && !self.missing_nodes.lock().contains(&node.name) {
                let (node, request, sender) = (node.id, encode(request), sender.clone());
                pending.push((index, node));
                self.shared.spawn(move |shared| {
                    let _ = sender.send((index, shared.send_request(node, &request, is_mutation)));
                });
            }
        }
        while !pending.is_empty() && (is_mutation || start.elapsed() < PEER_TIMEOUT) {
            match receiver.recv_timeout(LINK_CHECK_INTERVAL) {
                Ok((index, response)) => {
                    responses[index] = response;
                    pending.retain(|&(other, _)| other != index);
                }
                Err(_) => pending.retain(|&(_, node)| self.shared.is_reachable(node)),
            }
        }
        let mut missing = self.missing_nodes.lock();
        for ((node, _), response) in requests.iter().zip(&mut responses) {
            match response {
                Some(response) => missing.append(&mut response.missing_nodes),
                None => drop(missing.insert(node.name.clone())),
            }
        }
        responses
    }

    fn build_unavailable_error(&self, node: Option<&ClusterNode>) -> ApiError {
        ApiError::unavailable(match node {
            _ if !self.has_majority() => "this node cannot reach a majority of the cluster".into(),
            Some(node) => format!("node '{}' does not respond", node.name),
            None => "no node currently serves this object".into(),
        })
    }
}

impl SharedState {
    /// The core times out a peer request after some seconds, and moving messages can take longer.
    /// With `should_retry` the request is then sent again, and `node` deduplicates it by its id.
    fn send_request(
        &self,
        node: NodeId,
        request: &[u8],
        should_retry: bool,
    ) -> Option<PeerResponse> {
        loop {
            let start = Instant::now();
            match self.broker.query_peer(node, request.into()) {
                Ok(response) => return decode(&response).ok(),
                Err(_)
                    if should_retry
                        && start.elapsed() > PEER_TIMEOUT
                        && self.is_reachable(node) => {}
                Err(_) => return None,
            }
        }
    }

    fn is_reachable(&self, node: NodeId) -> bool {
        let mut nodes = self.broker.admin().cluster().into_iter().flat_map(|cluster| cluster.nodes);
        nodes.any(|peer| peer.id == node && peer.is_running) && !self.server.stopping.is_cancelled()
    }

    /// Takes no permit, since the handler that waits for `work` already holds one.
    fn spawn(self: &Arc<Self>, work: impl FnOnce(&Self) + Send + 'static) {
        let this = self.clone();
        self.server.tasks.spawn_blocking_on(move || work(&this), &self.runtime);
    }
}

impl PeerResponse {
    fn into_reply(self) -> Result<Reply> {
        match StatusCode::from_u16(self.status).map_err(ApiError::internal)? {
            StatusCode::NO_CONTENT => Reply::no_content(),
            status => Reply::from_response(build_json_response(status, self.body)),
        }
    }
}

impl Drop for Cursor {
    fn drop(&mut self) {
        let (node, request) = (self.node.id, encode(&PeerRequest::Close(self.id.clone())));
        if self.shared.is_reachable(node) {
            self.shared.spawn(move |shared| drop(shared.send_request(node, &request, false)));
        }
    }
}

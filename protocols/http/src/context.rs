//! The request context that a route handler receives, and the reply that it returns.

use std::collections::{BTreeSet, HashMap};
use std::str::FromStr;
use std::sync::{Arc, OnceLock};

use axum::body::{Body, Bytes};
use axum::extract::{FromRequestParts, Query, RawPathParams};
use axum::http::request::Parts;
use axum::http::{HeaderMap, Method, StatusCode, header};
use axum::response::{IntoResponse, Response};
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;
use trivium_broker::Client;
use trivium_broker::admin::{Admin, ClusterStatus, ConnectionView};

use crate::error::{ApiError, Result};
use crate::json_writer::{Columns, JsonObjectWriter};
use crate::login::Authentication;
use crate::peers::{PageSource, RelayedRequest};
use crate::routes::Handler;
use crate::sampling::Rates;
use crate::{SharedState, csrf, json};

pub const JSON: &str = "application/json";

pub struct RequestContext {
    pub shared: Arc<SharedState>,
    /// Has the permissions of the authenticated user.
    pub admin: Admin,
    authentication: Authentication,
    pub method: Method,
    /// The route pattern, as listed in `routes.rs`.
    pub route: &'static str,
    pub rates: Arc<Rates>,
    pub columns: Columns,
    pub headers: HeaderMap,
    pub body: Bytes,
    pub segments: Vec<(String, String)>,
    pub query: HashMap<String, String>,
    /// The `X-Reason` header, sent to a client whose connection this request closes.
    pub close_reason: Option<String>,
    /// Whether another node has sent the request, to get this node's part of a response.
    pub is_relayed: bool,
    /// The names of the nodes that have failed to respond during this request.
    pub missing_nodes: Mutex<BTreeSet<String>>,
    cluster: OnceLock<Option<ClusterStatus>>,
    connections: OnceLock<HashMap<u64, ConnectionView>>,
}

impl RequestContext {
    pub async fn new(
        shared: Arc<SharedState>,
        authentication: Authentication,
        route: &'static str,
        mut request: Parts,
        body: Bytes,
    ) -> Result<Self> {
        let segments = RawPathParams::from_request_parts(&mut request, &()).await;
        let segments = segments.map_err(ApiError::bad_request)?;
        let to_segment = |(name, value): (&str, &str)| {
            (name.into(), csrf::strip_dot_padding(&request, value).into())
        };
        let segments = segments.iter().map(to_segment).collect();
        let Query::<HashMap<String, String>>(query) =
            Query::try_from_uri(&request.uri).map_err(ApiError::bad_request)?;
        let reason = request.headers.get("x-reason");
        Ok(Self {
            segments,
            close_reason: reason.map(|reason| String::from_utf8_lossy(reason.as_bytes()).into()),
            headers: request.headers,
            ..Self::from_route(shared, authentication, (request.method, route), query, body)?
        })
    }

    pub fn from_relayed(
        shared: Arc<SharedState>,
        admin: Admin,
        route: (Method, &'static str),
        RelayedRequest { segments, query, reason, body, .. }: RelayedRequest,
    ) -> Result<Self> {
        let context = Self::from_route(shared, Authentication::new(admin), route, query, body)?;
        Ok(Self { segments, close_reason: reason, is_relayed: true, ..context })
    }

    fn from_route(
        shared: Arc<SharedState>,
        authentication: Authentication,
        (method, route): (Method, &'static str),
        query: HashMap<String, String>,
        body: Bytes,
    ) -> Result<Self> {
        Ok(Self {
            rates: shared.sampler.rates(),
            columns: Columns::parse(query.get("columns").map_or("", String::as_str))?,
            headers: HeaderMap::new(),
            segments: Vec::new(),
            close_reason: None,
            is_relayed: false,
            missing_nodes: Mutex::default(),
            cluster: OnceLock::new(),
            connections: OnceLock::new(),
            shared,
            admin: authentication.admin.clone(),
            authentication,
            method,
            route,
            body,
            query,
        })
    }

    /// Runs `handler`, and syncs its changes to disk. Operations under `/api/nodes/` store nothing,
    /// and must not wait for a quorum.
    pub fn run_handler(&self, handler: Handler) -> Result<Reply> {
        self.check_authentication()?;
        // RabbitMQ names what is missing only in the response to a `PUT` or a `POST`.
        let has_own_reason = matches!(self.method, Method::PUT | Method::POST);
        let reply = handler(self)
            .map_err(|error| if has_own_reason { error } else { error.use_standard_reason() })?;
        if self.is_mutation() && !self.route.starts_with("/api/nodes/") {
            self.admin.sync()?;
        }
        Ok(reply)
    }

    /// Fails if the request's login has been revoked since it was checked.
    pub fn check_authentication(&self) -> Result<()> {
        self.authentication.check_validity(&self.shared)
    }

    pub fn is_mutation(&self) -> bool {
        !self.method.is_safe()
    }

    /// The cluster status, cached at its first use in this request; `None` on a single node.
    pub fn cluster(&self) -> Option<&ClusterStatus> {
        self.cluster.get_or_init(|| self.admin.cluster()).as_ref()
    }

    pub fn has_majority(&self) -> bool {
        self.cluster().is_none_or(|cluster| cluster.has_majority)
    }

    /// Finds the connection with `id` among those visible to the user.
    pub fn find_connection(&self, id: u64) -> Option<&ConnectionView> {
        let all_connections = || self.admin.connections(None).into_iter().flatten();
        self.connections
            .get_or_init(|| {
                all_connections().map(|connection| (connection.id(), connection)).collect()
            })
            .get(&id)
    }

    /// Returns the path segment `name`, or `None` if the route pattern does not have it.
    pub fn find_segment(&self, name: &str) -> Option<&str> {
        self.segments.iter().find(|(other, _)| other == name).map(|(_, value)| value.as_str())
    }

    /// Returns the path segment `name`, which the route pattern must have.
    pub fn get_segment(&self, name: &str) -> &str {
        self.find_segment(name).expect("the route has a segment of that name")
    }

    pub fn vhost(&self) -> &str {
        self.get_segment("vhost")
    }

    /// Returns the exchange name in the path `segment`, where `amq.default` is the default
    /// exchange.
    pub fn get_exchange_name(&self, segment: &str) -> &str {
        resolve_exchange_name(self.get_segment(segment))
    }

    pub fn node_name(&self) -> &str {
        &self.shared.broker.settings().node_name
    }

    /// Creates a client in the path's vhost, with the user's permissions.
    pub fn create_client(&self) -> Result<Client> {
        Ok(self.admin.client(self.vhost())?)
    }

    /// Returns the query parameter `name`. An empty value counts as absent.
    pub fn get_query_param(&self, name: &str) -> Option<&str> {
        self.query.get(name).map(String::as_str).filter(|value| !value.is_empty())
    }

    pub fn is_flag_set(&self, name: &str) -> bool {
        self.get_query_param(name) == Some("true")
    }

    pub fn parse_query_number<T: FromStr>(&self, name: &str) -> Result<Option<T>> {
        let Some(text) = self.get_query_param(name) else { return Ok(None) };
        text.parse().map(Some).map_err(|_| {
            ApiError::bad_request(format_args!(
                "query parameter {name}='{text}' must be a non-negative integer within its range"
            ))
        })
    }

    /// Parses the body as JSON. An empty body counts as an empty object.
    pub fn parse_body<T: DeserializeOwned>(&self) -> Result<T> {
        json::parse(if self.body.is_empty() { b"{}" } else { &self.body })
    }

    /// Replies with the requested columns of the object that `describe` writes.
    pub fn reply_with_object(&self, describe: impl FnOnce(&mut JsonObjectWriter)) -> Result<Reply> {
        let mut text = Vec::new();
        JsonObjectWriter::write(&mut text, &self.columns, describe);
        Ok(Reply::Buffered(build_json_response(StatusCode::OK, text)))
    }
}

pub fn resolve_exchange_name(name: &str) -> &str {
    if name == "amq.default" { "" } else { name }
}

/// Produces the next chunk of a streamed response, or `None` at its end.
pub type ChunkSource = Box<dyn FnMut(&RequestContext) -> Option<Vec<u8>> + Send>;

pub enum Reply {
    Buffered(Response),
    /// A finite stream, with its content type.
    Chunked(&'static str, ChunkSource),
    /// For a relayed request: the first page, and the function that produces the following pages.
    Cursor(Vec<u8>, PageSource),
    /// An endless event stream, with its content type. Each chunk has the events since the previous
    /// one, and may be empty.
    Live(&'static str, ChunkSource),
}

impl Reply {
    pub fn from_response(response: impl IntoResponse) -> Result<Self> {
        Ok(Self::Buffered(response.into_response()))
    }

    pub fn json(value: impl Serialize) -> Result<Self> {
        let text = serde_json::to_vec(&value).map_err(ApiError::internal)?;
        Self::from_response(build_json_response(StatusCode::OK, text))
    }

    pub fn no_content() -> Result<Self> {
        Self::from_response(StatusCode::NO_CONTENT)
    }

    pub fn is_error(&self) -> bool {
        matches!(self, Self::Buffered(response) if !response.status().is_success())
    }

    /// The reply to a `PUT`: 201 if `is_new`, otherwise 204.
    pub fn for_put(is_new: bool) -> Result<Self> {
        Self::from_response(if is_new { StatusCode::CREATED } else { StatusCode::NO_CONTENT })
    }
}

pub fn build_json_response(status: StatusCode, text: impl Into<Body>) -> Response {
    (status, [(header::CONTENT_TYPE, JSON)], text.into()).into_response()
}

//! Serves one HTTP connection, with read and write timeouts.

use std::pin::pin;
use std::sync::Arc;

use axum::http::{HeaderName, Method, Request, Uri};
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_io_timeout::TimeoutWriter;
use trivium_broker::adapter::Peer;

use crate::limits::{HEAD_BYTES_MAX, IDLE_TIMEOUT, SHUTDOWN_GRACE_PERIOD};
use crate::{Http, ListenerKind};

/// The connection that a request arrived on.
#[derive(Clone)]
pub struct ConnectionContext {
    pub listener_kind: ListenerKind,
    pub peer: Peer,
    pub on_login: Arc<dyn Fn() + Send + Sync>,
}

impl Http {
    /// Serves a connection's requests until it closes or the node stops. `on_login` is called for
    /// each authenticated request.
    pub async fn serve(
        self,
        stream: impl AsyncRead + AsyncWrite + Send,
        listener_kind: ListenerKind,
        peer: Peer,
        on_login: impl Fn() + Send + Sync + 'static,
    ) {
        let connection_context =
            ConnectionContext { listener_kind, peer, on_login: Arc::new(on_login) };
        let router = TowerToHyperService::new(self.router);
        let service = service_fn(move |mut request: Request<_>| {
            if !is_bulk_delete_route(&request) {
                strip_trailing_slash(request.uri_mut());
            }
            resolve_alias(request.uri_mut());
            let mut connection_context = connection_context.clone();
            connection_context.peer.is_forwarded =
                Peer::has_proxy_header(request.headers().keys().map(HeaderName::as_str));
            request.extensions_mut().insert(connection_context);
            router.call(request)
        });
        let mut stream = TimeoutWriter::new(stream);
        stream.set_timeout(Some(IDLE_TIMEOUT));
        let mut connection = pin!(
            http1::Builder::new()
                .timer(TokioTimer::new())
                .header_read_timeout(IDLE_TIMEOUT)
                .max_buf_size(HEAD_BYTES_MAX)
                .serve_connection(TokioIo::new(Box::pin(stream)), service)
        );
        // A connection error affects only this client, so it is ignored.
        if self.shared.server.stopping.run_until_cancelled(connection.as_mut()).await.is_none() {
            connection.as_mut().graceful_shutdown();
            let _ = tokio::time::timeout(SHUTDOWN_GRACE_PERIOD, connection).await;
        }
    }
}

/// RabbitMQ treats `/api/users/` as `/api/users`, and client libraries rely on that.
fn strip_trailing_slash(uri: &mut Uri) {
    if let Some(path) = uri.path().strip_suffix('/').filter(|path| path.starts_with("/api/"))
        && let Ok(stripped) = format!("{path}?{}", uri.query().unwrap_or_default()).parse()
    {
        *uri = stripped;
    }
}

/// `/api/all-configuration` is RabbitMQ's older name for `/api/definitions`.
fn resolve_alias(uri: &mut Uri) {
    if uri.path() == "/api/all-configuration"
        && let Ok(target) = format!("/api/definitions?{}", uri.query().unwrap_or_default()).parse()
    {
        *uri = target;
    }
}

/// Whether `request` is for a route that deletes one item with its last segment, and all items
/// without it. A trailing slash there is probably a script's empty variable, so it is kept and no
/// route matches.
fn is_bulk_delete_route<B>(request: &Request<B>) -> bool {
    let has_prefix = |prefix| request.uri().path().starts_with(prefix);
    request.method() == Method::DELETE
        && (has_prefix("/api/held/") || has_prefix("/api/topic-permissions/"))
}

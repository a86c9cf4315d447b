//! Dispatches a request to its route handler, and converts the handler's reply to a response.

use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, Bytes, HttpBody};
use axum::extract::{Request, State};
use axum::http::request::Parts;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodFilter, on, post};
use axum::{Extension, Router, middleware};
use futures_util::{TryStreamExt, future, stream};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use trivium_broker::Tag;
use trivium_broker::admin::Admin;

use crate::connection::ConnectionContext;
use crate::context::{ChunkSource, Reply, RequestContext};
use crate::error::{ApiError, Result};
use crate::limits::{BODY_BYTES_MAX, DEFINITIONS_BYTES_MAX, IDLE_TIMEOUT, UPLOAD_TIMEOUT};
use crate::login::Authentication;
use crate::routes::{Handler, ROUTES};
use crate::{ListenerKind, MISSING_HEADER, SharedState, csrf, login, ui};

/// Short enough to appear immediate, and long enough for many events to share a write.
const LIVE_POLL_INTERVAL: Duration = Duration::from_millis(50);

pub fn build_router(shared: Arc<SharedState>) -> Router {
    let mut router =
        Router::new().route("/api/login", post(login::begin_session).delete(login::end_session));
    for (method, path, handler) in ROUTES {
        let method = MethodFilter::try_from(method.clone()).expect("the methods are standard");
        let endpoint = move |State(shared), Extension(connection_context), request: Request| async move {
            let (request, body) = request.into_parts();
            let may_prompt = !csrf::is_from_ui(&request);
            let response =
                dispatch_request(shared, connection_context, (path, *handler), request, body).await;
            let mut response = response.into_response();
            if response.status() == StatusCode::UNAUTHORIZED && may_prompt {
                let challenge = HeaderValue::from_static(r#"Basic realm="Trivium""#);
                response.headers_mut().insert(header::WWW_AUTHENTICATE, challenge);
            }
            response
        };
        router = router.route(path, on(method, endpoint));
    }
    router
        .fallback(ui::serve_file)
        .layer(middleware::map_response(csrf::add_security_headers))
        .with_state(shared)
}

/// Authenticates the request before reading its body, and then runs `handler`.
async fn dispatch_request(
    shared: Arc<SharedState>,
    connection_context: ConnectionContext,
    (route, handler): (&'static str, Handler),
    request: Parts,
    body: Body,
) -> Result<Response> {
    let authentication = match connection_context.listener_kind {
        ListenerKind::Metrics if route.starts_with("/metrics") => {
            Authentication::new(shared.broker.admin())
        }
        ListenerKind::Metrics => return Err(ApiError::not_found()),
        ListenerKind::Public | ListenerKind::Local => {
            let authentication =
                login::authenticate(&shared, &connection_context, &request).await?;
            (connection_context.on_login)();
            authentication
        }
    };
    let (body, _reservation) = match request.method.is_safe() {
        true => (Bytes::new(), None),
        false => {
            let bytes_max = get_body_limit(&authentication.admin, route)?;
            let reservation =
                shared.memory.reserve(estimate_bytes(&shared, route, &body, bytes_max)).await;
            (read_body(body, bytes_max).await?, reservation)
        }
    };
    if is_import(route) {
        shared.memory.check_import(body.len())?;
    }
    let context = RequestContext::new(shared.clone(), authentication, route, request, body).await?;
    let (reply, context) =
        shared.run_blocking(move || (context.run_handler(handler), context)).await?;
    let missing = format_missing_nodes(&context).map(|names| [(MISSING_HEADER, names)]);
    let stream =
        |content_type, body| ([(header::CONTENT_TYPE, content_type)], body).into_response();
    let response = match reply {
        Ok(Reply::Buffered(response)) => response,
        Ok(Reply::Chunked(content_type, chunks)) => {
            stream(content_type, stream_chunks(context, chunks, None))
        }
        Ok(Reply::Live(content_type, chunks)) => {
            stream(content_type, stream_chunks(context, chunks, Some(LIVE_POLL_INTERVAL)))
        }
        Ok(Reply::Cursor(..)) => unreachable!("only a relayed request gets a cursor reply"),
        Err(error) => error.into_response(),
    };
    Ok((missing, response).into_response())
}

fn format_missing_nodes(context: &RequestContext) -> Option<String> {
    const SPECIAL: &AsciiSet = &CONTROLS.add(b',').add(b'%').add(b' ');
    let missing = context.missing_nodes.lock();
    let names = missing.iter().map(|name| utf8_percent_encode(name, SPECIAL).to_string());
    (!missing.is_empty()).then(|| Vec::from_iter(names).join(", "))
}

fn is_import(route: &str) -> bool {
    route.starts_with("/api/definitions")
}

/// Returns an upper bound for the size of a request's `body`, or of its response if that has
/// messages.
fn estimate_bytes(shared: &SharedState, route: &str, body: &Body, bytes_max: usize) -> usize {
    match body.size_hint().exact().map(|bytes| bytes as usize) {
        _ if route.ends_with("/get") => shared.memory.get_response_bytes_max(),
        // The body is rejected unread.
        Some(bytes) if bytes > bytes_max => 0,
        bytes => bytes.unwrap_or(bytes_max),
    }
}

fn get_body_limit(admin: &Admin, route: &str) -> Result<usize> {
    if is_import(route) {
        // Authorize first, so that only an administrator can make the node buffer a body of this
        // size.
        admin.require(Tag::Administrator)?;
        Ok(DEFINITIONS_BYTES_MAX)
    } else if route.contains("/publish") {
        // Allow for the largest message in base64.
        Ok(admin.broker().settings().max_message_bytes.div_ceil(3) * 4 + BODY_BYTES_MAX)
    } else {
        Ok(BODY_BYTES_MAX)
    }
}

pub async fn read_body(body: Body, bytes_max: usize) -> Result<Bytes> {
    let build_size_error = || {
        let reason = format_args!("the body is larger than {bytes_max} bytes");
        ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, "payload_too_large", reason)
    };
    // `Limited` does not check `Content-Length`, so it would first read `bytes_max` bytes.
    if body.size_hint().lower() > bytes_max as u64 {
        return Err(build_size_error());
    }
    // `BodyExt::collect` would retain each chunk's read buffer, so that a body of small chunks
    // could occupy many times `bytes_max`.
    let buffer = Vec::with_capacity(body.size_hint().lower() as usize);
    let chunks = Limited::new(body, bytes_max).into_data_stream();
    let read = chunks.try_fold(buffer, |mut bytes, chunk| {
        bytes.extend_from_slice(&chunk);
        future::ok(bytes)
    });
    let timeout = if bytes_max > BODY_BYTES_MAX { UPLOAD_TIMEOUT } else { IDLE_TIMEOUT };
    match tokio::time::timeout(timeout, read).await {
        Ok(Ok(bytes)) => Ok(bytes.into()),
        Ok(Err(error)) if error.is::<LengthLimitError>() => Err(build_size_error()),
        Ok(Err(error)) => Err(ApiError::bad_request(error)),
        Err(_) => Err(ApiError::new(
            StatusCode::REQUEST_TIMEOUT,
            "request_timeout",
            format_args!("timed out reading the request body after {timeout:?}"),
        )),
    }
}

/// Produces each chunk when the client is ready for it, and occupies no thread between chunks.
fn stream_chunks(
    context: RequestContext,
    chunks: ChunkSource,
    poll_interval: Option<Duration>,
) -> Body {
    Body::from_stream(stream::try_unfold(
        (context, chunks),
        move |(context, mut chunks)| async move {
            if let Some(poll_interval) = poll_interval {
                tokio::time::sleep(poll_interval).await;
            }
            // A live stream ends normally. A list fails, since it is incomplete.
            if let Err(error) = context.check_authentication() {
                return if poll_interval.is_some() { Ok(None) } else { Err(error) };
            }
            let shared = context.shared.clone();
            shared
                .run_blocking(move || chunks(&context).map(|chunk| (chunk, (context, chunks))))
                .await
        },
    ))
}

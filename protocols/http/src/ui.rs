//! The management UI's files, which are built into the binary.

use axum::Extension;
use axum::http::request::Parts;
use axum::http::{Method, StatusCode, header};
use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use rust_embed::Embed;

use crate::connection::ConnectionContext;
use crate::error::{ApiError, Result};
use crate::{ListenerKind, csrf};

#[derive(Embed)]
#[folder = "ui"]
struct Files;

pub async fn serve_file(
    Extension(connection_context): Extension<ConnectionContext>,
    request: Parts,
) -> Result<Response> {
    let name = match request.uri.path() {
        "/" => "index.html",
        path => path.trim_start_matches('/'),
    };
    let is_allowed = connection_context.listener_kind == ListenerKind::Public
        && matches!(request.method, Method::GET | Method::HEAD);
    let file = Files::get(name).filter(|_| is_allowed).ok_or_else(ApiError::not_found)?;
    let etag = format!("\"{}\"", BASE64_URL_SAFE_NO_PAD.encode(file.metadata.sha256_hash()));
    let is_cached = csrf::get_header(&request, header::IF_NONE_MATCH)
        .is_some_and(|value| value.contains(&etag));
    let content_type = match file.metadata.mimetype() {
        text if text.starts_with("text/") => format!("{text}; charset=utf-8"),
        other => other.into(),
    };
    let headers = [
        (header::CONTENT_TYPE, content_type),
        (header::CACHE_CONTROL, "no-cache".into()),
        (header::ETAG, etag),
    ];
    Ok(match is_cached {
        true => (StatusCode::NOT_MODIFIED, headers).into_response(),
        false => (headers, file.data).into_response(),
    })
}

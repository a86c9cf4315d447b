//! Authenticates a request by its password, bearer token or session cookie.

use std::sync::Arc;

use axum::Extension;
use axum::extract::{Request, State};
use axum::http::request::Parts;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;
use subtle::ConstantTimeEq;
use trivium_broker::adapter::Peer;
use trivium_broker::admin::Admin;
use trivium_broker::{Credentials, Tag, User};

use crate::connection::ConnectionContext;
use crate::context::build_json_response;
use crate::dispatch::read_body;
use crate::error::{ApiError, Result};
use crate::limits::LOGIN_BYTES_MAX;
use crate::resources::users::describe_identity;
use crate::{ListenerKind, SharedState, csrf, json, sessions};

/// A request's login, which can be revoked while its body is read or its response is streamed.
pub struct Authentication {
    pub admin: Admin,
    /// The user's password serial at login.
    credential_serial: u32,
    /// The cookie of the browser session that the request belongs to.
    cookie: Option<String>,
}

impl Authentication {
    pub fn new(admin: Admin) -> Self {
        Self { credential_serial: admin.user().credential_serial(), admin, cookie: None }
    }

    /// Fails once the user is deleted, its token has expired, its password or tags have changed, or
    /// the browser session has ended.
    pub fn check_validity(&self, shared: &SharedState) -> Result<()> {
        let (user, now) = (self.admin.user(), shared.broker.now());
        let is_valid = user.has(Tag::Management)
            && user.credential_serial() == self.credential_serial
            && self
                .cookie
                .as_ref()
                .is_none_or(|cookie| shared.sessions.find_user(cookie, now).is_some());
        if is_valid { Ok(()) } else { Err(build_unauthorized_error()) }
    }
}

pub async fn authenticate(
    shared: &SharedState,
    connection_context: &ConnectionContext,
    request: &Parts,
) -> Result<Authentication> {
    csrf::check_same_origin(request)?;
    let broker = &shared.broker;
    let authorization = csrf::get_header(request, header::AUTHORIZATION);
    let user = match authorization.and_then(|text| text.split_once(' ')) {
        // The UI authenticates only by its cookie. Otherwise a password that the browser has cached
        // would undo a logout.
        _ if csrf::is_from_ui(request) => {
            let cookie = find_cookie(request, &connection_context.peer)
                .ok_or_else(build_unauthorized_error)?;
            let user = shared
                .sessions
                .find_user(cookie, broker.now())
                .ok_or_else(build_unauthorized_error)?;
            broker
                .check_peer(&user, &connection_context.peer)
                .map_err(|_| build_unauthorized_error())?;
            let authentication = Authentication::new(broker.admin_for(user)?);
            return Ok(Authentication { cookie: Some(cookie.into()), ..authentication });
        }
        Some((scheme, token)) if scheme.eq_ignore_ascii_case("bearer") => {
            if connection_context.peer.is_local()
                && bool::from(token.as_bytes().ct_eq(shared.server.local_token.as_bytes()))
            {
                return Ok(Authentication::new(broker.admin()));
            }
            verify_credentials(shared, connection_context, request, "", token.trim().as_bytes())
                .await?
        }
        Some((scheme, encoded)) if scheme.eq_ignore_ascii_case("basic") => {
            let decoded =
                BASE64_STANDARD.decode(encoded.trim()).map_err(|_| build_unauthorized_error())?;
            let colon = decoded
                .iter()
                .position(|&byte| byte == b':')
                .ok_or_else(build_unauthorized_error)?;
            let name = str::from_utf8(&decoded[..colon]).map_err(|_| build_unauthorized_error())?;
            verify_credentials(shared, connection_context, request, name, &decoded[colon + 1..])
                .await?
        }
        _ => return Err(build_unauthorized_error()),
    };
    Ok(Authentication::new(broker.admin_for(user)?))
}

/// `POST /api/login`.
pub async fn begin_session(
    State(shared): State<Arc<SharedState>>,
    Extension(connection_context): Extension<ConnectionContext>,
    request: Request,
) -> Result<Response> {
    #[derive(Deserialize)]
    struct Login {
        #[serde(default)]
        username: String,
        password: String,
    }
    let (request, body) = request.into_parts();
    csrf::check_same_origin(&request)?;
    let Login { username, password } = json::parse(&read_body(body, LOGIN_BYTES_MAX).await?)?;
    let user =
        verify_credentials(&shared, &connection_context, &request, &username, password.as_bytes())
            .await?;
    let admin = shared.broker.admin_for(user.clone())?;
    if let Some(previous_cookie) = find_cookie(&request, &connection_context.peer) {
        shared.sessions.remove(previous_cookie);
    }
    let value = shared.sessions.create(user, shared.broker.now());
    let cookie =
        build_cookie_header(&connection_context.peer, &value, sessions::SESSION_TTL_MS / 1000);
    Ok((cookie, build_json_response(StatusCode::OK, describe_identity(&admin).to_string()))
        .into_response())
}

/// `DELETE /api/login`.
pub async fn end_session(
    State(shared): State<Arc<SharedState>>,
    Extension(connection_context): Extension<ConnectionContext>,
    request: Parts,
) -> Result<Response> {
    csrf::check_same_origin(&request)?;
    if let Some(cookie) = find_cookie(&request, &connection_context.peer) {
        shared.sessions.remove(cookie);
    }
    Ok((StatusCode::NO_CONTENT, build_cookie_header(&connection_context.peer, "", 0))
        .into_response())
}

async fn verify_credentials(
    shared: &SharedState,
    connection_context: &ConnectionContext,
    request: &Parts,
    user: &str,
    password: &[u8],
) -> Result<User> {
    if connection_context.listener_kind != ListenerKind::Public {
        return Err(ApiError::unauthenticated("this listener does not accept logins"));
    }
    let peer = Peer {
        origin: csrf::get_origin(request, &connection_context.peer),
        ..connection_context.peer.clone()
    };
    shared
        .broker
        .log_in(Credentials::Password { user, password }, &peer)
        .await
        .map_err(|_| build_unauthorized_error())
}

/// The response omits the cause of the failure, which would reveal to an unauthenticated client
/// which users exist.
fn build_unauthorized_error() -> ApiError {
    ApiError::unauthenticated("Not_Authorized")
}

/// Browsers share cookies among a host's ports, and several brokers may run on one.
fn get_cookie_name(peer: &Peer) -> String {
    format!("trivium-{}", peer.local_address.port())
}

fn find_cookie<'a>(request: &'a Parts, peer: &Peer) -> Option<&'a str> {
    let (name, cookies) = (get_cookie_name(peer), request.headers.get(header::COOKIE)?.as_bytes());
    let mut cookies = cookies.split(|&byte| byte == b';').flat_map(str::from_utf8);
    cookies.find_map(|cookie| cookie.trim().strip_prefix(&name)?.strip_prefix('='))
}

/// Without a `Path` attribute, the cookie applies to the parent path of `login`, wherever a proxy
/// has mounted it.
fn build_cookie_header(
    peer: &Peer,
    value: &str,
    max_age_s: u64,
) -> [(header::HeaderName, String); 1] {
    let (name, secure) = (get_cookie_name(peer), if peer.is_tls { "; Secure" } else { "" });
    let cookie = format!("{name}={value}; Max-Age={max_age_s}; HttpOnly; SameSite=Strict{secure}");
    [(header::SET_COOKIE, cookie)]
}

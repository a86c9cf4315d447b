//! The HTTP listeners, and the file through which `trivium ctl` finds them.

use std::fs::{self, File};
use std::io::Write;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::task::Waker;

use anyhow::{Context, Result};
use serde_json::json;
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_util::io::InspectReader;
use trivium_broker::adapter::{Peer, generate_unique_name};
use trivium_common::crypto;
use trivium_http::{Http, IDLE_TIMEOUT, ListenerKind, REQUEST_BYTES_BEFORE_LOGIN, ServerInfo};

use super::driver::AcceptedConnection;
use super::listeners::Handler;
use super::sockets::listen;
use super::{Listener, ServerState, tls};

pub fn start(
    server_state: &Arc<ServerState>,
    addresses: &[(Listener, SocketAddr)],
    data_dir: &Path,
) -> Result<(Http, CtlFile)> {
    let (token, tls, this) =
        (generate_unique_name(""), server_state.tls.clone(), Arc::downgrade(server_state));
    let server_info = ServerInfo {
        listeners: addresses
            .iter()
            .map(|&(listener, address)| (listener.api_name(), address))
            .collect(),
        data_dir: data_dir.into(),
        local_token: token.clone(),
        certificate_expiry: Box::new(move || tls.as_ref()?.get_expiry()),
        has_connection_capacity: Box::new(move || {
            this.upgrade().is_some_and(|this| !this.connections.is_full())
        }),
        stopping: server_state.stopping.clone(),
        tasks: server_state.tasks.clone(),
    };
    let http = Http::start(server_state.broker.clone(), server_info);
    let mut http_listeners = addresses.iter().filter(|(listener, _)| *listener == Listener::Http);
    let address = match http_listeners.find_map(|&(_, address)| to_loopback_address(address)) {
        Some(address) => address,
        None => {
            let socket = listen((Ipv4Addr::LOCALHOST, 0).into(), server_state.keepalive)
                .context("cannot listen for ctl")?;
            let (address, http) = (socket.local_addr()?, http.clone());
            server_state.spawn_accept_loop(Listener::Http, socket, move |stream, connection| {
                serve(&http, None, stream, connection)
            });
            address
        }
    };
    let contents = json!({"url": format!("http://{address}"), "token": token}).to_string();
    Ok((http, CtlFile::write(data_dir.join("ctl.json"), contents)))
}

/// Returns the loopback address of a listener bound to `address`, if it has one.
fn to_loopback_address(address: SocketAddr) -> Option<SocketAddr> {
    let ip: IpAddr = match address.ip() {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => Ipv4Addr::LOCALHOST.into(),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => Ipv6Addr::LOCALHOST.into(),
        ip => ip,
    };
    ip.is_loopback().then(|| SocketAddr::new(ip, address.port()))
}

/// Serves a connection on its own task. `listener` is `None` for the private port of `trivium ctl`.
pub fn serve(
    http: &Http,
    listener: Option<Listener>,
    stream: TcpStream,
    connection: AcceptedConnection,
) {
    let (http, AcceptedConnection { address, server_state, connection_id }) =
        (http.clone(), connection);
    let listener_kind = match listener.map(Listener::handler) {
        None => ListenerKind::Local,
        Some(Handler::Prometheus) => ListenerKind::Metrics,
        Some(_) => ListenerKind::Public,
    };
    let tls = server_state.tls.as_ref().filter(|_| listener.is_some_and(Listener::is_tls));
    let tls = tls.map(|tls| tls.get_config());
    let peer = Peer::new(address, stream.local_addr().unwrap_or(address), Waker::noop().clone());
    let this = server_state.clone();
    let on_login = move || this.connections.mark_authenticated(connection_id);
    server_state.tasks.clone().spawn(async move {
        // An unauthenticated client may send any number of requests, but only one is buffered at a
        // time.
        let mut uncounted_bytes = REQUEST_BYTES_BEFORE_LOGIN;
        let stream = InspectReader::new(stream, |bytes| {
            let byte_count = bytes.len().min(uncounted_bytes);
            uncounted_bytes -= byte_count;
            server_state.connections.record_bytes(connection_id, byte_count);
        });
        let serving = async {
            let Some(tls) = tls else {
                return http.serve(stream, listener_kind, peer, on_login).await;
            };
            let handshake = timeout(IDLE_TIMEOUT, tls::accept_stream(tls, stream));
            match server_state.stopping.run_until_cancelled(handshake).await {
                Some(Ok(Ok(stream))) => {
                    http.serve(stream, listener_kind, Peer { is_tls: true, ..peer }, on_login).await
                }
                Some(Ok(Err(error))) => {
                    let cause = error.get_ref().and_then(|cause| cause.downcast_ref());
                    let hint = cause.map_or("", crypto::get_error_hint);
                    tracing::info!(peer = %address, "TLS handshake failed: {error}{hint}")
                }
                Some(Err(_)) | None => {}
            }
        };
        tokio::select! {
            () = serving => {}
            () = server_state.connections.wait_until_evicted(connection_id) => {}
        }
        server_state.connections.unregister(connection_id);
    });
}

/// Owns `ctl.json`, and removes it when dropped. `trivium ctl stop` waits for its removal, so it
/// must outlive the store.
pub struct CtlFile {
    path: PathBuf,
    contents: String,
}

impl CtlFile {
    fn write(path: PathBuf, contents: String) -> Self {
        let temporary_path = path.with_extension("new");
        (File::options().write(true).create(true).truncate(true).mode(0o600).open(&temporary_path))
            .and_then(|mut file| file.write_all(contents.as_bytes()))
            .and_then(|()| fs::rename(&temporary_path, &path))
            // A broker must start on a full disk, so that consumers can free space.
            .unwrap_or_else(|error| tracing::warn!("cannot write {}: {error}", path.display()));
        Self { path, contents }
    }
}

impl Drop for CtlFile {
    fn drop(&mut self) {
        // The data directory is unlocked by now, so another broker may have written its own file.
        if fs::read(&self.path).is_ok_and(|actual| actual == self.contents.as_bytes()) {
            let _ = fs::remove_file(&self.path);
        }
    }
}

//! TLS: the server's certificate, reloaded when its files change, and the connections that use it.

mod chain;
mod client_hello;
mod files;
mod identity;
mod layer;

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use parking_lot::Mutex;
use rustls::ServerConfig;
use tokio::sync::Notify;

pub use self::client_hello::accept_stream;
use self::files::PemFiles;
pub use self::identity::LoginFrom;
pub use self::layer::TlsLayer;
use super::reload;

/// The PEM files for TLS, and the requirements on client certificates.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TlsConfig {
    /// The server's certificate, followed by any intermediates.
    pub cert: PathBuf,
    /// The certificate's private key, unencrypted.
    pub key: PathBuf,
    /// The CA certificates that verify client certificates. Without them, no client certificate is
    /// requested.
    pub ca: Option<PathBuf>,
    /// Whether a client must present a certificate when one is requested.
    pub client_cert: ClientCert,
    /// The part of a client's certificate that names its user. By default, certificates do not
    /// authenticate.
    pub login_from: LoginFrom,
}

impl TlsConfig {
    /// TLS without client certificates.
    pub fn new(cert: impl Into<PathBuf>, key: impl Into<PathBuf>) -> Self {
        let (client_cert, login_from) = Default::default();
        Self { cert: cert.into(), key: key.into(), ca: None, client_cert, login_from }
    }
}

/// Whether clients must have a certificate. A presented certificate is always verified.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum ClientCert {
    /// Reject a client without a certificate
    #[default]
    Required,
    /// Let a client without a certificate log in with a password
    Optional,
}

/// The TLS state shared by all TLS listeners.
pub struct Tls {
    config: TlsConfig,
    /// The config for new connections, and its certificate's [expiry](PemFiles::get_expiry).
    current: Mutex<(Arc<ServerConfig>, Option<i64>)>,
    reload_requested: Notify,
}

impl Tls {
    /// Loads the files. Also returns an endless future that reloads them when they change.
    pub fn open(config: TlsConfig) -> Result<(Arc<Self>, impl Future<Output = ()>)> {
        let files = PemFiles::read(&config)?;
        let current = Mutex::new((files.load(&config)?, files.get_expiry()));
        let tls = Arc::new(Self { config, current, reload_requested: Notify::new() });
        Ok((tls.clone(), tls.watch_files(files)))
    }

    /// Returns the current config. Call it for each connection, since a reload replaces it.
    pub fn get_config(&self) -> Arc<ServerConfig> {
        self.current.lock().0.clone()
    }

    /// When the certificate in use expires, in seconds since the Unix epoch.
    pub fn get_expiry(&self) -> Option<i64> {
        self.current.lock().1
    }

    /// Requests a reload of the files, even if they are unchanged.
    pub fn reload(&self) {
        self.reload_requested.notify_one();
    }

    async fn watch_files(self: Arc<Self>, files: PemFiles) {
        let config = self.config.clone();
        let load = |files: &PemFiles| {
            let loaded = (files.load(&self.config)?, files.get_expiry());
            *self.current.lock() = loaded;
            Ok(())
        };
        let read = move || PemFiles::read(&config);
        reload::watch_files("TLS certificates", files, &self.reload_requested, read, load).await;
    }
}

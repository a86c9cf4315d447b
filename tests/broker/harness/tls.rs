//! Test certificates, and a tunnel that connects any harness client to a broker over TLS.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};
use std::{fs, io};

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::crypto::ring;
use rustls::pki_types::PrivatePkcs8KeyDer;
use rustls::{ClientConfig, RootCertStore, SupportedProtocolVersion};
use tempfile::TempDir;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use trivium::{ClientCert, Config, Listener, LoginFrom, TlsConfig};

use super::{HasListeners, with_timeout};

/// Each plaintext listener with its TLS counterpart.
pub const LISTENER_PAIRS: [(Listener, Listener); 5] = [
    (Listener::Amqp, Listener::Amqps),
    (Listener::Mqtt, Listener::Mqtts),
    (Listener::Stomp, Listener::Stomps),
    (Listener::WebStomp, Listener::WebStompTls),
    (Listener::WebMqtt, Listener::WebMqttTls),
];

/// A certificate authority. Its directory contains `ca.pem`, and `server.pem` and `server.key` for
/// localhost.
pub struct CertificateAuthority {
    issuer: CertifiedIssuer<'static, KeyPair>,
    pub directory: TempDir,
}

pub struct Identity {
    pub certificate: rcgen::Certificate,
    pub key: KeyPair,
}

impl CertificateAuthority {
    pub fn new() -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let issuer = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
        Self::from_issuer(issuer)
    }

    /// Creates an intermediate CA signed by this one. Its `server.pem` has only the leaf
    /// certificate.
    pub fn create_intermediate(&self, common_name: &str) -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(DnType::CommonName, common_name);
        let key = KeyPair::generate().unwrap();
        Self::from_issuer(CertifiedIssuer::signed_by(params, key, &self.issuer).unwrap())
    }

    fn from_issuer(issuer: CertifiedIssuer<'static, KeyPair>) -> Self {
        let authority = Self { issuer, directory: TempDir::new().unwrap() };
        let server = authority.issue_certificate("server");
        fs::write(authority.file_path("ca.pem"), authority.issuer.pem()).unwrap();
        fs::write(authority.file_path("server.pem"), server.certificate.pem()).unwrap();
        fs::write(authority.file_path("server.key"), server.key.serialize_pem()).unwrap();
        authority
    }

    pub fn file_path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    pub fn issue_certificate(&self, common_name: &str) -> Identity {
        self.issue_with_expiry(common_name, CertificateParams::default().not_after.into())
    }

    pub fn issue_with_expiry(&self, common_name: &str, expiry: SystemTime) -> Identity {
        let mut params = CertificateParams::new(["localhost".into(), "127.0.0.1".into()]).unwrap();
        params.not_after =
            rcgen::date_time_ymd(1970, 1, 1) + expiry.duration_since(UNIX_EPOCH).unwrap();
        params.use_authority_key_identifier_extension = true;
        params.distinguished_name.push(DnType::CommonName, common_name);
        let key = KeyPair::generate().unwrap();
        Identity { certificate: params.signed_by(&key, &self.issuer).unwrap(), key }
    }

    /// Adds the TLS listeners, which accept clients with a certificate from this CA or with none. A
    /// certificate's common name is the user name.
    pub fn configure_tls(&self, config: &mut Config) {
        let mut tls = TlsConfig::new(self.file_path("server.pem"), self.file_path("server.key"));
        (tls.ca, tls.client_cert) = (Some(self.file_path("ca.pem")), ClientCert::Optional);
        tls.login_from = LoginFrom::CommonName;
        config.tls = Some(tls);
        config.listeners.extend(LISTENER_PAIRS.map(|(_, tls)| (tls, ([127, 0, 0, 1], 0).into())));
    }

    /// Builds a TLS client that trusts this CA.
    pub fn build_client(&self, identity: Option<&Identity>) -> TlsClient {
        self.build_client_with_versions(rustls::DEFAULT_VERSIONS, identity)
    }

    pub fn build_client_with_versions(
        &self,
        versions: &[&'static SupportedProtocolVersion],
        identity: Option<&Identity>,
    ) -> TlsClient {
        let mut roots = RootCertStore::empty();
        roots.add(self.issuer.der().clone()).unwrap();
        #[expect(deprecated, reason = "uses the same crypto provider as the broker")]
        let builder = ClientConfig::builder_with_provider(ring::default_provider().into());
        let builder =
            builder.with_protocol_versions(versions).unwrap().with_root_certificates(roots);
        let config = match identity {
            Some(Identity { certificate, key }) => {
                let key = PrivatePkcs8KeyDer::from(key.serialize_der()).into();
                builder.with_client_auth_cert(vec![certificate.der().clone()], key).unwrap()
            }
            None => builder.with_no_client_auth(),
        };
        TlsClient(Arc::new(config).into())
    }
}

#[derive(Clone)]
pub struct TlsClient(TlsConnector);

impl TlsClient {
    pub async fn connect(&self, address: SocketAddr) -> io::Result<TlsStream<TcpStream>> {
        let stream = TcpStream::connect(address).await?;
        stream.set_nodelay(true)?;
        with_timeout("a handshake", self.0.connect(address.ip().into(), stream)).await
    }

    /// Opens local plaintext listeners, each forwarding to the matching TLS listener of `broker`.
    pub async fn open_tunnel(&self, broker: &impl HasListeners) -> Tunnel {
        let mut tunnel = Tunnel { addresses: Vec::new(), tasks: JoinSet::new() };
        for (plain, tls) in LISTENER_PAIRS {
            let local_listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
            tunnel.addresses.push((plain, local_listener.local_addr().unwrap()));
            let (client, broker_address) = (self.clone(), broker.address(tls));
            tunnel.tasks.spawn(async move {
                while let Ok((stream, _)) = local_listener.accept().await {
                    tokio::spawn(client.clone().forward_connection(stream, broker_address));
                }
            });
        }
        tunnel
    }

    async fn forward_connection(
        self,
        mut stream: TcpStream,
        broker_address: SocketAddr,
    ) -> io::Result<()> {
        stream.set_nodelay(true)?;
        tokio::io::copy_bidirectional(&mut stream, &mut self.connect(broker_address).await?)
            .await
            .map(drop)
    }
}

/// A plaintext-to-TLS proxy. Established connections stay open after it is dropped.
pub struct Tunnel {
    addresses: Vec<(Listener, SocketAddr)>,
    tasks: JoinSet<()>,
}

impl HasListeners for Tunnel {
    fn address(&self, listener: Listener) -> SocketAddr {
        self.addresses.iter().find(|(plain_listener, _)| *plain_listener == listener).unwrap().1
    }
}

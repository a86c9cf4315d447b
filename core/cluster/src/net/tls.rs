//! TLS 1.3 between nodes that share a secret. Each derives the same key from it, and accepts only
//! a peer that has that key, in both directions.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName};
use rustls::server::WebPkiClientVerifier;
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio::net::{TcpListener, TcpStream, lookup_host};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use super::{Connection, Handshake, Transport};
use crate::Error;

/// Anyone who can connect sees the public key, and can then guess secrets offline. Argon2 makes
/// each guess cost tens of milliseconds, which protects a random secret of this length.
pub const SECRET_CHARS_MIN: usize = 16;

const SERVER_NAME: &str = "cluster.trivium.invalid";

/// The bytes before the seed in a PKCS #8 Ed25519 key, as specified by RFC 8410.
const KEY_HEADER: [u8; 16] =
    [0x30, 0x2e, 2, 1, 0, 0x30, 5, 6, 3, 0x2b, 0x65, 0x70, 4, 0x22, 4, 0x20];

/// The production transport: TLS over TCP.
pub struct Tls {
    listener: TcpListener,
    acceptor: TlsAcceptor,
    connector: TlsConnector,
}

impl Tls {
    /// Listens on the first of `addresses` that can be bound.
    pub async fn listen(
        addresses: &[SocketAddr],
        secret: &str,
        provider: Arc<rustls::crypto::CryptoProvider>,
    ) -> Result<Self, Error> {
        if secret.chars().count() < SECRET_CHARS_MIN {
            return Err(Error::ShortSecret);
        }
        let to_listen_error = |cause| {
            Error::Listen(addresses.last().map(SocketAddr::to_string).unwrap_or_default(), cause)
        };
        let listener = TcpListener::bind(addresses).await.map_err(to_listen_error)?;
        let (server_config, client_config) =
            build_configs(secret, provider).map_err(io::Error::other).map_err(to_listen_error)?;
        Ok(Self {
            listener,
            acceptor: Arc::new(server_config).into(),
            connector: Arc::new(client_config).into(),
        })
    }

    /// The local address of the listener.
    pub fn address(&self) -> io::Result<SocketAddr> {
        self.listener.local_addr()
    }
}

fn build_configs(
    secret: &str,
    provider: Arc<rustls::crypto::CryptoProvider>,
) -> Result<(ServerConfig, ClientConfig), Box<dyn std::error::Error + Send + Sync>> {
    let mut seed = [0; 32];
    let derived = argon2::Argon2::default().hash_password_into(
        secret.as_bytes(),
        SERVER_NAME.as_bytes(),
        &mut seed,
    );
    derived.map_err(|error| error.to_string())?;
    let key = PrivatePkcs8KeyDer::from([&KEY_HEADER[..], &seed].concat());
    let signer = rcgen::KeyPair::from_pkcs8_der_and_sign_algo(&key, &rcgen::PKCS_ED25519)?;
    let certificate = rcgen::CertificateParams::new([SERVER_NAME.into()])?.self_signed(&signer)?;
    let chain: Vec<CertificateDer> = vec![certificate.into()];
    let mut roots = RootCertStore::empty();
    roots.add(chain[0].clone())?;
    let (roots, versions) = (Arc::new(roots), &[&rustls::version::TLS13]);
    let verifier =
        WebPkiClientVerifier::builder_with_provider(roots.clone(), provider.clone()).build()?;
    let server_config = ServerConfig::builder_with_provider(provider.clone())
        .with_protocol_versions(versions)?
        .with_client_cert_verifier(verifier)
        .with_single_cert(chain.clone(), key.clone_key().into())?;
    let client_config = ClientConfig::builder_with_provider(provider)
        .with_protocol_versions(versions)?
        .with_root_certificates(roots)
        .with_client_auth_cert(chain, key.into())?;
    Ok((server_config, client_config))
}

impl Transport for Tls {
    fn connect<'a>(&'a self, address: &'a str) -> BoxFuture<'a, io::Result<Connection>> {
        let connect = async move {
            let stream = TcpStream::connect(address).await?;
            stream.set_nodelay(true)?;
            let name = ServerName::try_from(SERVER_NAME).map_err(io::Error::other)?;
            let stream = self.connector.connect(name, stream).await.map_err(|error| match error
                .get_ref()
                .and_then(|cause| cause.downcast_ref())
            {
                Some(rustls::Error::InvalidCertificate(_)) => {
                    io::Error::new(io::ErrorKind::PermissionDenied, "it has another secret")
                }
                _ => error,
            })?;
            Ok(Box::new(stream) as Connection)
        };
        connect.boxed()
    }

    fn resolve<'a>(&'a self, address: &'a str) -> BoxFuture<'a, io::Result<Vec<String>>> {
        async move { Ok(lookup_host(address).await?.map(|address| address.to_string()).collect()) }
            .boxed()
    }

    fn accept(&self) -> BoxFuture<'_, io::Result<Handshake>> {
        let accept = async {
            let (stream, _) = self.listener.accept().await?;
            let acceptor = self.acceptor.clone();
            let handshake = async move {
                stream.set_nodelay(true)?;
                Ok(Box::new(acceptor.accept(stream).await?) as Connection)
            };
            Ok(handshake.boxed())
        };
        accept.boxed()
    }
}

//! A minimal TLS client for a byte stream.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use rustls::client::Resumption;
use rustls::{ClientConfig, ClientConnection};
use trivium_common::crypto::{Pem, provider};

use super::args::TlsArgs;

/// Builds the client configuration, or returns `None` if no CA is given.
pub fn build_config(TlsArgs { ca, cert, key, .. }: &TlsArgs) -> Result<Option<Arc<ClientConfig>>> {
    let Some(ca) = ca else { return Ok(None) };
    let builder = ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .with_root_certificates(Pem::read("--tls-ca", ca)?.parse_root_certs()?);
    let mut config = match cert.as_ref().zip(key.as_ref()) {
        Some((cert, key)) => {
            let (cert, key) = (Pem::read("--tls-cert", cert)?, Pem::read("--tls-key", key)?);
            builder
                .with_client_auth_cert(cert.parse_certificates()?, key.parse_private_key()?)
                .context(key.source)?
        }
        None => builder.with_no_client_auth(),
    };
    // Each connection simulates a separate client, so it must not resume another's session.
    config.resumption = Resumption::disabled();
    Ok(Some(config.into()))
}

/// Encrypts and decrypts TLS records. The transport does the socket I/O.
pub struct TlsSession(Box<ClientConnection>);

impl TlsSession {
    /// Performs the handshake on a blocking socket. The certificate must name the host in
    /// `address`.
    pub fn open(config: Arc<ClientConfig>, address: &str, socket: &mut TcpStream) -> Result<Self> {
        let host = address.rsplit_once(':').map_or(address, |(host, _)| host);
        let name = host.trim_matches(['[', ']']).to_owned().try_into()?;
        let mut connection = ClientConnection::new(config, name)?;
        connection.set_buffer_limit(None);
        while connection.is_handshaking() {
            match connection.complete_io(socket) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    bail!("the broker did not answer the TLS handshake")
                }
                result => result.context("the TLS handshake failed")?,
            };
        }
        Ok(Self(connection.into()))
    }

    /// Replaces `bytes[start..]` with its encrypted records.
    pub fn encrypt(&mut self, bytes: &mut Vec<u8>, start: usize) -> Result<()> {
        self.0.writer().write_all(&bytes[start..])?;
        bytes.truncate(start);
        while self.0.wants_write() {
            self.0.write_tls(bytes)?;
        }
        Ok(())
    }

    /// Returns the plaintext of the records that `input` completes.
    pub fn decrypt(&mut self, mut input: &[u8]) -> Result<Vec<u8>> {
        let mut plaintext = Vec::with_capacity(input.len());
        while !input.is_empty() && self.0.read_tls(&mut input)? > 0 {
            let start = plaintext.len();
            plaintext.resize(start + self.0.process_new_packets()?.plaintext_bytes_to_read(), 0);
            self.0.reader().read_exact(&mut plaintext[start..])?;
        }
        Ok(plaintext)
    }
}

//! Builds rustls's config from PEM files, with errors that name the invalid file.

use std::sync::Arc;

use anyhow::{Result, anyhow};
use rustls::ServerConfig;
use rustls::pki_types::CertificateDer;
use rustls::server::danger::ClientCertVerifier;
use rustls::server::{NoServerSessionStorage, WebPkiClientVerifier};
use trivium_common::crypto::{Pem, get_error_hint, provider};
use x509_parser::parse_x509_certificate;

use super::chain::complete_chain;
use super::{ClientCert, TlsConfig};

/// A snapshot of the files' contents.
#[derive(PartialEq)]
pub struct PemFiles {
    cert: Pem,
    key: Pem,
    ca: Option<Pem>,
}

impl PemFiles {
    pub fn read(config: &TlsConfig) -> Result<Self> {
        Ok(Self {
            cert: Pem::read("tls-cert", &config.cert)?,
            key: Pem::read("tls-key", &config.key)?,
            ca: config.ca.as_deref().map(|path| Pem::read("tls-ca", path)).transpose()?,
        })
    }

    /// Returns the earliest expiry in the server's certificate chain, in seconds since the Unix
    /// epoch.
    pub fn get_expiry(&self) -> Option<i64> {
        let chain = self.build_chain().ok()?;
        let parsed = chain.iter().flat_map(|certificate| parse_x509_certificate(certificate));
        parsed.map(|(_, certificate)| certificate.validity().not_after.timestamp()).min()
    }

    /// Builds the rustls config, and logs the certificate's subject and validity.
    pub fn load(&self, config: &TlsConfig) -> Result<Arc<ServerConfig>> {
        let (chain, key) = (self.build_chain()?, self.key.parse_private_key()?);
        let (cert_file, key_file) = (&self.cert.source, &self.key.source);
        let builder = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(self.build_verifier(config.client_cert)?);
        let mut loaded =
            builder.with_single_cert(chain.clone(), key).map_err(|error| match error {
                rustls::Error::InconsistentKeys(_) => {
                    anyhow!("{key_file} is not the key of the first certificate in {cert_file}")
                }
                rustls::Error::InvalidCertificate(_) => {
                    anyhow!(
                        "{cert_file}: the first certificate is unusable{}",
                        get_error_hint(&error)
                    )
                }
                _ => anyhow!("{key_file}: use RSA of 2048 to 4096 bits, P-256, P-384 or Ed25519"),
            })?;
        // A resumed session skips verification, so it would outlive its client certificate.
        if self.ca.is_some() {
            loaded.session_storage = Arc::new(NoServerSessionStorage {});
            loaded.send_tls13_tickets = 0;
        }
        let (_, leaf) = parse_x509_certificate(&chain[0])?;
        let (subject, validity) = (leaf.subject(), leaf.validity());
        let (from, until) = (validity.not_before, validity.not_after);
        match validity.is_valid() {
            true => tracing::info!("loaded the TLS certificate {subject}, valid until {until}"),
            false => {
                tracing::warn!("the TLS certificate {subject} is valid only {from} to {until}")
            }
        }
        Ok(Arc::new(loaded))
    }

    fn build_chain(&self) -> Result<Vec<CertificateDer<'static>>> {
        let mut chain = self.cert.parse_certificates()?;
        if let Some(ca) = &self.ca {
            complete_chain(&mut chain, &ca.parse_certificates()?);
        }
        Ok(chain)
    }

    fn build_verifier(&self, client_cert: ClientCert) -> Result<Arc<dyn ClientCertVerifier>> {
        let Some(ca) = &self.ca else { return Ok(WebPkiClientVerifier::no_client_auth()) };
        let builder =
            WebPkiClientVerifier::builder_with_provider(ca.parse_root_certs()?.into(), provider());
        Ok(match client_cert {
            ClientCert::Required => builder.build()?,
            ClientCert::Optional => builder.allow_unauthenticated().build()?,
        })
    }
}

//! The TLS code shared by the broker and its clients: the crypto provider, and PEM parsing.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use bytesize::ByteSize;
use rustls::crypto::{CryptoProvider, ring};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, TrustAnchor};
use rustls::{CertificateError, RootCertStore};
use x509_parser::parse_x509_certificate;
use x509_parser::public_key::PublicKey;

use crate::text_file;

/// A bundle of all public CAs is a twentieth of this.
const PEM_SIZE_MAX: ByteSize = ByteSize::mib(4);

/// The keys whose signatures [`provider`] can verify.
const SUPPORTED_KEYS: &str = "RSA of 2048 to 8192 bits, P-256, P-384 or Ed25519";

/// Returns the cryptography provider of every TLS client and server.
#[expect(deprecated, reason = "ring has no post-quantum key exchange, but it is small to build")]
pub fn provider() -> Arc<CryptoProvider> {
    Arc::new(ring::default_provider())
}

/// Returns a hint for a certificate error that rustls does not explain. Before OpenSSL 3.2, the
/// usual commands create X.509 version 1 certificates.
pub fn get_error_hint(error: &rustls::Error) -> &'static str {
    match error {
        rustls::Error::InvalidCertificate(CertificateError::Other(_)) => {
            "; it must be X.509 version 3, and not an authority's own"
        }
        rustls::Error::InvalidCertificate(
            CertificateError::UnsupportedSignatureAlgorithmContext { .. }
            | CertificateError::UnsupportedSignatureAlgorithmForPublicKeyContext { .. },
        ) => "; P-521 and Ed448 keys, SHA-1, and ECDSA with SHA-512 are not supported in a chain",
        _ => "",
    }
}

fn has_supported_key_type(anchor: &TrustAnchor<'_>) -> bool {
    // The key info begins with the tag and the one-byte length of its algorithm identifier.
    let identifier = anchor.subject_public_key_info.get(2..).unwrap_or_default();
    let algorithms = provider().signature_verification_algorithms.all;
    algorithms.iter().any(|algorithm| identifier.starts_with(&algorithm.public_key_alg_id()))
}

/// The contents of a PEM file, and its origin.
#[derive(PartialEq)]
pub struct Pem {
    /// The setting and the path, for errors.
    pub source: String,
    text: String,
}

/// The parser's errors are omitted, since they quote the file.
impl Pem {
    /// Reads the file at `path`. `setting` is the flag or key that errors name.
    pub fn read(setting: &str, path: &Path) -> Result<Self> {
        let text = text_file::read(path, PEM_SIZE_MAX)
            .with_context(|| format!("{setting} needs a PEM file"))?;
        Ok(Self { source: format!("{setting} {}", path.display()), text })
    }

    /// Returns the file's certificates, and fails if there is none.
    pub fn parse_certificates(&self) -> Result<Vec<CertificateDer<'static>>> {
        let Self { source, text } = self;
        let certificates =
            Result::<Vec<_>, _>::from_iter(CertificateDer::pem_slice_iter(text.as_bytes()));
        let certificates = certificates.ok().filter(|certificates| {
            certificates.iter().all(|der| parse_x509_certificate(der).is_ok())
        });
        let Some(certificates) = certificates else {
            bail!("{source}: a certificate in it is damaged or cut short")
        };
        ensure!(!certificates.is_empty(), "{source}: it has no BEGIN CERTIFICATE line");
        Ok(certificates)
    }

    /// Parses the file's CA certificates. One with an unsupported key causes a warning, since
    /// public bundles have some, or an error if the file has no other CA.
    pub fn parse_root_certs(&self) -> Result<RootCertStore> {
        let (mut roots, mut problems) = (RootCertStore::empty(), Vec::new());
        for der in self.parse_certificates()? {
            roots.add(der.clone()).with_context(|| self.source.clone())?;
            let (_, certificate) = parse_x509_certificate(&der)?;
            let is_supported = match certificate.public_key().parsed() {
                Ok(PublicKey::RSA(key)) if !(2048..=8192).contains(&key.key_size()) => false,
                _ => roots.roots.last().is_some_and(has_supported_key_type),
            };
            if !is_supported {
                let (source, subject) = (&self.source, certificate.subject());
                problems.push(format!(
                    "{source}: cannot verify certificates signed by {subject}, whose key is not \
                     {SUPPORTED_KEYS}"
                ));
            }
        }
        ensure!(problems.len() < roots.len(), "{}", problems.join("; "));
        problems.iter().for_each(|problem| tracing::warn!("{problem}"));
        Ok(roots)
    }

    /// Returns the file's first private key, and fails if it is missing or encrypted.
    pub fn parse_private_key(&self) -> Result<PrivateKeyDer<'static>> {
        let Self { source, text } = self;
        if text.contains("BEGIN ENCRYPTED") || text.contains("4,ENCRYPTED") {
            bail!(
                "{source}: the key is encrypted; `openssl pkey` writes it without its passphrase"
            );
        }
        let key = PrivateKeyDer::from_pem_slice(text.as_bytes()).ok();
        key.with_context(|| format!("{source}: it has no complete private key"))
    }
}

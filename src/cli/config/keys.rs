//! The JWT verification keys, reloaded when their files change.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use tokio::sync::Notify;
use trivium_broker::{TokenKey, TokenKeys};
use trivium_common::{Secret, text_file};
use x509_parser::pem::parse_x509_pem;

use crate::server::reload;

/// A key set with a certificate chain for each of its keys is a few dozen KiB.
const FILE_SIZE_MAX: ByteSize = ByteSize::mib(1);

/// The secret and the files that provide the keys.
#[derive(Clone)]
pub struct KeySources {
    pub secret: Option<Secret>,
    pub pem_files: Vec<PathBuf>,
    pub jwks_file: Option<PathBuf>,
}

impl KeySources {
    pub fn load_keys(&self) -> Result<TokenKeys> {
        let keys = TokenKeys::default();
        keys.set(self.parse_keys(&self.read_files()?)?);
        Ok(keys)
    }

    /// Updates `keys` whenever the files change. Returns immediately if there are no files.
    pub async fn watch_files(self, keys: TokenKeys) {
        if self.iter_files().next().is_some() {
            let load = |texts: &Vec<String>| self.parse_keys(texts).map(|parsed| keys.set(parsed));
            let (this, unused_trigger) = (self.clone(), Notify::new());
            reload::watch_files(
                "keys for tokens",
                Vec::new(),
                &unused_trigger,
                move || this.read_files(),
                load,
            )
            .await;
        }
    }

    fn iter_files(&self) -> impl Iterator<Item = &PathBuf> {
        self.pem_files.iter().chain(&self.jwks_file)
    }

    fn read_files(&self) -> Result<Vec<String>> {
        self.iter_files().map(|path| text_file::read(path, FILE_SIZE_MAX)).collect()
    }

    fn parse_keys(&self, texts: &[String]) -> Result<Vec<TokenKey>> {
        let mut keys = Vec::new();
        if let Some(secret) = &self.secret {
            keys.push(TokenKey::shared(secret.reveal().as_bytes()).context("jwt-secret")?);
        }
        for (index, (path, text)) in self.iter_files().zip(texts).enumerate() {
            let parsed = match index < self.pem_files.len() {
                true => parse_pem_keys(text),
                false => TokenKey::from_jwks(text).map_err(Into::into),
            };
            keys.extend(parsed.with_context(|| path.display().to_string())?);
        }
        Ok(keys)
    }
}

/// The key of each PEM block in `text`. Of a certificate chain only the first key is used, because
/// the CAs that follow it are not issuers of tokens.
fn parse_pem_keys(text: &str) -> Result<Vec<TokenKey>> {
    const BEGIN: &str = "-----BEGIN ";
    let (mut keys, mut previous_issuer) = (Vec::new(), None);
    for (index, rest) in text.split(BEGIN).enumerate().skip(1) {
        let block = [BEGIN, rest].concat();
        let (subject, issuer) = parse_certificate_names(&block).unzip();
        if subject.is_none() || subject != previous_issuer {
            let key = TokenKey::from_pem(block.as_bytes());
            keys.push(key.with_context(|| format!("PEM block {index}"))?);
        }
        // A self-signed certificate ends its chain, and its renewal may have the same name.
        previous_issuer = issuer.filter(|issuer| Some(issuer) != subject.as_ref());
    }
    ensure!(!keys.is_empty(), "this is not a public key in PEM: it has no BEGIN line");
    Ok(keys)
}

/// The subject and the issuer in DER, if `block` is a certificate.
fn parse_certificate_names(block: &str) -> Option<(Vec<u8>, Vec<u8>)> {
    let (_, pem) = parse_x509_pem(block.as_bytes()).ok()?;
    let certificate = pem.parse_x509().ok()?;
    Some((certificate.subject().as_raw().into(), certificate.issuer().as_raw().into()))
}

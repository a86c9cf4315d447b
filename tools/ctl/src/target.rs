//! Selects the broker and the credentials.

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs, io};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;
use trivium_common::crypto::Pem;
use ureq::http::Uri;
use ureq::tls::{Certificate, RootCerts};

use super::error::{CtlError, ExitStatus, Result};

/// Returns the data directory that `trivium serve` would use with the given `--data-dir` and
/// `--config`. The caller supplies it, because the server's settings are not part of this crate.
pub type DataDirResolver =
    fn(data_dir: Option<&Path>, config: Option<&Path>) -> anyhow::Result<PathBuf>;

#[derive(clap::Args)]
pub struct Target {
    /// The data directory of a broker on this machine, which then needs no password
    #[arg(long, global = true, value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// The configuration file that names the data directory
    #[arg(long, global = true, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The HTTP API of a remote broker, such as https://broker:15671 [env: TRIVIUM_CTL_URL]
    #[arg(long, global = true)]
    url: Option<String>,
    /// The user to log in as [env: TRIVIUM_CTL_USER]
    #[arg(long, global = true)]
    user: Option<String>,
    /// The user's password [env: TRIVIUM_CTL_PASSWORD]
    #[arg(long, global = true)]
    password: Option<String>,
    /// Trust the CA certificates in this PEM file instead of the public ones [env:
    /// TRIVIUM_CTL_CA_FILE]
    #[arg(long, global = true, value_name = "FILE")]
    ca_file: Option<String>,
    /// The timeout in seconds, or `infinity`
    #[arg(short, long, global = true, value_name = "SECONDS", value_parser = parse_timeout)]
    pub timeout: Option<Duration>,
}

fn parse_timeout(text: &str) -> std::result::Result<Duration, &'static str> {
    /// Represents an infinite timeout, and can still be added to an `Instant` without overflow.
    const CENTURY_SECONDS: f64 = 100.0 * 365.0 * 86_400.0;
    match text.parse::<f64>() {
        Ok(seconds) if seconds > 0.0 => Ok(Duration::from_secs_f64(seconds.min(CENTURY_SECONDS))),
        _ => Err("expected a positive number of seconds, or `infinity`"),
    }
}

impl Target {
    /// Returns `flag`, or else the environment variable `TRIVIUM_CTL_{name}`. The variables
    /// describe a remote broker, so `--data-dir` or `--config` without `--url` disables them all.
    fn get_setting(&self, flag: &Option<String>, name: &str) -> Option<String> {
        let is_local = self.url.is_none() && (self.data_dir.is_some() || self.config.is_some());
        let variable = env::var(format!("TRIVIUM_CTL_{name}")).ok();
        flag.clone().or(variable.filter(|value| !is_local && !value.is_empty()))
    }

    /// Returns `--user` for a command that takes it as its own argument. It also remains the login
    /// user if there is a password and no `TRIVIUM_CTL_USER`.
    pub fn take_user_argument(&mut self) -> Option<String> {
        let has_password = self.get_setting(&self.password, "PASSWORD").is_some();
        match has_password && self.get_setting(&None, "USER").is_none() {
            true => self.user.clone(),
            false => self.user.take(),
        }
    }

    pub fn resolve_endpoint(&self, resolve_data_dir: DataDirResolver) -> Result<Endpoint> {
        let url = self.get_setting(&self.url, "URL");
        let user = self.get_setting(&self.user, "USER");
        let basic_authorization = match (user, self.get_setting(&self.password, "PASSWORD")) {
            (None, None) if url.is_none() => None,
            (Some(user), Some(password)) => {
                Some(format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:{password}"))))
            }
            _ => {
                let text = "to log in, give both --user and --password, \
                            or TRIVIUM_CTL_USER and TRIVIUM_CTL_PASSWORD";
                return Err(CtlError::new(ExitStatus::Usage, text));
            }
        };
        if let (Some(url), Some(basic_authorization)) = (url, &basic_authorization) {
            return Ok(Endpoint {
                url: parse_base_url(&url)?,
                authorization: basic_authorization.clone(),
                ctl_file: None,
            });
        }
        let data_dir = resolve_data_dir(self.data_dir.as_deref(), self.config.as_deref());
        let data_dir =
            data_dir.map_err(|error| CtlError::new(ExitStatus::Usage, format!("{error:#}")))?;
        let ctl_file = CtlFile::read(data_dir.join("ctl.json"))?;
        let authorization =
            basic_authorization.unwrap_or_else(|| format!("Bearer {}", ctl_file.token));
        Ok(Endpoint {
            url: parse_base_url(&ctl_file.url)?,
            authorization,
            ctl_file: Some(ctl_file),
        })
    }

    pub fn load_root_certs(&self) -> Result<RootCerts> {
        let Some(file) = self.get_setting(&self.ca_file, "CA_FILE") else {
            return Ok(RootCerts::WebPki);
        };
        let certificates = Pem::read("--ca-file", file.as_ref())
            .and_then(|pem| pem.parse_certificates())
            .map_err(|error| CtlError::new(ExitStatus::BadData, format!("{error:#}")))?;
        let certificates: Vec<_> =
            certificates.iter().map(|der| Certificate::from_der(der).to_owned()).collect();
        Ok(RootCerts::new_with_certs(&certificates))
    }
}

/// A broker's URL, and the `Authorization` header for it.
pub struct Endpoint {
    pub url: String,
    pub authorization: String,
    /// Present if the broker was found through its data directory.
    pub ctl_file: Option<CtlFile>,
}

/// The `ctl.json` file, which a broker keeps in its data directory while it runs.
#[derive(Deserialize)]
pub struct CtlFile {
    url: String,
    token: String,
    #[serde(skip)]
    file: PathBuf,
}

impl CtlFile {
    fn read(file: PathBuf) -> Result<Self> {
        let error = match fs::read(&file).and_then(|bytes| Ok(serde_json::from_slice(&bytes)?)) {
            Ok(ctl_file) => return Ok(Self { file, ..ctl_file }),
            Err(error) => error,
        };
        let (exit, hint) = match error.kind() {
            io::ErrorKind::PermissionDenied => {
                (ExitStatus::NoPermission, "Run as the broker's user")
            }
            _ => (
                ExitStatus::Unavailable,
                "Start the broker, name its data directory with --data-dir",
            ),
        };
        let file = file.display();
        let text =
            format!("cannot read {file}: {error}. {hint}, or give --url, --user and --password.");
        Err(CtlError::new(exit, text))
    }

    /// Whether the file still has the same token, so that the broker has neither stopped nor
    /// restarted.
    pub fn is_current(&self) -> bool {
        Self::read(self.file.clone()).is_ok_and(|current| current.token == self.token)
    }
}

/// Returns the URL to which `/api/...` is appended. Errors quote it, so it must not contain a
/// password.
fn parse_base_url(url: &str) -> Result<String> {
    let is_valid = url.parse::<Uri>().is_ok_and(|uri| {
        matches!(uri.scheme_str(), Some("http" | "https")) && !url.contains(['@', '?', '#'])
    });
    if !is_valid {
        let text =
            "--url takes the form http://HOST:PORT or https://HOST:PORT, with no login in it";
        return Err(CtlError::new(ExitStatus::Usage, text));
    }
    let url = url.trim_end_matches('/');
    let has_path = url.matches('/').count() > 2;
    Ok(url.strip_suffix("/api").filter(|_| has_path).unwrap_or(url).to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn base_url_is_normalized_and_rejects_credentials() {
        for (url, base) in [
            ("http://h:1/", "http://h:1"),
            ("https://h/broker/api/", "https://h/broker"),
            ("http://api", "http://api"),
        ] {
            assert_eq!(parse_base_url(url).unwrap(), base);
        }
        for url in ["h:1", "amqp://h", "http://user:secret@h", ""] {
            assert!(!parse_base_url(url).unwrap_err().message.contains("secret"));
        }
    }
}

//! The authentication settings.

use std::num::NonZeroU32;
use std::path::PathBuf;

use anyhow::{Result, bail};
use trivium_broker::{AccessSettings, TokenSettings, check_user_name};

use super::keys::KeySources;
use crate::Secret;

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// The administrator that is created in a new data directory, instead of guest
    #[arg(long, value_name = "NAME", value_parser = parse_user_name)]
    admin_user: Option<String>,
    /// The password of --admin-user
    #[arg(long, value_name = "PASSWORD")]
    admin_password: Option<Secret>,
    /// The user for clients that send no credentials [default: guest, from this machine only]
    #[arg(long, value_name = "NAME", value_parser = parse_user_name)]
    anonymous_user: Option<String>,
    /// Hash all passwords with argon2, not only those of users with a management tag
    #[arg(long)]
    argon2_throughout: bool,
    /// Maximum failed logins per minute, for each client address and user
    #[arg(long, value_name = "COUNT", default_value = "60")]
    max_password_guesses: NonZeroU32,
    /// Accept JSON Web Tokens that are signed with this shared key, of 32 bytes or more
    #[arg(long, value_name = "KEY")]
    jwt_secret: Option<Secret>,
    /// Accept tokens that this PEM public key verifies; may be repeated
    #[arg(long, value_name = "FILE")]
    jwt_public_key: Vec<PathBuf>,
    /// Accept tokens that a key in this JSON Web Key Set verifies
    #[arg(long, value_name = "FILE")]
    jwt_jwks: Option<PathBuf>,
    /// The audience of tokens, and the prefix of their scopes
    #[arg(long, value_name = "ID", default_value = "rabbitmq")]
    jwt_resource_server_id: String,
    /// The required issuer of tokens [default: any]
    #[arg(long, value_name = "ISSUER")]
    jwt_issuer: Option<String>,
    /// The claim that names a token's user [default: sub, or else client_id]
    #[arg(long, value_name = "CLAIM")]
    jwt_user_claim: Option<String>,
}

impl Options {
    pub fn build_settings(&self) -> Result<AccessSettings> {
        let first_administrator = match (&self.admin_user, &self.admin_password) {
            (None, None) => None,
            (Some(user), Some(password)) if !password.reveal().is_empty() => {
                Some((user.clone(), password.reveal().into()))
            }
            _ => bail!("a first administrator needs both admin-user and admin-password"),
        };
        Ok(AccessSettings {
            first_administrator,
            anonymous_user: self.anonymous_user.clone(),
            argon2_throughout: self.argon2_throughout,
            failed_logins_per_minute: self.max_password_guesses,
            tokens: TokenSettings {
                keys: self.get_key_sources().load_keys()?,
                resource_server_id: self.jwt_resource_server_id.clone(),
                issuer: self.jwt_issuer.clone(),
                user_claim: self.jwt_user_claim.clone(),
            },
            ..AccessSettings::default()
        })
    }

    pub fn get_key_sources(&self) -> KeySources {
        KeySources {
            secret: self.jwt_secret.clone(),
            pem_files: self.jwt_public_key.clone(),
            jwks_file: self.jwt_jwks.clone(),
        }
    }
}

fn parse_user_name(text: &str) -> trivium_broker::Result<String> {
    check_user_name(text).map(|()| text.into())
}

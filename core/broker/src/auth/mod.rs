//! Authentication and authorization.
//!
//! A [`Login`] resolves [`Credentials`] to a [`User`]. The user's [`VhostPermissions`] are
//! immutable: an operator's change invalidates them, and each client's [`CachedPermissions`] then
//! fetches the new ones.

pub(crate) mod allowed;
pub(crate) mod automaton;
pub(crate) mod guest;
pub(crate) mod messages;
pub(crate) mod password;
pub(crate) mod permission_pattern;
pub(crate) mod permissions;
pub(crate) mod principal;
pub(crate) mod rate_limit;
pub(crate) mod scope;
pub(crate) mod token;
pub(crate) mod user;
pub(crate) mod user_record;
pub(crate) mod users;
pub(crate) mod verifier;

use std::num::NonZeroU32;
use std::time::Duration;

pub use token::TokenSettings;

/// Authentication settings.
#[derive(Clone)]
pub struct AccessSettings {
    /// The name and password of the user created at a data directory's first start, instead of
    /// `guest`.
    pub first_administrator: Option<(String, String)>,
    /// Whether the first start creates `guest` if `first_administrator` is `None`.
    pub creates_guest: bool,
    /// The user for clients without credentials, from any address. If `None`, they log in as
    /// `guest`.
    pub anonymous_user: Option<String>,
    /// Whether all passwords are hashed with argon2, and not only those of users with a management
    /// tag.
    pub argon2_throughout: bool,
    /// The time from the start of a login to its rejection. It should exceed an argon2 check, whose
    /// duration would otherwise reveal which users exist.
    pub rejection_delay: Duration,
    /// How many distinct wrong passwords one address may try for one user per minute.
    pub failed_logins_per_minute: NonZeroU32,
    /// Which JSON Web Tokens are accepted as passwords.
    pub tokens: TokenSettings,
}

impl Default for AccessSettings {
    fn default() -> Self {
        Self {
            first_administrator: None,
            creates_guest: true,
            anonymous_user: None,
            argon2_throughout: false,
            rejection_delay: Duration::from_secs(1),
            failed_logins_per_minute: const { NonZeroU32::new(60).unwrap() },
            tokens: TokenSettings::default(),
        }
    }
}

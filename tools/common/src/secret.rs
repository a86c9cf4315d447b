//! Passwords and keys, kept out of logs and errors by their type.

use std::fmt;

/// A string without `Display`, whose `Debug` output is redacted. Errors never quote a setting of
/// this type.
#[derive(Clone)]
pub struct Secret(String);

impl Secret {
    /// Returns the secret text.
    pub fn reveal(&self) -> &str {
        &self.0
    }
}

impl From<&str> for Secret {
    fn from(text: &str) -> Self {
        Self(text.into())
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<secret>")
    }
}

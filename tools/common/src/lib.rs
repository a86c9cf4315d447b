//! The code that the server, `trivium ctl` and `trivium bench` share.
//!
//! [`crypto`] selects the TLS provider and parses [PEM files](crypto::Pem), [`text_file`] reads
//! files that users edit, and [`Secret`] keeps passwords out of logs and errors.

pub mod crypto;
mod secret;
pub mod text_file;

pub use secret::Secret;

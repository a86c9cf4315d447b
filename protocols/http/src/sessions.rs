//! The sessions of browsers that have logged in.

use parking_lot::Mutex;
use sha2::{Digest, Sha256};
use trivium_broker::adapter::generate_unique_name;
use trivium_broker::{Timestamp, User};

/// Eight hours, as in RabbitMQ. An open page polls, so use does not extend a session.
pub const SESSION_TTL_MS: u64 = 8 * 60 * 60 * 1000;

/// A login beyond `PER_USER_MAX` ends that user's oldest session; one beyond `SESSIONS_MAX` ends
/// the oldest of all.
const PER_USER_MAX: usize = 32;
const SESSIONS_MAX: usize = 4096;

/// Oldest first.
#[derive(Default)]
pub struct Sessions(Mutex<Vec<Session>>);

struct Session {
    /// The SHA-256 of the cookie, so that the timing of a comparison reveals nothing about the
    /// cookie.
    digest: [u8; 32],
    user: User,
    /// The user's password serial at login. A change of its password or tags ends the session.
    credential_serial: u32,
    expires_at: Timestamp,
}

impl Sessions {
    /// Creates a session, and returns the value of its cookie.
    pub fn create(&self, user: User, now: Timestamp) -> String {
        let mut sessions = self.0.lock();
        sessions.retain(|session| session.expires_at > now);
        let is_same_user = |session: &Session| session.user.name() == user.name();
        if sessions.iter().filter(|session| is_same_user(session)).count() >= PER_USER_MAX {
            sessions.extract_if(.., |session| is_same_user(session)).next();
        } else if sessions.len() >= SESSIONS_MAX {
            sessions.remove(0);
        }
        let cookie = generate_unique_name("");
        let credential_serial = user.credential_serial();
        sessions.push(Session {
            digest: hash_cookie(&cookie),
            user,
            credential_serial,
            expires_at: now.after(SESSION_TTL_MS),
        });
        cookie
    }

    pub fn find_user(&self, cookie: &str, now: Timestamp) -> Option<User> {
        let (digest, sessions) = (hash_cookie(cookie), self.0.lock());
        let session = sessions.iter().find(|session| session.digest == digest)?;
        let is_valid = session.expires_at > now
            && session.credential_serial == session.user.credential_serial();
        is_valid.then(|| session.user.clone())
    }

    pub fn remove(&self, cookie: &str) {
        let digest = hash_cookie(cookie);
        self.0.lock().retain(|session| session.digest != digest);
    }
}

fn hash_cookie(cookie: &str) -> [u8; 32] {
    Sha256::digest(cookie).into()
}

//! Authenticates credentials. Most logins complete immediately. One that needs argon2 waits for the
//! [verifier](crate::auth::verifier), and every rejection is delayed until a fixed time after the login's
//! start.

use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};

use parking_lot::Mutex;

use super::{Broker, BrokerInner};
use crate::auth::guest::GUEST;
use crate::auth::password::{Algorithm, Password};
use crate::auth::token::KeyListener;
use crate::auth::user::User;
use crate::auth::{guest, token};
use crate::context::outbox::Signal;
use crate::model::clock::Timestamp;
use crate::model::error::{Error, Result, broker_error};
use crate::model::limits::NAME_BYTES_MAX;
use crate::model::message::table::Table;
use crate::model::peer::{Peer, get_network};
use crate::model::timers::Timer;

/// The credentials that a client presents.
#[derive(Clone, Copy)]
pub enum Credentials<'a> {
    /// No credentials. The client becomes the configured anonymous user, or else `guest` with its
    /// default password.
    Anonymous,
    /// A name and a password, or any name and a token.
    Password {
        /// The user's name.
        user: &'a str,
        /// The user's password.
        password: &'a [u8],
    },
    /// The name in the client's [certificate](Peer::certificate_name).
    Certificate,
    /// A name without a password, which is not authenticated. The client becomes the configured
    /// anonymous user if there is one.
    NameOnly(&'a str),
}

impl<'a> Credentials<'a> {
    /// Classifies `user` and `password`, for protocols in which either may be empty.
    pub fn from_user_and_password(user: &'a str, password: &'a [u8], peer: &Peer) -> Self {
        match (user, password, peer.certificate_name.as_deref()) {
            (_, [], Some(certificate_name)) if user.is_empty() || user == certificate_name => {
                Self::Certificate
            }
            ("", [], None) => Self::Anonymous,
            (_, [], _) => Self::NameOnly(user),
            _ => Self::Password { user, password },
        }
    }
}

/// A login that may still be pending. It needs no particular async runtime. Its error is only for
/// the log: a client must not learn whether the name or the password was wrong.
pub struct Login {
    broker: Broker,
    address: SocketAddr,
    reject_at: Timestamp,
    state: State,
}

enum State {
    Accepted(User),
    Verifying(User, Arc<Mutex<VerifyResult>>),
    Rejected(Error, Option<Timer>),
}

#[derive(Default)]
struct VerifyResult {
    result: Option<Result<()>>,
    waker: Option<Waker>,
}

/// The verifier's side of a [`VerifyResult`]. It sends on drop, and therefore also if the job is
/// rejected.
struct ResultSender(std::sync::Weak<Mutex<VerifyResult>>, Result<()>);

impl Drop for ResultSender {
    fn drop(&mut self) {
        let Some(shared) = self.0.upgrade() else { return };
        let mut shared = shared.lock();
        shared.result = Some(self.1.clone());
        let waker = shared.waker.take();
        drop(shared);
        if let Some(waker) = waker {
            waker.wake();
        }
    }
}

impl Login {
    /// Returns the result, or registers `waker` to be woken when the login should be polled again.
    pub fn poll_with(&mut self, waker: &Waker) -> Poll<Result<User>> {
        if let State::Verifying(user, shared) = &self.state {
            let mut shared = shared.lock();
            shared.waker = Some(waker.clone());
            let result = ready!(shared.result.take().map_or(Poll::Pending, Poll::Ready));
            drop(shared);
            self.state = State::from_result(result.map(|()| user.clone()), self.address);
        }
        match &mut self.state {
            State::Accepted(user) => Poll::Ready(Ok(user.clone())),
            State::Rejected(error, _) if self.broker.now() >= self.reject_at => {
                Poll::Ready(Err(error.clone()))
            }
            State::Rejected(_, timer) => {
                let (timers, waker) = (self.broker.timers(), waker.clone());
                let new = timers.schedule(self.reject_at, || waker.wake());
                if let Some(old) = timer.replace(new) {
                    timers.cancel(old);
                }
                Poll::Pending
            }
            State::Verifying(..) => Poll::Pending,
        }
    }
}

impl Future for Login {
    type Output = Result<User>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<User>> {
        self.poll_with(cx.waker())
    }
}

impl Drop for Login {
    fn drop(&mut self) {
        if let State::Rejected(_, Some(timer)) = self.state {
            self.broker.timers().cancel(timer);
        }
    }
}

impl State {
    fn from_result(result: Result<User>, peer: SocketAddr) -> Self {
        result.map(Self::Accepted).unwrap_or_else(|error| {
            tracing::warn!(%peer, "login refused: {error}");
            Self::Rejected(error, None)
        })
    }
}

impl Broker {
    /// Begins to authenticate a client. Never blocks.
    pub fn log_in(&self, credentials: Credentials<'_>, peer: &Peer) -> Login {
        let (access, address) = (&self.settings().access, peer.address);
        let reject_at = self.now().after(access.rejection_delay.as_millis() as u64);
        let state = match (credentials, &access.anonymous_user) {
            (Credentials::Password { user, password }, _) => {
                self.log_in_by_secret(user, password, peer)
            }
            (Credentials::Anonymous, None) => {
                self.log_in_by_password(GUEST, GUEST.as_bytes(), peer)
            }
            (Credentials::NameOnly(user), None) => self.log_in_by_password(user, b"", peer),
            (Credentials::Anonymous | Credentials::NameOnly(_), Some(user)) => {
                self.log_in_by_name(Some(user), peer)
            }
            (Credentials::Certificate, _) => {
                self.log_in_by_name(peer.certificate_name.as_deref(), peer)
            }
        };
        let state = state.unwrap_or_else(|error| State::from_result(Err(error), address));
        Login { broker: self.clone(), address, reject_at, state }
    }

    /// Whether [`Credentials::Certificate`] would log `peer` in.
    pub fn accepts_certificate(&self, peer: &Peer) -> bool {
        let name = peer.certificate_name.as_deref();
        name.is_some_and(|name| matches!(self.find_login_user(name, peer), Ok(Some(_))))
    }

    /// Whether a user called `name` exists. This must not be revealed to an unauthenticated client.
    pub fn has_user(&self, name: &str) -> bool {
        self.context().users.get(name).is_some()
    }

    fn log_in_by_name(&self, name: Option<&str>, peer: &Peer) -> Result<State> {
        let name = name.ok_or_else(|| {
            broker_error!(
                AccessRefused,
                "there is no client certificate that names a user; see tls-login-from"
            )
        })?;
        let user = self.find_login_user(name, peer)?.map(State::Accepted);
        user.ok_or_else(|| {
            broker_error!(AccessRefused, "there is no user '{}'", sanitize_for_log(name))
        })
    }

    /// Tries `secret` as a token and then as a password, since a stored password may look like a
    /// token.
    fn log_in_by_secret(&self, name: &str, secret: &[u8], peer: &Peer) -> Result<State> {
        let settings = self.settings();
        if !settings.access.tokens.is_token(secret) {
            return self.log_in_by_password(name, secret, peer);
        }
        match settings.access.tokens.parse_token(secret, &settings.clock) {
            Ok(claims) => Ok(State::Accepted(User::from_token(claims, &settings.clock))),
            Err(error) => self.log_in_by_password(name, secret, peer).map_err(|_| error),
        }
    }

    fn log_in_by_password(&self, name: &str, candidate: &[u8], peer: &Peer) -> Result<State> {
        let user =
            self.find_login_user(name, peer)?.ok_or_else(|| build_credentials_error(name))?;
        let password =
            user.read_record().password.clone().ok_or_else(|| build_credentials_error(name))?;
        let (limiter_key, per_minute) =
            ((get_network(peer.address), name), self.settings().access.failed_logins_per_minute);
        let attempt = self.context().users.rate_limiter.begin_attempt(
            limiter_key,
            candidate,
            per_minute,
            self.now(),
        );
        let attempt = attempt.ok_or_else(|| {
            broker_error!(
                AccessRefused,
                "too many wrong passwords for user '{}'",
                sanitize_for_log(name)
            )
        })?;
        let is_correct = password.check_without_argon2(candidate);
        if is_correct != Some(true) {
            attempt.record_failure();
        }
        match is_correct {
            None => Ok(self.submit_verification(user, password, candidate.into(), peer)),
            Some(false) => Err(build_credentials_error(name)),
            Some(true) => {
                self.upgrade_hash(&user, password, candidate, peer);
                Ok(State::Accepted(user))
            }
        }
    }

    fn find_login_user(&self, name: &str, peer: &Peer) -> Result<Option<User>> {
        if name == GUEST {
            guest::check_peer(peer, &self.settings().allowed_origins)?;
        }
        Ok(self.context().users.get(name))
    }

    fn submit_verification(
        &self,
        user: User,
        password: Arc<Password>,
        candidate: Vec<u8>,
        peer: &Peer,
    ) -> State {
        let (shared, owner) = (Arc::default(), user.clone());
        let queue_full_error =
            broker_error!(AccessRefused, "too many pending logins for user '{}'", user.name());
        let sender = ResultSender(Arc::downgrade(&shared), Err(queue_full_error));
        self.context().users.verifier.submit(get_network(peer.address), user.name(), move || {
            let mut sender = sender;
            // While this job was queued, the client may have disconnected or the password changed.
            let is_correct = sender.0.strong_count() > 0
                && password.check(&candidate)
                && has_password(&owner, &password);
            sender.1 = if is_correct { Ok(()) } else { Err(build_credentials_error(owner.name())) };
        });
        State::Verifying(user, shared)
    }

    /// Rehashes a password with argon2 if the user has gained a management tag since it was set.
    /// The plaintext is available only at a login.
    fn upgrade_hash(&self, user: &User, old: Arc<Password>, plaintext: &[u8], peer: &Peer) {
        if old.hash.is_argon2()
            || old.is_imported
            || !self.requires_argon2(&user.read_record().tags)
        {
            return;
        }
        let (broker, owner, plaintext) =
            (Arc::downgrade(&self.0), user.clone(), plaintext.to_vec());
        self.context().users.verifier.submit(get_network(peer.address), user.name(), move || {
            let new = has_password(&owner, &old)
                .then(|| Password::from_plaintext(&plaintext, Algorithm::Argon2));
            if let (Some(new), Some(broker)) = (new, broker.upgrade().map(Broker)) {
                // This fails only if the user has since been deleted.
                let _ = broker.update_user(&owner, |record| {
                    if record.password.as_ref().is_some_and(|current| Arc::ptr_eq(current, &old)) {
                        record.password = Some(Arc::new(new));
                    }
                });
            }
        });
    }
}

fn has_password(user: &User, password: &Arc<Password>) -> bool {
    user.read_record().password.as_ref().is_some_and(|current| Arc::ptr_eq(current, password))
}

fn build_credentials_error(name: &str) -> Error {
    broker_error!(AccessRefused, "wrong name or password for user '{}'", sanitize_for_log(name))
}

/// Escapes and truncates an untrusted `name`. A token is redacted, since some clients send theirs
/// as the name.
fn sanitize_for_log(name: &str) -> impl std::fmt::Display {
    let name = if token::looks_like_token(name.as_bytes()) { "(a token)" } else { name };
    name[..name.floor_char_boundary(NAME_BYTES_MAX)].escape_debug()
}

impl Broker {
    /// Rejects `peer` if `user` could not log in from it. For logins that outlive their connection.
    pub fn check_peer(&self, user: &User, peer: &Peer) -> Result<()> {
        let is_guest = self.context().users.get(GUEST).is_some_and(|guest| guest.is_same(user));
        if is_guest { guest::check_peer(peer, &self.settings().allowed_origins) } else { Ok(()) }
    }
}

impl Broker {
    /// Restores a user from its [record](User::to_record), for an [internal
    /// client](Broker::create_internal_client). A deleted user has no permissions.
    pub fn user_from_record(&self, record: Table<'_>) -> User {
        User::from_record(record, &self.context().users, &self.settings().clock)
    }
}

impl KeyListener for BrokerInner {
    /// Closes each connection whose login [is revoked](User::get_revocation_reason).
    fn handle_key_change(self: Arc<Self>) {
        for outbox in Broker(self).list_vhosts().iter().flat_map(|vhost| vhost.connections.list()) {
            if outbox.connection_info.user.get_revocation_reason().is_some() {
                outbox.post_signal(Signal::ReviewAccess).wake_by_ref();
            }
        }
    }
}

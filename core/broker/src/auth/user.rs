//! An authenticated identity: a stored user, the bearer of a token, or the broker itself.

use std::fmt;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, LazyLock};

use parking_lot::{Mutex, RwLock, RwLockReadGuard, RwLockWriteGuard};

use super::permission_pattern::PermissionPattern;
use super::permissions::{PermissionPatterns, VhostPermissions};
use super::scope::Scope;
use super::token::{Claims, TokenSettings};
use super::user_record::UserRecord;
use super::users::UserRegistry;
use super::{token, user_record};
use crate::model::clock::{Clock, Timestamp};
use crate::model::error::{Result, broker_error};
use crate::model::ids::Id;
use crate::model::message::table::{Table, TableBuf, Value};
use crate::model::timers::{Timer, Timers};

/// What a user may do beyond the permissions in its vhosts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tag {
    /// Use the Admin API, for the vhosts that it has permissions in.
    Management,
    /// `Management`, and set the policies of the user's vhosts.
    Policymaker,
    /// `Management`, and see all vhosts, all connections and the node.
    Monitoring,
    /// `Policymaker` and `Monitoring`, and change vhosts, users and the node.
    Administrator,
    /// Publish with another user's name as `user_id`.
    Impersonator,
}

impl Tag {
    /// Whether one of `tags` is this tag, or implies it.
    pub(crate) fn is_granted_by(self, tags: &[String]) -> bool {
        let names: &[&str] = match self {
            Self::Management => &["management", "policymaker", "monitoring", "administrator"],
            Self::Policymaker => &["policymaker", "administrator"],
            Self::Monitoring => &["monitoring", "administrator"],
            Self::Administrator => &["administrator"],
            Self::Impersonator => &["impersonator"],
        };
        tags.iter().any(|tag| names.contains(&tag.as_str()))
    }
}

/// A handle to an authenticated user. It reflects later changes to the user, so it can be stored.
#[derive(Clone)]
pub struct User(Arc<Account>);

struct Account {
    name: Box<str>,
    kind: AccountKind,
    user_record: RwLock<UserRecord>,
    connections: AtomicU64,
    channels: AtomicU64,
    /// Another stored user's name begins, or once began, with this name and a separator.
    is_name_prefix: AtomicBool,
}

enum AccountKind {
    Stored,
    /// Each token login has its own account. The timers close its connections at expiry.
    Token(Clock, Mutex<Vec<(Id, Timer)>>),
    Broker(Arc<VhostPermissions>),
}

impl User {
    /// The broker itself, which may do everything.
    pub fn broker() -> Self {
        static BROKER: LazyLock<User> = LazyLock::new(|| {
            let names = Some([".*"; 3].map(PermissionPattern::new));
            let permissions = VhostPermissions::new(
                PermissionPatterns { names, ..PermissionPatterns::default() },
                Vec::new(),
            );
            let tags = vec!["administrator".into(), "impersonator".into()];
            User::new(
                "trivium",
                AccountKind::Broker(permissions),
                UserRecord { tags, ..UserRecord::default() },
            )
        });
        BROKER.clone()
    }

    /// The user's name.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The user's tags as they were set, including unrecognized ones.
    pub fn tags(&self) -> Vec<String> {
        self.read_record().tags.clone()
    }

    /// Whether the user has `tag`, or a tag that implies it. A deleted or expired user has no tags.
    pub fn has(&self, tag: Tag) -> bool {
        self.get_revocation_reason().is_none() && tag.is_granted_by(&self.read_record().tags)
    }

    /// Changes whenever the password or the tags do, so that a cached login can be invalidated.
    pub fn credential_serial(&self) -> u32 {
        self.read_record().credential_serial
    }

    /// Serializes the user's identity (its name, and a token's scopes and expiry; not its
    /// [`UserRecord`]) for [`Broker::user_from_record`](crate::Broker::user_from_record), for use
    /// after a restart or on another node.
    pub fn to_record(&self) -> TableBuf {
        let mut record = TableBuf::default().with("name", self.name());
        if let AccountKind::Token(..) = self.0.kind {
            let user_record = self.read_record();
            record.push(
                "scopes",
                &user_record::to_text_array(user_record.scopes.iter().map(String::as_str)),
            );
            record.push("expires", user_record.expires_at.unwrap_or_default().0 as i64);
        }
        record
    }

    pub(crate) fn new_stored(name: &str, user_record: UserRecord) -> Self {
        Self::new(name, AccountKind::Stored, user_record)
    }

    pub(crate) fn from_token(claims: Claims, clock: &Clock) -> Self {
        let kind = AccountKind::Token(clock.clone(), Mutex::default());
        Self::new(&claims.user.clone(), kind, UserRecord::from_token(claims))
    }

    fn new(name: &str, kind: AccountKind, user_record: UserRecord) -> Self {
        let (name, user_record) = (name.into(), user_record.into());
        let (connections, channels, is_name_prefix) = Default::default();
        Self(Arc::new(Account { name, kind, user_record, connections, channels, is_name_prefix }))
    }

    /// Restores a user from its [record](User::to_record). A deleted user has no permissions.
    pub(crate) fn from_record(record: Table<'_>, users: &UserRegistry, clock: &Clock) -> Self {
        let name = record.get("name").and_then(Value::as_str).unwrap_or_default();
        if let scopes @ Some(_) = record.get("scopes") {
            let scopes = user_record::iter_texts(scopes).map(Into::into).collect();
            let expires = record.get("expires").and_then(Value::as_int).unwrap_or(0);
            let expires_at = Timestamp(expires as u64);
            let claims = Claims { user: name.into(), scopes, expires_at, key: None };
            return Self::from_token(claims, clock);
        }
        let build_deleted_user =
            || Self::new_stored(name, UserRecord { is_deleted: true, ..UserRecord::default() });
        users.get(name).unwrap_or_else(build_deleted_user)
    }

    #[inline]
    pub(crate) fn is_name_prefix(&self) -> bool {
        self.0.is_name_prefix.load(Relaxed)
    }

    pub(super) fn mark_as_name_prefix(&self) {
        self.0.is_name_prefix.store(true, Relaxed);
    }

    /// Whether the user is the broker itself.
    pub(crate) fn is_broker(&self) -> bool {
        matches!(self.0.kind, AccountKind::Broker(_))
    }

    pub(crate) fn read_record(&self) -> RwLockReadGuard<'_, UserRecord> {
        self.0.user_record.read()
    }

    pub(crate) fn write_record(&self) -> RwLockWriteGuard<'_, UserRecord> {
        self.0.user_record.write()
    }

    pub(crate) fn is_same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    pub(crate) fn may_access_vhost(&self, vhost: &str) -> bool {
        self.get_revocation_reason().is_none()
            && self
                .get_permissions(vhost)
                .is_some_and(|permissions| permissions.allows_connection())
    }

    /// Returns why the user may no longer be connected, if that is so.
    pub(crate) fn get_revocation_reason(&self) -> Option<String> {
        let user_record = self.read_record();
        match &self.0.kind {
            AccountKind::Token(clock, _) if user_record.expires_at <= Some(clock.now()) => {
                Some("credential expired".into())
            }
            _ if user_record.token_key.as_ref().is_some_and(|key| key.strong_count() == 0) => {
                Some("the key that signed the token was removed".into())
            }
            _ => user_record.is_deleted.then(|| format!("user '{}' is deleted", self.name())),
        }
    }

    /// A token's permissions outlive its expiry, so that the will of a client disconnected at
    /// expiry can be published.
    pub(super) fn get_permissions(&self, vhost: &str) -> Option<Arc<VhostPermissions>> {
        match &self.0.kind {
            AccountKind::Stored => self.read_record().permissions.get(vhost).cloned(),
            AccountKind::Broker(permissions) => Some(permissions.clone()),
            AccountKind::Token(..) => {
                let UserRecord { permissions, scopes, .. } = &mut *self.write_record();
                let entry = permissions.entry(vhost.into()).or_insert_with(|| {
                    let encoded_vhost = token::encode_scope_part(vhost);
                    let parse =
                        |text: &String| Scope::parse(&text.replace("{vhost}", &encoded_vhost));
                    let vhost_scopes =
                        scopes.iter().filter_map(parse).filter(|scope| scope.covers_vhost(vhost));
                    VhostPermissions::new(PermissionPatterns::default(), vhost_scopes.collect())
                });
                Some(entry.clone())
            }
        }
    }

    /// Replaces the user's token with a newer `token`. Does nothing for a password login, which
    /// does not expire.
    pub(crate) fn renew_token(&self, token: &[u8], settings: &TokenSettings) -> Result<()> {
        let AccountKind::Token(clock, _) = &self.0.kind else { return Ok(()) };
        let claims = settings.parse_token(token, clock)?;
        if claims.user != self.name() {
            return Err(broker_error!(AccessRefused, "the new token belongs to a different user"));
        }
        let mut user_record = self.write_record();
        user_record.invalidate_permissions();
        *user_record = UserRecord::from_token(claims);
        Ok(())
    }

    /// Schedules `job` for when the user's token expires, replacing the previous job of `client`.
    pub(crate) fn schedule_expiry(
        &self,
        client: Id,
        timers: &Timers,
        job: impl FnOnce() + Send + 'static,
    ) {
        self.cancel_expiry(client, timers);
        if let (AccountKind::Token(_, expiry_timers), Some(expires_at)) =
            (&self.0.kind, self.read_record().expires_at)
        {
            expiry_timers.lock().push((client, timers.schedule(expires_at, job)));
        }
    }

    pub(crate) fn cancel_expiry(&self, client: Id, timers: &Timers) {
        if let AccountKind::Token(_, expiry_timers) = &self.0.kind {
            let mut expiry_timers = expiry_timers.lock();
            expiry_timers
                .extract_if(.., |(id, _)| *id == client)
                .for_each(|(_, timer)| timers.cancel(timer));
        }
    }

    pub(crate) fn is_connected(&self) -> bool {
        self.0.connections.load(SeqCst) > 0
    }

    pub(crate) fn add_connection(&self) -> Result<()> {
        increment_within_limit(&self.0.connections, self.read_record().limits.max_connections).map_err(|limit| {
            let user = self.name();
            broker_error!(
                NotAllowed,
                "connection refused for user '{user}': user connection limit ({limit}) is reached"
            )
        })
    }

    pub(crate) fn remove_connection(&self) {
        self.0.connections.fetch_sub(1, SeqCst);
    }

    /// Counts a new channel, or fails if the user's channel limit is reached.
    pub fn add_channel(&self) -> Result<ChannelQuota> {
        increment_within_limit(&self.0.channels, self.read_record().limits.max_channels).map_err(|limit| {
            broker_error!(
                NotAllowed,
                "number of channels opened for user '{}' has reached the maximum allowed user limit of ({limit})",
                self.name()
            )
        })?;
        Ok(ChannelQuota(self.clone()))
    }
}

/// Increments `count`, or returns `limit` as the error if it is reached.
fn increment_within_limit(count: &AtomicU64, limit: Option<u64>) -> Result<(), u64> {
    let limit = limit.unwrap_or(u64::MAX);
    let result = count.fetch_update(SeqCst, SeqCst, |count| (count < limit).then_some(count + 1));
    result.map(drop).map_err(|_| limit)
}

impl fmt::Debug for User {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("User").field(&self.name()).finish()
    }
}

/// Counts as one channel toward the user's limit until it is dropped.
pub struct ChannelQuota(User);

impl Drop for ChannelQuota {
    fn drop(&mut self) {
        self.0.0.channels.fetch_sub(1, SeqCst);
    }
}

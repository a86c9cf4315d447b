//! One user's permissions in one vhost, and a client's cached reference to them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::allowed::KeyMatch;
use super::permission_pattern::PermissionPattern;
use super::principal::AuthContext;
use super::scope::Scope;
use super::user::User;
use crate::model::error::{Result, broker_error};

/// The name of the default exchange in permissions.
const DEFAULT_EXCHANGE: &[u8] = b"amq.default";

/// Set in [`VhostPermissions::state`] until the permissions are invalidated.
const IS_VALID: u8 = 1 << 7;

/// Set in [`VhostPermissions::state`] if the user has no key patterns for reading.
const ALLOWS_ANY_MESSAGE: u8 = 1 << 6;

/// A kind of access to a queue or an exchange.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Permission {
    /// Declaring and deleting.
    Configure,
    /// Publishing to the resource, or making it the target of a binding.
    Write,
    /// Consuming from the resource, or making it the source of a binding.
    Read,
}

impl Permission {
    /// All permissions.
    pub const ALL: [Self; 3] = [Self::Configure, Self::Write, Self::Read];

    pub(crate) fn name(self) -> &'static str {
        ["configure", "write", "read"][self as usize]
    }

    #[inline]
    fn any_name_bit(self) -> u8 {
        1 << self as u8
    }

    #[inline]
    fn any_key_bit(self) -> u8 {
        1 << (3 + self as u8)
    }
}

/// A queue or an exchange, by name. The default exchange's name is empty.
#[derive(Clone, Copy)]
pub(crate) enum Resource<'a> {
    Queue(&'a str),
    Exchange(&'a str),
}

impl<'a> Resource<'a> {
    fn get_kind_and_name(self) -> (&'static str, &'a [u8]) {
        match self {
            Self::Queue(name) => ("queue", name.as_bytes()),
            Self::Exchange(name) => ("exchange", to_permission_name(name.as_bytes())),
        }
    }
}

/// The keys of an exchange that an operation needs a permission for.
#[derive(Clone, Copy)]
pub(crate) enum RequiredKeys<'a> {
    One(&'a [u8]),
    /// At least one key, since each message's own key is checked later.
    Any,
    All,
}

/// The patterns that an operator has set for a user in a vhost.
#[derive(Clone, Default)]
pub(crate) struct PermissionPatterns {
    /// The patterns for resource names, indexed by [`Permission`]. If `None`, the user may not
    /// connect.
    pub names: Option<[PermissionPattern; 3]>,
    /// The write and read patterns for keys, by exchange.
    pub topics: BTreeMap<Box<str>, [PermissionPattern; 2]>,
}

impl PermissionPatterns {
    pub fn is_empty(&self) -> bool {
        self.names.is_none() && self.topics.is_empty()
    }
}

/// A stored user has only patterns, and a token only scopes.
pub(crate) struct VhostPermissions {
    /// Bits for the checks that pass without examining a name or a key. Zero once the permissions
    /// are invalidated, so one load tests both.
    state: AtomicU8,
    pub patterns: PermissionPatterns,
    scopes: Vec<Scope>,
}

impl VhostPermissions {
    pub(crate) fn new(patterns: PermissionPatterns, scopes: Vec<Scope>) -> Arc<Self> {
        let mut permissions = Self { state: 0.into(), patterns, scopes };
        let mut state = IS_VALID;
        for permission in Permission::ALL {
            let name_pattern =
                permissions.patterns.names.as_ref().map(|names| &names[permission as usize]);
            let unrestricted_scopes =
                || permissions.scopes.iter().filter(|scope| scope.covers_all_names(permission));
            if name_pattern.is_some_and(PermissionPattern::matches_all)
                || unrestricted_scopes().next().is_some()
            {
                state |= permission.any_name_bit();
            }
            let has_key_patterns = permissions.has_key_patterns(permission, None);
            if (name_pattern.is_some() && !has_key_patterns)
                || unrestricted_scopes().any(Scope::covers_all_keys)
            {
                state |= permission.any_key_bit();
            }
        }
        if !permissions.has_key_patterns(Permission::Read, None) {
            state |= ALLOWS_ANY_MESSAGE;
        }
        *permissions.state.get_mut() = state;
        Arc::new(permissions)
    }

    pub(crate) fn invalidate(&self) {
        self.state.store(0, SeqCst);
    }

    pub(super) fn allows_connection(&self) -> bool {
        self.patterns.names.is_some() || !self.scopes.is_empty()
    }

    /// Whether any exchange other than `except` has a pattern that may deny a key.
    pub fn has_key_patterns(&self, permission: Permission, except: Option<&[u8]>) -> bool {
        let except = except.map(to_permission_name);
        let scopes = || self.get_scopes(permission);
        self.patterns.topics.iter().any(|(exchange, key_patterns)| {
            Some(exchange.as_bytes()) != except
                && !select_key_pattern(key_patterns, permission).matches_all()
        }) || (scopes().any(|scope| {
            scope.limits_keys() && !except.is_some_and(|exchange| scope.covers_only(exchange))
        }) && !scopes()
            .any(|scope| scope.covers_all_names(permission) && scope.covers_all_keys()))
    }

    /// Returns false only if the user certainly has `permission` for no queue and no exchange.
    pub fn may_allow_some_name(&self, permission: Permission) -> bool {
        match &self.patterns.names {
            Some(names) => !matches!(names[permission as usize].as_str(), "" | "^$"),
            None => self.get_scopes(permission).next().is_some(),
        }
    }

    pub fn allows_name(
        &self,
        auth_context: &AuthContext<'_>,
        permission: Permission,
        resource: Resource<'_>,
    ) -> bool {
        let name = resource.get_kind_and_name().1;
        match &self.patterns.names {
            Some(names) => names[permission as usize].matches(name, &auth_context.get_variables()),
            None => self.get_scopes(permission).any(|scope| scope.covers_name(name)),
        }
    }

    /// If the user may publish to `exchange` with `key`, or bind to it by `key`, returns the keys
    /// that the decision holds for.
    pub fn find_key_match(
        &self,
        auth_context: &AuthContext<'_>,
        permission: Permission,
        exchange: &[u8],
        key: &[u8],
    ) -> Option<KeyMatch<'_>> {
        let exchange = to_permission_name(exchange);
        if self.patterns.names.is_some() {
            let Some(pattern) = self.get_key_pattern(permission, exchange) else {
                return Some(KeyMatch::ANY_KEY);
            };
            return pattern.find_match(key, &auth_context.get_key_variables(permission));
        }
        let mut scopes = self.get_scopes(permission).filter(|scope| scope.covers_name(exchange));
        scopes.find_map(|scope| scope.find_key_prefix(key)).or_else(|| {
            let covers_key = |scope: &Scope| scope.covers_key(key);
            self.has_scope(auth_context, permission, exchange, covers_key)
                .then_some(KeyMatch::WHOLE_KEY)
        })
    }

    /// [`VhostPermissions::find_key_match`] for an `exchange` that a message is routed through, and
    /// that the user does not name. A token needs no scope for such an exchange.
    pub(crate) fn find_indirect_key_match(
        &self,
        auth_context: &AuthContext<'_>,
        permission: Permission,
        exchange: &[u8],
        key: &[u8],
    ) -> Option<KeyMatch<'_>> {
        let is_for_exchange =
            |scope: &Scope| scope.limits_keys() && scope.covers_name(to_permission_name(exchange));
        if self.patterns.names.is_none() && !self.get_scopes(permission).any(is_for_exchange) {
            return Some(KeyMatch::ANY_KEY);
        }
        self.find_key_match(auth_context, permission, exchange, key)
    }

    /// Whether `keys` of `exchange` are allowed.
    fn allows_keys(
        &self,
        auth_context: &AuthContext<'_>,
        permission: Permission,
        exchange: &[u8],
        keys: RequiredKeys<'_>,
    ) -> bool {
        let exchange = to_permission_name(exchange);
        let pattern = || self.get_key_pattern(permission, exchange);
        match (keys, self.patterns.names.is_some()) {
            (RequiredKeys::One(key), _) => {
                self.find_key_match(auth_context, permission, exchange, key).is_some()
            }
            (RequiredKeys::Any, true) => {
                pattern().is_none_or(|pattern| !pattern.as_str().is_empty())
            }
            (RequiredKeys::All, true) => pattern().is_none_or(PermissionPattern::matches_all),
            (RequiredKeys::Any, false) => {
                self.has_scope(auth_context, permission, exchange, Scope::has_key_part)
            }
            (RequiredKeys::All, false) => {
                self.has_scope(auth_context, permission, exchange, Scope::covers_all_keys)
            }
        }
    }

    /// Whether a scope for `exchange` passes `covers_key`. As in RabbitMQ, a scope without a key
    /// part grants no key of a topic exchange, and every key of any other.
    fn has_scope(
        &self,
        auth_context: &AuthContext<'_>,
        permission: Permission,
        exchange: &[u8],
        covers_key: impl Fn(&Scope) -> bool,
    ) -> bool {
        let scopes = || self.get_scopes(permission).filter(|scope| scope.covers_name(exchange));
        scopes().any(covers_key)
            || (scopes().any(|scope| !scope.has_key_part())
                && !auth_context.exchanges.is_topic(exchange))
    }

    fn get_scopes(&self, permission: Permission) -> impl Iterator<Item = &Scope> {
        self.scopes.iter().filter(move |scope| scope.permission == permission)
    }

    fn get_key_pattern(
        &self,
        permission: Permission,
        exchange: &[u8],
    ) -> Option<&PermissionPattern> {
        Some(select_key_pattern(
            self.patterns.topics.get(str::from_utf8(exchange).ok()?)?,
            permission,
        ))
    }
}

fn select_key_pattern(
    [write, read]: &[PermissionPattern; 2],
    permission: Permission,
) -> &PermissionPattern {
    if permission == Permission::Read { read } else { write }
}

/// The permissions that a client last fetched.
pub(crate) struct CachedPermissions(Arc<VhostPermissions>);

impl CachedPermissions {
    pub fn new(vhost: &str, user: &User) -> Result<Self> {
        let permissions =
            user.get_permissions(vhost).filter(|permissions| permissions.allows_connection());
        permissions.map(Self).ok_or_else(|| {
            let user = user.name();
            broker_error!(NotAllowed, "access to vhost '{vhost}' refused for user '{user}'")
        })
    }

    #[inline]
    pub fn allows_any_name(&self, permission: Permission) -> bool {
        self.0.state.load(Relaxed) & permission.any_name_bit() != 0
    }

    #[inline]
    pub fn allows_any_key(&self, permission: Permission) -> bool {
        self.0.state.load(Relaxed) & permission.any_key_bit() != 0
    }

    /// Whether no key pattern can deny a message that the user receives.
    #[inline]
    pub fn allows_any_message(&self) -> bool {
        self.0.state.load(Relaxed) & ALLOWS_ANY_MESSAGE != 0
    }

    pub fn is_invalidated(&self) -> bool {
        self.0.state.load(SeqCst) == 0
    }

    /// The permissions as last fetched, which may have been invalidated since.
    #[inline]
    pub fn get_last_fetched(&self) -> &VhostPermissions {
        &self.0
    }

    pub fn check(
        &mut self,
        auth_context: &AuthContext<'_>,
        permission: Permission,
        resource: Resource<'_>,
    ) -> Result<()> {
        if self
            .get_current(auth_context)
            .is_some_and(|permissions| permissions.allows_name(auth_context, permission, resource))
        {
            return Ok(());
        }
        let (kind, name) = resource.get_kind_and_name();
        let name = String::from_utf8_lossy(name);
        Err(auth_context.build_access_error(permission, format_args!("{kind} '{name}'")))
    }

    pub fn check_keys(
        &mut self,
        auth_context: &AuthContext<'_>,
        permission: Permission,
        exchange: &[u8],
        keys: RequiredKeys<'_>,
    ) -> Result<()> {
        if self.get_current(auth_context).is_some_and(|permissions| {
            permissions.allows_keys(auth_context, permission, exchange, keys)
        }) {
            return Ok(());
        }
        Err(auth_context.build_key_error(permission, exchange, keys))
    }

    /// Returns the current permissions, or `None` if the user no longer has any in the vhost.
    pub fn get_current(&mut self, auth_context: &AuthContext<'_>) -> Option<&VhostPermissions> {
        if self.is_invalidated() {
            self.0 = auth_context.user.get_permissions(auth_context.vhost_name)?;
        }
        Some(&self.0)
    }
}

pub(super) fn to_permission_name(exchange: &[u8]) -> &[u8] {
    if exchange.is_empty() { DEFAULT_EXCHANGE } else { exchange }
}

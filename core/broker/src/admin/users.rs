//! Users and their permissions. These calls are for administrators.

use std::sync::Arc;

use super::Admin;
use crate::auth::password::{Password, PasswordHash};
use crate::auth::permission_pattern::PermissionPattern;
use crate::auth::permissions::{PermissionPatterns, VhostPermissions};
use crate::auth::user::{Tag, User};
use crate::auth::user_record::UserLimits;
use crate::auth::users::UserRegistry;
use crate::context::catalog_command::CatalogCommand;
use crate::model::error::{Result, broker_error};
use crate::model::limits::NAME_BYTES_MAX;

/// A snapshot of a stored user.
#[derive(Clone)]
pub struct UserView {
    /// The user's name.
    pub name: String,
    /// The user's tags, as they were set.
    pub tags: Vec<String>,
    /// `None` for a user that has no password.
    pub password: Option<PasswordHash>,
    /// The user's connection and channel limits.
    pub limits: UserLimits,
}

/// A change to a user's password.
#[derive(Clone)]
pub enum NewPassword<'a> {
    /// Leave the password unchanged. A new user has none.
    Keep,
    /// Remove the password. The user can then log in only with a certificate or as the anonymous
    /// user.
    Clear,
    /// Set this password, hashed with the algorithm that the user's tags require.
    Plain(&'a str),
    /// Set this password hash.
    Hash(PasswordHash),
}

/// The patterns of the names that a user may use in a vhost.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Permissions {
    /// The user's name.
    pub user: String,
    /// The vhost's name.
    pub vhost: String,
    /// The resources that the user may declare and delete.
    pub configure: String,
    /// The resources that the user may publish to, or make the target of a binding.
    pub write: String,
    /// The resources that the user may consume from, or make the source of a binding.
    pub read: String,
}

/// The patterns of the keys that a user may use with one exchange.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TopicPermissions {
    /// The user's name.
    pub user: String,
    /// The vhost's name.
    pub vhost: String,
    /// The exchange's name. It need not exist.
    pub exchange: String,
    /// The routing keys that the user may publish with.
    pub write: String,
    /// The keys that the user may bind with, and the routing keys of the messages that it may
    /// receive.
    pub read: String,
}

impl Permissions {
    /// Validates the patterns as [`Admin::set_permissions`] does, without checking that the user or
    /// the vhost exists.
    pub fn check(&self) -> Result<()> {
        self.get_patterns().into_iter().try_for_each(PermissionPattern::check)
    }

    fn get_patterns(&self) -> [&str; 3] {
        [&self.configure, &self.write, &self.read]
    }
}

impl TopicPermissions {
    /// Validates the fields as [`Admin::set_topic_permissions`] does, without checking that the
    /// user or the vhost exists.
    pub fn check(&self) -> Result<()> {
        crate::model::message::check_len(
            "exchange name",
            self.exchange.as_bytes(),
            NAME_BYTES_MAX,
        )?;
        self.get_patterns().into_iter().try_for_each(PermissionPattern::check)
    }

    fn get_patterns(&self) -> [&str; 2] {
        [&self.write, &self.read]
    }
}

impl UserView {
    fn new(user: &User) -> Self {
        let user_record = user.read_record();
        let password = user_record.password.as_ref().map(|password| password.hash.clone());
        Self {
            name: user.name().into(),
            tags: user_record.tags.clone(),
            password,
            limits: user_record.limits,
        }
    }
}

impl Admin {
    /// Whether this handle acts for a stored user, and not for the bearer of a token or the
    /// embedding program.
    pub fn is_stored_user(&self) -> bool {
        !self.is_program && self.user.read_record().expires_at.is_none()
    }

    /// Lists all stored users, sorted by name.
    pub fn users(&self) -> Result<Vec<UserView>> {
        Ok(self.get_registry()?.list_users().iter().map(UserView::new).collect())
    }

    /// Returns the stored user called `name`.
    pub fn user_named(&self, name: &str) -> Result<UserView> {
        Ok(UserView::new(&self.get_registry()?.get_or_error(name)?))
    }

    /// Creates or updates a user, and returns whether it is new. If `tags` is `None`, the tags are
    /// unchanged.
    pub fn put_user(
        &self,
        name: &str,
        password: NewPassword<'_>,
        tags: Option<Vec<String>>,
    ) -> Result<bool> {
        let old = self.get_registry()?.get(name);
        let password = match password {
            NewPassword::Keep => None,
            NewPassword::Clear => Some(None),
            NewPassword::Hash(hash) => Some(Some(Password::new(hash, true))),
            NewPassword::Plain(password) => {
                let tags = tags.clone().or(old.map(|old| old.tags())).unwrap_or_default();
                Some(Some(self.broker.hash_password(name, password, &tags)?))
            }
        };
        self.broker.put_user(name, password, tags)
    }

    /// Deletes a user with its permissions, and closes its connections.
    pub fn delete_user(&self, name: &str) -> Result<()> {
        self.require(Tag::Administrator)?;
        self.broker.submit_command(CatalogCommand::DeleteUser(name.into())).map(drop)
    }

    /// Whether `password` is the user's.
    pub fn check_password(&self, name: &str, password: &str) -> Result<bool> {
        let users = self.get_registry()?;
        Ok(users.check_password(&users.get_or_error(name)?, password.as_bytes()))
    }

    /// A digest of `password` that is the same at each call, for noticing that it has changed. It is
    /// as slow to compute as the hash that is stored for a user with `tags`.
    pub fn fingerprint_password(&self, name: &str, password: &str, tags: &[String]) -> Vec<u8> {
        self.broker.fingerprint_password(name, password, tags)
    }

    /// Updates a user's limits. A limit applies only to new connections and channels.
    pub fn limit_user(&self, name: &str, update: impl FnOnce(&mut UserLimits)) -> Result<()> {
        let user = self.get_registry()?.get_or_error(name)?;
        self.broker.update_user(&user, |user_record| update(&mut user_record.limits))
    }

    /// The permissions of one user or of all, in one vhost or in all.
    pub fn permissions(&self, vhost: Option<&str>, user: Option<&str>) -> Result<Vec<Permissions>> {
        let permissions =
            self.list_permissions(vhost, user)?.into_iter().filter_map(|(user, vhost, granted)| {
                let [configure, write, read] = to_texts(granted.patterns.names.as_ref()?);
                Some(Permissions { user, vhost, configure, write, read })
            });
        Ok(permissions.collect())
    }

    /// Sets a user's permissions in a vhost, and returns whether it had none before.
    pub fn set_permissions(&self, permissions: &Permissions) -> Result<bool> {
        let users = self.get_registry()?;
        permissions.check()?;
        let name_patterns = permissions.get_patterns().map(|text| users.intern_pattern(text));
        self.update_patterns(&permissions.vhost, &permissions.user, |patterns| {
            patterns.names.replace(name_patterns).is_none()
        })
    }

    /// Removes a user's permissions in `vhost`, and closes its connections there.
    pub fn clear_permissions(&self, vhost: &str, user: &str) -> Result<()> {
        let cleared =
            self.update_patterns(vhost, user, |patterns| patterns.names.take().map(drop))?;
        cleared.ok_or_else(|| {
            broker_error!(NotFound, "no permissions for '{user}' in vhost '{vhost}'")
        })
    }

    /// The topic permissions of one user or of all, in one vhost or in all.
    pub fn topic_permissions(
        &self,
        vhost: Option<&str>,
        user: Option<&str>,
    ) -> Result<Vec<TopicPermissions>> {
        let mut permissions = Vec::new();
        for (user, vhost, granted) in self.list_permissions(vhost, user)? {
            permissions.extend(granted.patterns.topics.iter().map(|(exchange, key_patterns)| {
                let (user, vhost, [write, read]) =
                    (user.clone(), vhost.clone(), to_texts(key_patterns));
                TopicPermissions { user, vhost, exchange: exchange.to_string(), write, read }
            }));
        }
        Ok(permissions)
    }

    /// Sets a user's topic permissions for one exchange, and returns whether it had none for that
    /// exchange.
    pub fn set_topic_permissions(&self, permissions: &TopicPermissions) -> Result<bool> {
        let users = self.get_registry()?;
        permissions.check()?;
        let key_patterns = permissions.get_patterns().map(|text| users.intern_pattern(text));
        self.update_patterns(&permissions.vhost, &permissions.user, |patterns| {
            patterns.topics.insert(permissions.exchange.as_str().into(), key_patterns).is_none()
        })
    }

    /// Removes a user's topic permissions for one exchange or for all, which allows any key again.
    pub fn clear_topic_permissions(
        &self,
        vhost: &str,
        user: &str,
        exchange: Option<&str>,
    ) -> Result<()> {
        let predicate = |name: &str| exchange.is_none_or(|exchange| exchange == name);
        let clear = |patterns: &mut PermissionPatterns| {
            patterns.topics.extract_if(.., |name, _| predicate(name)).count()
        };
        match self.update_patterns(vhost, user, clear)? {
            0 => {
                Err(broker_error!(NotFound, "no topic permissions for '{user}' in vhost '{vhost}'"))
            }
            _ => Ok(()),
        }
    }

    fn get_registry(&self) -> Result<&UserRegistry> {
        self.require(Tag::Administrator).map(|()| &self.broker.context().users)
    }

    fn update_patterns<T>(
        &self,
        vhost: &str,
        user: &str,
        update: impl FnOnce(&mut PermissionPatterns) -> T,
    ) -> Result<T> {
        let (user, vhost) = (self.get_registry()?.get_or_error(user)?, self.find_vhost(vhost)?);
        self.broker.update_permissions(&user, &vhost, update)
    }

    /// Lists permissions as `(user name, vhost name, permissions)`.
    fn list_permissions(
        &self,
        vhost: Option<&str>,
        user: Option<&str>,
    ) -> Result<Vec<(String, String, Arc<VhostPermissions>)>> {
        let users = self.get_registry()?;
        vhost.map(|vhost| self.find_vhost(vhost)).transpose()?;
        let users = match user {
            Some(user) => vec![users.get_or_error(user)?],
            None => users.list_users(),
        };
        let mut permissions = Vec::new();
        for user in users {
            for (name, granted) in &user.read_record().permissions {
                if vhost.is_none_or(|vhost| *vhost == **name) {
                    permissions.push((user.name().into(), name.to_string(), granted.clone()));
                }
            }
        }
        Ok(permissions)
    }
}

fn to_texts<const N: usize>(patterns: &[PermissionPattern; N]) -> [String; N] {
    patterns.each_ref().map(|pattern| pattern.as_str().into())
}

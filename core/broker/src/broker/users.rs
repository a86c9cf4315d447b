//! Changes to the stored users.
//!
//! A user's store key is `u` and its name. The key of its permissions in a vhost adds a zero byte
//! and the vhost's name. A change is logged under the user's own lock, which determines its order.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use super::Broker;
use crate::auth::guest::GUEST;
use crate::auth::password::{Algorithm, Password, PasswordHash};
use crate::auth::permissions::{PermissionPatterns, VhostPermissions};
use crate::auth::user::{Tag, User};
use crate::auth::user_record::UserRecord;
use crate::auth::users::{build_no_user_error, check_user_name, insert_user};
use crate::context::catalog_command::CatalogCommand;
use crate::context::outbox::Signal;
use crate::model::error::{Result, broker_error};
use crate::model::ids::DEFAULT_VHOST;
use crate::model::keyspace::KeyValueMap;
use crate::model::message::table::Table;
use crate::vhost::Vhost;

const PREFIX: u8 = b'u';

impl Broker {
    /// Loads the users from the store's `values`. At a data directory's first start, creates the
    /// first user.
    pub(crate) fn restore_users(&self, values: &KeyValueMap, is_first_start: bool) -> Result<()> {
        let users = &self.context().users;
        for (key, record) in values.scan_prefix(&[PREFIX]) {
            let (key, record) = (String::from_utf8_lossy(key), Table::new_unchecked(record));
            let Some((name, vhost)) = key.split_once('\0') else {
                let user = User::new_stored(&key, UserRecord::decode(record)?);
                insert_user(&mut users.by_name.write(), user);
                continue;
            };
            match users.get(name).filter(|_| self.find_vhost(vhost).is_some()) {
                Some(user) => {
                    let patterns =
                        PermissionPatterns::decode(record, |text| users.intern_pattern(text));
                    user.write_record()
                        .permissions
                        .insert(vhost.into(), VhostPermissions::new(patterns, vec![]));
                }
                // A crash interrupted the deletion of the user or the vhost.
                None => self.context().store.append().delete(&build_permissions_key(name, vhost)),
            }
        }
        self.list_vhosts().iter().for_each(|vhost| vhost.refresh_binding_filters(None));
        if is_first_start { self.create_first_user() } else { Ok(()) }
    }

    fn create_first_user(&self) -> Result<()> {
        let access = &self.settings().access;
        let (name, password) = match &access.first_administrator {
            Some((name, password)) => (&**name, &**password),
            None if access.creates_guest => (GUEST, GUEST),
            None => return Ok(()),
        };
        let tags = vec!["administrator".into()];
        let password = self.hash_password(name, password, &tags)?;
        self.put_user(name, Some(Some(password)), Some(tags))?;
        self.grant_creator_permissions(&self.context().users.get_or_error(name)?, DEFAULT_VHOST);
        Ok(())
    }

    /// Hashes `password` with the algorithm for a user with `tags`. Blocks while argon2 runs.
    pub(crate) fn hash_password(
        &self,
        user_name: &str,
        password: &str,
        tags: &[String],
    ) -> Result<Password> {
        if password.is_empty() {
            return Err(broker_error!(PreconditionFailed, "the password must not be empty"));
        }
        // This password is not secret, so it is marked as imported, which prevents rehashing.
        if (user_name, password) == (GUEST, GUEST) {
            return Ok(Password::new(
                PasswordHash::from_password(GUEST.as_bytes(), Algorithm::Sha256),
                true,
            ));
        }
        let _hashing_guard = self.context().users.hashing_lock.lock();
        let algorithm =
            if self.requires_argon2(tags) { Algorithm::Argon2 } else { Algorithm::Sha256 };
        Ok(Password::from_plaintext(password.as_bytes(), algorithm))
    }

    /// Returns a digest of `password`, salted with `user_name`. Blocks while argon2 runs.
    pub(crate) fn fingerprint_password(
        &self,
        user_name: &str,
        password: &str,
        tags: &[String],
    ) -> Vec<u8> {
        let algorithm =
            if self.requires_argon2(tags) { Algorithm::Argon2 } else { Algorithm::Sha256 };
        algorithm.compute_digest(
            &Algorithm::Sha256.compute_digest(&[], user_name.as_bytes()),
            password.as_bytes(),
        )
    }

    pub(super) fn requires_argon2(&self, tags: &[String]) -> bool {
        self.settings().access.argon2_throughout || Tag::Management.is_granted_by(tags)
    }

    /// Creates or updates a user. A `password` or `tags` of `None` is left unchanged. Returns
    /// whether the user is new.
    pub(crate) fn put_user(
        &self,
        name: &str,
        password: Option<Option<Password>>,
        tags: Option<Vec<String>>,
    ) -> Result<bool> {
        check_user_name(name)?;
        self.edit_user(name, true, |user_record| {
            if let Some(password) = password {
                let old = user_record.password.as_ref().map(|old| &old.hash);
                if password.as_ref().map(|new| &new.hash) != old {
                    user_record.password = password.map(Arc::new);
                    user_record.credential_serial = user_record.credential_serial.wrapping_add(1);
                }
            }
            if let Some(tags) = tags.filter(|tags| *tags != user_record.tags) {
                user_record.tags = tags;
                // Restoring the old tags must not revalidate a login that this change invalidates.
                user_record.credential_serial = user_record.credential_serial.wrapping_add(1);
            }
        })
    }

    /// Updates any field of a user except its permissions.
    pub(crate) fn update_user(
        &self,
        user: &User,
        update: impl FnOnce(&mut UserRecord),
    ) -> Result<()> {
        self.edit_user(user.name(), false, update).map(drop)
    }

    /// Applies `update` to a copy of the record of the user `name`, and submits the result as a
    /// [`CatalogCommand::PutUser`]. A missing user is created only if `may_create`. Returns whether
    /// the user is new.
    fn edit_user(
        &self,
        name: &str,
        may_create: bool,
        update: impl FnOnce(&mut UserRecord),
    ) -> Result<bool> {
        let _edit_guard = self.context().edit_lock.lock();
        let mut user_record = match self.context().users.get_or_error(name) {
            Ok(user) => Some(user.read_record().clone_without_permissions()),
            Err(_) if may_create => None,
            Err(error) => return Err(error),
        };
        let old = Some(user_record.as_ref().map(UserRecord::encode).unwrap_or_default().into());
        let user_record = user_record.get_or_insert_default();
        update(user_record);
        let new = user_record.encode().into();
        Ok(self
            .submit_command(CatalogCommand::PutUser { name: name.into(), old, new })?
            .is_created_or_removed)
    }

    /// Returns the commands that recreate these users and their permissions on an empty broker with
    /// the same vhosts.
    pub(crate) fn export_users(&self) -> Vec<CatalogCommand> {
        let mut commands = Vec::new();
        for user in self.context().users.list_users() {
            let (name, user_record) = (user.name(), user.read_record());
            commands.push(CatalogCommand::PutUser {
                name: name.into(),
                old: None,
                new: user_record.encode().into(),
            });
            commands.extend(user_record.permissions.iter().map(|(vhost, permissions)| {
                CatalogCommand::SetPermissions {
                    user: name.into(),
                    vhost: vhost.to_string(),
                    patterns: permissions.patterns.encode().into(),
                }
            }));
        }
        commands
    }

    /// Checks the condition of [`CatalogCommand::PutUser`].
    pub(crate) fn check_user_unchanged(&self, name: &str, expected: Option<&[u8]>) -> Result<()> {
        check_record(name, self.context().users.get(name).as_ref(), expected)
    }

    /// Applies [`CatalogCommand::PutUser`].
    pub(crate) fn store_user(&self, name: &str, old: Option<&[u8]>, new: &[u8]) -> Result<bool> {
        let mut users = self.context().users.by_name.write();
        let is_new = !users.contains_key(name);
        check_record(name, users.get(name), old)?;
        let stored = UserRecord::decode(Table::new_unchecked(new))?;
        if is_new {
            insert_user(&mut users, User::new_stored(name, UserRecord::default()));
        }
        users[name].write_record().update_from(stored);
        self.context().store.append().put(&build_user_key(name), new);
        Ok(is_new)
    }

    pub(crate) fn delete_user(&self, name: &str) -> Result<()> {
        let mut users = self.context().users.by_name.write();
        let user = users.remove(name).ok_or_else(|| build_no_user_error(name))?;
        let (mut user_record, store) = (user.write_record(), &self.context().store);
        store.append().delete(&build_user_key(name));
        user_record
            .permissions
            .keys()
            .for_each(|vhost| store.append().delete(&build_permissions_key(name, vhost)));
        user_record.invalidate_permissions();
        *user_record = UserRecord { is_deleted: true, ..UserRecord::default() };
        drop((user_record, users));
        self.list_vhosts().iter().for_each(|vhost| propagate_permission_change(&user, vhost));
        Ok(())
    }

    /// Applies `update` to the patterns of `user` in `vhost`.
    pub(crate) fn update_permissions<T>(
        &self,
        user: &User,
        vhost: &Vhost,
        update: impl FnOnce(&mut PermissionPatterns) -> T,
    ) -> Result<T> {
        let _edit_guard = self.context().edit_lock.lock();
        let old = user
            .read_record()
            .permissions
            .get(&vhost.name)
            .map(|permissions| permissions.patterns.clone());
        let mut patterns = old.unwrap_or_default();
        let (before, result) = (patterns.encode(), update(&mut patterns));
        if patterns.encode() != before {
            let (user, vhost) = (user.name().into(), vhost.name.to_string());
            self.submit_command(CatalogCommand::SetPermissions {
                user,
                vhost,
                patterns: patterns.encode().into(),
            })?;
        }
        Ok(result)
    }

    /// Applies [`CatalogCommand::SetPermissions`], and makes the user's connections in `vhost`
    /// recheck their access.
    pub(crate) fn store_permissions(
        &self,
        name: &str,
        vhost: &Vhost,
        patterns: &[u8],
    ) -> Result<()> {
        let users = &self.context().users;
        let patterns = PermissionPatterns::decode(Table::new_unchecked(patterns), |text| {
            users.intern_pattern(text)
        });
        let user = users.get_or_error(name)?;
        let mut user_record = user.write_record();
        vhost.check_not_deleted()?;
        if user_record.is_deleted {
            return Err(build_no_user_error(name));
        }
        self.replace_permissions(&user, &mut user_record, &vhost.name, patterns);
        drop(user_record);
        propagate_permission_change(&user, vhost);
        Ok(())
    }

    fn replace_permissions(
        &self,
        user: &User,
        user_record: &mut UserRecord,
        vhost: &str,
        patterns: PermissionPatterns,
    ) {
        let (key, store) = (build_permissions_key(user.name(), vhost), &self.context().store);
        let old = if patterns.is_empty() {
            store.append().delete(&key);
            user_record.permissions.remove(vhost)
        } else {
            store.append().put(&key, patterns.encode().as_table().as_bytes());
            user_record
                .permissions
                .insert(vhost.into(), VhostPermissions::new(patterns, Vec::new()))
        };
        if let Some(permissions) = old {
            permissions.invalidate();
        }
    }

    /// Grants `creator` all permissions in the new `vhost`, if `creator` is a stored user.
    pub(crate) fn grant_creator_permissions(&self, creator: &User, vhost: &str) {
        let users = &self.context().users;
        if let Some(vhost) = self.find_vhost(vhost)
            && users.get(creator.name()).is_some_and(|stored| stored.is_same(creator))
        {
            let names = Some([".*"; 3].map(|text| users.intern_pattern(text)));
            // This fails only if the user or the vhost has since been deleted.
            let _ = self.update_permissions(creator, &vhost, |patterns| patterns.names = names);
        }
    }

    /// Removes all permissions in a vhost that is being deleted.
    pub(crate) fn revoke_vhost_permissions(&self, vhost: &str) {
        for user in self.context().users.list_users() {
            let mut user_record = user.write_record();
            if user_record.permissions.contains_key(vhost) {
                self.replace_permissions(
                    &user,
                    &mut user_record,
                    vhost,
                    PermissionPatterns::default(),
                );
            }
        }
    }
}

/// Fails if the record of `user` differs from `expected`. An empty record means that the user does
/// not exist.
fn check_record(name: &str, user: Option<&User>, expected: Option<&[u8]>) -> Result<()> {
    let current = user.map(|user| user.read_record().encode()).unwrap_or_default();
    if expected.is_some_and(|expected| expected != current.as_table().as_bytes()) {
        return Err(broker_error!(
            PreconditionFailed,
            "user '{name}' was modified concurrently; try again"
        ));
    }
    Ok(())
}

/// Rebuilds the filters of the user's bindings in `vhost`, and posts [`Signal::ReviewAccess`] to
/// its connections there, which `Client::review_access` handles.
fn propagate_permission_change(user: &User, vhost: &Vhost) {
    if !vhost.context.is_applying_batch.load(SeqCst) {
        vhost.refresh_binding_filters(Some(user.name()));
    }
    if user.is_connected() {
        for outbox in vhost
            .connections
            .list()
            .iter()
            .filter(|outbox| outbox.connection_info.user.is_same(user))
        {
            outbox.post_signal(Signal::ReviewAccess).wake_by_ref();
        }
    }
}

fn build_user_key(name: &str) -> Vec<u8> {
    [&[PREFIX], name.as_bytes()].concat()
}

fn build_permissions_key(name: &str, vhost: &str) -> Vec<u8> {
    [&[PREFIX], name.as_bytes(), &[0], vhost.as_bytes()].concat()
}

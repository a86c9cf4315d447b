//! Users.

use std::borrow::Cow;
use std::collections::BTreeMap;

use foldhash::HashSet;
use serde::{Deserialize, Serialize};
use serde_json::{Value as Json, json};
use trivium_broker::admin::{Admin, NewPassword, UserView};
use trivium_broker::{PasswordHash, Tag, UserLimits};

use super::permissions::Permission;
use super::quotas::{HasLimits, Limits};
use crate::context::{Reply, RequestContext};
use crate::error::{ApiError, Result};
use crate::json::{Flag, Tags};
use crate::json_writer::JsonObjectWriter;
use crate::list::Row;

/// The length of a 4-byte salt and an MD5 digest in base64.
const MD5_HASH_LEN: usize = 28;

/// A user, as listed and as set. Omitted fields keep their values, except that a `PUT` without a
/// password clears it.
#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub struct User {
    pub name: String,
    #[serde(skip_serializing)]
    pub password: Option<String>,
    pub password_hash: Option<String>,
    pub hashing_algorithm: Option<String>,
    pub tags: Option<Tags>,
    pub limits: Limits,
    /// The flag that RabbitMQ used before tags.
    #[serde(skip_serializing)]
    administrator: Option<Flag>,
    /// The user's initial permissions, by vhost.
    #[serde(skip_serializing)]
    permissions: BTreeMap<String, Permission>,
}

impl User {
    pub fn from_view(user: &UserView) -> Self {
        let hash = user.password.as_ref();
        let algorithm = hash.map_or("rabbit_password_hashing_sha256", PasswordHash::algorithm);
        Self {
            name: user.name.clone(),
            password_hash: Some(hash.map(PasswordHash::to_base64).unwrap_or_default()),
            hashing_algorithm: Some(algorithm.into()),
            tags: Some(Tags(user.tags.clone())),
            limits: user.limits.get_limits(),
            ..Self::default()
        }
    }

    /// Replaces `administrator` with a tag, and removes and returns the embedded permissions.
    pub fn normalize(&mut self) -> Vec<Permission> {
        if let Some(Flag(is_administrator)) = self.administrator.take() {
            self.tags.get_or_insert(Tags(Vec::from_iter(
                is_administrator.then(|| "administrator".into()),
            )));
        }
        let permissions = std::mem::take(&mut self.permissions).into_iter();
        let complete = |(vhost, mut permission): (String, Permission)| {
            (permission.user, permission.vhost) = (self.name.clone(), vhost);
            permission
        };
        permissions.map(complete).collect()
    }

    /// `None` if `password_hash` is absent or empty.
    pub fn parse_password_hash(&self) -> Result<Option<PasswordHash>> {
        let Some(hash) = self.password_hash.as_deref().filter(|hash| !hash.is_empty()) else {
            return Ok(None);
        };
        // Before 3.6, RabbitMQ had only MD5 and did not name it.
        let implied = (hash.len() == MD5_HASH_LEN).then_some("rabbit_password_hashing_md5");
        let algorithm = self.hashing_algorithm.as_deref().filter(|name| !name.is_empty());
        Ok(Some(PasswordHash::import(hash, algorithm.or(implied))?))
    }

    /// Stores the user, and returns whether it is new.
    pub fn put(&self, admin: &Admin) -> Result<bool> {
        let password = self.password.as_deref().filter(|password| !password.is_empty());
        let password = match (password, self.parse_password_hash()) {
            (None, _) if self.password.is_none() && self.password_hash.is_none() => {
                NewPassword::Keep
            }
            (None, Ok(None)) => NewPassword::Clear,
            (Some(password), Ok(None)) => NewPassword::Plain(password),
            (None, Ok(Some(new))) => {
                // Tools send back the hash that they have read, which must not end the user's
                // sessions.
                let old = admin.user_named(&self.name).ok().and_then(|user| user.password);
                if old.as_ref() == Some(&new) { NewPassword::Keep } else { NewPassword::Hash(new) }
            }
            (None, Err(error)) => return Err(error),
            (Some(_), _) => {
                return Err(ApiError::bad_request("give a password or a password_hash, not both"));
            }
        };
        UserLimits::validate(&self.limits)?;
        let is_new = admin.put_user(&self.name, password, self.tags.clone().map(|tags| tags.0))?;
        if !self.limits.0.is_empty() {
            admin.limit_user(&self.name, |limits| limits.set_limits(&self.limits))?;
        }
        Ok(is_new)
    }
}

pub fn get_current_user(context: &RequestContext) -> Result<Reply> {
    context.reply_with_row(describe_identity(&context.admin))
}

pub fn describe_identity(admin: &Admin) -> Json {
    let user = admin.user();
    json!({"name": user.name(), "tags": user.tags(), "is_internal_user": admin.is_stored_user()})
}

/// Hashes the path's password as a definitions file needs it.
pub fn hash_password(context: &RequestContext) -> Result<Reply> {
    Reply::json(json!({"ok": PasswordHash::sha256(context.get_segment("password")).to_base64()}))
}

pub fn list_users(context: &RequestContext) -> Result<Reply> {
    context.reply_with_list(context.admin.users()?)
}

pub fn list_without_permissions(context: &RequestContext) -> Result<Reply> {
    let permitted =
        context.admin.permissions(None, None)?.into_iter().map(|permission| permission.user);
    let permitted = HashSet::from_iter(permitted);
    context.reply_with_list(
        context.admin.users()?.into_iter().filter(|user| !permitted.contains(&user.name)),
    )
}

pub fn get_user(context: &RequestContext) -> Result<Reply> {
    context.reply_with_row(context.admin.user_named(context.get_segment("user"))?)
}

pub fn put_user(context: &RequestContext) -> Result<Reply> {
    context.admin.require(Tag::Administrator)?;
    let mut user = User { name: context.get_segment("user").into(), ..context.parse_body()? };
    // As in RabbitMQ, a `PUT` with no password clears it.
    user.password_hash.get_or_insert_default();
    if user.tags.is_none() && context.admin.user_named(&user.name).is_err() {
        return Err(ApiError::bad_request("tags_not_present"));
    }
    Reply::for_put(user.put(&context.admin)?)
}

pub fn delete_user(context: &RequestContext) -> Result<Reply> {
    context.admin.delete_user(context.get_segment("user"))?;
    Reply::no_content()
}

pub fn delete_users(context: &RequestContext) -> Result<Reply> {
    #[derive(Deserialize)]
    struct Request {
        users: HashSet<String>,
    }
    let (all_users, Request { users }) = (context.admin.users()?, context.parse_body()?);
    for user in all_users.iter().filter(|user| users.contains(&user.name)) {
        context.admin.delete_user(&user.name)?;
    }
    Reply::no_content()
}

pub fn authenticate_user(context: &RequestContext) -> Result<Reply> {
    #[derive(Deserialize)]
    struct Request {
        password: String,
    }
    context.admin.require(Tag::Administrator)?;
    match context
        .admin
        .check_password(context.get_segment("user"), &context.parse_body::<Request>()?.password)
    {
        Ok(true) => Reply::no_content(),
        Ok(false) => Err(ApiError::bad_request("wrong password")),
        Err(error) => Err(ApiError::bad_request(error)),
    }
}

impl Row for UserView {
    fn name(&self) -> Cow<'_, str> {
        self.name.as_str().into()
    }

    fn describe(&self, _: &RequestContext, out: &mut JsonObjectWriter) {
        out.put_fields(&json!(User::from_view(self)));
    }
}

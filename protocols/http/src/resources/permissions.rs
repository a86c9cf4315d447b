//! Users' permissions and topic permissions.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};
use serde_json::json;
use trivium_broker::admin::{Admin, Permissions, TopicPermissions};
use trivium_broker::{Error, Tag};

use crate::context::{Reply, RequestContext};
use crate::error::{ApiError, Result};
use crate::json_writer::JsonObjectWriter;
use crate::list::Row;

/// A `PUT` takes the user and the vhost from the path.
#[derive(Deserialize, Serialize)]
pub struct Permission {
    #[serde(default)]
    pub user: String,
    #[serde(default)]
    pub vhost: String,
    configure: String,
    write: String,
    read: String,
}

/// A `PUT` takes the user and the vhost from the path.
#[derive(Deserialize, Serialize)]
pub struct TopicPermission {
    #[serde(default)]
    pub user: String,
    #[serde(default)]
    pub vhost: String,
    pub exchange: String,
    write: String,
    read: String,
}

impl Permission {
    pub fn from_permissions(
        Permissions { user, vhost, configure, write, read }: Permissions,
    ) -> Self {
        Self { user, vhost, configure, write, read }
    }

    pub fn put(&self, admin: &Admin) -> Result<bool> {
        let [user, vhost, configure, write, read] =
            [&self.user, &self.vhost, &self.configure, &self.write, &self.read].map(Clone::clone);
        admin
            .set_permissions(&Permissions { user, vhost, configure, write, read })
            .map_err(to_api_error)
    }
}

impl TopicPermission {
    pub fn from_permissions(
        TopicPermissions { user, vhost, exchange, write, read }: TopicPermissions,
    ) -> Self {
        Self { user, vhost, exchange, write, read }
    }

    pub fn put(&self, admin: &Admin) -> Result<bool> {
        let [user, vhost, exchange, write, read] =
            [&self.user, &self.vhost, &self.exchange, &self.write, &self.read].map(Clone::clone);
        let permissions = TopicPermissions { user, vhost, exchange, write, read };
        admin.set_topic_permissions(&permissions).map_err(to_api_error)
    }
}

/// RabbitMQ responds with 400, not 404, if the user or the vhost does not exist.
fn to_api_error(error: Error) -> ApiError {
    if let Error::NotFound(_) = error { ApiError::bad_request(error) } else { error.into() }
}

pub fn list_permissions(context: &RequestContext) -> Result<Reply> {
    let permissions =
        context.admin.permissions(context.find_segment("vhost"), context.find_segment("user"))?;
    context.reply_with_list(permissions.into_iter().map(Permission::from_permissions))
}

pub fn get_permissions(context: &RequestContext) -> Result<Reply> {
    let found = context
        .admin
        .permissions(context.find_segment("vhost"), context.find_segment("user"))?
        .pop();
    context.reply_with_row(Permission::from_permissions(found.ok_or_else(ApiError::not_found)?))
}

pub fn put_permissions(context: &RequestContext) -> Result<Reply> {
    context.admin.require(Tag::Administrator)?;
    let (user, vhost) = (context.get_segment("user").into(), context.vhost().into());
    Reply::for_put(Permission { user, vhost, ..context.parse_body()? }.put(&context.admin)?)
}

pub fn delete_permissions(context: &RequestContext) -> Result<Reply> {
    context.admin.clear_permissions(context.vhost(), context.get_segment("user"))?;
    Reply::no_content()
}

pub fn list_topic_permissions(context: &RequestContext) -> Result<Reply> {
    let (vhost, user) = (context.find_segment("vhost"), context.find_segment("user"));
    let mut permissions = context.admin.topic_permissions(vhost, user)?;
    permissions.retain(|permission| {
        context.find_segment("exchange").is_none_or(|exchange| exchange == permission.exchange)
    });
    if permissions.is_empty() && vhost.is_some() && user.is_some() {
        return Err(ApiError::not_found());
    }
    context.reply_with_list(permissions.into_iter().map(TopicPermission::from_permissions))
}

pub fn put_topic_permissions(context: &RequestContext) -> Result<Reply> {
    context.admin.require(Tag::Administrator)?;
    let (user, vhost) = (context.get_segment("user").into(), context.vhost().into());
    Reply::for_put(TopicPermission { user, vhost, ..context.parse_body()? }.put(&context.admin)?)
}

pub fn delete_topic_permissions(context: &RequestContext) -> Result<Reply> {
    context.admin.clear_topic_permissions(
        context.vhost(),
        context.get_segment("user"),
        context.find_segment("exchange"),
    )?;
    Reply::no_content()
}

impl Row for Permission {
    fn name(&self) -> Cow<'_, str> {
        self.user.as_str().into()
    }

    fn describe(&self, _: &RequestContext, out: &mut JsonObjectWriter) {
        out.put_fields(&json!(self));
    }
}

impl Row for TopicPermission {
    fn name(&self) -> Cow<'_, str> {
        self.user.as_str().into()
    }

    fn describe(&self, _: &RequestContext, out: &mut JsonObjectWriter) {
        out.put_fields(&json!(self));
    }
}

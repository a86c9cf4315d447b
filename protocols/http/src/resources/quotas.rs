//! The limits of vhosts and of users.

use std::collections::BTreeMap;

use serde::{Deserialize, Deserializer, Serialize, de};
use serde_json::{Value as Json, json};
use trivium_broker::{Tag, UserLimits, VhostOptions};

use crate::context::{Reply, RequestContext};
use crate::error::{ApiError, Result};
use crate::json::{Int, Object, convert_pairs_to_object};

/// Limits by name. A negative value means unlimited.
#[derive(Clone, Default, Serialize)]
pub struct Limits(pub BTreeMap<String, i64>);

impl<'de> Deserialize<'de> for Limits {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let mut value = Json::deserialize(input)?;
        convert_pairs_to_object(&mut value);
        let Object(table) = Object::deserialize(value).map_err(de::Error::custom)?;
        let mut limits = BTreeMap::new();
        for field in table.as_table().fields() {
            let name = str::from_utf8(field.name).map_err(de::Error::custom)?;
            let limit = field.value.as_int().ok_or_else(|| {
                de::Error::custom(format_args!("limits must be integers, and '{name}' is not"))
            })?;
            limits.insert(name.into(), limit);
        }
        Ok(Self(limits))
    }
}

/// The options of a vhost or a user, which include limits.
pub trait HasLimits: Clone + Default {
    fn limits_mut(&mut self) -> [(&'static str, &mut Option<u64>); 2];

    /// Returns the limits that are set.
    fn get_limits(&self) -> Limits {
        let to_entry =
            |(name, slot): (&str, &mut Option<u64>)| Some((name.into(), (*slot)? as i64));
        Limits(self.clone().limits_mut().into_iter().filter_map(to_entry).collect())
    }

    fn validate(limits: &Limits) -> Result<()> {
        let known = Self::default().limits_mut().map(|(name, _)| name);
        let Some(name) = limits.0.keys().find(|name| !known.contains(&name.as_str())) else {
            return Ok(());
        };
        Err(ApiError::bad_request(format_args!(
            "'{name}' is not a limit; use {}",
            known.join(" or ")
        )))
    }

    fn set_limits(&mut self, limits: &Limits) {
        for (name, slot) in self.limits_mut() {
            if let Some(&limit) = limits.0.get(name) {
                *slot = limit.try_into().ok();
            }
        }
    }
}

impl HasLimits for VhostOptions {
    fn limits_mut(&mut self) -> [(&'static str, &mut Option<u64>); 2] {
        [("max-connections", &mut self.max_connections), ("max-queues", &mut self.max_queues)]
    }
}

impl HasLimits for UserLimits {
    fn limits_mut(&mut self) -> [(&'static str, &mut Option<u64>); 2] {
        [("max-connections", &mut self.max_connections), ("max-channels", &mut self.max_channels)]
    }
}

pub fn list_vhost_limits(context: &RequestContext) -> Result<Reply> {
    let vhosts = match context.find_segment("vhost") {
        Some(name) => vec![context.admin.vhost(name)?],
        None => context.admin.vhosts(),
    };
    context.reply_with_list(
        vhosts
            .iter()
            .filter_map(|vhost| build_row("vhost", vhost.name(), vhost.options().get_limits())),
    )
}

pub fn list_user_limits(context: &RequestContext) -> Result<Reply> {
    let users = match context.find_segment("user") {
        Some(name) => vec![context.admin.user_named(name)?],
        None => context.admin.users()?,
    };
    context.reply_with_list(
        users.iter().filter_map(|user| build_row("user", &user.name, user.limits.get_limits())),
    )
}

fn build_row(kind: &str, name: &str, limits: Limits) -> Option<Json> {
    (!limits.0.is_empty()).then(|| json!({kind: name, "value": limits}))
}

pub fn put_limit(context: &RequestContext) -> Result<Reply> {
    #[derive(Deserialize)]
    struct Request {
        value: Int<i64>,
    }
    context.admin.require(Tag::Administrator)?;
    set_limit(context, context.parse_body::<Request>()?.value.0)
}

pub fn delete_limit(context: &RequestContext) -> Result<Reply> {
    set_limit(context, -1)
}

fn set_limit(context: &RequestContext, limit: i64) -> Result<Reply> {
    let limits = Limits([(context.get_segment("limit").into(), limit)].into());
    if let Some(user) = context.find_segment("user") {
        UserLimits::validate(&limits)?;
        context.admin.limit_user(user, |user_limits| user_limits.set_limits(&limits))?;
    } else {
        VhostOptions::validate(&limits)?;
        context.admin.configure_vhost(context.vhost(), |options| options.set_limits(&limits))?;
    }
    Reply::no_content()
}

//! Global parameters, in which tools store their own data, and the cluster name, which is one of
//! them. Component parameters are another view of operator policies and vhost limits.

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Value as Json, json};
use trivium_broker::admin::Admin;
use trivium_broker::{PolicyKind, Tag, VhostOptions};

use super::policies::Policy;
use super::quotas::{HasLimits, Limits};
use crate::context::{Reply, RequestContext};
use crate::definitions::{OPERATOR_POLICY, VHOST_LIMITS, export_parameters};
use crate::error::{ApiError, Result};
use crate::json;

/// A `PUT` takes the name from the path.
#[derive(Deserialize, Serialize)]
pub struct GlobalParameter {
    #[serde(default)]
    pub name: String,
    value: Box<RawValue>,
}

impl GlobalParameter {
    pub fn load_all(admin: &Admin) -> Result<Vec<Self>> {
        let read = |(name, value): (_, Vec<u8>)| {
            Ok(Self { name, value: serde_json::from_slice(&value).map_err(ApiError::internal)? })
        };
        admin.parameters()?.into_iter().map(read).collect()
    }

    /// Stores the parameter, and returns whether it is new.
    pub fn put(&self, admin: &Admin) -> Result<bool> {
        if self.value.get().len() > crate::limits::BODY_BYTES_MAX {
            return Err(ApiError::bad_request(format_args!(
                "the value is larger than 1 MiB: it has {} bytes",
                self.value.get().len()
            )));
        }
        // Only a value that parses as a JSON tree can be listed later.
        let value: Json = serde_json::from_str(self.value.get()).map_err(ApiError::bad_request)?;
        Ok(admin.set_parameter(&self.name, value.to_string().as_bytes())?)
    }

    fn to_row(&self) -> Json {
        let value: Json = serde_json::from_str(self.value.get()).unwrap_or_default();
        json!({"name": self.name, "value": value})
    }
}

pub fn list_global_parameters(context: &RequestContext) -> Result<Reply> {
    context.reply_with_list(
        GlobalParameter::load_all(&context.admin)?.iter().map(GlobalParameter::to_row),
    )
}

pub fn get_global_parameter(context: &RequestContext) -> Result<Reply> {
    let parameters = GlobalParameter::load_all(&context.admin)?;
    let found = parameters.iter().find(|parameter| parameter.name == context.get_segment("name"));
    context.reply_with_row(found.ok_or_else(ApiError::not_found)?.to_row())
}

pub fn put_global_parameter(context: &RequestContext) -> Result<Reply> {
    context.admin.require(Tag::Administrator)?;
    Reply::for_put(
        GlobalParameter { name: context.get_segment("name").into(), ..context.parse_body()? }
            .put(&context.admin)?,
    )
}

pub fn delete_global_parameter(context: &RequestContext) -> Result<Reply> {
    context.admin.delete_parameter(context.get_segment("name"))?;
    Reply::no_content()
}

/// Returns the cluster name, which any user may read.
pub fn read_cluster_name(context: &RequestContext) -> String {
    context.admin.broker().get_cluster_name()
}

/// Returns the global parameter `cluster_tags` as an object. Any user may read it.
pub fn get_cluster_tags(context: &RequestContext) -> Json {
    let parameters = GlobalParameter::load_all(&context.admin.broker().admin()).unwrap_or_default();
    let parameter = parameters.iter().find(|parameter| parameter.name == "cluster_tags");
    let mut tags =
        parameter.map(|parameter| parameter.to_row()["value"].take()).unwrap_or_default();
    json::convert_pairs_to_object(&mut tags);
    if tags.is_object() { tags } else { json!({}) }
}

pub fn get_cluster_name(context: &RequestContext) -> Result<Reply> {
    context.reply_with_object(|out| out.put("name", read_cluster_name(context)))
}

pub fn put_cluster_name(context: &RequestContext) -> Result<Reply> {
    #[derive(Deserialize)]
    struct Request {
        name: String,
    }
    context.admin.require(Tag::Administrator)?;
    context.admin.set_cluster_name(&context.parse_body::<Request>()?.name)?;
    Reply::no_content()
}

pub fn list_parameters(context: &RequestContext) -> Result<Reply> {
    context.reply_with_list(find_parameters(context)?)
}

pub fn get_parameter(context: &RequestContext) -> Result<Reply> {
    context.reply_with_row(find_parameters(context)?.pop().ok_or_else(ApiError::not_found)?)
}

/// Returns the parameters that match the path's `component`, `vhost` and `name`, where present.
fn find_parameters(context: &RequestContext) -> Result<Vec<Json>> {
    context.admin.require(Tag::Policymaker)?;
    let mut parameters = Vec::new();
    for vhost in context.admin.vhosts() {
        parameters.extend(export_parameters(&context.admin, &vhost)?);
    }
    context.find_segment("vhost").map(|name| context.admin.vhost(name)).transpose()?;
    for field in ["component", "vhost", "name"] {
        parameters.retain(|parameter| {
            context.find_segment(field).is_none_or(|expected| parameter[field] == expected)
        });
    }
    Ok(parameters)
}

pub fn put_parameter(context: &RequestContext) -> Result<Reply> {
    #[derive(Deserialize)]
    struct Request<T> {
        value: T,
    }
    let is_new = find_parameters(context)?.is_empty();
    match (context.get_segment("component"), context.get_segment("name")) {
        (OPERATOR_POLICY, name) => {
            let mut policy = context.parse_body::<Request<Policy>>()?.value;
            policy.name = name.into();
            policy.put(&context.admin, context.vhost(), PolicyKind::Operator)?;
        }
        (VHOST_LIMITS, "limits") => {
            replace_limits(context, &context.parse_body::<Request<Limits>>()?.value)?
        }
        (VHOST_LIMITS, name) => {
            return Err(ApiError::bad_request(format_args!(
                "the name of a vhost's limits is 'limits', not '{name}'"
            )));
        }
        (component, _) => {
            return Err(ApiError::bad_request(format_args!(
                "Trivium has no component '{component}': it has no shovels or federation"
            )));
        }
    }
    Reply::for_put(is_new)
}

pub fn delete_parameter(context: &RequestContext) -> Result<Reply> {
    find_parameters(context)?.pop().ok_or_else(ApiError::not_found)?;
    match context.get_segment("component") {
        OPERATOR_POLICY => context.admin.delete_policy(
            context.vhost(),
            PolicyKind::Operator,
            context.get_segment("name"),
        )?,
        _ => replace_limits(context, &Limits::default())?,
    }
    Reply::no_content()
}

fn replace_limits(context: &RequestContext, limits: &Limits) -> Result<()> {
    VhostOptions::validate(limits)?;
    Ok(context.admin.configure_vhost(context.vhost(), |options| {
        options.limits_mut().into_iter().for_each(|(_, limit)| *limit = None);
        options.set_limits(limits);
    })?)
}

//! Policies and operator policies.

use serde::{Deserialize, Serialize};
use serde_json::json;
use trivium_broker::admin::Admin;
use trivium_broker::{self as broker, AppliedPolicies, ApplyTo, Pattern, PolicyKind};

use crate::context::{Reply, RequestContext};
use crate::error::{ApiError, Result};
use crate::json::{Int, Object};
use crate::json_writer::JsonObjectWriter;

/// A `PUT` takes the name and the vhost from the path.
#[derive(Deserialize, Serialize)]
pub struct Policy {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub vhost: Option<String>,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub name: String,
    pattern: String,
    #[serde(rename = "apply-to")]
    apply_to: Option<String>,
    pub definition: Object,
    priority: Option<Int<i64>>,
}

impl Policy {
    pub fn from_policy(vhost: Option<String>, policy: &broker::Policy) -> Self {
        Self {
            vhost,
            name: policy.name.clone(),
            pattern: policy.pattern.as_str().into(),
            apply_to: Some(policy.apply_to.name().into()),
            definition: Object(policy.definition.clone()),
            priority: Some(Int(policy.priority)),
        }
    }

    /// Stores the policy, and returns whether it is new.
    pub fn put(&self, admin: &Admin, vhost: &str, kind: PolicyKind) -> Result<bool> {
        let apply_to = self.apply_to.as_deref().filter(|name| !name.is_empty());
        let policy = broker::Policy {
            name: self.name.clone(),
            kind,
            pattern: Pattern::new(&self.pattern)?,
            apply_to: apply_to.map(ApplyTo::parse).transpose()?.unwrap_or_default(),
            priority: self.priority.unwrap_or_default().0,
            definition: self.definition.0.clone(),
        };
        Ok(admin.set_policy(vhost, policy)?)
    }
}

fn get_policy_kind(context: &RequestContext) -> PolicyKind {
    if context.route.starts_with("/api/operator") { PolicyKind::Operator } else { PolicyKind::User }
}

pub fn list_policies(context: &RequestContext) -> Result<Reply> {
    let policies = context
        .admin
        .policies(context.find_segment("vhost"), get_policy_kind(context))?
        .into_iter();
    context.reply_with_list(
        policies.map(|(vhost, policy)| json!(Policy::from_policy(Some(vhost), &policy))),
    )
}

pub fn get_policy(context: &RequestContext) -> Result<Reply> {
    let mut policies = context
        .admin
        .policies(context.find_segment("vhost"), get_policy_kind(context))?
        .into_iter();
    let found = policies.find(|(_, policy)| policy.name == context.get_segment("name"));
    let (vhost, policy) = found.ok_or_else(ApiError::not_found)?;
    context.reply_with_row(json!(Policy::from_policy(Some(vhost), &policy)))
}

pub fn put_policy(context: &RequestContext) -> Result<Reply> {
    let policy = Policy { name: context.get_segment("name").into(), ..context.parse_body()? };
    Reply::for_put(policy.put(&context.admin, context.vhost(), get_policy_kind(context))?)
}

pub fn delete_policy(context: &RequestContext) -> Result<Reply> {
    context.admin.delete_policy(
        context.vhost(),
        get_policy_kind(context),
        context.get_segment("name"),
    )?;
    Reply::no_content()
}

/// Writes the policies of a queue or an exchange.
pub fn describe_applied(applied: impl Fn() -> AppliedPolicies, out: &mut JsonObjectWriter) {
    out.put_with("policy", || applied().user.map(|policy| policy.name.clone()));
    out.put_with("operator_policy", || applied().operator.map(|policy| policy.name.clone()));
    out.put_with("effective_policy_definition", || Object(applied().definition()));
}

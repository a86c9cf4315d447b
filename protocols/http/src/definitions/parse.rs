//! Reading a definitions file in the format of any RabbitMQ version.

use std::collections::BTreeSet;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value as Json;
use serde_json::value::to_raw_value;
use trivium_broker::Value;

use super::compat::describe_item;
use super::{Definitions, DefinitionsFile, OPERATOR_POLICY, Parameter, VHOST_LIMITS, Vhost};
use crate::error::{ApiError, Result};
use crate::json::{self, Object};
use crate::resources::bindings::Binding;
use crate::resources::exchanges::Exchange;
use crate::resources::parameters::GlobalParameter;
use crate::resources::permissions::{Permission, TopicPermission};
use crate::resources::policies::Policy;
use crate::resources::queues::{QUEUE_TYPE, Queue, normalize_type_name};
use crate::resources::quotas::Limits;
use crate::resources::users::User;
use crate::resources::vhosts::Metadata;

/// Top-level fields that describe an export and define nothing.
const HEADER_FIELDS: &[&str] = &[
    "description",
    "explanation",
    "original_cluster_name",
    "original_vhost_name",
    "product_name",
    "product_version",
    "rabbitmq_definition_format",
    "trivium_notes",
];

/// The component under which RabbitMQ 3.0 exports policies.
const POLICY_COMPONENT: &str = "policy";

#[derive(Deserialize)]
struct Document {
    rabbit_version: Option<Json>,
    rabbitmq_version: Option<Json>,
    users: Option<Vec<User>>,
    vhosts: Option<Vec<Vhost>>,
    permissions: Option<Vec<Permission>>,
    topic_permissions: Option<Vec<TopicPermission>>,
    global_parameters: Option<Vec<GlobalParameter>>,
    parameters: Option<Vec<Parameter>>,
    policies: Option<Vec<Policy>>,
    queues: Option<Vec<Queue>>,
    exchanges: Option<Vec<Exchange>>,
    bindings: Option<Vec<Binding>>,
    /// Only in the export of one vhost, like `limits`.
    metadata: Option<Metadata>,
    limits: Option<Limits>,
}

impl Document {
    fn has_definitions(&self) -> bool {
        self.users.is_some()
            || self.vhosts.is_some()
            || self.permissions.is_some()
            || self.topic_permissions.is_some()
            || self.global_parameters.is_some()
            || self.parameters.is_some()
            || self.policies.is_some()
            || self.queues.is_some()
            || self.exchanges.is_some()
            || self.bindings.is_some()
    }
}

pub fn parse_file(text: &[u8]) -> Result<DefinitionsFile> {
    let (document, mut unknown_fields) = parse_with_unknown_fields::<Document>(text)?;
    if !document.has_definitions() {
        return Err(ApiError::bad_request(
            "it has no definitions: expected at least one of the lists users, vhosts, permissions, \
             topic_permissions, global_parameters, parameters, policies, queues, exchanges, bindings",
        ));
    }
    unknown_fields.retain(|field| !HEADER_FIELDS.contains(&field.as_str()));
    let mut definitions = Definitions {
        users: document.users,
        vhosts: document.vhosts,
        permissions: document.permissions,
        topic_permissions: document.topic_permissions,
        global_parameters: document.global_parameters,
        parameters: Vec::new(),
        policies: document.policies.unwrap_or_default(),
        queues: document.queues.unwrap_or_default(),
        exchanges: document.exchanges.unwrap_or_default(),
        bindings: document.bindings.unwrap_or_default(),
    };
    for parameter in document.parameters.into_iter().flatten() {
        let label = describe_item("parameter", &parameter.name, parameter.vhost.as_deref());
        let added = add_parameter(&mut definitions, parameter, &mut unknown_fields);
        added.map_err(|error| error.with_context(label))?;
    }
    let has_limits =
        definitions.parameters.iter().any(|parameter| parameter.component == VHOST_LIMITS);
    if let Some(limits) = document.limits.filter(|limits| !limits.0.is_empty() && !has_limits) {
        let (component, name) = (VHOST_LIMITS.into(), "limits".into());
        let value = to_raw_value(&limits).map_err(ApiError::internal)?;
        definitions.parameters.push(Parameter { vhost: None, component, name, value });
    }
    for user in definitions.users.iter_mut().flatten() {
        for permission in user.normalize() {
            definitions.permissions.get_or_insert_default().push(permission);
        }
    }
    definitions.vhosts.iter_mut().flatten().for_each(move_fields_to_metadata);
    definitions.queues.iter_mut().for_each(move_type_to_arguments);
    let describe = |field: &String| format!("the field '{}': it is unknown", field.escape_debug());
    Ok(DefinitionsFile {
        definitions,
        is_export: document.rabbit_version.or(document.rabbitmq_version).is_some(),
        vhost_metadata: document.metadata,
        notes: unknown_fields.iter().map(describe).collect(),
    })
}

/// Also returns the dotted paths, without list indexes, of the fields that `T` does not have.
fn parse_with_unknown_fields<T: DeserializeOwned>(text: &[u8]) -> Result<(T, BTreeSet<String>)> {
    struct Tracked<T>(T, BTreeSet<String>);

    impl<'de, T: Deserialize<'de>> Deserialize<'de> for Tracked<T> {
        fn deserialize<D: serde::Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
            let mut fields = BTreeSet::new();
            let value = serde_ignored::deserialize(input, |path| {
                fields.insert(collect_keys(&path).join("."));
            })?;
            Ok(Self(value, fields))
        }
    }

    json::parse(text).map(|Tracked(value, fields)| (value, fields))
}

fn collect_keys(path: &serde_ignored::Path<'_>) -> Vec<String> {
    use serde_ignored::Path;
    match path {
        Path::Root => Vec::new(),
        Path::Map { parent, key } => [collect_keys(parent), vec![key.clone()]].concat(),
        Path::Seq { parent, .. }
        | Path::Some { parent }
        | Path::NewtypeStruct { parent }
        | Path::NewtypeVariant { parent } => collect_keys(parent),
    }
}

/// Adds `parameter` with its value in the current format. The value of an unsupported component is
/// not read.
fn add_parameter(
    definitions: &mut Definitions,
    mut parameter: Parameter,
    unknown_fields: &mut BTreeSet<String>,
) -> Result<()> {
    if [POLICY_COMPONENT, OPERATOR_POLICY, VHOST_LIMITS].contains(&&*parameter.component) {
        let mut value =
            serde_json::from_str(parameter.value.get()).map_err(ApiError::bad_request)?;
        json::convert_pairs_to_object(&mut value);
        value.get_mut("definition").map(json::convert_pairs_to_object);
        parameter.value = to_raw_value::<Json>(&value).map_err(ApiError::internal)?;
    }
    if [POLICY_COMPONENT, OPERATOR_POLICY].contains(&&*parameter.component) {
        let (mut policy, fields) =
            parse_with_unknown_fields::<Policy>(parameter.value.get().as_bytes())?;
        unknown_fields.extend(fields.iter().map(|field| format!("parameters.value.{field}")));
        if parameter.component == POLICY_COMPONENT {
            (policy.name, policy.vhost) = (parameter.name, parameter.vhost);
            definitions.policies.push(policy);
            return Ok(());
        }
    }
    definitions.parameters.push(parameter);
    Ok(())
}

fn move_fields_to_metadata(vhost: &mut Vhost) {
    let inner = vhost.metadata.take().unwrap_or_default();
    let outer = (vhost.description.take(), vhost.tags.take(), vhost.default_queue_type.take());
    let default_queue_type = inner.default_queue_type.or(outer.2);
    vhost.metadata = Some(Metadata {
        description: inner.description.or(outer.0),
        tags: inner.tags.or(outer.1),
        default_queue_type: default_queue_type.map(|name| normalize_type_name(&name).into()),
        tracing: inner.tracing.or(vhost.tracing.take()),
        protected_from_deletion: (inner.protected_from_deletion)
            .or(vhost.protected_from_deletion.take()),
    });
}

/// `rabbitmqctl` exports a queue's actual type in `type`. Without it, a queue that has no
/// `x-queue-type` would get its vhost's default type, which may have changed since its declaration.
fn move_type_to_arguments(queue: &mut Queue) {
    let (arguments, actual) = (queue.arguments.0.as_table(), queue.kind.take());
    let declared = arguments.get(QUEUE_TYPE).map(|value| value.as_str().unwrap_or_default());
    let name = declared.filter(|name| *name != "undefined").or(actual.as_deref());
    if let Some(name) = name.map(normalize_type_name).filter(|name| Some(*name) != declared) {
        queue.arguments =
            Object(arguments.without(&[QUEUE_TYPE]).with(QUEUE_TYPE, Value::from(name)));
    }
}

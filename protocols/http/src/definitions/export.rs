//! Exports a broker's definitions.

use axum::http::{StatusCode, header};
use foldhash::HashSet;
use serde::Serialize;
use serde_json::value::to_raw_value;
use serde_json::{Value as Json, json};
use trivium_broker::adapter::is_mqtt_queue;
use trivium_broker::admin::{Admin, QueueView, VhostView};
use trivium_broker::{PolicyKind, TableBuf, Tag};

use super::{Definitions, OPERATOR_POLICY, Parameter, VHOST_LIMITS, Vhost};
use crate::context::{Reply, RequestContext, build_json_response};
use crate::error::{ApiError, Result};
use crate::json::{Flag, Object};
use crate::resources::bindings::{Binding, DestinationType};
use crate::resources::exchanges::Exchange;
use crate::resources::parameters::{GlobalParameter, read_cluster_name};
use crate::resources::permissions::{Permission, TopicPermission};
use crate::resources::policies::Policy;
use crate::resources::queues::Queue;
use crate::resources::quotas::HasLimits;
use crate::resources::users::User;
use crate::resources::vhosts::Metadata;
use crate::{COMPATIBLE_VERSION, PRODUCT, VERSION};

pub fn export_definitions(context: &RequestContext) -> Result<Reply> {
    #[derive(Serialize)]
    struct File {
        #[serde(flatten)]
        header_fields: Json,
        #[serde(flatten)]
        definitions: Definitions,
    }
    context.admin.require(Tag::Administrator)?;
    let (admin, vhost) = (&context.admin, context.find_segment("vhost"));
    let mut header_fields = json!({
        "rabbit_version": COMPATIBLE_VERSION,
        "rabbitmq_version": COMPATIBLE_VERSION,
        "product_name": PRODUCT,
        "product_version": VERSION,
    });
    // An MQTT queue is useless without its session, and would grow without limit on another broker.
    let is_exported = |queue: &QueueView| queue.owner().is_none() && !is_mqtt_queue(queue.name());
    let mut definitions = Definitions::default();
    if let Some(name) = vhost {
        let vhost = admin.vhost(name)?;
        definitions.add_vhost_items(admin, &vhost, None, is_exported)?;
        header_fields["rabbitmq_definition_format"] = "single_virtual_host".into();
        header_fields["original_vhost_name"] = name.into();
        header_fields["metadata"] = json!(Metadata::from_options(&vhost.options()));
        header_fields["description"] = vhost.options().description.into();
        header_fields["limits"] = json!(vhost.options().get_limits());
    } else {
        definitions = Definitions::from_broker(admin, is_exported)?;
        header_fields["rabbitmq_definition_format"] = "cluster".into();
        header_fields["original_cluster_name"] = read_cluster_name(context).into();
    }
    header_fields["trivium_notes"] =
        super::compat::build_export_notes(&definitions, admin, vhost)?.into();
    let text =
        serde_json::to_vec(&File { header_fields, definitions }).map_err(ApiError::internal)?;
    let download = context.get_query_param("download").map(|name| {
        let name = name.replace(
            |character: char| !character.is_ascii_alphanumeric() && !".-".contains(character),
            "_",
        );
        [(header::CONTENT_DISPOSITION, format!("attachment; filename={name}"))]
    });
    Reply::from_response((download, build_json_response(StatusCode::OK, text)))
}

/// The operator policies and the limits of `vhost`, as parameters.
pub fn export_parameters(admin: &Admin, vhost: &VhostView) -> Result<Vec<Json>> {
    let mut definitions = Definitions::default();
    definitions.add_settings(admin, vhost, Some(vhost.name().into()))?;
    Ok(definitions.parameters.iter().map(|parameter| json!(parameter)).collect())
}

impl Definitions {
    pub(super) fn from_broker(admin: &Admin, predicate: fn(&QueueView) -> bool) -> Result<Self> {
        let (vhosts, topic_permissions) = (admin.vhosts(), admin.topic_permissions(None, None)?);
        let mut definitions = Self {
            users: Some(admin.users()?.iter().map(User::from_view).collect()),
            vhosts: Some(vhosts.iter().map(Vhost::from_view).collect()),
            permissions: Some(
                admin
                    .permissions(None, None)?
                    .into_iter()
                    .map(Permission::from_permissions)
                    .collect(),
            ),
            topic_permissions: Some(
                topic_permissions.into_iter().map(TopicPermission::from_permissions).collect(),
            ),
            global_parameters: Some(GlobalParameter::load_all(admin)?),
            ..Self::default()
        };
        for vhost in &vhosts {
            definitions.add_vhost_items(admin, vhost, Some(vhost.name()), predicate)?;
        }
        Ok(definitions)
    }

    /// Adds the items of `vhost`, sorted by name, each with `vhost_field` as its `vhost` field.
    /// Adds only the queues that satisfy `predicate`.
    pub(super) fn add_vhost_items(
        &mut self,
        admin: &Admin,
        vhost: &VhostView,
        vhost_field: Option<&str>,
        predicate: fn(&QueueView) -> bool,
    ) -> Result<()> {
        let (scope, vhost_field) = (Some(vhost.name()), || vhost_field.map(String::from));
        self.add_settings(admin, vhost, vhost_field())?;
        let mut exchanges = admin.exchanges(scope)?;
        exchanges
            .retain(|exchange| !exchange.name().is_empty() && !exchange.name().starts_with("amq."));
        exchanges.sort_by(|a, b| a.name().cmp(b.name()));
        self.exchanges.extend(exchanges.iter().map(|exchange| {
            let options = exchange.options();
            Exchange {
                name: exchange.name().into(),
                vhost: vhost_field(),
                kind: Some(options.kind.clone()),
                durable: Some(Flag(options.durable)),
                auto_delete: Flag(options.auto_delete),
                internal: Flag(options.internal),
                arguments: Object(options.arguments.clone()),
            }
        }));
        let (mut queues, needs_type) = (admin.queues(scope)?, vhost.options().defaults_to_quorum);
        queues.retain(predicate);
        queues.sort_by(|a, b| a.name().cmp(b.name()));
        self.queues.extend(queues.iter().map(|queue| Queue {
            name: queue.name().into(),
            vhost: vhost_field(),
            durable: Some(Flag(queue.options().durable)),
            auto_delete: Flag(queue.options().auto_delete),
            arguments: Object(get_export_arguments(queue, needs_type)),
            kind: None,
        }));
        let (queues, first_index) =
            (HashSet::from_iter(queues.iter().map(QueueView::name)), self.bindings.len());
        self.bindings.extend(admin.bindings(scope)?.iter().filter_map(|binding| {
            let bind = binding.as_bind();
            let (kind, destination) = DestinationType::from_target(bind.target);
            (kind == DestinationType::Exchange || queues.contains(destination)).then(|| Binding {
                vhost: vhost_field(),
                source: bind.source.into(),
                destination: destination.into(),
                destination_type: kind,
                routing_key: bind.key.into(),
                arguments: Object(bind.arguments.into()),
            })
        }));
        fn get_sort_key(binding: &Binding) -> impl Ord {
            (&binding.source, &binding.destination, &binding.routing_key, &binding.arguments.0)
        }
        self.bindings[first_index..].sort_by(|a, b| get_sort_key(a).cmp(&get_sort_key(b)));
        Ok(())
    }

    fn add_settings(
        &mut self,
        admin: &Admin,
        vhost: &VhostView,
        vhost_field: Option<String>,
    ) -> Result<()> {
        for (_, policy) in admin.policies(Some(vhost.name()), PolicyKind::User)? {
            self.policies.push(Policy::from_policy(vhost_field.clone(), &policy));
        }
        let mut add = |component: &str, name: &str, value: serde_json::Result<_>| {
            let (component, name, value) = (component.into(), name.into(), value?);
            self.parameters.push(Parameter { vhost: vhost_field.clone(), component, name, value });
            Ok::<_, serde_json::Error>(())
        };
        for (_, policy) in admin.policies(Some(vhost.name()), PolicyKind::Operator)? {
            let mut value = Policy::from_policy(None, &policy);
            value.name.clear();
            add(OPERATOR_POLICY, &policy.name, to_raw_value(&value)).map_err(ApiError::internal)?;
        }
        let limits = vhost.options().get_limits();
        if !limits.0.is_empty() {
            add(VHOST_LIMITS, "limits", to_raw_value(&limits)).map_err(ApiError::internal)?;
        }
        Ok(())
    }
}

impl Vhost {
    fn from_view(vhost: &VhostView) -> Self {
        let metadata = Metadata::from_options(&vhost.options());
        let Metadata { description, tags, default_queue_type, .. } = metadata.clone();
        let (name, metadata) = (vhost.name().into(), Some(metadata));
        let (limits, tracing, protected_from_deletion) = (None, None, None);
        Self {
            name,
            description,
            tags,
            default_queue_type,
            metadata,
            limits,
            tracing,
            protected_from_deletion,
        }
    }
}

/// With `needs_type`, adds `x-queue-type`, so that a classic queue that predates its vhost's
/// default type is not imported as a quorum queue.
fn get_export_arguments(queue: &QueueView, needs_type: bool) -> TableBuf {
    let arguments = queue.options().arguments.clone();
    match needs_type && arguments.as_table().get("x-queue-type").is_none() {
        true => arguments.with("x-queue-type", "classic"),
        false => arguments,
    }
}

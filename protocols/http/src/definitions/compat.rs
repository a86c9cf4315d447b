//! Handles the features that only one of RabbitMQ and Trivium supports.

use std::collections::BTreeSet;

use foldhash::HashMap;
use serde_json::json;
use trivium_broker::PolicyKind;
use trivium_broker::adapter::{TRANSIENT_BACKLOG, is_mqtt_queue};
use trivium_broker::admin::Admin;

use super::items::{Entry, FieldValues};
use super::{Definitions, DefinitionsFile, OPERATOR_POLICY, VHOST_LIMITS, topology};
use crate::error::Result;
use crate::resources::vhosts::Metadata;

/// The policy keys of RabbitMQ's federation and sharding plugins.
const PLUGIN_POLICY_KEYS: &[&str] = &[
    "federation-upstream",
    "federation-upstream-pattern",
    "federation-upstream-set",
    "routing-key",
    "shards-per-node",
];

/// The global parameters that select an MQTT client's vhost in RabbitMQ.
const MQTT_VHOST_PARAMETERS: &[&str] = &["mqtt_default_vhosts", "mqtt_port_to_vhost_mapping"];

/// The queue argument of RabbitMQ's deduplication plugin.
const DEDUPLICATION_ARGUMENT: &str = "x-message-deduplication";

/// The exchange types that RabbitMQ has without a plugin.
const STANDARD_TYPES: &[&str] = &["direct", "fanout", "headers", "topic"];

/// The prefixes of the policy keys that RabbitMQ 4.2 rejects.
const TRIVIUM_KEY_PREFIXES: &[&str] =
    &["ha-", "delayed-retry-", "transient-backlog-", "consumer-disconnected-"];

/// The only keys that RabbitMQ accepts in an operator policy.
const OPERATOR_KEYS: &[&str] = &[
    "delivery-limit",
    "expires",
    "max-in-memory-bytes",
    "max-in-memory-length",
    "max-length",
    "max-length-bytes",
    "message-ttl",
    "overflow",
    "queue-master-locator",
    "queue-version",
    "target-group-size",
];

pub fn describe_item(kind: &str, name: &str, vhost: Option<&str>) -> String {
    let vhost = vhost.map(|vhost| format!(" in vhost '{}'", vhost.escape_debug()));
    format!("{kind} '{}'{}", name.escape_debug(), vhost.unwrap_or_default())
}

/// Removes from `file` the items that cannot be imported. Adds a note for each, and for each
/// imported setting that has no effect. With `target_vhost`, the remaining items move to that
/// vhost.
pub fn remove_unsupported(
    file: &mut DefinitionsFile,
    target_vhost: Option<&str>,
    admin: &Admin,
) -> Result<()> {
    if let Some(vhost) = target_vhost {
        report_vhost_metadata(file, &Metadata::from_options(&admin.vhost(vhost)?.options()));
        restrict_to_vhost(file, vhost);
    }
    remove_duplicates(file);
    report_ineffective_settings(file);
    remove_unsupported_settings(file);
    topology::remove_unsupported(file, admin);
    Ok(())
}

/// An import into a vhost leaves that vhost's own settings as they are.
fn report_vhost_metadata(file: &mut DefinitionsFile, current: &Metadata) {
    let (given, current) = (json!(file.vhost_metadata), json!(current));
    for (name, value) in given.as_object().into_iter().flatten() {
        let is_unset = [json!(null), json!(false), json!("undefined")].contains(value);
        if !is_unset && *value != current[name] {
            file.notes.push(format!("metadata.{name} {value}: the target vhost keeps its own"));
        }
    }
}

fn restrict_to_vhost(file: &mut DefinitionsFile, vhost: &str) {
    let DefinitionsFile { definitions, notes, .. } = file;
    let global_lists = [
        ("users", definitions.users.take().is_some()),
        ("vhosts", definitions.vhosts.take().is_some()),
        ("permissions", definitions.permissions.take().is_some()),
        ("topic_permissions", definitions.topic_permissions.take().is_some()),
        ("global_parameters", definitions.global_parameters.take().is_some()),
    ];
    let given = global_lists.into_iter().filter(|(_, is_given)| *is_given);
    notes.extend(given.map(|(name, _)| format!("{name}: they are no part of one vhost")));
    let vhost_fields = (definitions.parameters.iter_mut().map(|parameter| &mut parameter.vhost))
        .chain(definitions.policies.iter_mut().map(|policy| &mut policy.vhost))
        .chain(definitions.queues.iter_mut().map(|queue| &mut queue.vhost))
        .chain(definitions.exchanges.iter_mut().map(|exchange| &mut exchange.vhost))
        .chain(definitions.bindings.iter_mut().map(|binding| &mut binding.vhost));
    let sources = BTreeSet::from_iter(
        vhost_fields.filter_map(|vhost_field| vhost_field.replace(vhost.into())),
    );
    for source in sources.iter().filter(|source| *source != vhost) {
        let [source, target] = [source, vhost].map(|name| describe_item("vhost", name, None));
        notes.push(format!("{source}: its contents are imported into {target}"));
    }
}

/// Keeps the last entry for each item.
fn remove_duplicates(file: &mut DefinitionsFile) {
    let mut entry_counts = HashMap::<_, usize>::default();
    file.definitions.retain_items(|item| {
        *entry_counts.entry(item.id).or_default() += 1;
        item.fields
    });
    file.definitions.retain_items(|item| {
        let remaining_count = entry_counts.entry(item.id.clone()).or_default();
        *remaining_count = remaining_count.saturating_sub(1);
        if *remaining_count == 0 {
            return item.fields;
        }
        if !matches!(item.entry, Entry::Binding) {
            file.notes.push(format!("an entry for {}: a later entry replaces it", item.id));
        }
        FieldValues::new()
    });
}

fn remove_unsupported_settings(file: &mut DefinitionsFile) {
    let DefinitionsFile { definitions, notes, is_export, .. } = file;
    // RabbitMQ stores any hash, such as one from a hashing plugin.
    for user in definitions.users.iter_mut().flatten().filter(|_| *is_export) {
        if let Err(error) = user.parse_password_hash() {
            user.password_hash = None;
            let (user, error) = (describe_item("user", &user.name, None), error.to_string());
            notes.push(format!("the password of {user}: {}", error.replace(char::is_control, " ")));
        }
    }
    for vhost in definitions.vhosts.iter_mut().flatten() {
        let queue_type = vhost.metadata.as_mut().map(|metadata| &mut metadata.default_queue_type);
        if queue_type.and_then(|name| name.take_if(|name| name == "stream")).is_some() {
            let vhost = describe_item("vhost", &vhost.name, None);
            notes.push(format!("the default queue type of {vhost}: Trivium has no streams"));
        }
    }
    let is_supported = |component: &str| [OPERATOR_POLICY, VHOST_LIMITS].contains(&component);
    for parameter in
        definitions.parameters.extract_if(.., |parameter| !is_supported(&parameter.component))
    {
        let item = describe_item(
            &parameter.component.escape_debug().to_string(),
            &parameter.name,
            parameter.vhost.as_deref(),
        );
        notes.push(format!("{item}: Trivium has no shovels, federation or other components"));
    }
}

/// Adds a note for each setting that is stored and exported but has no effect. Such a policy must
/// be stored, or one of lower priority would apply instead.
fn report_ineffective_settings(file: &mut DefinitionsFile) {
    let DefinitionsFile { definitions, notes, .. } = file;
    let mut report = |setting: String, reason: &str| {
        notes.push(format!("{setting}: it is stored and has no effect, since {reason}"));
    };
    for policy in &definitions.policies {
        let definition = policy.definition.0.as_table();
        for key in PLUGIN_POLICY_KEYS.iter().filter(|key| definition.get(key).is_some()) {
            let policy = describe_item("policy", &policy.name, policy.vhost.as_deref());
            report(format!("{key} of {policy}"), "Trivium has no federation or sharding");
        }
    }
    for parameter in definitions.global_parameters.iter().flatten() {
        if MQTT_VHOST_PARAMETERS.contains(&&*parameter.name) {
            let parameter = describe_item("global parameter", &parameter.name, None);
            report(parameter, "an MQTT client selects its vhost by its user name");
        }
    }
    for queue in &definitions.queues {
        if queue.arguments.0.as_table().is_set(DEDUPLICATION_ARGUMENT) {
            let queue = describe_item("queue", &queue.name, queue.vhost.as_deref());
            report(format!("{DEDUPLICATION_ARGUMENT} of {queue}"), "only exchanges deduplicate");
        }
    }
}

/// Lists the parts of an export that RabbitMQ rejects or ignores, and the queues that the export
/// omits.
pub fn build_export_notes(
    definitions: &Definitions,
    admin: &Admin,
    vhost_filter: Option<&str>,
) -> Result<Vec<String>> {
    let mut notes = Vec::new();
    let users = if vhost_filter.is_none() { admin.users()? } else { Vec::new() };
    for user in
        users.iter().filter(|user| user.password.as_ref().is_some_and(|hash| hash.is_argon2()))
    {
        let user = describe_item("user", &user.name, None);
        notes.push(format!(
            "RabbitMQ cannot check the argon2 password of {user}; set it anew there"
        ));
    }
    for (kind, noun) in [(PolicyKind::User, "policy"), (PolicyKind::Operator, "operator policy")] {
        for (vhost, policy) in admin.policies(vhost_filter, kind)? {
            let keys =
                policy.definition.as_table().fields().flat_map(|field| str::from_utf8(field.name));
            let rejected_keys = Vec::from_iter(keys.filter(|key| match kind {
                PolicyKind::User => {
                    TRIVIUM_KEY_PREFIXES.iter().any(|prefix| key.starts_with(prefix))
                }
                PolicyKind::Operator => !OPERATOR_KEYS.contains(key),
            }));
            if !rejected_keys.is_empty() {
                let (keys, policy) =
                    (rejected_keys.join(", "), describe_item(noun, &policy.name, Some(&vhost)));
                notes.push(format!("RabbitMQ refuses {keys} in {policy}"));
            }
        }
    }
    let arguments =
        definitions.queues.iter().flat_map(|queue| queue.arguments.0.as_table().fields());
    let names = arguments.flat_map(|argument| str::from_utf8(argument.name));
    let trivium_arguments =
        names.filter(|&name| name == TRANSIENT_BACKLOG || name.starts_with("x-delayed-retry-"));
    for name in BTreeSet::from_iter(trivium_arguments) {
        notes.push(format!("RabbitMQ 4.2 ignores the queue argument {}", name.escape_debug()));
    }
    let kinds = definitions.exchanges.iter().map(|exchange| exchange.kind());
    for kind in BTreeSet::from_iter(kinds.filter(|kind| !STANDARD_TYPES.contains(kind))) {
        notes.push(format!("RabbitMQ refuses exchanges of type '{kind}' without a plugin for it"));
    }
    let queues = admin.queues(vhost_filter)?;
    match queues
        .iter()
        .filter(|queue| queue.owner().is_none() && is_mqtt_queue(queue.name()))
        .count()
    {
        0 => {}
        count => {
            notes.push(format!("the queues of MQTT's sessions are left out ({count} of them)"))
        }
    }
    Ok(notes)
}

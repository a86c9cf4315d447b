//! Removing the queues, exchanges and bindings that cannot be imported from a definitions file.

use foldhash::HashSet;
use trivium_broker::adapter::is_mqtt_queue;
use trivium_broker::admin::Admin;
use trivium_broker::{ExchangeOptions, Table, Value};

use super::compat::describe_item;
use super::items::ItemId;
use super::{DefinitionsFile, OPERATOR_POLICY};
use crate::json::{self, Object};
use crate::resources::bindings::DestinationType;
use crate::resources::exchanges::Exchange;
use crate::resources::policies::Policy;
use crate::resources::queues::{QUEUE_TYPE, Queue};

const RESERVED_PREFIX: &str = "amq.";

/// Adds a note for each item that it removes, and for each reference to a removed exchange.
pub fn remove_unsupported(file: &mut DefinitionsFile, admin: &Admin) {
    let DefinitionsFile { definitions, notes, .. } = file;
    let mut removed = HashSet::default();
    let mut is_supported = |id: ItemId, reason: Option<String>| {
        let Some(reason) = reason else { return true };
        notes.push(format!("{id}, with its bindings: {reason}"));
        removed.insert(id);
        false
    };
    definitions.queues.retain(|queue| {
        let id = ItemId::for_endpoint(DestinationType::Queue, &queue.name, queue.vhost.as_deref());
        is_supported(id, explain_unsupported_queue(queue).map(Into::into))
    });
    definitions.exchanges.retain(|exchange| {
        let id = ItemId::for_endpoint(
            DestinationType::Exchange,
            &exchange.name,
            exchange.vhost.as_deref(),
        );
        !is_predeclared_exchange(exchange.vhost.as_deref().unwrap_or_default(), &exchange.name)
            && is_supported(id, explain_unsupported_exchange(exchange, admin))
    });
    if file.is_export {
        remove_invalid_arguments(file);
    }
    remove_dangling_bindings(file, admin, &mut removed);
    report_references(file, &removed);
}

fn is_predeclared_exchange(vhost: &str, name: &str) -> bool {
    ExchangeOptions::get_predeclared(vhost, name).is_some()
}

fn explain_unsupported_queue(queue: &Queue) -> Option<&'static str> {
    if queue.arguments.0.as_table().get(QUEUE_TYPE) == Some("stream".into()) {
        Some("Trivium has no streams")
    } else if is_mqtt_queue(&queue.name) {
        Some("it belongs to an MQTT session, whose client creates it when it subscribes")
    } else {
        explain_unsupported_name(&queue.name)
    }
}

fn explain_unsupported_exchange(exchange: &Exchange, admin: &Admin) -> Option<String> {
    // The types of plugins begin with `x-`. Another unknown type is an error in the file.
    let types = &admin.broker().settings().exchange_types;
    let is_missing = |kind: &&str| {
        kind.starts_with("x-") && types.iter().all(|exchange_type| exchange_type.name() != *kind)
    };
    let delayed_type =
        exchange.arguments.0.as_table().get("x-delayed-type").and_then(Value::as_str);
    let delayed_type = delayed_type.filter(|_| exchange.kind() == "x-delayed-message");
    match [exchange.kind()].into_iter().chain(delayed_type).find(is_missing) {
        Some(kind) => Some(format!("this broker has no type '{}'", kind.escape_debug())),
        None => explain_unsupported_name(&exchange.name).map(Into::into),
    }
}

fn explain_unsupported_name(name: &str) -> Option<&'static str> {
    if name.starts_with(RESERVED_PREFIX) {
        Some("names that start with amq. are reserved for the broker")
    } else {
        name.contains(['\r', '\n']).then_some("its name has a line break")
    }
}

/// Removes the argument values that RabbitMQ stores without validation, and that a declaration in
/// Trivium rejects.
fn remove_invalid_arguments(file: &mut DefinitionsFile) {
    let DefinitionsFile { definitions, notes, .. } = file;
    let mut remove =
        |owner: String, arguments: &mut Object, name, is_valid: fn(Value<'_>) -> bool| {
            let table = arguments.0.as_table();
            if table.get(name).is_some_and(|value| !is_valid(value)) {
                notes.push(format!("{name} of {owner}: its value is invalid"));
                arguments.0 = table.without(&[name]);
            }
        };
    for Queue { name, vhost, arguments, .. } in &mut definitions.queues {
        let owner = || describe_item("queue", name, vhost.as_deref());
        remove(owner(), arguments, "x-consumer-timeout", |value| value.as_int() >= Some(0));
        remove(owner(), arguments, "x-queue-leader-locator", |value| value != "min-masters".into());
    }
    for Exchange { name, vhost, arguments, .. } in &mut definitions.exchanges {
        let owner = describe_item("exchange", name, vhost.as_deref());
        remove(owner, arguments, "alternate-exchange", |value| value.as_str().is_some());
    }
}

/// RabbitMQ's exports omit exclusive queues and internal exchanges, but include their bindings. In
/// a handwritten file, a missing endpoint is an error unless only a broker can have created it.
fn remove_dangling_bindings(
    file: &mut DefinitionsFile,
    admin: &Admin,
    removed: &mut HashSet<ItemId>,
) {
    let DefinitionsFile { definitions, notes, is_export, .. } = file;
    let queues = definitions
        .queues
        .iter()
        .map(|queue| (DestinationType::Queue, &*queue.name, queue.vhost.as_deref()));
    let exchanges = definitions
        .exchanges
        .iter()
        .map(|exchange| (DestinationType::Exchange, &*exchange.name, exchange.vhost.as_deref()));
    let listed = HashSet::from_iter(queues.chain(exchanges));
    let exists = |kind, name: &str, vhost: &str| {
        listed.contains(&(kind, name, Some(vhost)))
            || match kind {
                DestinationType::Queue => {
                    admin.queue(vhost, name).is_ok_and(|queue| queue.owner().is_none())
                }
                DestinationType::Exchange => {
                    is_predeclared_exchange(vhost, name) || admin.exchange(vhost, name).is_ok()
                }
            }
    };
    let mut omitted = Vec::new();
    definitions.bindings.retain(|binding| {
        let Some(vhost) = binding.vhost.as_deref() else { return true };
        let endpoints = [
            (DestinationType::Exchange, &binding.source),
            (binding.destination_type, &binding.destination),
        ];
        let get_id = |(kind, name): (DestinationType, &String)| {
            ItemId::for_endpoint(kind, name, Some(vhost))
        };
        if endpoints.into_iter().any(|endpoint| removed.contains(&get_id(endpoint))) {
            return false;
        }
        let missing = endpoints.into_iter().find(|&(kind, name)| {
            (*is_export || name.starts_with(RESERVED_PREFIX) || is_mqtt_queue(name))
                && !exists(kind, name, vhost)
        });
        let reason = if binding.source.is_empty() {
            // Each queue has this binding implicitly.
            if binding.destination_type == DestinationType::Queue
                && binding.routing_key == binding.destination
            {
                return false;
            }
            "the default exchange takes no bindings".into()
        } else if let Some(missing) = missing.map(get_id) {
            omitted.push(missing.clone());
            format!("{missing} is neither in the file nor in the broker")
        } else {
            return true;
        };
        let (source, key) = (binding.source.escape_debug(), binding.routing_key.escape_debug());
        notes.push(format!(
            "{} from '{source}' with key '{key}': {reason}",
            ItemId::for_binding(binding)
        ));
        false
    });
    removed.extend(omitted);
}

/// Adds a note for each dead-letter or alternate exchange that is in `removed`.
fn report_references(file: &mut DefinitionsFile, removed: &HashSet<ItemId>) {
    let DefinitionsFile { definitions, notes, .. } = file;
    let mut check = |kind: &str, name: &str, vhost: &Option<String>, settings: Table<'_>| {
        for key in ["x-dead-letter-exchange", "dead-letter-exchange", "alternate-exchange"] {
            let Some(exchange) = settings.get(key).and_then(Value::as_str) else { continue };
            let id = ItemId::for_endpoint(DestinationType::Exchange, exchange, vhost.as_deref());
            if removed.contains(&id) {
                let owner = describe_item(kind, name, vhost.as_deref());
                notes.push(format!("{key} of {owner}: it has no effect until {id} is declared"));
            }
        }
    };
    for queue in &definitions.queues {
        check("queue", &queue.name, &queue.vhost, queue.arguments.0.as_table());
    }
    for exchange in &definitions.exchanges {
        check("exchange", &exchange.name, &exchange.vhost, exchange.arguments.0.as_table());
    }
    for policy in &definitions.policies {
        check("policy", &policy.name, &policy.vhost, policy.definition.0.as_table());
    }
    for parameter in
        definitions.parameters.iter().filter(|parameter| parameter.component == OPERATOR_POLICY)
    {
        if let Ok(policy) = json::parse::<Policy>(parameter.value.get().as_bytes()) {
            check(
                "operator policy",
                &parameter.name,
                &parameter.vhost,
                policy.definition.0.as_table(),
            );
        }
    }
}

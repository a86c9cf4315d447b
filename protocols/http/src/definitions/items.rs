//! A uniform view of the entries in all lists of a definitions file.

use std::collections::BTreeMap;
use std::fmt;

use serde::Serialize;
use serde_json::value::to_raw_value;
use serde_json::{Value as Json, json};

use super::compat::describe_item;
use super::{Definitions, Parameter, VHOST_LIMITS, Vhost};
use crate::resources::bindings::{Binding, DestinationType};
use crate::resources::exchanges::Exchange;
use crate::resources::queues::Queue;
use crate::resources::users::User;

/// The name of the field that every item has, which represents its existence.
const IDENTITY_FIELD: &str = "";

/// Identifies a user, a queue, a binding or any other item.
#[derive(Clone, PartialEq, Eq, Hash, Serialize)]
pub struct ItemId {
    kind: &'static str,
    name: String,
    vhost: Option<String>,
    /// Distinguishes items with the same kind, name and vhost.
    qualifier: String,
}

impl ItemId {
    fn new(kind: &'static str, name: &str, vhost: Option<&str>) -> Self {
        Self { kind, name: name.into(), vhost: vhost.map(Into::into), qualifier: String::new() }
    }

    fn for_user(name: &str) -> Self {
        Self::new("user", name, None)
    }

    pub fn for_vhost(name: &str) -> Self {
        Self::new("vhost", name, None)
    }

    pub fn for_endpoint(kind: DestinationType, name: &str, vhost: Option<&str>) -> Self {
        Self::new(if kind == DestinationType::Queue { "queue" } else { "exchange" }, name, vhost)
    }

    pub fn for_binding(binding: &Binding) -> Self {
        let Binding { source, destination_type, routing_key, arguments, .. } = binding;
        let qualifier = json!([source, destination_type, routing_key, arguments]);
        let id = Self::new("a binding to", &binding.destination, binding.vhost.as_deref());
        Self { qualifier: to_canonical_text(qualifier), ..id }
    }
}

impl fmt::Display for ItemId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&describe_item(self.kind, &self.name, self.vhost.as_deref()))
    }
}

/// The entry behind an item, for the kinds that need more than their fields.
#[derive(Clone, Copy)]
pub enum Entry<'a> {
    User(&'a User),
    Exchange(&'a Exchange),
    Queue(&'a Queue),
    Binding,
    Other,
}

/// The parts of an item that can be applied separately, by name.
pub type FieldValues = BTreeMap<String, Json>;

pub struct Item<'a> {
    pub id: ItemId,
    pub entry: Entry<'a>,
    /// The items that must exist before this one can.
    pub dependencies: Vec<ItemId>,
    pub fields: FieldValues,
}

impl<'a> Item<'a> {
    /// An item that is applied as a whole.
    fn new(id: ItemId, entry: Entry<'a>, value: impl Serialize) -> Self {
        let dependencies = Vec::from_iter(id.vhost.as_deref().map(ItemId::for_vhost));
        Self { id, entry, dependencies, fields: [(IDENTITY_FIELD.into(), json!(value))].into() }
    }

    /// An item with separate `fields`, without those that are null.
    fn with_fields(id: ItemId, entry: Entry<'a>, fields: &[Json]) -> Self {
        let mut item = Self::new(id, entry, ());
        let fields = fields.iter().filter_map(Json::as_object).flatten();
        let fields = fields.filter(|(_, value)| !value.is_null());
        item.fields.extend(fields.map(|(name, value)| (name.clone(), value.clone())));
        item
    }

    fn depend_on(mut self, dependency: ItemId) -> Self {
        self.dependencies.push(dependency);
        self
    }
}

/// Serializes `value` with sorted keys, so that key order does not affect the text.
pub fn to_canonical_text(mut value: Json) -> String {
    value.sort_all_objects();
    value.to_string()
}

impl Definitions {
    /// Calls `select` for each item, after the items that it can depend on. Keeps the fields that
    /// `select` returns, and removes an item for which it returns none.
    pub(super) fn retain_items(&mut self, mut select: impl FnMut(Item<'_>) -> FieldValues) {
        if let Some(users) = &mut self.users {
            users.retain_mut(|user| retain_user_fields(user, &mut select));
        }
        if let Some(vhosts) = &mut self.vhosts {
            vhosts.retain_mut(|vhost| retain_vhost_fields(vhost, &mut select));
        }
        self.parameters.retain_mut(|parameter| retain_parameter_fields(parameter, &mut select));
        let mut is_selected = |item: Item<'_>| !select(item).is_empty();
        self.retain_settings(&mut is_selected);
        self.exchanges.retain(|exchange| {
            let id = ItemId::for_endpoint(
                DestinationType::Exchange,
                &exchange.name,
                exchange.vhost.as_deref(),
            );
            is_selected(Item::new(id, Entry::Exchange(exchange), exchange))
        });
        self.queues.retain(|queue| {
            let id =
                ItemId::for_endpoint(DestinationType::Queue, &queue.name, queue.vhost.as_deref());
            is_selected(Item::new(id, Entry::Queue(queue), queue))
        });
        self.bindings.retain(|binding| {
            let vhost = binding.vhost.as_deref();
            let item = Item::new(ItemId::for_binding(binding), Entry::Binding, ())
                .depend_on(ItemId::for_endpoint(DestinationType::Exchange, &binding.source, vhost))
                .depend_on(ItemId::for_endpoint(
                    binding.destination_type,
                    &binding.destination,
                    vhost,
                ));
            is_selected(item)
        });
    }

    fn retain_settings(&mut self, is_selected: &mut impl FnMut(Item<'_>) -> bool) {
        if let Some(permissions) = &mut self.permissions {
            permissions.retain(|permission| {
                let id = ItemId::new("permissions of", &permission.user, Some(&permission.vhost));
                is_selected(
                    Item::new(id, Entry::Other, permission)
                        .depend_on(ItemId::for_user(&permission.user)),
                )
            });
        }
        if let Some(permissions) = &mut self.topic_permissions {
            permissions.retain(|permission| {
                let id =
                    ItemId::new("topic permissions of", &permission.user, Some(&permission.vhost));
                let id = ItemId { qualifier: permission.exchange.clone(), ..id };
                is_selected(
                    Item::new(id, Entry::Other, permission)
                        .depend_on(ItemId::for_user(&permission.user)),
                )
            });
        }
        if let Some(parameters) = &mut self.global_parameters {
            parameters.retain(|parameter| {
                is_selected(Item::new(
                    ItemId::new("global parameter", &parameter.name, None),
                    Entry::Other,
                    parameter,
                ))
            });
        }
        self.policies.retain(|policy| {
            let id = ItemId::new("policy", &policy.name, policy.vhost.as_deref());
            is_selected(Item::new(id, Entry::Other, policy))
        });
    }
}

fn retain_user_fields(user: &mut User, select: &mut impl FnMut(Item<'_>) -> FieldValues) -> bool {
    let has_password = user.password.is_some() || user.password_hash.is_some();
    let password = has_password.then_some((&user.password_hash, &user.hashing_algorithm));
    let fields = [json!({"password": password, "tags": user.tags}), json!(user.limits)];
    let id = ItemId::for_user(&user.name);
    let selected = select(Item::with_fields(id, Entry::User(user), &fields));
    if !selected.contains_key("password") {
        (user.password, user.password_hash) = (None, None);
    }
    user.tags.take_if(|_| !selected.contains_key("tags"));
    user.limits.0.retain(|name, _| selected.contains_key(name));
    !selected.is_empty()
}

/// A parsed vhost has all its settings in `metadata` and `limits`.
fn retain_vhost_fields(
    vhost: &mut Vhost,
    select: &mut impl FnMut(Item<'_>) -> FieldValues,
) -> bool {
    let metadata = vhost.metadata.get_or_insert_default();
    let fields = [json!(metadata), json!({"tracing": metadata.tracing}), json!(vhost.limits)];
    let selected = select(Item::with_fields(ItemId::for_vhost(&vhost.name), Entry::Other, &fields));
    let is_dropped = |name| !selected.contains_key(name);
    metadata.description.take_if(|_| is_dropped("description"));
    metadata.tags.take_if(|_| is_dropped("tags"));
    metadata.default_queue_type.take_if(|_| is_dropped("default_queue_type"));
    metadata.tracing.take_if(|_| is_dropped("tracing"));
    metadata.protected_from_deletion.take_if(|_| is_dropped("protected_from_deletion"));
    if let Some(limits) = &mut vhost.limits {
        limits.0.retain(|name, _| selected.contains_key(name));
    }
    !selected.is_empty()
}

fn retain_parameter_fields(
    parameter: &mut Parameter,
    select: &mut impl FnMut(Item<'_>) -> FieldValues,
) -> bool {
    let id = ItemId::new("parameter", &parameter.name, parameter.vhost.as_deref());
    let id = ItemId { qualifier: parameter.component.clone(), ..id };
    let value = serde_json::from_str::<Json>(parameter.value.get()).unwrap_or_default();
    let Some(mut limits) =
        value.as_object().filter(|_| parameter.component == VHOST_LIMITS).cloned()
    else {
        return !select(Item::new(id, Entry::Other, value)).is_empty();
    };
    let selected = select(Item::with_fields(id, Entry::Other, &[value]));
    limits.retain(|name, limit| limit.is_null() || selected.contains_key(name));
    parameter.value = to_raw_value(&limits).expect("a JSON object can be serialized");
    !selected.is_empty()
}

//! Feature flags, deprecated features and extensions, which tools read before they use a feature.

use serde_json::{Value as Json, json};
use trivium_broker::Tag;

use crate::context::{Reply, RequestContext};
use crate::error::{ApiError, Result};

/// The RabbitMQ feature flags that clients check. None can be disabled.
const FLAGS: &[(&str, &str)] = &[
    ("detailed_queues_endpoint", "The route /api/queues/detailed"),
    ("drop_unroutable_metric", "Unroutable messages are counted"),
    ("implicit_default_bindings", "Every queue is bound to the default exchange"),
    ("message_containers", "Messages cross between protocols"),
    ("mqtt_v5", "MQTT 5.0"),
    ("quorum_queue", "Queues can be declared as quorum queues"),
    ("rabbitmq_4.0.0", "Clients of RabbitMQ 4.0 work"),
    ("rabbitmq_4.1.0", "Clients of RabbitMQ 4.1 work"),
    ("rabbitmq_4.2.0", "Clients of RabbitMQ 4.2 work"),
    ("stream_queue", "Listed since NServiceBus does not start without it. There are no streams"),
    ("user_limits", "Limits on a user's connections and channels"),
    ("virtual_host_metadata", "Vhosts have descriptions and tags"),
];

pub fn list_flags(context: &RequestContext) -> Result<Reply> {
    context.reply_with_list(FLAGS.iter().map(|(name, description)| {
        json!({
            "name": name,
            "desc": description,
            "doc_url": "",
            "state": "enabled",
            "stability": "required",
            "provided_by": "trivium",
        })
    }))
}

pub fn enable_flag(context: &RequestContext) -> Result<Reply> {
    context.admin.require(Tag::Administrator)?;
    match FLAGS.iter().any(|(name, _)| *name == context.get_segment("name")) {
        true => Reply::no_content(),
        false => Err(ApiError::not_found()),
    }
}

/// Trivium has no deprecated features, and its UI no extensions.
pub fn list_empty(context: &RequestContext) -> Result<Reply> {
    context.reply_with_list(Vec::<Json>::new())
}

//! Connections of all protocols, their channels, and consumers.

use std::borrow::Cow;
use std::net::SocketAddr;

use trivium_broker::admin::{ChannelView, ConnectionView, ConsumerView};

use crate::context::{Reply, RequestContext};
use crate::error::{ApiError, Result};
use crate::json::{JsonValue, table_to_json};
use crate::json_writer::JsonObjectWriter;
use crate::list::Row;
use crate::protocols::get_protocol_info;
use crate::sampling::SeriesKey;

/// RabbitMQ's text, which client libraries match on.
const CLOSE_REASON: &str = "Closed via management plugin";

pub fn list_connections(context: &RequestContext) -> Result<Reply> {
    context.reply_with_cluster_list(find_connections(context)?)
}

pub fn get_connection(context: &RequestContext) -> Result<Reply> {
    context.run_on_any_node(|| context.reply_with_row(find_connections(context)?.swap_remove(0)))
}

pub fn close_connection(context: &RequestContext) -> Result<Reply> {
    context.run_on_any_node(|| close_local_connections(context))
}

pub fn close_user_connections(context: &RequestContext) -> Result<Reply> {
    let reply = close_local_connections(context)?;
    // Another node may deny the request even if this one had no connection to close.
    Ok(context.relay_to_all()?.into_iter().find(Reply::is_error).unwrap_or(reply))
}

fn close_local_connections(context: &RequestContext) -> Result<Reply> {
    let reason = context.close_reason.as_deref().unwrap_or(CLOSE_REASON);
    for connection in find_connections(context)? {
        context.admin.close_connection(&connection, reason)?;
    }
    Reply::no_content()
}

pub fn list_channels(context: &RequestContext) -> Result<Reply> {
    context.reply_with_cluster_list(find_connections(context)?.iter().flat_map(get_channel_rows))
}

pub fn list_connection_channels(context: &RequestContext) -> Result<Reply> {
    context.run_on_any_node(|| {
        context.reply_with_list(get_channel_rows(&find_connections(context)?[0]))
    })
}

pub fn get_channel(context: &RequestContext) -> Result<Reply> {
    context.run_on_any_node(|| get_local_channel(context))
}

fn get_local_channel(context: &RequestContext) -> Result<Reply> {
    let mut channels =
        find_connections(context)?.into_iter().flat_map(|connection| get_channel_rows(&connection));
    let channel = channels.find(|channel| channel.name() == context.get_segment("channel"));
    let channel = channel.ok_or_else(ApiError::not_found)?;
    let ChannelRow(connection, view) = &channel;
    let mut consumers = find_consumers(context, Some(connection.vhost()))?;
    consumers.retain(|consumer| {
        (consumer.connection.id(), consumer.channel)
            == (connection.id(), Some(view.settings.number))
    });
    context.reply_with_object(|out| {
        channel.describe(context, out);
        out.put_array("consumer_details", &consumers, |consumer, out| {
            consumer.describe(context, out)
        });
    })
}

pub fn list_consumers(context: &RequestContext) -> Result<Reply> {
    let consumers = find_consumers(context, context.find_segment("vhost"))?.into_iter();
    context.reply_with_cluster_list(
        consumers.filter(|consumer| context.find_connection(consumer.connection.id()).is_some()),
    )
}

/// Returns the local connections that match the path. If the path names a connection, the result
/// has exactly one, or is a 404.
fn find_connections(context: &RequestContext) -> Result<Vec<ConnectionView>> {
    let mut connections = context.admin.connections(context.find_segment("vhost"))?;
    if let Some(user) = context.find_segment("user") {
        connections.retain(|connection| connection.user() == user);
    }
    if let Some(name) = context.find_segment("connection") {
        let connection = connections.into_iter().find(|connection| connection.name() == name);
        return Ok(vec![connection.ok_or_else(ApiError::not_found)?]);
    }
    Ok(connections)
}

fn find_consumers(context: &RequestContext, vhost: Option<&str>) -> Result<Vec<ConsumerView>> {
    Ok(context.admin.queues(vhost)?.iter().flat_map(|queue| queue.consumers()).collect())
}

impl Row for ConnectionView {
    fn vhost(&self) -> &str {
        self.vhost()
    }

    fn name(&self) -> Cow<'_, str> {
        self.name().into()
    }

    fn describe(&self, context: &RequestContext, out: &mut JsonObjectWriter) {
        describe_peer(self, out);
        out.put("vhost", self.vhost());
        out.put("user", self.user());
        out.put("user_who_performed_action", self.user());
        out.put("node", context.node_name());
        out.put("type", "network");
        out.put("state", if self.is_blocked() { "blocked" } else { "running" });
        out.put_with("protocol", || format_protocol_name(self));
        out.put("host", self.local_address().ip());
        out.put("port", self.local_address().port());
        out.put("ssl", self.is_tls());
        out.put("connected_at", self.connected_at().0);
        out.put_with("channels", || self.channels().len());
        let details = self.details();
        for field in details.as_table().fields() {
            out.put(&String::from_utf8_lossy(field.name), JsonValue(field.value));
        }
        if details.as_table().get("client_properties").is_none() {
            out.put_object("client_properties", |out| {
                out.put_optional("client_id", self.client_id())
            });
        }
        out.put_optional("client_id", self.client_id());
        let client_properties =
            details.as_table().get("client_properties").and_then(|value| value.as_table());
        out.put_optional(
            "user_provided_name",
            client_properties
                .and_then(|properties| properties.get("connection_name"))
                .map(JsonValue),
        );
        context.rates.describe(SeriesKey::from_id(self.id()), self.counts(), out);
    }
}

pub fn describe_peer(connection: &ConnectionView, out: &mut JsonObjectWriter) {
    describe_address(|| connection.name(), connection.address(), out);
}

pub fn describe_address(
    name: impl FnOnce() -> String,
    address: SocketAddr,
    out: &mut JsonObjectWriter,
) {
    out.put_with("name", name);
    out.put("peer_host", address.ip());
    out.put("peer_port", address.port());
}

/// Formats the protocol and its version, such as `Web MQTT 3-1-1`.
fn format_protocol_name(connection: &ConnectionView) -> String {
    let (protocol, [major, minor, revision]) = connection.protocol();
    let web = if connection.is_web() { "Web " } else { "" };
    let name = protocol.name().to_uppercase();
    if (get_protocol_info(protocol).has_revision)(major) {
        format!("{web}{name} {major}-{minor}-{revision}")
    } else {
        format!("{web}{name} {major}-{minor}")
    }
}

struct ChannelRow(ConnectionView, ChannelView);

fn get_channel_rows(connection: &ConnectionView) -> Vec<ChannelRow> {
    connection
        .channels()
        .into_iter()
        .map(|channel| ChannelRow(connection.clone(), channel))
        .collect()
}

fn format_channel_name(connection: &ConnectionView, number: u16) -> String {
    format!("{} ({number})", connection.name())
}

impl Row for ChannelRow {
    fn vhost(&self) -> &str {
        self.0.vhost()
    }

    fn name(&self) -> Cow<'_, str> {
        format_channel_name(&self.0, self.1.settings.number).into()
    }

    fn describe(&self, context: &RequestContext, out: &mut JsonObjectWriter) {
        let Self(connection, ChannelView { settings, unacked, consumers, counts }) = self;
        out.put_with("name", || self.name());
        out.put("number", settings.number);
        out.put("vhost", connection.vhost());
        out.put("user", connection.user());
        out.put("user_who_performed_action", connection.user());
        out.put("node", context.node_name());
        out.put("state", "running");
        out.put_object("connection_details", |out| describe_peer(connection, out));
        out.put("confirm", settings.is_confirming);
        out.put("transactional", settings.is_transactional);
        out.put("prefetch_count", settings.prefetch);
        out.put("consumer_count", consumers);
        out.put("messages_unacknowledged", unacked);
        // The broker does not count unconfirmed messages, but typed clients require the field.
        out.put("messages_unconfirmed", 0);
        context.rates.describe(
            SeriesKey::for_channel(connection.id(), settings.number),
            *counts,
            out,
        );
    }
}

impl Row for ConsumerView {
    fn vhost(&self) -> &str {
        self.queue.vhost()
    }

    fn name(&self) -> Cow<'_, str> {
        self.queue.name().into()
    }

    fn describe(&self, context: &RequestContext, out: &mut JsonObjectWriter) {
        let connection = &self.connection;
        out.put("consumer_tag", &self.tag);
        out.put_object("queue", |out| {
            out.put("name", self.queue.name());
            out.put("vhost", self.queue.vhost());
        });
        out.put_object("channel_details", |out| {
            let name = || self.channel.map(|number| format_channel_name(connection, number));
            out.put_with("name", || name().unwrap_or_default());
            out.put("number", self.channel.unwrap_or(0));
            out.put_with("connection_name", || connection.name());
            out.put("peer_host", connection.address().ip());
            out.put("peer_port", connection.address().port());
            out.put("user", connection.user());
            out.put("node", context.node_name());
        });
        out.put("ack_required", self.acknowledges);
        out.put("exclusive", self.is_exclusive);
        out.put("active", self.is_active);
        let status = match (self.is_active, super::queues::has_single_active_consumer(&self.queue))
        {
            (true, true) => "single_active",
            (true, false) => "up",
            (false, _) => "waiting",
        };
        out.put("activity_status", status);
        out.put("prefetch_count", self.prefetch);
        out.put("consumer_timeout", self.timeout_ms().unwrap_or(0));
        out.put("arguments", table_to_json(self.arguments.as_table()));
    }
}

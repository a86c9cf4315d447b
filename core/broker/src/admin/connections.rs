//! Inspects connections, channels and consumers, and closes connections.

use std::net::SocketAddr;
use std::sync::Arc;

use super::Admin;
use super::queues::QueueView;
use crate::auth::user::Tag;
use crate::context::connection_info::ChannelSettings;
use crate::context::outbox::Outbox;
use crate::model::clock::Timestamp;
use crate::model::counts::Counts;
use crate::model::error::Result;
use crate::model::message::table::TableBuf;
use crate::model::protocol::Protocol;
use crate::model::settlement::Ack;
use crate::queue::consumers::Consumer;
use crate::vhost::Vhost;

/// A client's connection.
#[derive(Clone)]
pub struct ConnectionView {
    vhost: Arc<Vhost>,
    outbox: Arc<Outbox>,
}

/// A channel that is visible to its client. Only AMQP has those.
#[derive(Clone, Copy, Debug)]
pub struct ChannelView {
    /// The channel's number and modes.
    pub settings: ChannelSettings,
    /// How many of the channel's deliveries are unacknowledged.
    pub unacked: u64,
    /// How many consumers the channel has.
    pub consumers: usize,
    /// The channel's message counters.
    pub counts: Counts,
}

/// A subscription to a queue.
#[derive(Clone)]
pub struct ConsumerView {
    /// The queue.
    pub queue: QueueView,
    /// The subscriber.
    pub connection: ConnectionView,
    /// The number of the consumer's channel, if it has one.
    pub channel: Option<u16>,
    /// The consumer tag that the client set, or else the client id.
    pub tag: String,
    /// Some of the consumer's deliveries must be acknowledged.
    pub acknowledges: bool,
    /// The queue may have no other consumer.
    pub is_exclusive: bool,
    /// The consumer gets deliveries: it is not on standby behind a single active consumer.
    pub is_active: bool,
    /// The most unacknowledged deliveries that the consumer may have; zero for no limit.
    pub prefetch: u32,
    /// The consumer's arguments.
    pub arguments: TableBuf,
}

impl ConnectionView {
    /// The connection's unique id.
    pub fn id(&self) -> u64 {
        self.outbox.connection_info.id.0
    }

    /// The addresses of both ends, in the format of RabbitMQ's connection names.
    pub fn name(&self) -> String {
        self.outbox.connection_info.name()
    }

    /// The name of the connection's vhost.
    pub fn vhost(&self) -> &str {
        &self.vhost.name
    }

    /// The name of the connection's user.
    pub fn user(&self) -> &str {
        self.outbox.connection_info.user.name()
    }

    /// The id that identifies the client across connections, if it has one.
    pub fn client_id(&self) -> Option<&str> {
        self.outbox.connection_info.client_id()
    }

    /// The connection's protocol and its version.
    pub fn protocol(&self) -> (Protocol, [u8; 3]) {
        (self.outbox.connection_info.protocol, self.outbox.connection_info.version)
    }

    /// Whether the connection uses TLS.
    pub fn is_tls(&self) -> bool {
        self.outbox.connection_info.is_tls
    }

    /// Whether the connection is a WebSocket.
    pub fn is_web(&self) -> bool {
        self.outbox.connection_info.is_web
    }

    /// Whether an alarm blocks the connection from publishing.
    pub fn is_blocked(&self) -> bool {
        self.vhost.context.alarms.is_blocked(self.outbox.connection_info.id)
    }

    /// The client's address.
    pub fn address(&self) -> SocketAddr {
        self.outbox.connection_info.address.into()
    }

    /// The local address that the client connected to.
    pub fn local_address(&self) -> SocketAddr {
        self.outbox.connection_info.local_address.into()
    }

    /// When the connection was accepted.
    pub fn connected_at(&self) -> Timestamp {
        self.outbox.connection_info.connected_at
    }

    /// The [details](crate::Introduction::details) that the protocol adapter reported.
    pub fn details(&self) -> TableBuf {
        self.outbox
            .connection_info
            .get_details()
            .map(|details| details.properties.clone())
            .unwrap_or_default()
    }

    /// The connection's message counters.
    pub fn counts(&self) -> Counts {
        self.outbox.connection_info.get_counts()
    }

    /// The connection's channels.
    pub fn channels(&self) -> Vec<ChannelView> {
        let Some(details) = self.outbox.connection_info.get_details() else { return Vec::new() };
        let mut consumers = foldhash::HashMap::<_, usize>::default();
        for consumer in details.consumers.values() {
            *consumers.entry(consumer.channel).or_default() += 1;
        }
        let channels = details.channels.iter().map(|(&id, channel)| ChannelView {
            settings: *channel.settings.lock(),
            unacked: channel.unacked.get(),
            consumers: consumers.get(&Some(id)).copied().unwrap_or(0),
            counts: channel.counters.read(),
        });
        channels.collect()
    }
}

impl ConsumerView {
    /// The consumer's acknowledgement timeout, or `None` if it has none.
    pub fn timeout_ms(&self) -> Option<u64> {
        let QueueView { vhost, queue } = &self.queue;
        let argument = self.arguments.as_table().get(crate::model::arguments::CONSUMER_TIMEOUT);
        let default_ms = queue.config().ack_timeout_ms.or(vhost.context.ack_timeout_ms);
        argument
            .and_then(|argument| argument.as_int()?.try_into().ok())
            .or(default_ms.map(|ms| ms.get().into()))
    }

    pub(super) fn new(queue: &QueueView, consumer: Consumer, is_active: bool) -> Self {
        let connection_info = &consumer.outbox.connection_info;
        let details = connection_info.get_details();
        let details = details.as_deref();
        let info = details.and_then(|details| details.consumers.get(&consumer.subscription));
        let channel = details.and_then(|details| details.channels.get(&consumer.channel));
        let tag = info.map(|info| &*info.tag).or(connection_info.client_id());
        Self {
            queue: queue.clone(),
            connection: ConnectionView {
                vhost: queue.vhost.clone(),
                outbox: consumer.outbox.clone(),
            },
            channel: channel.map(|channel| channel.settings.lock().number),
            tag: tag.unwrap_or_default().into(),
            acknowledges: consumer.ack != Ack::Auto,
            is_exclusive: consumer.is_exclusive,
            is_active,
            prefetch: info.map_or(0, |info| info.prefetch),
            arguments: info.map(|info| info.arguments.clone()).unwrap_or_default(),
        }
    }
}

impl Admin {
    /// Lists the connections to `vhost`, or to all vhosts, in unspecified order. Without the
    /// monitoring tag, only the user's own connections are listed.
    pub fn connections(&self, vhost: Option<&str>) -> Result<Vec<ConnectionView>> {
        let to_views = |vhost: Arc<Vhost>| {
            let outboxes = vhost.connections.list().into_iter();
            outboxes.map(move |outbox| ConnectionView { vhost: vhost.clone(), outbox })
        };
        let sees_all = self.user.has(Tag::Monitoring);
        let connections = self.select_vhosts(vhost)?.into_iter().flat_map(to_views);
        Ok(connections
            .filter(|connection| sees_all || connection.user() == self.user.name())
            .collect())
    }

    /// Closes `connection`. Only an administrator may close another user's connection.
    pub fn close_connection(&self, connection: &ConnectionView, reason: &str) -> Result<()> {
        self.check_may_close(connection)?;
        connection.outbox.close(reason);
        Ok(())
    }

    pub(super) fn check_may_close(&self, connection: &ConnectionView) -> Result<()> {
        if connection.user() == self.user.name() {
            Ok(())
        } else {
            self.require(Tag::Administrator)
        }
    }
}

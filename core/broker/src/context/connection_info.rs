//! Client metadata and counters for operators. The client writes them, and reading them never
//! queries the client or delays it.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::sync::Arc;

use arcstr::ArcStr;
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};

use crate::auth::user::User;
use crate::model::clock::Timestamp;
use crate::model::counts::{Counter, Counters, Counts};
use crate::model::ids::{ChannelId, Id, SubscriptionId};
use crate::model::message::table::{Table, TableBuf};
use crate::model::peer::Peer;
use crate::model::protocol::Protocol;
use crate::vhost::Vhost;

/// The parameters that an adapter provides when a client connects.
#[derive(Clone, Copy, Debug, Default)]
pub struct Introduction<'a> {
    /// The client's protocol.
    pub protocol: Protocol,
    /// The protocol's version, such as `[3, 1, 1]`.
    pub version: [u8; 3],
    /// The id that identifies the client across connections, which permissions can refer to.
    pub client_id: Option<&'a str>,
    /// Additional fields to list with the connection, named as in RabbitMQ's HTTP API.
    pub details: Table<'a>,
}

/// The settings of a client-visible channel, as reported by its adapter.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ChannelSettings {
    /// The channel number that the client uses.
    pub number: u16,
    /// The prefetch for the channel's next consumer.
    pub prefetch: u16,
    /// The channel is in confirm mode.
    pub is_confirming: bool,
    /// The channel is in transaction mode.
    pub is_transactional: bool,
}

/// A client id within its vhost. Clones share one allocation.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ClientName(ArcStr);

impl ClientName {
    /// `vhost` must not contain NUL, which is the separator.
    pub fn new(vhost: &str, client_id: &str) -> Self {
        Self([vhost, client_id].join("\0").into())
    }

    /// The vhost's name.
    pub fn vhost(&self) -> &str {
        self.split().0
    }

    /// The client id.
    #[inline]
    pub fn client_id(&self) -> &str {
        self.split().1
    }

    /// The vhost's name and the client id.
    #[inline]
    pub fn split(&self) -> (&str, &str) {
        self.0.split_once('\0').unwrap_or_default()
    }
}

pub(crate) struct ConnectionInfo {
    pub id: Id,
    pub user: User,
    pub client_name: Option<ClientName>,
    /// In wall-clock time.
    pub connected_at: Timestamp,
    pub protocol: Protocol,
    pub version: [u8; 3],
    pub is_tls: bool,
    pub is_web: bool,
    pub address: Endpoint,
    pub local_address: Endpoint,
    /// The counters, excluding those of the channels in `details`.
    pub counters: Counters,
    details: Mutex<Option<Box<ConnectionDetails>>>,
}

/// Optional metadata, boxed because a typical MQTT device has none.
#[derive(Default)]
pub(crate) struct ConnectionDetails {
    pub properties: TableBuf,
    pub channels: BTreeMap<ChannelId, Arc<ChannelInfo>>,
    pub consumers: BTreeMap<SubscriptionId, ConsumerInfo>,
}

#[derive(Default)]
pub(crate) struct ChannelInfo {
    pub settings: Mutex<ChannelSettings>,
    pub counters: Counters,
    pub unacked: Counter,
}

#[derive(Clone, Default)]
pub(crate) struct ConsumerInfo {
    pub tag: Box<str>,
    pub channel: Option<ChannelId>,
    pub prefetch: u32,
    pub arguments: TableBuf,
}

/// A socket address in 18 bytes, where the standard one takes 32.
#[derive(Clone, Copy)]
pub(crate) struct Endpoint(Ipv6Addr, u16);

impl From<SocketAddr> for Endpoint {
    fn from(address: SocketAddr) -> Self {
        match address.ip() {
            IpAddr::V4(ip) => Self(ip.to_ipv6_mapped(), address.port()),
            IpAddr::V6(ip) => Self(ip, address.port()),
        }
    }
}

impl From<Endpoint> for SocketAddr {
    fn from(Endpoint(ip, port): Endpoint) -> Self {
        Self::new(ip.to_canonical(), port)
    }
}

impl ConnectionInfo {
    pub fn new(vhost: &Vhost, user: User, peer: &Peer, introduction: Introduction<'_>) -> Self {
        let build_details = || {
            Box::new(ConnectionDetails {
                properties: introduction.details.into(),
                ..ConnectionDetails::default()
            })
        };
        Self {
            id: vhost.context.new_client_id(),
            user,
            client_name: introduction.client_id.map(|id| ClientName::new(&vhost.name, id)),
            connected_at: vhost.context.settings.clock.get_wall_time(),
            protocol: introduction.protocol,
            version: introduction.version,
            is_tls: peer.is_tls,
            is_web: peer.is_web,
            address: peer.address.into(),
            local_address: peer.local_address.into(),
            counters: Counters::default(),
            details: Mutex::new((!introduction.details.is_empty()).then(build_details)),
        }
    }

    #[inline]
    pub fn client_id(&self) -> Option<&str> {
        self.client_name.as_ref().map(ClientName::client_id)
    }

    /// The addresses of both ends, in the format of RabbitMQ's connection names.
    pub fn name(&self) -> String {
        format!("{} -> {}", SocketAddr::from(self.address), SocketAddr::from(self.local_address))
    }

    /// Locks the details for writing, creating them if necessary.
    pub fn details_mut(&self) -> MappedMutexGuard<'_, ConnectionDetails> {
        MutexGuard::map(self.details.lock(), |details| &mut **details.get_or_insert_default())
    }

    /// The details, if there are any.
    pub fn get_details(&self) -> Option<MappedMutexGuard<'_, ConnectionDetails>> {
        MutexGuard::try_map(self.details.lock(), |details| details.as_deref_mut()).ok()
    }

    pub fn get_counts(&self) -> Counts {
        let details = self.get_details();
        let channels = details.iter().flat_map(|details| details.channels.values());
        channels.map(|channel| &channel.counters).chain([&self.counters]).map(Counters::read).sum()
    }

    /// Removes a closed channel, and adds its counts to the connection's.
    pub fn remove_channel(&self, channel: ChannelId) {
        if let Some(mut details) = self.get_details()
            && let Some(closed) = details.channels.remove(&channel)
        {
            self.counters.add(closed.counters.read());
        }
    }
}

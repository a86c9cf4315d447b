//! The handshake that follows a CONNECT: authentication and negotiation of limits.

use std::task::{Poll, ready};

use trivium_broker::adapter::{Peer, generate_unique_name};
use trivium_broker::limits::NAME_BYTES_MAX;
use trivium_broker::{
    Broker, Client, Credentials, DEFAULT_VHOST, Introduction, Login, Permission, Protocol, User,
};

use crate::attachment::Attachment;
use crate::limits::{PACKET_BYTES_MAX, PUBLISHES_IN_FLIGHT_MAX, TOPIC_ALIASES_MAX};
use crate::registry::{AttachRequest, Registry};
use crate::session::{NEVER_EXPIRES, Will};
use crate::topic;
use crate::wire::properties::{self as property, Value, put_property};
use crate::wire::write::PacketCodec;
use crate::wire::{Connect, Frame, MqttError, ReasonCode, Version};

/// A client whose CONNECT has not been accepted yet.
pub struct PendingConnect {
    pub peer: Peer,
    /// The login, while authentication is pending.
    pub login: Option<Login>,
}

/// A CONNECT whose client has logged in, and has yet to be attached to its session.
pub struct ValidConnect {
    pub request: AttachRequest,
    pub attachment: Attachment,
    /// Zero disables the keep-alive.
    pub keep_alive_s: u16,
    pub connack_properties: Vec<u8>,
}

/// Handles a CONNECT `frame`, which the caller must pass again while authentication is pending.
/// `codec` is updated even if the client is rejected, so that the rejection uses the client's
/// protocol version.
pub fn handle_connect(
    registry: &Registry,
    pending_connect: &mut PendingConnect,
    frame: Frame<'_>,
    codec: &mut PacketCodec,
) -> Poll<Result<ValidConnect, MqttError>> {
    let rest;
    (*codec, rest) = PacketCodec::from_connect(frame)?;
    let version = codec.version;
    let mut connect = Connect::decode(version, rest)?;
    let packet_bytes_max = connect.properties.get_number(property::MAXIMUM_PACKET_SIZE);
    codec.packet_bytes_max = packet_bytes_max.unwrap_or(u32::MAX).min(PACKET_BYTES_MAX);
    validate_connect(&connect, version)?;
    let user = ready!(log_in(registry, pending_connect, &connect))?;

    let mut connack_properties = encode_limits(registry);
    let assigned_client_id = connect.client_id.is_empty().then(|| generate_unique_name("trivium-"));
    if let Some(client_id) = &assigned_client_id {
        put_property(
            &mut connack_properties,
            property::ASSIGNED_CLIENT_IDENTIFIER,
            Value::Bytes(client_id.as_bytes()),
        );
        connect.client_id = client_id;
    }
    let client = open_client(registry, &pending_connect.peer, user, &connect, version)?;
    let get_requested = |id| connect.properties.get_number(id);
    let requested_expiry_s = match version {
        Version::V5 => get_requested(property::SESSION_EXPIRY).unwrap_or(0),
        _ if connect.clean_start => 0,
        _ => NEVER_EXPIRES,
    };
    let expiry_s = requested_expiry_s.min(registry.settings.session_expiry_max_s);
    if expiry_s != requested_expiry_s {
        put_property(&mut connack_properties, property::SESSION_EXPIRY, Value::Number(expiry_s));
    }
    let mut keep_alive_s = connect.keep_alive_s;
    if let Some(max) = registry.settings.keep_alive_max_s.filter(|_| version == Version::V5)
        && !(1..=max.get()).contains(&keep_alive_s)
    {
        keep_alive_s = max.get();
        put_property(
            &mut connack_properties,
            property::SERVER_KEEP_ALIVE,
            Value::Number(keep_alive_s.into()),
        );
    }

    let request = AttachRequest {
        name: client.name().expect("an MQTT client has a client id").clone(),
        clean_start: connect.clean_start,
        expiry_s,
        will: connect.will.map(Will::new),
    };
    let attachment = Attachment::new(client, connect.properties);
    Poll::Ready(Ok(ValidConnect { request, attachment, keep_alive_s, connack_properties }))
}

fn validate_connect(connect: &Connect<'_>, version: Version) -> Result<(), MqttError> {
    if connect.properties.get_bytes(property::AUTHENTICATION_METHOD).is_some() {
        let text = "log in with a user name and a password";
        return Err(MqttError::new(ReasonCode::BAD_AUTHENTICATION_METHOD, text));
    }
    // Before version 5, a client cannot receive an assigned id, so it could not resume its session.
    let allows_empty_id =
        version == Version::V5 || (version == Version::V3_1_1 && connect.clean_start);
    if connect.client_id.is_empty() && !allows_empty_id {
        return Err(MqttError::new(
            ReasonCode::CLIENT_IDENTIFIER_NOT_VALID,
            "the client id is empty",
        ));
    }
    match connect.will {
        Some(will) if !topic::is_valid_name(will.topic.as_bytes()) => Err(topic::INVALID_NAME),
        _ => Ok(()),
    }
}

/// Splits a user name, which is `user` or `vhost:user`, into vhost and user. Either may contain
/// colons.
fn split_user_name<'a>(broker: &Broker, connect: &Connect<'a>) -> (&'a str, &'a str) {
    let name = connect.user_name.unwrap_or_default();
    let unsplit = (DEFAULT_VHOST, name);
    let Some(last_split) = name.rsplit_once(':') else { return unsplit };
    if broker.has_vhost(last_split.0) {
        return last_split;
    }
    if broker.has_user(name) {
        return unsplit;
    }
    let colons = name.rmatch_indices(':').filter(|&(index, _)| index <= NAME_BYTES_MAX);
    let mut splits = colons.map(|(index, _)| (&name[..index], &name[index + 1..]));
    // A name that looks like a login to a missing vhost is rejected instead of using the default
    // vhost.
    let (vhost, user) = last_split;
    let has_password = connect.password.is_some_and(|password| !password.is_empty());
    let has_vhost_prefix = !vhost.contains(':') && (has_password || user.is_empty());
    let fallback = if has_vhost_prefix { last_split } else { unsplit };
    splits.find(|(vhost, _)| broker.has_vhost(vhost)).unwrap_or(fallback)
}

fn log_in(
    registry: &Registry,
    PendingConnect { peer, login }: &mut PendingConnect,
    connect: &Connect<'_>,
) -> Poll<Result<User, MqttError>> {
    let (user, password) =
        (split_user_name(&registry.broker, connect).1, connect.password.unwrap_or_default());
    let begin_login =
        || registry.broker.log_in(Credentials::from_user_and_password(user, password, peer), peer);
    let outcome = login.get_or_insert_with(begin_login).poll_with(&peer.waker);
    outcome
        .map_err(|_| MqttError::new(ReasonCode::BAD_USER_NAME_OR_PASSWORD, "the login was refused"))
}

/// Connects `user` to the vhost. A will that the user may not publish is rejected now, while the
/// client can still receive the error.
fn open_client(
    registry: &Registry,
    peer: &Peer,
    user: User,
    connect: &Connect<'_>,
    version: Version,
) -> Result<Client, MqttError> {
    let introduction = Introduction {
        protocol: Protocol::Mqtt,
        version: match version {
            Version::V3_1 => [3, 1, 0],
            Version::V3_1_1 => [3, 1, 1],
            Version::V5 => [5, 0, 0],
        },
        client_id: Some(connect.client_id),
        ..Introduction::default()
    };
    let (vhost, _) = split_user_name(&registry.broker, connect);
    let mut client = registry.broker.connect(user, vhost, peer, introduction)?;
    if let Some(will) = connect.will {
        let key = Vec::from_iter(topic::swap_separators(will.topic.as_bytes()));
        let delayed = key.strip_prefix(topic::DELAYED_PREFIX).and_then(topic::split_delay);
        let key = delayed.map_or(&key[..], |(_, key)| key);
        client.check_topic(Permission::Write, topic::EXCHANGE, key)?;
    }
    Ok(client)
}

/// Encodes the properties of every CONNACK. All optional features are supported, which is the
/// default and needs no property.
fn encode_limits(registry: &Registry) -> Vec<u8> {
    let mut list = Vec::new();
    put_property(
        &mut list,
        property::RECEIVE_MAXIMUM,
        Value::Number(PUBLISHES_IN_FLIGHT_MAX.into()),
    );
    put_property(&mut list, property::TOPIC_ALIAS_MAXIMUM, Value::Number(TOPIC_ALIASES_MAX.into()));
    put_property(
        &mut list,
        property::MAXIMUM_PACKET_SIZE,
        Value::Number(get_packet_bytes_max(registry) as u32),
    );
    list
}

/// Returns the maximum size of a client's packet after CONNECT.
#[inline]
pub fn get_packet_bytes_max(registry: &Registry) -> usize {
    registry.broker.settings().max_message_bytes.min(PACKET_BYTES_MAX as usize)
}

//! The packets that a client sends after CONNECT.

use super::primitives::Reader;
use super::properties::{PropertyContext, SESSION_EXPIRY, SUBSCRIPTION_IDENTIFIER};
use super::{DUPLICATE, Frame, MqttError, Properties, QoS, RETAIN, ReasonCode, Version, kind};
use crate::topic::Filter;

/// The reason codes of PUBACK and PUBREC.
const PUBLISH_REASONS: &[u8] = &[0x00, 0x10, 0x80, 0x83, 0x87, 0x90, 0x91, 0x97, 0x99];

/// The reason codes of PUBREL and PUBCOMP.
const RELEASE_REASONS: &[u8] = &[0x00, 0x92];

/// Any packet except [`Publish`], which is decoded separately to avoid enum copies on the hot path.
#[derive(Debug, PartialEq, Eq)]
pub enum Packet<'a> {
    PubAck(u16),
    PubRec(u16, ReasonCode),
    PubRel(u16),
    PubComp(u16),
    Subscribe(Subscribe<'a>),
    Unsubscribe(Unsubscribe<'a>),
    PingReq,
    Disconnect { reason: ReasonCode, session_expiry_s: Option<u32> },
}

/// A PUBLISH in either direction.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Publish<'a> {
    pub qos: QoS,
    pub retain: bool,
    pub duplicate: bool,
    /// Not validated by decoding: most topics repeat the previous one, whose validation is cached.
    pub topic: &'a [u8],
    /// Zero at QoS 0.
    pub id: u16,
    pub properties: Properties<'a>,
    pub payload: &'a [u8],
}

#[derive(Debug, PartialEq, Eq)]
pub struct Subscribe<'a> {
    pub id: u16,
    pub filters: Vec<(Filter<'a>, SubscriptionOptions, RetainHandling)>,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Unsubscribe<'a> {
    pub id: u16,
    pub filters: Vec<Filter<'a>>,
}

/// How a subscription's messages are delivered.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SubscriptionOptions {
    pub qos: QoS,
    pub no_local: bool,
    pub retain_as_published: bool,
    /// Zero for none.
    pub identifier: u32,
}

/// When a SUBSCRIBE is answered with the retained messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RetainHandling {
    Always,
    IfNew,
    Never,
}

impl<'a> Packet<'a> {
    #[inline]
    pub fn decode(frame: Frame<'a>, version: Version) -> Result<Self, MqttError> {
        let reader = Reader(frame.body);
        match frame.first_byte {
            kind::PUBACK => {
                read_ack(reader, version, PUBLISH_REASONS).map(|(id, _)| Self::PubAck(id))
            }
            first_byte => Self::decode_other(first_byte, reader, version),
        }
    }

    fn decode_other(
        first_byte: u8,
        mut reader: Reader<'a>,
        version: Version,
    ) -> Result<Self, MqttError> {
        match if version == Version::V3_1 { normalize_flags(first_byte) } else { first_byte } {
            kind::PUBACK => {
                read_ack(reader, version, PUBLISH_REASONS).map(|(id, _)| Self::PubAck(id))
            }
            kind::PUBREC => read_ack(reader, version, PUBLISH_REASONS)
                .map(|(id, reason)| Self::PubRec(id, reason)),
            kind::PUBREL => {
                read_ack(reader, version, RELEASE_REASONS).map(|(id, _)| Self::PubRel(id))
            }
            kind::PUBCOMP => {
                read_ack(reader, version, RELEASE_REASONS).map(|(id, _)| Self::PubComp(id))
            }
            kind::SUBSCRIBE => read_subscribe(reader, version).map(Self::Subscribe),
            kind::UNSUBSCRIBE => {
                let id = reader.read_packet_id()?;
                version.read_properties(&mut reader, PropertyContext::Unsubscribe)?;
                let filters = read_filters(reader, |reader| Filter::parse(reader.read_string()?))?;
                Ok(Self::Unsubscribe(Unsubscribe { id, filters }))
            }
            kind::PINGREQ => reader.finish().map(|()| Self::PingReq),
            kind::DISCONNECT => {
                let (reason, properties) =
                    read_reason_and_properties(reader, version, PropertyContext::Disconnect)?;
                Ok(Self::Disconnect {
                    reason,
                    session_expiry_s: properties.get_number(SESSION_EXPIRY),
                })
            }
            kind::CONNECT => Err(MqttError::protocol("there is a second CONNECT")),
            kind::AUTH => {
                Err(MqttError::protocol("AUTH was received without an Authentication Method"))
            }
            kind::CONNACK | kind::SUBACK | kind::UNSUBACK | kind::PINGRESP => {
                Err(MqttError::protocol("only a server sends that packet"))
            }
            _ => Err(MqttError::malformed("the packet's type or flags are reserved")),
        }
    }
}

/// Replaces the flags of a packet other than PUBLISH by those that 3.1.1 requires. 3.1 does not fix
/// them, and its clients set DUP and QoS freely.
fn normalize_flags(first_byte: u8) -> u8 {
    let packet_type = first_byte & kind::TYPE_MASK;
    let mut with_flags = [kind::PUBREL, kind::SUBSCRIBE, kind::UNSUBSCRIBE].into_iter();
    with_flags.find(|other| other & kind::TYPE_MASK == packet_type).unwrap_or(packet_type)
}

impl Subscribe<'_> {
    /// Sets the options that a bridge needs and cannot request before version 5.
    pub fn set_bridge_options(&mut self) {
        for (filter, options, _) in &mut self.filters {
            (options.no_local, options.retain_as_published) = (!filter.is_shared(), true);
        }
    }
}

impl<'a> Publish<'a> {
    /// Decodes a frame that [is a PUBLISH](Frame::is_publish).
    #[inline]
    pub fn decode(
        Frame { first_byte, body, .. }: Frame<'a>,
        version: Version,
    ) -> Result<Self, MqttError> {
        let (qos, duplicate) = (QoS::from_bits(first_byte >> 1)?, first_byte & DUPLICATE != 0);
        if duplicate && qos == QoS::AtMostOnce {
            return Err(MqttError::malformed("a PUBLISH at QoS 0 is marked as a duplicate"));
        }
        let mut reader = Reader(body);
        Ok(Self {
            qos,
            duplicate,
            retain: first_byte & RETAIN != 0,
            topic: reader.read_binary()?,
            id: if qos == QoS::AtMostOnce { 0 } else { reader.read_packet_id()? },
            properties: version.read_properties(&mut reader, PropertyContext::Publish)?,
            payload: reader.0,
        })
    }
}

#[inline]
fn read_ack(
    mut reader: Reader<'_>,
    version: Version,
    reasons: &[u8],
) -> Result<(u16, ReasonCode), MqttError> {
    let id = reader.read_packet_id()?;
    if reader.is_empty() {
        return Ok((id, ReasonCode::SUCCESS));
    }
    match read_reason_and_properties(reader, version, PropertyContext::Ack)?.0 {
        reason if reasons.contains(&reason.0) => Ok((id, reason)),
        _ => Err(MqttError::protocol("the reason code is invalid for the packet type")),
    }
}

/// Reads the reason code and the properties at the end of a version 5 packet. Both are optional.
fn read_reason_and_properties(
    mut reader: Reader<'_>,
    version: Version,
    context: PropertyContext,
) -> Result<(ReasonCode, Properties<'_>), MqttError> {
    let mut outcome = (ReasonCode::SUCCESS, Properties::default());
    if version == Version::V5 && !reader.is_empty() {
        outcome.0 = ReasonCode(reader.read_u8()?);
        if !reader.is_empty() {
            outcome.1 = Properties::read(&mut reader, context)?;
        }
    }
    reader.finish().map(|()| outcome)
}

fn read_subscribe(mut reader: Reader<'_>, version: Version) -> Result<Subscribe<'_>, MqttError> {
    let id = reader.read_packet_id()?;
    let properties = version.read_properties(&mut reader, PropertyContext::Subscribe)?;
    let identifier = properties.get_number(SUBSCRIPTION_IDENTIFIER).unwrap_or(0);
    let reserved_bits = if version == Version::V5 { 0xc0 } else { 0xfc };
    let filters = read_filters(reader, |reader| {
        let (filter, bits) = (Filter::parse(reader.read_string()?)?, reader.read_u8()?);
        if bits & reserved_bits != 0 {
            return Err(MqttError::malformed("a reserved subscription option is set"));
        }
        let options = SubscriptionOptions {
            qos: QoS::from_bits(bits)?,
            no_local: bits & 1 << 2 != 0,
            retain_as_published: bits & 1 << 3 != 0,
            identifier,
        };
        if options.no_local && filter.is_shared() {
            return Err(MqttError::protocol("a shared subscription cannot have No Local"));
        }
        match bits >> 4 {
            0 => Ok((filter, options, RetainHandling::Always)),
            1 => Ok((filter, options, RetainHandling::IfNew)),
            2 => Ok((filter, options, RetainHandling::Never)),
            _ => Err(MqttError::protocol("Retain Handling 3 is invalid")),
        }
    })?;
    Ok(Subscribe { id, filters })
}

/// Reads filters up to the end of the packet.
fn read_filters<'a, T>(
    mut reader: Reader<'a>,
    mut read: impl FnMut(&mut Reader<'a>) -> Result<T, MqttError>,
) -> Result<Vec<T>, MqttError> {
    if reader.is_empty() {
        return Err(MqttError::protocol("the packet has no topic filter"));
    }
    let mut list = Vec::new();
    while !reader.is_empty() {
        if list.len() == crate::limits::SUBSCRIPTIONS_MAX {
            return Err(MqttError::new(
                ReasonCode::QUOTA_EXCEEDED,
                "the packet has too many filters",
            ));
        }
        list.push(read(&mut reader)?);
    }
    Ok(list)
}

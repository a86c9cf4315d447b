//! Decodes CONNECT, which determines the protocol version of all later packets.

use super::primitives::Reader;
use super::properties::{AUTHENTICATION_DATA, AUTHENTICATION_METHOD, PropertyContext};
use super::write::PacketCodec;
use super::{Frame, MqttError, Properties, QoS, ReasonCode, Version, kind};

/// Mosquitto sets this bit of the protocol level when it connects as a bridge before version 5.
const BRIDGE_BIT: u8 = 0x80;

mod flag {
    pub const RESERVED: u8 = 1;
    pub const CLEAN_START: u8 = 1 << 1;
    pub const WILL: u8 = 1 << 2;
    pub const WILL_QOS: u8 = 3 << 3;
    pub const WILL_RETAIN: u8 = 1 << 5;
    pub const PASSWORD: u8 = 1 << 6;
    pub const USER_NAME: u8 = 1 << 7;
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Connect<'a> {
    pub clean_start: bool,
    pub keep_alive_s: u16,
    pub properties: Properties<'a>,
    pub client_id: &'a str,
    pub will: Option<LastWill<'a>>,
    pub user_name: Option<&'a str>,
    pub password: Option<&'a [u8]>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LastWill<'a> {
    pub qos: QoS,
    pub retain: bool,
    pub properties: Properties<'a>,
    pub topic: &'a str,
    pub payload: &'a [u8],
}

impl PacketCodec {
    /// Returns the codec that a CONNECT's protocol name and level select, and the rest of its body.
    pub fn from_connect(frame: Frame<'_>) -> Result<(Self, &[u8]), MqttError> {
        let mut reader = Reader(frame.body);
        let (name, level) = (reader.read_binary()?, reader.read_u8()?);
        let is_bridge = level & BRIDGE_BIT != 0;
        let version = match (name, level & !BRIDGE_BIT) {
            (b"MQIsdp", 3) => Version::V3_1,
            (b"MQTT", 4) => Version::V3_1_1,
            (b"MQTT", 5) if !is_bridge => Version::V5,
            (b"MQIsdp" | b"MQTT", _) => {
                let text = "the protocol level is not 3.1, 3.1.1 or 5.0";
                return Err(MqttError::new(ReasonCode::UNSUPPORTED_PROTOCOL_VERSION, text));
            }
            _ => return Err(MqttError::malformed("the protocol is not MQTT")),
        };
        if frame.first_byte != kind::CONNECT && version != Version::V3_1 {
            return Err(MqttError::malformed("the fixed header of CONNECT has reserved flags set"));
        }
        Ok((Self { is_bridge, ..Self::new(version) }, reader.0))
    }
}

impl Version {
    /// Reads a list of properties, if this version has them.
    #[inline]
    pub(super) fn read_properties<'a>(
        self,
        reader: &mut Reader<'a>,
        context: PropertyContext,
    ) -> Result<Properties<'a>, MqttError> {
        if self == Self::V5 { Properties::read(reader, context) } else { Ok(Properties::default()) }
    }
}

impl<'a> Connect<'a> {
    /// Decodes the `rest` that [`PacketCodec::from_connect`] returned.
    pub fn decode(version: Version, rest: &'a [u8]) -> Result<Self, MqttError> {
        let mut reader = Reader(rest);
        let flags = reader.read_u8()?;
        let has_flag = |flag| flags & flag != 0;
        if has_flag(flag::RESERVED) && version != Version::V3_1 {
            return Err(MqttError::malformed("the reserved connect flag is set"));
        }
        // Only 3.1 allows the will QoS and retain flags without a will.
        if has_flag(flag::WILL_QOS | flag::WILL_RETAIN)
            && !has_flag(flag::WILL)
            && version != Version::V3_1
        {
            return Err(MqttError::malformed("will QoS or retain is set without the will flag"));
        }
        if has_flag(flag::PASSWORD) && !has_flag(flag::USER_NAME) && version != Version::V5 {
            return Err(MqttError::malformed(
                "the password flag is set without the user name flag",
            ));
        }
        let keep_alive_s = reader.read_u16()?;
        let properties = version.read_properties(&mut reader, PropertyContext::Connect)?;
        let has_property = |id| properties.get_bytes(id).is_some();
        if has_property(AUTHENTICATION_DATA) && !has_property(AUTHENTICATION_METHOD) {
            return Err(MqttError::protocol(
                "Authentication Data is set without an Authentication Method",
            ));
        }
        // 3.1 lets the packet end before a user name or a password that its flags announce.
        let is_present = |flag, reader: &Reader<'_>| {
            has_flag(flag) && !(version == Version::V3_1 && reader.is_empty())
        };
        let connect = Self {
            clean_start: has_flag(flag::CLEAN_START),
            keep_alive_s,
            properties,
            client_id: reader.read_string()?,
            will: has_flag(flag::WILL)
                .then(|| read_will(version, flags, &mut reader))
                .transpose()?,
            user_name: is_present(flag::USER_NAME, &reader)
                .then(|| reader.read_string())
                .transpose()?,
            password: is_present(flag::PASSWORD, &reader)
                .then(|| reader.read_binary())
                .transpose()?,
        };
        reader.finish().map(|()| connect)
    }
}

fn read_will<'a>(
    version: Version,
    flags: u8,
    reader: &mut Reader<'a>,
) -> Result<LastWill<'a>, MqttError> {
    Ok(LastWill {
        qos: QoS::from_bits(flags >> flag::WILL_QOS.trailing_zeros())?,
        retain: flags & flag::WILL_RETAIN != 0,
        properties: version.read_properties(reader, PropertyContext::Will)?,
        topic: reader.read_string()?,
        payload: reader.read_binary()?,
    })
}

//! The MQTT-specific attributes of a message, stored in its annotations. A plain message has none.

use trivium_broker::{Table, TableBuf, Value};

use crate::wire::{Properties, Publish, QoS};

const EXACTLY_ONCE: &[u8] = b"mqtt-qos2";
const RETAIN: &[u8] = b"mqtt-retain";
const ORIGIN: &[u8] = b"mqtt-origin";
const PROPERTIES: &[u8] = b"mqtt-props";
const REPLAY: &[u8] = b"mqtt-replay";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct MqttAnnotations<'a> {
    pub is_exactly_once: bool,
    pub retain: bool,
    /// The publisher's client id.
    pub origin: Option<&'a str>,
    /// The properties that subscribers receive unchanged.
    pub properties: Properties<'a>,
    pub replay: Option<Replay>,
}

/// Marks a copy of a retained message for a single subscription.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Replay {
    pub qos: QoS,
    pub identifier: u32,
}

impl<'a> MqttAnnotations<'a> {
    pub fn from_publish(
        packet: &Publish<'_>,
        origin: Option<&'a str>,
        forwarded: &'a [u8],
    ) -> Self {
        Self {
            is_exactly_once: packet.qos == QoS::ExactlyOnce,
            retain: packet.retain,
            origin,
            properties: Properties(forwarded),
            replay: None,
        }
    }

    /// The QoS that the message was published at, assuming that it is persistent and so not QoS 0.
    #[inline]
    pub fn get_persistent_qos(&self) -> QoS {
        if self.is_exactly_once { QoS::ExactlyOnce } else { QoS::AtLeastOnce }
    }

    pub fn encode(&self) -> TableBuf {
        let replay = |replay: Replay| i64::from(replay.identifier) << 2 | replay.qos as i64;
        let fields = [
            (EXACTLY_ONCE, self.is_exactly_once.then_some(Value::Void)),
            (RETAIN, self.retain.then_some(Value::Void)),
            (ORIGIN, self.origin.map(Value::from)),
            (PROPERTIES, (!self.properties.is_empty()).then_some(Value::Bytes(self.properties.0))),
            (REPLAY, self.replay.map(replay).map(Value::Int)),
        ];
        let mut table = TableBuf::with_capacity(self.properties.0.len() + 64);
        for (name, value) in fields {
            if let Some(value) = value {
                table.push(name, value);
            }
        }
        table
    }

    #[inline]
    pub fn decode(annotations: Table<'a>) -> Self {
        if annotations.is_empty() { Self::default() } else { Self::decode_fields(annotations) }
    }

    fn decode_fields(annotations: Table<'a>) -> Self {
        let mut mqtt_annotations = Self::default();
        for field in annotations.fields() {
            match (field.name, field.value) {
                (EXACTLY_ONCE, _) => mqtt_annotations.is_exactly_once = true,
                (RETAIN, _) => mqtt_annotations.retain = true,
                (ORIGIN, origin) => mqtt_annotations.origin = origin.as_str(),
                (PROPERTIES, Value::Bytes(list)) => mqtt_annotations.properties = Properties(list),
                (REPLAY, Value::Int(bits)) => {
                    let qos = QoS::from_bits(bits as u8).unwrap_or_default();
                    mqtt_annotations.replay = Some(Replay { qos, identifier: (bits >> 2) as u32 });
                }
                _ => {}
            }
        }
        mqtt_annotations
    }
}

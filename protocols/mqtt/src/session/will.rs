//! The will: the message that is published when a client disconnects abnormally.
//!
//! In a cluster, a will stays in its session's record until its queues have it, so every node that claims
//! the session meanwhile publishes it too. Its [`PublishId`] makes each queue accept it only once.

use thin_vec::ThinVec;
use trivium_broker::adapter::PublishId;
use trivium_broker::{Broker, Client, Result, Table, TableBuf, Value};

use crate::message::{IncomingPublish, PublishResult};
use crate::topic;
use crate::wire::properties::WILL_DELAY;
use crate::wire::{LastWill, Properties, Publish, QoS};

/// A will, as the bytes of the table that it is stored as: one small allocation, seldom read.
pub struct Will(ThinVec<u8>);

impl Will {
    pub fn new(will: LastWill<'_>) -> Self {
        let table = TableBuf::default()
            .with("topic", will.topic)
            .with("body", Value::Text(will.payload))
            .with("props", Value::Text(will.properties.0))
            .with("qos", will.qos as i64)
            .with("retain", will.retain)
            .with("id", fastrand::i64(..));
        Self::from(table.as_table())
    }

    pub fn as_table(&self) -> Table<'_> {
        Table::parse(&self.0).unwrap_or_default()
    }

    pub fn delay_s(&self) -> u32 {
        self.to_packet().properties.get_number(WILL_DELAY).unwrap_or(0)
    }

    pub async fn publish(
        &self,
        broker: &Broker,
        client: &mut Client,
        client_id: &str,
    ) -> Result<()> {
        let packet = &self.to_packet();
        let key = &Vec::from_iter(topic::swap_separators(packet.topic));
        let channel = client.open_channel();
        let publish_id = self.get_publish_id(client_id).filter(|_| broker.is_clustered());
        let set_publish_id = |client: &mut Client| {
            publish_id.into_iter().for_each(|id| client.set_next_publish_id(id))
        };
        // A publish with an id must request a confirm, though nothing reads it.
        let confirm_token = publish_id.map(|_| 0);
        let incoming = IncomingPublish { packet, key, origin: Some(client_id), confirm_token };
        set_publish_id(client);
        if let PublishResult::Retaining(mut publish) = incoming.publish(broker, client, channel)? {
            publish.wait().await;
            set_publish_id(client);
            client.finish_retained_publish(*publish)?;
        }
        client.flush();
        client.wait_for_forwarded().await
    }

    /// `None` for a will that release 0.1.0 has stored.
    fn get_publish_id(&self, client_id: &str) -> Option<PublishId> {
        let number = self.as_table().get("id")?.as_int()?;
        Some(PublishId::from_parts(&[client_id.as_bytes(), &number.to_le_bytes()]))
    }

    fn to_packet(&self) -> Publish<'_> {
        let table = self.as_table();
        let bytes = |name| table.get(name).and_then(Value::as_text).unwrap_or_default();
        let qos = table.get("qos").and_then(Value::as_int).unwrap_or(0);
        Publish {
            qos: QoS::from_bits(qos as u8).unwrap_or_default(),
            retain: table.is_set("retain"),
            topic: bytes("topic"),
            properties: Properties(bytes("props")),
            payload: bytes("body"),
            ..Publish::default()
        }
    }
}

impl From<Table<'_>> for Will {
    fn from(table: Table<'_>) -> Self {
        Self(table.as_bytes().into())
    }
}

//! Batches consecutive retained publishes of one read, which in a cluster share a round trip.

use foldhash::HashSet;
use trivium_broker::CommitToken;
use trivium_broker::adapter::{PublishId, RetainedPublish};

use crate::attachment::Attachment;
use crate::session::Session;
use crate::topic::DELAYED_PREFIX;
use crate::wire::{MqttError, Publish, QoS, Version};

#[derive(Default)]
pub struct RetainedBatch {
    publishes: Vec<BatchedPublish>,
    keys: HashSet<Box<[u8]>>,
}

struct BatchedPublish {
    publish: Box<RetainedPublish>,
    qos: QoS,
    id: u16,
    publish_id: Option<PublishId>,
}

impl RetainedBatch {
    /// With two values of one key in a batch, a new subscriber could get the first after the second. A
    /// publish at QoS 2 is alone, since a duplicate of it is recognized only once it is published.
    pub fn accepts(&self, packet: &Publish<'_>, key: &[u8]) -> bool {
        packet.retain
            && packet.qos != QoS::ExactlyOnce
            && self.publishes.iter().take(1).all(|first| first.qos != QoS::ExactlyOnce)
            && !key.starts_with(DELAYED_PREFIX)
            && !self.keys.contains(key)
    }

    pub fn add(
        &mut self,
        publish: Box<RetainedPublish>,
        packet: &Publish<'_>,
        publish_id: Option<PublishId>,
    ) {
        self.publishes.push(BatchedPublish { publish, qos: packet.qos, id: packet.id, publish_id });
    }

    /// Makes the batch reject further publishes for `key`.
    pub fn add_key(&mut self, key: &[u8]) {
        self.keys.insert(key.into());
    }

    /// Waits until the messages are retained.
    pub async fn wait(&mut self) {
        for batched in &mut self.publishes {
            batched.publish.wait().await;
        }
    }

    /// Publishes the retained messages, and extends `commit_token` by what their acknowledgements must
    /// wait for.
    pub fn publish(
        self,
        session: &mut Session,
        attachment: &mut Attachment,
        version: Version,
        commit_token: &mut CommitToken,
    ) -> Result<(), MqttError> {
        let mut result = Ok(());
        // The messages after one that fails may be retained already, so they are published too.
        for BatchedPublish { publish, qos, id, publish_id } in self.publishes {
            if let Some(publish_id) = publish_id {
                attachment.client.set_next_publish_id(publish_id);
            }
            match attachment.client.finish_retained_publish(*publish) {
                Ok(_) if qos == QoS::AtMostOnce => {}
                Ok((unroutable_message, retention_token)) => {
                    if unroutable_message.is_some() {
                        attachment.record_unmatched(id, version);
                    }
                    if qos == QoS::ExactlyOnce {
                        session.in_flight.inbound_mut().insert(id);
                    }
                    *commit_token = commit_token.merge(retention_token);
                }
                Err(error) => result = result.and(Err(error)),
            }
        }
        Ok(result?)
    }
}

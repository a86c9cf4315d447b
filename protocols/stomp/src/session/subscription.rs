//! A session's subscriptions, and their MESSAGE frames.

use std::sync::Arc;

use foldhash::HashMap;
use trivium_broker::adapter::Output;
use trivium_broker::{Delivery, Properties, SubscriptionId};

use crate::error::{Result, error};
use crate::frame::{Frame, FrameWriter, Version, build_header_error, to_text};
use crate::{destination, properties};

/// Separates the parts of a message id: `<subscription name>@@<session>@@<delivery tag>`.
const SEPARATOR: &[u8] = b"@@";

/// A subscription's name is `ID_PREFIX` and its id or, if it has no id, `DESTINATION_PREFIX` and
/// its destination.
const ID_PREFIX: &[u8] = b"T_";
const DESTINATION_PREFIX: &[u8] = b"Q_";

/// A SUBSCRIBE frame's `ack` header.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum AckMode {
    Auto,
    /// An ACK or a NACK covers the subscription's earlier messages too.
    Client,
    ClientIndividual,
}

pub struct Subscription {
    pub id: SubscriptionId,
    pub name: Arc<[u8]>,
    pub ack: AckMode,
    pub queue: Box<str>,
    /// Only a topic's queue can be deleted by UNSUBSCRIBE, as in RabbitMQ.
    pub is_to_topic: bool,
    /// The exchange and the key that its queue was bound with, if SUBSCRIBE did that.
    pub binding: Option<Box<(String, Vec<u8>)>>,
    /// The tag of the first delivery. Lower tags belong to earlier subscriptions with the same
    /// name.
    first_tag: u64,
    /// The encoded start of every MESSAGE frame, up to the destination's value.
    frame_prefix: Box<[u8]>,
    /// The escaped start of every message id, up to the delivery tag.
    message_id_prefix: Box<[u8]>,
}

#[derive(Default)]
pub struct Subscriptions {
    /// By [`SubscriptionId::index`].
    slots: Vec<Option<Subscription>>,
    ids: HashMap<Arc<[u8]>, SubscriptionId>,
}

impl AckMode {
    pub fn from_frame(frame: &Frame<'_>) -> Result<Self> {
        match frame.header("ack") {
            None | Some(b"auto") => Ok(Self::Auto),
            Some(b"client") => Ok(Self::Client),
            Some(b"client-individual") => Ok(Self::ClientIndividual),
            Some(other) => {
                Err(build_header_error(b"ack", other, "auto, client or client-individual"))
            }
        }
    }
}

/// Returns the name of the subscription that a SUBSCRIBE or an UNSUBSCRIBE refers to.
pub fn get_subscription_name(frame: &Frame<'_>) -> Result<Arc<[u8]>> {
    match (frame.header("id"), frame.header("destination")) {
        (Some(id), _) => Ok(build_name_from_id(id)),
        (None, Some(destination)) => Ok([DESTINATION_PREFIX, destination].concat().into()),
        (None, None) => Err(error!(
            "Missing destination or id",
            "{} must include a 'destination' or 'id' header\n",
            to_text(frame.command)
        )),
    }
}

pub fn build_name_from_id(id: &[u8]) -> Arc<[u8]> {
    [ID_PREFIX, id].concat().into()
}

/// The subscription's name and the delivery tag in a message id of `session`.
#[inline]
pub fn split_message_id<'a>(id: &'a [u8], session: &str) -> Option<(&'a [u8], u64)> {
    let digits = id.iter().rev().take_while(|byte| byte.is_ascii_digit()).count();
    let (rest, tag) = id.split_at(id.len() - digits);
    let (_, tag) = nom::character::complete::u64::<_, ()>(tag).ok()?;
    let rest = rest.strip_suffix(SEPARATOR)?.strip_suffix(session.as_bytes())?;
    Some((rest.strip_suffix(SEPARATOR)?, tag))
}

/// The parameters of a subscription that has not started yet.
pub struct SubscriptionRequest {
    pub name: Arc<[u8]>,
    pub ack: AckMode,
    pub queue: Box<str>,
    pub is_to_topic: bool,
    pub binding: Option<Box<(String, Vec<u8>)>>,
}

impl Subscription {
    pub fn new(
        id: SubscriptionId,
        request: SubscriptionRequest,
        version: Version,
        session: &str,
    ) -> Self {
        let SubscriptionRequest { name, ack, queue, is_to_topic, binding } = request;
        let mut frame_prefix = b"MESSAGE\n".to_vec();
        if let Some(id_header) = name.strip_prefix(ID_PREFIX) {
            frame_prefix.extend_from_slice(b"subscription:");
            version.escape(id_header, &mut frame_prefix);
            frame_prefix.push(b'\n');
        }
        frame_prefix.extend_from_slice(b"destination:");
        let mut message_id_prefix = Vec::new();
        version.escape(&name, &mut message_id_prefix);
        let message_id_prefix =
            [&message_id_prefix, SEPARATOR, session.as_bytes(), SEPARATOR].concat().into();
        Self {
            id,
            name,
            ack,
            queue,
            is_to_topic,
            binding,
            first_tag: u64::MAX,
            frame_prefix: frame_prefix.into(),
            message_id_prefix,
        }
    }

    /// The `id` header of the SUBSCRIBE frame, if it had one.
    pub fn id_header(&self) -> Option<&[u8]> {
        self.name.strip_prefix(ID_PREFIX)
    }

    /// Whether the delivery with `tag` precedes all of this subscription's deliveries.
    #[inline]
    pub fn is_newer_than(&self, tag: u64) -> bool {
        tag < self.first_tag
    }

    #[inline]
    pub fn write_message(&mut self, delivery: &Delivery, version: Version, output: &mut Output) {
        self.first_tag = self.first_tag.min(delivery.tag);
        let parts = delivery.message.parts();
        let mut digits = itoa::Buffer::new();
        let tag = digits.format(delivery.tag).as_bytes();

        output.bytes.extend_from_slice(&self.frame_prefix);
        destination::write_destination(parts, version, &mut output.bytes);
        let mut frame = FrameWriter::begin(b"\nmessage-id:", version, output);
        frame.write_raw(&self.message_id_prefix).write_raw(tag);
        match delivery.redelivered {
            true => frame.write_raw(b"\nredelivered:true\n"),
            false => frame.write_raw(b"\nredelivered:false\n"),
        };
        if delivery.needs_ack && version == Version::V1_2 {
            frame
                .write_raw(b"ack:")
                .write_raw(&self.message_id_prefix)
                .write_raw(tag)
                .write_raw(b"\n");
        }
        if parts.properties != Properties::NONE {
            properties::write_properties(delivery.message.properties(), &mut frame);
        }
        frame.finish_message(&delivery.message, parts.body);
    }
}

impl Subscriptions {
    pub fn iter(&self) -> impl Iterator<Item = &Subscription> {
        self.slots.iter().flatten()
    }

    #[inline]
    pub fn get(&self, id: SubscriptionId) -> Option<&Subscription> {
        self.slots.get(id.index())?.as_ref()
    }

    #[inline]
    pub fn get_mut(&mut self, id: SubscriptionId) -> Option<&mut Subscription> {
        self.slots.get_mut(id.index())?.as_mut()
    }

    #[inline]
    pub fn find_by_name(&self, name: &[u8]) -> Option<&Subscription> {
        self.get(*self.ids.get(name)?)
    }

    pub fn insert(&mut self, subscription: Subscription) {
        let index = subscription.id.index();
        if self.slots.is_empty() {
            // Most browser clients have one subscription, so this saves memory with many
            // connections.
            self.slots.reserve_exact(1);
        }
        self.slots.resize_with(self.slots.len().max(index + 1), || None);
        self.ids.insert(subscription.name.clone(), subscription.id);
        self.slots[index] = Some(subscription);
    }

    pub fn remove(&mut self, name: &[u8]) -> Option<Subscription> {
        self.slots[self.ids.remove(name)?.index()].take()
    }
}

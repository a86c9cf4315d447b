//! Handles the packets of one read, or the deliveries of one write, with the session locked.
//!
//! A handler's changes are stored once, when it finishes. Its output waits for the sync if a crash
//! could otherwise undo what the output acknowledges. A handler never waits: it leaves that to a
//! [`Continuation`].

mod acknowledge;
mod continuation;
mod deliver;
mod exactly_once;
mod publish;
mod retain;
mod subscribe;
mod subscription_change;

pub use continuation::Continuation;
pub use subscribe::SubscriptionChanges;

use trivium_broker::CommitToken;
use trivium_broker::adapter::{ClientEvent, IncompleteInput, Output};
use trivium_broker::store::AtomicWriteGuard;

use crate::attachment::Attachment;
use crate::handshake;
use crate::limits::REASON_CHARS_MAX;
use crate::registry::Registry;
use crate::session::Session;
use crate::topic::TopicTranslator;
use crate::wire::write::PacketCodec;
use crate::wire::{Frame, MqttError, Packet, Publish, ReasonCode, kind};

/// What the connection does after a handler has succeeded.
pub enum HandlerOutcome {
    /// The connection is ready for more packets.
    Continue,
    /// The next packet must wait.
    Paused,
    /// The next packet is passed again after the handler's [`Continuation`].
    Interrupted,
    /// The client sent DISCONNECT.
    Disconnected,
    /// The broker closes the connection, for this reason.
    Closed(Box<str>),
}

/// How a handler has changed the session's packet identifiers.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum InFlightChange {
    None,
    /// If a crash loses the change, a QoS 1 message is redelivered with a different identifier.
    AtLeastOnce,
    /// The change must be durable before the client receives the output.
    ExactlyOnce,
}

pub struct PacketHandler<'a> {
    registry: &'a Registry,
    session: &'a mut Session,
    attachment: &'a mut Attachment,
    codec: PacketCodec,
    output: &'a mut Output,
    /// Makes the changes to messages, settlements, bindings and the session's records crash-atomic.
    /// Always `None` in a cluster.
    atomic_guard: Option<AtomicWriteGuard<'a>>,
    in_flight_change: InFlightChange,
    /// The commit token that the output waits for.
    commit_token: CommitToken,
    retained_batch: Option<Box<retain::RetainedBatch>>,
    exactly_once_changes: Option<Box<exactly_once::ExactlyOnceChanges>>,
    changes_subscriptions: bool,
}

impl<'a> PacketHandler<'a> {
    #[inline]
    pub fn new(
        registry: &'a Registry,
        session: &'a mut Session,
        attachment: &'a mut Attachment,
        codec: PacketCodec,
        output: &'a mut Output,
    ) -> Self {
        let (in_flight_change, commit_token) = (InFlightChange::None, CommitToken::DONE);
        Self {
            registry,
            session,
            attachment,
            codec,
            output,
            atomic_guard: None,
            in_flight_change,
            commit_token,
            retained_batch: None,
            exactly_once_changes: None,
            changes_subscriptions: false,
        }
    }

    /// Handles the complete packets at the start of `input`, and advances it past them.
    pub fn receive(&mut self, input: &mut &[u8]) -> Result<HandlerOutcome, MqttError> {
        let max_bytes = handshake::get_packet_bytes_max(self.registry);
        let mut topic_translator = TopicTranslator::default();
        while let Some(frame) = Frame::parse(input, max_bytes)? {
            let version = self.codec.version;
            let outcome = match frame.is_publish() {
                true if self.attachment.client.may_publish() => {
                    self.on_publish(&Publish::decode(frame, version)?, &mut topic_translator)?
                }
                true => HandlerOutcome::Paused,
                false if self.retained_batch.is_some() => HandlerOutcome::Interrupted,
                false => self.on_packet(Packet::decode(frame, version)?)?,
            };
            if !matches!(outcome, HandlerOutcome::Continue) {
                return Ok(outcome);
            }
            *input = &input[frame.len..];
            self.attachment.client.release_input();
        }
        let may_read = self.attachment.client.reserve_input(IncompleteInput {
            received_bytes: input.len(),
            total_bytes: Frame::peek_len(input),
            is_new_publish: input
                .first()
                .is_some_and(|byte| byte & kind::TYPE_MASK == kind::PUBLISH),
        })?;
        Ok(if may_read { HandlerOutcome::Continue } else { HandlerOutcome::Paused })
    }

    /// Writes confirms and deliveries, and handles client events.
    pub fn send(&mut self, accepts_deliveries: bool) -> Result<HandlerOutcome, MqttError> {
        self.attachment.client.flush_incrementally();
        self.send_confirms();
        if accepts_deliveries && self.attachment.subscription_changes.is_none() {
            self.send_deliveries()?;
        }
        while let Some(event) = self.attachment.client.next_event() {
            let (reason, text) = match event {
                ClientEvent::Blocked(_) | ClientEvent::Unblocked => continue,
                ClientEvent::Cancelled(_) => {
                    (ReasonCode::ADMINISTRATIVE_ACTION, "the queue was deleted")
                }
                ClientEvent::AckTimeout(..) => {
                    (ReasonCode::UNSPECIFIED_ERROR, "an acknowledgement is overdue")
                }
                ClientEvent::Forbidden(_, error) => return Err(error.into()),
                ClientEvent::AccessChanged => {
                    self.session.check_read_access(&mut self.attachment.client)?;
                    continue;
                }
                ClientEvent::Closed(reason) => {
                    // A client may treat a control character in a string as a malformed packet.
                    let text = reason
                        .chars()
                        .filter(|character| !character.is_control())
                        .take(REASON_CHARS_MAX);
                    return Ok(HandlerOutcome::Closed(text.collect()));
                }
            };
            return Err(MqttError::new(reason, text));
        }
        Ok(HandlerOutcome::Continue)
    }

    /// Flushes and stores the handler's changes, except those at QoS 2 in a cluster, which it leaves to the
    /// returned [`Continuation`]. Also returns the commit token that the output must wait for.
    #[inline]
    pub fn finish(mut self) -> (CommitToken, Option<Continuation>) {
        let (client, store) = (&mut self.attachment.client, &self.registry.store);
        match self.in_flight_change {
            InFlightChange::None if self.atomic_guard.is_none() => client.flush_incrementally(),
            InFlightChange::None => _ = client.flush(),
            InFlightChange::AtLeastOnce => {
                client.flush();
                self.session.save_in_flight(store);
            }
            InFlightChange::ExactlyOnce if store.is_replicated() => {
                // The continuation must store the state even if the handler has seen only a PUBREL.
                self.exactly_once_changes.get_or_insert_default();
            }
            InFlightChange::ExactlyOnce => {
                client.flush();
                let commit_token = exactly_once::save_state(self.session, client, store);
                self.defer_output_until(commit_token);
            }
        }
        self.session.in_flight.shrink_to_fit();
        let Self {
            retained_batch, exactly_once_changes, changes_subscriptions, commit_token, ..
        } = self;
        let has_work =
            retained_batch.is_some() || exactly_once_changes.is_some() || changes_subscriptions;
        let continuation =
            Continuation { retained_batch, exactly_once_changes, changes_subscriptions };
        (commit_token, has_work.then_some(continuation))
    }

    #[inline]
    fn on_packet(&mut self, packet: Packet<'_>) -> Result<HandlerOutcome, MqttError> {
        match packet {
            Packet::PubAck(id) => self.on_puback(id)?,
            Packet::PubRec(id, reason) => self.on_pubrec(id, reason)?,
            Packet::PubRel(id) => self.on_pubrel(id),
            Packet::PubComp(id) => self.on_pubcomp(id),
            Packet::Subscribe(mut subscribe) => {
                if self.codec.is_bridge {
                    subscribe.set_bridge_options();
                }
                return self.on_subscribe(subscribe);
            }
            Packet::Unsubscribe(unsubscribe) => return Ok(self.on_unsubscribe(unsubscribe)),
            Packet::PingReq => self.output.bytes.extend_from_slice(&[kind::PINGRESP, 0]),
            Packet::Disconnect { reason, session_expiry_s } => {
                self.on_disconnect(reason, session_expiry_s)?;
                return Ok(HandlerOutcome::Disconnected);
            }
        }
        Ok(HandlerOutcome::Continue)
    }

    fn on_disconnect(
        &mut self,
        reason: ReasonCode,
        session_expiry_s: Option<u32>,
    ) -> Result<(), MqttError> {
        if let Some(expiry_s) = session_expiry_s {
            if expiry_s > 0 && self.session.expiry_s == 0 {
                return Err(MqttError::protocol(
                    "a session that began without an expiry cannot get one",
                ));
            }
            self.session.expiry_s = expiry_s.min(self.registry.settings.session_expiry_max_s);
        }
        if reason == ReasonCode::SUCCESS && self.session.will.take().is_some() {
            self.registry.store.save_will_removal(self.session);
        }
        Ok(())
    }

    /// On a single node, makes all changes until [`PacketHandler::finish`] crash-atomic.
    fn begin_atomic_write(&mut self) {
        self.atomic_guard =
            self.atomic_guard.take().or_else(|| self.registry.broker.begin_atomic_write());
    }

    #[inline]
    fn defer_output_until(&mut self, commit_token: CommitToken) {
        self.commit_token = self.commit_token.merge(commit_token);
    }

    #[inline]
    fn write_ack(&mut self, kind: u8, id: u16, reason: ReasonCode) {
        self.codec.write_ack(&mut self.output.bytes, kind, id, reason);
    }
}

//! Receives published messages and writes their confirms.

use trivium_broker::adapter::Output;
use trivium_broker::{Parts, Publish};

use super::channel::{Channel, ChannelMode, FrameResult};
use super::partial_message::PartialMessage;
use super::{Session, SessionContext};
use crate::error::{AmqpError, ReplyCode, Result};
use crate::frame::{Frame, FrameType, MethodId};
use crate::message::{self, ContentHeader, ContentMethod, PublishMethod};
use crate::method;

/// Identifies a confirm: the channel number, then the publish sequence number, or zero for a
/// pending reply.
#[derive(Clone, Copy)]
pub(super) struct ConfirmToken(pub u64);

impl ConfirmToken {
    const NUMBER_BITS: u32 = 48;

    fn new(channel: u16, number: u64) -> Self {
        Self(u64::from(channel) << Self::NUMBER_BITS | number)
    }

    pub fn for_pending_reply(channel: u16) -> Self {
        Self::new(channel, 0)
    }

    fn channel(self) -> u16 {
        (self.0 >> Self::NUMBER_BITS) as u16
    }

    fn number(self) -> u64 {
        self.0 & ((1 << Self::NUMBER_BITS) - 1)
    }
}

impl Channel {
    #[inline]
    pub fn on_publish(
        &mut self,
        context: &mut SessionContext,
        arguments: &[u8],
        remaining_input: &mut &[u8],
        output: &mut Output,
    ) -> Result<FrameResult> {
        if !context.client.may_publish() {
            return Ok(FrameResult::Wait);
        }
        let method = PublishMethod::parse(arguments)?;
        match self.take_content(remaining_input, context.params.frame_max) {
            Some((header, body)) => self.publish(context, method, header, body, output)?,
            None => self.incoming = Some(PartialMessage::new(arguments)),
        }
        Ok(FrameResult::Done)
    }

    /// The fast path: consumes the content header and the body if they are next in `input` and the
    /// body is one frame, which avoids a second copy.
    #[inline]
    fn take_content<'a>(
        &self,
        input: &mut &'a [u8],
        frame_max: usize,
    ) -> Option<(ContentHeader<'a>, &'a [u8])> {
        let mut rest = *input;
        let mut take_payload = |kind| {
            let frame = Frame::parse_next(&mut rest, frame_max).ok()??;
            (frame.kind == kind && frame.channel == self.number).then_some(frame.payload)
        };
        let header = ContentHeader::parse(take_payload(FrameType::Header)?).ok()?;
        let body = if header.body_size == 0 { &[] } else { take_payload(FrameType::Body)? };
        (body.len() as u64 == header.body_size).then(|| {
            *input = rest;
            (header, body)
        })
    }

    /// Adds a frame to the incoming message. `buffered_bytes` of input follow it.
    pub fn on_content(
        &mut self,
        context: &mut SessionContext,
        frame: Frame<'_>,
        buffered_bytes: usize,
        output: &mut Output,
    ) -> Result<FrameResult> {
        let build_unexpected_frame_error = |expected| {
            ReplyCode::UNEXPECTED_FRAME.with_reason(format_args!(
                "expected {expected} frame, got {:?} instead",
                frame.kind
            ))
        };
        let incoming =
            self.incoming.as_mut().ok_or_else(|| build_unexpected_frame_error("method"))?;
        if !context.client.may_finish_publish() {
            return Ok(FrameResult::Wait);
        }
        let with_publish_method = |error: AmqpError| error.with_method(MethodId::PUBLISH);
        match (incoming.header.is_empty(), frame.kind) {
            (true, FrameType::Header) => {
                let reserved = incoming.begin_body(context, frame.payload, buffered_bytes);
                if !reserved.map_err(with_publish_method)? {
                    return Ok(FrameResult::Wait);
                }
            }
            (false, FrameType::Body) => incoming.extend_body(context, frame.payload)?,
            (true, _) => return Err(build_unexpected_frame_error("content header")),
            (false, _) => return Err(build_unexpected_frame_error("content body")),
        }
        if let Some(message) = self.incoming.take_if(|incoming| incoming.is_complete()) {
            message.release(context);
            let (method, header) =
                (PublishMethod::parse(&message.method)?, ContentHeader::parse(&message.header)?);
            self.publish(context, method, header, &message.body, output)
                .map_err(with_publish_method)?;
        }
        Ok(FrameResult::Done)
    }

    #[inline]
    fn publish(
        &mut self,
        context: &mut SessionContext,
        method: PublishMethod<'_>,
        header: ContentHeader<'_>,
        body: &[u8],
        output: &mut Output,
    ) -> Result<()> {
        let PublishMethod { exchange, key, mandatory } = method;
        let parts =
            Parts { exchange, key, properties: header.properties, body, ..Parts::default() };
        let mut publish = Publish { parts, mandatory, confirm: None };
        match &mut self.mode {
            ChannelMode::Plain => {}
            ChannelMode::Confirm(last_publish_seq) => {
                *last_publish_seq += 1;
                publish.confirm = Some(ConfirmToken::new(self.number, *last_publish_seq).0);
            }
            ChannelMode::Transaction(transaction) => {
                return Ok(context.client.publish_in_transaction(transaction, self.id, publish)?);
            }
        }
        if let Some(unroutable) = context.client.publish(self.id, publish)?.filter(|_| mandatory) {
            message::write_message(
                output,
                self.number,
                context.params.frame_max,
                ContentMethod::Return,
                &unroutable,
            );
        }
        Ok(())
    }
}

impl Session {
    /// Writes the confirms and pending replies that are ready. Confirms are in order, so
    /// consecutive ones share a frame with `multiple` set.
    pub fn write_confirms(&mut self, out: &mut Vec<u8>) {
        let client = &mut self.context.client;
        let mut confirms = std::iter::from_fn(|| client.next_confirm()).peekable();
        while let Some(first) = confirms.next() {
            let mut last = ConfirmToken(first.token);
            if last.number() == 0 {
                let channel = self.channels.get_mut(&last.channel()).and_then(Option::as_mut);
                if let Some(reply) = channel.and_then(|channel| channel.pending_replies.pop_front())
                {
                    method::write_method(out, reply.channel, &reply.method);
                }
                // The paused frame may have been waiting for this reply.
                if self.is_paused {
                    self.peer.waker.wake_by_ref();
                }
                continue;
            }
            while let Some(next) =
                confirms.next_if(|next| next.token == last.0 + 1 && next.accepted == first.accepted)
            {
                last = ConfirmToken(next.token);
            }
            message::write_confirm(
                out,
                last.channel(),
                first.accepted,
                last.number(),
                last.0 != first.token,
            );
        }
    }
}

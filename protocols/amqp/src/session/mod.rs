//! An open connection: its channels, and the dispatch of frames to and from them.

mod call;
mod channel;
mod consume;
mod partial_message;
mod publish;
mod topology;

use amq_protocol::protocol::AMQPClass;
use foldhash::HashMap;
use trivium_broker::adapter::{Cancellation, ClientEvent, Output, Peer};
use trivium_broker::{Client, CommitToken};

use crate::error::{AmqpError, ReplyCode, Result};
use crate::final_replies::FinalReplies;
use crate::frame::{Frame, FrameType, MethodId};
use crate::handshake::NegotiatedParams;
use crate::method::{self, class};
pub(crate) use call::FinishedCall;
use call::{Call, CallFrame, Request};
use channel::{Channel, FrameResult};
use consume::Consumer;
use partial_message::PartialTotals;

/// The value is `None` for a channel whose `channel.close` has not been answered yet.
type Channels = HashMap<u16, Option<Box<Channel>>>;

pub(crate) struct Session {
    context: SessionContext,
    channels: Channels,
    /// The unsent replies of channels that were closed by an error.
    final_replies: FinalReplies,
    peer: Peer,
    /// The next frame has to wait.
    pub is_paused: bool,
}

/// The state that all channels of a connection share.
struct SessionContext {
    client: Client,
    params: NegotiatedParams,
    /// Indexed by subscription id.
    consumers: Vec<Option<Consumer>>,
    partial_totals: PartialTotals,
}

impl Session {
    pub fn new(client: Client, params: NegotiatedParams, peer: Peer) -> Self {
        let context = SessionContext {
            client,
            params,
            consumers: Vec::new(),
            partial_totals: PartialTotals::default(),
        };
        let (channels, final_replies) = Default::default();
        Self { context, channels, final_replies, peer, is_paused: false }
    }

    /// Handles frames until one is for the connection itself, is incomplete, must wait, or
    /// needs a call, which is returned.
    pub fn process_channel_frames(
        &mut self,
        input: &mut &[u8],
        output: &mut Output,
    ) -> Result<Option<Call>> {
        self.is_paused = false;
        let mut rest = *input;
        while let Some(frame) = Frame::parse_next(&mut rest, self.context.params.frame_max)?
            .filter(|frame| frame.channel != 0)
        {
            let result = match self.channels.get_mut(&frame.channel) {
                Some(Some(channel)) => {
                    channel.on_frame(&mut self.context, frame, &mut rest, output)
                }
                Some(None) => self.on_frame_while_closing(frame, &mut output.bytes),
                None => self.open_channel(frame, &mut output.bytes),
            };
            match result {
                Ok(FrameResult::Done) => *input = rest,
                Ok(FrameResult::Wait) => {
                    self.is_paused = true;
                    break;
                }
                Ok(FrameResult::Call(method)) => {
                    let (method_id, len) = (frame.split_method()?.0, input.len() - rest.len());
                    let frame = CallFrame { channel: frame.channel, method_id, len };
                    return Ok(Some(self.prepare_call(frame, method, &mut output.bytes)));
                }
                Err(error) => {
                    *input = rest;
                    self.handle_error(frame.channel, error, output)?;
                }
            }
        }
        Ok(None)
    }

    fn prepare_call(
        &mut self,
        frame: CallFrame,
        method: Box<AMQPClass>,
        out: &mut Vec<u8>,
    ) -> Call {
        let request = match *method {
            class!(channel::Close(_)) => {
                Request::CloseChannel(self.release_channel(frame.channel, out))
            }
            _ => Request::Method(method),
        };
        Call { frame, request }
    }

    /// Closes the channel `number`, or returns `error` if that closes the connection.
    #[cold]
    fn handle_error(&mut self, number: u16, error: AmqpError, output: &mut Output) -> Result<()> {
        if !error.closes_only_channel() {
            return Err(error);
        }
        self.close_channel_with_error(number, &error, &mut output.bytes);
        Ok(())
    }

    pub fn flush(&mut self) {
        self.context.client.flush_incrementally();
    }

    /// Reserves memory for the partial messages and the incomplete frame in `input`, and pauses if
    /// there is none.
    #[inline]
    pub fn reserve_input(&mut self, input: &[u8]) -> Result<()> {
        self.is_paused =
            !self.context.reserve_input(Frame::peek_unannounced_size(input), input.len())?;
        Ok(())
    }

    pub fn get_partial_message_bytes(&self) -> usize {
        self.context.partial_totals.received_bytes
    }

    /// Whether any reply waits for a sync. The client is woken when one has been written.
    pub fn has_pending_replies(&self) -> bool {
        !self.final_replies.is_empty()
            || self.channels.values().flatten().any(|channel| !channel.pending_replies.is_empty())
    }

    /// Drops the session, and returns the replies that still wait for a sync.
    pub fn into_final_replies(mut self, out: &mut Vec<u8>) -> FinalReplies {
        self.flush_confirms(out);
        let channels = self.channels.values_mut().flatten();
        self.final_replies.extend(channels.flat_map(|channel| channel.pending_replies.drain(..)));
        self.final_replies
    }

    /// Closes all channels at the client's request. [Flush the confirms](Session::flush_confirms) first.
    pub async fn close(&mut self) {
        self.context.client.close().await;
    }

    pub fn update_secret(&mut self, secret: &[u8]) -> Result<()> {
        self.context.client.renew_token(secret).map_err(|error| {
            ReplyCode::NOT_ALLOWED.with_reason(format_args!("New secret was refused: {error}"))
        })
    }

    /// Writes confirms, deliveries and the methods for client events.
    pub fn send(&mut self, output: &mut Output) -> Result<()> {
        self.flush();
        self.write_confirms(&mut output.bytes);
        self.context.write_deliveries(output);
        while let Some(event) = self.context.client.next_event() {
            self.on_event(event, &mut output.bytes)?;
        }
        self.flush();
        if !self.final_replies.is_empty() {
            self.write_final_replies(&mut output.bytes);
        }
        Ok(())
    }

    /// Applies all publishes so far, and writes the confirms that are then ready.
    pub fn flush_confirms(&mut self, out: &mut Vec<u8>) {
        self.context.client.flush();
        self.write_confirms(out);
    }

    #[cold]
    fn write_final_replies(&mut self, out: &mut Vec<u8>) {
        self.final_replies
            .write_ready(out, |commit_token| self.context.client.is_done(commit_token));
        if self.is_paused && self.final_replies.is_empty() {
            self.peer.waker.wake_by_ref();
        }
    }

    fn on_event(&mut self, event: ClientEvent, out: &mut Vec<u8>) -> Result<()> {
        let params = self.context.params;
        match event {
            ClientEvent::Cancelled(subscription) => {
                let Some(Consumer { channel: number, tag }) =
                    self.context.consumers[subscription.index()].take()
                else {
                    return Ok(());
                };
                let Some(Some(channel)) = self.channels.get_mut(&number) else { return Ok(()) };
                channel.consumers.remove(&tag);
                if params.supports_cancel_notify {
                    let cancel = class!(basic::Cancel { consumer_tag: tag.into(), nowait: true });
                    channel.write_in_order(
                        &mut self.context.client,
                        cancel,
                        CommitToken::DONE,
                        out,
                    );
                }
            }
            ClientEvent::AckTimeout(id, error) | ClientEvent::Forbidden(id, error) => {
                let mut open_channels = self.channels.values().flatten();
                if let Some(number) =
                    open_channels.find(|channel| channel.id == id).map(|channel| channel.number)
                {
                    self.close_channel_with_error(number, &error.into(), out);
                }
            }
            // Bindings belong to the vhost, and outlive the permission that created them.
            ClientEvent::AccessChanged => {}
            ClientEvent::Blocked(_) | ClientEvent::Unblocked if !params.supports_blocked => {}
            ClientEvent::Blocked(reason) => {
                method::write_method(out, 0, &class!(connection::Blocked { reason: reason.into() }))
            }
            ClientEvent::Unblocked => {
                method::write_method(out, 0, &class!(connection::Unblocked {}))
            }
            ClientEvent::Closed(reason) => {
                return Err(ReplyCode::CONNECTION_FORCED.with_reason(reason));
            }
        }
        Ok(())
    }

    fn open_channel(&mut self, frame: Frame<'_>, out: &mut Vec<u8>) -> Result<FrameResult> {
        let id = match frame.kind {
            FrameType::Method => frame.split_method()?.0,
            FrameType::Heartbeat => return Err(channel::build_heartbeat_error(frame.channel)),
            FrameType::Header | FrameType::Body => MethodId::NONE,
        };
        match id {
            MethodId::CHANNEL_OPEN => {}
            // Both sides closed the channel at once.
            MethodId::CHANNEL_CLOSE_OK => return Ok(FrameResult::Done),
            _ => {
                return Err(ReplyCode::CHANNEL_ERROR
                    .with_reason("expected 'channel.open'")
                    .with_method(id));
            }
        }
        let max = self.context.params.channel_max;
        if self.channels.len() >= max.into() {
            let reason = format_args!(
                "number of channels opened ({max}) has reached the negotiated channel_max ({max})"
            );
            return Err(ReplyCode::NOT_ALLOWED.with_reason(reason).with_method(id));
        }
        let channel = Channel::open(frame.channel, &mut self.context.client)
            .map_err(|error| error.with_method(id))?;
        self.channels.insert(frame.channel, Some(Box::new(channel)));
        method::write_method(out, frame.channel, &class!(channel::OpenOk {}));
        Ok(FrameResult::Done)
    }

    /// Ignores the frames that the client sent before it received the broker's `channel.close`.
    fn on_frame_while_closing(
        &mut self,
        frame: Frame<'_>,
        out: &mut Vec<u8>,
    ) -> Result<FrameResult> {
        match (frame.kind, frame.split_method()) {
            // Our `channel.close` may not have been written yet.
            (FrameType::Method, Ok((MethodId::CHANNEL_CLOSE | MethodId::CHANNEL_CLOSE_OK, _)))
                if !self.final_replies.is_empty() =>
            {
                return Ok(FrameResult::Wait);
            }
            (FrameType::Method, Ok((MethodId::CHANNEL_CLOSE_OK, _))) => {
                drop(self.channels.remove(&frame.channel))
            }
            (FrameType::Method, Ok((MethodId::CHANNEL_CLOSE, _))) => {
                method::write_method(out, frame.channel, &class!(channel::CloseOk {}))
            }
            _ => {}
        }
        Ok(FrameResult::Done)
    }

    fn close_channel_with_error(&mut self, number: u16, error: &AmqpError, out: &mut Vec<u8>) {
        tracing::info!(peer = %self.peer.address, "closing an AMQP channel: {:?}", error.text());
        self.release_channel(number, out);
        let (reply_code, reply_text, MethodId(class_id, method_id)) =
            (error.code(), error.text().into(), error.method());
        let close = class!(channel::Close { reply_code, reply_text, class_id, method_id });
        self.final_replies.write_in_order(out, number, close);
    }

    /// Releases a channel's resources and marks it as closing.
    fn release_channel(&mut self, number: u16, out: &mut Vec<u8>) -> Cancellation {
        self.flush_confirms(out);
        let Some(Some(channel)) = self.channels.insert(number, None) else {
            return Cancellation::NONE;
        };
        channel
            .consumers
            .values()
            .for_each(|subscription| self.context.consumers[subscription.index()] = None);
        if let Some(incoming) = channel.incoming {
            incoming.release(&mut self.context);
        }
        self.final_replies.extend(channel.pending_replies);
        self.context.client.close_channel(channel.id)
    }
}

//! An open channel: frame dispatch, replies that wait for a sync, and the confirm and transaction
//! modes.

use std::collections::VecDeque;

use amq_protocol::protocol::AMQPClass;
use foldhash::HashMap;
use trivium_broker::adapter::{ChannelQuota, Output, Transaction};
use trivium_broker::{ChannelId, ChannelSettings, Client, CommitToken, SubscriptionId};

use super::partial_message::PartialMessage;
use super::publish::ConfirmToken;
use super::{SessionContext, call};
use crate::error::{AmqpError, ReplyCode, Result};
use crate::final_replies::PendingReply;
use crate::frame::{Frame, FrameType, MethodId};
use crate::method::{self, class};

/// A channel is paused when this many replies are pending, which limits a client that pipelines
/// methods.
const PENDING_REPLIES_MAX: usize = 1024;

pub(super) struct Channel {
    pub number: u16,
    pub id: ChannelId,
    pub mode: ChannelMode,
    /// A published message whose frames have not all arrived.
    pub incoming: Option<Box<PartialMessage>>,
    pub consumers: HashMap<String, SubscriptionId>,
    /// The prefetch count for consumers created from now on.
    pub prefetch: u16,
    /// The last declared queue, which an empty queue name refers to.
    pub last_queue: Option<Box<str>>,
    /// Replies that wait for a sync, or are queued behind one that does.
    pub pending_replies: VecDeque<PendingReply>,
    _quota: ChannelQuota,
}

pub(super) enum ChannelMode {
    Plain,
    /// Holds the sequence number of the latest publish.
    Confirm(u64),
    Transaction(Transaction),
}

/// The result of handling a frame.
pub(super) enum FrameResult {
    Done,
    /// The frame stays unconsumed until the connection is woken.
    Wait,
    /// The frame has a method for a [call](super::call).
    Call(Box<AMQPClass>),
}

impl Channel {
    pub fn open(number: u16, client: &mut Client) -> Result<Self> {
        let channel = Self {
            _quota: client.user().add_channel()?,
            number,
            id: client.open_channel(),
            mode: ChannelMode::Plain,
            incoming: None,
            consumers: HashMap::default(),
            prefetch: 0,
            last_queue: None,
            pending_replies: VecDeque::new(),
        };
        channel.report_settings(client);
        Ok(channel)
    }

    /// Reports the channel's prefetch count and mode to the broker, for operators.
    pub fn report_settings(&self, client: &mut Client) {
        let settings = ChannelSettings {
            number: self.number,
            prefetch: self.prefetch,
            is_confirming: matches!(self.mode, ChannelMode::Confirm(_)),
            is_transactional: matches!(self.mode, ChannelMode::Transaction(_)),
        };
        client.describe_channel(self.id, settings);
    }

    /// Handles `frame`. A publish may also consume its content frames from `remaining_input`.
    #[inline]
    pub fn on_frame(
        &mut self,
        context: &mut SessionContext,
        frame: Frame<'_>,
        remaining_input: &mut &[u8],
        output: &mut Output,
    ) -> Result<FrameResult> {
        if frame.kind == FrameType::Heartbeat {
            return Err(build_heartbeat_error(frame.channel));
        }
        if frame.kind != FrameType::Method || self.incoming.is_some() {
            return self.on_content(context, frame, remaining_input.len(), output);
        }
        let (id, arguments) = frame.split_method()?;
        let result = match id {
            MethodId::PUBLISH => self.on_publish(context, arguments, remaining_input, output),
            MethodId::ACK | MethodId::NACK | MethodId::REJECT => {
                self.on_settlement(context, id, arguments)
            }
            _ if !context.client.may_continue() => Ok(FrameResult::Wait),
            _ => self.on_method(context, frame, output),
        };
        result.map_err(|error| error.with_method(id))
    }

    #[inline(never)]
    fn on_method(
        &mut self,
        context: &mut SessionContext,
        frame: Frame<'_>,
        output: &mut Output,
    ) -> Result<FrameResult> {
        let method = method::parse_method(frame)?;
        // The replies to these methods are ordered relative to deliveries, so they cannot be
        // deferred.
        let is_ordered_with_deliveries =
            matches!(method, AMQPClass::Basic(_) | class!(channel::Close(_)));
        if self.pending_replies.len()
            >= if is_ordered_with_deliveries { 1 } else { PENDING_REPLIES_MAX }
        {
            return Ok(FrameResult::Wait);
        }
        let reply = match method {
            // One read full of these methods could otherwise grow the output without limit.
            class!(basic::Get(_)) if output.is_full() => return Ok(FrameResult::Wait),
            method if call::may_wait(&method) => return Ok(FrameResult::Call(Box::new(method))),
            AMQPClass::Basic(method) => self.on_basic(context, method, frame)?,
            other => self.on_control(context, other)?,
        };
        if let Some(reply) = reply {
            self.write_in_order(&mut context.client, reply, CommitToken::DONE, &mut output.bytes);
        }
        Ok(FrameResult::Done)
    }

    /// Writes `method` once `commit_token` is done and the channel's earlier replies are written.
    pub fn write_in_order(
        &mut self,
        client: &mut Client,
        method: AMQPClass,
        commit_token: CommitToken,
        out: &mut Vec<u8>,
    ) {
        if self.pending_replies.is_empty() && client.is_done(commit_token) {
            return method::write_method(out, self.number, &method);
        }
        self.pending_replies.push_back(PendingReply { commit_token, channel: self.number, method });
        client.confirm_after(commit_token, self.id, ConfirmToken::for_pending_reply(self.number).0);
    }

    /// Handles the methods that change only the channel's own state.
    fn on_control(
        &mut self,
        context: &mut SessionContext,
        method: AMQPClass,
    ) -> Result<Option<AMQPClass>> {
        let reject = |reason| Err(ReplyCode::PRECONDITION_FAILED.with_reason(reason));
        Ok(Some(match (method, &self.mode) {
            (class!(confirm::Select(_)), ChannelMode::Transaction(_)) => {
                return reject("cannot switch from tx to confirm mode");
            }
            (class!(tx::Select(_)), ChannelMode::Confirm(_)) => {
                return reject("cannot switch from confirm to tx mode");
            }
            (class!(confirm::Select(select)), _) => {
                self.set_mode(ChannelMode::Confirm(0), &mut context.client);
                return Ok((!select.nowait).then_some(class!(confirm::SelectOk {})));
            }
            (class!(tx::Select(_)), _) => {
                self.set_mode(
                    ChannelMode::Transaction(Transaction::default()),
                    &mut context.client,
                );
                class!(tx::SelectOk {})
            }
            (class!(tx::Rollback(_)), _) => {
                context.client.roll_back(self.id, self.take_transaction()?);
                class!(tx::RollbackOk {})
            }
            (class!(channel::Flow(flow)), _) if flow.active => {
                class!(channel::FlowOk { active: true })
            }
            (class!(channel::Flow(_)), _) => {
                return Err(ReplyCode::NOT_IMPLEMENTED.with_reason("active=false"));
            }
            (class!(access::Request(_)), _) => class!(access::RequestOk {}),
            (class!(channel::Open(_)), _) => {
                return Err(ReplyCode::CHANNEL_ERROR.with_reason("second 'channel.open' seen"));
            }
            _ => return Err(build_invalid_method_error()),
        }))
    }

    fn set_mode(&mut self, mode: ChannelMode, client: &mut Client) {
        if let ChannelMode::Plain = self.mode {
            self.mode = mode;
            self.report_settings(client);
        }
    }

    pub fn take_transaction(&mut self) -> Result<Transaction> {
        match &mut self.mode {
            ChannelMode::Transaction(transaction) => Ok(std::mem::take(transaction)),
            _ => Err(ReplyCode::PRECONDITION_FAILED.with_reason("channel is not transactional")),
        }
    }

    /// Returns `name`, or the last declared queue if `name` is empty.
    pub fn resolve_queue_name<'a>(&'a self, name: &'a str) -> Result<&'a str> {
        let name = if name.is_empty() { self.last_queue.as_deref() } else { Some(name) };
        name.ok_or_else(|| ReplyCode::NOT_FOUND.with_reason("no previously declared queue"))
    }
}

pub(super) fn build_heartbeat_error(channel: u16) -> AmqpError {
    ReplyCode::UNEXPECTED_FRAME
        .with_reason(format_args!("heartbeat frame on channel {channel}, expected channel 0"))
}

pub(super) fn build_invalid_method_error() -> AmqpError {
    ReplyCode::COMMAND_INVALID.with_reason("a client cannot send this method on a channel")
}

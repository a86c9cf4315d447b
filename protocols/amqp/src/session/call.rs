//! The methods that may wait for the cluster. The session moves into a future, which executes one and
//! returns its reply. The reply is written afterwards, so the future needs no output buffer.

use amq_protocol::protocol::AMQPClass;
use trivium_broker::adapter::{Cancellation, CommitResult, Output};
use trivium_broker::{CommitToken, Delivery, GetResponse};

use super::Session;
use super::channel::{Channel, FrameResult, build_invalid_method_error};
use super::consume::clamp_count;
use crate::error::{ReplyCode, Result};
use crate::frame::MethodId;
use crate::message::{self, ContentMethod};
use crate::method::{self, class};

/// A method whose frame is the next in the input, and stays there until the call has finished.
pub(crate) struct Call {
    pub(super) frame: CallFrame,
    pub(super) request: Request,
}

#[derive(Clone, Copy)]
pub(super) struct CallFrame {
    pub channel: u16,
    pub method_id: MethodId,
    pub len: usize,
}

pub(super) enum Request {
    Method(Box<AMQPClass>),
    /// The channel has been released on this node.
    CloseChannel(Cancellation),
}

pub(super) enum Reply {
    /// A method, or `None` with `nowait`, and the commit token that it waits for.
    Method(Option<AMQPClass>, CommitToken),
    Get(GetResponse),
    Commit(CommitResult),
    ChannelClosed,
}

pub(crate) struct FinishedCall {
    frame: CallFrame,
    reply: Result<Reply>,
}

impl Session {
    pub async fn execute_call(&mut self, Call { frame, request }: Call) -> FinishedCall {
        let reply = match request {
            Request::Method(method) => self.execute_method(frame.channel, &method).await,
            Request::CloseChannel(cancellation) => {
                cancellation.wait().await;
                Ok(Reply::ChannelClosed)
            }
        };
        FinishedCall { frame, reply }
    }

    /// Writes the call's reply or error, and advances `input` past its frame unless that must be
    /// repeated.
    pub fn finish_call(
        &mut self,
        FinishedCall { frame, reply }: FinishedCall,
        input: &mut &[u8],
        output: &mut Output,
    ) -> Result<()> {
        let result = reply.and_then(|reply| self.write_reply(frame.channel, reply, output));
        self.is_paused = matches!(result, Ok(FrameResult::Wait));
        if !self.is_paused {
            *input = &input[frame.len..];
        }
        result.map(drop).or_else(|error| {
            self.handle_error(frame.channel, error.with_method(frame.method_id), output)
        })
    }

    async fn execute_method(&mut self, number: u16, method: &AMQPClass) -> Result<Reply> {
        let (channel, context) = (get_channel(&mut self.channels, number), &mut self.context);
        let (reply, commit_token) = match method {
            AMQPClass::Exchange(method) => channel.on_exchange(&mut context.client, method).await?,
            AMQPClass::Queue(method) => channel.on_queue(&mut context.client, method).await?,
            class!(basic::Consume(consume)) => {
                (channel.consume(context, consume).await?, CommitToken::DONE)
            }
            class!(basic::Cancel(cancel)) => {
                (channel.cancel(context, cancel).await, CommitToken::DONE)
            }
            class!(basic::Get(get)) => return channel.get(context, get).await.map(Reply::Get),
            class!(tx::Commit(_)) => {
                let transaction = channel.take_transaction()?;
                return Ok(Reply::Commit(context.client.commit(channel.id, transaction).await));
            }
            _ => return Err(build_invalid_method_error()),
        };
        Ok(Reply::Method(reply, commit_token))
    }

    fn write_reply(
        &mut self,
        number: u16,
        reply: Reply,
        output: &mut Output,
    ) -> Result<FrameResult> {
        let frame_max = self.context.params.frame_max;
        let (reply, commit_token) = match reply {
            Reply::Method(reply, commit_token) => (reply, commit_token),
            Reply::Get(GetResponse::Loading) => return Ok(FrameResult::Wait),
            Reply::Get(GetResponse::Empty) => (Some(class!(basic::GetEmpty {})), CommitToken::DONE),
            Reply::Get(GetResponse::Message(delivery, remaining_count)) => {
                let Delivery { message, tag, redelivered, .. } = delivery;
                let message_count = clamp_count(remaining_count);
                let get_ok = ContentMethod::GetOk { tag, redelivered, message_count };
                message::write_message(output, number, frame_max, get_ok, &message);
                return Ok(FrameResult::Done);
            }
            Reply::Commit(CommitResult { returned, accepted, commit_token }) => {
                for message in &returned {
                    message::write_message(
                        output,
                        number,
                        frame_max,
                        ContentMethod::Return,
                        message,
                    );
                }
                if !accepted {
                    return Err(ReplyCode::PRECONDITION_FAILED.with_reason("partial tx completion"));
                }
                (Some(class!(tx::CommitOk {})), commit_token)
            }
            Reply::ChannelClosed => {
                self.channels.remove(&number);
                method::write_method(&mut output.bytes, number, &class!(channel::CloseOk {}));
                return Ok(FrameResult::Done);
            }
        };
        if let Some(reply) = reply {
            let channel = get_channel(&mut self.channels, number);
            channel.write_in_order(
                &mut self.context.client,
                reply,
                commit_token,
                &mut output.bytes,
            );
        }
        Ok(FrameResult::Done)
    }
}

/// Whether `method` is executed as a [`Call`].
pub(super) fn may_wait(method: &AMQPClass) -> bool {
    matches!(
        method,
        AMQPClass::Exchange(_)
            | AMQPClass::Queue(_)
            | class!(basic::Consume(_))
            | class!(basic::Cancel(_))
            | class!(basic::Get(_))
            | class!(tx::Commit(_))
            | class!(channel::Close(_))
    )
}

fn get_channel(channels: &mut super::Channels, number: u16) -> &mut Channel {
    let channel = channels.get_mut(&number).and_then(Option::as_deref_mut);
    channel.expect("nothing closes a channel during its call")
}

//! Consumers, `basic.get`, and acknowledgements.

use amq_protocol::protocol::{AMQPClass, basic};
use trivium_broker::adapter::{Output, generate_unique_name};
use trivium_broker::{Ack, Delivery, GetResponse, Subscribe};

use super::SessionContext;
use super::channel::{Channel, ChannelMode, FrameResult, build_invalid_method_error};
use crate::error::{ReplyCode, Result};
use crate::frame::{Frame, MethodId};
use crate::message::{self, ContentMethod};
use crate::method::{self, class};

pub(super) struct Consumer {
    pub channel: u16,
    pub tag: String,
}

impl SessionContext {
    pub fn write_deliveries(&mut self, output: &mut Output) {
        while !output.is_full()
            && let Some(Delivery { message, subscription, tag, redelivered, .. }) =
                self.client.next_delivery()
        {
            let consumer = self.consumers[subscription.index()]
                .as_ref()
                .expect("a cancelled subscription gets no deliveries");
            let content_method =
                ContentMethod::Deliver { consumer_tag: &consumer.tag, tag, redelivered };
            message::write_message(
                output,
                consumer.channel,
                self.params.frame_max,
                content_method,
                &message,
            );
        }
        self.client.finish_deliveries(output);
    }
}

impl Channel {
    #[inline]
    pub fn on_settlement(
        &mut self,
        context: &mut SessionContext,
        method: MethodId,
        arguments: &[u8],
    ) -> Result<FrameResult> {
        let (tags, outcome) = message::parse_settlement(method, arguments)?;
        match &mut self.mode {
            ChannelMode::Transaction(transaction) => {
                context.client.settle_in_transaction(transaction, self.id, tags, outcome)?
            }
            _ => context.client.settle(self.id, tags, outcome)?,
        }
        Ok(FrameResult::Done)
    }

    /// Handles a method that never waits, and returns its reply.
    pub fn on_basic(
        &mut self,
        context: &mut SessionContext,
        method: basic::AMQPMethod,
        frame: Frame<'_>,
    ) -> Result<Option<AMQPClass>> {
        use basic::AMQPMethod as Basic;
        match method {
            Basic::Qos(qos) => self.set_prefetch(context, &qos, frame).map(Some),
            // Some clients reply to the broker's `basic.cancel`.
            Basic::CancelOk(_) => Ok(None),
            Basic::Recover(basic::Recover { requeue }) => {
                self.recover(context, requeue).map(|()| Some(class!(basic::RecoverOk {})))
            }
            Basic::RecoverAsync(basic::RecoverAsync { requeue }) => {
                self.recover(context, requeue).map(|()| None)
            }
            _ => Err(build_invalid_method_error()),
        }
    }

    fn set_prefetch(
        &mut self,
        context: &mut SessionContext,
        qos: &basic::Qos,
        frame: Frame<'_>,
    ) -> Result<AMQPClass> {
        // `amq-protocol` discards the first argument, `prefetch_size`.
        if let Some(size @ 1..) =
            frame.split_method()?.1.first_chunk().map(|size| u32::from_be_bytes(*size))
        {
            return Err(
                ReplyCode::NOT_IMPLEMENTED.with_reason(format_args!("prefetch_size!=0 ({size})"))
            );
        }
        if qos.global {
            context.client.set_channel_prefetch(self.id, qos.prefetch_count.into());
        } else {
            self.prefetch = qos.prefetch_count;
            self.report_settings(&mut context.client);
        }
        Ok(class!(basic::QosOk {}))
    }

    pub async fn consume(
        &mut self,
        context: &mut SessionContext,
        consume: &basic::Consume,
    ) -> Result<Option<AMQPClass>> {
        let tag = match consume.consumer_tag.as_str() {
            "" => generate_unique_name("amq.ctag-"),
            tag if self.consumers.contains_key(tag) => {
                return Err(ReplyCode::NOT_ALLOWED
                    .with_reason(format_args!("attempt to reuse consumer tag '{tag}'")));
            }
            tag => tag.to_owned(),
        };
        let arguments = method::convert_table(&consume.arguments)?;
        let options = Subscribe {
            tag: &tag,
            ack: get_ack_mode(consume.no_ack),
            prefetch: self.prefetch.into(),
            exclusive: consume.exclusive,
            arguments: arguments.as_table(),
        };
        let subscription = context
            .client
            .subscribe(self.id, self.resolve_queue_name(consume.queue.as_str())?, options)
            .await?;
        if context.consumers.len() <= subscription.index() {
            context.consumers.resize_with(subscription.index() + 1, || None);
        }
        context.consumers[subscription.index()] =
            Some(Consumer { channel: self.number, tag: tag.clone() });
        self.consumers.insert(tag.clone(), subscription);
        Ok((!consume.nowait).then(|| class!(basic::ConsumeOk { consumer_tag: tag.into() })))
    }

    pub async fn cancel(
        &mut self,
        context: &mut SessionContext,
        cancel: &basic::Cancel,
    ) -> Option<AMQPClass> {
        if let Some(subscription) = self.consumers.remove(cancel.consumer_tag.as_str()) {
            context.consumers[subscription.index()] = None;
            context.client.unsubscribe(subscription).wait().await;
        }
        (!cancel.nowait)
            .then(|| class!(basic::CancelOk { consumer_tag: cancel.consumer_tag.clone() }))
    }

    pub async fn get(
        &mut self,
        context: &mut SessionContext,
        get: &basic::Get,
    ) -> Result<GetResponse> {
        let queue = self.resolve_queue_name(get.queue.as_str())?;
        Ok(context.client.get(self.id, queue, get_ack_mode(get.no_ack)).await?)
    }

    fn recover(&self, context: &mut SessionContext, requeue: bool) -> Result<()> {
        if !requeue {
            return Err(ReplyCode::NOT_IMPLEMENTED.with_reason("requeue=false"));
        }
        context.client.recover(self.id);
        Ok(())
    }
}

fn get_ack_mode(no_ack: bool) -> Ack {
    if no_ack { Ack::Auto } else { Ack::Manual }
}

/// Converts a message count to `u32`, saturating.
pub(super) fn clamp_count(messages: u64) -> u32 {
    messages.try_into().unwrap_or(u32::MAX)
}

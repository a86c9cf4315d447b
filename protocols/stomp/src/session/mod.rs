//! An authenticated client: converts its frames to broker calls, and the broker's deliveries and
//! confirms to frames.

mod queues;
mod receipts;
mod send;
mod settle;
mod subscribe;
mod subscription;
mod transaction;

use std::collections::VecDeque;

use foldhash::HashMap;
use trivium_broker::adapter::{ClientEvent, IncompleteInput, Output};
use trivium_broker::{ChannelId, Client};

use self::receipts::ReceiptId;
use self::send::MissingQueue;
use self::subscription::Subscriptions;
use crate::error::{Result, error};
use crate::frame::{Decoder, Frame, Version, to_text};
use crate::properties::MessageBuffers;

pub struct Session {
    client: Client,
    /// STOMP has no channels, so a session uses one broker channel.
    channel: ChannelId,
    version: Version,
    name: Box<str>,
    subscriptions: Subscriptions,
    transactions: HashMap<Box<[u8]>, transaction::OpenTransaction>,
    /// The receipt id for each pending confirm, in order; `None` if the confirm is to be ignored.
    receipts: VecDeque<Option<ReceiptId>>,
}

/// The result of handling a frame.
#[derive(Clone, Copy)]
pub enum FrameResult {
    Done,
    /// The frame had no effect, and must be passed again when the connection is woken.
    Wait,
    /// The frame needs [`Session::execute_call`], which may wait for the cluster.
    Call(Call),
}

/// The part of a frame's handling that may wait for the cluster.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Call {
    /// A SEND, for which a queue must be declared first.
    Send(MissingQueue),
    Subscribe,
    Unsubscribe,
    Commit,
    Disconnect,
}

impl Session {
    pub fn new(mut client: Client, version: Version, name: String) -> Self {
        Self {
            channel: client.open_channel(),
            client,
            version,
            name: name.into(),
            subscriptions: Subscriptions::default(),
            transactions: HashMap::default(),
            receipts: VecDeque::new(),
        }
    }

    pub fn version(&self) -> Version {
        self.version
    }

    #[inline]
    pub fn handle_frame(
        &mut self,
        frame: &Frame<'_>,
        buffers: &mut MessageBuffers,
    ) -> Result<FrameResult> {
        let result = match frame.command {
            b"SEND" if !self.client.may_publish() => return Ok(FrameResult::Wait),
            b"SEND" => match self.on_send(frame, buffers, true)? {
                None => Ok(()),
                Some(missing_queue) => return Ok(FrameResult::Call(Call::Send(missing_queue))),
            },
            b"ACK" => self.on_ack(frame),
            b"NACK" => self.on_nack(frame),
            _ if !self.client.may_continue() => return Ok(FrameResult::Wait),
            b"SUBSCRIBE" => return Ok(FrameResult::Call(Call::Subscribe)),
            b"UNSUBSCRIBE" => return Ok(FrameResult::Call(Call::Unsubscribe)),
            b"BEGIN" => self.on_begin(frame),
            b"COMMIT" => return Ok(FrameResult::Call(Call::Commit)),
            b"ABORT" => self.on_abort(frame),
            b"DISCONNECT" => return Ok(FrameResult::Call(Call::Disconnect)),
            b"CONNECT" | b"STOMP" => Err(error!("Illegal command", "You are logged in already\n")),
            other => {
                Err(error!("Bad command", "Could not interpret command \"{}\"\n", to_text(other)))
            }
        };
        self.client.release_input();
        result.map(|()| FrameResult::Done)
    }

    /// Executes `call` for its frame, which is the whole of `frame_bytes`.
    pub async fn execute_call(&mut self, call: Call, frame_bytes: &[u8]) -> Result<()> {
        let mut frame = Frame::default();
        Decoder::new(self.version, frame_bytes.len()).decode_next(frame_bytes, &mut frame)?;
        let result = match call {
            Call::Send(missing_queue) => self.declare_and_send(&frame, missing_queue).await,
            Call::Subscribe => self.on_subscribe(&frame).await,
            Call::Unsubscribe => self.on_unsubscribe(&frame).await,
            Call::Commit => self.on_commit(&frame).await,
            Call::Disconnect => {
                self.queue_receipt_after_flush(&frame);
                self.client.delete_exclusive_queues().await;
                Ok(())
            }
        };
        self.client.release_input();
        result.map_err(|error| error.with_header("receipt-id", frame.receipt()))
    }

    /// Reserves `total_bytes` for the incomplete frame in `input`. Returns whether it may be read.
    #[inline]
    pub fn reserve_input(&mut self, input: &[u8], total_bytes: usize) -> Result<bool> {
        let (received_bytes, is_new_publish) = (input.len(), input.starts_with(b"SEND"));
        Ok(self.client.reserve_input(IncompleteInput {
            received_bytes,
            total_bytes,
            is_new_publish,
        })?)
    }

    pub fn flush(&mut self) {
        self.client.flush_incrementally();
    }

    /// Flushes without yielding, for a connection that is closing.
    pub fn finish_flush(&mut self) {
        self.client.flush();
    }

    /// Writes receipts and deliveries, and handles client events. Receipts go first, so that a
    /// SUBSCRIBE's receipt precedes the queue's existing messages.
    pub fn write_output(&mut self, output: &mut Output) -> Result<()> {
        self.write_receipts(output)?;
        while !output.is_full()
            && let Some(delivery) = self.client.next_delivery()
        {
            if let Some(subscription) = self.subscriptions.get_mut(delivery.subscription) {
                subscription.write_message(&delivery, self.version, output);
            }
        }
        self.client.finish_deliveries(output);
        self.flush();
        self.handle_events()
    }

    fn handle_events(&mut self) -> Result<()> {
        while let Some(event) = self.client.next_event() {
            match event {
                ClientEvent::Cancelled(id) => {
                    let detail = "The subscription's queue has been deleted\n";
                    let id_header = self
                        .subscriptions
                        .get(id)
                        .and_then(|subscription| subscription.id_header());
                    let error = error!("Server cancelled subscription", "{detail}");
                    return Err(error.with_header("subscription", id_header));
                }
                ClientEvent::AckTimeout(_, error) | ClientEvent::Forbidden(_, error) => {
                    return Err(error.into());
                }
                ClientEvent::AccessChanged => self.check_bindings()?,
                ClientEvent::Closed(reason) => {
                    return Err(error!("connection_forced", "{reason}\n"));
                }
                ClientEvent::Blocked(_) | ClientEvent::Unblocked => {}
            }
        }
        Ok(())
    }
}

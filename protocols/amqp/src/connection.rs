//! The state machine of a connection: protocol header, handshake, session and close.

use std::task::Poll;
use std::time::Duration;

use trivium_broker::Broker;
use trivium_broker::adapter::{
    Adapter, Begun, CloseReason, Heartbeats, Operation, Output, Peer, Phase,
};

use crate::error::{AmqpError, ReplyCode, Result};
use crate::final_replies::FinalReplies;
use crate::frame::{self, Frame, FrameType, MethodId};
use crate::handshake::{Handshake, NegotiatedParams};
use crate::method::{self, class};
use crate::session::{FinishedCall, Session};

const PROTOCOL_HEADER: &[u8; 8] = b"AMQP\x00\x00\x09\x01";

/// The protocol header of AMQP 0-9, which some 0-9-1 clients send.
const AMQP_0_9_HEADER: &[u8; 8] = b"AMQP\x01\x01\x00\x09";

pub(crate) struct Connection {
    broker: Broker,
    peer: Peer,
    params: NegotiatedParams,
    state: ConnectionState,
    /// The unsent replies of a session that was closed by an error.
    final_replies: FinalReplies,
}

enum ConnectionState {
    Header,
    Handshake(Handshake),
    Open(Box<Session>),
    /// The session is in an operation that waits for the cluster.
    Waiting(Box<Operation<Completion>>),
    /// The broker has sent `connection.close`, and ignores everything except the client's reply.
    Closing,
    /// The broker has sent `connection.close-ok`. Some clients report an error if the socket closes
    /// before they have handled that method, so the client closes the socket.
    Lingering,
    Closed,
}

/// The result of an operation, which returns the session.
enum Completion {
    Call(Box<Session>, FinishedCall),
    /// The session has been closed at the client's request.
    Close(Box<Session>),
}

impl Connection {
    pub fn new(broker: Broker, peer: Peer) -> Self {
        let (params, final_replies) = Default::default();
        Self { broker, peer, params, state: ConnectionState::Header, final_replies }
    }

    /// Handles frames until one is incomplete or must wait.
    fn process_frames(&mut self, input: &mut &[u8], output: &mut Output) -> Result<()> {
        loop {
            match &mut self.state {
                ConnectionState::Header => {
                    let Some(header) = input.split_off(..PROTOCOL_HEADER.len()) else {
                        return Ok(());
                    };
                    self.handle_protocol_header(header, &mut output.bytes);
                    continue;
                }
                ConnectionState::Open(session) => {
                    if let Some(call) = session.process_channel_frames(input, output)? {
                        let mut session = self.take_session();
                        let execute = async move {
                            let finished_call = session.execute_call(call).await;
                            Completion::Call(session, finished_call)
                        };
                        self.begin_operation(execute, input, output)?;
                        if !self.phase().is_paused() {
                            continue;
                        }
                    }
                }
                ConnectionState::Waiting(operation) => {
                    if let Poll::Ready(completion) = operation.poll_with(&self.peer.waker) {
                        self.finish_operation(completion, input, output)?;
                        continue;
                    }
                }
                ConnectionState::Closed => {
                    *input = &[];
                    return Ok(());
                }
                ConnectionState::Handshake(handshake) => handshake
                    .poll_login(&self.peer, &mut output.bytes)
                    .map_err(|error| error.with_method(MethodId::CONNECTION_START_OK))?,
                ConnectionState::Closing | ConnectionState::Lingering => {}
            }
            if self.phase().is_paused() {
                return Ok(());
            }
            let mut rest = *input;
            let Some(frame) = Frame::parse_next(&mut rest, self.params.frame_max)? else {
                return match &mut self.state {
                    ConnectionState::Open(session) => session.reserve_input(input),
                    _ => Ok(()),
                };
            };
            if self.pause_before_close(frame) {
                return Ok(());
            }
            *input = rest;
            self.on_frame(frame, input, output)?;
        }
    }

    /// Moves the session out of a connection that is open.
    fn take_session(&mut self) -> Box<Session> {
        match std::mem::replace(&mut self.state, ConnectionState::Closed) {
            ConnectionState::Open(session) => session,
            _ => unreachable!("only an open connection begins an operation"),
        }
    }

    fn begin_operation(
        &mut self,
        future: impl Future<Output = Completion> + Send + 'static,
        input: &mut &[u8],
        output: &mut Output,
    ) -> Result<()> {
        match self.broker.begin_operation(&self.peer.waker, future) {
            Begun::Ready(completion) => self.finish_operation(completion, input, output)?,
            Begun::Pending(operation) => self.state = ConnectionState::Waiting(operation),
        }
        Ok(())
    }

    fn finish_operation(
        &mut self,
        completion: Completion,
        input: &mut &[u8],
        output: &mut Output,
    ) -> Result<()> {
        match completion {
            Completion::Call(mut session, finished_call) => {
                let result = session.finish_call(finished_call, input, output);
                self.state = ConnectionState::Open(session);
                result
            }
            Completion::Close(session) => {
                self.state = ConnectionState::Open(session);
                self.confirm_close(&mut output.bytes);
                Ok(())
            }
        }
    }

    fn confirm_close(&mut self, out: &mut Vec<u8>) {
        self.end_session(ConnectionState::Lingering, out);
        self.final_replies.write_in_order(out, 0, class!(connection::CloseOk {}));
    }

    /// Pauses the session if `frame` is a `connection.close` whose reply would overtake others.
    fn pause_before_close(&mut self, frame: Frame<'_>) -> bool {
        let ConnectionState::Open(session) = &mut self.state else { return false };
        session.is_paused = frame.kind == FrameType::Method
            && matches!(frame.split_method(), Ok((MethodId::CONNECTION_CLOSE, _)))
            && session.has_pending_replies();
        session.is_paused
    }

    fn handle_protocol_header(&mut self, header: &[u8], out: &mut Vec<u8>) {
        if header == PROTOCOL_HEADER || header == AMQP_0_9_HEADER {
            self.state =
                ConnectionState::Handshake(Handshake::begin(&self.broker, &self.peer, out));
        } else {
            tracing::warn!(peer = %self.peer.address, "not AMQP 0-9-1: the client began with {}", header.escape_ascii());
            out.extend_from_slice(PROTOCOL_HEADER);
            self.state = ConnectionState::Closed;
        }
    }

    /// Handles a frame that does not belong to an open channel. `input` follows it.
    fn on_frame(&mut self, frame: Frame<'_>, input: &mut &[u8], output: &mut Output) -> Result<()> {
        let out = &mut output.bytes;
        let id = match (frame.kind, frame.channel) {
            (FrameType::Heartbeat, 0) => return Ok(()),
            (FrameType::Method, 0) => frame.split_method()?.0,
            _ if matches!(self.state, ConnectionState::Closing | ConnectionState::Lingering) => {
                return Ok(());
            }
            (_, 0) => {
                return Err(ReplyCode::UNEXPECTED_FRAME.with_reason("content frame on channel 0"));
            }
            (_, channel) => {
                return Err(ReplyCode::CHANNEL_ERROR.with_reason(format_args!(
                    "frame on channel {channel}, but the connection is not open yet"
                )));
            }
        };
        match (&mut self.state, id) {
            // Repeating the method must not grow `final_replies`.
            (ConnectionState::Lingering, _) if !self.final_replies.is_empty() => Ok(()),
            (ConnectionState::Open(_), MethodId::CONNECTION_CLOSE) => {
                let mut session = self.take_session();
                session.flush_confirms(out);
                let close = async move {
                    session.close().await;
                    Completion::Close(session)
                };
                self.begin_operation(close, input, output)
            }
            (_, MethodId::CONNECTION_CLOSE) => {
                self.confirm_close(out);
                Ok(())
            }
            (
                ConnectionState::Closing | ConnectionState::Lingering,
                MethodId::CONNECTION_CLOSE_OK,
            ) => {
                self.state = ConnectionState::Closed;
                Ok(())
            }
            (ConnectionState::Closing | ConnectionState::Lingering, _) => Ok(()),
            _ => self.on_method(frame, out).map_err(|error| error.with_method(id)),
        }
    }

    fn on_method(&mut self, frame: Frame<'_>, out: &mut Vec<u8>) -> Result<()> {
        if let ConnectionState::Handshake(handshake) = &mut self.state {
            let (params, peer) = (&mut self.params, &self.peer);
            if let Some(client) = handshake.advance(frame, params, &self.broker, peer, out)? {
                self.state =
                    ConnectionState::Open(Box::new(Session::new(client, *params, peer.clone())));
            }
            return Ok(());
        }
        let (method_id, _) = frame.split_method()?;
        match (&mut self.state, method::parse_method(frame)?) {
            (ConnectionState::Open(session), class!(connection::UpdateSecret(update))) => {
                session.update_secret(update.new_secret.as_bytes())?;
                method::write_method(out, 0, &class!(connection::UpdateSecretOk {}))
            }
            (_, amq_protocol::protocol::AMQPClass::Connection(_)) => {
                return Err(ReplyCode::COMMAND_INVALID.with_reason(format_args!(
                    "unexpected method {method_id} on an open connection"
                )));
            }
            _ => {
                return Err(ReplyCode::CHANNEL_ERROR
                    .with_reason(format_args!("unexpected method {method_id} on channel 0")));
            }
        }
        Ok(())
    }

    fn close_with_error(&mut self, error: &AmqpError, out: &mut Vec<u8>) {
        let is_login_error = error.code() == ReplyCode::ACCESS_REFUSED.0;
        if matches!(self.state, ConnectionState::Closing | ConnectionState::Lingering)
            || (is_login_error && !self.params.supports_auth_failure_close)
        {
            self.state = ConnectionState::Closed;
            return;
        }
        if !is_login_error && error.code() != ReplyCode::CONNECTION_FORCED.0 {
            tracing::warn!(peer = %self.peer.address, "closing an AMQP connection: {:?}", error.text());
        }
        // After a framing error, `connection.close-ok` could not be located in the input.
        self.end_session(
            if error.code() == ReplyCode::FRAME_ERROR.0 {
                ConnectionState::Closed
            } else {
                ConnectionState::Closing
            },
            out,
        );
        let (reply_code, reply_text, MethodId(class_id, method_id)) =
            (error.code(), error.text().into(), error.method());
        let close = class!(connection::Close { reply_code, reply_text, class_id, method_id });
        self.final_replies.write_in_order(out, 0, close);
        self.write_final_replies(out);
    }

    #[cold]
    fn write_final_replies(&mut self, out: &mut Vec<u8>) {
        self.final_replies.write_ready(out, |commit_token| {
            let is_done = self.broker.is_done(commit_token);
            if !is_done {
                self.broker.wake_when_done(commit_token, &self.peer.waker);
            }
            is_done
        });
    }

    /// Drops the session, so that its resources are released before the client receives the close.
    fn end_session(&mut self, next_state: ConnectionState, out: &mut Vec<u8>) {
        if let ConnectionState::Open(session) = std::mem::replace(&mut self.state, next_state) {
            self.final_replies = session.into_final_replies(out);
        }
    }
}

impl Adapter for Connection {
    fn receive(&mut self, input: &[u8], output: &mut Output) -> usize {
        let mut rest = input;
        if let Err(error) = self.process_frames(&mut rest, output) {
            self.close_with_error(&error, &mut output.bytes);
            // The remaining input may contain the client's own `connection.close`.
            if let Err(error) = self.process_frames(&mut rest, output) {
                self.close_with_error(&error, &mut output.bytes);
            }
        }
        if let ConnectionState::Open(session) = &mut self.state {
            session.flush();
        }
        input.len() - rest.len()
    }

    fn send(&mut self, output: &mut Output) {
        let ConnectionState::Open(session) = &mut self.state else {
            return self.write_final_replies(&mut output.bytes);
        };
        if let Err(error) = session.send(output) {
            self.close_with_error(&error, &mut output.bytes);
        }
    }

    fn phase(&self) -> Phase {
        match &self.state {
            ConnectionState::Handshake(Handshake::Login(..)) => Phase::LoggingIn,
            ConnectionState::Header | ConnectionState::Handshake(_) => Phase::Opening,
            ConnectionState::Open(session) if session.is_paused => Phase::Paused,
            ConnectionState::Waiting(_) => Phase::AwaitingOperation,
            ConnectionState::Open(_) => Phase::Open,
            ConnectionState::Lingering if self.final_replies.is_empty() => Phase::Lingering,
            ConnectionState::Closed if self.final_replies.is_empty() => Phase::Closed,
            ConnectionState::Closing | ConnectionState::Lingering | ConnectionState::Closed => {
                Phase::Closing
            }
        }
    }

    /// The connection times out half an interval after the client has missed two heartbeats.
    fn heartbeats(&self) -> Heartbeats {
        let interval = Some(Duration::from_secs(self.params.heartbeat_seconds.into()))
            .filter(|interval| !interval.is_zero());
        Heartbeats {
            send_interval: interval.map(|interval| interval / 2),
            receive_timeout: interval.map(|interval| interval * 5 / 2),
        }
    }

    fn write_heartbeat(&mut self, output: &mut Output) {
        frame::write_frame(&mut output.bytes, FrameType::Heartbeat, 0, []);
    }

    fn get_buffered_input_bytes(&self) -> usize {
        let ConnectionState::Open(session) = &self.state else { return 0 };
        session.get_partial_message_bytes()
    }

    fn close(&mut self, reason: CloseReason, output: &mut Output) {
        match (reason, &self.state) {
            (CloseReason::HeartbeatTimeout, _) | (_, ConnectionState::Header) => {
                self.state = ConnectionState::Closed
            }
            (CloseReason::Shutdown, _) => {
                let error = ReplyCode::CONNECTION_FORCED
                    .with_reason("broker forced connection closure with reason 'shutdown'");
                self.close_with_error(&error, &mut output.bytes);
            }
        }
    }
}

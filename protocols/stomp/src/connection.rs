//! The state machine of a connection, from its first byte to its last frame.

use std::task::Poll;

use trivium_broker::adapter::{
    Adapter, Begun, CloseReason, Heartbeats, Operation, Output, Peer, Phase,
};

use crate::Stomp;
use crate::connect::{LoginAttempts, connect};
use crate::error::{Error, Result, error};
use crate::frame::{Decoder, Frame, Version, count_padding};
use crate::properties::MessageBuffers;
use crate::session::{Call, FrameResult, Session};

pub struct Connection {
    stomp: Stomp,
    peer: Peer,
    decoder: Decoder,
    heartbeats: Heartbeats,
    phase: Phase,
    /// Present while authentication is pending.
    login: Option<Box<LoginAttempts>>,
    /// Present from login until the connection is closed, except while `operation` has it.
    session: Option<Box<Session>>,
    /// Present while a call waits for the cluster.
    operation: Option<Box<Operation<FinishedCall>>>,
    /// The error that closes the connection. It is written after the receipts of earlier frames.
    error: Option<Error>,
}

struct FinishedCall {
    session: Box<Session>,
    call: Call,
    result: Result<()>,
}

impl Connection {
    pub fn new(stomp: Stomp, peer: Peer) -> Self {
        Self {
            stomp,
            peer,
            decoder: Decoder::BEFORE_LOGIN,
            heartbeats: Heartbeats::default(),
            phase: Phase::Opening,
            login: None,
            session: None,
            operation: None,
            error: None,
        }
    }

    #[inline]
    fn handle_frame(
        &mut self,
        frame: &Frame<'_>,
        buffers: &mut MessageBuffers,
        output: &mut Output,
    ) -> Result<FrameResult> {
        if let Some(session) = &mut self.session {
            return session.handle_frame(frame, buffers);
        }
        let connected = connect(&self.stomp, &self.peer, &mut self.login, frame, output)?;
        let Some((session, heartbeats)) = connected else { return Ok(FrameResult::Wait) };
        let body_bytes_max = self.stomp.broker.settings().max_message_bytes;
        self.decoder = Decoder::new(session.version(), body_bytes_max);
        (self.login, self.session) = (None, Some(Box::new(session)));
        (self.heartbeats, self.phase) = (heartbeats, Phase::Open);
        Ok(FrameResult::Done)
    }

    fn begin_call(&mut self, call: Call, frame_bytes: &[u8]) {
        let Some(mut session) = self.session.take() else { return };
        let frame_bytes = frame_bytes.to_vec();
        let execute = async move {
            let result = session.execute_call(call, &frame_bytes).await;
            FinishedCall { session, call, result }
        };
        match self.stomp.broker.begin_operation(&self.peer.waker, execute) {
            Begun::Ready(finished_call) => self.finish_call(finished_call),
            Begun::Pending(operation) => {
                (self.operation, self.phase) = (Some(operation), Phase::AwaitingOperation)
            }
        }
    }

    #[cold]
    fn poll_operation(&mut self) {
        let Some(mut operation) = self.operation.take() else { return };
        match operation.poll_with(&self.peer.waker) {
            Poll::Ready(finished_call) => self.finish_call(finished_call),
            Poll::Pending => self.operation = Some(operation),
        }
    }

    fn finish_call(&mut self, FinishedCall { session, call, result }: FinishedCall) {
        self.session = Some(session);
        match result {
            _ if self.is_closing() => {}
            Ok(()) if call == Call::Disconnect => self.phase = Phase::Closing,
            Ok(()) => {}
            Err(error) => self.close_with_error(error),
        }
    }

    /// Returns whether the rest of the incomplete frame in `input` may be read.
    fn reserve_input(&mut self, input: &[u8]) -> Result<bool> {
        let total_bytes = self.decoder.estimate_frame_len(input.len());
        self.session.as_mut().map_or(Ok(true), |session| session.reserve_input(input, total_bytes))
    }

    fn is_closing(&self) -> bool {
        matches!(self.phase, Phase::Closing | Phase::Closed)
    }

    fn close_with_error(&mut self, error: Error) {
        // A failed login is already logged, without the parts that may be secret.
        if self.login.is_none() {
            tracing::info!(peer = %self.peer.address, "closing a STOMP connection: {error}");
        }
        (self.phase, self.error) = (Phase::Closing, Some(error));
    }

    /// Drops the session before writing the last frame, so a client that has read that frame finds
    /// its messages requeued and its exclusive queues deleted.
    fn finish_closing(&mut self, output: &mut Output) {
        let version = self.session.as_ref().map_or(Version::V1_0, |session| session.version());
        if let Some(session) = &mut self.session {
            session.finish_flush();
            match session.write_receipts(output) {
                Ok(()) if session.has_pending_receipts() => return,
                Ok(()) => {}
                Err(error) => self.close_with_error(error),
            }
        }
        (self.phase, self.session) = (Phase::Closed, None);
        if let Some(error) = self.error.take() {
            error.write(version, output);
        }
    }
}

impl Adapter for Connection {
    fn receive(&mut self, input: &[u8], output: &mut Output) -> usize {
        if self.operation.is_some() {
            self.poll_operation();
        }
        self.phase = match self.phase {
            Phase::LoggingIn => Phase::Opening,
            Phase::Paused | Phase::AwaitingOperation if self.operation.is_none() => Phase::Open,
            other => other,
        };
        let (mut frame, mut buffers) = (Frame::default(), MessageBuffers::default());
        let mut rest = input;
        while matches!(self.phase, Phase::Opening | Phase::Open) {
            rest = &rest[count_padding(rest)..];
            if rest.is_empty() {
                break;
            }
            let result = match self.decoder.decode_next(rest, &mut frame) {
                Ok(Some(len)) => self
                    .handle_frame(&frame, &mut buffers, output)
                    .map(|frame_result| (frame_result, len)),
                Ok(None) => match self.reserve_input(rest) {
                    Ok(true) => break,
                    result => result.map(|_| (FrameResult::Wait, 0)),
                },
                Err(error) => Err(error),
            };
            match result {
                Ok((FrameResult::Done, len)) => rest = &rest[len..],
                Ok((FrameResult::Wait, _)) if self.session.is_none() => {
                    self.phase = Phase::LoggingIn
                }
                Ok((FrameResult::Wait, _)) => self.phase = Phase::Paused,
                Ok((FrameResult::Call(call), len)) => {
                    self.begin_call(call, &rest[..len]);
                    rest = &rest[len..];
                }
                Err(error) => {
                    self.close_with_error(error.with_header("receipt-id", frame.receipt()))
                }
            }
        }
        if let Some(session) = &mut self.session {
            session.flush();
        }
        if self.is_closing() { input.len() } else { input.len() - rest.len() }
    }

    fn send(&mut self, output: &mut Output) {
        if !self.is_closing()
            && let Some(session) = &mut self.session
            && let Err(error) = session.write_output(output)
        {
            self.close_with_error(error);
        }
        if self.phase == Phase::Closing {
            self.poll_operation();
            if self.operation.is_none() {
                self.finish_closing(output);
            }
        }
    }

    fn phase(&self) -> Phase {
        self.phase
    }

    fn heartbeats(&self) -> Heartbeats {
        self.heartbeats
    }

    fn write_heartbeat(&mut self, output: &mut Output) {
        output.bytes.push(b'\n');
    }

    fn close(&mut self, reason: CloseReason, output: &mut Output) {
        if !self.is_closing() {
            self.close_with_error(match reason {
                CloseReason::Shutdown => {
                    error!("connection_forced", "The broker is shutting down\n")
                }
                CloseReason::HeartbeatTimeout => {
                    error!("Missed heart-beats", "The client has been silent\n")
                }
            });
        }
        self.send(output);
    }
}

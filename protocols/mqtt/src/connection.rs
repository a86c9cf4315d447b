//! The state machine of one connection, from CONNECT to close.

use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::Duration;

use trivium_broker::CommitToken;
use trivium_broker::adapter::{
    Adapter, Begun, CloseReason, Heartbeats, Operation, Output, Peer, Phase,
};

use crate::handler::{HandlerOutcome, PacketHandler};
use crate::handshake::{self, PendingConnect, ValidConnect};
use crate::limits::CONNECT_BYTES_MAX;
use crate::operations::{self, CloseCause, Completion, HandlerResult};
use crate::pending_output::PendingOutput;
use crate::registry::{Attached, Registry, SessionHandle};
use crate::wire::write::PacketCodec;
use crate::wire::{DisconnectReason, Frame, MqttError, ReasonCode, Version, kind};

const TAKEN_OVER: MqttError =
    MqttError::new(ReasonCode::SESSION_TAKEN_OVER, "another connection has this client id");

pub struct Connection {
    registry: Arc<Registry>,
    waker: Waker,
    /// Present until the CONNECT is accepted. After that, logs identify the client by its id.
    pending_connect: Option<Box<PendingConnect>>,
    /// Present from the CONNACK until the connection begins to close.
    session_handle: Option<SessionHandle>,
    /// Present while the connection waits for the cluster or for its session's lock. It is then paused
    /// or closing.
    operation: Option<Box<Operation<Completion>>>,
    pending_output: PendingOutput,
    codec: PacketCodec,
    keep_alive_s: u16,
    phase: Phase,
}

/// Whether to run another handler for the same read or write.
#[derive(Clone, Copy, PartialEq, Eq)]
enum NextStep {
    Repeat,
    Return,
}

impl Connection {
    pub fn new(registry: Arc<Registry>, peer: Peer) -> Self {
        let (codec, pending_output) = (PacketCodec::new(Version::V3_1_1), PendingOutput::default());
        let (waker, pending_connect) =
            (peer.waker.clone(), Some(Box::new(PendingConnect { peer, login: None })));
        Self {
            registry,
            waker,
            pending_connect,
            session_handle: None,
            operation: None,
            pending_output,
            codec,
            keep_alive_s: 0,
            phase: Phase::Opening,
        }
    }

    /// Handles the CONNECT at the start of `input` if it is complete, and returns the number of
    /// bytes consumed.
    fn process_connect(&mut self, input: &[u8], output: &mut Output) -> Result<usize, MqttError> {
        if input.first().is_some_and(|&first_byte| first_byte & kind::TYPE_MASK != kind::CONNECT) {
            return Err(MqttError::protocol("the first packet is not CONNECT"));
        }
        let Some(frame) = Frame::parse(input, CONNECT_BYTES_MAX)? else { return Ok(0) };
        let Some(pending_connect) = &mut self.pending_connect else { return Ok(0) };
        let result =
            handshake::handle_connect(&self.registry, pending_connect, frame, &mut self.codec);
        let Poll::Ready(connect) = result? else {
            self.phase = Phase::LoggingIn;
            return Ok(0);
        };
        let ValidConnect { request, attachment, keep_alive_s, connack_properties } = connect;
        let registry = self.registry.clone();
        self.keep_alive_s = keep_alive_s;
        let attach = async move {
            Completion::Attached(registry.attach(request, attachment).await, connack_properties)
        };
        self.begin_operation(attach, output);
        Ok(frame.len)
    }

    fn accept(&mut self, attached: Attached, connack_properties: &[u8], output: &mut Output) {
        let start = output.len();
        self.codec.write_connack(&mut output.bytes, attached.is_resumed, connack_properties);
        for id in attached.released_ids {
            self.codec.write_ack(&mut output.bytes, kind::PUBREL, id, ReasonCode::SUCCESS);
        }
        self.defer_output(output, start, attached.commit_token);
        (self.session_handle, self.pending_connect) = (Some(attached.session_handle), None);
        self.phase = Phase::Open;
    }

    /// Runs `handle` with the session locked, and defers its output until the resulting commit token is
    /// done. `handle` is also told whether that deferred output is at its limit.
    #[inline]
    fn run_handler(
        &mut self,
        output: &mut Output,
        handle: impl FnOnce(&mut PacketHandler<'_>, bool) -> Result<HandlerOutcome, MqttError>,
    ) -> NextStep {
        let Some(session_handle) =
            self.session_handle.as_ref().filter(|_| self.operation.is_none())
        else {
            return NextStep::Return;
        };
        let Some(mut entry) = session_handle.entry.try_lock_arc() else {
            return self.begin_operation(operations::wait_for_lock(session_handle.clone()), output);
        };
        if !entry.is_evicted() {
            self.pending_output.write_ready(output, &self.registry.broker);
        }
        let Some((session, attachment)) = entry.get_attached(session_handle) else {
            drop(entry);
            self.begin_close(Some(TAKEN_OVER.into()), output);
            return NextStep::Return;
        };
        let (start, is_output_full) = (output.len(), self.pending_output.is_full(output));
        let mut handler =
            PacketHandler::new(&self.registry, session, attachment, self.codec, output);
        let outcome = handle(&mut handler, is_output_full);
        let (commit_token, continuation) = handler.finish();
        let result = HandlerResult { outcome, commit_token };
        let Some(continuation) = continuation else {
            drop(entry);
            return self.apply_handler_result(result, start, output);
        };
        let (registry, version, handler_output) =
            (self.registry.clone(), self.codec.version, output.split_off(start));
        let run = operations::continue_handler(
            registry,
            entry,
            continuation,
            version,
            (result, handler_output),
        );
        self.begin_operation(run, output)
    }

    /// `start` is where the handler's output begins in `output`.
    #[inline]
    fn apply_handler_result(
        &mut self,
        HandlerResult { outcome, commit_token }: HandlerResult,
        start: usize,
        output: &mut Output,
    ) -> NextStep {
        self.defer_output(output, start, commit_token);
        match outcome {
            Ok(HandlerOutcome::Continue) => {}
            Ok(HandlerOutcome::Paused) => self.phase = Phase::Paused,
            Ok(HandlerOutcome::Interrupted) => return NextStep::Repeat,
            Ok(HandlerOutcome::Disconnected) => self.begin_close(None, output),
            Ok(HandlerOutcome::Closed(text)) => {
                let reason = ReasonCode::ADMINISTRATIVE_ACTION;
                self.begin_close(
                    Some(CloseCause { reason, text: text.into_string().into() }),
                    output,
                )
            }
            Err(error) => self.begin_close(Some(error.into()), output),
        }
        NextStep::Return
    }

    #[inline(never)]
    fn begin_operation(
        &mut self,
        future: impl Future<Output = Completion> + Send + 'static,
        output: &mut Output,
    ) -> NextStep {
        match self.registry.broker.begin_operation(&self.waker, future) {
            Begun::Ready(completion) => self.finish_operation(completion, output),
            Begun::Pending(operation) => {
                self.operation = Some(operation);
                if self.phase != Phase::Closing {
                    self.phase = Phase::AwaitingOperation;
                }
                NextStep::Return
            }
        }
    }

    #[inline]
    fn poll_operation(&mut self, output: &mut Output) {
        if let Some(operation) = &mut self.operation
            && let Poll::Ready(completion) = operation.poll_with(&self.waker)
        {
            self.operation = None;
            self.finish_operation(completion, output);
        }
    }

    fn finish_operation(&mut self, completion: Completion, output: &mut Output) -> NextStep {
        match completion {
            Completion::Attached(Ok(attached), properties) => {
                self.accept(attached, &properties, output)
            }
            Completion::Attached(Err(error), _) => {
                self.begin_close(Some(MqttError::from(error).into()), output)
            }
            Completion::Unlocked => return NextStep::Repeat,
            Completion::Handled(result, handler_output) => {
                let start = output.len();
                output.append(handler_output);
                return self.apply_handler_result(result, start, output);
            }
            Completion::Detached { cause, client_name, is_evicted } => {
                // After an eviction the pending output, possibly the CONNACK, may be invalid, and no
                // packet may precede it.
                if is_evicted && !self.pending_output.is_empty() {
                    self.pending_output = PendingOutput::default();
                } else if let Some(cause) = cause {
                    let client_id = client_name.as_ref().map(|name| name.client_id());
                    self.write_close_cause(&cause, client_id, output);
                }
            }
        }
        NextStep::Return
    }

    #[inline]
    fn defer_output(&mut self, output: &mut Output, start: usize, commit_token: CommitToken) {
        self.pending_output.defer(output, start, commit_token, &self.registry.broker, &self.waker);
    }

    /// Detaches from the session, and sends `cause`, if any, to the client after all pending output.
    #[cold]
    fn begin_close(&mut self, cause: Option<CloseCause>, output: &mut Output) {
        self.phase = Phase::Closing;
        let detach = self.detach(cause);
        self.begin_operation(detach, output);
    }

    fn detach(&mut self, cause: Option<CloseCause>) -> impl Future<Output = Completion> + use<> {
        let (operation, session_handle) = (self.operation.take(), self.session_handle.take());
        operations::detach(self.registry.clone(), operation, session_handle, cause)
    }

    fn write_close_cause(
        &mut self,
        cause: &CloseCause,
        client_id: Option<&str>,
        output: &mut Output,
    ) {
        let peer = self.pending_connect.as_ref().map(|pending| pending.peer.address);
        if cause.reason != ReasonCode::SERVER_SHUTTING_DOWN {
            let (peer, text) = (peer.map(tracing::field::display), cause.text.escape_debug());
            tracing::info!(peer, client_id, "closing an MQTT connection: {text}");
        }
        let (start, error) =
            (output.len(), DisconnectReason { reason: cause.reason, text: &cause.text });
        match peer {
            None => self.codec.write_disconnect(&mut output.bytes, error),
            Some(_) => self.codec.write_rejection(&mut output.bytes, error),
        }
        self.defer_output(output, start, CommitToken::DONE);
    }
}

impl Adapter for Connection {
    fn receive(&mut self, input: &[u8], output: &mut Output) -> usize {
        let mut rest = input;
        self.poll_operation(output);
        if matches!(self.phase, Phase::Opening | Phase::LoggingIn) {
            match self.process_connect(input, output) {
                Ok(len) => rest = &input[len..],
                Err(error) => self.begin_close(Some(error.into()), output),
            }
        }
        if self.session_handle.is_some() && self.operation.is_none() {
            self.phase = Phase::Open;
        }
        let mut handle = |handler: &mut PacketHandler<'_>, is_output_full| {
            if is_output_full { Ok(HandlerOutcome::Paused) } else { handler.receive(&mut rest) }
        };
        while self.run_handler(output, &mut handle) == NextStep::Repeat {}
        if self.phase == Phase::Closing { input.len() } else { input.len() - rest.len() }
    }

    fn send(&mut self, output: &mut Output) {
        let handle =
            |handler: &mut PacketHandler<'_>, is_output_full: bool| handler.send(!is_output_full);
        while self.run_handler(output, handle) == NextStep::Repeat {}
        if self.phase == Phase::Closing {
            self.poll_operation(output);
            if self.operation.is_none() {
                self.pending_output.write_ready(output, &self.registry.broker);
            }
        }
    }

    fn phase(&self) -> Phase {
        if self.phase == Phase::Closing
            && self.operation.is_none()
            && self.pending_output.is_empty()
        {
            Phase::Closed
        } else {
            self.phase
        }
    }

    /// The connection times out after 1.5 times the keep-alive interval.
    fn heartbeats(&self) -> Heartbeats {
        let timeout = Duration::from_millis(u64::from(self.keep_alive_s) * 1500);
        Heartbeats {
            send_interval: None,
            receive_timeout: (self.keep_alive_s > 0).then_some(timeout),
        }
    }

    /// In MQTT only the client pings, so the driver calls this only for a blocked connection, whose
    /// PINGREQ it cannot read.
    fn write_heartbeat(&mut self, output: &mut Output) {
        let is_paused = self.phase == Phase::Paused && self.session_handle.is_some();
        if is_paused && self.keep_alive_s > 0 && self.pending_output.is_empty() {
            output.bytes.extend_from_slice(&[kind::PINGRESP, 0]);
        }
    }

    fn close(&mut self, reason: CloseReason, output: &mut Output) {
        let error = match reason {
            CloseReason::Shutdown => {
                MqttError::new(ReasonCode::SERVER_SHUTTING_DOWN, "the broker is stopping")
            }
            CloseReason::HeartbeatTimeout => {
                MqttError::new(ReasonCode::KEEP_ALIVE_TIMEOUT, "keep-alive timeout")
            }
        };
        self.begin_close(self.session_handle.is_some().then_some(error.into()), output);
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        if self.session_handle.is_some() || self.operation.is_some() {
            let detach = self.detach(None);
            drop(self.registry.broker.begin_operation(Waker::noop(), detach));
        }
    }
}

//! WebSocket, as an [`Adapter`] that wraps another. So it runs under the same driver and timeouts
//! as other connections, and owns no buffer while it is idle.
//!
//! Tungstenite parses the handshake and the frame headers. Its stream type is not used, because
//! that keeps two buffers per connection at their peak size.

#[cfg(test)]
mod fuzz;
mod handshake;
mod reader;
mod writer;

use trivium_broker::adapter::{Adapter, CloseReason, Heartbeats, Output, Peer, Phase};
use tungstenite::protocol::frame::coding::{CloseCode, Control};

use self::handshake::{Handshake, Outcome};
use self::reader::Reader;
use super::buffer_pool;

/// The paths and subprotocols that a listener accepts, and how it frames its output.
pub struct Endpoint {
    /// `None` accepts every path.
    pub paths: Option<&'static [&'static str]>,
    /// The first of these that a client offers is echoed. A client need not offer any.
    pub subprotocols: &'static [&'static str],
    pub framing: MessageFraming,
}

/// How a protocol's output is split into WebSocket messages. Its input may be split anywhere.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum MessageFraming {
    /// Each [frame](Output::end_frame) is a message: text, or binary if it is not UTF-8.
    OnePerFrame,
    /// All output that is ready at once is one binary message. A received text message closes the
    /// connection.
    BinaryChunks,
}

pub struct WebSocket<A, F> {
    endpoint: &'static Endpoint,
    state: State<A, F>,
}

enum State<A, F> {
    Upgrading(Handshake, Peer, F),
    Open(A, Reader),
    Closed,
}

impl<A: Adapter, F: FnOnce(Peer) -> A> WebSocket<A, F> {
    /// `accept` creates the inner adapter, once the handshake has provided the peer's origin.
    pub fn new(endpoint: &'static Endpoint, peer: Peer, accept: F) -> Self {
        Self { endpoint, state: State::Upgrading(Handshake::default(), peer, accept) }
    }

    /// Handles the upgrade request. Returns its length once it has been responded to, and otherwise
    /// 0.
    fn upgrade(&mut self, input: &[u8], output: &mut Output) -> usize {
        let State::Upgrading(handshake, ..) = &mut self.state else { return 0 };
        let Some(outcome) = handshake.respond(self.endpoint, input, &mut output.bytes) else {
            return 0;
        };
        match (std::mem::replace(&mut self.state, State::Closed), outcome) {
            (
                State::Upgrading(_, peer, accept),
                Outcome::Upgraded { len, origin, is_forwarded },
            ) => {
                let reader = Reader::new(self.endpoint.framing);
                self.state = State::Open(
                    accept(Peer { origin, is_forwarded, is_web: true, ..peer }),
                    reader,
                );
                len
            }
            _ => input.len(),
        }
    }

    /// Runs `action` on the inner adapter, frames its output as messages, and sends a close frame
    /// if it has closed.
    fn with_inner(
        &mut self,
        output: &mut Output,
        action: impl FnOnce(&mut A, &mut Reader, &mut Output),
    ) {
        let State::Open(inner, reader) = &mut self.state else { return };
        writer::frame_output(self.endpoint.framing, output, |output| action(inner, reader, output));
        if inner.phase() == Phase::Closed {
            self.send_close(CloseCode::Normal, output);
        }
    }

    fn send_close(&mut self, code: CloseCode, output: &mut Output) {
        if let State::Open(..) = std::mem::replace(&mut self.state, State::Closed) {
            writer::write_control_frame(
                Control::Close,
                &u16::from(code).to_be_bytes(),
                &mut output.bytes,
            );
        }
    }
}

impl<A: Adapter, F: FnOnce(Peer) -> A + Send> Adapter for WebSocket<A, F> {
    fn receive(&mut self, input: &[u8], output: &mut Output) -> usize {
        let mut rest = &input[self.upgrade(input, output)..];
        if let State::Open(_, reader) = &mut self.state {
            buffer_pool::acquire(&mut reader.payload);
            let close_code = reader.read(&mut rest, &mut output.bytes);
            self.with_inner(output, |inner, reader, output| {
                let consumed = inner.receive(&reader.payload, output);
                reader.payload.drain(..consumed);
                buffer_pool::release(&mut reader.payload);
            });
            // While paused, leave the closing frame in the input, so that the data before it is
            // processed first.
            if let Some(code) = close_code.filter(|_| !self.phase().is_paused()) {
                self.send(output);
                self.send_close(code, output);
            }
        }
        if self.phase() == Phase::Closed { input.len() } else { input.len() - rest.len() }
    }

    fn send(&mut self, output: &mut Output) {
        self.with_inner(output, |inner, _, output| inner.send(output));
    }

    fn phase(&self) -> Phase {
        match &self.state {
            State::Upgrading(..) => Phase::Opening,
            State::Open(inner, _) => inner.phase(),
            State::Closed => Phase::Closed,
        }
    }

    fn heartbeats(&self) -> Heartbeats {
        match &self.state {
            State::Open(inner, _) => inner.heartbeats(),
            State::Upgrading(..) | State::Closed => Heartbeats::default(),
        }
    }

    fn write_heartbeat(&mut self, output: &mut Output) {
        self.with_inner(output, |inner, _, output| inner.write_heartbeat(output));
    }

    /// A browser responds to a ping even for a hidden tab, whose timers it throttles.
    fn write_ping(&mut self, output: &mut Output) {
        writer::write_control_frame(Control::Ping, b"", &mut output.bytes);
    }

    fn get_buffered_input_bytes(&self) -> usize {
        let State::Open(inner, reader) = &self.state else { return 0 };
        reader.payload.len() + inner.get_buffered_input_bytes()
    }

    fn for_each_input_buffer(&mut self, callback: &mut dyn FnMut(&mut Vec<u8>)) {
        if let State::Open(_, reader) = &mut self.state {
            callback(&mut reader.payload);
        }
    }

    fn close(&mut self, reason: CloseReason, output: &mut Output) {
        if let State::Upgrading(..) = self.state {
            self.state = State::Closed;
        }
        self.with_inner(output, |inner, _, output| inner.close(reason, output));
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::task::Waker;

    use trivium_broker::store::disk::SimulatedDisk;
    use trivium_broker::{Broker, Settings};
    use trivium_stomp::Stomp;

    use super::*;

    const ENDPOINT: Endpoint =
        Endpoint { paths: None, subprotocols: &[], framing: MessageFraming::OnePerFrame };

    const REQUEST: &[u8] = b"GET / HTTP/1.1\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\
        Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n";

    #[test]
    fn close_frame_waits_for_paused_frame() {
        let disk = SimulatedDisk::new(0);
        let settings = Settings { disk_free_limit_bytes: Some(1 << 20), ..Settings::default() };
        let broker = Broker::open(Arc::new(disk.clone()), settings).unwrap();
        let (peer, stomp) =
            (Peer::in_process(Waker::noop().clone()), Stomp::new(broker.clone(), &[]));
        let mut socket = WebSocket::new(&ENDPOINT, peer, |peer| stomp.accept(peer));
        let mut output = Output::default();
        for end in 0..REQUEST.len() {
            assert_eq!(socket.receive(&REQUEST[..end], &mut output), 0);
        }

        disk.set_free_bytes(1 << 10);
        broker.poll_disk_alarm();
        let frames = b"CONNECT\n\n\0SEND\ndestination:q\nreceipt:r\n\n\0";
        let (header, close) =
            ([0x81, 0x80 | frames.len() as u8, 0, 0, 0, 0], [0x88, 0x80, 0, 0, 0, 0]);
        let input = [REQUEST, &header, frames, &close].concat();
        assert_eq!(socket.receive(&input, &mut output), input.len() - close.len());
        assert_eq!(socket.phase(), Phase::Paused);

        disk.set_free_bytes(1 << 30);
        broker.poll_disk_alarm();
        assert_eq!(socket.receive(&close, &mut output), close.len());
        assert!(output.bytes.ends_with(b"RECEIPT\nreceipt-id:r\n\n\0\n\x88\x02\x03\xe8"));
    }
}

//! Fuzzes handshakes and frames, split at any offset and optionally mutated, and checks the output
//! with tungstenite's parser.

use std::io::Cursor;
use std::task::Waker;

use trivium_mutate::{Rng, fuzz, mutate, one_in, pick, split_randomly};
use tungstenite::protocol::frame::coding::{Data, OpCode};
use tungstenite::protocol::frame::{Frame, FrameHeader};

use super::*;

const ENDPOINT: Endpoint = Endpoint {
    paths: Some(&["/ws"]),
    subprotocols: &["a", "b"],
    framing: MessageFraming::OnePerFrame,
};

const REQUEST: &[u8] = b"GET /ws?x HTTP/1.1\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\
    Origin: http://localhost\r\nSec-WebSocket-Protocol: c, b\r\nSec-WebSocket-Version: 13\r\n\
    Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n";

/// An adapter that echoes its input.
struct Echo;

impl Adapter for Echo {
    fn receive(&mut self, input: &[u8], output: &mut Output) -> usize {
        output.bytes.extend_from_slice(input);
        input.len()
    }

    fn send(&mut self, _: &mut Output) {}

    fn phase(&self) -> Phase {
        Phase::Open
    }

    fn heartbeats(&self) -> Heartbeats {
        Heartbeats::default()
    }

    fn write_heartbeat(&mut self, _: &mut Output) {}

    fn close(&mut self, _: CloseReason, _: &mut Output) {}
}

/// Returns valid frames, and the data that they carry.
fn generate_frames(random: &mut Rng) -> (Vec<u8>, Vec<u8>) {
    let (mut frames, mut data, mut is_final) = (Vec::new(), Vec::new(), true);
    for _ in 0..random.u8(1..8) {
        let long = if one_in(random, 20) { 65_536 } else { 127 };
        let mut payload = vec![0; pick(random, &[0, 1, 3, 5, 125, 126, long])];
        random.fill(&mut payload);
        let mut frame = if payload.len() <= 125 && one_in(random, 3) {
            pick(random, &[Frame::ping, Frame::pong])(payload)
        } else {
            let first = pick(random, &[Data::Text, Data::Binary]);
            let kind = if is_final { first } else { Data::Continue };
            is_final = random.bool();
            data.extend_from_slice(&payload);
            Frame::message(payload, OpCode::Data(kind), is_final)
        };
        frame.header_mut().mask = Some(random.u32(..).to_be_bytes());
        frame.format(&mut frames).unwrap();
    }
    (frames, data)
}

/// Returns the echoed data, and the connection's final phase.
fn run_echo(reads: Vec<&[u8]>) -> (Vec<u8>, Phase) {
    let mut socket = WebSocket::new(&ENDPOINT, Peer::in_process(Waker::noop().clone()), |_| Echo);
    let (mut input, mut output, mut data) = (Vec::new(), Output::default(), Vec::new());
    for read in reads {
        input.extend_from_slice(read);
        let consumed = socket.receive(&input, &mut output);
        input.drain(..consumed);
        assert!(
            socket.phase() == Phase::Opening || input.len() < 14 + 125,
            "the reader left payload bytes unconsumed"
        );
    }
    let head = memchr::memmem::find(&output.bytes, b"\r\n\r\n").map_or(0, |offset| offset + 4);
    let mut rest = Cursor::new(&output.bytes[head..]);
    while let Some((header, len)) = FrameHeader::parse(&mut rest).unwrap() {
        let payload = &rest.get_ref()[rest.position() as usize..][..len as usize];
        rest.set_position(rest.position() + len);
        if let OpCode::Data(kind) = header.opcode {
            assert_eq!(kind == Data::Text, str::from_utf8(payload).is_ok());
            data.extend_from_slice(payload);
        }
    }
    assert_eq!(rest.position() as usize, rest.get_ref().len());
    (data, socket.phase())
}

#[test]
fn garbled_websocket() {
    fuzz(1000, |random| {
        let (mut request, (mut frames, data)) = (REQUEST.to_vec(), generate_frames(random));
        let stream = [REQUEST, &frames].concat();
        assert_eq!(run_echo(split_randomly(random, &stream)), (data, Phase::Open));

        let target = if one_in(random, 4) { &mut request } else { &mut frames };
        mutate(random, target);
        let stream = [request, frames].concat();
        assert_eq!(run_echo(split_randomly(random, &stream)), run_echo(vec![&stream]));
    });
}

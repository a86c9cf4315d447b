//! TLS, as an [`Adapter`] that wraps another. So the driver's timeouts apply to the handshake, all
//! records of one poll leave in one write, and a plain connection has no overhead.

use std::io::{BufRead, Write};
use std::net::SocketAddr;
use std::sync::Arc;

use bytes::Buf;
use rustls::{ServerConfig, ServerConnection};
use trivium_broker::adapter::{Adapter, CloseReason, Heartbeats, Output, Peer, Phase};
use trivium_common::crypto::get_error_hint;

use super::client_hello::ClientHelloBuffer;
use super::{LoginFrom, Tls};
use crate::server::buffer_pool;

pub struct TlsLayer<A, F> {
    session: ServerConnection,
    state: State<A, F>,
    /// Decrypted input that the inner adapter has not consumed yet.
    plaintext: Vec<u8>,
    /// Output that is not encrypted yet: a large body, which is shared with other connections until
    /// the socket has room for it, and whatever follows that.
    unencrypted: Option<Box<Output>>,
    /// The client has sent `close_notify` or an invalid record.
    is_input_closed: bool,
    address: SocketAddr,
}

enum State<A, F> {
    Handshaking(Box<Handshake>, F),
    Open(A),
    Closed,
}

struct Handshake {
    peer: Peer,
    login_from: LoginFrom,
    config: Arc<ServerConfig>,
    /// `None` once the session has been given the ClientHello.
    hello: Option<ClientHelloBuffer>,
}

fn create_session(config: Arc<ServerConfig>) -> ServerConnection {
    let mut session = ServerConnection::new(config).expect("the record size is in range");
    // Records are drained as soon as they are produced, and the driver bounds the pending output.
    session.set_buffer_limit(None);
    session
}

impl<A: Adapter, F: FnOnce(Peer) -> A> TlsLayer<A, F> {
    /// `accept` creates the inner adapter, once the handshake has verified the peer's certificate.
    pub fn new(tls: &Tls, peer: Peer, accept: F) -> Self {
        let (address, config, login_from) = (peer.address, tls.get_config(), tls.config.login_from);
        let (session, hello) = (create_session(config.clone()), Some(Default::default()));
        let handshake = Box::new(Handshake { peer, login_from, config, hello });
        let state = State::Handshaking(handshake, accept);
        Self {
            session,
            state,
            plaintext: Vec::new(),
            unencrypted: None,
            is_input_closed: false,
            address,
        }
    }

    /// Decrypts `input`, but buffers it while the ClientHello is incomplete.
    fn handle_input(&mut self, input: &[u8]) -> anyhow::Result<()> {
        if let State::Handshaking(handshake, _) = &mut self.state
            && handshake.hello.is_some()
        {
            let Some(hello) = handshake.hello.take_if(|hello| hello.push(input)) else {
                return Ok(());
            };
            if let Some(config) = hello.limit_record_size(&handshake.config) {
                self.session = create_session(config);
            }
            return self.decrypt(&hello.input);
        }
        self.decrypt(input)
    }

    fn decrypt(&mut self, mut input: &[u8]) -> anyhow::Result<()> {
        while !input.is_empty() && !self.is_input_closed {
            self.session.read_tls(&mut input)?;
            let outcome = self.session.process_new_packets();
            let mut reader = self.session.reader();
            while let Ok(chunk @ [_, ..]) = reader.fill_buf() {
                let len = chunk.len();
                self.plaintext.extend_from_slice(chunk);
                reader.consume(len);
            }
            self.is_input_closed = outcome?.peer_has_closed();
        }
        Ok(())
    }

    fn open_after_handshake(&mut self) {
        if let State::Handshaking(..) = self.state
            && !self.session.is_handshaking()
            && let State::Handshaking(handshake, accept) =
                std::mem::replace(&mut self.state, State::Closed)
        {
            let Handshake { peer, login_from, .. } = *handshake;
            let certificate = self.session.peer_certificates().and_then(<[_]>::first);
            let certificate_name = certificate.and_then(|der| login_from.extract_name(der));
            self.state = State::Open(accept(Peer { is_tls: true, certificate_name, ..peer }));
        }
    }

    /// Runs `action` on the inner adapter, and replaces what it wrote with TLS records. It writes
    /// to the real `output`, so that it can see when that is full.
    fn with_inner(
        &mut self,
        output: &mut Output,
        action: impl FnOnce(&mut A, &mut Vec<u8>, &mut Output),
    ) {
        let mut reply_bytes = 0;
        if self.unencrypted.is_some() {
            self.write_records(output, 0);
        }
        if let State::Open(inner) = &mut self.state {
            let start = output.len();
            action(inner, &mut self.plaintext, output);
            if inner.phase() == Phase::Closed {
                self.state = State::Closed;
            }
            let buffer_start = output.len() - output.bytes.len();
            if let Some(unencrypted) = &mut self.unencrypted {
                reply_bytes = output.len() - start;
                unencrypted.append(output.split_off(start));
            } else if let Some(index) = start.checked_sub(buffer_start) {
                self.encrypt(&output.bytes[index..]);
                output.bytes.truncate(index);
            } else {
                self.unencrypted = Some(Box::new(output.split_off(start)));
            }
        }
        self.write_records(output, reply_bytes);
    }

    fn encrypt(&mut self, plaintext: &[u8]) {
        if self.session.writer().write_all(plaintext).is_err() {
            self.state = State::Closed;
        }
    }

    /// Encrypts until `output` is full, and at least `bytes_min`. As many bytes then leave
    /// `unencrypted` as replies have added, so the driver's limit on unread replies bounds both.
    fn write_records(&mut self, output: &mut Output, bytes_min: usize) {
        if let Some(mut unencrypted) = self.unencrypted.take() {
            let free_bytes = output.target_len.saturating_sub(output.len());
            let remaining_len = unencrypted.len().saturating_sub(free_bytes.max(bytes_min));
            while unencrypted.len() > remaining_len {
                let len = unencrypted.chunk().len().min(unencrypted.len() - remaining_len);
                self.encrypt(&unencrypted.chunk()[..len]);
                unencrypted.advance(len);
            }
            self.unencrypted = Some(unencrypted).filter(|unencrypted| !unencrypted.is_empty());
        }
        if matches!(self.state, State::Closed) && self.unencrypted.is_none() {
            self.session.send_close_notify();
        }
        while self.session.wants_write() {
            self.session.write_tls(&mut output.bytes).expect("writing to a Vec cannot fail");
        }
    }
}

impl<A: Adapter, F: FnOnce(Peer) -> A + Send> Adapter for TlsLayer<A, F> {
    fn receive(&mut self, input: &[u8], output: &mut Output) -> usize {
        buffer_pool::acquire(&mut self.plaintext);
        if let Err(error) = self.handle_input(input) {
            let hint = error.downcast_ref().map_or("", get_error_hint);
            tracing::warn!(peer = %self.address, "closing a TLS connection: {error}{hint}");
            self.is_input_closed = true;
        }
        self.open_after_handshake();
        self.with_inner(output, |inner, plaintext, output| {
            let consumed = inner.receive(plaintext, output);
            plaintext.drain(..consumed);
        });
        buffer_pool::release(&mut self.plaintext);
        input.len()
    }

    fn send(&mut self, output: &mut Output) {
        self.with_inner(output, |inner, _, output| inner.send(output));
        // As with a half-closed socket, paused frames and the final frame are still processed.
        if self.is_input_closed
            && matches!(self.phase(), Phase::Opening | Phase::Open | Phase::Lingering)
        {
            self.state = State::Closed;
            self.write_records(output, 0);
        }
    }

    fn phase(&self) -> Phase {
        match &self.state {
            State::Handshaking(..) => Phase::Opening,
            State::Open(inner) => inner.phase(),
            State::Closed if self.unencrypted.is_some() => Phase::Closing,
            State::Closed => Phase::Closed,
        }
    }

    fn heartbeats(&self) -> Heartbeats {
        match &self.state {
            State::Open(inner) => inner.heartbeats(),
            State::Handshaking(..) | State::Closed => Heartbeats::default(),
        }
    }

    fn write_heartbeat(&mut self, output: &mut Output) {
        self.with_inner(output, |inner, _, output| inner.write_heartbeat(output));
    }

    fn write_ping(&mut self, output: &mut Output) {
        self.with_inner(output, |inner, _, output| inner.write_ping(output));
    }

    fn get_buffered_input_bytes(&self) -> usize {
        let State::Open(inner) = &self.state else { return 0 };
        self.plaintext.len() + inner.get_buffered_input_bytes()
    }

    fn for_each_input_buffer(&mut self, callback: &mut dyn FnMut(&mut Vec<u8>)) {
        callback(&mut self.plaintext);
        if let State::Open(inner) = &mut self.state {
            inner.for_each_input_buffer(callback);
        }
    }

    fn close(&mut self, reason: CloseReason, output: &mut Output) {
        if let State::Handshaking(..) = self.state {
            self.state = State::Closed;
        }
        self.with_inner(output, |inner, _, output| inner.close(reason, output));
    }
}

#[cfg(test)]
mod tests {
    use std::task::Waker;

    use rustls::{ClientConfig, ClientConnection};
    use trivium_broker::store::disk::SimulatedDisk;
    use trivium_broker::{Broker, Settings};
    use trivium_stomp::Stomp;

    use super::*;
    use crate::TlsConfig;
    use trivium_common::crypto::{Pem, provider};

    /// Creates a server and a client that both present, and trust, one certificate for `localhost`.
    fn create_tls_pair() -> (Arc<Tls>, ClientConnection) {
        let generated = rcgen::generate_simple_self_signed(["localhost".into()]).unwrap();
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, generated.cert.pem() + &generated.signing_key.serialize_pem())
            .unwrap();
        let mut config = TlsConfig::new(file.path(), file.path());
        (config.ca, config.login_from) = (Some(file.path().into()), LoginFrom::SanDns);
        let pem = Pem::read("test", file.path()).unwrap();
        let client = ClientConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(pem.parse_root_certs().unwrap())
            .with_client_auth_cert(
                pem.parse_certificates().unwrap(),
                pem.parse_private_key().unwrap(),
            );
        let client = ClientConnection::new(client.unwrap().into(), "localhost".try_into().unwrap());
        (Tls::open(config).unwrap().0, client.unwrap())
    }

    /// Passes the client's output to the server a byte at a time, and the response to the client.
    fn exchange_records(client: &mut ClientConnection, server: &mut impl Adapter) {
        let (mut input, mut output) = (Vec::new(), Output::default());
        client.write_tls(&mut input).unwrap();
        input.chunks(1).for_each(|byte| assert_eq!(server.receive(byte, &mut output), 1));
        server.receive(&[], &mut output);
        server.send(&mut output);
        let mut response = &output.bytes[..];
        while !response.is_empty() {
            client.read_tls(&mut response).unwrap();
            client.process_new_packets().unwrap();
        }
    }

    #[test]
    fn adapter_gets_certificate_name_and_close_notify_waits_for_paused_frame() {
        let disk = SimulatedDisk::new(0);
        let settings = Settings { disk_free_limit_bytes: Some(1 << 20), ..Settings::default() };
        let broker = Broker::open(Arc::new(disk.clone()), settings).unwrap();
        let ((tls, mut client), stomp) = (create_tls_pair(), Stomp::new(broker.clone(), &[]));
        let mut server = TlsLayer::new(&tls, Peer::in_process(Waker::noop().clone()), |peer| {
            assert_eq!((peer.is_tls, peer.certificate_name.as_deref()), (true, Some("localhost")));
            stomp.accept(peer)
        });
        exchange_records(&mut client, &mut server);

        disk.set_free_bytes(1 << 10);
        broker.poll_disk_alarm();
        let frames =
            b"CONNECT\nlogin:guest\npasscode:guest\n\n\0SEND\ndestination:q\nreceipt:r\n\n\0";
        client.writer().write_all(frames).unwrap();
        client.send_close_notify();
        exchange_records(&mut client, &mut server);
        assert_eq!(server.phase(), Phase::Paused);

        disk.set_free_bytes(1 << 30);
        broker.poll_disk_alarm();
        exchange_records(&mut client, &mut server);
        let response = std::io::read_to_string(client.reader()).unwrap();
        assert!(response.ends_with("RECEIPT\nreceipt-id:r\n\n\0\n"), "{response}");
        assert_eq!(server.phase(), Phase::Closed);
    }
}

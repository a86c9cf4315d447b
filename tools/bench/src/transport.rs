//! The transport: a buffered byte stream, and the only code that touches a socket.
//!
//! A transport blocks during connection set-up and close, so that handshakes are sequential code,
//! and is a [`PolledTransport`] in between.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use mio::{Interest, Registry, Token};

use super::args::{BrokerArgs, MAX_BODY_BYTES};
use super::scenario::Protocol;
use super::tls;
use super::websocket::{self, FrameDecoder};

/// The initial read buffer size: enough for a handshake, and small enough for many idle
/// connections.
const INITIAL_READ_BYTES: usize = 4 << 10;

/// A busy connection's read buffer grows to this size, which amortises the system call and still
/// fits in the CPU cache.
const MAX_READ_BYTES: usize = 256 << 10;

/// The limit on the size of a frame from the broker.
const MAX_FRAME_BYTES: usize = 2 * MAX_BODY_BYTES;

/// A non-blocking transport.
pub type PolledTransport = Transport<mio::net::TcpStream>;

/// One connection to the broker.
pub struct Transport<S = TcpStream> {
    socket: S,
    timeout: Duration,
    /// `read_buffer[..received]` is input that is not parsed yet; the rest is free space for a
    /// read.
    read_buffer: Vec<u8>,
    received: usize,
    /// Output that is not yet written to the socket.
    write_buffer: Vec<u8>,
    /// `Some` if the connection uses WebSocket framing.
    websocket: Option<FrameDecoder>,
    /// `Some` if the connection uses TLS.
    tls: Option<tls::TlsSession>,
}

impl Transport {
    /// Connects to the listener for `protocol`, trying each resolved address in order.
    pub fn connect(broker: &BrokerArgs, protocol: Protocol) -> Result<Self> {
        let (address, timeout) = (broker.get_address(protocol), broker.timeout);
        let mut attempt = Err(io::Error::from(ErrorKind::AddrNotAvailable));
        for host in address.to_socket_addrs()? {
            attempt = attempt.or_else(|_| TcpStream::connect_timeout(&host, timeout));
        }
        let mut socket = attempt.context("cannot connect")?;
        socket.set_nodelay(true)?;
        socket.set_read_timeout(Some(timeout))?;
        socket.set_write_timeout(Some(timeout))?;
        let tls =
            broker.tls.clone().map(|config| tls::TlsSession::open(config, address, &mut socket));
        let (read_buffer, write_buffer, tls) =
            (vec![0; INITIAL_READ_BYTES], Vec::new(), tls.transpose()?);
        let connection =
            Self { socket, timeout, read_buffer, received: 0, write_buffer, websocket: None, tls };
        match protocol {
            Protocol::Amqp | Protocol::Mqtt | Protocol::Stomp => Ok(connection),
            Protocol::WebStomp => connection.upgrade(address, "v12.stomp"),
            Protocol::WebMqtt => connection.upgrade(address, "mqtt"),
        }
    }

    /// Upgrades to a WebSocket at the path `/ws`.
    fn upgrade(mut self, address: &str, subprotocol: &str) -> Result<Self> {
        self.send(websocket::build_upgrade_request(address, subprotocol).as_bytes())?;
        self.wait_for_reply(websocket::parse_upgrade_response)?;
        Ok(Self { websocket: Some(FrameDecoder::default()), ..self })
    }

    /// Reads until `parse` returns a reply from the start of the input, together with its length.
    pub fn wait_for_reply<T>(
        &mut self,
        parse: impl Fn(&[u8]) -> Result<Option<(T, usize)>>,
    ) -> Result<T> {
        let started = Instant::now();
        loop {
            if let Some((reply, length)) = parse(&self.read_buffer[..self.received])? {
                self.consume_input(length);
                return Ok(reply);
            }
            ensure!(
                started.elapsed() < self.timeout,
                "the broker did not answer within {:?}",
                self.timeout
            );
            self.flush()?;
            self.fill_buffer()?;
        }
    }

    /// Registers the socket with an event loop, which must read once without waiting for an event,
    /// since input may already be buffered.
    pub fn into_polled(self, registry: &Registry, token: Token) -> Result<PolledTransport> {
        self.socket.set_nonblocking(true)?;
        let mut connection = self.map_socket(mio::net::TcpStream::from_std);
        registry.register(
            &mut connection.socket,
            token,
            Interest::READABLE | Interest::WRITABLE,
        )?;
        Ok(connection)
    }
}

impl PolledTransport {
    /// Converts back to a blocking transport.
    pub fn into_blocking(self) -> Result<Transport> {
        let connection = self.map_socket(TcpStream::from);
        connection.socket.set_nonblocking(false)?;
        Ok(connection)
    }
}

impl<S: Read + Write> Transport<S> {
    /// Writes directly from `bytes`, and buffers only the part that the socket does not accept.
    pub fn send(&mut self, bytes: &[u8]) -> Result<()> {
        if self.is_wrapped() {
            self.wrap_output(bytes)?;
            return self.flush();
        }
        let written = if self.is_congested() { 0 } else { write_some(&mut self.socket, bytes)? };
        self.write_buffer.extend_from_slice(&bytes[written..]);
        Ok(())
    }

    fn is_wrapped(&self) -> bool {
        self.websocket.is_some() || self.tls.is_some()
    }

    /// Appends `bytes` to the write buffer, with WebSocket framing and TLS encryption as
    /// configured.
    fn wrap_output(&mut self, bytes: &[u8]) -> Result<()> {
        let start = self.write_buffer.len();
        match self.websocket {
            Some(_) => websocket::encode_message(bytes, &mut self.write_buffer)?,
            None => self.write_buffer.extend_from_slice(bytes),
        }
        self.tls.as_mut().map_or(Ok(()), |tls| tls.encrypt(&mut self.write_buffer, start))
    }

    /// Writes as much of the write buffer as the socket accepts.
    pub fn flush(&mut self) -> Result<()> {
        let written = write_some(&mut self.socket, &self.write_buffer)?;
        self.write_buffer.drain(..written);
        Ok(())
    }

    /// Whether output is waiting for the socket.
    pub fn is_congested(&self) -> bool {
        !self.write_buffer.is_empty()
    }

    /// Reads once, and returns whether more input may be available.
    ///
    /// A short read means that the socket is drained, which saves another system call.
    pub fn fill_buffer(&mut self) -> Result<bool> {
        if self.received == self.read_buffer.len() {
            ensure!(
                self.received < MAX_FRAME_BYTES,
                "the broker sent a frame of over {MAX_FRAME_BYTES} bytes"
            );
            self.read_buffer.resize(2 * self.received, 0);
        }
        let free_space = &mut self.read_buffer[self.received..];
        let length = match self.socket.read(free_space) {
            Ok(0) => bail!("the broker closed the connection"),
            Ok(length) => length,
            Err(error) if error.kind() == ErrorKind::Interrupted => return Ok(true),
            Err(error) if is_not_ready(&error) => return Ok(false),
            Err(error) => return Err(error).context("lost the connection"),
        };
        let is_full = length == free_space.len();
        self.received += self.unwrap_input(length)?;
        if is_full && self.read_buffer.len() < MAX_READ_BYTES {
            self.read_buffer.resize(2 * self.read_buffer.len(), 0);
        }
        Ok(is_full)
    }

    /// Decrypts and unframes the `length` bytes just read, in place, and returns the payload's
    /// length.
    fn unwrap_input(&mut self, mut length: usize) -> Result<usize> {
        let start = self.received;
        if let Some(tls) = &mut self.tls {
            // The plaintext can be longer than this read, if it completes a record from an earlier
            // one.
            let plaintext = tls.decrypt(&self.read_buffer[start..start + length])?;
            length = plaintext.len();
            self.read_buffer.resize(self.read_buffer.len().max(start + length), 0);
            self.read_buffer[start..start + length].copy_from_slice(&plaintext);
        }
        match &mut self.websocket {
            Some(decoder) => decoder.strip_headers(&mut self.read_buffer[start..start + length]),
            None => Ok(length),
        }
    }

    /// Calls `decode` with the input and the write buffer, then removes the input that it consumed.
    pub fn decode(
        &mut self,
        decode: impl FnOnce(&[u8], &mut Vec<u8>) -> Result<usize>,
    ) -> Result<()> {
        let pending_len = self.write_buffer.len();
        let consumed = decode(&self.read_buffer[..self.received], &mut self.write_buffer)?;
        if self.is_wrapped() && self.write_buffer.len() > pending_len {
            let responses = self.write_buffer.split_off(pending_len);
            self.wrap_output(&responses)?;
        }
        self.consume_input(consumed);
        Ok(())
    }

    fn consume_input(&mut self, length: usize) {
        if length > 0 {
            self.read_buffer.copy_within(length..self.received, 0);
            self.received -= length;
        }
    }

    fn map_socket<T>(self, convert: impl FnOnce(S) -> T) -> Transport<T> {
        let Self { socket, timeout, read_buffer, received, write_buffer, websocket, tls } = self;
        Transport {
            socket: convert(socket),
            timeout,
            read_buffer,
            received,
            write_buffer,
            websocket,
            tls,
        }
    }
}

fn write_some(socket: &mut impl Write, bytes: &[u8]) -> Result<usize> {
    let mut written = 0;
    while written < bytes.len() {
        match socket.write(&bytes[written..]) {
            Ok(length) => written += length,
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) if is_not_ready(&error) => break,
            Err(error) => return Err(error).context("lost the connection"),
        }
    }
    Ok(written)
}

/// Platforms differ in how they report a blocking socket's timeout.
fn is_not_ready(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::TimedOut)
}

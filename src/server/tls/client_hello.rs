//! The record size that a client asks for in its ClientHello.
//!
//! A small device sends `max_fragment_length` (RFC 6066) or `record_size_limit` (RFC 8449) when it
//! cannot buffer a full record. rustls reads neither, and fixes the record size when a connection is
//! created, so the ClientHello is buffered and inspected first. The extension is not acknowledged,
//! which leaves the client free to send full records.

use std::io::{self, Cursor};
use std::sync::Arc;

use rustls::ServerConfig;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};
use tokio_rustls::TlsAcceptor;

const HANDSHAKE_RECORD: u8 = 22;
const RECORD_HEADER_BYTES: usize = 5;
const MAX_FRAGMENT_LENGTH: &[u8] = &[0, 1];
const RECORD_SIZE_LIMIT: &[u8] = &[0, 28];

/// The most that encryption adds to a record: AES-GCM's nonce and tag in TLS 1.2.
const ENCRYPTION_OVERHEAD_BYTES: usize = 24;

/// The limits that RFC 8449 allows and that are below the protocol's own.
const RECORD_SIZE_RANGE: std::ops::Range<usize> = 64..1 << 14;

/// Buffering stops here. rustls refuses a larger handshake message.
const BUFFERED_BYTES_MAX: usize = 64 << 10;

/// The first bytes of a connection.
#[derive(Default)]
pub struct ClientHelloBuffer {
    /// All input so far, which rustls has yet to read.
    pub input: Vec<u8>,
    /// The payloads of the complete records, which may each hold a part of the ClientHello.
    message: Vec<u8>,
    /// The offset in `input` of the first incomplete record.
    offset: usize,
}

impl ClientHelloBuffer {
    /// Appends `bytes`. Returns true when the ClientHello is complete, or the input cannot be one.
    pub fn push(&mut self, bytes: &[u8]) -> bool {
        self.input.extend_from_slice(bytes);
        while self.get_body().is_none() && self.input.len() <= BUFFERED_BYTES_MAX {
            let mut record = match &self.input[self.offset..] {
                [HANDSHAKE_RECORD, _, _, record @ ..] => record,
                [] | [HANDSHAKE_RECORD, ..] => return false,
                _ => break,
            };
            let Some(payload) = take_vector(&mut record, 2) else { return false };
            self.message.extend_from_slice(payload);
            self.offset += RECORD_HEADER_BYTES + payload.len();
        }
        true
    }

    /// A copy of `config` whose records, with header and encryption, fit the client's limit.
    /// `None` if the client has no limit.
    pub fn limit_record_size(&self, config: &ServerConfig) -> Option<Arc<ServerConfig>> {
        let limit = self.find_record_size_limit()?;
        let mut config = config.clone();
        config.max_fragment_size = Some(limit - ENCRYPTION_OVERHEAD_BYTES);
        Some(Arc::new(config))
    }

    /// The handshake message without its type and length, if it is complete.
    fn get_body(&self) -> Option<&[u8]> {
        take_vector(&mut self.message.get(1..)?, 3)
    }

    fn find_record_size_limit(&self) -> Option<usize> {
        // Skip the version and the random, then the session id, cipher suites and compression methods.
        let mut body = self.get_body()?.get(2 + 32..)?;
        for length_bytes in [1, 2, 1] {
            take_vector(&mut body, length_bytes)?;
        }
        let mut list = take_vector(&mut body, 2)?;
        let extensions =
            std::iter::from_fn(|| Some((list.split_off(..2)?, take_vector(&mut list, 2)?)));
        let limits = extensions.filter_map(|extension| match extension {
            (MAX_FRAGMENT_LENGTH, &[code @ 1..=4]) => Some(256 << code),
            (RECORD_SIZE_LIMIT, &[high, low]) => Some(u16::from_be_bytes([high, low]).into()),
            _ => None,
        });
        limits.filter(|limit| RECORD_SIZE_RANGE.contains(limit)).min()
    }
}

/// Takes a big-endian length of `length_bytes` bytes from `input`, and then that many bytes.
fn take_vector<'a>(input: &mut &'a [u8], length_bytes: usize) -> Option<&'a [u8]> {
    let digits = input.split_off(..length_bytes)?;
    input.split_off(..digits.iter().fold(0, |len, &digit| len << 8 | usize::from(digit)))
}

/// Performs the handshake on `stream`, for HTTPS, which does not use the driver.
pub async fn accept_stream(
    config: Arc<ServerConfig>,
    stream: impl AsyncRead + AsyncWrite,
) -> io::Result<impl AsyncRead + AsyncWrite + Unpin> {
    let (mut reader, writer) = tokio::io::split(stream);
    let (mut hello, mut chunk) = (ClientHelloBuffer::default(), Vec::with_capacity(2 << 10));
    while reader.read_buf(&mut chunk).await? > 0 && !hello.push(&chunk) {
        chunk.clear();
    }
    let acceptor = TlsAcceptor::from(hello.limit_record_size(&config).unwrap_or(config));
    acceptor.accept(tokio::io::join(Cursor::new(hello.input).chain(reader), writer)).await
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A ClientHello with `extensions`, in records of at most `record_bytes`.
    fn build_hello(extensions: &[u8], record_bytes: usize) -> Vec<u8> {
        let fields = [0, 0, 2, 0x13, 1, 1, 0, 0, extensions.len() as u8];
        let body = [&[3; 34][..], &fields, extensions].concat();
        let message = [&[1, 0, 0, body.len() as u8][..], &body].concat();
        let records = message.chunks(record_bytes);
        records.flat_map(|part| [&[22, 3, 1, 0, part.len() as u8], part].concat()).collect()
    }

    #[test]
    fn record_size_limit_is_found_across_record_boundaries() {
        for (extensions, expected) in [
            (&[][..], None),
            (&[0, 23, 0, 0, 0, 1, 0, 1, 2], Some(1024)),
            (&[0, 1, 0, 1, 4, 0, 28, 0, 2, 2, 1], Some(513)),
            (&[0, 28, 0, 2, 0x40, 1], None),
            (&[0, 28, 0, 2, 0, 63], None),
            (&[0, 1, 0, 1, 200], None),
            (&[0, 1, 0, 9, 2], None),
        ] {
            for record_bytes in [1, 7, 200] {
                let (input, mut hello) =
                    (build_hello(extensions, record_bytes), ClientHelloBuffer::default());
                let last_index = input.iter().position(|&byte| hello.push(&[byte]));
                assert_eq!(last_index, Some(input.len() - 1));
                assert_eq!(hello.find_record_size_limit(), expected, "{extensions:?}");
            }
        }
    }

    #[test]
    fn non_hello_input_is_not_buffered_without_limit() {
        assert!(ClientHelloBuffer::default().push(b"G"));
        let (empty_record, mut hello) = ([22, 3, 1, 0, 0], ClientHelloBuffer::default());
        assert!((0..BUFFERED_BYTES_MAX).any(|_| hello.push(&empty_record)));
        assert_eq!(hello.find_record_size_limit(), None);
    }
}

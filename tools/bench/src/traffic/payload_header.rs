//! The header in the first bytes of every message body.

/// The data that a consumer needs to check a message's order and measure its latency.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct PayloadHeader {
    /// Which of its route's ordered sequences the message belongs to.
    pub stream: u16,
    /// The message's position in its stream, from zero. 48 bits are encoded: most of a year at 10M
    /// messages a second.
    pub sequence: u64,
    /// When the message was written, in nanoseconds on the generator's clock.
    pub sent_ns: u64,
}

impl PayloadHeader {
    /// The encoded length. A shorter body has no header.
    pub const BYTES: usize = 16;

    /// Builds a body of `size` padding bytes. The padding has no NUL, so it cannot be mistaken for
    /// a STOMP frame's terminator.
    pub fn build_blank_body(size: usize) -> Vec<u8> {
        vec![b'.'; size]
    }

    pub fn to_bytes(self) -> [u8; Self::BYTES] {
        let position = self.sequence << u16::BITS | u64::from(self.stream);
        (u128::from(self.sent_ns) << u64::BITS | u128::from(position)).to_le_bytes()
    }

    /// Decodes the header at the start of `body`, or returns the default if `body` is too short.
    #[inline]
    pub fn from_body(body: &[u8]) -> Self {
        let Some(bytes) = body.first_chunk() else { return Self::default() };
        let bits = u128::from_le_bytes(*bytes);
        Self {
            stream: bits as u16,
            sequence: bits as u64 >> u16::BITS,
            sent_ns: (bits >> u64::BITS) as u64,
        }
    }
}

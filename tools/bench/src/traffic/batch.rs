//! A publisher's batch of messages, encoded once and updated in place for each write.

use super::PayloadHeader;
use crate::scenario::{Feature, Flow};

/// A placeholder in a template for bytes that a [`Feature`] varies between messages.
pub const PLACEHOLDER: &str = "????????";

/// The largest TTL whose decimal digits fit in [`PLACEHOLDER`].
pub const MAX_TTL_MS: u64 = 10_u64.pow(PLACEHOLDER.len() as u32) - 1;

/// One encoded message, with the offsets of the fields that change between messages.
pub struct Template {
    pub bytes: Vec<u8>,
    pub header_offset: usize,
    /// The offset of MQTT's packet identifier, above QoS 0.
    pub packet_id_offset: Option<usize>,
}

/// The encoded messages of a publisher's largest write. A shorter write is a prefix of them.
pub struct Batch {
    bytes: Vec<u8>,
    capacity: usize,
    stride: usize,
    header_offset: usize,
    has_headers: bool,
    packet_id_offset: Option<usize>,
    last_packet_id: u16,
    /// The offset of [`PLACEHOLDER`], and the feature that determines its value.
    placeholder: Option<(usize, Feature)>,
    /// The next payload header of each stream. Message `i` of a write is on stream `i %
    /// streams.len()`.
    streams: Vec<PayloadHeader>,
}

impl Batch {
    /// Lays out `capacity` messages, cycling through one template per stream, and then `trailer`.
    ///
    /// The templates must agree in length and offsets. Only a full write carries the trailer.
    pub fn new(templates: &[Template], capacity: u64, trailer: &[u8]) -> Self {
        let capacity = capacity as usize;
        let messages = templates.iter().cycle().take(capacity);
        let parts: Vec<&[u8]> =
            messages.map(|message| &message.bytes[..]).chain([trailer]).collect();
        Self {
            bytes: parts.concat(),
            capacity,
            stride: templates[0].bytes.len(),
            header_offset: templates[0].header_offset,
            packet_id_offset: templates[0].packet_id_offset,
            has_headers: true,
            last_packet_id: 0,
            placeholder: None,
            streams: vec![PayloadHeader::default(); templates.len()],
        }
    }

    /// Enables replacing [`PLACEHOLDER`] according to the flow's `feature`, and disables payload
    /// headers if `size` is too small for one.
    pub fn for_flow(mut self, &Flow { feature, size, .. }: &Flow) -> Self {
        self.has_headers = size >= PayloadHeader::BYTES;
        let offset =
            memchr::memmem::find(&self.bytes[..self.header_offset], PLACEHOLDER.as_bytes());
        self.placeholder = offset.map(|offset| (offset, feature));
        self
    }

    /// Gives this batch stream numbers that no other publisher on its route has.
    pub fn for_publisher(mut self, index: usize) -> Self {
        let first = index * self.streams.len();
        for (header, stream) in self.streams.iter_mut().zip(first..) {
            header.stream = stream as u16;
        }
        self
    }

    /// Updates the next `count` messages, and returns their bytes.
    pub fn prepare_messages(&mut self, count: u64, sent_ns: u64) -> &[u8] {
        let count = count as usize;
        let length = count * self.stride;
        let messages = self.bytes[..length].chunks_exact_mut(self.stride);
        for (message, stream) in messages.zip((0..self.streams.len()).cycle()) {
            let next = &mut self.streams[stream];
            let mut header = PayloadHeader { sent_ns, ..*next };
            next.sequence += 1;
            if let Some((offset, feature)) = self.placeholder {
                message[offset..][..PLACEHOLDER.len()]
                    .copy_from_slice(&fill_placeholder(feature, &mut header));
            }
            if self.has_headers {
                message[self.header_offset..][..PayloadHeader::BYTES]
                    .copy_from_slice(&header.to_bytes());
            }
            if let Some(offset) = self.packet_id_offset {
                self.last_packet_id = self.last_packet_id.checked_add(1).unwrap_or(1);
                message[offset..][..2].copy_from_slice(&self.last_packet_id.to_be_bytes());
            }
        }
        if count == self.capacity { &self.bytes } else { &self.bytes[..length] }
    }
}

/// Returns the placeholder's value. For a random delay that is the delay, and `header.sent_ns`
/// becomes the due time. For a random TTL it is the TTL in decimal, padded with zeros. Otherwise it
/// is letters that are unique within the stream.
fn fill_placeholder(feature: Feature, header: &mut PayloadHeader) -> [u8; PLACEHOLDER.len()] {
    const NS_PER_MS: u64 = 1_000_000;
    let choose_delay_ms = |lead_ms: u64, span_ms| {
        (lead_ms + fastrand::u64(..=span_ms)).saturating_sub(header.sent_ns / NS_PER_MS)
    };
    match feature {
        Feature::RandomDelay { lead_ms, span_ms } => {
            let delay_ms = choose_delay_ms(lead_ms, span_ms);
            header.sent_ns += delay_ms * NS_PER_MS;
            delay_ms.to_be_bytes()
        }
        Feature::RandomTtl { lead_ms, span_ms } => {
            let ttl_ms = choose_delay_ms(lead_ms, span_ms);
            std::array::from_fn(|index| {
                let exponent = (PLACEHOLDER.len() - 1 - index) as u32;
                b'0' + (ttl_ms / 10_u64.pow(exponent) % 10) as u8
            })
        }
        _ => std::array::from_fn(|index| b'a' + (header.sequence >> (4 * index)) as u8 % 16),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STRIDE: usize = 2 + PayloadHeader::BYTES;

    fn build_template() -> Template {
        Template { bytes: vec![0; STRIDE], header_offset: 2, packet_id_offset: Some(0) }
    }

    #[test]
    fn streams_keep_their_numbering_across_partial_writes() {
        let mut batch = Batch::new(&[build_template(), build_template()], 4, b"").for_publisher(3);
        batch.prepare_messages(3, 0);
        let headers = batch
            .prepare_messages(2, 99)
            .chunks(STRIDE)
            .map(|bytes| PayloadHeader::from_body(&bytes[2..]));
        let headers: Vec<_> =
            headers.map(|header| (header.stream, header.sequence, header.sent_ns)).collect();
        assert_eq!(headers, [(6, 2, 99), (7, 1, 99)]);
    }

    #[test]
    fn packet_identifiers_wrap_past_zero() {
        let mut batch = Batch::new(&[build_template()], u16::MAX.into(), b"");
        batch.prepare_messages(u16::MAX.into(), 0);
        assert_eq!(batch.prepare_messages(1, 0)[..2], [0, 1]);
    }
}

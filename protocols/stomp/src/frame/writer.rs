//! Writes a frame directly into a connection's output.

use trivium_broker::Message;
use trivium_broker::adapter::Output;

use super::Version;

/// A frame being written. It is complete after [`FrameWriter::finish`].
pub struct FrameWriter<'a> {
    version: Version,
    output: &'a mut Output,
}

impl<'a> FrameWriter<'a> {
    /// Starts a frame with `prefix`: the command line, and any headers that are already escaped.
    #[inline]
    pub fn begin(prefix: &[u8], version: Version, output: &'a mut Output) -> Self {
        output.bytes.extend_from_slice(prefix);
        Self { version, output }
    }

    /// Adds a header, unless the version cannot represent it.
    #[inline]
    pub fn write_header(&mut self, name: &[u8], value: &[u8]) {
        self.write_header_with_prefix(name, b"", value);
    }

    /// Adds a header whose value is `prefix`, which must need no escaping, followed by `value`.
    #[inline]
    pub fn write_header_with_prefix(&mut self, name: &[u8], prefix: &[u8], value: &[u8]) {
        let (version, out) = (self.version, &mut self.output.bytes);
        let start = out.len();
        let is_ambiguous = name.is_empty() || version == Version::V1_0 && name.contains(&b':');
        if !is_ambiguous && version.escape(name, out) {
            out.push(b':');
            out.extend_from_slice(prefix);
            if version.escape(value, out) {
                return out.push(b'\n');
            }
        }
        out.truncate(start);
    }

    #[inline]
    pub fn write_number(&mut self, name: &[u8], value: impl itoa::Integer) {
        self.write_header(name, itoa::Buffer::new().format(value).as_bytes());
    }

    /// Adds `bytes` that are already escaped.
    #[inline]
    pub fn write_raw(&mut self, bytes: &[u8]) -> &mut Self {
        self.output.bytes.extend_from_slice(bytes);
        self
    }

    /// Ends the frame with a line feed after the NUL, which clients that read by line rely on.
    #[inline(always)]
    pub fn finish(self, body: &[u8]) {
        self.finish_with(body.len(), |output| output.bytes.extend_from_slice(body));
    }

    /// Like [`FrameWriter::finish`], for the `body` of `message`, which is shared if it is large.
    #[inline(always)]
    pub fn finish_message(self, message: &Message, body: &[u8]) {
        self.finish_with(body.len(), |output| output.write_body(message, body));
    }

    #[inline(always)]
    fn finish_with(mut self, body_len: usize, write_body: impl FnOnce(&mut Output)) {
        if body_len > 0 {
            let mut digits = itoa::Buffer::new();
            self.write_raw(b"content-length:")
                .write_raw(digits.format(body_len).as_bytes())
                .write_raw(b"\n");
        }
        self.write_raw(b"\n");
        write_body(self.output);
        self.write_raw(b"\0\n");
        self.output.end_frame();
    }
}

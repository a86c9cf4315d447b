//! STOMP 1.2 publishers and subscribers, over TCP or WebSocket.

use anyhow::{Context, Result, anyhow, ensure};
use memchr::memmem::Finder;

use super::{Address, CONTENT_TYPE, Client, HEADERS, Session};
use crate::args::BrokerArgs;
use crate::scenario::{ConfirmMode, ConsumeMode, Feature, Flow, Protocol};
use crate::traffic::{Batch, DeliveryChecker, PayloadHeader, Template};
use crate::transport::Transport;

pub fn connect_publisher(
    broker: &BrokerArgs,
    flow: &Flow,
    address: &Address,
) -> Result<(Client, Batch)> {
    let receipt = if flow.confirm_mode == ConfirmMode::Confirm { "receipt:1\n" } else { "" };
    let (destination, size) = (format_destination(address), flow.size);
    let headers = HEADERS
        .into_iter()
        .chain([("content-type", CONTENT_TYPE)])
        .filter(|_| flow.feature == Feature::Properties);
    let headers: String = headers.flat_map(|(name, value)| [name, ":", value, "\n"]).collect();
    let head =
        format!("SEND\ndestination:{destination}\n{receipt}{headers}content-length:{size}\n\n");
    let bytes = [head.as_bytes(), &PayloadHeader::build_blank_body(flow.size), b"\0"].concat();
    let template = Template { bytes, header_offset: head.len(), packet_id_offset: None };
    let client = Client::new(connect(broker, flow.from)?, StompSession::new(flow));
    Ok((client, Batch::new(&[template], flow.batch, &[])))
}

pub fn connect_consumer(broker: &BrokerArgs, flow: &Flow, address: &Address) -> Result<Client> {
    let mut connection = connect(broker, flow.to)?;
    let destination = format_destination(address);
    let acked = format!("ack:client-individual\nprefetch-count:{}", flow.prefetch);
    let ack = if flow.consume_mode == ConsumeMode::Ack { &acked } else { "ack:auto" };
    let subscribe = format!("SUBSCRIBE\nid:0\ndestination:{destination}\n{ack}\nreceipt:0\n\n\0");
    send_request(&mut connection, &subscribe, "RECEIPT")?;
    Ok(Client::new(connection, StompSession::new(flow)))
}

fn connect(broker: &BrokerArgs, protocol: Protocol) -> Result<Transport> {
    let (vhost, user, password) = (&broker.vhost, &broker.user, broker.password.reveal());
    let connect = format!(
        "CONNECT\naccept-version:1.2\nhost:{vhost}\nlogin:{user}\npasscode:{password}\n\n\0"
    );
    let (address, connection) =
        (broker.get_address(protocol), Transport::connect(broker, protocol));
    connection
        .and_then(|mut connection| {
            send_request(&mut connection, &connect, "CONNECTED").map(|()| connection)
        })
        .with_context(|| format!("STOMP at {address}"))
}

fn format_destination(address: &Address) -> String {
    let kind = if address.exchange.is_empty() { "queue" } else { "topic" };
    format!("/{kind}/{}", address.key)
}

fn send_request(connection: &mut Transport, request: &str, expected: &str) -> Result<()> {
    connection.send(request.as_bytes())?;
    let response = connection.wait_for_reply(|input| Ok(parse_text_frame(input)))?;
    if response.lines().next() == Some(expected) { Ok(()) } else { Err(frame_to_error(&response)) }
}

/// Returns the first frame as text, and its length. Its body, if any, must contain no NUL.
fn parse_text_frame(input: &[u8]) -> Option<(String, usize)> {
    let end = memchr::memchr(0, input)?;
    Some((String::from_utf8_lossy(&input[..end]).trim_start().to_owned(), end + 1))
}

/// Converts an unexpected frame, usually an ERROR, to a one-line error.
fn frame_to_error(frame: &str) -> anyhow::Error {
    let Some(message) = frame.lines().find_map(|line| line.strip_prefix("message:")) else {
        let command = frame.lines().next().unwrap_or_default();
        return anyhow!("unexpected STOMP frame {command:?}");
    };
    let detail = frame.lines().skip_while(|line| !line.is_empty()).nth(1);
    anyhow!("the broker refused: {message} ({})", detail.unwrap_or("no details"))
}

/// A STOMP decoder for bodies of a known size. Each MESSAGE needs one search, for the end of its
/// headers, and only the `ack` header is parsed. A body of another size is detected as a missing
/// terminator.
struct StompSession {
    body_size: usize,
    /// `Some` if messages are acknowledged.
    ack_header: Option<Finder<'static>>,
    blank_line: Finder<'static>,
    blank_crlf_line: Finder<'static>,
}

impl StompSession {
    fn new(flow: &Flow) -> Self {
        Self {
            body_size: flow.size,
            ack_header: (flow.consume_mode == ConsumeMode::Ack).then(|| Finder::new(b"\nack:")),
            blank_line: Finder::new(b"\n\n"),
            blank_crlf_line: Finder::new(b"\n\r\n"),
        }
    }

    /// Handles the first frame or line break, and returns its length, or `None` if it is
    /// incomplete.
    fn on_frame(
        &self,
        input: &[u8],
        output: &mut Vec<u8>,
        checker: &mut DeliveryChecker,
    ) -> Result<Option<usize>> {
        let blank_line = match input.strip_prefix(b"MESSAGE") {
            Some([b'\n', ..]) => &self.blank_line,
            Some([b'\r', ..]) => &self.blank_crlf_line,
            _ if matches!(input, [b'\r' | b'\n', ..]) => return Ok(Some(1)),
            _ if input.starts_with(b"RECEIPT") => {
                return Ok(memchr::memchr(0, input)
                    .inspect(|_| checker.confirmed += 1)
                    .map(|end| end + 1));
            }
            _ => {
                return parse_text_frame(input)
                    .map_or(Ok(None), |(frame, _)| Err(frame_to_error(&frame)));
            }
        };
        let Some(head) = blank_line.find(input) else {
            return Ok(None);
        };
        let start = head + blank_line.needle().len();
        let end = start + self.body_size;
        let Some(&terminator) = input.get(end) else {
            return Ok(None);
        };
        ensure!(terminator == 0, "a body of {} bytes arrived with another size", self.body_size);
        checker.record_delivery(PayloadHeader::from_body(&input[start..end]), self.body_size)?;
        if let Some(header) = &self.ack_header {
            let offset = header.find(&input[..head]).context("a MESSAGE has no 'ack' header")?;
            let id = &input[offset + header.needle().len()..];
            let id = &id[..memchr::memchr(b'\n', id).unwrap_or_default()];
            for part in [b"ACK\nid:", id, b"\n\n\0"] {
                output.extend_from_slice(part);
            }
        }
        Ok(Some(end + 1))
    }
}

impl Session for StompSession {
    fn decode(
        &mut self,
        input: &[u8],
        output: &mut Vec<u8>,
        checker: &mut DeliveryChecker,
    ) -> Result<usize> {
        let mut consumed = 0;
        while let Some(length) = self.on_frame(&input[consumed..], output, checker)? {
            consumed += length;
        }
        Ok(consumed)
    }

    fn close(&self, connection: &mut Transport) -> Result<()> {
        send_request(connection, "DISCONNECT\nreceipt:0\n\n\0", "RECEIPT")
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::catalog::AMQP;
    use crate::client::decode_bytewise;

    fn count_deliveries(parts: &[&[u8]]) -> Result<u64> {
        Ok(decode_bytewise(StompSession::new(&AMQP), &AMQP, &parts.concat())?.0)
    }

    fn build_body(sequence: u64) -> [u8; PayloadHeader::BYTES] {
        let sent_ns = u64::from_le_bytes(*b"\n\n\r\n\0\0\0\0");
        PayloadHeader { stream: 0, sequence, sent_ns }.to_bytes()
    }

    #[test]
    fn binary_bodies_pass_under_both_line_endings() {
        let parts: [&[u8]; _] = [
            b"MESSAGE\na:b\n\n",
            &build_body(0),
            b"\0\n\r\nMESSAGE\r\na:b\r\n\r\n",
            &build_body(1),
            b"\0",
        ];
        assert_eq!(count_deliveries(&parts).unwrap(), 2);
    }

    #[test]
    fn a_longer_body_fails_the_run() {
        assert!(count_deliveries(&[b"MESSAGE\n\n", &build_body(0), b"more\0"]).is_err());
    }

    #[test]
    fn an_error_frame_becomes_one_line() {
        let error =
            count_deliveries(&[b"ERROR\nmessage:not_found\n\nno queue 'q'\nmore\0"]).unwrap_err();
        assert_eq!(error.to_string(), "the broker refused: not_found (no queue 'q')");
    }
}

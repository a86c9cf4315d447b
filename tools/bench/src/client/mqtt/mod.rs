//! MQTT publishers and subscribers.

mod version5;

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytes::BytesMut;
use mqttbytes::QoS;
use mqttbytes::v4::{self, ConnectReturnCode, Packet, SubscribeReasonCode};

use super::{Address, Client, Session};
use crate::args::BrokerArgs;
use crate::scenario::{ConfirmMode, ConsumeMode, Feature, Flow, Protocol};
use crate::traffic::{Batch, DeliveryChecker, PayloadHeader, Template};
use crate::transport::Transport;

const TYPE_MASK: u8 = 0xf0;
const QOS_MASK: u8 = 0x06;
const QOS_2: u8 = 0x04;
const PUBREL_FLAGS: u8 = 0x02;
const CONNACK: u8 = 0x20;
const PUBLISH: u8 = 0x30;
const PUBACK: u8 = 0x40;
const PUBREC: u8 = 0x50;
const PUBREL: u8 = 0x60;
const PUBCOMP: u8 = 0x70;

/// The maximum length of a variable byte integer, which has seven value bits per byte.
const MAX_LENGTH_BYTES: usize = 4;

pub fn connect_publisher(
    broker: &BrokerArgs,
    flow: &Flow,
    address: &Address,
) -> Result<(Client, Batch)> {
    let confirmed = flow.confirm_mode == ConfirmMode::Confirm;
    let qos = select_qos(confirmed, flow);
    // The 3.1.1 encoder is reused for version 5 by prepending the properties to the payload.
    let properties =
        if flow.is_mqtt_5 { version5::encode_publish_properties(flow) } else { Vec::new() };
    let payload = [&properties[..], &PayloadHeader::build_blank_body(flow.size)].concat();
    let mut publish =
        v4::Publish::new(address.build_routing_key(flow).replace('.', "/"), qos, payload);
    publish.pkid = confirmed.into();
    let bytes = encode_packet(|buffer| publish.write(buffer))?;
    let header_offset = bytes.len() - flow.size;
    let packet_id_offset = confirmed.then(|| header_offset - properties.len() - size_of::<u16>());
    let batch = Batch::new(&[Template { bytes, header_offset, packet_id_offset }], flow.batch, &[]);
    let connection = if flow.is_mqtt_5 {
        version5::connect(broker, flow.from, false)
    } else {
        connect(broker, flow.from)
    }?;
    Ok((Client::new(connection, MqttSession { is_version_5: flow.is_mqtt_5 }), batch))
}

pub fn connect_consumer(broker: &BrokerArgs, flow: &Flow, address: &Address) -> Result<Client> {
    let qos = select_qos(flow.consume_mode == ConsumeMode::Ack, flow);
    let share = if flow.feature == Feature::SharedSubscription { "$share/bench/" } else { "" };
    let filter = &format!("{share}{}", address.build_pattern("+", flow).replace('.', "/"));
    let mut connection;
    if flow.is_mqtt_5 {
        connection = version5::connect(broker, flow.to, flow.feature == Feature::StoredSession)?;
        version5::subscribe(&mut connection, filter, qos)?;
    } else {
        connection = connect(broker, flow.to)?;
        subscribe(&mut connection, filter, qos)?;
        wait_for_suback(&mut connection, qos)?;
    }
    Ok(Client::new(connection, MqttSession { is_version_5: flow.is_mqtt_5 }))
}

/// Sends SUBSCRIBE without waiting for the SUBACK.
pub fn subscribe(connection: &mut Transport, filter: &str, qos: QoS) -> Result<()> {
    let subscribe = v4::Subscribe { pkid: 1, ..v4::Subscribe::new(filter, qos) };
    connection.send(&encode_packet(|buffer| subscribe.write(buffer))?)
}

pub fn wait_for_suback(connection: &mut Transport, qos: QoS) -> Result<()> {
    match connection.wait_for_reply(parse_packet)? {
        Packet::SubAck(ack) if ack.return_codes == [SubscribeReasonCode::Success(qos)] => Ok(()),
        other => bail!("the broker did not grant a subscription at {qos:?}: {other:?}"),
    }
}

/// Publishes each topic and body at QoS 1, and waits until all are acknowledged.
pub fn publish_all(
    connection: &mut Transport,
    messages: impl Iterator<Item = (String, Vec<u8>)>,
    retain: bool,
) -> Result<()> {
    let (mut bytes, mut count) = (Vec::new(), 0);
    for (topic, body) in messages {
        count += 1;
        let publish = v4::Publish::new(topic, QoS::AtLeastOnce, body);
        bytes.extend(encode_packet(|buffer| {
            v4::Publish { pkid: count, retain, ..publish }.write(buffer)
        })?);
    }
    connection.send(&bytes)?;
    (0..count).try_for_each(|_| match connection.wait_for_reply(parse_packet)? {
        Packet::PubAck(_) => Ok(()),
        other => bail!("the broker answered a publish with {other:?}"),
    })
}

/// Waits for a delivery, and does not acknowledge it.
pub fn wait_for_publish(connection: &mut Transport) -> Result<v4::Publish> {
    match connection.wait_for_reply(parse_packet)? {
        Packet::Publish(publish) => Ok(publish),
        other => bail!("expected a PUBLISH, but the broker sent {other:?}"),
    }
}

pub fn disconnect(connection: &mut Transport) -> Result<()> {
    connection.send(&encode_packet(|buffer| v4::Disconnect.write(buffer))?)
}

/// Sends PINGREQ and waits for PINGRESP, to check that the connection is still open.
pub fn ping(connection: &mut Transport) -> Result<()> {
    send_pingreq(connection)?;
    wait_for_pingresp(connection)
}

pub fn send_pingreq(connection: &mut Transport) -> Result<()> {
    connection.send(&encode_packet(|buffer| v4::PingReq.write(buffer))?)
}

pub fn wait_for_pingresp(connection: &mut Transport) -> Result<()> {
    let response = connection.wait_for_reply(parse_packet)?;
    ensure!(response == Packet::PingResp, "the broker answered a ping with {response:?}");
    Ok(())
}

/// Connects with a clean session and a random client id.
pub fn connect(broker: &BrokerArgs, protocol: Protocol) -> Result<Transport> {
    let (address, connection) =
        (broker.get_address(protocol), Transport::connect(broker, protocol));
    let handshake = || {
        let mut connection = send_connect(connection?, broker, &new_client_id(), true)?;
        wait_for_connack(&mut connection).map(|_| connection)
    };
    handshake().with_context(|| format!("MQTT at {address}"))
}

/// Sends CONNECT with keep-alive disabled, without waiting for the CONNACK.
pub fn send_connect(
    mut connection: Transport,
    broker: &BrokerArgs,
    client_id: &str,
    clean_session: bool,
) -> Result<Transport> {
    let mut connect = v4::Connect { keep_alive: 0, clean_session, ..v4::Connect::new(client_id) };
    connect.set_login(&*build_user_name(broker), broker.password.reveal());
    connection.send(&encode_packet(|buffer| connect.write(buffer))?)?;
    Ok(connection)
}

/// Waits for a successful CONNACK, and returns its Session Present flag.
pub fn wait_for_connack(connection: &mut Transport) -> Result<bool> {
    let response = connection.wait_for_reply(|input| {
        ensure!(matches!(input, [] | [CONNACK, ..]), "the response is not an MQTT CONNACK");
        parse_packet(input)
    })?;
    match response {
        Packet::ConnAck(ack) if ack.code == ConnectReturnCode::Success => Ok(ack.session_present),
        Packet::ConnAck(ack) => bail!("the broker refused: {:?}", ack.code),
        other => bail!("the broker answered CONNECT with {other:?}"),
    }
}

/// Prefixes the user name with the vhost unless that is `/`, as RabbitMQ expects.
fn build_user_name(broker: &BrokerArgs) -> String {
    match broker.vhost.as_str() {
        "/" => broker.user.clone(),
        vhost => format!("{vhost}:{}", broker.user),
    }
}

fn new_client_id() -> String {
    format!("bench{:016x}", fastrand::u64(..))
}

fn select_qos(acknowledged: bool, flow: &Flow) -> QoS {
    match (acknowledged, flow.feature) {
        (false, _) => QoS::AtMostOnce,
        (true, Feature::ExactlyOnce) => QoS::ExactlyOnce,
        (true, _) => QoS::AtLeastOnce,
    }
}

fn encode_packet(
    write: impl FnOnce(&mut BytesMut) -> Result<usize, mqttbytes::Error>,
) -> Result<Vec<u8>> {
    let mut buffer = BytesMut::new();
    write(&mut buffer).map_err(|error| anyhow!("cannot encode a packet: {error:?}"))?;
    Ok(buffer.into())
}

fn parse_packet(input: &[u8]) -> Result<Option<(Packet, usize)>> {
    let Some((_, length)) = split_packet(input)? else {
        return Ok(None);
    };
    let packet = v4::read(&mut BytesMut::from(&input[..length]), length)
        .map_err(|error| anyhow!("the broker sent a malformed packet: {error:?}"))?;
    Ok(Some((packet, length)))
}

/// Returns the first packet's contents after its fixed header, and its total length, or `None` if
/// it is incomplete.
#[inline]
fn split_packet(input: &[u8]) -> Result<Option<(&[u8], usize)>> {
    let Some(rest) = input.get(1..) else { return Ok(None) };
    Ok(split_length_prefixed(rest)?.map(|(contents, length)| (contents, 1 + length)))
}

/// Returns the bytes that follow a variable-length prefix, and the total length including the
/// prefix, or `None` if incomplete.
#[inline]
fn split_length_prefixed(input: &[u8]) -> Result<Option<(&[u8], usize)>> {
    let mut remaining = 0;
    for digit in 0..MAX_LENGTH_BYTES {
        let Some(byte) = input.get(digit) else {
            return Ok(None);
        };
        remaining |= usize::from(byte & 0x7f) << (7 * digit);
        if byte & 0x80 == 0 {
            let start = 1 + digit;
            let end = start + remaining;
            return Ok(input.get(start..end).map(|contents| (contents, end)));
        }
    }
    bail!("the broker sent a malformed packet length")
}

/// Returns a PUBLISH packet's identifier (above QoS 0) and its body.
#[inline]
fn split_publish(first_byte: u8, contents: &[u8]) -> Option<(Option<[u8; 2]>, &[u8])> {
    let (topic_length, rest) = contents.split_first_chunk()?;
    let rest = rest.get(u16::from_be_bytes(*topic_length).into()..)?;
    if first_byte & QOS_MASK == 0 {
        return Some((None, rest));
    }
    rest.split_first_chunk().map(|(id, body)| (Some(*id), body))
}

struct MqttSession {
    is_version_5: bool,
}

impl Session for MqttSession {
    fn decode(
        &mut self,
        input: &[u8],
        output: &mut Vec<u8>,
        checker: &mut DeliveryChecker,
    ) -> Result<usize> {
        let mut consumed = 0;
        while let Some((contents, length)) = split_packet(&input[consumed..])? {
            let first_byte = input[consumed];
            consumed += length;
            match first_byte & TYPE_MASK {
                PUBLISH => {
                    let malformed = "the broker sent a malformed PUBLISH";
                    let (id, mut body) = split_publish(first_byte, contents).context(malformed)?;
                    if self.is_version_5 {
                        body = &body[split_length_prefixed(body)?.context(malformed)?.1..];
                    }
                    checker.record_delivery(PayloadHeader::from_body(body), body.len())?;
                    if let Some([high, low]) = id {
                        let response = if first_byte & QOS_MASK == QOS_2 { PUBREC } else { PUBACK };
                        output.extend_from_slice(&[response, 2, high, low]);
                    }
                }
                PUBACK | PUBCOMP => checker.confirmed += 1,
                step @ (PUBREC | PUBREL) => {
                    let [high, low] = *contents
                        .first_chunk()
                        .context("a PUBREC or PUBREL has no packet identifier")?;
                    let next = if step == PUBREC { PUBREL | PUBREL_FLAGS } else { PUBCOMP };
                    output.extend_from_slice(&[next, 2, high, low]);
                }
                other => bail!("the broker sent an unexpected packet of type {}", other >> 4),
            }
        }
        Ok(consumed)
    }

    fn close(&self, connection: &mut Transport) -> Result<()> {
        if self.is_version_5 { version5::disconnect(connection) } else { disconnect(connection) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::catalog::AMQP;
    use crate::client::decode_bytewise;

    #[test]
    fn a_long_publish_split_anywhere_is_counted_and_acked_once() {
        let mut publish = v4::Publish::new("a/b", QoS::AtLeastOnce, vec![0; 300]);
        publish.pkid = 515;
        let input = encode_packet(|buffer| publish.write(buffer)).unwrap();
        let ack = encode_packet(|buffer| v4::PubAck::new(515).write(buffer)).unwrap();
        let result = decode_bytewise(
            MqttSession { is_version_5: false },
            &Flow { size: 300, ..AMQP },
            &input,
        );
        assert_eq!(result.unwrap(), (1, ack));
    }
}

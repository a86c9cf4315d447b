//! The packets of MQTT 5 that differ from those of 3.1.1.

use anyhow::{Context, Result, ensure};
use mqttbytes::QoS;

use super::{CONNACK, build_user_name, new_client_id, split_packet};
use crate::args::BrokerArgs;
use crate::client::{CONTENT_TYPE, HEADERS};
use crate::scenario::{Feature, Flow, Protocol};
use crate::transport::Transport;

const CONNECT: u8 = 0x10;
const SUBSCRIBE: u8 = 0x82;
const SUBACK: u8 = 0x90;
const DISCONNECT: u8 = 0xe0;

/// The flags for a user name, a password and a clean start.
const CONNECT_FLAGS: u8 = 0xc2;

const CONTENT_TYPE_PROPERTY: u8 = 0x03;
const SESSION_EXPIRY_PROPERTY: u8 = 0x11;
const USER_PROPERTY: u8 = 0x26;

/// The expiry of a stored session, so that one left by an interrupted run is removed.
const SESSION_EXPIRY_S: u8 = 60;

pub fn connect(broker: &BrokerArgs, protocol: Protocol, is_stored: bool) -> Result<Transport> {
    let handshake = || {
        let mut connection = Transport::connect(broker, protocol)?;
        let expiry = encode_session_expiry(if is_stored { SESSION_EXPIRY_S } else { 0 });
        let names = [&new_client_id(), &build_user_name(broker), broker.password.reveal()]
            .map(encode_string)
            .concat();
        connection.send(&encode_packet(
            CONNECT,
            &[&encode_string("MQTT"), &[5, CONNECT_FLAGS, 0, 0], &expiry, &names],
        ))?;
        let reason = read_packet(&mut connection, CONNACK)?.get(1).copied();
        ensure!(reason == Some(0), "the broker refused with the reason code {reason:x?}");
        Ok(connection)
    };
    handshake().with_context(|| format!("MQTT 5 at {}", broker.get_address(protocol)))
}

pub fn subscribe(connection: &mut Transport, filter: &str, qos: QoS) -> Result<()> {
    connection.send(&encode_packet(
        SUBSCRIBE,
        &[&[0, 1], &encode_length_prefixed(&[]), &encode_string(filter), &[qos as u8]],
    ))?;
    let reason = read_packet(connection, SUBACK)?.pop();
    ensure!(reason == Some(qos as u8), "the broker did not grant a subscription at {qos:?}");
    Ok(())
}

/// Sends DISCONNECT with a session expiry of zero, which ends the session.
pub fn disconnect(connection: &mut Transport) -> Result<()> {
    connection.send(&encode_packet(DISCONNECT, &[&[0], &encode_session_expiry(0)]))
}

pub fn encode_publish_properties(flow: &Flow) -> Vec<u8> {
    let encode_user_property =
        |(name, value)| [vec![USER_PROPERTY], encode_string(name), encode_string(value)].concat();
    let properties = [
        vec![CONTENT_TYPE_PROPERTY],
        encode_string(CONTENT_TYPE),
        HEADERS.map(encode_user_property).concat(),
    ]
    .concat();
    encode_length_prefixed(if flow.feature == Feature::Properties { &properties } else { &[] })
}

fn read_packet(connection: &mut Transport, first_byte: u8) -> Result<Vec<u8>> {
    connection.wait_for_reply(|input| {
        ensure!(
            input.first().is_none_or(|&first| first == first_byte),
            "expected a packet whose first byte is {first_byte:#04x}"
        );
        Ok(split_packet(input)?.map(|(contents, length)| (contents.to_vec(), length)))
    })
}

fn encode_session_expiry(seconds: u8) -> Vec<u8> {
    encode_length_prefixed(&[SESSION_EXPIRY_PROPERTY, 0, 0, 0, seconds])
}

fn encode_packet(first_byte: u8, parts: &[&[u8]]) -> Vec<u8> {
    [vec![first_byte], encode_length_prefixed(&parts.concat())].concat()
}

fn encode_string(text: &str) -> Vec<u8> {
    [&(text.len() as u16).to_be_bytes(), text.as_bytes()].concat()
}

/// Prefixes `bytes` with their length as a variable byte integer.
fn encode_length_prefixed(bytes: &[u8]) -> Vec<u8> {
    let (mut prefix, mut remaining) = (Vec::new(), bytes.len());
    while remaining >= 0x80 {
        prefix.push(remaining as u8 | 0x80);
        remaining >>= 7;
    }
    [&prefix[..], &[remaining as u8], bytes].concat()
}

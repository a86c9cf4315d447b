//! An MQTT client that sends random packets in any version. rmqtt-codec validates the responses.

use bytes::BytesMut;
use rmqtt_codec::{v3, v5};
use tokio_util::codec::Decoder;
use trivium::broker::Protocol;
use trivium_mutate::{Rng, one_in, pick};

use crate::generators;
use crate::harness::FuzzClient;

const PUBACK: u8 = 0x40;
const PUBREC: u8 = 0x50;
const PUBREL: u8 = 0x62;
const PUBCOMP: u8 = 0x70;

struct Client {
    level: u8,
    has_connected: bool,
    /// The acknowledgements that the broker waits for, each with its packet identifier.
    pending_replies: Vec<(u8, u16)>,
}

pub fn create_client(random: &mut Rng) -> Box<dyn FuzzClient> {
    create_client_with_level(pick(random, &[3, 4, 5, 5]))
}

pub fn create_client_with_level(level: u8) -> Box<dyn FuzzClient> {
    Box::new(Client { level, has_connected: false, pending_replies: Vec::new() })
}

pub fn create_observer(level: u8) -> (Box<dyn FuzzClient>, Vec<u8>) {
    let client = Client { level, has_connected: true, pending_replies: Vec::new() };
    let (no_properties, id) =
        (client.encode_properties(Vec::new()), encode_string(format!("observer of level {level}")));
    let connect =
        encode_packet(0x10, &[&encode_string("MQTT"), &[level, 2, 0, 0], &no_properties, &id]);
    let subscribe = encode_packet(0x82, &[&[0, 1], &no_properties, &encode_string("#"), &[2]]);
    (Box::new(client), [connect, subscribe].concat())
}

fn encode_string(text: impl AsRef<[u8]>) -> Vec<u8> {
    [&(text.as_ref().len() as u16).to_be_bytes(), text.as_ref()].concat()
}

fn encode_varint(number: usize) -> Vec<u8> {
    match number {
        ..128 => vec![number as u8],
        _ => [vec![number as u8 | 128], encode_varint(number >> 7)].concat(),
    }
}

fn encode_packet(first_byte: u8, parts: &[&[u8]]) -> Vec<u8> {
    let body = parts.concat();
    [vec![first_byte], encode_varint(body.len()), body].concat()
}

fn generate_u32_property(id: u8, random: &mut Rng) -> Vec<u8> {
    [&[id][..], &(generators::generate_number(random) as u32).to_be_bytes()].concat()
}

fn generate_topic(random: &mut Rng) -> String {
    match (generators::generate_key(random, "/", &[]), random.u8(..100)) {
        (topic, 0..6) => format!("$delayed/{}/{topic}", generators::generate_number(random)),
        (topic, 6) => format!("{topic}.{}", "é".repeat(200)),
        (topic, _) if topic.is_empty() => "*".into(),
        (topic, _) => topic,
    }
}

fn generate_filter(random: &mut Rng) -> Vec<u8> {
    let (start, end) = (pick(random, &["", "", "", "$share/g/"]), pick(random, &["", "/#"]));
    let levels = generators::generate_key(random, "/", &["+"]);
    let is_all = levels.is_empty() || one_in(random, 5);
    encode_string(if is_all { format!("{start}#") } else { format!("{start}{levels}{end}") })
}

fn generate_message_properties(random: &mut Rng) -> Vec<Vec<u8>> {
    let mut properties = vec![
        vec![0x01, 0],
        generate_u32_property(0x02, random),
        [vec![0x03], encode_string("text/plain")].concat(),
        [vec![0x08], encode_string(generate_topic(random))].concat(),
        [vec![0x09], encode_string(vec![random.u8(..); pick(random, &[0, 5, 300])])].concat(),
    ];
    for (name, value) in generators::generate_headers(random) {
        properties
            .push([vec![0x26], encode_string(name), encode_string(value.to_string())].concat());
    }
    properties
}

impl Client {
    /// A list of properties, if this version has them.
    fn encode_properties(&self, properties: Vec<u8>) -> Vec<u8> {
        if self.level == 5 {
            [encode_varint(properties.len()), properties].concat()
        } else {
            Vec::new()
        }
    }

    fn is_valid(&self, packet: &[u8]) -> bool {
        let decodes = |mut bytes: BytesMut| match self.level {
            5 => matches!(v5::Codec::new(0, 0).decode(&mut bytes), Ok(Some(_))),
            _ => matches!(v3::Codec::new(0).decode(&mut bytes), Ok(Some(_))),
        };
        // rmqtt-codec rejects a Message Expiry Interval of zero, which the specification allows.
        let decodes_with_nonzero_expiry = |offset: usize| {
            let mut bytes = BytesMut::from(packet);
            bytes[offset + 4] = 1;
            decodes(bytes)
        };
        decodes(packet.into())
            || memchr::memmem::find_iter(packet, b"\x02\0\0\0\0").any(decodes_with_nonzero_expiry)
    }

    fn sample_properties(&self, random: &mut Rng, properties: Vec<Vec<u8>>) -> Vec<u8> {
        self.encode_properties(
            properties.into_iter().filter(|_| one_in(random, 3)).flatten().collect(),
        )
    }

    fn generate_connect(&self, random: &mut Rng) -> Vec<u8> {
        let name = encode_string(if self.level == 3 { "MQIsdp" } else { "MQTT" });
        let connect_properties = vec![
            generate_u32_property(0x11, random),
            vec![0x21, 0, random.u8(1..4)],
            vec![0x22, 0, random.u8(..3)],
            vec![0x27, 0, 0, random.u8(..4), random.u8(1..)],
        ];
        let (usual, connect_properties) = (
            pick(random, &["a", "b", "c", "d"]),
            self.sample_properties(random, connect_properties),
        );
        let (mut flags, mut payload) = (
            pick(random, &[0, 0, 2]),
            encode_string(generators::maybe_replace_name(random, usual)),
        );
        if random.bool() {
            flags |= 4 | random.u8(..3) << 3 | random.u8(..2) << 5;
            let properties =
                [generate_message_properties(random), vec![generate_u32_property(0x18, random)]]
                    .concat();
            let will = [
                self.sample_properties(random, properties),
                encode_string(generate_topic(random)),
                encode_string("gone"),
            ];
            payload.extend(will.concat());
        }
        if random.bool() {
            flags |= 0xc0;
            payload.extend(
                [encode_string(pick(random, &["guest", "/:guest"])), encode_string("guest")]
                    .concat(),
            );
        }
        encode_packet(0x10, &[&name, &[self.level, flags, 0, 60], &connect_properties, &payload])
    }

    fn generate_publish(&self, random: &mut Rng) -> Vec<u8> {
        let (qos, mut properties) = (random.u8(..3), generate_message_properties(random));
        properties.push(vec![0x23, 0, random.u8(1..3)]);
        let is_aliased = self.level == 5 && one_in(random, 30);
        let topic = encode_string(if is_aliased { String::new() } else { generate_topic(random) });
        let properties = match is_aliased {
            true => self.encode_properties(vec![0x23, 0, 1]),
            false => self.sample_properties(random, properties),
        };
        let id = if qos == 0 { Vec::new() } else { vec![0, random.u8(1..20)] };
        let flags =
            u8::from(qos > 0 && one_in(random, 9)) << 3 | qos << 1 | one_in(random, 4) as u8;
        encode_packet(0x30 | flags, &[&topic, &id, &properties, &generators::generate_body(random)])
    }

    fn generate_subscribe(&self, random: &mut Rng) -> Vec<u8> {
        let mut filters = Vec::new();
        for _ in 0..random.u8(1..4) {
            let filter = generate_filter(random);
            let no_local = !filter[2..].starts_with(b"$share") && one_in(random, 4);
            let v5_options = u8::from(no_local) << 2 | random.u8(..2) << 3 | random.u8(..3) << 4;
            filters.extend(filter);
            filters.push(random.u8(..3) | if self.level == 5 { v5_options } else { 0 });
        }
        let identifier =
            [vec![0x0b], encode_varint(pick(random, &[1, 2, 200, (1 << 28) - 1]))].concat();
        encode_packet(
            0x82,
            &[&[0, 30], &self.sample_properties(random, vec![identifier]), &filters],
        )
    }

    fn generate_ack(&mut self, random: &mut Rng) -> Vec<u8> {
        let (kind, id) = match self.pending_replies.is_empty() || one_in(random, 20) {
            true => (pick(random, &[PUBACK, PUBREC, PUBREL, PUBCOMP]), random.u16(1..9)),
            false => self.pending_replies.remove(random.usize(..self.pending_replies.len().min(3))),
        };
        let rejects = self.level == 5 && kind <= PUBREC && one_in(random, 9);
        encode_packet(kind, &[&id.to_be_bytes(), if rejects { &[0x80] } else { &[] }])
    }
}

impl FuzzClient for Client {
    fn protocol(&self) -> Protocol {
        Protocol::Mqtt
    }

    fn generate_frames(&mut self, random: &mut Rng) -> Vec<u8> {
        if !std::mem::replace(&mut self.has_connected, true) {
            return self.generate_connect(random);
        }
        match random.u8(..60) {
            0..22 if !self.pending_replies.is_empty() => self.generate_ack(random),
            22 => self.generate_ack(random),
            23..32 => self.generate_subscribe(random),
            32..37 => encode_packet(
                0xa2,
                &[&[0, 31], &self.encode_properties(Vec::new()), &generate_filter(random)],
            ),
            37 => encode_packet(0xc0, &[]),
            38 if self.level == 5 => {
                let (reason, expiry) = (pick(random, &[0, 4]), generate_u32_property(0x11, random));
                encode_packet(0xe0, &[&[reason], &self.sample_properties(random, vec![expiry])])
            }
            38 => encode_packet(0xe0, &[]),
            _ => (0..random.u8(1..4)).flat_map(|_| self.generate_publish(random)).collect(),
        }
    }

    fn handle_frames(&mut self, mut frames: &[u8]) -> Result<(), String> {
        while !frames.is_empty() {
            let digits = 1 + frames[1..].iter().take_while(|&&digit| digit >= 128).count();
            let len = frames[1..=digits]
                .iter()
                .rfold(0, |len, digit| len << 7 | usize::from(digit & 127));
            let packet = frames.split_off(..1 + digits + len).ok_or("a packet is truncated")?;
            if !self.is_valid(packet) {
                return Err(packet[..packet.len().min(400)].escape_ascii().to_string());
            }
            let body = &packet[1 + digits..];
            let number = |offset: usize| u16::from_be_bytes([body[offset], body[offset + 1]]);
            self.pending_replies.extend(match packet[0] & 0xf6 {
                0x32 => Some((PUBACK, number(2 + usize::from(number(0))))),
                0x34 => Some((PUBREC, number(2 + usize::from(number(0))))),
                PUBREC => Some((PUBREL, number(0))),
                PUBREL => Some((PUBCOMP, number(0))),
                _ => None,
            });
        }
        Ok(())
    }
}

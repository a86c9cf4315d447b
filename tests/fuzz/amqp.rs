//! An AMQP client that sends random methods on two channels.

use trivium::broker::adapter::DIRECT_REPLY_TO;
use trivium::broker::{Properties, Protocol, TableBuf, Value};
use trivium_mutate::{Rng, one_in, pick, pick_boundary_value};

use crate::generators::{self, EXCHANGES, FieldValue, Fields};
use crate::harness::FuzzClient;
use crate::tables;

/// The minimum `frame_max`, so that many bodies take several frames.
const FRAME_MAX: u32 = 4096;

/// A method's payload, to which arguments are added.
struct Method(Vec<u8>);

fn build_method(class: u16, id: u16) -> Method {
    Method([class.to_be_bytes(), id.to_be_bytes()].concat())
}

/// Starts a method whose first argument is the obsolete `ticket` field.
fn build_ticketed_method(class: u16, id: u16) -> Method {
    build_method(class, id).with_raw([0, 0])
}

impl Method {
    fn with_raw(mut self, bytes: impl AsRef<[u8]>) -> Self {
        self.0.extend_from_slice(bytes.as_ref());
        self
    }

    fn with_short_string(self, text: impl AsRef<str>) -> Self {
        self.with_raw([text.as_ref().len() as u8]).with_raw(text.as_ref())
    }

    fn with_long_string(self, bytes: &[u8]) -> Self {
        self.with_raw((bytes.len() as u32).to_be_bytes()).with_raw(bytes)
    }

    fn with_table(self, pairs: Fields) -> Self {
        self.with_long_string(build_table(pairs).as_table().as_bytes())
    }

    fn generate_frame(self, channel: u16) -> Vec<u8> {
        build_frame(1, channel, &self.0)
    }
}

fn build_frame(kind: u8, channel: u16, payload: &[u8]) -> Vec<u8> {
    Method(vec![kind]).with_raw(channel.to_be_bytes()).with_long_string(payload).with_raw([0xCE]).0
}

fn build_table(pairs: Fields) -> TableBuf {
    pairs.into_iter().fold(TableBuf::default(), |table, (name, value)| match &value {
        FieldValue::Number(number) => table.with(name, *number),
        FieldValue::Flag(flag) => table.with(name, *flag),
        FieldValue::Text(text) => table.with(name, text.as_str()),
    })
}

/// Generates flags, of which bit `i` is set with probability `1 / odds[i]`.
fn generate_flags(random: &mut Rng, odds: &[u32]) -> [u8; 1] {
    [odds.iter().rfold(0, |bits, &denominator| bits << 1 | u8::from(one_in(random, denominator)))]
}

fn build_handshake() -> Vec<u8> {
    let capabilities =
        ["consumer_cancel_notify", "connection.blocked", "authentication_failure_close"];
    let capabilities = build_table(capabilities.map(|name| (name, FieldValue::Flag(true))).into());
    let properties = TableBuf::default().with("capabilities", &capabilities);
    let start_ok = build_method(10, 11)
        .with_long_string(properties.as_table().as_bytes())
        .with_short_string("PLAIN");
    [
        b"AMQP\0\0\x09\x01".into(),
        start_ok.with_long_string(b"\0guest\0guest").with_short_string("en_US").generate_frame(0),
        build_method(10, 31)
            .with_raw([0, 9])
            .with_raw(FRAME_MAX.to_be_bytes())
            .with_raw([0, 0])
            .generate_frame(0),
        build_method(10, 40).with_short_string("/").with_raw([0, 0]).generate_frame(0),
    ]
    .concat()
}

#[derive(Default)]
struct Client {
    has_connected: bool,
    channels: [Channel; 2],
    /// The replies to the broker's `close` methods.
    pending_replies: Vec<u8>,
}

#[derive(Default)]
struct Channel {
    is_open: bool,
    is_transactional: bool,
    tags: Vec<u64>,
}

pub fn create_client(_: &mut Rng) -> Box<dyn FuzzClient> {
    Box::new(Client::default())
}

pub fn create_observer() -> (Box<dyn FuzzClient>, Vec<u8>) {
    let name = "observer";
    let frames = [
        build_handshake(),
        build_method(20, 10).with_short_string("").generate_frame(1),
        build_ticketed_method(50, 10)
            .with_short_string(name)
            .with_raw([4])
            .with_long_string(b"")
            .generate_frame(1),
        build_ticketed_method(50, 20)
            .with_short_string(name)
            .with_short_string("amq.topic")
            .with_short_string("#")
            .with_raw([0])
            .with_long_string(b"")
            .generate_frame(1),
        build_ticketed_method(60, 20)
            .with_short_string(name)
            .with_short_string("")
            .with_raw([2])
            .with_long_string(b"")
            .generate_frame(1),
    ];
    (Box::new(Client::default()), frames.concat())
}

impl FuzzClient for Client {
    fn protocol(&self) -> Protocol {
        Protocol::Amqp
    }

    fn generate_frames(&mut self, random: &mut Rng) -> Vec<u8> {
        if !std::mem::replace(&mut self.has_connected, true) {
            return build_handshake();
        }
        let (mut frames, number) = (std::mem::take(&mut self.pending_replies), random.u16(1..=2));
        let channel = &mut self.channels[usize::from(number) - 1];
        if !channel.is_open {
            *channel = Channel { is_open: true, ..Channel::default() };
            frames.extend(build_method(20, 10).with_short_string("").generate_frame(number));
        }
        frames.extend(match random.u8(..100) {
            0..30 => (0..random.u8(1..5)).flat_map(|_| generate_publish(random, number)).collect(),
            30..60 => generate_topology_method(random).generate_frame(number),
            60..99 => channel.generate_consumer_method(random).generate_frame(number),
            _ => pick(
                random,
                &[build_frame(8, 0, b""), build_method(10, 50).with_raw([0; 7]).generate_frame(0)],
            ),
        });
        frames
    }

    fn handle_frames(&mut self, mut frames: &[u8]) -> Result<(), String> {
        while let Some((&[kind, _, number, a, b, c, d], rest)) = frames.split_first_chunk() {
            let len = u32::from_be_bytes([a, b, c, d]) as usize;
            let Some((payload, [0xCE, rest @ ..])) = rest.split_at_checked(len) else { break };
            frames = rest;
            let channel = self.channels.get_mut(usize::from(number).wrapping_sub(1));
            let tag = |bytes: &[u8]| u64::from_be_bytes(*bytes.first_chunk().unwrap());
            match (kind, payload, channel) {
                (1, [0, 10, 0, 50, ..], _) => {
                    self.pending_replies.extend(build_method(10, 51).generate_frame(0))
                }
                (1, [0, 20, 0, 40, ..], Some(channel)) => {
                    channel.is_open = false;
                    self.pending_replies.extend(build_method(20, 41).generate_frame(number.into()));
                }
                (1, [0, 60, 0, 60, len, rest @ ..], Some(channel)) => {
                    channel.tags.push(tag(&rest[usize::from(*len)..]))
                }
                (1, [0, 60, 0, 71, rest @ ..], Some(channel)) => channel.tags.push(tag(rest)),
                (2, ..) => {
                    Properties::parse(&payload[12..]).map_err(|error| error.to_string())?;
                }
                (3, ..) if len > FRAME_MAX as usize => {
                    return Err("a body frame exceeds frame_max".into());
                }
                _ => {}
            }
        }
        frames.is_empty().then_some(()).ok_or_else(|| frames.escape_ascii().to_string())
    }
}

impl Channel {
    fn generate_consumer_method(&mut self, random: &mut Rng) -> Method {
        let consumer = pick(random, &["", "", "", "a", "b"]);
        match random.u8(..32) {
            0..12 if !self.tags.is_empty() => {
                let known = self.tags.remove(random.usize(..self.tags.len()));
                let tag = if one_in(random, 30) { pick_boundary_value(random) } else { known };
                let (id, [flags]) = (pick(random, &[80, 90, 120]), generate_flags(random, &[3, 2]));
                if id != 90 && flags & 1 != 0 {
                    self.tags.retain(|&other| other > tag);
                }
                build_method(60, id).with_raw(tag.to_be_bytes()).with_raw([flags])
            }
            12..18 if self.is_transactional => build_method(90, pick(random, &[20, 20, 30])),
            18 => {
                self.is_transactional = true;
                build_method(90, 10)
            }
            19 => build_method(85, 10).with_raw(generate_flags(random, &[4])),
            20 | 21 => build_method(60, 10)
                .with_raw([0, 0, 0, 0, 0, random.u8(..4)])
                .with_raw(generate_flags(random, &[2])),
            22 | 23 => build_method(60, 30)
                .with_short_string(consumer)
                .with_raw(generate_flags(random, &[4])),
            24 => build_method(60, pick(random, &[100, 110])).with_raw([1]),
            25 => {
                self.is_open = false;
                build_method(20, 40).with_raw([0; 7])
            }
            26 => build_ticketed_method(60, 20)
                .with_short_string(DIRECT_REPLY_TO)
                .with_short_string("")
                .with_raw([2])
                .with_long_string(b""),
            _ if random.bool() => build_ticketed_method(60, 70)
                .with_short_string(generators::generate_queue_name(random))
                .with_raw(generate_flags(random, &[4])),
            _ => {
                let name = pick(random, &["x-priority", "x-consumer-timeout", "other"]);
                let consume = build_ticketed_method(60, 20)
                    .with_short_string(generators::generate_queue_name(random))
                    .with_short_string(consumer);
                let argument = (name, FieldValue::Number(generators::generate_number(random)));
                consume.with_raw(generate_flags(random, &[9, 4, 20, 9])).with_table(vec![argument])
            }
        }
    }
}

fn generate_topology_method(random: &mut Rng) -> Method {
    let (queue, source) =
        (generators::generate_queue_name(random), generators::generate_exchange_name(random));
    let (key, (name, kind)) =
        (generators::generate_key(random, ".", &["*", "#"]), pick(random, &EXCHANGES));
    let arguments =
        if one_in(random, 4) { generators::generate_headers(random) } else { Vec::new() };
    match random.u8(..24) {
        0..8 => {
            let flags = generate_flags(random, &[20, 2, 12, 8, 9]);
            build_ticketed_method(50, 10)
                .with_short_string(queue)
                .with_raw(flags)
                .with_table(generators::generate_queue_arguments(random))
        }
        8..12 => {
            let mut arguments = vec![
                ("x-delayed-type", FieldValue::Text("topic".into())),
                ("x-cache-size", FieldValue::Number(2)),
            ];
            let alternate = ("alternate-exchange", FieldValue::Text(source));
            arguments.extend(one_in(random, 4).then_some(alternate));
            let flags = generate_flags(random, &[20, 2, 8, 20, 9]);
            build_ticketed_method(40, 10)
                .with_short_string(name)
                .with_short_string(kind)
                .with_raw(flags)
                .with_table(arguments)
        }
        12..18 => build_ticketed_method(50, 20)
            .with_short_string(queue)
            .with_short_string(source)
            .with_short_string(key)
            .with_raw([0])
            .with_table(arguments),
        18 | 19 => {
            let bind = build_ticketed_method(40, pick(random, &[30, 30, 40]))
                .with_short_string(generators::generate_exchange_name(random));
            bind.with_short_string(source)
                .with_short_string(key)
                .with_raw([0])
                .with_table(arguments)
        }
        20 => build_ticketed_method(50, 50)
            .with_short_string(queue)
            .with_short_string(source)
            .with_short_string(key)
            .with_table(arguments),
        21 => build_ticketed_method(50, 30).with_short_string(queue).with_raw([0]),
        22 => build_ticketed_method(50, 40)
            .with_short_string(queue)
            .with_raw(generate_flags(random, &[4, 4, 9])),
        _ => build_ticketed_method(40, 20)
            .with_short_string(name)
            .with_raw(generate_flags(random, &[4, 9])),
    }
}

fn generate_publish(random: &mut Rng, channel: u16) -> Vec<u8> {
    let (exchange, key) = match random.bool() {
        true => (String::new(), generators::generate_queue_name(random)),
        false => {
            (generators::generate_exchange_name(random), generators::generate_key(random, ".", &[]))
        }
    };
    let mut headers = build_table(generators::generate_headers(random));
    if one_in(random, 4) {
        let name = pick(random, &["x-death", "CC", "BCC", "x-delay", "x-deduplication-header"]);
        headers.push(name, Value::Array(tables::generate_array(random, 2).as_array()));
    }
    let (expiration, id) = (
        generators::generate_number(random).to_string(),
        generators::maybe_replace_name(random, "id"),
    );
    let properties = Properties {
        headers: Some(headers.as_table()),
        delivery_mode: pick(random, &[None, Some(1), Some(2), Some(2)]),
        priority: pick(random, &[None, Some(1), Some(255)]),
        expiration: one_in(random, 5).then_some(expiration.as_bytes()),
        reply_to: one_in(random, 40).then_some(DIRECT_REPLY_TO.as_bytes()),
        correlation_id: pick(random, &[None, Some(id.as_bytes()), Some(b"\xff")]),
        content_type: pick(random, &[None, Some(id.as_bytes())]),
        ..Properties::default()
    };
    let body = generators::generate_body(random);
    let header = build_method(60, 0)
        .with_raw((body.len() as u64).to_be_bytes())
        .with_raw(properties.to_vec());
    let mut frames = build_ticketed_method(60, 40)
        .with_short_string(exchange)
        .with_short_string(key)
        .with_raw(generate_flags(random, &[3]))
        .generate_frame(channel);
    frames.extend(build_frame(2, channel, &header.0));
    body.chunks(FRAME_MAX as usize - 8)
        .for_each(|chunk| frames.extend(build_frame(3, channel, chunk)));
    frames
}

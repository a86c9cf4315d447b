//! A STOMP client that sends random frames in any version.

use memchr::memmem;
use trivium::broker::Protocol;
use trivium_mutate::{Rng, one_in, pick};

use crate::generators::{self, FieldValue, Fields};
use crate::harness::FuzzClient;

#[derive(Default)]
struct Client {
    has_connected: bool,
    subscriptions: Vec<u16>,
    transactions: Vec<u16>,
    /// The ids as received, still escaped.
    message_ids: Vec<String>,
}

pub fn create_client(_: &mut Rng) -> Box<dyn FuzzClient> {
    Box::new(Client::default())
}

pub fn create_observer() -> (Box<dyn FuzzClient>, Vec<u8>) {
    let handshake = b"CONNECT\n\n\0SUBSCRIBE\nid:1\ndestination:/topic/#\n\n\0";
    (Box::new(Client::default()), handshake.into())
}

fn format_headers(pairs: Fields) -> String {
    let escape = |value: FieldValue| value.to_string().replace('\n', "\\n").replace(':', "\\c");
    pairs.into_iter().map(|(name, value)| format!("\n{name}:{}", escape(value))).collect()
}

/// Includes each of the `headers` with probability `1 / denominator`.
fn sample_headers(random: &mut Rng, denominator: u32, headers: &[&str]) -> String {
    headers
        .iter()
        .filter(|_| one_in(random, denominator))
        .flat_map(|header| ["\n", header])
        .collect()
}

fn generate_destination(random: &mut Rng, wildcards: &[&str]) -> String {
    let (queue, key) =
        (generators::generate_queue_name(random), generators::generate_key(random, ".", wildcards));
    let text = match random.u8(..20) {
        0..7 => format!("/queue/{queue}"),
        7 => format!("/amq/queue/{queue}"),
        8 => format!("/exchange/{}/{key}", generators::generate_exchange_name(random)),
        9 => format!("/exchange/amq.fanout/{key}"),
        10 => format!("/topic/{key}/%2F"),
        _ => format!("/topic/{key}"),
    };
    let arguments =
        if one_in(random, 5) { generators::generate_queue_arguments(random) } else { Vec::new() };
    format_headers([vec![("destination", FieldValue::Text(text))], arguments].concat())
}

fn remove_random(random: &mut Rng, ids: &mut Vec<u16>) -> u16 {
    ids.swap_remove(random.usize(..ids.len()))
}

impl Client {
    fn generate_transaction_header(&self, random: &mut Rng) -> String {
        let id = random.choice(&self.transactions).filter(|_| random.bool());
        id.map_or(String::new(), |id| format!("\ntransaction:{id}"))
    }

    fn generate_send(&self, random: &mut Rng) -> Vec<u8> {
        let (body, expiration) =
            (generators::generate_body(random), generators::generate_number(random));
        let optional =
            ["priority:3", "reply-to:/temp-queue/t", &format!("expiration:{expiration}")];
        let mut head = format!(
            "SEND{}{}",
            generate_destination(random, &[]),
            format_headers(generators::generate_headers(random))
        );
        head += &sample_headers(random, 2, &["persistent:true", "receipt:r"]);
        head += &(sample_headers(random, 6, &optional) + &self.generate_transaction_header(random));
        if body.starts_with(b"\0") || random.bool() {
            head += &format!("\ncontent-length:{}", body.len());
        }
        [head.as_bytes(), b"\n\n", &body, b"\0"].concat()
    }

    fn generate_subscribe(&mut self, random: &mut Rng) -> String {
        let (id, destination) = (random.u16(..4), generate_destination(random, &["*", "#"]));
        if let Some(known) = self.subscriptions.iter().position(|&other| other == id) {
            self.subscriptions.swap_remove(known);
            return format!("UNSUBSCRIBE\nid:{id}{}", sample_headers(random, 5, &["durable:true"]));
        }
        self.subscriptions.push(id);
        let ack = pick(random, &["auto", "client", "client", "client-individual"]);
        let options = ["durable:true", "auto-delete:false", "prefetch-count:2", "x-priority:1"];
        format!("SUBSCRIBE\nid:{id}\nack:{ack}{destination}{}", sample_headers(random, 4, &options))
    }

    fn generate_settlement(&mut self, random: &mut Rng) -> String {
        let index = random.usize(..self.message_ids.len().min(4));
        let id = self.message_ids.remove(index);
        let subscription = id.split('@').next();
        let earlier = self
            .message_ids
            .extract_if(..index, |other_id| other_id.split('@').next() == subscription);
        earlier.for_each(drop);
        let command = pick(random, &["ACK", "ACK", "NACK", "NACK\nrequeue:false"]);
        format!("{command}\nid:{id}\nmessage-id:{id}{}", self.generate_transaction_header(random))
    }
}

impl FuzzClient for Client {
    fn protocol(&self) -> Protocol {
        Protocol::Stomp
    }

    fn generate_frames(&mut self, random: &mut Rng) -> Vec<u8> {
        let head = match random.u8(..100) {
            _ if !std::mem::replace(&mut self.has_connected, true) => {
                let optional = ["login:guest\npasscode:guest", "heart-beat:1,1", "host:localhost"];
                let (command, minor) = (pick(random, &["CONNECT", "STOMP"]), random.u8(..3));
                format!(
                    "{command}\naccept-version:1.{minor}{}",
                    sample_headers(random, 2, &optional)
                )
            }
            0..30 if !self.message_ids.is_empty() => self.generate_settlement(random),
            30..50 => self.generate_subscribe(random),
            50..58 if !self.transactions.is_empty() => {
                let command = pick(random, &["COMMIT", "ABORT"]);
                format!("{command}\ntransaction:{}", remove_random(random, &mut self.transactions))
            }
            58..65 => {
                let id = self.transactions.push_mut(random.u16(..));
                format!("BEGIN\ntransaction:{id}")
            }
            65 => "DISCONNECT".into(),
            _ => return (0..random.u8(1..4)).flat_map(|_| self.generate_send(random)).collect(),
        };
        let frame = head
            + &sample_headers(random, 6, &["receipt:r"])
            + pick(random, &["\n\n\0", "\n\n\0\n"]);
        frame.replace('\n', pick(random, &["\n", "\n", "\r\n"])).into()
    }

    fn handle_frames(&mut self, mut frames: &[u8]) -> Result<(), String> {
        while !frames.is_empty() {
            let malformed = || frames[..frames.len().min(400)].escape_ascii().to_string();
            let end = memmem::find(frames, b"\n\n").ok_or_else(malformed)?;
            let head = str::from_utf8(&frames[..end]).map_err(|_| malformed())?;
            let mut headers = head.split('\n').skip(1);
            let header = |name| headers.clone().find_map(|line| line.strip_prefix(name));
            let len =
                header("content-length:").map_or(Ok(0), str::parse).map_err(|_| malformed())?;
            self.message_ids.extend(header("message-id:").map(String::from));
            let is_valid = !head.contains('\0') && headers.all(|line| line.contains(':'));
            let rest = frames.get(end + 2 + len..).and_then(|rest| rest.strip_prefix(b"\0\n"));
            frames = rest.filter(|_| is_valid).ok_or_else(malformed)?;
        }
        Ok(())
    }
}

//! The event loop that moves messages over every connection of a scenario.

use std::collections::VecDeque;
use std::io::ErrorKind;
use std::mem;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use hdrhistogram::Histogram;
use mio::{Events, Poll, Token};

use super::window::Window;
use super::{Batch, DeliveryChecker};
use crate::client::{Client, Session};
use crate::scenario::Flow;
use crate::transport::PolledTransport;

/// The maximum wait of one poll, which bounds how late a deadline or an interrupt is noticed.
const MAX_WAIT: Duration = Duration::from_millis(50);

/// The maximum number of events from one poll. Any others are returned by the next.
const EVENTS_PER_POLL: usize = 1024;

/// Latencies are recorded with a precision of 0.1%.
pub const LATENCY_DIGITS: u8 = 3;

/// Drives the publishers and consumers of a scenario.
pub struct EventLoop {
    flow: Flow,
    poll: Poll,
    events: Events,
    peers: Vec<Peer>,
    /// Clients that stay connected, and are never read.
    stalled_consumers: Vec<Client>,
    routes: Vec<Route>,
    /// Peers that may have work. Readiness is edge-triggered, so a peer stays here until a read has
    /// drained its socket.
    ready: VecDeque<usize>,
    epoch: Instant,
    /// When the first message was sent, relative to `epoch`.
    first_send_time: Option<Duration>,
    last_progress: Instant,
    timeout: Duration,
    delivered: u64,
    confirmed: u64,
    latency_ns: Histogram<u64>,
}

struct Peer {
    connection: PolledTransport,
    session: Box<dyn Session>,
    checker: DeliveryChecker,
    route: usize,
    /// The peer's consumer index in the route's window, if its deliveries are counted.
    consumer: Option<usize>,
    is_ready: bool,
    /// The broker has closed its side. No later event repeats that, so the peer is read until EOF.
    is_closing: bool,
}

struct Route {
    window: Window,
    /// Each publisher's index among the peers, and its batch.
    publishers: Vec<(usize, Batch)>,
    next_publisher: usize,
    first_consumer: Option<usize>,
}

impl EventLoop {
    /// Creates an idle event loop, whose routes each carry at most `quota` messages.
    pub fn new(flow: &Flow, quota: u64, timeout: Duration) -> Result<Self> {
        let route = |_| Route {
            window: Window::new(flow, quota),
            publishers: Vec::new(),
            next_publisher: 0,
            first_consumer: None,
        };
        Ok(Self {
            flow: *flow,
            poll: Poll::new()?,
            events: Events::with_capacity(EVENTS_PER_POLL),
            peers: Vec::new(),
            stalled_consumers: Vec::new(),
            first_send_time: None,
            routes: (0..flow.routes).map(route).collect(),
            ready: VecDeque::new(),
            epoch: Instant::now(),
            last_progress: Instant::now(),
            timeout,
            delivered: 0,
            confirmed: 0,
            latency_ns: Histogram::new(LATENCY_DIGITS)?,
        })
    }

    pub fn add_publisher(&mut self, route: usize, client: Client, batch: Batch) -> Result<()> {
        let publishers = &mut self.routes[route].publishers;
        publishers.push((self.peers.len(), batch.for_publisher(publishers.len())));
        self.add_peer(route, client, None)
    }

    pub fn add_consumer(&mut self, route: usize, client: Client) -> Result<()> {
        // Consumers that share the messages count as one in the window.
        let first = self.routes[route].first_consumer.filter(|_| self.flow.is_shared());
        let consumer = first.unwrap_or_else(|| self.routes[route].window.add_consumer());
        self.routes[route].first_consumer.get_or_insert(consumer);
        self.add_peer(route, client, Some(consumer))
    }

    /// Adds an intermediate consumer, whose deliveries are checked but not counted.
    pub fn add_intermediate_consumer(&mut self, route: usize, client: Client) -> Result<()> {
        self.add_peer(route, client, None)
    }

    pub fn add_stalled_consumer(&mut self, client: Client) {
        self.stalled_consumers.push(client);
    }

    fn add_peer(&mut self, route: usize, client: Client, consumer: Option<usize>) -> Result<()> {
        let index = self.peers.len();
        self.peers.push(Peer {
            connection: client.connection.into_polled(self.poll.registry(), Token(index))?,
            session: client.session,
            checker: DeliveryChecker::new(&self.flow),
            route,
            consumer,
            is_ready: true,
            is_closing: false,
        });
        self.ready.push_back(index);
        self.last_progress = Instant::now();
        Ok(())
    }

    /// Serves each ready connection once, waiting briefly if there is none.
    pub fn poll_once(&mut self) -> Result<()> {
        // A fixed rate needs finer timing than a poll timeout provides.
        let is_paced = self.flow.rate.is_some();
        let wait = if self.ready.is_empty() && !is_paced { MAX_WAIT } else { Duration::ZERO };
        match self.poll.poll(&mut self.events, Some(wait)) {
            Err(error) if error.kind() == ErrorKind::Interrupted => return Ok(()),
            result => result?,
        }
        for event in &self.events {
            let peer = &mut self.peers[event.token().0];
            peer.is_closing |= event.is_read_closed();
            if !mem::replace(&mut peer.is_ready, true) {
                self.ready.push_back(event.token().0);
            }
        }
        for _ in 0..self.ready.len() {
            let Some(index) = self.ready.pop_front() else {
                break;
            };
            self.receive(index)?;
            self.publish(self.peers[index].route)?;
        }
        if is_paced {
            (0..self.routes.len()).try_for_each(|route| self.publish(route))?;
        }
        if self.last_progress.elapsed() > self.timeout
            && let Some(window) = self.find_incomplete_window()
        {
            bail!(
                "the broker stalled or lost messages: no progress for {:?}, with {window}",
                self.timeout
            );
        }
        Ok(())
    }

    /// Reads only once, so that the freed credit is used before the broker runs out of messages.
    fn receive(&mut self, index: usize) -> Result<()> {
        let peer = &mut self.peers[index];
        peer.is_ready = peer.connection.fill_buffer()? || peer.is_closing;
        if peer.is_ready {
            self.ready.push_back(index);
        }
        let now = Instant::now();
        peer.connection
            .decode(|input, output| peer.session.decode(input, output, &mut peer.checker))?;
        peer.connection.flush()?;

        let delivered = mem::take(&mut peer.checker.delivered);
        let confirmed = mem::take(&mut peer.checker.confirmed);
        if delivered + confirmed > 0 {
            self.last_progress = now;
        }
        let window = &mut self.routes[peer.route].window;
        window.record_confirms(confirmed)?;
        self.confirmed += confirmed;
        let samples = peer.checker.sampled_ns.drain(..);
        if let Some(consumer) = peer.consumer {
            window.record_deliveries(consumer, delivered)?;
            self.delivered += delivered;
            let now_ns = (now - self.epoch).as_nanos() as u64;
            for sent_ns in samples {
                let latency_ns = now_ns
                    .checked_sub(sent_ns)
                    .context("a message was delivered before its due time")?;
                self.latency_ns.record(latency_ns)?;
            }
        }
        Ok(())
    }

    /// Publishes as much as a route's window allows. A congested publisher pauses the route until
    /// its socket is writable.
    fn publish(&mut self, route: usize) -> Result<()> {
        let route = &mut self.routes[route];
        let pacing = self.flow.rate.map(|rate| {
            (rate as f64, *self.first_send_time.get_or_insert_with(|| self.epoch.elapsed()))
        });
        let due_count = pacing.map_or(u64::MAX, |(rate, first_send_time)| {
            ((self.epoch.elapsed() - first_send_time).as_secs_f64() * rate) as u64
        });
        while let Some((peer, batch)) = route.publishers.get_mut(route.next_publisher)
            && let connection = &mut self.peers[*peer].connection
            && !connection.is_congested()
            && let Some(count) = route.window.claim_credit(due_count)
        {
            // Latency counts from the scheduled send time, so that it includes delay caused by
            // back-pressure.
            let get_scheduled_time = |(rate, first_send_time)| {
                first_send_time + Duration::from_secs_f64(route.window.sent() as f64 / rate)
            };
            let sent = pacing.map_or_else(|| self.epoch.elapsed(), get_scheduled_time);
            connection.send(batch.prepare_messages(count, sent.as_nanos() as u64))?;
            route.next_publisher = (route.next_publisher + 1) % route.publishers.len();
        }
        Ok(())
    }

    /// Deliveries so far, to all consumers together.
    pub fn delivered(&self) -> u64 {
        self.delivered
    }

    /// Messages confirmed so far.
    pub fn confirmed(&self) -> u64 {
        self.confirmed
    }

    /// The latencies sampled since the last call, in nanoseconds.
    pub fn take_latency(&mut self) -> Histogram<u64> {
        let empty = Histogram::new_from(&self.latency_ns);
        mem::replace(&mut self.latency_ns, empty)
    }

    /// The time since the event loop was created.
    pub fn elapsed(&self) -> Duration {
        self.epoch.elapsed()
    }

    pub fn stop_publishing(&mut self) {
        self.routes.iter_mut().for_each(|route| route.window.close());
    }

    /// Whether publishing is over, and every message has its confirm and all its deliveries.
    pub fn is_complete(&self) -> bool {
        self.find_incomplete_window().is_none()
    }

    fn find_incomplete_window(&self) -> Option<&Window> {
        self.routes.iter().map(|route| &route.window).find(|window| !window.is_complete())
    }

    /// Closes every connection gracefully.
    pub fn close(self) -> Result<()> {
        self.peers
            .into_iter()
            .try_for_each(|peer| peer.session.close(&mut peer.connection.into_blocking()?))
    }
}

//! The table of open connections: the connection limit, and each connection's wake-up deadline.
//!
//! One table, scanned several times a second, costs 32 bytes per connection. A timer and a shutdown
//! signal per connection would cost several hundred.

mod unauthenticated;

use std::net::SocketAddr;
use std::task::{Context, Poll, Waker};
use std::time::Duration;
use std::{fmt, future, io};

use parking_lot::Mutex;
use rustix::io::Errno;
use slab::Slab;
use tokio::sync::Semaphore;
use tokio::time::{Instant, MissedTickBehavior, interval, timeout};
use trivium_broker::adapter::get_network;

use self::unauthenticated::UnauthenticatedSet;

/// The resolution of the deadlines. No protocol has a heartbeat interval under a second.
const TICK: Duration = Duration::from_millis(50);

/// The minimum interval between warnings about the connection limit.
const WARNING_INTERVAL: Duration = Duration::from_secs(10);

/// How many unauthenticated connections are evicted when `accept` runs out of file descriptors,
/// since each retry is delayed.
const EVICTION_BATCH: usize = 64;

/// Milliseconds since the server started.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct MonotonicTime(u64);

impl MonotonicTime {
    pub const NEVER: Self = Self(u64::MAX);

    /// Returns the time `delay` later, or `NEVER` if `delay` is `None`.
    pub fn after(self, delay: impl Into<Option<Duration>>) -> Self {
        let ms = delay.into().and_then(|delay| u64::try_from(delay.as_millis()).ok());
        Self(self.0.saturating_add(ms.unwrap_or(u64::MAX)))
    }
}

/// A connection's index in the [`ConnectionTable`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ConnectionId(u32);

pub struct ConnectionTable {
    start: Instant,
    /// One permit for each further connection that is allowed.
    permits: Semaphore,
    deadlines: Mutex<Slab<(MonotonicTime, Waker)>>,
    unauthenticated: Mutex<UnauthenticatedSet>,
    next_warning: Mutex<MonotonicTime>,
}

impl ConnectionTable {
    pub fn new(connections_max: usize) -> Self {
        let permits = Semaphore::new(connections_max.min(Semaphore::MAX_PERMITS));
        let (deadlines, unauthenticated) = Default::default();
        Self {
            start: Instant::now(),
            permits,
            deadlines,
            unauthenticated,
            next_warning: MonotonicTime(0).into(),
        }
    }

    pub fn now(&self) -> MonotonicTime {
        self.to_monotonic_time(Instant::now())
    }

    pub fn to_monotonic_time(&self, instant: Instant) -> MonotonicTime {
        MonotonicTime(0).after(instant - self.start)
    }

    /// Whether a new connection would have to wait for a client to leave.
    pub fn is_full(&self) -> bool {
        self.permits.available_permits() == 0 && self.unauthenticated.lock().is_empty()
    }

    /// Waits for a permit, evicting unauthenticated connections if necessary. The new connection is
    /// unauthenticated until [`ConnectionTable::mark_authenticated`], and keeps its id until
    /// [`ConnectionTable::unregister`].
    pub async fn register(&self, address: SocketAddr) -> ConnectionId {
        let mut permit = self.permits.try_acquire().ok();
        while permit.is_none() {
            self.evict_one();
            permit = timeout(TICK, self.permits.acquire()).await.ok().and_then(Result::ok);
        }
        std::mem::forget(permit);
        let connection_id = ConnectionId(
            self.deadlines.lock().insert((MonotonicTime::NEVER, Waker::noop().clone())) as u32,
        );
        self.unauthenticated.lock().add(connection_id, get_network(address), self.now());
        connection_id
    }

    /// Evicts connections if `error` means that no file descriptor is left, which can happen before
    /// the permits run out.
    pub fn handle_accept_error(&self, error: &io::Error) {
        if let Some(Errno::MFILE | Errno::NFILE) = Errno::from_io_error(error) {
            (0..EVICTION_BATCH).for_each(|_| self.evict_one());
        }
    }

    /// Records that a connection has logged in.
    pub fn mark_authenticated(&self, connection_id: ConnectionId) {
        self.unauthenticated.lock().remove(connection_id);
    }

    /// Counts `bytes` received from a connection, if it is unauthenticated.
    pub fn record_bytes(&self, connection_id: ConnectionId, bytes: usize) {
        let evicted = self.unauthenticated.lock().record_bytes(connection_id, bytes);
        evicted.into_iter().for_each(|connection_id| {
            self.notify_evicted(connection_id, "they have sent too many bytes")
        });
    }

    /// Whether a connection has been evicted and must close immediately. Eviction wakes it.
    pub fn is_evicted(&self, connection_id: ConnectionId) -> bool {
        self.unauthenticated.lock().is_evicted(connection_id)
    }

    /// Waits until a connection is evicted. For connections that run their own timers.
    pub async fn wait_until_evicted(&self, connection_id: ConnectionId) {
        let poll = |cx: &mut Context<'_>| {
            self.wake_at(connection_id, MonotonicTime::NEVER, cx.waker());
            if self.is_evicted(connection_id) { Poll::Ready(()) } else { Poll::Pending }
        };
        future::poll_fn(poll).await;
    }

    pub fn unregister(&self, connection_id: ConnectionId) {
        self.unauthenticated.lock().remove(connection_id);
        self.deadlines.lock().remove(connection_id.0 as usize);
        self.permits.add_permits(1);
    }

    /// Wakes a connection at `deadline`, and on each [`ConnectionTable::wake_all`].
    pub fn wake_at(&self, connection_id: ConnectionId, deadline: MonotonicTime, waker: &Waker) {
        self.deadlines.lock()[connection_id.0 as usize] = (deadline, waker.clone());
    }

    /// Wakes all connections, without changing their deadlines.
    pub fn wake_all(&self) {
        self.wake_matching(|_| true);
    }

    /// Wakes each connection at its deadline. Never returns.
    pub async fn run_timers(&self) {
        let mut ticks = interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            ticks.tick().await;
            let now = self.now();
            self.wake_matching(|deadline| {
                let is_due = *deadline <= now;
                if is_due {
                    *deadline = MonotonicTime::NEVER;
                }
                is_due
            });
        }
    }

    fn evict_one(&self) {
        let evicted = self.unauthenticated.lock().evict_one(self.now());
        if let Some(connection_id) = evicted {
            self.notify_evicted(connection_id, "the limit on open files is reached");
        } else if self.is_full() {
            self.warn_throttled(format_args!(
                "new connections wait: the limit on open files is reached"
            ));
        }
    }

    /// Wakes an evicted connection. If its id has been reused meanwhile, the new connection gets a
    /// spurious wake-up.
    fn notify_evicted(&self, connection_id: ConnectionId, reason: &str) {
        self.warn_throttled(format_args!("evicting unauthenticated connections: {reason}"));
        let waker =
            self.deadlines.lock().get(connection_id.0 as usize).map(|(_, waker)| waker.clone());
        waker.into_iter().for_each(Waker::wake);
    }

    fn warn_throttled(&self, text: fmt::Arguments<'_>) {
        let (mut next, now) = (self.next_warning.lock(), self.now());
        if now >= *next {
            *next = now.after(WARNING_INTERVAL);
            tracing::warn!("{text}");
        }
    }

    fn wake_matching(&self, mut is_due: impl FnMut(&mut MonotonicTime) -> bool) {
        let mut deadlines = self.deadlines.lock();
        let due = deadlines
            .iter_mut()
            .filter_map(|(_, (deadline, waker))| is_due(deadline).then(|| waker.clone()));
        let wakers = Vec::from_iter(due);
        drop(deadlines);
        wakers.into_iter().for_each(Waker::wake);
    }
}

//! Reads a client that makes many small writes once per tick, instead of once per write.
//!
//! Most client libraries write each message separately. The broker would then wake up, read and write for
//! each one, which costs many times more than routing it. While the [`policy`] finds that the client keeps
//! its rate, the socket's `SO_RCVLOWAT` suppresses those wake-ups, and the [`Ticker`] replaces them. Other
//! connections are not affected.

mod policy;
mod ticker;

use std::io;
use std::os::fd::AsRawFd;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::BufMut;
use tokio::net::TcpStream;
use tokio::time::Instant;
use tokio_util::io::poll_read_buf;

use policy::Policy;
pub use ticker::Ticker;

/// The longest time for which coalescing delays input.
const TICK_INTERVAL: Duration = Duration::from_micros(200);

/// This much input is read at once, without waiting for a tick.
const LOW_WATER_BYTES: usize = 32 << 10;

/// A connection gets a [`Coalescer`] after this many reads in one millisecond.
pub const READS_PER_MS_MIN: u8 = 8;

/// A connection's [`Coalescer`] is dropped at its first poll after this long without input.
const IDLE_TIME_MAX: Duration = Duration::from_millis(100);

/// The coalescing state of a connection that is read often.
pub struct Coalescer {
    policy: Policy,
    /// The tick for which the connection's waker is registered.
    awaited_tick: u64,
}

impl Coalescer {
    pub fn new(now: Instant) -> Self {
        Self { policy: Policy::new(now), awaited_tick: 0 }
    }

    /// Whether the socket must be read even if it does not report input.
    pub fn is_read_due(&self, ticker: &Ticker) -> bool {
        self.policy.is_waiting_for_ticks() && ticker.get_tick() >= self.awaited_tick
    }

    /// Whether the connection is read immediately, and has had no input for [`IDLE_TIME_MAX`].
    pub fn is_idle(&self, now: Instant) -> bool {
        !self.policy.is_waiting_for_ticks() && self.policy.get_idle_time(now) > IDLE_TIME_MAX
    }

    /// Appends up to `bytes_max` bytes from `stream` to `input`, as [`poll_read`] does.
    pub fn poll_read(
        &mut self,
        cx: &mut Context<'_>,
        (stream, ticker): (&mut TcpStream, &Ticker),
        input: &mut Vec<u8>,
        bytes_max: usize,
    ) -> Poll<io::Result<usize>> {
        let (was_waiting, is_due) = (self.policy.is_waiting_for_ticks(), self.is_read_due(ticker));
        let result = match poll_read(cx, stream, input, bytes_max) {
            Poll::Pending if is_due => read_below_low_water_mark(stream, input, bytes_max),
            Poll::Pending => return Poll::Pending,
            ready => ready,
        };
        let read_bytes = if let Poll::Ready(Ok(read_bytes)) = result { read_bytes } else { 0 };
        self.policy.record_read(read_bytes, Instant::now());
        let is_waiting = self.policy.is_waiting_for_ticks();
        if is_waiting != was_waiting {
            // Lowering the mark makes Linux report the input that is already there.
            set_low_water_mark(stream, if is_waiting { LOW_WATER_BYTES } else { 1 })?;
        }
        if self.is_read_due(ticker) {
            self.awaited_tick = ticker.wake_at_next_tick(cx.waker());
        }
        result
    }
}

/// Appends up to `bytes_max` bytes from `stream` to `input`, if the socket has reported input.
#[inline]
pub fn poll_read(
    cx: &mut Context<'_>,
    stream: &mut TcpStream,
    input: &mut Vec<u8>,
    bytes_max: usize,
) -> Poll<io::Result<usize>> {
    poll_read_buf(Pin::new(stream), cx, &mut input.limit(bytes_max))
}

/// Bypasses the runtime, which reads only a socket that has reported input.
///
/// A read makes the kernel acknowledge the input. If the client's congestion window was full and the
/// round-trip time is low, more input arrives at once, and a second read gets it without another tick.
fn read_below_low_water_mark(
    stream: &TcpStream,
    input: &mut Vec<u8>,
    bytes_max: usize,
) -> Poll<io::Result<usize>> {
    let start = input.len();
    input.resize(start + bytes_max.min(LOW_WATER_BYTES), 0);
    let buffer = &mut input[start..];
    // An error of the second read ends the connection through the next read, which finds it closed.
    let result = rustix::io::read(stream, &mut *buffer)
        .map(|len| len + rustix::io::read(stream, &mut buffer[len..]).unwrap_or(0));
    input.truncate(start + result.unwrap_or(0));
    match result {
        Err(rustix::io::Errno::WOULDBLOCK) => Poll::Pending,
        _ => Poll::Ready(result.map_err(io::Error::from)),
    }
}

/// Sets `SO_RCVLOWAT`, for which neither `socket2` nor `rustix` has a function.
#[expect(unsafe_code)]
fn set_low_water_mark(stream: &TcpStream, byte_count: usize) -> io::Result<()> {
    let value = byte_count as libc::c_int;
    let (pointer, length) = ((&raw const value).cast(), size_of_val(&value) as libc::socklen_t);
    // SAFETY: `stream` keeps the descriptor open, and the call only reads `length` bytes of `value`.
    let status = unsafe {
        libc::setsockopt(stream.as_raw_fd(), libc::SOL_SOCKET, libc::SO_RCVLOWAT, pointer, length)
    };
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

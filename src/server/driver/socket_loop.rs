//! The task that owns a connection's socket.
//!
//! Each poll does one read, one `receive`, one `send` and one write. So all the frames of a read
//! form one batch, whose size depends only on load.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Buf;
use futures_util::FutureExt;
use rustix::time::{ClockId, clock_gettime};
use tokio::io::{AsyncWrite, Interest};
use tokio::net::TcpStream;
use tokio::time::Instant;
use tokio_util::io::poll_write_buf;
use trivium_broker::adapter::{CloseReason, Output, Phase, TimeSlice};

use super::adapter_slot::AdapterSlot;
use super::coalescing::{self, Coalescer, READS_PER_MS_MIN, Ticker};
use super::io_buffers::{AlarmPause, IoBuffers};
use super::lifecycle::{Action, Lifecycle, ServerStatus};
use super::scheduler::{LARGE_INPUT_BYTES, LONG_POLL_TIME, PollLimits};
use crate::server::connections::{ConnectionId, MonotonicTime};
use crate::server::{ServerState, buffer_pool};

/// The connection stops reading once this many bytes of replies, beyond its deliveries, are
/// unwritten.
const UNWRITTEN_REPLY_BYTES_MAX: usize = 4 << 20;

/// A connection that cannot write, or that an alarm has paused, counts as stalled after this long.
const STALL_TIME: Duration = Duration::from_secs(4);

/// How often such a connection is checked, since no event may wake it.
const BLOCKED_CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// With this many unread bytes in a socket, the client's heartbeats may no longer arrive.
const CONGESTED_SOCKET_BYTES: u64 = 16 << 10;

/// A paused connection with this much buffered input counts as busy.
const BACKLOG_BYTES_MIN: usize = 1 << 10;

/// Keep this small, as there is one per connection: with the runtime's task header it just fits in
/// 256 bytes.
pub struct Driver {
    /// Dropped first, so that a client whose socket has closed finds its messages requeued.
    adapter: AdapterSlot,
    stream: TcpStream,
    server_state: Arc<ServerState>,
    lifecycle: Lifecycle,
    /// The input and output left over from the last poll. `None` for an idle connection.
    io_buffers: Option<Box<IoBuffers>>,
}

/// The outcome of a connection's latest poll.
#[derive(Clone, Copy)]
struct LastPoll {
    result: PollResult,
    /// The poll took at least [`LONG_POLL_TIME`].
    was_long: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum PollResult {
    /// There is nothing to do until the task is woken.
    Idle,
    /// There is more to do, after yielding to other connections.
    Again,
    /// There may be more to do, after waiting for a permit among the busy connections.
    NeedsPermit,
    Ended,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum ReadResult {
    /// More input may be ready.
    Ready,
    /// The read has reached the limit of a brief poll.
    Limited,
    /// No input is ready, or reading is suspended.
    Blocked,
    Disconnected,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum WriteResult {
    /// All output was written, or was discarded after a write failure.
    Drained,
    /// The write has reached the limit of a brief poll.
    Limited,
    /// The socket's send buffer is full.
    Blocked,
}

impl Driver {
    /// Spawns the task that drives `adapter` over `stream` until the connection ends.
    pub fn spawn(
        adapter: AdapterSlot,
        stream: TcpStream,
        server_state: Arc<ServerState>,
        connection_id: ConnectionId,
    ) {
        let tasks = server_state.tasks.clone();
        let lifecycle = Lifecycle::new(connection_id, server_state.connections.now());
        let mut driver = Self { adapter, stream, server_state, lifecycle, io_buffers: None };
        tasks.spawn(async move {
            let mut last_poll = LastPoll { result: PollResult::Again, was_long: false };
            while last_poll.result != PollResult::Ended {
                match driver.has_large_input() {
                    true => Box::pin(driver.poll_with_large_input(&mut last_poll)).await,
                    false => poll_fn(|cx| driver.poll_cycle(cx, &mut last_poll)).await,
                }
                match last_poll.result {
                    PollResult::NeedsPermit => {
                        Box::pin(driver.server_state.scheduler.wait_for_permit()).await
                    }
                    _ => tokio::task::yield_now().await,
                }
            }
        });
    }

    #[inline]
    fn has_large_input(&self) -> bool {
        let input_bytes = self.io_buffers.as_ref().map_or(0, |buffers| buffers.input.len());
        input_bytes + self.adapter.get_buffered_input_bytes() >= LARGE_INPUT_BYTES
    }

    /// Polls the connection once with the scheduler's permit, and waits without it if it is idle.
    async fn poll_with_large_input(&mut self, last_poll: &mut LastPoll) {
        let permit = self.server_state.scheduler.acquire_large_input_permit().await;
        let mut permit = Some(permit);
        poll_fn(|cx| match permit.take() {
            Some(_permit) => self.poll_cycle(cx, last_poll),
            None => {
                last_poll.result = PollResult::Again;
                Poll::Ready(())
            }
        })
        .await
    }

    /// Polls the connection each time the task is woken, and is ready when the task should yield or
    /// has ended.
    ///
    /// The runtime would run a consumer directly after the publisher that woke it, and so do one
    /// write per publisher. Yielding to all ready tasks first combines those into one write. A connection
    /// with large input is polled only after it has yielded, by [`Self::poll_with_large_input`].
    fn poll_cycle(&mut self, cx: &mut Context<'_>, last_poll: &mut LastPoll) -> Poll<()> {
        let was_idle = last_poll.result == PollResult::Idle;
        if was_idle && self.is_paused_with_backlog() {
            last_poll.result = PollResult::NeedsPermit;
        } else if was_idle
            && (self.stream.poll_read_ready(cx).is_pending() && !self.is_read_due()
                || self.has_large_input())
        {
            last_poll.result = PollResult::Again;
        } else {
            *last_poll = self.poll_once(cx, *last_poll);
        }
        if last_poll.result == PollResult::Idle { Poll::Pending } else { Poll::Ready(()) }
    }

    /// Whether the adapter is paused with at least [`BACKLOG_BYTES_MIN`] of buffered input. One sync can
    /// wake thousands of these connections, each for a long poll, so they wait for a permit first.
    #[inline]
    fn is_paused_with_backlog(&self) -> bool {
        self.io_buffers.as_ref().is_some_and(|buffers| buffers.input.len() >= BACKLOG_BYTES_MIN)
            && self.adapter.phase().is_paused()
    }

    #[inline]
    fn is_read_due(&self) -> bool {
        let coalescer = self.io_buffers.as_ref().and_then(|buffers| buffers.coalescer.as_ref());
        coalescer.is_some_and(|coalescer| coalescer.is_read_due(&self.server_state.ticker))
    }

    fn poll_once(&mut self, cx: &mut Context<'_>, last_poll: LastPoll) -> LastPoll {
        let start = Instant::now();
        let now = self.server_state.connections.to_monotonic_time(start);
        if self.adapter.create_adapter(cx.waker()) {
            // Register the waker before first checking whether the server is stopping, so as not to
            // miss the shutdown.
            self.schedule_wakeup(cx, MonotonicTime::NEVER, now);
        }
        let has_permit = last_poll.result == PollResult::NeedsPermit;
        let limits = self.server_state.scheduler.get_limits(has_permit);
        // A poll also takes long if its thread is preempted. CPU time excludes that, but reading it
        // takes a system call.
        let start_cpu_time = (has_permit || last_poll.was_long).then(read_thread_cpu_time);
        let time_slice = TimeSlice::begin((start + limits.time_slice).into_std());
        let mut io_buffers =
            self.io_buffers.take().map(|io_buffers| *io_buffers).unwrap_or_default();
        io_buffers.coalescer.take_if(|coalescer| coalescer.is_idle(start));
        let (result, next_check) = self.transfer(cx, &mut io_buffers, limits, now);
        if io_buffers.release(&mut self.adapter, self.server_state.broker.memory()) {
            self.io_buffers = Some(Box::new(io_buffers));
        }
        if result == PollResult::Ended {
            return LastPoll { result, was_long: false };
        }
        self.schedule_wakeup(cx, next_check, now);
        let duration = start.elapsed();
        self.server_state.scheduler.record_poll(duration);
        let was_long = duration >= LONG_POLL_TIME
            && start_cpu_time.is_none_or(|start| read_thread_cpu_time() - start >= LONG_POLL_TIME);
        let needs_permit = time_slice.has_interrupted_work()
            || was_long
                && (start_cpu_time.is_some() || self.server_state.scheduler.has_free_permit());
        LastPoll { result: if needs_permit { PollResult::NeedsPermit } else { result }, was_long }
    }

    /// Reads, lets the adapter work, and writes. Also returns when a connection that is blocked must
    /// be checked again.
    #[inline]
    fn transfer(
        &mut self,
        cx: &mut Context<'_>,
        io_buffers: &mut IoBuffers,
        limits: PollLimits,
        now: MonotonicTime,
    ) -> (PollResult, MonotonicTime) {
        let output = &mut io_buffers.output;
        let share_bytes = self.server_state.broker.memory().get_output_bytes_max();
        output.target_len = share_bytes.min(limits.write_bytes);
        output.is_stalled =
            io_buffers.write_blocked_since.is_some_and(|since| since.after(STALL_TIME) <= now);
        let was_full = output.is_full();
        buffer_pool::acquire(&mut output.bytes);
        let read_result = self.read_input(cx, io_buffers, limits, now);
        buffer_pool::release(&mut io_buffers.input);
        if read_result == ReadResult::Disconnected || self.probe_blocked_client(io_buffers, now) {
            return (PollResult::Ended, MonotonicTime::NEVER);
        }
        let output = &mut io_buffers.output;
        self.produce_output(output, now);
        if !was_full {
            io_buffers.output_bytes_max = output.len() + get_reply_bytes_max(share_bytes);
        }
        // After its last bytes, a closing connection reads again, since it may have ignored an EOF.
        let should_poll_after_write =
            output.is_full() || self.lifecycle.is_closing() && !output.is_empty();
        let phase = self.adapter.phase();
        let write_result = self.write_output(cx, io_buffers, limits, now);
        if write_result == WriteResult::Drained && phase == Phase::Closed {
            let _ = Pin::new(&mut self.stream).poll_shutdown(cx);
        }

        self.lifecycle.handle_server_status(get_server_status(&self.server_state), now);
        let result = match (read_result, write_result) {
            _ if self.lifecycle.has_ended(phase, now) || self.check_eviction(phase) => {
                PollResult::Ended
            }
            (ReadResult::Limited, _) | (_, WriteResult::Limited) => PollResult::NeedsPermit,
            (ReadResult::Ready, _) => PollResult::Again,
            (_, WriteResult::Drained) if should_poll_after_write => PollResult::Again,
            _ => PollResult::Idle,
        };
        let is_blocked = phase == Phase::Paused || write_result == WriteResult::Blocked;
        (result, now.after(is_blocked.then_some(BLOCKED_CHECK_INTERVAL)))
    }

    /// Returns whether the client of a connection that an alarm has paused for [`STALL_TIME`] has
    /// closed its socket. Its unread publishes are then discarded. A close that is stuck behind them
    /// never arrives, so a congested connection gets a heartbeat, which a closed socket resets.
    #[inline]
    fn probe_blocked_client(&mut self, io_buffers: &mut IoBuffers, now: MonotonicTime) -> bool {
        let AdapterSlot::Running(adapter) = &mut self.adapter else { return false };
        if adapter.phase() != Phase::Paused || !self.server_state.broker.is_blocking_publishers() {
            io_buffers.alarm_pause = None;
            return false;
        }
        // An MQTT client expects a PINGRESP once per keep-alive interval, and no more often.
        let timeout = adapter.heartbeats().receive_timeout;
        let probe_interval = timeout.map_or(STALL_TIME, |timeout| timeout * 2 / 3);
        let pause =
            io_buffers.alarm_pause.get_or_insert(AlarmPause { start: now, last_probe: now });
        if now < pause.start.after(STALL_TIME) {
            return false;
        }
        let readiness = self.stream.ready(Interest::READABLE).now_or_never();
        if readiness.is_some_and(|ready| ready.is_ok_and(|ready| ready.is_read_closed())) {
            let peer = self.stream.peer_addr().ok().map(tracing::field::display);
            tracing::info!(
                peer,
                "a blocked client has disconnected, and its unread publishes are discarded"
            );
            return true;
        }
        if now >= pause.last_probe.after(probe_interval) && io_buffers.output.is_empty() {
            pause.last_probe = now;
            if rustix::io::ioctl_fionread(&self.stream)
                .is_ok_and(|unread| unread >= CONGESTED_SOCKET_BYTES)
            {
                adapter.write_heartbeat(&mut io_buffers.output);
            }
        }
        false
    }

    /// Reads available input and passes it to the adapter.
    fn read_input(
        &mut self,
        cx: &mut Context<'_>,
        io_buffers: &mut IoBuffers,
        limits: PollLimits,
        now: MonotonicTime,
    ) -> ReadResult {
        let phase = self.adapter.phase();
        if phase.is_paused() {
            // A client that does not read may have caused the pause itself, so then the pause does
            // not reset its idle timer.
            if !io_buffers.output.is_full() || self.has_unread_activity(io_buffers) {
                self.lifecycle.record_read(now);
            }
            // The buffered frames are the batch of this poll.
            self.adapter.receive_input(&mut io_buffers.input, &mut io_buffers.output);
            let is_paused = self.adapter.phase().is_paused();
            return if is_paused { ReadResult::Blocked } else { ReadResult::Ready };
        }
        let output_length = io_buffers.output.len();
        if output_length > io_buffers.output_bytes_max {
            if self.has_unread_activity(io_buffers) {
                self.lifecycle.record_read(now);
            }
            return ReadResult::Blocked;
        }
        buffer_pool::acquire(&mut io_buffers.input);
        io_buffers.input.reserve(buffer_pool::BUFFER_BYTES / 2);
        let share_bytes = self.server_state.broker.memory().get_read_bytes_max();
        let byte_count = match self.poll_read(cx, io_buffers, share_bytes.min(limits.read_bytes)) {
            Poll::Pending => return ReadResult::Blocked,
            Poll::Ready(Ok(0)) if self.lifecycle.should_ignore_eof(phase, output_length) => {
                return ReadResult::Blocked;
            }
            Poll::Ready(Ok(0) | Err(_)) => return ReadResult::Disconnected,
            Poll::Ready(Ok(byte_count)) => byte_count,
        };
        self.lifecycle.record_read(now);
        if Ticker::IS_SUPPORTED && self.lifecycle.get_recent_read_count() == READS_PER_MS_MIN {
            io_buffers.coalescer.get_or_insert_with(|| Box::new(Coalescer::new(Instant::now())));
        }
        self.adapter.receive_input(&mut io_buffers.input, &mut io_buffers.output);
        let phase = self.adapter.phase();
        self.register_login(phase);
        if !self.lifecycle.is_authenticated() {
            self.server_state.connections.record_bytes(self.lifecycle.connection_id, byte_count);
        }
        // After a short read has cleared the readiness, this call registers the waker.
        let is_ready = !phase.is_paused() && self.stream.poll_read_ready(cx).is_ready();
        match is_ready {
            true if byte_count == limits.read_bytes => ReadResult::Limited,
            true => ReadResult::Ready,
            false => ReadResult::Blocked,
        }
    }

    #[inline]
    fn poll_read(
        &mut self,
        cx: &mut Context<'_>,
        IoBuffers { input, coalescer, .. }: &mut IoBuffers,
        bytes_max: usize,
    ) -> Poll<std::io::Result<usize>> {
        let (stream, ticker) = (&mut self.stream, &self.server_state.ticker);
        match coalescer {
            Some(coalescer) => coalescer.poll_read(cx, (stream, ticker), input, bytes_max),
            None => coalescing::poll_read(cx, stream, input, bytes_max),
        }
    }

    /// Whether a client that is not being read has sent more bytes, or has filled the socket so
    /// that it may be unable to.
    fn has_unread_activity(&self, io_buffers: &mut IoBuffers) -> bool {
        let unread = rustix::io::ioctl_fionread(&self.stream).unwrap_or(0);
        std::mem::replace(&mut io_buffers.unread_bytes, unread) != unread
            || unread >= CONGESTED_SOCKET_BYTES
    }

    /// Lets the adapter write its output and heartbeats, and reports its phase to the state
    /// machine.
    fn produce_output(&mut self, output: &mut Output, now: MonotonicTime) {
        let AdapterSlot::Running(adapter) = &mut self.adapter else { return };
        if self.lifecycle.is_writable() {
            adapter.send(output);
        }
        let (heartbeats, server_status) =
            (adapter.heartbeats(), get_server_status(&self.server_state));
        match self.lifecycle.poll_action(adapter.phase(), heartbeats, server_status, now) {
            Some(Action::Close(reason)) => {
                if reason == CloseReason::HeartbeatTimeout {
                    let peer = self.stream.peer_addr().ok().map(tracing::field::display);
                    tracing::info!(peer, "the client missed its heartbeats");
                }
                adapter.close(reason, output);
            }
            Some(Action::Ping) => adapter.write_ping(output),
            None => {}
        }
        let phase = adapter.phase();
        if self.lifecycle.take_heartbeat(phase, heartbeats, now) && output.is_empty() {
            adapter.write_heartbeat(output);
        }
        self.lifecycle.handle_phase(phase, heartbeats, now);
        if phase == Phase::Closed {
            self.adapter = AdapterSlot::Dropped;
        }
    }

    /// Writes as much output as the socket accepts.
    fn write_output(
        &mut self,
        cx: &mut Context<'_>,
        io_buffers: &mut IoBuffers,
        limits: PollLimits,
        now: MonotonicTime,
    ) -> WriteResult {
        let IoBuffers { output, write_blocked_since, .. } = io_buffers;
        let mut allowed = (&mut *output).take(limits.write_bytes.saturating_mul(2));
        while allowed.has_remaining() && self.lifecycle.is_writable() {
            let stream = Pin::new(&mut self.stream);
            // A plain write is cheaper than a vectored one.
            let result = match allowed.chunk().len() == allowed.remaining() {
                true => stream.poll_write(cx, allowed.chunk()).map_ok(|len| {
                    allowed.advance(len);
                    len
                }),
                false => poll_write_buf(stream, cx, &mut allowed),
            };
            match result {
                Poll::Ready(Ok(1..)) => {
                    *write_blocked_since = None;
                    self.lifecycle.record_write(now);
                }
                Poll::Ready(_) => self.lifecycle.record_write_failure(),
                Poll::Pending => {
                    // Linux reports a socket as writable only once a third of its buffer is free,
                    // which can take a client that reads slowly longer than `STALL_TIME`.
                    if write_blocked_since.get_or_insert(now).after(BLOCKED_CHECK_INTERVAL) <= now
                        && let Ok(len @ 1..) = rustix::io::write(&self.stream, allowed.chunk())
                    {
                        allowed.advance(len);
                        *write_blocked_since = Some(now);
                        self.lifecycle.record_write(now);
                    }
                    return WriteResult::Blocked;
                }
            }
        }
        if !self.lifecycle.is_writable() {
            output.advance(output.len());
        }
        if output.is_empty() { WriteResult::Drained } else { WriteResult::Limited }
    }

    /// Updates the connection table and TCP keepalive if `phase` shows a new login.
    fn register_login(&mut self, phase: Phase) {
        if self.lifecycle.detect_login(phase) {
            self.server_state.connections.mark_authenticated(self.lifecycle.connection_id);
            if let Some(timeout) = self.adapter.heartbeats().receive_timeout {
                self.server_state.keepalive.defer_probes(&self.stream, timeout);
            }
        }
    }

    /// Returns whether the connection was evicted. A login that `phase` shows overrides that.
    fn check_eviction(&mut self, phase: Phase) -> bool {
        self.register_login(phase);
        !self.lifecycle.is_authenticated()
            && self.server_state.connections.is_evicted(self.lifecycle.connection_id)
    }

    fn schedule_wakeup(&mut self, cx: &Context<'_>, next_check: MonotonicTime, now: MonotonicTime) {
        if let Some(wakeup_time) =
            self.lifecycle.update_wakeup(self.adapter.heartbeats(), next_check, now)
        {
            self.server_state.connections.wake_at(
                self.lifecycle.connection_id,
                wakeup_time,
                cx.waker(),
            );
        }
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        self.server_state.connections.unregister(self.lifecycle.connection_id);
    }
}

/// How many bytes of replies may be unwritten, when a connection's share of the output memory is
/// `share_bytes`.
fn get_reply_bytes_max(share_bytes: usize) -> usize {
    if share_bytes < buffer_pool::BUFFER_BYTES { share_bytes } else { UNWRITTEN_REPLY_BYTES_MAX }
}

fn read_thread_cpu_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}

fn get_server_status(server_state: &ServerState) -> ServerStatus {
    if server_state.broker.is_stopping() { ServerStatus::Stopping } else { ServerStatus::Running }
}

//! A connection's protocol-independent state machine: login, heartbeats, timeouts and closing.
//!
//! It does no I/O and reads no clock. The driver passes in the events, the adapter's [`Phase`] and
//! the time, and performs the actions that are returned.
//!
//! The state has three independent parts. For example, a connection can close before it has logged
//! in, and a write can fail in any state. The first state of each part is its initial state.
//!
//! | Part | State | Event | Next state | Effect |
//! |---|---|---|---|---|
//! | [`LoginState`] | `Unauthenticated` | phase `Open`, `Paused` or `AwaitingOperation` | `Authenticated` | it can no longer be evicted |
//! | [`ActivityState`] | `Active` | no input for half of the receive timeout | `Pinged` | [`Action::Ping`] |
//! | | `Pinged` | input | `Active` | |
//! | | `Pinged` | no input for the receive timeout | `Pinged` | [`Action::Close`] |
//! | | `Active`, `Pinged` | the server is stopping | | [`Action::Close`] |
//! | | `Active`, `Pinged` | phase `Open`, `Paused` or `AwaitingOperation` | | the deadline is cleared |
//! | | `Active`, `Pinged` | phase `Closing` or `Closed` | `Closing` | the deadline is in [`CLOSE_TIMEOUT`] |
//! | | `Active`, `Pinged` | phase `Lingering` | `Closing` | the deadline is within [`LINGER_TIMEOUT`] |
//! | | `Closing` | the server is stopping | | the deadline is within [`CLOSE_TIMEOUT`] |
//! | [`WriteState`] | `Writable` | a write fails | `Failed` | output is discarded |
//!
//! The deadline is initially in [`LOGIN_TIMEOUT`]. The connection ends:
//!
//! - at the deadline;
//! - on a read error;
//! - at EOF, unless it is `Closing` and `Writable` and has output left to write;
//! - when it is `Failed` and the phase is `LoggingIn` or `Paused`;
//! - when an alarm has paused it for several seconds, and the client has closed its socket;
//! - when it is `Unauthenticated` and the connection table evicts it.

use std::time::Duration;

use trivium_broker::adapter::{CloseReason, Heartbeats, Phase};

use crate::server::connections::{ConnectionId, MonotonicTime};

/// How long a client has to log in, as in RabbitMQ.
const LOGIN_TIMEOUT: Duration = Duration::from_secs(10);

/// How long a closing connection waits for its final frames to be written, read and acknowledged.
/// Closing a socket that has unread input resets it, which can discard those frames.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(3);

/// How long a client has to read the remaining output and close its socket after an orderly end, if
/// its heartbeat timeout is not shorter. RabbitMQ waits as long.
const LINGER_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Lifecycle {
    /// Stored here because it shares a word with the states. As a field of the driver it
    /// would add 8 bytes to each connection.
    pub connection_id: ConnectionId,
    login_state: LoginState,
    activity_state: ActivityState,
    write_state: WriteState,
    /// The number of reads in the millisecond `last_read`.
    recent_read_count: u8,
    last_read: MonotonicTime,
    last_written: MonotonicTime,
    /// When the login or the close times out.
    deadline: MonotonicTime,
    /// The last time that [`Lifecycle::update_wakeup`] returned.
    scheduled_wakeup: MonotonicTime,
}

const _: () = assert!(size_of::<Lifecycle>() <= 40, "Lifecycle exceeds its 40 bytes in Driver");

#[derive(Clone, Copy, PartialEq, Eq)]
enum LoginState {
    Unauthenticated,
    Authenticated,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum ActivityState {
    Active,
    /// The client has been pinged, and has sent nothing since.
    Pinged,
    /// The adapter is closing, lingering or closed. The deadline replaces the receive timeout.
    Closing,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum WriteState {
    Writable,
    /// A write has failed. Input that the client sent before disconnecting is still read.
    Failed,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ServerStatus {
    Running,
    Stopping,
}

/// A call that the driver must make on the adapter.
#[derive(Debug, PartialEq, Eq)]
pub enum Action {
    Ping,
    Close(CloseReason),
}

impl Lifecycle {
    pub fn new(connection_id: ConnectionId, now: MonotonicTime) -> Self {
        Self {
            connection_id,
            login_state: LoginState::Unauthenticated,
            activity_state: ActivityState::Active,
            write_state: WriteState::Writable,
            recent_read_count: 0,
            last_read: now,
            last_written: now,
            deadline: now.after(LOGIN_TIMEOUT),
            scheduled_wakeup: MonotonicTime::NEVER,
        }
    }

    pub fn is_authenticated(&self) -> bool {
        self.login_state == LoginState::Authenticated
    }

    pub fn is_closing(&self) -> bool {
        self.activity_state == ActivityState::Closing
    }

    pub fn is_writable(&self) -> bool {
        self.write_state == WriteState::Writable
    }

    pub fn get_recent_read_count(&self) -> u8 {
        self.recent_read_count
    }

    pub fn record_read(&mut self, now: MonotonicTime) {
        let earlier_count = if now == self.last_read { self.recent_read_count } else { 0 };
        self.recent_read_count = earlier_count.saturating_add(1);
        self.last_read = now;
        if self.activity_state == ActivityState::Pinged {
            self.activity_state = ActivityState::Active;
        }
    }

    pub fn record_write(&mut self, now: MonotonicTime) {
        self.last_written = now;
    }

    pub fn record_write_failure(&mut self) {
        self.write_state = WriteState::Failed;
    }

    /// Returns `true` once: in the first call whose `phase` shows that the client has logged in.
    pub fn detect_login(&mut self, phase: Phase) -> bool {
        let is_new_login = !self.is_authenticated()
            && matches!(phase, Phase::Open | Phase::Paused | Phase::AwaitingOperation);
        if is_new_login {
            self.login_state = LoginState::Authenticated;
        }
        is_new_login
    }

    /// Updates the deadline for the adapter's `phase`. Only the first closing phase sets it.
    pub fn handle_phase(&mut self, phase: Phase, heartbeats: Heartbeats, now: MonotonicTime) {
        match phase {
            Phase::Opening | Phase::LoggingIn => {}
            Phase::Open | Phase::Paused | Phase::AwaitingOperation => {
                self.deadline = MonotonicTime::NEVER
            }
            Phase::Closing | Phase::Lingering | Phase::Closed if self.is_closing() => {}
            Phase::Lingering => {
                let timeout =
                    LINGER_TIMEOUT.min(heartbeats.receive_timeout.unwrap_or(Duration::MAX));
                self.activity_state = ActivityState::Closing;
                self.deadline = self.deadline.min(now.after(timeout));
            }
            Phase::Closing | Phase::Closed => {
                self.activity_state = ActivityState::Closing;
                self.deadline = now.after(CLOSE_TIMEOUT);
            }
        }
    }

    /// Makes a closing connection end within [`CLOSE_TIMEOUT`] if the server is stopping, so that
    /// it does not delay the shutdown.
    pub fn handle_server_status(&mut self, server_status: ServerStatus, now: MonotonicTime) {
        if self.is_closing() && server_status == ServerStatus::Stopping {
            self.deadline = self.deadline.min(now.after(CLOSE_TIMEOUT));
        }
    }

    /// Returns the action that a shutdown or the receive timeout requires. A shutdown has priority.
    pub fn poll_action(
        &mut self,
        phase: Phase,
        heartbeats: Heartbeats,
        server_status: ServerStatus,
        now: MonotonicTime,
    ) -> Option<Action> {
        if matches!(phase, Phase::Closing | Phase::Lingering | Phase::Closed) {
            return None;
        }
        let idle_action = match self.activity_state {
            _ if now < self.get_idle_deadline(heartbeats) => None,
            ActivityState::Active => {
                self.activity_state = ActivityState::Pinged;
                Some(Action::Ping)
            }
            ActivityState::Pinged => Some(Action::Close(CloseReason::HeartbeatTimeout)),
            ActivityState::Closing => None,
        };
        match server_status {
            ServerStatus::Running => idle_action,
            ServerStatus::Stopping => Some(Action::Close(CloseReason::Shutdown)),
        }
    }

    /// Returns whether a heartbeat must be written. A due heartbeat restarts the send interval even
    /// if it is not written, since other pending output may replace it.
    pub fn take_heartbeat(
        &mut self,
        phase: Phase,
        heartbeats: Heartbeats,
        now: MonotonicTime,
    ) -> bool {
        let is_due = now >= self.last_written.after(heartbeats.send_interval);
        if is_due {
            self.last_written = now;
        }
        is_due && !matches!(phase, Phase::Lingering | Phase::Closed)
    }

    /// Whether the connection stays open after an EOF. A client may half-close its socket and still
    /// wait for the final output.
    pub fn should_ignore_eof(&self, phase: Phase, output_length: usize) -> bool {
        self.is_closing() && self.is_writable() && (phase == Phase::Closing || output_length > 0)
    }

    /// Whether the deadline has passed, or the client of a paused adapter has disconnected. A
    /// paused connection is not read, so a failed write shows the disconnection.
    pub fn has_ended(&self, phase: Phase, now: MonotonicTime) -> bool {
        now >= self.deadline
            || !self.is_writable() && matches!(phase, Phase::LoggingIn | Phase::Paused)
    }

    /// Returns the time of the earliest timer or the driver's own `next_check`, if the driver must
    /// schedule a wake-up for it. An earlier wake-up that is already scheduled is kept, so a busy
    /// connection rarely reschedules.
    pub fn update_wakeup(
        &mut self,
        heartbeats: Heartbeats,
        next_check: MonotonicTime,
        now: MonotonicTime,
    ) -> Option<MonotonicTime> {
        let next_heartbeat = self.last_written.after(heartbeats.send_interval);
        let next_wakeup = self
            .deadline
            .min(self.get_idle_deadline(heartbeats))
            .min(next_heartbeat)
            .min(next_check);
        if now < self.scheduled_wakeup && self.scheduled_wakeup <= next_wakeup {
            return None;
        }
        self.scheduled_wakeup = next_wakeup;
        Some(next_wakeup)
    }

    fn get_idle_deadline(&self, heartbeats: Heartbeats) -> MonotonicTime {
        self.last_read.after(match self.activity_state {
            ActivityState::Active => heartbeats.receive_timeout.map(|timeout| timeout / 2),
            ActivityState::Pinged => heartbeats.receive_timeout,
            ActivityState::Closing => None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::ServerStatus::{Running, Stopping};
    use super::*;
    use crate::server::connections::ConnectionTable;

    const HEARTBEATS: Heartbeats = Heartbeats {
        send_interval: Some(Duration::from_secs(5)),
        receive_timeout: Some(Duration::from_secs(20)),
    };

    /// Returns a new connection's state, and a function from its age in seconds to the time.
    async fn create_lifecycle() -> (Lifecycle, impl Fn(u64) -> MonotonicTime) {
        let connections = ConnectionTable::new(1);
        let connection_id = connections.register(([127, 0, 0, 1], 0).into()).await;
        let start = connections.now();
        (Lifecycle::new(connection_id, start), move |age_s| start.after(Duration::from_secs(age_s)))
    }

    #[tokio::test]
    async fn login_clears_the_login_timeout() {
        let (mut lifecycle, get_time) = create_lifecycle().await;
        lifecycle.handle_phase(Phase::LoggingIn, HEARTBEATS, get_time(1));
        assert!(!lifecycle.detect_login(Phase::LoggingIn));
        assert!(!lifecycle.has_ended(Phase::LoggingIn, get_time(9)));
        assert!(lifecycle.has_ended(Phase::LoggingIn, get_time(10)));

        lifecycle.handle_phase(Phase::Open, HEARTBEATS, get_time(2));
        assert!(lifecycle.detect_login(Phase::Open));
        assert!(!lifecycle.detect_login(Phase::Open));
        assert!(!lifecycle.has_ended(Phase::Open, get_time(10)));
    }

    #[tokio::test]
    async fn idle_client_is_pinged_and_then_closed() {
        let (mut lifecycle, get_time) = create_lifecycle().await;
        let poll_action = |lifecycle: &mut Lifecycle, age_s| {
            lifecycle.poll_action(Phase::Open, HEARTBEATS, Running, get_time(age_s))
        };
        assert_eq!(poll_action(&mut lifecycle, 9), None);
        assert_eq!(poll_action(&mut lifecycle, 10), Some(Action::Ping));
        lifecycle.record_read(get_time(11));
        assert_eq!(poll_action(&mut lifecycle, 21), Some(Action::Ping));
        assert_eq!(poll_action(&mut lifecycle, 30), None);
        let expected = Action::Close(CloseReason::HeartbeatTimeout);
        assert_eq!(poll_action(&mut lifecycle, 31), Some(expected));
    }

    #[tokio::test]
    async fn shutdown_closes_the_adapter_and_shortens_the_linger_timeout() {
        let (mut lifecycle, get_time) = create_lifecycle().await;
        lifecycle.handle_phase(Phase::Open, HEARTBEATS, get_time(0));
        let action = lifecycle.poll_action(Phase::Open, HEARTBEATS, Stopping, get_time(0));
        assert_eq!(action, Some(Action::Close(CloseReason::Shutdown)));

        lifecycle.handle_phase(Phase::Lingering, HEARTBEATS, get_time(0));
        lifecycle.handle_phase(Phase::Closed, HEARTBEATS, get_time(1));
        lifecycle.handle_server_status(Running, get_time(1));
        assert_eq!(lifecycle.deadline, get_time(20));
        lifecycle.handle_server_status(Stopping, get_time(2));
        assert_eq!(lifecycle.deadline, get_time(5));
    }

    #[tokio::test]
    async fn eof_is_ignored_only_while_final_output_can_be_written() {
        let (mut lifecycle, get_time) = create_lifecycle().await;
        assert!(!lifecycle.should_ignore_eof(Phase::Open, 1));
        lifecycle.handle_phase(Phase::Closing, HEARTBEATS, get_time(0));
        assert!(lifecycle.should_ignore_eof(Phase::Closing, 0));
        assert!(lifecycle.should_ignore_eof(Phase::Closed, 1));
        assert!(!lifecycle.should_ignore_eof(Phase::Closed, 0));
        lifecycle.record_write_failure();
        assert!(!lifecycle.should_ignore_eof(Phase::Closing, 1));
    }

    #[tokio::test]
    async fn write_failure_ends_only_a_paused_connection() {
        let (mut lifecycle, get_time) = create_lifecycle().await;
        assert!(!lifecycle.has_ended(Phase::Paused, get_time(1)));
        lifecycle.record_write_failure();
        assert!(!lifecycle.has_ended(Phase::Open, get_time(1)));
        assert!(!lifecycle.has_ended(Phase::AwaitingOperation, get_time(1)));
        assert!(lifecycle.has_ended(Phase::Paused, get_time(1)));
    }

    #[tokio::test]
    async fn write_defers_the_heartbeat_without_rescheduling_the_wakeup() {
        let (mut lifecycle, get_time) = create_lifecycle().await;
        assert_eq!(
            lifecycle.update_wakeup(HEARTBEATS, MonotonicTime::NEVER, get_time(0)),
            Some(get_time(5))
        );
        lifecycle.record_write(get_time(2));
        assert_eq!(lifecycle.update_wakeup(HEARTBEATS, MonotonicTime::NEVER, get_time(2)), None);
        assert!(!lifecycle.take_heartbeat(Phase::Open, HEARTBEATS, get_time(5)));
        assert_eq!(
            lifecycle.update_wakeup(HEARTBEATS, MonotonicTime::NEVER, get_time(5)),
            Some(get_time(7))
        );
        assert!(lifecycle.take_heartbeat(Phase::Open, HEARTBEATS, get_time(7)));
        assert!(!lifecycle.take_heartbeat(Phase::Lingering, HEARTBEATS, get_time(12)));
    }
}

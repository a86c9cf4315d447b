//! The interface between a wire protocol and the code that owns the socket.
//!
//! An [`Adapter`] is a state machine with no I/O and no clock: it takes bytes, and produces bytes
//! and calls to a [`Client`](crate::client::Client). One driver runs every adapter over every transport,
//! and manages all their timeouts.
//!
//! An adapter never blocks. It runs the client's `async` methods as an [`Operation`], and is
//! [paused](Phase::AwaitingOperation) while that waits for the cluster.

use std::time::Duration;

pub use crate::auth::user::ChannelQuota;
pub use crate::broker::operation::{Begun, Operation};
pub use crate::client::ClientEvent;
pub use crate::client::consume::DIRECT_REPLY_TO;
pub use crate::client::input::IncompleteInput;
pub use crate::client::replicated::Cancellation;
pub use crate::client::retain::{RetainedPublish, RetainedReplay};
pub use crate::client::transaction::{CommitResult, Transaction};
pub use crate::context::memory::MemoryBudget;
pub use crate::context::memory::pool::{Charge, MemoryPool};
pub use crate::context::protocol_handler::ProtocolHandler;
pub use crate::context::session_store::SessionStore;
pub use crate::context::tasks::BoxFuture;
pub use crate::model::arguments::{TRANSIENT_BACKLOG, argument_from_text};
pub use crate::model::ids::generate_unique_name;
pub use crate::model::mqtt_names::{
    MQTT_EXCHANGE, MQTT_SESSION_PREFIX, MQTT_SHARE_PREFIX, is_mqtt_queue,
};
pub use crate::model::output::Output;
pub use crate::model::peer::{Peer, get_network};
pub use crate::model::time_slice::TimeSlice;
pub use crate::model::timers::{Timer, Timers};
pub use crate::replication::publish_history::PublishId;
pub use crate::vhost::retained::pattern::KeyPattern;

/// One connection's protocol state. Dropping it releases all the client's resources.
pub trait Adapter: Send {
    /// Handles the complete frames at the start of `input`, and returns their length. The remainder
    /// is passed again with the bytes that follow it, so an oversized frame must be rejected as
    /// soon as its size is known. Ends with
    /// [`Client::flush_incrementally`](crate::Client::flush_incrementally).
    fn receive(&mut self, input: &[u8], output: &mut Output) -> usize;

    /// Writes the client's pending deliveries, confirms and events, until `output` [is
    /// full](Output::is_full) or there are no more.
    fn send(&mut self, output: &mut Output);

    /// What the driver should do next.
    fn phase(&self) -> Phase;

    /// The heartbeat intervals negotiated so far.
    fn heartbeats(&self) -> Heartbeats;

    /// Writes a heartbeat. The driver also calls this without a negotiated interval, to find out
    /// whether the client of a blocked connection is still there.
    fn write_heartbeat(&mut self, output: &mut Output);

    /// Pings a client that is halfway to its [receive timeout](Heartbeats::receive_timeout), if the
    /// protocol has pings.
    fn write_ping(&mut self, _output: &mut Output) {}

    /// Passes each buffer in which the adapter keeps unprocessed input to `callback`, which may shrink
    /// it.
    fn for_each_input_buffer(&mut self, _callback: &mut dyn FnMut(&mut Vec<u8>)) {}

    /// How many bytes of incomplete messages the adapter has consumed and keeps.
    fn get_buffered_input_bytes(&self) -> usize {
        0
    }

    /// Tells the client the `reason` for closing its connection, and leaves [`Phase::Open`].
    fn close(&mut self, reason: CloseReason, output: &mut Output);
}

/// The state of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// The client has not logged in, and the login timeout is running.
    Opening,
    /// The last [`Adapter::receive`] stopped at a frame whose [login](crate::Login) is pending.
    /// Like `Paused`, except that the login timeout keeps running.
    LoggingIn,
    /// Reading and writing.
    Open,
    /// The last [`Adapter::receive`] stopped at a frame that must wait. Until the
    /// [waker](Peer::waker) fires, nothing is read and the receive timeout is suspended.
    Paused,
    /// An [`Operation`] is pending. Like `Paused`, except that the buffered input is still processed if
    /// the client disconnects meanwhile.
    AwaitingOperation,
    /// The connection is closing, and waits briefly for the client's reply or for a pending fsync.
    Closing,
    /// The protocol has ended and the client holds nothing, but the socket stays open until the
    /// client closes it or a timeout expires.
    Lingering,
    /// Once the output is written, the connection is closed.
    Closed,
}

impl Phase {
    /// Whether reading is suspended, and the unprocessed input is passed again when the waker
    /// fires.
    #[inline]
    pub fn is_paused(self) -> bool {
        matches!(self, Self::LoggingIn | Self::Paused | Self::AwaitingOperation)
    }
}

/// A connection's heartbeat intervals.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Heartbeats {
    /// Write a heartbeat after writing nothing for this long.
    pub send_interval: Option<Duration>,
    /// Close the connection after reading nothing for this long.
    pub receive_timeout: Option<Duration>,
}

/// Why the driver closes a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CloseReason {
    /// The broker is stopping.
    Shutdown,
    /// The client missed its heartbeats.
    HeartbeatTimeout,
}

/// The release of RabbitMQ that the broker matches. Clients switch features on by this number.
pub const COMPATIBLE_VERSION: &str = "4.2.0";

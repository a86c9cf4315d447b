//! TCP keepalive, which ends a connection without heartbeats when its peer becomes unreachable.

use std::io;
use std::ops::RangeInclusive;
use std::time::Duration;

use anyhow::{Result, ensure};
use socket2::{SockRef, TcpKeepalive};
use tokio::net::{TcpSocket, TcpStream};

/// The idle times that Linux accepts.
const IDLE_TIME_RANGE: RangeInclusive<Duration> =
    Duration::from_secs(1)..=Duration::from_secs(32_767);

/// The kernel closes a connection after this many unanswered probes.
const PROBE_COUNT: u32 = 6;

#[derive(Clone, Copy)]
pub struct Keepalive {
    idle_time: Duration,
}

impl Keepalive {
    /// Probes begin after `idle_time`, and are spread over about the same time again.
    pub fn new(idle_time: Duration) -> Result<Self> {
        let (min, max) = (IDLE_TIME_RANGE.start(), IDLE_TIME_RANGE.end());
        ensure!(
            IDLE_TIME_RANGE.contains(&idle_time),
            "tcp-keepalive must be from {min:?} to {max:?}, not {idle_time:?}"
        );
        Ok(Self { idle_time })
    }

    /// Enables keepalive on a socket that will listen. Accepted connections inherit the options.
    pub fn enable(self, socket: &TcpSocket) -> io::Result<()> {
        let interval = (self.idle_time / PROBE_COUNT).max(Duration::from_secs(1));
        let options = TcpKeepalive::new().with_time(self.idle_time).with_interval(interval);
        SockRef::from(socket).set_tcp_keepalive(&options.with_retries(PROBE_COUNT))
    }

    /// Sends no probe within `heartbeat_timeout`. A device that has negotiated a long timeout may
    /// turn its radio off for that long.
    pub fn defer_probes(self, stream: &TcpStream, heartbeat_timeout: Duration) {
        if heartbeat_timeout > self.idle_time {
            let idle_time = heartbeat_timeout.min(*IDLE_TIME_RANGE.end());
            // This fails only for a connection that has ended already.
            let _ =
                SockRef::from(stream).set_tcp_keepalive(&TcpKeepalive::new().with_time(idle_time));
        }
    }
}

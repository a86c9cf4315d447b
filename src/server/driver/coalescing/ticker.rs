//! Wakes connections at intervals below a millisecond, which is the resolution of the runtime's timers.
//!
//! All connections share the tick, so that their messages for one consumer share a write.

use std::io;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;

use parking_lot::Mutex;
use tokio::sync::Notify;

pub struct Ticker {
    timer: Timer,
    /// Changes while `wakers` is locked.
    tick_number: AtomicU64,
    wakers: Mutex<Vec<Waker>>,
    /// Notified when `wakers` gets its first item.
    waker_registered: Notify,
}

impl Ticker {
    /// Whether the operating system has the timer, and the behavior of `SO_RCVLOWAT`, that coalescing needs.
    pub const IS_SUPPORTED: bool = cfg!(target_os = "linux");

    pub fn new() -> io::Result<Self> {
        let (tick_number, wakers, waker_registered) = Default::default();
        Ok(Self { timer: Timer::new()?, tick_number, wakers, waker_registered })
    }

    pub fn get_tick(&self) -> u64 {
        self.tick_number.load(Relaxed)
    }

    /// Returns the number of the tick at which `waker` is woken.
    pub fn wake_at_next_tick(&self, waker: &Waker) -> u64 {
        let mut wakers = self.wakers.lock();
        if wakers.is_empty() {
            self.waker_registered.notify_one();
        }
        wakers.push(waker.clone());
        self.get_tick() + 1
    }

    /// Never ends. The timer runs only while a connection waits for it.
    pub async fn run(&self) {
        let mut due_wakers = Vec::new();
        loop {
            self.waker_registered.notified().await;
            self.timer.set_running(true);
            loop {
                self.timer.wait_for_expiry().await;
                let mut wakers = self.wakers.lock();
                self.tick_number.fetch_add(1, Relaxed);
                std::mem::swap(&mut *wakers, &mut due_wakers);
                drop(wakers);
                if due_wakers.is_empty() {
                    break;
                }
                due_wakers.drain(..).for_each(Waker::wake);
            }
            self.timer.set_running(false);
        }
    }
}

/// A periodic `timerfd`.
#[cfg(target_os = "linux")]
struct Timer(tokio::io::unix::AsyncFd<std::os::fd::OwnedFd>);

#[cfg(target_os = "linux")]
impl Timer {
    #[expect(unsafe_code)]
    fn new() -> io::Result<Self> {
        use rustix::time::{TimerfdClockId, TimerfdFlags, timerfd_create};
        use tokio::io::{Interest, unix::AsyncFd};
        let flags = TimerfdFlags::NONBLOCK | TimerfdFlags::CLOEXEC;
        let descriptor = timerfd_create(TimerfdClockId::Monotonic, flags)?;
        // SAFETY: The `AsyncFd` owns the descriptor, which nothing closes or replaces before it is dropped.
        Ok(Self(unsafe { AsyncFd::register_with_interest(descriptor, Interest::READABLE) }?))
    }

    fn set_running(&self, is_running: bool) {
        use rustix::time::{Itimerspec, TimerfdTimerFlags, Timespec, timerfd_settime};
        let tv_nsec = if is_running { super::TICK_INTERVAL.as_nanos() as _ } else { 0 };
        let interval = Timespec { tv_sec: 0, tv_nsec };
        let schedule = Itimerspec { it_interval: interval, it_value: interval };
        timerfd_settime(&self.0, TimerfdTimerFlags::empty(), &schedule)
            .expect("the descriptor and the interval are valid");
    }

    async fn wait_for_expiry(&self) {
        // This fails only while the runtime shuts down.
        let Ok(mut readiness) = self.0.readable().await else {
            return std::future::pending().await;
        };
        readiness.clear_ready();
        // Linux schedules the next expiry when this one is read.
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }
}

/// Never expires, since no connection waits for it without [`Ticker::IS_SUPPORTED`].
#[cfg(not(target_os = "linux"))]
struct Timer;

#[cfg(not(target_os = "linux"))]
impl Timer {
    fn new() -> io::Result<Self> {
        Ok(Self)
    }

    fn set_running(&self, _: bool) {}

    async fn wait_for_expiry(&self) {
        std::future::pending().await
    }
}

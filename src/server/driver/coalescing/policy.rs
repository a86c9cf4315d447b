//! Decides whether a connection is read as soon as it has input, or once per tick.
//!
//! Waiting makes batches larger only if the client keeps sending meanwhile. One that needs a reply first
//! just becomes slower. So the policy measures the client's input rate without waiting, and then waits only
//! for as long as the client keeps that rate. That is a coalescing *period*.
//! The policy does no I/O and reads no clock.

use std::time::Duration;

use tokio::time::Instant;

use super::{LOW_WATER_BYTES, TICK_INTERVAL};

/// The number of reads in a measurement. Each failed period multiplies it by [`BACKOFF_FACTOR`], so a
/// client that waits for each reply is delayed for a few of every [`SAMPLE_READS_MAX`] reads.
const SAMPLE_READS_MIN: u32 = 32;
const SAMPLE_READS_MAX: u32 = 16_384;
const BACKOFF_FACTOR: u32 = 2;

/// A period that ends after fewer reads has failed.
const PERIOD_READS_MIN: u32 = 16;

/// A period ends after this many reads, since the client might be faster by now without waiting.
const PERIOD_READS_MAX: u32 = 2048;

/// The fraction of its measured rate that the client must keep.
const REQUIRED_RATE_RATIO: f32 = 0.9;

/// The credit at the start of a period, and its maximum, in ticks of input at the required rate. The first
/// tick may find little, if the client's TCP stack waits for an acknowledgement.
const INITIAL_CREDIT_TICKS: f32 = 1.25;
const CREDIT_TICKS_MAX: f32 = 4.0;

pub struct Policy {
    state: State,
    last_read: Instant,
    sample_read_count: u32,
    /// The result of the previous measurement. A period uses the higher of the last two, so that one
    /// stall of the client cannot lower the required rate.
    previous_bytes_per_tick: f32,
}

enum State {
    /// Input is read as soon as it arrives.
    Measuring { read_count: u32, byte_count: usize, tick_count: f32 },
    /// Input is read once per tick. Each read adds its surplus over the required rate to the credit, and
    /// the period ends when that is negative.
    Coalescing { read_count: u32, required_bytes_per_tick: f32, credit_ticks: f32 },
}

impl State {
    const MEASURING: Self = Self::Measuring { read_count: 0, byte_count: 0, tick_count: 0.0 };
}

impl Policy {
    pub fn new(now: Instant) -> Self {
        Self {
            state: State::MEASURING,
            last_read: now,
            sample_read_count: SAMPLE_READS_MIN,
            previous_bytes_per_tick: 0.0,
        }
    }

    pub fn is_waiting_for_ticks(&self) -> bool {
        matches!(self.state, State::Coalescing { .. })
    }

    pub fn get_idle_time(&self, now: Instant) -> Duration {
        now - self.last_read
    }

    /// Records a read of `read_bytes`, which is 0 if a tick found no input.
    pub fn record_read(&mut self, read_bytes: usize, now: Instant) {
        let elapsed_ticks = self.get_idle_time(now).div_duration_f32(TICK_INTERVAL);
        self.last_read = now;
        match &mut self.state {
            State::Measuring { read_count, byte_count, tick_count } => {
                *read_count += 1;
                *byte_count += read_bytes;
                // Longer gaps are pauses between bursts, during which nothing would be coalesced.
                *tick_count += elapsed_ticks.min(2.0);
                if *read_count >= self.sample_read_count {
                    let reads_per_tick = *read_count as f32 / *tick_count;
                    let bytes_per_read = *byte_count as f32 / *read_count as f32;
                    self.state = self.evaluate_sample(reads_per_tick, bytes_per_read);
                }
            }
            State::Coalescing { read_count, required_bytes_per_tick, credit_ticks } => {
                *read_count += 1;
                let surplus_ticks = read_bytes as f32 / *required_bytes_per_tick - elapsed_ticks;
                *credit_ticks = CREDIT_TICKS_MAX.min(*credit_ticks + surplus_ticks);
                if *credit_ticks < 0.0 || *read_count >= PERIOD_READS_MAX {
                    self.sample_read_count = match *read_count < PERIOD_READS_MIN {
                        true => SAMPLE_READS_MAX.min(self.sample_read_count * BACKOFF_FACTOR),
                        false => SAMPLE_READS_MIN,
                    };
                    self.state = State::MEASURING;
                }
            }
        }
    }

    /// Starts a coalescing period if waiting could at least halve the number of reads.
    fn evaluate_sample(&mut self, reads_per_tick: f32, bytes_per_read: f32) -> State {
        let bytes_per_tick = reads_per_tick * bytes_per_read;
        let previous = std::mem::replace(&mut self.previous_bytes_per_tick, bytes_per_tick);
        if reads_per_tick < 2.0 || bytes_per_read * 2.0 > LOW_WATER_BYTES as f32 {
            return State::MEASURING;
        }
        State::Coalescing {
            read_count: 0,
            required_bytes_per_tick: bytes_per_tick.max(previous) * REQUIRED_RATE_RATIO,
            credit_ticks: INITIAL_CREDIT_TICKS,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MESSAGE_COUNT: u32 = 200_000;

    /// A client that sends a message per `interval`, with at most `window` of them unread.
    #[derive(Clone, Copy)]
    struct Client {
        interval: Duration,
        window: u32,
        message_bytes: usize,
    }

    const STREAMING_CLIENT: Client =
        Client { interval: Duration::from_micros(10), window: 2000, message_bytes: 256 };

    /// Returns how many reads received [`MESSAGE_COUNT`] messages, and how many of them waited for a tick.
    fn count_reads(policy: &mut Policy, client: Client) -> (u32, u32) {
        let (mut received_count, mut read_count, mut tick_count) = (0, 0, 0);
        while received_count < MESSAGE_COUNT {
            let is_waiting = policy.is_waiting_for_ticks();
            let delay = if is_waiting { TICK_INTERVAL } else { client.interval };
            let batch_size =
                client.window.min(delay.div_duration_f32(client.interval).round() as u32);
            policy
                .record_read(batch_size as usize * client.message_bytes, policy.last_read + delay);
            received_count += batch_size;
            read_count += 1;
            tick_count += u32::from(is_waiting);
        }
        (read_count, tick_count)
    }

    #[test]
    fn a_client_that_keeps_sending_is_read_once_per_tick() {
        let (read_count, _) = count_reads(&mut Policy::new(Instant::now()), STREAMING_CLIENT);
        assert!(read_count < MESSAGE_COUNT / 18, "{read_count}");
    }

    #[test]
    fn a_client_that_waits_for_replies_is_rarely_delayed() {
        for window in [1, 2, 10] {
            let client = Client { window, ..STREAMING_CLIENT };
            let (_, tick_count) = count_reads(&mut Policy::new(Instant::now()), client);
            assert!(tick_count < MESSAGE_COUNT / 2000, "{tick_count} with a window of {window}");
        }
    }

    #[test]
    fn the_policy_follows_a_client_that_changes_its_behavior() {
        let policy = &mut Policy::new(Instant::now());
        count_reads(policy, STREAMING_CLIENT);
        let (_, tick_count) = count_reads(policy, Client { window: 1, ..STREAMING_CLIENT });
        assert!(tick_count < MESSAGE_COUNT / 2000, "{tick_count}");
        let (read_count, _) = count_reads(policy, STREAMING_CLIENT);
        assert!(read_count < MESSAGE_COUNT / 4, "{read_count}");
    }

    #[test]
    fn a_client_with_infrequent_or_large_writes_is_never_delayed() {
        for client in [
            Client { interval: TICK_INTERVAL, ..STREAMING_CLIENT },
            Client { message_bytes: LOW_WATER_BYTES, ..STREAMING_CLIENT },
        ] {
            assert_eq!(count_reads(&mut Policy::new(Instant::now()), client), (MESSAGE_COUNT, 0));
        }
    }
}

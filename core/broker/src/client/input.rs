//! Reserves memory for a frame or a message before the rest of it is read.

use super::{Client, ClientEvent};
use crate::context::alarms::Alarm;
use crate::context::memory::BATCH_BYTES_MIN;
use crate::context::memory::reservations::{Reservation, SMALL_BYTES_MAX};
use crate::model::error::{Result, broker_error};
use crate::model::timers::Timer;

/// While other connections wait for memory, the holder of a reservation must send at least one
/// `PROGRESS_DIVISOR`th of it, or `SMALL_BYTES_MAX`, in each interval of this length.
const PROGRESS_INTERVAL_MS: u64 = 5000;
const PROGRESS_DIVISOR: usize = 32;

/// The input that a connection has begun to receive.
#[derive(Clone, Copy, Debug)]
pub struct IncompleteInput {
    /// How many bytes have arrived.
    pub received_bytes: usize,
    /// How many bytes there will be.
    pub total_bytes: usize,
    /// The input begins a publish, for which [`Client::may_publish`] has not been called.
    pub is_new_publish: bool,
}

pub(super) struct InputReservation {
    reservation: Reservation,
    /// Whether the adapter has been told that it may read.
    is_granted: bool,
    received_bytes: usize,
    /// `received_bytes` when the current interval began; `None` if the broker has not been reading
    /// throughout it.
    interval_start_bytes: Option<usize>,
    /// Ends the current interval.
    timer: Timer,
    /// The reservation was requested before the current alarm, if there is one.
    precedes_alarm: bool,
}

impl Client {
    /// Reserves memory for `input`, or updates the reservation. Returns whether the adapter may read
    /// more. If not, it pauses until the client is woken, and then calls this again.
    #[inline]
    pub fn reserve_input(&mut self, input: IncompleteInput) -> Result<bool> {
        if input.total_bytes <= BATCH_BYTES_MIN {
            self.release_input();
            return Ok(true);
        }
        self.update_reservation(input)
    }

    fn update_reservation(&mut self, input: IncompleteInput) -> Result<bool> {
        let IncompleteInput { received_bytes, total_bytes, is_new_publish } = input;
        if let Some(current) = &mut self.input_reservation {
            let InputReservation { reservation, .. } = &mut **current;
            let is_granted = reservation.is_granted();
            if total_bytes <= reservation.bytes() {
                let was_granted = std::mem::replace(&mut current.is_granted, is_granted);
                current.received_bytes = received_bytes;
                current.interval_start_bytes.take_if(|_| !was_granted);
                return Ok(is_granted);
            }
            // Only the rest of a large message can free its memory, so its connection must not wait.
            if is_granted && reservation.bytes() > SMALL_BYTES_MAX {
                return reservation.try_grow(total_bytes).then_some(true).ok_or_else(|| {
                    broker_error!(
                        NotAllowed,
                        "incomplete messages of {total_bytes} bytes do not fit in the memory-limit"
                    )
                });
            }
            self.release_input();
        }
        let alarm_reason = self.vhost.context.alarms.get_reason();
        if is_new_publish && alarm_reason.is_some_and(|reason| !self.block_publisher(reason)) {
            return Ok(false);
        }
        let pool = &self.vhost.context.memory.incomplete_messages;
        let reservation = pool.request(total_bytes, None, || self.outbox.waker.clone());
        let is_granted = reservation.is_granted();
        self.input_reservation = Some(Box::new(InputReservation {
            reservation,
            is_granted,
            received_bytes,
            interval_start_bytes: is_granted.then_some(received_bytes),
            timer: self.schedule_progress_check(),
            precedes_alarm: alarm_reason.is_none(),
        }));
        Ok(is_granted)
    }

    /// Releases the reservation, if there is one, once its input has been processed.
    #[inline]
    pub fn release_input(&mut self) {
        if let Some(input_reservation) = self.input_reservation.take() {
            self.vhost.context.timers.cancel(input_reservation.timer);
        }
    }

    /// Whether only a memory alarm is on, and the client was receiving a message when it began.
    #[cold]
    pub(super) fn has_reservation_before_alarm(&self) -> bool {
        self.input_reservation.as_ref().is_some_and(|current| current.precedes_alarm)
            && self.vhost.context.alarms.is_only_on(Alarm::Memory)
    }

    /// Exempts one publish from the memory alarm, since it frees the memory of its reservation.
    #[cold]
    pub(super) fn may_publish_reserved_message(&mut self) -> bool {
        let may_publish = self.may_finish_publish();
        self.input_reservation.iter_mut().for_each(|current| current.precedes_alarm = !may_publish);
        may_publish
    }

    /// Records that the broker, and not the client, delays the input. Returns false.
    #[cold]
    pub(super) fn pause_input(&mut self) -> bool {
        if let Some(current) = &mut self.input_reservation {
            current.interval_start_bytes = None;
        }
        false
    }

    /// Closes a client that holds memory which others wait for, and does not fill it.
    pub(super) fn poll_input_timeout(&mut self) -> Option<ClientEvent> {
        let context = &self.vhost.context;
        if self.input_reservation.as_ref()?.timer.deadline() > context.settings.clock.now() {
            return None;
        }
        let timer = self.schedule_progress_check();
        let current = self.input_reservation.as_mut()?;
        let (received_bytes, total_bytes) = (current.received_bytes, current.reservation.bytes());
        current.timer = timer;
        let start_bytes = current.interval_start_bytes.replace(received_bytes)?;
        let is_too_slow = received_bytes.abs_diff(start_bytes)
            < (total_bytes / PROGRESS_DIVISOR).min(SMALL_BYTES_MAX);
        (is_too_slow && context.memory.incomplete_messages.has_waiters()).then(|| {
            let reason = format!(
                "only {received_bytes} of {total_bytes} bytes of a message have arrived, and other \
                 clients wait for its memory"
            );
            ClientEvent::Closed(reason.into())
        })
    }

    fn schedule_progress_check(&self) -> Timer {
        let (context, waker) = (&self.vhost.context, self.outbox.waker.clone());
        let deadline = context.settings.clock.now().after(PROGRESS_INTERVAL_MS);
        context.timers.schedule(deadline, || waker.wake())
    }
}

//! Memory that is reserved before it is used, so that work that has begun can always finish.
//!
//! Requests are small, medium or large, and those of one class are granted in order. The small and
//! the medium class each have some capacity of their own, so they never wait for a larger message.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::task::Waker;

use parking_lot::Mutex;

/// The largest request that counts as small.
pub(crate) const SMALL_BYTES_MAX: usize = 256 << 10;

pub(crate) struct ReservationPool {
    capacity: usize,
    state: Mutex<PoolState>,
}

#[derive(Default)]
struct PoolState {
    /// The capacity that the classes share. It grows while the process has memory to spare.
    shared_bytes: usize,
    next_id: u64,
    /// From small to large.
    classes: [SizeClass; 3],
}

#[derive(Default)]
struct SizeClass {
    /// The capacity that only this class may use.
    own_bytes: usize,
    granted_bytes: usize,
    /// By id.
    waiting: BTreeMap<u64, Request>,
}

struct Request {
    bytes: usize,
    /// Selects requests for [`ReservationPool::wake_tagged`].
    tag: Option<u64>,
    waker: Waker,
}

/// A request for memory, granted or waiting. Dropping it releases or withdraws it.
pub(crate) struct Reservation {
    pool: Arc<ReservationPool>,
    id: u64,
    bytes: usize,
    class_index: usize,
}

impl ReservationPool {
    pub(super) fn new(capacity: usize) -> Arc<Self> {
        let classes = [capacity / 4, capacity / 3, 0]
            .map(|own_bytes| SizeClass { own_bytes, ..SizeClass::default() });
        let state = PoolState { shared_bytes: capacity, next_id: 0, classes };
        Arc::new(Self { capacity, state: state.into() })
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }

    pub fn has_waiters(&self) -> bool {
        self.state.lock().classes.iter().any(|class| !class.waiting.is_empty())
    }

    /// Lets the pool grant `spare_bytes`, if that is more than its capacity.
    pub(super) fn set_spare_bytes(&self, spare_bytes: usize) {
        self.update_and_grant(|state| state.shared_bytes = self.capacity.max(spare_bytes));
    }

    /// Requests `bytes`. If they are not granted at once, the result of `create_waker` is woken when
    /// they are, possibly by a thread that holds a queue's lock.
    pub fn request(
        self: &Arc<Self>,
        bytes: usize,
        tag: Option<u64>,
        create_waker: impl FnOnce() -> Waker,
    ) -> Reservation {
        let mut state = self.state.lock();
        let reservation = self.create_reservation(&mut state, bytes);
        let fits = state.fits(reservation.class_index, bytes);
        let class = &mut state.classes[reservation.class_index];
        if fits && class.waiting.is_empty() {
            class.granted_bytes += bytes;
        } else {
            class.waiting.insert(reservation.id, Request { bytes, tag, waker: create_waker() });
        }
        reservation
    }

    /// Reserves `bytes` that are in use already, whether or not they fit.
    pub fn overdraw(self: &Arc<Self>, bytes: usize) -> Reservation {
        let mut state = self.state.lock();
        let reservation = self.create_reservation(&mut state, bytes);
        state.classes[reservation.class_index].granted_bytes += bytes;
        reservation
    }

    /// Wakes the waiting requests with `tag`, without granting them.
    pub fn wake_tagged(&self, tag: u64) {
        let state = self.state.lock();
        let requests = state.classes.iter().flat_map(|class| class.waiting.values());
        let tagged = requests.filter(|request| request.tag == Some(tag));
        let wakers = Vec::from_iter(tagged.map(|request| request.waker.clone()));
        drop(state);
        wakers.into_iter().for_each(Waker::wake);
    }

    fn create_reservation(self: &Arc<Self>, state: &mut PoolState, bytes: usize) -> Reservation {
        let class_index = match bytes {
            ..=SMALL_BYTES_MAX => 0,
            _ if bytes <= state.classes[1].own_bytes => 1,
            _ => 2,
        };
        state.next_id += 1;
        Reservation { pool: self.clone(), id: state.next_id, bytes, class_index }
    }

    /// Applies `update`, and grants the waiting requests that then fit.
    fn update_and_grant(&self, update: impl FnOnce(&mut PoolState)) {
        let (mut state, mut granted) = (self.state.lock(), Vec::new());
        update(&mut state);
        for class_index in (0..state.classes.len()).rev() {
            while let Some((_, first)) = state.classes[class_index].waiting.first_key_value()
                && state.fits(class_index, first.bytes)
                && let Some((_, request)) = state.classes[class_index].waiting.pop_first()
            {
                state.classes[class_index].granted_bytes += request.bytes;
                granted.push(request.waker);
            }
        }
        drop(state);
        granted.into_iter().for_each(Waker::wake);
    }
}

impl PoolState {
    /// A class leaves the shared capacity to a larger class that waits for it. A request that
    /// exceeds that capacity fits while it is unused, or it would wait forever.
    fn fits(&self, class_index: usize, bytes: usize) -> bool {
        let class = &self.classes[class_index];
        let needed_bytes = (class.granted_bytes + bytes).saturating_sub(class.own_bytes).min(bytes);
        let used_bytes = self.get_used_shared_bytes();
        let has_precedence =
            self.classes[class_index + 1..].iter().all(|larger| larger.waiting.is_empty());
        needed_bytes == 0
            || has_precedence && (used_bytes == 0 || used_bytes + needed_bytes <= self.shared_bytes)
    }

    fn get_used_shared_bytes(&self) -> usize {
        self.classes.iter().map(|class| class.granted_bytes.saturating_sub(class.own_bytes)).sum()
    }
}

impl Reservation {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn is_granted(&self) -> bool {
        !self.pool.state.lock().classes[self.class_index].waiting.contains_key(&self.id)
    }

    /// Enlarges a granted reservation to `bytes` without waiting, since two holders could otherwise
    /// wait for each other. Returns false if that would exceed the shared capacity by more than the
    /// pool's.
    pub fn try_grow(&mut self, bytes: usize) -> bool {
        let (mut state, added_bytes) = (self.pool.state.lock(), bytes - self.bytes);
        if state.get_used_shared_bytes() + added_bytes <= state.shared_bytes + self.pool.capacity {
            state.classes[self.class_index].granted_bytes += added_bytes;
            self.bytes = bytes;
        }
        self.bytes == bytes
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.pool.update_and_grant(|state| {
            let class = &mut state.classes[self.class_index];
            if class.waiting.remove(&self.id).is_none() {
                class.granted_bytes -= self.bytes;
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    #[test]
    fn large_requests_are_granted_in_order_and_do_not_delay_smaller_ones() {
        let pool = ReservationPool::new(10 * MIB);
        let request = |bytes| pool.request(bytes, None, || Waker::noop().clone());
        let [first, second, third] = [5 * MIB, 6 * MIB, 4 * MIB].map(request);
        assert_eq!([&first, &second, &third].map(Reservation::is_granted), [true, false, false]);
        let [small, medium, excess] = [SMALL_BYTES_MAX, 3 * MIB, MIB].map(request);
        assert_eq!([&small, &medium, &excess].map(Reservation::is_granted), [true, true, false]);
        drop((small, medium, excess));

        drop(first);
        assert!(second.is_granted() && third.is_granted() && !pool.has_waiters());
        let oversized = request(11 * MIB);
        assert!(!oversized.is_granted());
        drop((second, third));
        assert!(oversized.is_granted());
    }

    #[test]
    fn a_holder_grows_without_waiting_up_to_twice_the_capacity() {
        let pool = ReservationPool::new(10 * MIB);
        let mut reservation = pool.overdraw(8 * MIB);
        assert!(reservation.try_grow(20 * MIB) && !reservation.try_grow(21 * MIB));
        drop(reservation);
        assert_eq!(pool.state.lock().get_used_shared_bytes(), 0);
    }

    #[test]
    fn spare_memory_is_granted_to_waiting_requests() {
        let pool = ReservationPool::new(10 * MIB);
        let request = |bytes| pool.request(bytes, None, || Waker::noop().clone());
        let [_first, second] = [8 * MIB, 8 * MIB].map(request);
        assert!(!second.is_granted());
        pool.set_spare_bytes(16 * MIB);
        assert!(second.is_granted());
    }
}

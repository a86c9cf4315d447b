//! A router's result, and the broker services that it can use while routing.

use std::cell::{Cell, OnceCell};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::destination::{Destination, DestinationSet};
use super::state::{Digest, ExchangeState};
use crate::model::clock::{Clock, Timestamp};
use crate::model::message::table::{TableBuf, Value};

/// The routing decision for one message at one exchange.
pub struct Routes<'a> {
    pub(crate) destinations: &'a mut Vec<Destination>,
    pub(crate) state: &'a Mutex<ExchangeState>,
    pub(crate) clock: &'a Clock,
    /// Read once, so that `now` and `hold_until` agree even if the wall clock is set between them.
    pub(crate) wall_offset_ms: OnceCell<i64>,
    pub(crate) was_held: bool,
    pub(crate) is_rehearsal: bool,
    pub(crate) has_read_state: Cell<bool>,
    pub(crate) decision: Option<Box<Decision>>,
}

/// The parts of a routing decision other than its destinations. The standard types never have one.
#[derive(Default)]
pub(crate) struct Decision {
    pub delay_until: Option<Timestamp>,
    pub is_discarded: bool,
    pub headers: TableBuf,
    pub keys: Vec<KeyRequest>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct KeyRequest {
    pub digest: Digest,
    pub value: Box<[u8]>,
    pub must_be_new: bool,
    pub keep: Keep,
}

/// How long the broker retains a key for an exchange. The key is durable if the exchange is.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Keep {
    /// The key expires after this many milliseconds; `None` for never.
    pub ttl_ms: Option<u64>,
    /// The oldest keys are evicted when the exchange has more than this many. Each uses about 120
    /// bytes of memory, regardless of its length.
    pub keys_max: usize,
}

impl Routes<'_> {
    /// Routes the message to `destination` too.
    #[inline]
    pub fn push(&mut self, destination: Destination) {
        self.destinations.push(destination);
    }

    /// Routes the message to all of `destinations` too.
    #[inline]
    pub fn extend(&mut self, destinations: &DestinationSet) {
        destinations.add_to(self.destinations);
    }

    /// Discards the message deliberately. It is counted, and returned to a publisher that set
    /// `mandatory`; unlike an unroutable message, it does not go to the alternate exchange.
    pub fn discard(&mut self) {
        self.decision_mut().is_discarded = true;
    }

    /// The wall-clock time, which a test can advance.
    pub fn now(&self) -> Timestamp {
        self.clock.now().shift(self.get_wall_offset_ms())
    }

    /// Delays the message. At `deadline`, and never before, the router is called again, and
    /// [`Routes::was_held`] is then true. A durable exchange stores the message on disk. Setting the
    /// machine's clock afterwards does not change the length of the delay.
    ///
    /// ```
    /// # use trivium_broker::exchange::{DestinationSet, Routes};
    /// fn delay_one_minute(destinations: &DestinationSet, routes: &mut Routes) {
    ///     if routes.was_held() {
    ///         routes.extend(destinations);
    ///     } else {
    ///         routes.hold_until(routes.now().after(60_000));
    ///     }
    /// }
    /// ```
    pub fn hold_until(&mut self, deadline: Timestamp) {
        self.decision_mut().delay_until = Some(deadline.shift(-self.get_wall_offset_ms()));
    }

    /// Whether this exchange has already delayed the message, which is due now or was released
    /// early.
    pub fn was_held(&self) -> bool {
        self.was_held
    }

    /// Whether this is an operator's dry run, which a router should not count in its statistics.
    pub fn is_rehearsal(&self) -> bool {
        self.is_rehearsal
    }

    /// Sets the header `name` on the message for all of its destinations, replacing any existing
    /// value.
    pub fn set_header<'v>(&mut self, name: &str, value: impl Into<Value<'v>>) {
        let headers = &mut self.decision_mut().headers;
        *headers = headers.as_table().without(&[name]).with(name, value);
    }

    /// Applies this routing decision only if the exchange does not have `key`; otherwise the message
    /// is discarded as a duplicate.
    ///
    /// The key is stored atomically with the message, and only if the message is accepted. So a
    /// retry after a nack or a crash is a duplicate exactly if the first attempt succeeded, and a
    /// duplicate is confirmed no earlier than its original.
    ///
    /// ```
    /// # use trivium_broker::exchange::{DestinationSet, Keep, Routes};
    /// fn limit_rate_per_key(key: &[u8], destinations: &DestinationSet, routes: &mut Routes) {
    ///     routes.only_if_new(key, Keep { ttl_ms: Some(1000), keys_max: 100_000 });
    ///     routes.extend(destinations);
    /// }
    /// ```
    pub fn only_if_new(&mut self, key: &[u8], keep: Keep) {
        self.add_key_request(KeyRequest {
            digest: Digest::from_key(key),
            value: [].into(),
            must_be_new: true,
            keep,
        });
    }

    /// Stores `value` under `key`, atomically with the message and only if the message is accepted.
    ///
    /// ```
    /// # use trivium_broker::Message;
    /// # use trivium_broker::exchange::{DestinationSet, Keep, Routes};
    /// fn route_changes(key: &[u8], message: &Message, targets: &DestinationSet, routes: &mut Routes) {
    ///     let reading = message.parts().body;
    ///     if routes.recall(key).is_some_and(|last| last == reading) {
    ///         return routes.discard();
    ///     }
    ///     routes.remember(key, reading, Keep { ttl_ms: None, keys_max: 100_000 });
    ///     routes.extend(targets);
    /// }
    /// ```
    pub fn remember(&mut self, key: &[u8], value: &[u8], keep: Keep) {
        self.add_key_request(KeyRequest {
            digest: Digest::from_key(key),
            value: value.into(),
            must_be_new: false,
            keep,
        });
    }

    /// Returns the value stored under `key`. It is at least as recent as this connection's last
    /// `remember` outside an open transaction; another connection may be about to change it.
    pub fn recall(&self, key: &[u8]) -> Option<Vec<u8>> {
        self.has_read_state.set(true);
        self.state.lock().get(Digest::from_key(key), self.clock.now()).map(Vec::from)
    }

    /// A router is called once for each routing key, and may make the same request each time.
    fn add_key_request(&mut self, request: KeyRequest) {
        let keys = &mut self.decision_mut().keys;
        keys.retain(|earlier| earlier.digest != request.digest);
        keys.push(request);
    }

    fn get_wall_offset_ms(&self) -> i64 {
        *self.wall_offset_ms.get_or_init(|| self.clock.get_wall_offset_ms())
    }

    fn decision_mut(&mut self) -> &mut Decision {
        self.decision.get_or_insert_default()
    }
}

//! `x-throttle`: a topic exchange that routes at most one message per routing key every
//! `x-interval` milliseconds. It delays the others, and routes them at that rate.

use trivium::broker::exchange::{Binding, ExchangeType, Keep, Router, Routes, Types};
use trivium::broker::{Message, Table, Timestamp, Value};

pub struct Throttle;

impl ExchangeType for Throttle {
    fn name(&self) -> &str {
        "x-throttle"
    }

    fn create(&self, arguments: Table, types: &Types) -> Result<Box<dyn Router>, String> {
        let interval = arguments.get("x-interval").and_then(Value::to_int);
        let interval_ms = interval
            .and_then(|ms| ms.try_into().ok())
            .ok_or("x-interval must be a non-negative integer")?;
        Ok(Box::new(ThrottleRouter { interval_ms, topic: types.create("topic", arguments)? }))
    }
}

struct ThrottleRouter {
    interval_ms: u64,
    topic: Box<dyn Router>,
}

impl Router for ThrottleRouter {
    fn bind(&mut self, binding: Binding) -> Result<(), String> {
        self.topic.bind(binding)
    }

    fn unbind(&mut self, binding: Binding) {
        self.topic.unbind(binding);
    }

    fn route(&self, key: &[u8], message: &Message, routes: &mut Routes) {
        if !routes.was_held() {
            // The value stored for a key is the earliest time for its next message, and expires
            // then.
            let now = routes.now().0;
            let stored = routes.recall(key).and_then(|bytes| bytes.try_into().ok());
            let due_at = stored.map_or(now, u64::from_le_bytes).max(now);
            let next_due_at = due_at.saturating_add(self.interval_ms);
            let keep = Keep { ttl_ms: Some(next_due_at - now), keys_max: 100_000 };
            routes.remember(key, &next_due_at.to_le_bytes(), keep);
            if due_at > now {
                return routes.hold_until(Timestamp(due_at));
            }
        }
        self.topic.route(key, message, routes);
    }
}

//! The message path. Nothing here allocates, reads the clock or calls the kernel per message.

mod batch;
mod checker;
mod event_loop;
mod payload_header;
mod window;

pub use batch::{Batch, MAX_TTL_MS, PLACEHOLDER, Template};
pub use checker::DeliveryChecker;
pub use event_loop::{EventLoop, LATENCY_DIGITS};
pub use payload_header::PayloadHeader;

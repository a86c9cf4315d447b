//! The `trivium` command, with the `x-throttle` exchange type added.

use std::process::ExitCode;
use std::sync::Arc;

#[global_allocator]
static ALLOCATOR: trivium::Allocator = trivium::Allocator;

fn main() -> ExitCode {
    trivium::cli::main_with(vec![Arc::new(throttling_broker::Throttle)])
}

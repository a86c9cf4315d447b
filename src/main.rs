//! The `trivium` command.

use std::process::ExitCode;

#[global_allocator]
static ALLOCATOR: trivium::Allocator = trivium::Allocator;

fn main() -> ExitCode {
    trivium::cli::main()
}

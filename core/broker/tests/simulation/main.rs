//! The core on a simulated disk and a manual clock, with no threads unless a test starts them.

mod conditional_delete;
mod corruption;
mod dead_letter_backlog;
mod deleted_targets;
mod exchange_state;
mod full_disk;
mod harness;
mod memory_budget;
mod mixed;
mod moves;
mod overload;
mod paging;
mod permissions;
mod power_cuts;
mod queue_model;
mod retained;
mod schedules;
mod space;

//! Tests complete nodes on a simulated network and simulated disks, with faults generated from a
//! seed.
//!
//! `TRIVIUM_SEEDS` sets the number of seeds, and `TRIVIUM_SEED` the first.

mod devices;
mod faults;
mod history;
mod host;
mod load;

use std::panic::catch_unwind;

const QUICK_SEEDS: u64 = 4;

fn read_env_number(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().unwrap())
}

#[test]
fn nothing_confirmed_is_lost_invented_or_reordered() {
    let (first, mut confirmed, mut failed) = (read_env_number("TRIVIUM_SEED", 0), 0, Vec::new());
    for seed in first..first + read_env_number("TRIVIUM_SEEDS", QUICK_SEEDS) {
        match catch_unwind(|| faults::run_simulation(seed, false)) {
            Ok(Ok(count)) => confirmed += count,
            result => {
                eprintln!("TRIVIUM_SEED={seed}: {:?}", result.map_err(|_| "panicked"));
                failed.push(seed);
            }
        }
    }
    println!("{confirmed} messages confirmed");
    assert!(failed.is_empty(), "these seeds fail: {failed:?}");
}

#[test]
fn checker_detects_disks_that_ignore_sync() {
    assert!(
        catch_unwind(|| faults::run_simulation(0, true)).map_or(true, |result| result.is_err())
    );
}

//! Runs fuzz cases, and reports the seed of one that panics or hangs.

use std::cell::Cell;
use std::io::Write;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{env, io, process, thread};

use fastrand::Rng;

/// Far longer than any terminating case takes, even on a loaded machine.
const CASE_TIMEOUT: Duration = Duration::from_secs(120);

thread_local! {
    /// Set even if the code under test catches the panic, as the broker does a router's.
    static HAS_PANICKED: Cell<bool> = const { Cell::new(false) };
}

/// Runs `default_count` cases with consecutive seeds, or as many as fit in `TRIVIUM_FUZZ_SECONDS`.
pub fn fuzz(default_count: u64, mut case: impl FnMut(&mut Rng)) {
    let read_env_number = |name| env::var(name).ok().map(|text| text.parse::<u64>().expect(name));
    let (first, seconds) =
        (read_env_number("TRIVIUM_FUZZ_SEED"), read_env_number("TRIVIUM_FUZZ_SECONDS"));
    let name = thread::current().name().unwrap_or_default().to_owned();
    let (seed_sender, seeds) = mpsc::channel();
    let test_name = name.clone();
    thread::spawn(move || run_watchdog(&test_name, &seeds));
    install_panic_hook();

    let (start, mut cases) = (Instant::now(), 0);
    while seconds
        .map_or(cases < default_count, |seconds| cases == 0 || start.elapsed().as_secs() < seconds)
    {
        let seed = first.unwrap_or(0) + cases;
        seed_sender.send(seed).expect("the watchdog thread is running");
        // For the code under test, where it draws from the thread's generator.
        fastrand::seed(seed);
        let outcome = panic::catch_unwind(AssertUnwindSafe(|| case(&mut Rng::with_seed(seed))));
        assert!(outcome.is_ok() && !HAS_PANICKED.take(), "fails with TRIVIUM_FUZZ_SEED={seed}");
        cases += 1;
    }
    println!("{name}: {cases} cases");
}

fn install_panic_hook() {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let report = panic::take_hook();
        panic::set_hook(Box::new(move |panic| {
            HAS_PANICKED.set(true);
            report(panic);
        }));
    });
}

/// Aborts the process if a case hangs, since a thread cannot be stopped. It writes to stderr
/// directly, because the test runner captures `eprintln!`.
fn run_watchdog(name: &str, seeds: &Receiver<u64>) {
    let mut seed = 0;
    loop {
        match seeds.recv_timeout(CASE_TIMEOUT) {
            Ok(next) => seed = next,
            Err(RecvTimeoutError::Disconnected) => return,
            Err(RecvTimeoutError::Timeout) => {
                let _ = writeln!(io::stderr(), "{name} hangs with TRIVIUM_FUZZ_SEED={seed}");
                process::abort();
            }
        }
    }
}

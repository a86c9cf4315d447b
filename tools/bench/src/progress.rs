//! The progress display, and Ctrl-C handling.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

/// How often a sleep redraws the display and checks for an interrupt.
const SLEEP_INTERVAL: Duration = Duration::from_millis(50);

/// A request to stop. The first lets the scenario clean up; a second ends the process at once.
#[derive(Clone, Default)]
pub struct Interrupt(Arc<AtomicBool>);

impl Interrupt {
    pub fn install() -> Result<Self> {
        let interrupt = Self::default();
        for signal in [SIGINT, SIGTERM] {
            flag::register_conditional_default(signal, Arc::clone(&interrupt.0))?;
            flag::register(signal, Arc::clone(&interrupt.0))?;
        }
        Ok(interrupt)
    }
}

/// One scenario's progress bar, drawn on standard error if that is a terminal.
///
/// Every long loop reports progress here, so this is also where an interrupt becomes an error.
pub struct Progress {
    bar: ProgressBar,
    interrupt: Interrupt,
}

impl Progress {
    pub fn new(scenario: &'static str, interrupt: &Interrupt) -> Result<Self> {
        let style =
            ProgressStyle::with_template("{prefix:22.bold} {msg:9} {bar:30.cyan} {percent:>3}%")?;
        let bar = ProgressBar::no_length().with_style(style).with_prefix(scenario);
        Ok(Self { bar: bar.with_finish(ProgressFinish::AndClear), interrupt: interrupt.clone() })
    }

    pub fn begin_phase(&self, phase: &'static str, steps: u64) {
        self.bar.set_position(0);
        self.bar.set_length(steps);
        self.bar.set_message(phase);
    }

    pub fn set_position(&self, position: u64) -> Result<()> {
        ensure!(!self.interrupt.0.load(Ordering::Relaxed), "interrupted");
        self.bar.set_position(position);
        Ok(())
    }

    pub fn advance(&self, steps: u64) -> Result<()> {
        self.set_position(self.bar.position() + steps)
    }

    /// Repeats `step` until `duration` has elapsed.
    pub fn repeat_for(
        &self,
        phase: &'static str,
        duration: Duration,
        mut step: impl FnMut() -> Result<()>,
    ) -> Result<()> {
        self.begin_phase(phase, duration.as_millis() as u64);
        let started = Instant::now();
        while let elapsed = started.elapsed()
            && elapsed < duration
        {
            self.set_position(elapsed.as_millis() as u64)?;
            step()?;
        }
        Ok(())
    }

    /// Sleeps for `duration`, updating the display.
    pub fn sleep(&self, phase: &'static str, duration: Duration) -> Result<()> {
        self.repeat_for(phase, duration, || {
            std::thread::sleep(SLEEP_INTERVAL);
            Ok(())
        })
    }

    pub fn warn(&self, warning: &str) {
        self.bar.suspend(|| eprintln!("warning: {warning}"));
    }
}

//! The signals that have asked the job to end, and how firmly. No I/O and no clock.

use std::time::{Duration, Instant};

/// `timeout` and `pkill` reach the launcher twice; a repeat within this time is the same request.
const REPEAT_WINDOW: Duration = Duration::from_millis(100);

/// A second Ctrl-C within this time ends ranks that caught the first.
const SECOND_PRESS_WINDOW: Duration = Duration::from_secs(2);

#[derive(Clone, Copy)]
struct Interrupt {
    signal: i32,
    at: Instant,
    /// False for a single Ctrl-C, which a program may catch and carry on from.
    is_final: bool,
}

/// The last such signal.
#[derive(Default)]
pub struct Interrupts(Option<Interrupt>);

impl Interrupts {
    /// Records a signal. False if it only repeats the last one.
    pub fn note(&mut self, signal: i32, from_terminal: bool, at: Instant) -> bool {
        let follows_within =
            |window| self.0.is_some_and(|last| last.signal == signal && at < last.at + window);
        if follows_within(REPEAT_WINDOW) {
            return false;
        }
        let is_final =
            !from_terminal || follows_within(SECOND_PRESS_WINDOW) || self.insisted().is_some();
        self.0 = Some(Interrupt { signal, at, is_final });
        true
    }

    pub fn last(&self) -> Option<i32> {
        self.0.map(|last| last.signal)
    }

    /// The last signal, if the job may not carry on from it.
    pub fn insisted(&self) -> Option<i32> {
        self.0.filter(|last| last.is_final).map(|last| last.signal)
    }

    /// The signal that explains a failure at this time, if one does.
    pub fn cause_of_failure(&self, failed: Instant) -> Option<i32> {
        let explains = |last: &Interrupt| last.is_final || failed < last.at + SECOND_PRESS_WINDOW;
        self.0.filter(explains).map(|last| last.signal)
    }
}

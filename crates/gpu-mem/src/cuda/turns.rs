//! Learns from the time that small uploads take whether another process uses the GPU.
//!
//! The driver's plain upload of a few bytes is 4 µs faster than a copy engine's, but takes the
//! compute engine, and so 140 µs more if another process had it last.

use std::time::Duration;

/// An upload that takes this long has waited for a turn.
const TURN: Duration = Duration::from_micros(70);
const SHORTEST_PAUSE: u32 = 8;
const LONGEST_PAUSE: u32 = 1 << 15;

/// Counts in small uploads.
#[derive(Default)]
pub(super) struct Turns {
    /// How many must still keep off the compute engine.
    pause_left: u32,
    /// The last pause, less the quick uploads since.
    pause: u32,
}

impl Turns {
    /// Whether the next upload may take the compute engine. If so, [`Self::note`] hears of it.
    pub fn allows_upload(&mut self) -> bool {
        let is_allowed = self.pause_left == 0;
        self.pause_left = self.pause_left.saturating_sub(1);
        is_allowed
    }

    pub fn note(&mut self, took: Duration) {
        if took < TURN {
            self.pause = self.pause.saturating_sub(1);
        } else {
            self.pause = (4 * self.pause).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
            self.pause_left = self.pause;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const QUICK: Duration = Duration::from_micros(6);

    #[test]
    fn two_processes_that_upload_in_turn_seldom_take_the_engine_from_each_other() {
        let (mut processes, mut holder, mut changes) = ([Turns::default(), Turns::default()], 0, 0);
        for process in (0..10_000).map(|upload| upload % 2) {
            if processes[process].allows_upload() {
                let is_change = std::mem::replace(&mut holder, process) != process;
                processes[process].note(if is_change { 2 * TURN } else { QUICK });
                changes += u32::from(is_change);
            }
        }
        assert!(changes <= 15, "{changes}");
    }

    #[test]
    fn a_process_that_is_alone_soon_forgets_a_delay() {
        let (mut turns, mut allowed) = (Turns::default(), 0);
        for upload in 0..10_000 {
            if turns.allows_upload() {
                turns.note(if upload % 500 == 0 { 2 * TURN } else { QUICK });
                allowed += 1;
            }
        }
        assert_eq!(allowed, 10_000 - 20 * SHORTEST_PAUSE);
    }
}

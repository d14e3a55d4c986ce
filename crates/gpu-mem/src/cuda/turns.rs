//! Learns from the time that copies take whether another process uses the GPU.
//!
//! A small plain upload, or a copy within the device, is the fastest way while a process has the
//! compute engine. If another had that last, it takes 140 µs more than the copy engines would.

use std::time::Duration;

/// A short copy that takes this long has waited for a turn.
pub const TURN: Duration = Duration::from_micros(70);
const LONGEST_PAUSE: u32 = 1 << 15;

/// Counts in the copies that could go either way. Pauses grow only if the shortest outlasts the
/// quick copies between two waits.
#[derive(Default)]
pub struct Turns<const SHORTEST_PAUSE: u32> {
    /// How many must still keep off the compute engine.
    pause_left: u32,
    /// The last pause, less the quick copies since.
    pause: u32,
}

impl<const SHORTEST_PAUSE: u32> Turns<SHORTEST_PAUSE> {
    /// Whether the next copy may take the compute engine. If so, [`Self::note`] hears of it.
    pub fn allows_copy(&mut self) -> bool {
        let is_allowed = self.pause_left == 0;
        self.pause_left = self.pause_left.saturating_sub(1);
        is_allowed
    }

    /// Whether copies keep off the compute engine at present.
    #[inline]
    pub fn is_paused(&self) -> bool {
        self.pause_left > 0
    }

    /// Takes note of whether a copy on the compute engine has waited for a turn.
    pub fn note(&mut self, has_waited: bool) {
        if !has_waited {
            self.pause = self.pause.saturating_sub(1);
        } else {
            self.pause = (4 * self.pause).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
            self.pause_left = self.pause;
        }
    }
}

#[cfg(test)]
mod tests {
    const SHORTEST_PAUSE: u32 = 8;
    type Turns = super::Turns<SHORTEST_PAUSE>;

    #[test]
    fn two_processes_that_upload_in_turn_seldom_take_the_engine_from_each_other() {
        let (mut processes, mut holder, mut changes) = ([Turns::default(), Turns::default()], 0, 0);
        for process in (0..10_000).map(|upload| upload % 2) {
            if processes[process].allows_copy() {
                let is_change = std::mem::replace(&mut holder, process) != process;
                processes[process].note(is_change);
                changes += u32::from(is_change);
            }
        }
        assert!(changes <= 15, "{changes}");
    }

    #[test]
    fn a_process_that_is_alone_soon_forgets_a_delay() {
        let (mut turns, mut allowed) = (Turns::default(), 0);
        for upload in 0..10_000 {
            if turns.allows_copy() {
                turns.note(upload % 500 == 0);
                allowed += 1;
            }
        }
        assert_eq!(allowed, 10_000 - 20 * SHORTEST_PAUSE);
    }
}

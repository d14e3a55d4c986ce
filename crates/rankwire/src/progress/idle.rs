//! How long a thread with nothing to do spins, yields and sleeps.

use std::time::{Duration, Instant};

/// Polls between looks at the clock while spinning.
const POLLS_PER_LOOK: u32 = 64;
/// A yield that takes this long gave a whole time slice to a thread that does not yield back, such
/// as one in `cuStreamSynchronize`. A sleeper, unlike a yielder, gets the core back when it wakes.
const LOST_SLICE: Duration = Duration::from_micros(500);
/// How long sleeps then take the place of yields.
const WARY_FOR: Duration = Duration::from_millis(250);

/// What to do before the next poll.
pub(super) enum Pause {
    None,
    Yield,
    /// Sleep, having been idle for this long.
    Sleep(Duration),
}

/// The times, from the last event, up to which a thread spins and yields.
#[derive(Clone, Copy)]
pub(super) struct Patience {
    spin: Duration,
    yielding: Duration,
    /// Whether it stops yielding when that loses it time slices.
    is_wary: bool,
    /// Takes the place of both times while a large message moves, unseen, in each poll.
    streaming: Duration,
}

impl Patience {
    /// For a thread that has a core to itself.
    pub const OWN_CORE: Self = Self {
        spin: Duration::from_micros(30),
        yielding: Duration::from_millis(2),
        is_wary: false,
        streaming: Duration::from_millis(50),
    };
    /// For a thread whose core others need.
    pub const SHARED_CORE: Self = Self {
        spin: Duration::ZERO,
        yielding: Duration::from_micros(200),
        is_wary: false,
        streaming: Duration::ZERO,
    };
    /// For the service thread, whose core a caller may spin on while its stream waits for us.
    pub const SERVICE: Self = Self { is_wary: true, ..Self::SHARED_CORE };

    pub fn is_service(&self) -> bool {
        self.is_wary
    }
}

/// The time since a thread's last event.
pub(super) struct Idle {
    patience: Patience,
    polls: u32,
    since: Option<Instant>,
    is_spinning: bool,
    yielded_at: Option<Instant>,
    lost_slice_at: Option<Instant>,
}

impl Idle {
    #[inline]
    pub fn new(patience: Patience) -> Self {
        let is_spinning = !patience.spin.is_zero();
        Self { patience, polls: 0, since: None, is_spinning, yielded_at: None, lost_slice_at: None }
    }

    #[inline]
    pub fn reset(&mut self) {
        if self.yielded_at.is_some() {
            self.judge_yield(Instant::now());
        }
        (self.polls, self.since, self.is_spinning) = (0, None, !self.patience.spin.is_zero());
    }

    /// Whether this fruitless poll should be followed by one of the rank's other workers.
    #[inline]
    pub fn is_due_to_help(&self) -> bool {
        !self.is_spinning || self.polls.is_multiple_of(8)
    }

    #[inline]
    pub fn next_pause(&mut self, is_streaming: impl FnOnce() -> bool) -> Pause {
        self.polls = self.polls.wrapping_add(1);
        if self.is_spinning && !self.polls.is_multiple_of(POLLS_PER_LOOK) {
            return Pause::None;
        }
        self.by_the_clock(Instant::now(), is_streaming())
    }

    fn judge_yield(&mut self, now: Instant) {
        if self.yielded_at.take().is_some_and(|start| now - start >= LOST_SLICE) {
            self.lost_slice_at = Some(now);
        }
    }

    fn by_the_clock(&mut self, now: Instant, is_streaming: bool) -> Pause {
        self.judge_yield(now);
        let idle = now - *self.since.get_or_insert(now);
        let is_streaming = is_streaming && idle < self.patience.streaming;
        self.is_spinning = is_streaming || idle < self.patience.spin;
        let may_yield = self.lost_slice_at.is_none_or(|then| now - then >= WARY_FOR);
        match idle {
            idle if idle < self.patience.spin => Pause::None,
            _ if is_streaming => Pause::Yield,
            idle if idle < self.patience.yielding && may_yield => {
                self.yielded_at = self.patience.is_wary.then_some(now);
                Pause::Yield
            }
            idle => Pause::Sleep(idle),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_service_thread_sleeps_for_a_while_after_losing_a_time_slice() {
        for (patience, is_wary) in [(Patience::SERVICE, true), (Patience::SHARED_CORE, false)] {
            let (mut idle, start) = (Idle::new(patience), Instant::now());
            let mut yields_after_an_event_at = |time| {
                idle.since = None;
                matches!(idle.by_the_clock(start + time, false), Pause::Yield)
            };
            assert!(yields_after_an_event_at(Duration::ZERO));
            assert!(yields_after_an_event_at(LOST_SLICE / 2));
            assert_eq!(yields_after_an_event_at(2 * LOST_SLICE), !is_wary);
            assert_eq!(yields_after_an_event_at(WARY_FOR), !is_wary);
            assert!(yields_after_an_event_at(2 * WARY_FOR));
        }
    }
}

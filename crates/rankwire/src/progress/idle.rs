//! How long a thread with nothing to do spins, yields and sleeps.

use std::time::{Duration, Instant};

/// Polls between looks at the clock while spinning.
const POLLS_PER_LOOK: u32 = 64;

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
}

impl Patience {
    /// For a thread that has a core to itself.
    pub const OWN_CORE: Self =
        Self { spin: Duration::from_micros(30), yielding: Duration::from_millis(2) };
    /// For a thread whose core others need.
    pub const SHARED_CORE: Self =
        Self { spin: Duration::ZERO, yielding: Duration::from_micros(200) };
}

/// The time since a thread's last event.
pub(super) struct Idle {
    patience: Patience,
    polls: u32,
    since: Option<Instant>,
    is_spinning: bool,
}

impl Idle {
    #[inline]
    pub fn new(patience: Patience) -> Self {
        Self { patience, polls: 0, since: None, is_spinning: !patience.spin.is_zero() }
    }

    #[inline]
    pub fn reset(&mut self) {
        *self = Self::new(self.patience);
    }

    #[inline]
    pub fn next_pause(&mut self) -> Pause {
        self.polls = self.polls.wrapping_add(1);
        if self.is_spinning && !self.polls.is_multiple_of(POLLS_PER_LOOK) {
            return Pause::None;
        }
        self.by_the_clock()
    }

    fn by_the_clock(&mut self) -> Pause {
        let now = Instant::now();
        let idle = now - *self.since.get_or_insert(now);
        self.is_spinning = idle < self.patience.spin;
        match idle {
            _ if self.is_spinning => Pause::None,
            idle if idle < self.patience.yielding => Pause::Yield,
            idle => Pause::Sleep(idle),
        }
    }
}

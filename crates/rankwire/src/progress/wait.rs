//! Blocks a thread, making progress, until what it waits for has happened.

use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use rankwire_core::{Landed, Operation};

use super::idle::{Idle, Patience, Pause};
use super::{Entered, Progress, Purpose, State, Step};

/// Unwinding out of a wait would end the borrow of a buffer that is still in use.
pub(crate) struct AbortOnUnwind;

impl Drop for AbortOnUnwind {
    fn drop(&mut self) {
        eprintln!("rankwire: a panic came while buffers were in use, so the process must abort");
        std::process::abort();
    }
}

impl Progress {
    /// Waits for a moment for a receive that has no full record, in a loop with nothing else in it.
    #[inline(always)]
    pub fn poll_for_landing(&self, state: &mut State, receive: Operation) {
        let has_other_duties = !state.is_unattended()
            || state.has_activities()
            || state.desk.has_gates()
            || state.desk.engine.wants_ticks();
        if has_other_duties {
            return;
        }
        self.count_poll();
        let (engine, guard) = (&mut state.desk.engine, AbortOnUnwind);
        let mut fruitless = 0;
        while fruitless < self.brief_polls
            && engine.awaits_landing(receive)
            && self.contenders.load(Relaxed) == 0
        {
            fruitless += usize::from(!engine.progress());
        }
        std::mem::forget(guard);
    }
}

impl Entered<'_> {
    /// A message that lands within a moment. `None` if it needs [`Self::wait`].
    #[inline(always)]
    pub fn await_landing(&mut self, receive: Operation) -> Option<Landed> {
        #[inline(never)]
        fn poll(progress: &Progress, state: &mut State, receive: Operation) {
            progress.poll_for_landing(state, receive);
        }
        let (progress, state): (&Progress, &mut State) = (self.progress, self);
        if state.desk.engine.awaits_landing(receive) {
            poll(progress, state, receive);
        }
        state.desk.engine.take_landed(receive)
    }

    /// Polls until `step` is done. It is asked first, and after every poll.
    #[inline]
    pub fn wait<T>(&mut self, step: impl FnMut(&mut State) -> Step<T>) -> T {
        self.wait_for(|| None, step)
    }

    /// As [`Self::wait`]. The `purpose` is asked for only if the thread sleeps.
    #[inline]
    pub fn wait_for<T>(
        &mut self,
        purpose: impl Fn() -> Option<Purpose>,
        step: impl FnMut(&mut State) -> Step<T>,
    ) -> T {
        let is_crowded = self.progress.is_crowded;
        let patience = if is_crowded { Patience::SHARED_CORE } else { Patience::OWN_CORE };
        self.drive(patience, Self::poll, purpose, step)
    }

    #[inline]
    pub(super) fn drive<T>(
        &mut self,
        patience: Patience,
        poll: impl Fn(&mut Self) -> bool,
        purpose: impl Fn() -> Option<Purpose>,
        mut step: impl FnMut(&mut State) -> Step<T>,
    ) -> T {
        let guard = AbortOnUnwind;
        let (mut idle, mut moved) = (Idle::new(patience), true);
        loop {
            match step(self) {
                Step::Done(outcome) => {
                    std::mem::forget(guard);
                    return outcome;
                }
                step @ (Step::Waiting | Step::Polling) if !moved => {
                    let pause = idle.next_pause(|| self.desk.engine.is_streaming());
                    self.pause(pause, matches!(step, Step::Polling), &purpose);
                }
                step => {
                    self.is_disturbed |= matches!(step, Step::Moved);
                    idle.reset();
                    self.pause(Pause::None, false, &purpose);
                }
            }
            moved = poll(self);
        }
    }

    #[inline]
    fn pause(&mut self, pause: Pause, must_poll: bool, purpose: &impl Fn() -> Option<Purpose>) {
        match pause {
            Pause::None if self.progress.contenders.load(Relaxed) > 0 => {
                self.unlocked(thread::yield_now);
            }
            Pause::None if self.has_errands() => self.unlocked(|| {}),
            Pause::None => {}
            Pause::Yield => self.unlocked(thread::yield_now),
            Pause::Sleep(idle) => self.sleep(idle, must_poll, purpose()),
        }
    }
}

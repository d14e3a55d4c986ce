//! Blocks a thread, making progress, until what it waits for has happened.

use std::thread;

use rankwire_core::{RequestId, Sleep};

use super::idle::{Idle, Patience, Pause};
use super::{Entered, Help, Purpose, State, Step};

/// Unwinding out of a wait would end the borrow of a buffer that is still in use.
pub(crate) struct AbortOnUnwind;

impl Drop for AbortOnUnwind {
    fn drop(&mut self) {
        eprintln!("rankwire: a panic came while buffers were in use, so the process must abort");
        std::process::abort();
    }
}

impl Entered<'_> {
    /// Blocks until a request is over, so that its outcome can be taken.
    #[inline(always)]
    pub fn wait_until_over(&mut self, id: RequestId) {
        let mut since = None;
        self.wait(
            #[inline(always)]
            |state| state.is_over(id, &mut since).then_some(()).into(),
        );
    }

    /// Polls until `step` is done. It is asked first, and after every poll.
    #[inline(always)]
    pub fn wait<T>(&mut self, step: impl FnMut(&mut State) -> Step<T>) -> T {
        self.wait_for(|| None, step)
    }

    /// As [`Self::wait`]. The `purpose` is asked for only if the thread sleeps.
    #[inline(always)]
    pub fn wait_for<T>(
        &mut self,
        purpose: impl Fn() -> Option<Purpose>,
        mut step: impl FnMut(&mut State) -> Step<T>,
    ) -> T {
        let (guard, mut polls_left) = (AbortOnUnwind, self.progress.first_polls);
        let outcome = loop {
            if let Step::Done(outcome) = step(self) {
                break outcome;
            }
            if polls_left == 0 || self.listeners.are_any() || self.progress.state.is_contended() {
                break self.wait_on(purpose, step);
            }
            polls_left -= 1;
            if !self.poll() {
                std::hint::spin_loop();
            }
        };
        std::mem::forget(guard);
        outcome
    }

    #[inline(never)]
    fn wait_on<T>(
        &mut self,
        purpose: impl Fn() -> Option<Purpose>,
        mut step: impl FnMut(&mut State) -> Step<T>,
    ) -> T {
        let is_crowded = self.progress.is_crowded();
        let patience = if is_crowded { Patience::SHARED_CORE } else { Patience::OWN_CORE };
        // This call may have done something that a sleeping thread waits for.
        self.listeners.is_disturbed = true;
        let mut outcome = None;
        self.drive(patience, Self::poll, &purpose, &mut |state| {
            step(state).map(|done| outcome = Some(done))
        });
        outcome.expect("the step is done")
    }

    /// Polls, pausing ever longer while nothing moves, until `step` is done.
    pub(super) fn drive(
        &mut self,
        patience: Patience,
        poll: fn(&mut Self) -> bool,
        purpose: &dyn Fn() -> Option<Purpose>,
        step: &mut dyn FnMut(&mut State) -> Step<()>,
    ) {
        let (guard, mut idle) = (AbortOnUnwind, Idle::new(patience));
        loop {
            let mut moved = poll(self);
            if !moved && !patience.is_service() && idle.is_due_to_help() {
                moved = self.help_others(Help::Own) == Some(Sleep::NotNow);
            }
            let mut last = self.look(step);
            let mut pause = match last {
                Step::Done(()) => break,
                Step::Moved => Pause::None,
                _ if moved => Pause::None,
                _ => idle.next_pause(|| self.worker.engine.is_streaming()),
            };
            let mut must_poll = false;
            if !matches!(pause, Pause::None) {
                if self.worker.engine.wants_ticks() {
                    self.worker.tick_if_due();
                    self.worker.has_moved |= !self.worker.engine.wants_ticks();
                }
                // A poll looks at only a few activities, and nothing looks during the pause.
                self.worker.is_about_to_sleep = matches!(pause, Pause::Sleep(_));
                (_, must_poll) = self.advance_activities(usize::MAX);
                if self.worker.is_about_to_sleep || self.worker.has_moved {
                    last = self.look(step);
                }
                self.worker.is_about_to_sleep = false;
            }
            match last {
                Step::Done(()) => break,
                Step::Moved => (pause, self.listeners.is_disturbed) = (Pause::None, true),
                Step::Polling => must_poll = true,
                Step::Waiting | Step::Parked => {}
            }
            if moved || matches!(last, Step::Moved) {
                idle.reset();
            }
            self.pause(pause, must_poll, purpose);
        }
        std::mem::forget(guard);
    }

    /// Asks `step`. An activity that has moved counts as its move.
    fn look(&mut self, step: &mut dyn FnMut(&mut State) -> Step<()>) -> Step<()> {
        match (step(self), std::mem::take(&mut self.worker.has_moved)) {
            (Step::Done(()), _) => Step::Done(()),
            (_, true) => Step::Moved,
            (step, false) => step,
        }
    }

    fn pause(&mut self, pause: Pause, must_poll: bool, purpose: &dyn Fn() -> Option<Purpose>) {
        match pause {
            Pause::None if self.progress.state.is_contended() => self.unlocked(thread::yield_now),
            Pause::None if self.has_chores() => self.unlocked(|| {}),
            Pause::None => {}
            Pause::Yield => self.unlocked(thread::yield_now),
            Pause::Sleep(idle) => self.sleep(idle, must_poll, purpose()),
        }
    }
}

/// Runs a step during which nothing would keep a buffer from being freed by unwinding.
///
/// The engine calls the program's own code, such as its `tracing` subscriber, and that may panic.
#[inline(always)]
pub(crate) fn abort_on_panic<T>(step: impl FnOnce() -> T) -> T {
    let guard = AbortOnUnwind;
    let outcome = step();
    std::mem::forget(guard);
    outcome
}

//! Drives the engine from any thread: the lock, and what follows each time it is released.
//!
//! A blocked caller polls for itself, then yields, then sleeps. The service thread stands in when
//! there is work and no caller polls. Tasks are woken, and buffers freed, outside the lock.

mod activity;
mod desk;
mod idle;
mod reporter;
mod rounds;
mod service;
mod sleep;
mod state;
mod wait;

use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::Duration;

use spin::mutex::{SpinMutex, SpinMutexGuard};

pub(crate) use self::activity::{Activity, Step};
pub(crate) use self::desk::{Desk, Engine, Gate};
pub(crate) use self::reporter::Reporter;
pub(crate) use self::rounds::Purpose;
use self::rounds::Rounds;
use self::service::Service;
pub(crate) use self::state::{State, Work};
pub(crate) use self::wait::AbortOnUnwind;

/// One rank's engine, shared by its threads.
pub(crate) struct Progress {
    /// A spin lock, since its release is a plain store, which does not wait for the ring's writes.
    state: SpinMutex<State>,
    /// Threads that wait for the lock.
    contenders: AtomicU32,
    /// Counts callers' polls, so that the service thread sees them without the lock.
    polls: AtomicU64,
    /// Counts fruitless tests, roughly.
    tests: AtomicU32,
    service: Service,
    /// Whether the node has more ranks than cores for them.
    is_crowded: bool,
    ranks_per_core: u32,
    /// The fruitless polls that a receive is given to end the short way: some microseconds.
    brief_polls: usize,
}

impl Progress {
    pub fn new(
        engine: Engine,
        rank: usize,
        size: usize,
        ranks_per_core: u32,
        reporter: Option<Arc<Reporter>>,
    ) -> Arc<Self> {
        let polls_make_system_calls =
            (0..size as u32).any(|peer| !engine.limits_for(peer).one_node);
        let brief_polls = match (ranks_per_core, polls_make_system_calls) {
            (2.., _) => 0,
            (_, true) => 16,
            (_, false) => 256,
        };
        Arc::new(Self {
            state: SpinMutex::new(State::new(engine, size, Rounds::new(rank, reporter))),
            contenders: AtomicU32::new(0),
            polls: AtomicU64::new(0),
            tests: AtomicU32::new(0),
            service: Service::default(),
            is_crowded: ranks_per_core > 1,
            ranks_per_core,
            brief_polls,
        })
    }

    /// Takes the lock for a call of the user's.
    #[inline(always)]
    pub fn enter(self: &Arc<Self>) -> Entered<'_> {
        let mut state = self.lock();
        state.desk.note_caller();
        state.is_disturbed = true;
        Entered { progress: self, state: Some(state) }
    }

    /// As [`Self::enter`], for a call that never pauses.
    #[inline(always)]
    pub fn with_state<T>(self: &Arc<Self>, call: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.lock();
        state.desk.note_caller();
        let outcome = call(&mut state);
        self.leave(state);
        outcome
    }

    /// Follows a fruitless test, since a loop of those must not starve the rank that it waits for.
    pub fn give_way(&self) {
        self.give_way_for(None);
    }

    /// As [`Self::give_way`], after a test that has no operation to show for itself.
    pub fn give_way_for(&self, purpose: Option<Purpose>) {
        self.count_test(purpose);
        if self.is_crowded || self.contenders.load(Relaxed) > 0 {
            std::thread::yield_now();
        }
    }

    #[inline(always)]
    fn lock(&self) -> SpinMutexGuard<'_, State> {
        self.state.try_lock().unwrap_or_else(|| self.lock_contended())
    }

    #[cold]
    fn lock_contended(&self) -> SpinMutexGuard<'_, State> {
        self.contenders.fetch_add(1, Relaxed);
        let mut attempts = 0_u32;
        loop {
            if !self.state.is_locked()
                && let Some(state) = self.state.try_lock()
            {
                self.contenders.fetch_sub(1, Relaxed);
                return state;
            }
            attempts = attempts.saturating_add(1);
            match attempts {
                ..32 => std::hint::spin_loop(),
                32..1024 => std::thread::yield_now(),
                // The holder is in a long driver call.
                _ => std::thread::sleep(Duration::from_micros(50)),
            }
        }
    }

    /// Only the lock's holder calls this, so it needs no atomic addition.
    #[inline]
    fn count_poll(&self) {
        self.polls.store(self.polls.load(Relaxed).wrapping_add(1), Relaxed);
    }
}

/// Releases the lock, then wakes and frees what became due under it.
#[inline(always)]
fn release(mut state: SpinMutexGuard<'_, State>) {
    #[inline(never)]
    fn with_errands(mut state: SpinMutexGuard<'_, State>) {
        let errands = state.take_errands();
        drop(state);
        errands.run();
    }
    if state.has_errands() {
        with_errands(state);
    }
}

/// The lock, held by a call. Leaving hands unfinished work to the service thread.
pub(crate) struct Entered<'a> {
    progress: &'a Arc<Progress>,
    /// `None` only while this thread pauses.
    state: Option<SpinMutexGuard<'a, State>>,
}

impl Entered<'_> {
    /// Makes progress once.
    #[inline]
    pub fn poll(&mut self) -> bool {
        self.progress.count_poll();
        State::poll(self)
    }

    /// Starts what was held back to be batched.
    #[inline]
    pub fn flush(&mut self) {
        if self.desk.engine.has_unflushed() {
            self.desk.engine.flush();
        }
    }

    /// Runs `pause` without the lock.
    fn unlocked(&mut self, pause: impl FnOnce()) {
        if let Some(state) = self.state.take() {
            release(state);
        }
        pause();
        self.state = Some(self.progress.lock());
    }
}

impl Deref for Entered<'_> {
    type Target = State;

    #[inline]
    fn deref(&self) -> &State {
        self.state.as_ref().expect("the lock is held")
    }
}

impl DerefMut for Entered<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut State {
        self.state.as_mut().expect("the lock is held")
    }
}

impl Drop for Entered<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(state) = self.state.take() {
            self.progress.leave(state);
        }
    }
}

impl Progress {
    #[inline(always)]
    fn leave(self: &Arc<Self>, state: SpinMutexGuard<'_, State>) {
        if !state.is_unattended() || !state.is_served && state.has_work() {
            self.leave_in_full(state);
        }
    }

    #[inline(never)]
    fn leave_in_full(self: &Arc<Self>, mut state: SpinMutexGuard<'_, State>) {
        // Sleepers armed the transports, and this call may have undone that.
        state.is_disturbed = true;
        let needs_service = !state.is_served && state.has_work();
        state.is_served |= needs_service;
        release(state);
        if needs_service {
            self.summon_service();
        }
    }
}

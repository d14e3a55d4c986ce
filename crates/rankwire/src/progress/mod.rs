//! Drives the engine from any thread: the lock, and what follows each time it is released.
//!
//! A blocked caller polls for itself, then yields, then sleeps. The service thread stands in when
//! there is work and no caller polls. Tasks are woken, and buffers freed, outside the lock.

mod activity;
mod idle;
mod listeners;
mod lock;
mod reporter;
mod rounds;
mod service;
mod sleep;
mod state;
mod wait;
mod worker;
mod workers;

use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Weak};

use qcell::{QCell, QCellOwnerID};

pub(crate) use self::activity::{Activity, Step};
use self::lock::{BiasedLock, Guard, thread_mark};
pub(crate) use self::reporter::Reporter;
pub(crate) use self::rounds::Purpose;
use self::rounds::Rounds;
use self::service::Service;
pub(crate) use self::state::State;
pub use self::state::{PLACE_BITS, Standing};
pub(crate) use self::wait::abort_on_panic;
pub(crate) use self::worker::{Engine, Errand, Errands, Gate, Worker};
use self::workers::Help;
pub(crate) use self::workers::{MOST_WORKERS, Workers};

/// One of a rank's workers, and its lock. No two share a cache line.
#[repr(align(128))]
pub(crate) struct Progress {
    /// Its place among the rank's workers.
    pub index: usize,
    workers: Weak<Workers>,
    has_siblings: AtomicBool,
    /// The mark of the thread that made it.
    first_thread: usize,
    state: BiasedLock<State>,
    cells: QCellOwnerID,
    /// Counts callers' polls, so that the service thread sees them without the lock.
    polls: AtomicU64,
    polls_seen_by_siblings: AtomicU64,
    service: Service,
    ranks_per_core: u32,
    /// The polls that a wait makes before it looks at a clock: some microseconds.
    first_polls: u32,
}

impl Progress {
    /// Makes a worker, and adds it to the rank's.
    pub fn open(
        workers: &Arc<Workers>,
        engine: Engine,
        [index, rank]: [usize; 2],
        size: usize,
        ranks_per_core: u32,
        reporter: Option<Arc<Reporter>>,
    ) -> Arc<Self> {
        let polls_make_system_calls =
            (0..size as u32).any(|peer| !engine.limits_for(peer).one_node);
        let first_polls = match (ranks_per_core, polls_make_system_calls) {
            (2.., _) => 1,
            (_, true) => 16,
            (_, false) => 256,
        };
        let worker = Worker::new(engine, [rank, size], Arc::clone(&workers.has_other_callers));
        let state = State::new(worker, index, Rounds::new([rank, index], reporter));
        workers.iter().for_each(|other| other.has_siblings.store(true, Relaxed));
        let opened = Self {
            index,
            workers: Arc::downgrade(workers),
            has_siblings: (index > 0).into(),
            first_thread: workers.get(0).map_or_else(thread_mark, |first| first.first_thread),
            polls_seen_by_siblings: AtomicU64::new(0),
            cells: state.worker.cells.id(),
            state: BiasedLock::new(state),
            polls: AtomicU64::new(0),
            service: Service::default(),
            ranks_per_core,
            first_polls,
        };
        Arc::clone(workers.add(Arc::new(opened)))
    }

    /// Takes the lock for a call of the user's.
    #[inline(always)]
    pub fn enter(self: &Arc<Self>) -> Entered<'_> {
        let mut entered = self.lock();
        if thread_mark() != self.first_thread && !entered.worker.is_shared {
            entered.worker.note_other_caller();
        }
        entered
    }

    #[inline(always)]
    fn lock(self: &Arc<Self>) -> Entered<'_> {
        Entered { progress: self, state: ManuallyDrop::new(self.state.lock()) }
    }

    /// Puts a value under this rank's lock. [`Worker::cells`] opens it.
    pub fn guard<T>(&self, value: T) -> QCell<T> {
        self.cells.cell(value)
    }

    /// Whether the node has more ranks than cores for them.
    #[inline]
    pub fn is_crowded(&self) -> bool {
        self.ranks_per_core > 1
    }

    #[inline(never)]
    fn leave(self: &Arc<Self>, mut state: Guard<'_, State>) {
        // Sleepers armed the transports, and this call may have undone that.
        state.listeners.is_disturbed = true;
        let needs_service = !state.is_served && state.has_work();
        state.is_served |= needs_service;
        release(state);
        if needs_service {
            self.summon_service();
        }
    }
}

/// Releases the lock, then wakes and frees what became due under it.
fn release(mut state: Guard<'_, State>) {
    let chores = state.take_chores();
    drop(state);
    if let Some(chores) = chores {
        chores.run();
    }
}

/// The lock, held by a call. Leaving hands unfinished work to the service thread.
pub(crate) struct Entered<'a> {
    progress: &'a Arc<Progress>,
    state: ManuallyDrop<Guard<'a, State>>,
}

impl<'a> Entered<'a> {
    /// Makes progress once.
    #[inline(always)]
    pub fn poll(&mut self) -> bool {
        // Only the lock's holder counts, so this needs no atomic addition.
        let polls = &self.progress.polls;
        polls.store(polls.load(Relaxed).wrapping_add(1), Relaxed);
        State::poll(self)
    }

    /// Starts what was held back to be batched.
    #[inline(always)]
    pub fn flush(&mut self) {
        if self.worker.engine.has_unflushed() {
            self.worker.engine.flush();
        }
    }

    /// Follows a fruitless test, since a loop of those must not starve the rank that it waits for.
    /// `purpose` is that of a test which has no request to show for itself.
    #[inline]
    pub fn give_way(mut self, purpose: Option<Purpose>) {
        match self.count_test(purpose) {
            0 => _ = self.help_others(Help::Neglected),
            tests if tests % 8 == 0 => _ = self.help_others(Help::Own),
            _ => {}
        }
        let must_yield = self.progress.is_crowded() || self.progress.state.is_contended();
        drop(self);
        if must_yield {
            std::thread::yield_now();
        }
    }

    /// Runs `pause` without the lock.
    fn unlocked(&mut self, pause: impl FnOnce()) {
        let chores = self.take_chores();
        self.state.unlocked(|| {
            chores.into_iter().for_each(|chores| chores.run());
            pause();
        });
    }

    /// The lock alone, whose release summons nobody.
    fn into_guard(self) -> Guard<'a, State> {
        // SAFETY: the rest of `self` is never dropped or used.
        unsafe { ManuallyDrop::take(&mut ManuallyDrop::new(self).state) }
    }
}

impl Deref for Entered<'_> {
    type Target = State;

    #[inline(always)]
    fn deref(&self) -> &State {
        &self.state
    }
}

impl DerefMut for Entered<'_> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut State {
        &mut self.state
    }
}

impl Drop for Entered<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: nothing follows a drop.
        let state = unsafe { ManuallyDrop::take(&mut self.state) };
        if state.listeners.are_any() || !state.is_served && state.has_work() {
            self.progress.leave(state);
        }
    }
}

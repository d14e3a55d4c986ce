//! The thread that makes progress for futures, and for transfers whose rank is computing.

use std::num::NonZeroU64;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use gpu_mem::ExitHold;

use super::idle::Patience;
use super::{Entered, Progress, State, Step, release};

/// How long it leaves work to callers. The longer they keep polling, the less often it looks.
const FIRST_DOZE: Duration = Duration::from_micros(500);
const LONGEST_DOZE: Duration = Duration::from_millis(4);
/// In nanoseconds. The default of 50 µs would triple its shortest sleeps.
const TIMER_SLACK: Option<NonZeroU64> = NonZeroU64::new(1000);

#[derive(Default)]
pub(super) struct Service {
    thread: Mutex<Option<JoinHandle<()>>>,
    /// A task or a stream waits, and no caller can be expected to poll for it.
    is_urgent: AtomicBool,
    is_dismissed: AtomicBool,
}

impl Service {
    fn thread(&self) -> MutexGuard<'_, Option<JoinHandle<()>>> {
        self.thread.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Entered<'_> {
    /// Leaves, and has the service thread take over at once.
    pub fn hand_over(mut self) {
        let progress = self.progress;
        progress.service.is_urgent.store(true, SeqCst);
        // Leaving summons the thread unless it is known to be up.
        self.is_served = false;
    }
}

impl Progress {
    #[cold]
    pub(super) fn summon_service(self: &Arc<Self>) {
        let mut thread = self.service.thread();
        if let Some(running) = &*thread {
            running.thread().unpark();
        } else if !self.service.is_dismissed.load(SeqCst) {
            let progress = Arc::clone(self);
            let builder = thread::Builder::new().name("rankwire".into());
            match builder.spawn(move || progress.serve()) {
                Ok(started) => *thread = Some(started),
                Err(error) => {
                    drop(thread);
                    let text = format!("cannot start a thread: {error}; raise `ulimit -u`");
                    self.enter().worker.engine.abandon(rankwire_core::Fault::Transport(text));
                }
            }
        }
    }

    /// Ends the service thread for good.
    pub fn dismiss_service(self: &Arc<Self>) {
        self.service.is_dismissed.store(true, SeqCst);
        let Some(running) = self.service.thread().take() else { return };
        running.thread().unpark();
        // Wakes it if it sleeps on the transports.
        drop(self.enter());
        // A buffer that it frees may own the last communicator.
        if running.thread().id() != thread::current().id() {
            let _ = running.join();
        }
    }

    fn serve(self: Arc<Self>) {
        let _ = rustix::thread::set_current_timer_slack(TIMER_SLACK);
        let (mut seen, mut doze) = (self.polls.load(Relaxed), FIRST_DOZE);
        loop {
            if !self.service.is_urgent.load(SeqCst) {
                thread::park_timeout(doze);
            }
            if self.service.is_dismissed.load(SeqCst) {
                return;
            }
            let polls = self.polls.load(Relaxed);
            let callers_poll = std::mem::replace(&mut seen, polls) != polls;
            if !self.service.is_urgent.swap(false, SeqCst) && callers_poll {
                doze = (doze * 2).min(LONGEST_DOZE);
                continue;
            }
            doze = FIRST_DOZE;
            if !ExitHold::take().is_some_and(|hold| self.stand_in(seen, &hold)) {
                thread::park();
            }
        }
    }

    /// Polls until a caller does or the work is done. Returns whether any is left.
    fn stand_in(self: &Arc<Self>, seen: u64, hold: &ExitHold) -> bool {
        let mut entered = self.lock();
        let mut is_relieved = |state: &mut State| {
            let is_relieved = !state.has_work()
                || state.listeners.has_sleepers()
                || self.polls.load(Relaxed) != seen
                || hold.is_awaited()
                || self.service.is_dismissed.load(SeqCst);
            Step::from(is_relieved.then_some(()))
        };
        entered.drive(
            Patience::SERVICE,
            |entered| State::poll(entered),
            &|| None,
            &mut is_relieved,
        );
        let mut state = entered.into_guard();
        // A sleeping caller polls for itself, and summons this thread when it leaves.
        let has_work = state.has_work() && !state.listeners.has_sleepers();
        state.is_served = has_work;
        release(state);
        has_work
    }
}

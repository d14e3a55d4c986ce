//! A rank's workers, each an engine under a lock of its own, so that threads need not take turns.
//!
//! Every communicator belongs to one. A thread that waits at one also polls those that nobody else
//! does, since what it waits for may depend on them.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, OnceLock};

use rankwire_core::Sleep;

use super::{Entered, Progress, State};

/// The most workers of a rank.
pub(crate) const MOST_WORKERS: usize = 32;

#[derive(Default)]
pub(crate) struct Workers {
    all: [OnceLock<Arc<Progress>>; MOST_WORKERS],
    /// Those with an index below this may be open.
    end: AtomicUsize,
    /// Whether any thread but the rank's first has made a call.
    pub(super) has_other_callers: Arc<AtomicBool>,
}

impl Workers {
    pub fn add(&self, worker: Arc<Progress>) -> &Arc<Progress> {
        self.end.fetch_max(worker.index + 1, Relaxed);
        self.all[worker.index].get_or_init(|| worker)
    }

    #[inline(always)]
    pub fn get(&self, index: usize) -> Option<&Arc<Progress>> {
        self.all.get(index)?.get()
    }

    pub fn first(&self) -> &Arc<Progress> {
        self.get(0).expect("a rank starts with a worker")
    }

    pub fn iter(&self) -> impl Iterator<Item = &Arc<Progress>> {
        self.all[..self.end.load(Relaxed)].iter().filter_map(OnceLock::get)
    }
}

/// How far a thread that has found nothing to do goes in helping the other workers.
pub(super) enum Help<'a> {
    /// It polls those that it used last, which costs no other thread anything.
    Own,
    /// It also polls those that nobody has since the last such look.
    Neglected,
    /// It also readies those for its sleep, and adds their descriptors.
    BeforeSleep(&'a mut Vec<i32>),
}

impl Entered<'_> {
    /// Polls the rank's other workers. The answer is as that of the engine's `arm`.
    #[inline]
    pub(super) fn help_others(&mut self, help: Help<'_>) -> Option<Sleep> {
        let own = self.progress;
        if !own.has_siblings.load(Relaxed) {
            return None;
        }
        let mut answer = None;
        self.unlocked(|| answer = own.poll_siblings(help));
        answer
    }
}

impl Progress {
    #[inline(never)]
    fn poll_siblings(&self, mut help: Help<'_>) -> Option<Sleep> {
        let (workers, mut answer) = (self.workers.upgrade()?, None);
        for other in workers.iter().filter(|other| other.index != self.index) {
            if !other.state.is_biased_here() && (matches!(help, Help::Own) || other.was_polled()) {
                continue;
            }
            let mut entered = other.lock();
            // A thread that sleeps there has armed it already.
            if entered.listeners.has_sleepers() {
                continue;
            } else if State::poll(&mut entered) {
                answer = Some(Sleep::NotNow);
            } else if let Help::BeforeSleep(descriptors) = &mut help {
                entered.make_round(None);
                let wish = entered.worker.engine.arm(descriptors);
                answer = if answer == Some(Sleep::NotNow) { answer } else { wish.or(answer) };
            }
        }
        answer
    }

    /// Whether a caller has polled since this was last asked.
    fn was_polled(&self) -> bool {
        let polls = self.polls.load(Relaxed);
        self.polls_seen_by_siblings.swap(polls, Relaxed) != polls
    }
}

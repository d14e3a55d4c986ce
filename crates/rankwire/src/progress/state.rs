//! What the lock guards: the desk, running activities, and who is to hear of their ends.

use std::cell::Cell;
use std::sync::Arc;
use std::task::Waker;

use rankwire_core::{Failure, Operation, Report};
use rustc_hash::FxHashMap;
use slab::Slab;

use super::sleep::Bell;
use super::{Activity, Desk, Engine, Purpose, Rounds, Step};
use crate::{Result, Status};

/// Names something under way, until its outcome is taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Work {
    Operation(Operation),
    Activity(u32),
}

enum Listener {
    Task(Waker),
    /// The buffer of a request that was dropped.
    Orphan(Box<dyn Send>),
}

/// What must not be done under the lock.
#[derive(Default)]
pub(super) struct Errands {
    bells: Vec<Arc<Bell>>,
    tasks: Vec<Waker>,
    litter: Vec<Box<dyn Send>>,
}

thread_local! {
    /// Emptied lists, kept so that waking a sleeper allocates nothing.
    static SPARE_ERRANDS: Cell<Option<Box<Errands>>> = const { Cell::new(None) };
}

impl Errands {
    pub fn run(mut self: Box<Self>) {
        self.bells.drain(..).for_each(|bell| bell.ring());
        self.tasks.drain(..).for_each(Waker::wake);
        self.litter.clear();
        let _ = SPARE_ERRANDS.try_with(|spare| spare.set(Some(self)));
    }
}

pub(crate) struct State {
    // Dropped before the orphans, whose memory the engine may still use.
    pub desk: Desk,
    running: Vec<(u32, Box<dyn Activity>)>,
    /// Each with its activity's [`Activity::is_point_to_point`].
    outcomes: Slab<Option<(Result<Status>, bool)>>,
    listeners: FxHashMap<Work, Listener>,
    errands: Option<Box<Errands>>,
    /// Whether a running activity waits for something that wakes nobody.
    pub(super) needs_polling: bool,
    pub(super) sleepers: Vec<Arc<Bell>>,
    /// Whether anything has happened that sleepers should look at.
    pub(super) is_disturbed: bool,
    /// Whether the service thread will look for work without being summoned.
    pub(super) is_served: bool,
    pub(super) rounds: Rounds,
}

impl State {
    pub(super) fn new(engine: Engine, size: usize, rounds: Rounds) -> Self {
        Self {
            desk: Desk::new(engine, size),
            running: Vec::new(),
            outcomes: Slab::new(),
            listeners: FxHashMap::default(),
            errands: None,
            needs_polling: false,
            sleepers: Vec::new(),
            is_disturbed: false,
            is_served: false,
            rounds,
        }
    }

    /// Takes an activity's first step, and keeps it going.
    pub fn start(&mut self, activity: Box<dyn Activity>) -> Work {
        let id = self.outcomes.insert(None) as u32;
        self.running.push((id, activity));
        self.advance_from(self.running.len() - 1);
        Work::Activity(id)
    }

    #[inline]
    pub fn has_ended(&self, work: Work) -> bool {
        match work {
            Work::Operation(operation) => self.desk.engine.has_ended(operation),
            Work::Activity(id) => self.outcomes[id as usize].is_some(),
        }
    }

    #[inline]
    pub fn take_report(&mut self, operation: Operation) -> Option<Report> {
        self.notify();
        self.desk.take_report(operation)
    }

    pub fn take_outcome(&mut self, id: u32) -> Option<(Result<Status>, bool)> {
        self.has_ended(Work::Activity(id)).then(|| self.outcomes.remove(id as usize))?
    }

    /// Cancels a receive that has not matched, or its like, and says whether it could.
    pub fn cancel(&mut self, work: Work) -> bool {
        match work {
            Work::Operation(operation) => self.desk.engine.cancel(operation),
            Work::Activity(id) => {
                let found = self.running.iter_mut().find(|(running, _)| *running == id);
                found.is_some_and(|(_, activity)| activity.cancel(&mut self.desk))
            }
        }
    }

    pub fn cancel_activities(&mut self) {
        for (_, activity) in &mut self.running {
            activity.cancel(&mut self.desk);
        }
    }

    pub fn has_activities(&self) -> bool {
        !self.running.is_empty()
    }

    pub(super) fn purposes_of_activities(&self) -> impl Iterator<Item = Purpose> {
        self.running.iter().filter_map(|(_, activity)| activity.purpose())
    }

    /// Wakes a task when work that has not ended does.
    pub fn wake_at_end(&mut self, work: Work, task: Waker) {
        self.listen(work, Listener::Task(task));
    }

    /// Keeps a buffer until its work ends, and forgets the outcome.
    pub fn adopt(&mut self, work: Work, buffer: Box<dyn Send>) {
        self.notify();
        self.listen(work, Listener::Orphan(buffer));
        if self.has_ended(work) {
            self.tell(work);
        }
    }

    fn listen(&mut self, work: Work, listener: Listener) {
        if let Work::Operation(operation) = work {
            self.desk.engine.watch(operation);
        }
        if let Some(Listener::Task(replaced)) = self.listeners.insert(work, listener) {
            // The last waker of a task drops it, and it may own requests.
            self.errands().litter.push(Box::new(replaced));
        }
    }

    /// Whether anything here, or at a peer, needs this rank to poll.
    #[inline(always)]
    pub(super) fn has_work(&self) -> bool {
        self.desk.engine.needs_progress()
            || self.desk.engine.has_unflushed()
            || self.has_activities()
    }

    #[inline]
    pub(super) fn poll(&mut self) -> bool {
        let mut moved = self.desk.poll();
        if self.has_activities() {
            // Visiting thousands of activities costs more than taking in all that they wait for.
            let mut more_polls = self.running.len() / 16;
            while moved && more_polls > 0 && self.desk.poll() {
                more_polls -= 1;
            }
            self.needs_polling = false;
            moved |= self.advance_from(0);
        }
        self.is_disturbed |= moved;
        moved
    }

    /// Advances activities in the order in which they were started.
    fn advance_from(&mut self, first: usize) -> bool {
        let mut moved = false;
        let ended = self.running.extract_if(first.., |(id, activity)| {
            match activity.advance(&mut self.desk) {
                Step::Waiting => {}
                Step::Polling => self.needs_polling = true,
                Step::Moved => moved = true,
                Step::Done(outcome) => {
                    self.outcomes[*id as usize] = Some((outcome, activity.is_point_to_point()));
                }
            }
            self.outcomes[*id as usize].is_some()
        });
        for (id, activity) in ended.collect::<Vec<_>>() {
            moved = true;
            self.errands().litter.push(activity);
            self.tell(Work::Activity(id));
        }
        moved
    }

    #[inline]
    fn notify(&mut self) {
        while let Some(operation) = self.desk.engine.next_watched() {
            self.tell(Work::Operation(operation));
        }
    }

    fn tell(&mut self, work: Work) {
        match self.listeners.remove(&work) {
            None => {}
            Some(Listener::Task(task)) => self.errands().tasks.push(task),
            Some(Listener::Orphan(buffer)) => {
                self.errands().litter.push(buffer);
                self.forget(work);
            }
        }
    }

    fn forget(&mut self, work: Work) {
        match work {
            Work::Activity(id) => drop(self.take_outcome(id)),
            Work::Operation(operation) => {
                let failure = self.desk.take_report(operation).and_then(|report| report.failure);
                let is_harmless = |failure: &Failure| match failure {
                    Failure::PeerFinalized => matches!(operation, Operation::Receive(_)),
                    failure => *failure == Failure::Cancelled,
                };
                if let Some(failure) = failure.filter(|it| !is_harmless(it)) {
                    tracing::warn!("a dropped request failed: {failure:?}");
                }
            }
        }
    }

    fn errands(&mut self) -> &mut Errands {
        let spare = || SPARE_ERRANDS.try_with(Cell::take).ok().flatten().unwrap_or_default();
        self.errands.get_or_insert_with(spare)
    }

    /// Whether no task, sleeper or errand depends on what the lock's holder does.
    #[inline(always)]
    pub(super) fn is_unattended(&self) -> bool {
        self.listeners.len() | self.sleepers.len() == 0 && self.errands.is_none()
    }

    #[inline(always)]
    pub(super) fn has_errands(&mut self) -> bool {
        let is_alone = self.listeners.is_empty() && self.sleepers.is_empty();
        if is_alone { self.errands.is_some() } else { self.gather_errands() }
    }

    pub(super) fn gather_errands(&mut self) -> bool {
        self.notify();
        let must_ring = std::mem::take(&mut self.is_disturbed) && !self.sleepers.is_empty();
        if must_ring {
            let mut sleepers = std::mem::take(&mut self.sleepers);
            self.errands().bells.append(&mut sleepers);
            self.sleepers = sleepers;
        }
        self.errands.is_some()
    }

    pub(super) fn take_errands(&mut self) -> Box<Errands> {
        self.errands.take().unwrap_or_default()
    }
}

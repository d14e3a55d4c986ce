//! What the lock guards, and the life of a request of any kind from its posting to its outcome.

use std::task::Waker;
use std::time::Instant;

use rankwire_core::{Failure, RequestId, RequestKind};

use super::abort_on_panic;
use super::activity::{Activities, Advance};
use super::listeners::{Chores, Listener, Listeners};
use super::{Activity, Rounds, Step, Worker};
use crate::communicator::Context;
use crate::p2p::{Call, error_of};
use crate::{ErrorKind, Result, Status};

/// A key's index has its request's place in these bits, and its worker's in five more above them.
pub const PLACE_BITS: u32 = 24;

/// The most activities without news that one poll looks at.
const LOOKS_PER_POLL: usize = 4;

/// How far a request has got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    /// It is under way.
    Pending,
    /// Its peer has finalized without matching it, and its buffer is free. It may yet be cancelled,
    /// so only a wait that nothing else can end takes its outcome, which is an error.
    Unmatchable,
    /// It has its outcome.
    Ended,
}

pub(crate) struct State {
    // Dropped before the orphans, whose memory the engine may still use.
    pub worker: Worker,
    pub(super) activities: Activities,
    pub(super) listeners: Listeners,
    /// Whether the service thread will look for work without being summoned.
    pub(super) is_served: bool,
    pub(super) rounds: Rounds,
    /// The index of a binding's key for the first request of this worker.
    pub first_key: u32,
}

impl State {
    pub(super) fn new(worker: Worker, index: usize, rounds: Rounds) -> Self {
        let (activities, listeners) = Default::default();
        let first_key = (index as u32) << PLACE_BITS;
        Self { worker, first_key, activities, listeners, is_served: false, rounds }
    }

    /// Takes an activity's first step, and keeps it going.
    pub fn start(&mut self, activity: Box<dyn Activity>) -> RequestId {
        let id = self.worker.engine.open_request();
        self.activities.insert(id, activity);
        abort_on_panic(|| self.advance(id));
        id
    }

    /// As [`Self::start`], for work that often succeeds in its first step, and then gives `None`. Only
    /// otherwise is it made an activity, which costs an allocation.
    #[inline(always)]
    pub fn start_unboxed<W>(
        &mut self,
        work: &mut W,
        first_step: impl FnOnce(&mut W, &mut Worker) -> Step<Result<Status>>,
        into_activity: impl FnOnce(&mut W) -> Box<dyn Activity>,
    ) -> Option<RequestId> {
        let id = self.worker.engine.open_request();
        abort_on_panic(
            #[inline(always)]
            || {
                self.worker.advancing = Some(id);
                let step = first_step(work, &mut self.worker);
                self.worker.advancing = None;
                if let Step::Done(Ok(_)) = step {
                    self.worker.engine.complete(id);
                    self.worker.engine.free(id);
                    return None;
                }
                self.activities.insert(id, into_activity(work));
                let advance = self.activities.follow(id, step, &mut self.worker);
                self.follow(advance);
                Some(id)
            },
        )
    }

    /// Whether a request stands for an activity, which keeps the outcome.
    #[inline(always)]
    pub fn is_activity(&self, id: RequestId) -> bool {
        self.worker.engine.requests()[id].kind() == RequestKind::Other
            && self.activities.contains(id)
    }

    /// How far a request has got. An activity is first given a step.
    #[inline(always)]
    pub fn standing(&mut self, id: RequestId) -> Standing {
        let request = &self.worker.engine.requests()[id];
        if self.is_activity(id) {
            return self.standing_of_activity(id);
        }
        match request.has_ended().then(|| request.report().failure.as_deref()) {
            None => Standing::Pending,
            Some(Some(Failure::PeerFinalized)) => Standing::Unmatchable,
            Some(_) => Standing::Ended,
        }
    }

    #[inline(never)]
    fn standing_of_activity(&mut self, id: RequestId) -> Standing {
        self.advance(id);
        match self.activities.outcome(id) {
            None => Standing::Pending,
            Some((Err(error), true)) if error.kind() == ErrorKind::PeerFinalized => {
                Standing::Unmatchable
            }
            Some(_) => Standing::Ended,
        }
    }

    /// Whether a thread that is blocked on a request can stop, and take its outcome. `since` is the
    /// wait's to keep.
    #[inline(always)]
    pub fn is_over(&mut self, id: RequestId, since: &mut Option<Instant>) -> bool {
        self.standing(id) != Standing::Pending
            || self.worker.is_alone() && self.fail_if_deserted(id, since)
    }

    /// Whether a request is a receive from any source that no rank is left to send to.
    #[inline(always)]
    pub fn is_deserted(&self, id: RequestId, since: &mut Option<Instant>) -> bool {
        self.worker.is_alone()
            && self.worker.engine.requests()[id].unmatched().is_some_and(|it| it.source.is_none())
            && self.worker.has_one_caller(since)
    }

    #[cold]
    fn fail_if_deserted(&mut self, id: RequestId, since: &mut Option<Instant>) -> bool {
        let has_failed = self.is_deserted(id, since) && self.worker.engine.cancel(id);
        if has_failed {
            self.worker.engine.replace_failure(id, Failure::PeerFinalized);
        }
        has_failed
    }

    /// The outcome of a request of this communicator that is not pending.
    #[inline(always)]
    pub fn outcome(&mut self, context: &Context, id: RequestId) -> Result<Status> {
        let request = &self.worker.engine.requests()[id];
        if request.kind() == RequestKind::Other
            && let Some((outcome, _)) = self.activities.outcome(id)
        {
            return outcome.clone();
        }
        Call::outcome(context, request)
    }

    /// Frees a request that is not pending.
    #[inline(always)]
    pub fn free(&mut self, id: RequestId) {
        if self.listeners.are_any() {
            self.notify();
        }
        self.activities.forget(id);
        self.worker.engine.free(id);
    }

    /// [`Self::outcome`], and frees the request.
    #[inline(always)]
    pub fn take_outcome(&mut self, context: &Context, id: RequestId) -> Result<Status> {
        let outcome = self.outcome(context, id);
        self.free(id);
        outcome
    }

    /// Cancels a request if it has not matched and no peer relies on it, and says whether it did.
    pub fn cancel(&mut self, id: RequestId) -> bool {
        self.worker.settle_with_self(|engine| engine.cancelling_with(id));
        if self.worker.engine.cancel(id) || self.activities.cancel(id, &mut self.worker) {
            return true;
        }
        let is_unmatchable = self.standing(id) == Standing::Unmatchable;
        match self.activities.outcome(id) {
            _ if !is_unmatchable => {}
            Some((outcome, _)) => *outcome = Err(error_of(Failure::Cancelled)),
            None => self.worker.engine.replace_failure(id, Failure::Cancelled),
        }
        is_unmatchable
    }

    pub fn cancel_activities(&mut self) {
        for id in self.activities.iter().map(|(id, _)| id).collect::<Vec<_>>() {
            self.activities.cancel(id, &mut self.worker);
        }
    }

    #[inline(always)]
    pub fn has_activities(&self) -> bool {
        self.activities.are_running()
    }

    /// Wakes a task when a pending request ends.
    pub fn wake_at_end(&mut self, id: RequestId, task: Waker) {
        self.worker.engine.watch(id);
        self.listeners.listen(id, Listener::Task(task));
    }

    /// Keeps a buffer until its request ends, and then frees both.
    pub fn adopt(&mut self, id: RequestId, buffer: Box<dyn Send>) {
        self.notify();
        self.listeners.listen(id, Listener::Orphan(buffer));
        if self.worker.engine.requests()[id].has_ended() {
            self.tell(id);
        } else {
            self.worker.engine.watch(id);
        }
    }

    /// Starts to finalize. MPI has a receive complete even if its request was freed.
    pub fn close(&mut self) {
        self.worker.engine.close(|id| self.listeners.is_orphan(id));
    }

    /// Whether anything here, or at a peer, needs this rank to poll.
    #[inline(always)]
    pub(super) fn has_work(&self) -> bool {
        self.has_activities()
            || self.worker.engine.needs_progress()
            || self.worker.engine.has_unflushed()
    }

    #[inline(never)]
    pub(super) fn poll(&mut self) -> bool {
        let mut moved = self.worker.poll();
        if self.has_activities() {
            moved |= self.advance_activities(LOOKS_PER_POLL).0;
        }
        self.listeners.is_disturbed |= moved;
        moved
    }

    /// Advances the activities that have news, and up to `most` of those that are not parked.
    /// Returns whether any moved, and whether any waits for something that wakes nobody.
    #[inline(never)]
    pub(super) fn advance_activities(&mut self, most: usize) -> (bool, bool) {
        let (mut moved, mut must_poll) = (false, false);
        let mut looks = most.min(self.activities.polled());
        loop {
            let id = self.worker.engine.next_resumed().or_else(|| {
                looks = looks.checked_sub(1)?;
                self.activities.next_polled()
            });
            let Some(id) = id else { return (moved, must_poll) };
            let (has_moved, polls) = self.advance(id);
            (moved, must_poll) = (moved | has_moved, must_poll | polls);
        }
    }

    fn advance(&mut self, id: RequestId) -> (bool, bool) {
        let advance = self.activities.advance(id, &mut self.worker);
        self.follow(advance)
    }

    #[inline(always)]
    fn follow(&mut self, advance: Advance) -> (bool, bool) {
        self.take_errands();
        match advance {
            Advance::Idle { must_poll } => return (false, must_poll),
            Advance::Moved => {}
            Advance::Ended(activity) => self.listeners.drop_later(activity),
        }
        (self.worker.has_moved, self.listeners.is_disturbed) = (true, true);
        (true, false)
    }

    /// Has the next release of the lock run the worker's errands.
    #[inline(always)]
    pub fn take_errands(&mut self) {
        if !self.worker.errands.0.is_empty() {
            self.listeners.run_later(&mut self.worker.errands);
        }
    }

    fn notify(&mut self) {
        while let Some(id) = self.worker.engine.next_watched() {
            self.tell(id);
        }
    }

    fn tell(&mut self, id: RequestId) {
        if self.listeners.tell(id) {
            self.activities.forget(id);
            let failure = self.worker.engine.take_report(id).and_then(|report| report.failure);
            if let Some(failure) = failure.filter(|it| **it != Failure::Cancelled) {
                tracing::warn!("a dropped request failed: {failure:?}");
            }
        }
    }

    #[inline(always)]
    pub(super) fn has_chores(&mut self) -> bool {
        self.listeners.are_any() && {
            self.notify();
            self.listeners.has_chores()
        }
    }

    pub(super) fn take_chores(&mut self) -> Option<Box<Chores>> {
        self.notify();
        self.listeners.take_chores()
    }
}

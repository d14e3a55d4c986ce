//! Work of several steps, such as a collective, that goes on while its caller does not wait.

use std::collections::VecDeque;

use rankwire_core::RequestId;

use super::{Purpose, Worker};
use crate::{Result, Status};

/// What came of one look at something that is waited for.
#[derive(Debug)]
pub(crate) enum Step<T> {
    Done(T),
    /// It went forward, and may again at once.
    Moved,
    /// It waits for something that would wake a sleeping thread.
    Waiting,
    /// It waits for something that wakes nobody, such as a GPU.
    Polling,
    /// It needs no look until the engine resumes its request, [`Worker::advancing`].
    Parked,
}

impl<T> Step<T> {
    pub fn map<U>(self, convert: impl FnOnce(T) -> U) -> Step<U> {
        match self {
            Self::Done(outcome) => Step::Done(convert(outcome)),
            Self::Moved => Step::Moved,
            Self::Waiting => Step::Waiting,
            Self::Polling => Step::Polling,
            Self::Parked => Step::Parked,
        }
    }
}

impl<T> From<Option<T>> for Step<T> {
    #[inline(always)]
    fn from(outcome: Option<T>) -> Self {
        outcome.map_or(Self::Waiting, Self::Done)
    }
}

/// A state machine that polls advance, under the lock. It never blocks.
///
/// It is dropped outside the lock, once it is done.
pub(crate) trait Activity: Send {
    /// Is done only when it has freed every request that it posted, and nothing else touches its
    /// buffers. After a fault of the engine, all of them end.
    fn advance(&mut self, worker: &mut Worker) -> Step<Result<Status>>;

    /// Gives up what no peer relies on yet, and says whether that was all of it. Called when its
    /// request is cancelled or dropped, and when the rank finalizes.
    fn cancel(&mut self, _worker: &mut Worker) -> bool {
        false
    }

    /// Whether it is only sends and receives, which stay pending when their peer has finalized.
    fn is_point_to_point(&self) -> bool {
        false
    }

    /// What it waits for, where its requests do not tell.
    fn purpose(&self) -> Option<Purpose> {
        None
    }
}

#[derive(Default)]
enum Entry {
    #[default]
    Vacant,
    Running(RequestId, Box<dyn Activity>),
    Ended {
        outcome: Result<Status>,
        is_point_to_point: bool,
    },
}

/// What came of advancing one activity.
pub(super) enum Advance {
    Idle {
        must_poll: bool,
    },
    Moved,
    /// It has ended, and must be dropped outside the lock.
    Ended(Box<dyn Activity>),
}

/// A rank's activities, each under the index of its request.
#[derive(Default)]
pub(super) struct Activities {
    /// Each with whether its index is in `polled`.
    entries: Vec<(Entry, bool)>,
    /// Those that are not parked, in the order in which polls look at them.
    polled: VecDeque<RequestId>,
    running: usize,
}

impl Activities {
    #[inline(always)]
    pub fn are_running(&self) -> bool {
        self.running > 0
    }

    #[inline(always)]
    pub fn polled(&self) -> usize {
        self.polled.len()
    }

    /// Whether a request is an activity's.
    #[inline(always)]
    pub fn contains(&self, id: RequestId) -> bool {
        self.entries.get(id.index()).is_some_and(|(entry, _)| !matches!(entry, Entry::Vacant))
    }

    pub fn insert(&mut self, id: RequestId, activity: Box<dyn Activity>) {
        if self.entries.len() <= id.index() {
            self.entries.resize_with(id.index() + 1, Default::default);
        }
        self.entries[id.index()].0 = Entry::Running(id, activity);
        self.running += 1;
    }

    /// The next request to look at. Looking at it lists it again, unless it is parked or done.
    pub fn next_polled(&mut self) -> Option<RequestId> {
        self.polled.pop_front().inspect(|id| self.entries[id.index()].1 = false)
    }

    /// Advances the activity of a request, if it has one.
    pub fn advance(&mut self, id: RequestId, worker: &mut Worker) -> Advance {
        let Some((Entry::Running(_, activity), _)) = self.entries.get_mut(id.index()) else {
            return Advance::Idle { must_poll: false };
        };
        worker.advancing = Some(id);
        let step = activity.advance(worker);
        worker.advancing = None;
        self.follow(id, step, worker)
    }

    /// Acts on a step that a running activity has taken.
    #[inline(always)]
    pub fn follow(
        &mut self,
        id: RequestId,
        step: Step<Result<Status>>,
        worker: &mut Worker,
    ) -> Advance {
        let (entry, is_polled) = &mut self.entries[id.index()];
        let advance = match step {
            Step::Parked => return Advance::Idle { must_poll: false },
            Step::Done(outcome) => {
                let Entry::Running(_, activity) = std::mem::take(entry) else {
                    unreachable!("it was running")
                };
                *entry = Entry::Ended { outcome, is_point_to_point: activity.is_point_to_point() };
                self.running -= 1;
                worker.engine.complete(id);
                return Advance::Ended(activity);
            }
            Step::Moved => Advance::Moved,
            step => Advance::Idle { must_poll: matches!(step, Step::Polling) },
        };
        if !std::mem::replace(is_polled, true) {
            self.polled.push_back(id);
        }
        advance
    }

    /// Says whether a running activity has given up all of its work.
    pub fn cancel(&mut self, id: RequestId, worker: &mut Worker) -> bool {
        let Some((Entry::Running(_, activity), _)) = self.entries.get_mut(id.index()) else {
            return false;
        };
        worker.engine.resume(id);
        activity.cancel(worker)
    }

    /// The outcome of an activity that has ended, and whether it was only sends and receives.
    #[inline]
    pub fn outcome(&mut self, id: RequestId) -> Option<(&mut Result<Status>, bool)> {
        match &mut self.entries.get_mut(id.index())?.0 {
            Entry::Ended { outcome, is_point_to_point } => Some((outcome, *is_point_to_point)),
            _ => None,
        }
    }

    /// Forgets the outcome of an activity, if the request had one.
    #[inline]
    pub fn forget(&mut self, id: RequestId) {
        if let Some((entry, _)) = self.entries.get_mut(id.index()) {
            *entry = Entry::Vacant;
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = (RequestId, &dyn Activity)> {
        self.entries.iter().filter_map(|(entry, _)| match entry {
            Entry::Running(id, activity) => Some((*id, &**activity)),
            _ => None,
        })
    }
}

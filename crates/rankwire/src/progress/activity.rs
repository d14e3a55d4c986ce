//! Work of several steps, such as a collective, that goes on while its caller does not wait.

use super::{Desk, Purpose};
use crate::{Result, Status};

/// What came of one look at something that is waited for.
#[derive(Debug)]
pub(crate) enum Step<T> {
    Done(T),
    /// It went forward, and may again at once.
    Moved,
    /// It waits for the engine.
    Waiting,
    /// It waits for something that wakes nobody, such as a GPU.
    Polling,
}

impl<T> From<Option<T>> for Step<T> {
    #[inline]
    fn from(outcome: Option<T>) -> Self {
        outcome.map_or(Self::Waiting, Self::Done)
    }
}

/// A state machine that every poll advances, under the lock. It never blocks.
///
/// It is dropped outside the lock, once it is done.
pub(crate) trait Activity: Send {
    /// Is done only when it has taken the report of every operation that it posted, and nothing
    /// else touches its buffers. After a fault of the engine, all of them end.
    fn advance(&mut self, desk: &mut Desk) -> Step<Result<Status>>;

    /// Gives up what no peer relies on yet, and says whether that was all of it. Called when its
    /// request is cancelled or dropped, and when the rank finalizes.
    fn cancel(&mut self, _desk: &mut Desk) -> bool {
        false
    }

    /// Whether it is only sends and receives, which stay pending when their peer has finalized.
    fn is_point_to_point(&self) -> bool {
        false
    }

    /// What it waits for, where its operations do not tell.
    fn purpose(&self) -> Option<Purpose> {
        None
    }
}

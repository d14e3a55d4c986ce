//! A request from its posting to its outcome, whoever holds its buffer.

use std::task::{self, Poll};
use std::time::Instant;

use rankwire_core::RequestId;

use crate::communicator::Context;
use crate::progress::{Standing, State};
use crate::{Result, Status};

/// Polls that a task makes itself before it leaves the rest to the service thread.
const POLLS_IN_TASK: usize = 16;

pub(crate) enum RequestState {
    /// It is in the engine's pool.
    Posted(RequestId),
    Ended(Result<Status>),
}

impl RequestState {
    #[inline(always)]
    pub fn id(&self) -> Option<RequestId> {
        match *self {
            Self::Posted(id) => Some(id),
            Self::Ended(_) => None,
        }
    }

    #[inline]
    pub fn has_ended(&self) -> bool {
        self.id().is_none()
    }

    /// Only for one that has ended.
    pub fn into_outcome(self) -> Result<Status> {
        let Self::Ended(outcome) = self else { unreachable!("the request has ended") };
        outcome
    }

    /// Takes the outcome over if the request has ended, and says how it stands.
    #[inline(always)]
    pub fn update(&mut self, context: &Context, state: &mut State) -> Standing {
        let Some(id) = self.id() else { return Standing::Ended };
        let standing = state.standing(id);
        if standing == Standing::Ended {
            self.end(context, state, id);
        }
        standing
    }

    /// As [`Self::update`], for a thread that is blocked until this one has ended.
    #[inline(always)]
    pub fn update_blocked(
        &mut self,
        context: &Context,
        state: &mut State,
        alone_since: &mut Option<Instant>,
    ) -> bool {
        let Some(id) = self.id() else { return true };
        state.is_over(id, alone_since) && {
            self.end(context, state, id);
            true
        }
    }

    /// As [`Self::update`], for a task, which is woken when the request has ended.
    #[inline]
    pub fn poll(&mut self, context: &Context, task: &task::Context<'_>) -> Poll<()> {
        let waker = task.waker().clone();
        let mut entered = context.progress.enter();
        entered.flush();
        if let Some(id) = self.id() {
            let mut polls_left = POLLS_IN_TASK;
            while entered.standing(id) == Standing::Pending {
                if polls_left == 0 {
                    entered.wake_at_end(id, waker);
                    entered.hand_over();
                    return Poll::Pending;
                }
                polls_left -= 1;
                entered.poll();
            }
            self.end(context, &mut entered, id);
        }
        Poll::Ready(())
    }

    #[inline]
    fn end(&mut self, context: &Context, state: &mut State, id: RequestId) {
        // A posted request has nothing to drop.
        std::mem::forget(std::mem::replace(self, Self::Ended(state.take_outcome(context, id))));
    }
}

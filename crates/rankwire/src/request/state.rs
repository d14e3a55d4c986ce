//! A request from its posting to its outcome, whoever holds its buffer.

use std::time::Instant;

use rankwire_core::RequestId;

use crate::communicator::Context;
use crate::progress::{Standing, State};
use crate::{Result, Status};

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

    #[inline]
    fn end(&mut self, context: &Context, state: &mut State, id: RequestId) {
        // A posted request has nothing to drop.
        std::mem::forget(std::mem::replace(self, Self::Ended(state.take_outcome(context, id))));
    }
}

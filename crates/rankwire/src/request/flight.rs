//! Work from its posting to its outcome, whoever holds its buffer.

use std::time::Instant;

use rankwire_core::{Operation, Started};

use crate::communicator::Context;
use crate::p2p::Call;
use crate::progress::{Entered, State, Step, Work};
use crate::{Result, Status};

pub(crate) enum Flight {
    Running(Running),
    Ended(Result<Status>),
}

#[derive(Clone, Copy)]
pub(crate) struct Running {
    pub(crate) work: Work,
    call: Call,
}

impl Flight {
    pub(crate) fn new(context: &Context, call: Call, started: Started) -> Self {
        match started {
            Started::Ended(report) => Self::Ended(call.outcome(context, report)),
            Started::Pending(operation) => Self::of_operation(call, operation),
        }
    }

    #[inline(always)]
    pub(crate) fn of_operation(call: Call, operation: Operation) -> Self {
        Self::Running(Running::new(call, operation))
    }

    pub(crate) fn of_activity(work: Work) -> Self {
        Self::Running(Running { work, call: Call::OTHER })
    }

    #[inline]
    pub(crate) fn work(&self) -> Option<Work> {
        match self {
            Self::Running(running) => Some(running.work),
            Self::Ended(_) => None,
        }
    }

    /// Takes the outcome over if the work has ended, and says whether it has.
    #[inline]
    pub(crate) fn update(&mut self, context: &Context, state: &mut State) -> bool {
        let Self::Running(running) = self else { return true };
        running.take_in_full(context, state).map(|outcome| *self = Self::Ended(outcome)).is_some()
    }

    /// As [`Self::update`], for a thread that is blocked.
    #[inline(always)]
    pub(crate) fn update_blocked(
        &mut self,
        context: &Context,
        state: &mut State,
        alone_since: &mut Option<Instant>,
    ) -> bool {
        let Self::Running(running) = self else { return true };
        if let Some(status) = running.take_landed(context, state) {
            // A running flight has nothing to drop.
            std::mem::forget(std::mem::replace(self, Self::Ended(Ok(status))));
            return true;
        }
        let outcome = running.step_in_full(context, state, alone_since);
        outcome.map(|outcome| *self = Self::Ended(outcome)).is_some()
    }

    /// Blocks until the work has ended.
    #[inline(always)]
    pub(crate) fn finish(self, context: &Context, entered: &mut Entered<'_>) -> Result<Status> {
        match self {
            Self::Ended(outcome) => outcome,
            Self::Running(running) => running.wait(context, entered),
        }
    }
}

impl Running {
    #[inline(always)]
    pub(crate) fn new(call: Call, operation: Operation) -> Self {
        Self { work: Work::Operation(operation), call }
    }

    #[inline(always)]
    pub(crate) fn operation(&self) -> Option<Operation> {
        match self.work {
            Work::Operation(operation) => Some(operation),
            Work::Activity(_) => None,
        }
    }

    /// The bytes of its buffer.
    pub(crate) fn room(&self) -> usize {
        self.call.len
    }

    #[inline(never)]
    pub(crate) fn wait(&self, context: &Context, entered: &mut Entered<'_>) -> Result<Status> {
        let mut alone_since = None;
        entered.wait(|state| match self.take_landed(context, state) {
            Some(status) => Step::Done(Ok(status)),
            None => self.step_in_full(context, state, &mut alone_since).into(),
        })
    }

    #[inline(always)]
    fn take_landed(&self, context: &Context, state: &mut State) -> Option<Status> {
        Some(context.status_of(state.desk.engine.take_offered(self.operation()?)?))
    }

    #[inline(never)]
    fn take_in_full(&self, context: &Context, state: &mut State) -> Option<Result<Status>> {
        match self.work {
            Work::Operation(operation) => {
                state.take_report(operation).map(|report| self.call.outcome(context, report))
            }
            Work::Activity(id) => state.take_outcome(id),
        }
    }

    #[inline(always)]
    fn step_in_full(
        &self,
        context: &Context,
        state: &mut State,
        alone_since: &mut Option<Instant>,
    ) -> Option<Result<Status>> {
        if state.has_ended(self.work) {
            self.take_in_full(context, state)
        } else if self.call.takes_any_source() && state.desk.is_deserted(alone_since) {
            self.give_up(context, state)
        } else {
            None
        }
    }

    #[cold]
    fn give_up(&self, context: &Context, state: &mut State) -> Option<Result<Status>> {
        state.cancel(self.work).then(|| {
            self.take_in_full(context, state);
            Err(self.call.deserted(context))
        })
    }
}

//! Work from its posting to its outcome, whoever holds its buffer.

use std::time::Instant;

use rankwire_core::{Failure, Operation, Started};

use crate::communicator::Context;
use crate::p2p::{Call, error_of};
use crate::progress::{Entered, State, Step, Work};
use crate::{Error, ErrorKind, Result, Status};

pub(crate) enum Flight {
    Running(Running),
    /// Its peer has finalized without matching it, and its buffer is free. It counts as pending,
    /// since it may yet be cancelled, and only a wait that nothing else can end meets the error.
    Unmatchable(Error),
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
            Started::Ended(report) => Self::of_message(call.outcome(context, report)),
            Started::Pending(operation) => Self::of_operation(call, operation),
        }
    }

    #[inline]
    fn of_message(outcome: Result<Status>) -> Self {
        match outcome {
            Err(error) if error.kind() == ErrorKind::PeerFinalized => Self::Unmatchable(error),
            outcome => Self::Ended(outcome),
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
            Self::Unmatchable(_) | Self::Ended(_) => None,
        }
    }

    #[inline]
    pub(crate) fn has_ended(&self) -> bool {
        matches!(self, Self::Ended(_))
    }

    /// Takes the outcome over if the work has ended, and says whether it has.
    #[inline]
    pub(crate) fn update(&mut self, context: &Context, state: &mut State) -> bool {
        let Self::Running(running) = self else { return true };
        state.has_ended(running.work)
            && running.take_in_full(context, state).map(|flight| *self = flight).is_some()
    }

    /// Whether it would never end by itself.
    #[inline]
    pub(crate) fn is_stuck(&self, state: &State, alone_since: &mut Option<Instant>) -> bool {
        match self {
            Self::Running(running) => running.is_deserted(state, alone_since),
            Self::Unmatchable(_) => true,
            Self::Ended(_) => false,
        }
    }

    /// Ends it with its error if it can never match.
    #[inline]
    pub(crate) fn fail_if_unmatchable(&mut self) {
        if let Self::Unmatchable(error) = self {
            *self = Self::Ended(Err(error.clone()));
        }
    }

    /// Cancels it if it has not matched and no peer relies on it, and says whether it did.
    pub(crate) fn cancel(&mut self, context: &Context, state: &mut State) -> bool {
        if self.work().is_some_and(|work| state.cancel(work)) {
            return true;
        }
        self.update(context, state);
        let is_unmatchable = matches!(self, Self::Unmatchable(_));
        if is_unmatchable {
            *self = Self::Ended(Err(error_of(Failure::Cancelled)));
        }
        is_unmatchable
    }

    /// As [`Self::update`], for a thread that is blocked until this one has ended.
    #[inline(always)]
    pub(crate) fn update_blocked(
        &mut self,
        context: &Context,
        state: &mut State,
        alone_since: &mut Option<Instant>,
    ) -> bool {
        let Self::Running(running) = self else {
            self.fail_if_unmatchable();
            return true;
        };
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
            Self::Unmatchable(error) => Err(error),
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

    #[inline]
    fn take_in_full(&self, context: &Context, state: &mut State) -> Option<Flight> {
        Some(match self.take_outcome(context, state)? {
            (outcome, true) => Flight::of_message(outcome),
            (outcome, false) => Flight::Ended(outcome),
        })
    }

    /// The outcome, and whether it is that of sends and receives.
    #[inline(never)]
    fn take_outcome(&self, context: &Context, state: &mut State) -> Option<(Result<Status>, bool)> {
        match self.work {
            Work::Operation(operation) => {
                Some((self.call.outcome(context, state.take_report(operation)?), true))
            }
            Work::Activity(id) => state.take_outcome(id),
        }
    }

    #[inline(always)]
    fn is_deserted(&self, state: &State, alone_since: &mut Option<Instant>) -> bool {
        self.call.takes_any_source()
            && state.desk.is_deserted(alone_since)
            && self.operation().is_some_and(|it| state.desk.engine.unmatched(it).is_some())
    }

    #[inline(always)]
    fn step_in_full(
        &self,
        context: &Context,
        state: &mut State,
        alone_since: &mut Option<Instant>,
    ) -> Option<Result<Status>> {
        if state.has_ended(self.work) {
            self.take_outcome(context, state).map(|(outcome, _)| outcome)
        } else if self.is_deserted(state, alone_since) {
            self.give_up(context, state)
        } else {
            None
        }
    }

    #[cold]
    fn give_up(&self, context: &Context, state: &mut State) -> Option<Result<Status>> {
        state.cancel(self.work).then(|| {
            self.take_outcome(context, state);
            Err(self.call.deserted(context))
        })
    }
}

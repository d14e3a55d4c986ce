//! Requests: operations that own their buffers, to be waited for or awaited.

mod flight;
mod held;
mod set;

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{self, Poll};

pub(crate) use self::flight::{Flight, Running};
pub(crate) use self::held::{Held, abort_on_panic};
pub use self::set::binding;
pub(crate) use self::set::sealed;
pub use self::set::{Pending, test_all, test_any, wait_all, wait_any};
use crate::communicator::Context;
use crate::progress::{Activity, Desk};
use crate::{Error, Failed, Result, Status};

/// Polls that a task makes itself before it leaves the rest to the service thread.
const POLLS_IN_TASK: usize = 16;

/// How a request ends: with its buffer back, either way.
pub type Completion<B> = Result<(B, Status), Failed<B>>;

/// An operation under way, which owns its buffer until it ends.
///
/// It goes on whether or not anyone waits. Await it on any executor, or call [`wait`](Self::wait).
/// Awaiting `&mut request` loses nothing when `select!` takes another branch. Once that has given
/// the buffer back, waiting for the request again panics.
///
/// Dropping it neither blocks nor frees memory in use. A dropped send is still delivered. A dropped
/// receive is cancelled if it has not matched, and otherwise its message is discarded.
#[must_use = "only a request's end gives its buffer back and shows its errors"]
pub struct Request<B: Send + 'static> {
    /// `None` once it has been given back.
    held: Option<Held<B>>,
    /// `None` if there is nothing left to do.
    context: Option<Arc<Context>>,
    flight: Flight,
}

impl<B: Send + 'static> Request<B> {
    #[inline(always)]
    pub(crate) fn new(held: Held<B>, context: &Arc<Context>, desk: &Desk, flight: Flight) -> Self {
        // A send that has ended may still be held back, to share a system call.
        let has_more = !flight.has_ended() || desk.engine.has_unflushed();
        Self { held: Some(held), context: has_more.then(|| Arc::clone(context)), flight }
    }

    /// A request whose work has yet to end.
    #[inline(always)]
    pub(crate) fn of_flight(held: Held<B>, context: &Arc<Context>, flight: Flight) -> Self {
        Self { held: Some(held), context: Some(Arc::clone(context)), flight }
    }

    /// A send that ended as it was posted.
    #[inline(always)]
    pub(crate) fn of_sent(
        held: Held<B>,
        context: &Arc<Context>,
        status: Status,
        is_held_back: bool,
    ) -> Self {
        let context = is_held_back.then(|| Arc::clone(context));
        Self { held: Some(held), context, flight: Flight::Ended(Ok(status)) }
    }

    /// A request that could not be posted.
    pub(crate) fn failed(held: Held<B>, error: Error) -> Self {
        Self { held: Some(held), context: None, flight: Flight::Ended(Err(error)) }
    }

    /// Starts an activity that uses the held buffers.
    pub(crate) fn start(held: Held<B>, context: &Arc<Context>, work: Box<dyn Activity>) -> Self {
        let mut entered = context.progress.enter();
        let flight = Flight::of_activity(abort_on_panic(|| entered.start(work)));
        Self::new(held, context, &entered.desk, flight)
    }

    /// Blocks until the operation has ended.
    #[inline]
    pub fn wait(mut self) -> Completion<B> {
        wait_all(std::slice::from_mut(&mut self));
        self.complete()
    }

    /// Makes progress, and says whether the operation has ended, so that `wait` will not block.
    #[inline]
    pub fn test(&mut self) -> bool {
        test_all(std::slice::from_mut(self))
    }

    /// Cancels a receive and gives its buffer back, with no status.
    ///
    /// If a message has matched it already, this waits for the message and gives its status, so
    /// nothing is lost. A send is waited for too, unless its peer is known to have finalized.
    pub fn cancel(mut self) -> Result<(B, Option<Status>), Failed<B>> {
        let is_cancelled = self.try_cancel();
        match self.wait() {
            Ok((buffer, status)) => Ok((buffer, Some(status))),
            Err(failed) if is_cancelled => Ok((failed.buffer, None)),
            Err(failed) => Err(failed),
        }
    }

    /// Cancels a receive that has not matched, and says whether it did. Never blocks.
    ///
    /// The request then ends with [`ErrorKind::Cancelled`](crate::ErrorKind::Cancelled).
    pub fn try_cancel(&mut self) -> bool {
        let Some(context) = &self.context else { return false };
        self.flight.cancel(context, &mut context.progress.enter())
    }

    /// The outcome, if [`test`](Self::test) or its like has seen the operation end.
    pub fn outcome(&self) -> Option<Result<Status, &Error>> {
        match &self.flight {
            Flight::Ended(outcome) => Some(outcome.as_ref().copied()),
            Flight::Running(_) | Flight::Unmatchable(_) => None,
        }
    }

    #[inline]
    fn complete(&mut self) -> Completion<B> {
        let Flight::Ended(outcome) = &self.flight else { unreachable!("the request has ended") };
        let buffer = self.held.take().expect("the request was waited for already").into_inner();
        match outcome {
            Ok(status) => Ok((buffer, *status)),
            Err(error) => Err(Failed { error: error.clone(), buffer }),
        }
    }
}

impl<B: Send + 'static> Unpin for Request<B> {}

impl<B: Send + 'static> Future for Request<B> {
    type Output = Completion<B>;

    fn poll(self: Pin<&mut Self>, task: &mut task::Context<'_>) -> Poll<Completion<B>> {
        let this = self.get_mut();
        if let Some(context) = &this.context {
            let waker = task.waker().clone();
            let mut entered = context.progress.enter();
            entered.flush();
            let mut look = || {
                this.flight.update(context, &mut entered) || {
                    entered.poll();
                    this.flight.update(context, &mut entered)
                }
            };
            let _ = (0..POLLS_IN_TASK).any(|_| look());
            if let Some(work) = this.flight.work() {
                entered.wake_at_end(work, waker);
                entered.hand_over();
                return Poll::Pending;
            }
        }
        this.flight.fail_if_unmatchable();
        Poll::Ready(this.complete())
    }
}

impl<B: Send + 'static> Drop for Request<B> {
    #[inline]
    fn drop(&mut self) {
        if let (Some(work), Some(context)) = (self.flight.work(), &self.context) {
            let buffer = Box::new(self.held.take());
            let mut entered = context.progress.enter();
            // Until it is adopted, unwinding would free the buffer.
            abort_on_panic(|| {
                entered.cancel(work);
                entered.adopt(work, buffer);
            });
        }
    }
}

impl<B: Send + 'static> sealed::Sealed for Request<B> {
    #[inline]
    fn with_flight(&mut self, visit: &mut sealed::Visit<'_>) -> bool {
        self.context.as_ref().is_none_or(|context| visit(sealed::Place(context), &mut self.flight))
    }

    #[inline]
    fn settle(&mut self) {
        if self.flight.has_ended() {
            self.context = None;
        }
    }
}

impl<B: Send + 'static> Pending for Request<B> {}

impl<B: Send + 'static> fmt::Debug for Request<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request").field("outcome", &self.outcome()).finish_non_exhaustive()
    }
}

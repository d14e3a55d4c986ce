//! Requests: operations that own their buffers, to be waited for or awaited.

pub(crate) mod background;
mod held;
mod offload;
mod operation;
mod set;
mod state;

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{self, Poll, ready};

pub(crate) use self::held::Held;
pub use self::operation::Operation;
pub(crate) use self::set::sealed;
pub use self::set::{Pending, test_all, test_any, wait_all, wait_any};
pub(crate) use self::state::RequestState;
use crate::communicator::Context;
use crate::progress::Activity;
use crate::{Error, Failed, Result, Status};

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
    request_state: RequestState,
}

impl<B: Send + 'static> Request<B> {
    /// `context` may be left out if the request has ended and nothing of it is held back.
    #[inline(always)]
    pub(crate) fn new(
        held: Held<B>,
        context: Option<&Arc<Context>>,
        request_state: RequestState,
    ) -> Self {
        Self { held: Some(held), context: context.cloned(), request_state }
    }

    /// A request that has ended as it was posted.
    pub(crate) fn ended(held: Held<B>, status: Status) -> Self {
        Self::new(held, None, RequestState::Ended(Ok(status)))
    }

    /// A request that could not be posted.
    pub(crate) fn failed(held: Held<B>, error: Error) -> Self {
        Self { held: Some(held), context: None, request_state: RequestState::Ended(Err(error)) }
    }

    /// Starts an activity that uses the held buffers.
    pub(crate) fn start(held: Held<B>, context: &Arc<Context>, work: Box<dyn Activity>) -> Self {
        let mut entered = context.progress.enter();
        let mut request_state = RequestState::Posted(entered.start(work));
        request_state.update(context, &mut entered);
        Self::new(held, Some(context), request_state)
    }

    /// Lets its communicator keep the request, which then does not keep the communicator in turn.
    pub(crate) fn detach(&mut self) {
        if let Some(context) = &mut self.context {
            let Context { ref progress, id, rank, ref members, .. } = **context;
            *context = Arc::new(Context::new(Arc::clone(progress), id, rank, members.clone()));
        }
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
        let (Some(context), Some(id)) = (&self.context, self.request_state.id()) else {
            return false;
        };
        context.progress.enter().cancel(id)
    }

    /// Asks the receiver of a send to give it back, unless it has matched. Never blocks.
    ///
    /// If that succeeds, the request ends with [`ErrorKind::Cancelled`](crate::ErrorKind::Cancelled)
    /// once the receiver has made progress. A small send that is not synchronous has usually left
    /// already, and is delivered.
    pub fn cancel_send(&mut self) {
        if let (Some(context), Some(id)) = (&self.context, self.request_state.id()) {
            context.progress.enter().worker.engine.cancel_send(id);
        }
    }

    /// The outcome, if [`test`](Self::test) or its like has seen the operation end.
    pub fn outcome(&self) -> Option<Result<Status, &Error>> {
        match &self.request_state {
            RequestState::Ended(outcome) => Some(outcome.as_ref().copied()),
            RequestState::Posted(_) => None,
        }
    }

    #[inline]
    fn complete(&mut self) -> Completion<B> {
        let RequestState::Ended(outcome) = &self.request_state else {
            unreachable!("the request has ended")
        };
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
            ready!(this.request_state.poll(context, task));
        }
        Poll::Ready(this.complete())
    }
}

impl<B: Send + 'static> Drop for Request<B> {
    #[inline]
    fn drop(&mut self) {
        if let (Some(id), Some(context)) = (self.request_state.id(), &self.context) {
            let buffer = Box::new(self.held.take());
            let mut entered = context.progress.enter();
            // Until it is adopted, unwinding would free the buffer.
            crate::progress::abort_on_panic(|| {
                entered.cancel(id);
                entered.adopt(id, buffer);
            });
        }
    }
}

impl<B: Send + 'static> sealed::Sealed for Request<B> {
    #[inline]
    fn with_request(&mut self, visit: &mut sealed::Visit<'_>) -> bool {
        self.context
            .as_ref()
            .is_none_or(|context| visit(sealed::Place(context), &mut self.request_state))
    }

    #[inline]
    fn settle(&mut self) {
        if self.request_state.has_ended() {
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

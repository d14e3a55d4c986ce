//! A stream call under way: the activity between its stream's flags, and the user's hold on it.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{self, Poll};

use super::passage::Passage;
use super::{Stream, keeper};
use crate::communicator::Context;
use crate::progress::{Activity, Step, Worker};
use crate::request::{Held, RequestState, sealed};
use crate::{Communicator, Completion, Error, Pending, Request, Result, Status};

/// Runs an activity while a stream waits, and ends once the stream has gone on.
struct Between {
    passage: Arc<Passage>,
    work: Box<dyn Activity>,
    outcome: Option<Result<Status>>,
}

impl Activity for Between {
    fn advance(&mut self, worker: &mut Worker) -> Step<Result<Status>> {
        if self.outcome.is_none() {
            match self.work.advance(worker) {
                Step::Done(outcome) => self.outcome = Some(outcome),
                step => return step,
            }
        }
        if !self.passage.try_release() || !self.passage.has_passed() {
            return Step::Polling;
        }
        let fault = self.passage.fault().cloned();
        let outcome = self.outcome.clone().expect("the work has ended");
        Step::Done(
            outcome.and_then(|status| fault.map_or(Ok(status), |it| Err(Error::of_fault(it)))),
        )
    }

    fn cancel(&mut self, worker: &mut Worker) -> bool {
        self.outcome.is_none() && self.work.cancel(worker)
    }
}

impl Drop for Between {
    fn drop(&mut self) {
        if !self.passage.try_release() {
            let passage = Arc::clone(&self.passage);
            keeper::repeat(move || passage.try_release());
        }
    }
}

/// A stream call under way. It ends once its messages have, and its stream has gone past it.
///
/// The stream goes on even if a message fails, and only this value tells of that. Await it, or call
/// [`wait`](Self::wait), at any later time. Unlike a [`Request`], dropping it cancels nothing,
/// unless the thread is panicking: later work on the stream relies on the message.
#[must_use = "only its end shows a stream call's errors"]
pub struct Queued<B: Send + 'static = ()> {
    /// `None` once it has been waited for.
    request: Option<Request<B>>,
    context: Arc<Context>,
}

impl<B: Send + 'static> Queued<B> {
    /// Runs `work` in the order of a stream. It must touch memory only through the passage's loans.
    ///
    /// # Safety
    /// The passage is new and this stream's, and its regions are still borrowed.
    pub(super) unsafe fn start(
        world: &Communicator,
        stream: &Stream,
        passage: &Arc<Passage>,
        held: Held<B>,
        work: Box<dyn Activity>,
    ) -> Self {
        let (context, _turn) = (&world.context, passage.take_turn());
        keeper::watch(world, stream, passage);
        // The work starts first, since queueing blocks while the stream's queue is full.
        let between = Between { passage: Arc::clone(passage), work, outcome: None };
        let mut entered = context.progress.enter();
        let request_state = RequestState::Posted(entered.start(Box::new(between)));
        let request = Request::new(held, Some(context), request_state);
        entered.flush();
        entered.hand_over();
        // SAFETY: the caller's promise, and the keeper has the passage.
        unsafe { passage.queue(stream) };
        Self { request: Some(request), context: Arc::clone(context) }
    }

    pub(super) fn failed(world: &Communicator, held: Held<B>, error: Error) -> Self {
        Self { request: Some(Request::failed(held, error)), context: Arc::clone(&world.context) }
    }

    fn request(&mut self) -> &mut Request<B> {
        self.request.as_mut().expect("waiting consumes the value")
    }

    /// Blocks until it has ended. A group has the status of its first receive, or else first send.
    pub fn wait(mut self) -> Completion<B> {
        self.request.take().expect("waiting consumes the value").wait()
    }

    /// Makes progress, and says whether it has ended, so that `wait` will not block.
    pub fn test(&mut self) -> bool {
        self.request().test()
    }

    /// Cancels the receives that have not matched, and says whether nothing else is left.
    ///
    /// Their buffers keep their contents, the stream goes on, and the call ends with
    /// [`ErrorKind::Cancelled`](crate::ErrorKind::Cancelled). Never blocks.
    pub fn try_cancel(&mut self) -> bool {
        self.request().try_cancel()
    }
}

impl<B: Send + 'static> Future for Queued<B> {
    type Output = Completion<B>;

    fn poll(self: Pin<&mut Self>, task: &mut task::Context<'_>) -> Poll<Completion<B>> {
        Pin::new(self.get_mut().request()).poll(task)
    }
}

impl<B: Send + 'static> Drop for Queued<B> {
    fn drop(&mut self) {
        let Some(mut request) = self.request.take().filter(|_| !std::thread::panicking()) else {
            return;
        };
        // A request that believes it has ended keeps its buffer and cancels nothing.
        let (mut id, blank) = (None, Status::blank(self.context.rank));
        sealed::Sealed::with_request(&mut request, &mut |_, request_state| {
            id = std::mem::replace(request_state, RequestState::Ended(Ok(blank))).id();
            true
        });
        if let Some(id) = id {
            self.context.progress.enter().adopt(id, Box::new(request));
        }
    }
}

impl<B: Send + 'static> sealed::Sealed for Queued<B> {
    fn with_request(&mut self, visit: &mut sealed::Visit<'_>) -> bool {
        self.request().with_request(visit)
    }

    fn settle(&mut self) {
        self.request().settle();
    }
}

impl<B: Send + 'static> Pending for Queued<B> {}

impl<B: Send + 'static> fmt::Debug for Queued<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let outcome = self.request.as_ref().and_then(Request::outcome);
        f.debug_struct("Queued").field("outcome", &outcome).finish_non_exhaustive()
    }
}

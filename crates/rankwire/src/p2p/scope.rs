//! Non-blocking calls on borrowed buffers, all of which end before the borrow does.

use std::cell::{Cell, RefCell};
use std::fmt;
use std::marker::PhantomData;
use std::time::{Duration, Instant};

use rankwire_core::{Fault, Slots};

use super::{NONBLOCKING, synchronous};
use crate::communicator::Context;
use crate::progress::abort_on_panic;
use crate::progress::{Entered, Step};
use crate::request::{RequestState, sealed};
use crate::{BorrowedBuffer, BufferMut, Communicator, Pending, Result, Source, Status, Tag};

/// How long a panic waits for a scope's transfers before it takes the rank out of the job.
const PATIENCE_IN_PANIC: Duration = Duration::from_secs(1);
/// The most flights that a thread keeps room for between scopes.
const KEPT_FLIGHTS: usize = 4096;

thread_local! {
    static SPARE_FLIGHTS: Cell<Slots<RequestState>> = const { Cell::new(Slots::new()) };
}

/// Posts operations on references and views: any [`BorrowedBuffer`]. See [`Communicator::scope`].
pub struct Scope<'scope, 'env: 'scope> {
    context: &'env Context,
    /// Everything that has yet to end, or has failed and was not waited for.
    flights: RefCell<Slots<RequestState>>,
    /// Invariant, so that no borrow can be shorter than the scope.
    lifetime: PhantomData<&'scope mut &'scope ()>,
}

/// An operation of a [`Scope`]. It may be dropped: the scope waits for it all the same.
pub struct ScopedRequest<'scope> {
    context: &'scope Context,
    flights: &'scope RefCell<Slots<RequestState>>,
    place: Place,
}

enum Place {
    /// It ended well when it was posted, so the scope has no record of it.
    Nowhere(Status),
    InScope(usize),
}

impl Communicator {
    /// Runs `body`, which may start operations on borrowed buffers, and then waits for them all.
    ///
    /// It fails with the first error of an operation that `body` did not wait for itself. The
    /// receives that have not matched by then are cancelled. So they are if `body` panics; if the
    /// other transfers do not then end within a second, the rank leaves the job as failed.
    ///
    /// ```
    /// # rankwire::local(2, |world| -> rankwire::Result<()> {
    /// let (other, mine, mut theirs) = (1 - world.rank(), [world.rank(); 4], [9; 4]);
    /// world.scope(|scope| {
    ///     scope.isend(&mine, other, 0);
    ///     scope.irecv(&mut theirs, other, 0);
    /// })?;
    /// assert_eq!(theirs, [other; 4]);
    /// # Ok(()) }).unwrap().into_iter().for_each(Result::unwrap);
    /// ```
    #[inline]
    pub fn scope<'env, R>(
        &'env self,
        body: impl for<'scope> FnOnce(&'scope Scope<'scope, 'env>) -> R,
    ) -> Result<R> {
        let flights = RefCell::new(SPARE_FLIGHTS.try_with(Cell::take).unwrap_or_default());
        let scope = Scope { context: &self.context, flights, lifetime: PhantomData };
        let guard = Unwinding { context: &self.context, flights: &scope.flights };
        let value = body(&scope);
        std::mem::forget(guard);
        abort_on_panic(|| finish(&self.context, scope.flights.take())).map(|()| value)
    }
}

fn finish(context: &Context, mut flights: Slots<RequestState>) -> Result<()> {
    let mut entered = context.progress.enter();
    entered.flush();
    let has_failed =
        |request_state: &RequestState| matches!(request_state, RequestState::Ended(Err(_)));
    let failed = flights.keys().find(|&key| has_failed(&flights[key]));
    let (mut key, mut alone_since) = (0, None);
    let failed = failed.or_else(|| {
        entered.wait(|state| {
            while key < flights.room() {
                if let Some(request_state) = flights.get_mut(key) {
                    if !request_state.update_blocked(context, state, &mut alone_since) {
                        return Step::Waiting;
                    } else if has_failed(request_state) {
                        return Step::Done(Some(key));
                    }
                }
                key += 1;
            }
            Step::Done(None)
        })
    });
    let outcome = failed.map(|key| flights.remove(key).into_outcome());
    if outcome.is_some() {
        wind_down(context, &mut entered, &mut flights, None);
    }
    drop(entered);
    if flights.room() <= KEPT_FLIGHTS {
        flights.clear();
        let _ = SPARE_FLIGHTS.try_with(|spare| spare.set(flights));
    }
    outcome.transpose().map(drop)
}

/// Cancels what can be, and waits for the rest.
#[cold]
fn wind_down(
    context: &Context,
    entered: &mut Entered<'_>,
    flights: &mut Slots<RequestState>,
    deadline: Option<Instant>,
) {
    for id in flights.keys().filter_map(|key| flights[key].id()) {
        entered.cancel(id);
    }
    for key in flights.keys().collect::<Vec<_>>() {
        let request_state = &mut flights[key];
        entered.wait(|state| {
            if deadline.is_some_and(|deadline| Instant::now() > deadline) {
                let cause = "this rank panicked while its transfers were under way";
                state.worker.engine.abandon(Fault::Transport(cause.into()));
            }
            let is_over = request_state.update_blocked(context, state, &mut None);
            Step::from(is_over.then_some(()))
        });
    }
}

/// Keeps a panic from ending the borrows early.
struct Unwinding<'a> {
    context: &'a Context,
    flights: &'a RefCell<Slots<RequestState>>,
}

impl Drop for Unwinding<'_> {
    fn drop(&mut self) {
        let deadline = Some(Instant::now() + PATIENCE_IN_PANIC);
        let mut entered = self.context.progress.enter();
        wind_down(self.context, &mut entered, &mut self.flights.take(), deadline);
    }
}

impl<'scope> Scope<'scope, '_> {
    /// Starts a send, as [`Communicator::isend`] does.
    #[inline]
    pub fn isend(
        &'scope self,
        buffer: impl BorrowedBuffer + 'scope,
        to: usize,
        tag: u32,
    ) -> ScopedRequest<'scope> {
        self.keep(self.context.start_send(&mut buffer.lend_spread(), to, tag, NONBLOCKING).0)
    }

    /// Starts a send that ends only after a receive has matched it.
    pub fn issend(
        &'scope self,
        buffer: impl BorrowedBuffer + 'scope,
        to: usize,
        tag: u32,
    ) -> ScopedRequest<'scope> {
        let mode = synchronous(NONBLOCKING);
        self.keep(self.context.start_send(&mut buffer.lend_spread(), to, tag, mode).0)
    }

    /// Starts a receive, as [`Communicator::irecv`] does.
    #[inline]
    pub fn irecv(
        &'scope self,
        mut buffer: impl BorrowedBuffer + BufferMut + 'scope,
        from: impl Into<Source>,
        tag: impl Into<Tag>,
    ) -> ScopedRequest<'scope> {
        let mut loan = buffer.lend_spread_mut();
        self.keep(self.context.start_receive(&mut loan, from.into(), tag.into()))
    }

    #[inline(always)]
    fn keep(&'scope self, request_state: RequestState) -> ScopedRequest<'scope> {
        let place = match request_state {
            RequestState::Ended(Ok(status)) => Place::Nowhere(status),
            request_state => {
                Place::InScope(self.flights.borrow_mut().insert_with(|| request_state))
            }
        };
        ScopedRequest { context: self.context, flights: &self.flights, place }
    }
}

impl ScopedRequest<'_> {
    /// Blocks until the operation has ended. Its error is then no longer the scope's.
    pub fn wait(mut self) -> Result<Status> {
        crate::wait_all(std::slice::from_mut(&mut self));
        match self.place {
            Place::Nowhere(status) => Ok(status),
            Place::InScope(key) => self.flights.borrow_mut().remove(key).into_outcome(),
        }
    }

    /// Makes progress, and says whether the operation has ended, so that `wait` will not block.
    pub fn test(&mut self) -> bool {
        crate::test_all(std::slice::from_mut(self))
    }

    /// As [`Request::cancel`](crate::Request::cancel): the status, if it was too late.
    pub fn cancel(self) -> Result<Option<Status>> {
        let is_cancelled = match self.place {
            Place::Nowhere(_) => false,
            Place::InScope(key) => self.flights.borrow()[key]
                .id()
                .is_some_and(|id| self.context.progress.enter().cancel(id)),
        };
        let outcome = self.wait();
        if is_cancelled { Ok(None) } else { outcome.map(Some) }
    }
}

impl sealed::Sealed for ScopedRequest<'_> {
    fn with_request(&mut self, visit: &mut sealed::Visit<'_>) -> bool {
        let place = sealed::Place(self.context);
        match self.place {
            Place::Nowhere(status) => visit(place, &mut RequestState::Ended(Ok(status))),
            Place::InScope(key) => visit(place, &mut self.flights.borrow_mut()[key]),
        }
    }

    fn settle(&mut self) {}
}

impl Pending for ScopedRequest<'_> {}

impl fmt::Debug for Scope<'_, '_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scope").finish_non_exhaustive()
    }
}

impl fmt::Debug for ScopedRequest<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ScopedRequest").finish_non_exhaustive()
    }
}

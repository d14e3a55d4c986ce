//! Requests that end with a value, where others give a buffer back.

use std::fmt;
use std::pin::Pin;
use std::task::{self, Poll};

use super::sealed::{Sealed, Visit};
use super::{Held, Pending, Request, test_all};
use crate::topology::{Agreed, Agreeing, Duplicating, Shrinking};
use crate::{Communicator, Error, Result};

/// A call under way that ends with a `T`. It borrows nothing.
///
/// Like a [`Request`], it has started already and goes on whether or not anyone waits. Await it on
/// any executor, or call [`wait`](Self::wait). Awaiting `&mut operation` loses nothing when `select!`
/// takes another branch. Once that has given the result, waiting again panics.
///
/// Dropping it does not block or cancel. It still does its part for the other ranks, and its result
/// is discarded.
#[must_use = "only an operation's end gives its result and shows its errors"]
pub struct Operation<T>(Option<Box<dyn Work<T>>>);

trait Work<T>: Send {
    fn request(&mut self) -> &mut dyn Pending;

    /// Blocks unless the request has ended.
    fn finish(self: Box<Self>) -> Result<T>;
}

impl<T, P: Pending + Send, F: FnOnce(P) -> Result<T> + Send> Work<T> for (P, F) {
    fn request(&mut self) -> &mut dyn Pending {
        &mut self.0
    }

    fn finish(self: Box<Self>) -> Result<T> {
        (self.1)(self.0)
    }
}

impl<T> Operation<T> {
    /// `finish` waits for the request, and makes the result. It runs on the caller's thread.
    pub(crate) fn new<P: Pending + Send + 'static>(
        request: P,
        finish: impl FnOnce(P) -> Result<T> + Send + 'static,
    ) -> Self {
        Self(Some(Box::new((request, finish))))
    }

    /// One that could not be started.
    pub(crate) fn failed(error: Error) -> Self
    where
        T: 'static,
    {
        let request = Request::failed(Held::new((), false), error.clone());
        Self::new(request, |_| Err(error))
    }

    /// Blocks until it has ended.
    pub fn wait(mut self) -> Result<T> {
        self.finish()
    }

    /// Makes progress, and says whether it has ended, so that `wait` will not block.
    pub fn test(&mut self) -> bool {
        test_all(std::slice::from_mut(self))
    }

    fn finish(&mut self) -> Result<T> {
        self.0.take().expect("the operation was waited for already").finish()
    }
}

impl<T> Future for Operation<T> {
    type Output = Result<T>;

    fn poll(self: Pin<&mut Self>, task: &mut task::Context<'_>) -> Poll<Result<T>> {
        let this = self.get_mut();
        match this.with_request(&mut |place, request| request.poll(place.0, task).is_ready()) {
            true => Poll::Ready(this.finish()),
            false => Poll::Pending,
        }
    }
}

impl<T> Sealed for Operation<T> {
    fn with_request(&mut self, visit: &mut Visit<'_>) -> bool {
        self.0.as_mut().is_none_or(|work| work.request().with_request(visit))
    }

    fn settle(&mut self) {
        self.0.iter_mut().for_each(|work| work.request().settle());
    }
}

impl<T> Pending for Operation<T> {}

impl<T> fmt::Debug for Operation<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Operation").finish_non_exhaustive()
    }
}

macro_rules! awaitable {
    ($($request:ty => $result:ty),*) => {$(
        impl IntoFuture for $request {
            type Output = Result<$result>;
            type IntoFuture = Operation<$result>;

            fn into_future(self) -> Self::IntoFuture {
                Operation::new(self, Self::wait)
            }
        }
    )*};
}

awaitable!(Duplicating => Communicator, Shrinking => Communicator, Agreeing => Agreed);

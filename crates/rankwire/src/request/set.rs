//! Waits for, and tests, several requests at once.

use std::sync::Arc;
use std::time::Instant;

use self::binding::has_ended;
use super::Flight;
use crate::progress::{Progress, State, Step};

pub(crate) mod sealed {
    use crate::communicator::Context;
    use crate::request::Flight;

    /// The communicator of a flight.
    pub struct Place<'a>(pub(crate) &'a Context);

    pub(crate) type Visit<'a> = dyn FnMut(Place<'_>, &mut Flight) -> bool + 'a;

    pub(crate) trait Sealed {
        /// What `visit` says, or true if nothing is left to do.
        fn with_flight(&mut self, visit: &mut Visit<'_>) -> bool;

        /// Says that the rank has been flushed, so that an ended request needs it no more.
        fn settle(&mut self);
    }
}

/// A [`Request`](crate::Request) or a [`ScopedRequest`](crate::ScopedRequest).
///
/// Requests of different types mix as `&mut dyn Pending`.
pub trait Pending: sealed::Sealed {}

impl<P: Pending + ?Sized> Pending for &mut P {}

impl<P: Pending + ?Sized> sealed::Sealed for &mut P {
    #[inline]
    fn with_flight(&mut self, visit: &mut sealed::Visit<'_>) -> bool {
        (**self).with_flight(visit)
    }

    #[inline]
    fn settle(&mut self) {
        (**self).settle();
    }
}

/// Blocks until every request has ended. Their `wait` then gives each outcome at once.
#[inline]
pub fn wait_all(mut requests: &mut [impl Pending]) {
    while let Some(progress) = first_rank(requests) {
        let (mut ended, mut alone_since) = (0, None);
        let mut entered = progress.enter();
        entered.flush();
        entered.wait(|state| {
            while let Some(request) = requests.get_mut(ended) {
                let mut is_foreign = false;
                let has_ended = request.with_flight(&mut |place, flight| {
                    is_foreign = !Arc::ptr_eq(&place.0.progress, &progress);
                    !is_foreign && flight.update_blocked(place.0, state, &mut alone_since)
                });
                if !has_ended {
                    return Step::from(is_foreign.then_some(()));
                }
                ended += 1;
            }
            Step::Done(())
        });
        drop(entered);
        let (done, rest) = requests.split_at_mut(ended);
        done.iter_mut().for_each(|request| request.settle());
        requests = rest;
    }
}

/// Blocks until a request has ended, and gives the index of the first that has. `None` if there
/// are no requests. Take that one out before calling again.
///
/// A request whose peer has finalized is passed over, and fails only if no other can end.
pub fn wait_any(requests: &mut [impl Pending]) -> Option<usize> {
    while !requests.is_empty() {
        let Some(progress) = first_rank(requests) else { return Some(0) };
        // Requests of several ranks of one process have no lock in common to wait under.
        let found = wait_at(&progress, requests, || false, |_, _| true);
        if let Some(index) = found.or_else(|| test_any(requests)) {
            return Some(index);
        }
        let is_unmatchable = |request: &mut _| {
            !has_ended(request)
                && sealed::Sealed::with_flight(request, &mut |_, flight| {
                    matches!(flight, Flight::Unmatchable(_))
                })
        };
        if requests.iter_mut().all(is_unmatchable) {
            wait_all(&mut requests[..1]);
        }
        std::thread::yield_now();
    }
    None
}

/// Blocks until a request has ended. If none ever can, the first fails once `may_fail` agrees.
/// `None` if the wait `is_interrupted`, or some request is another rank's.
fn wait_at(
    progress: &Arc<Progress>,
    requests: &mut [impl Pending],
    is_interrupted: impl Fn() -> bool,
    may_fail: impl Fn(&State, &mut Option<Instant>) -> bool,
) -> Option<usize> {
    let (mut entered, mut alone_since) = (progress.enter(), None);
    entered.flush();
    entered.wait(|state| {
        let (mut has_foreign, mut all_are_stuck) = (false, !requests.is_empty());
        let found = requests.iter_mut().position(|request| {
            request.with_flight(&mut |place, flight| {
                if !Arc::ptr_eq(&place.0.progress, progress) {
                    has_foreign = true;
                    return false;
                }
                flight.update(place.0, state);
                all_are_stuck = all_are_stuck && flight.is_stuck(state, &mut alone_since);
                flight.has_ended()
            })
        });
        if found.is_some() || has_foreign || is_interrupted() {
            return Step::Done(found);
        }
        let has_failed = all_are_stuck
            && may_fail(state, &mut alone_since)
            && requests[0].with_flight(&mut |place, flight| {
                flight.update_blocked(place.0, state, &mut alone_since)
            });
        has_failed.then_some(Some(0)).into()
    })
}

/// For a binding whose requests other threads may cancel or complete.
pub mod binding {
    use super::Pending;
    use crate::Communicator;

    /// Whether a test or a wait has seen the request end. It makes no progress.
    pub fn has_ended(request: &mut impl Pending) -> bool {
        request.with_flight(&mut |_, flight| flight.has_ended())
    }

    /// As [`wait_any`](crate::wait_any) for the requests of one rank, but gives `None` once it
    /// `is_interrupted`. That is asked under the rank's lock, and [`wake`] follows its change.
    ///
    /// A wait that only an interruption can end fails if the rank has no other calling thread,
    /// unless the interruption `is_promised`.
    pub fn wait_any_or(
        ranks: &Communicator,
        requests: &mut [impl Pending],
        is_interrupted: impl Fn() -> bool,
        is_promised: bool,
    ) -> Option<usize> {
        super::wait_at(&ranks.context.progress, requests, is_interrupted, |state, since| {
            !is_promised && state.desk.has_one_caller(since)
        })
    }

    /// Has the rank's sleeping threads look again at what they wait for.
    pub fn wake(ranks: &Communicator) {
        drop(ranks.context.progress.enter());
    }
}

/// Makes progress, and says whether every request has ended.
pub fn test_all(requests: &mut [impl Pending]) -> bool {
    update(requests);
    requests.iter_mut().all(has_ended)
}

/// Makes progress, and gives the index of the first request that has ended.
pub fn test_any(requests: &mut [impl Pending]) -> Option<usize> {
    update(requests);
    requests.iter_mut().position(has_ended)
}

/// The rank of the first request that still needs one.
#[inline]
fn first_rank(requests: &mut [impl Pending]) -> Option<Arc<Progress>> {
    let mut found = None;
    requests.iter_mut().all(|request| {
        request.with_flight(&mut |place, _| {
            found = Some(Arc::clone(&place.0.progress));
            false
        })
    });
    found
}

/// Polls once for each run of requests of one rank, and takes over their outcomes.
fn update(mut requests: &mut [impl Pending]) {
    while let Some(progress) = first_rank(requests) {
        let mut entered = progress.enter();
        let moved = entered.poll();
        let state: &mut State = &mut entered;
        let mut all_ended = true;
        let mut is_own = |request: &mut _| {
            sealed::Sealed::with_flight(request, &mut |place, flight| {
                let is_own = Arc::ptr_eq(&place.0.progress, &progress);
                all_ended &= is_own && flight.update(place.0, state) && flight.has_ended();
                is_own
            })
        };
        let own = requests.iter_mut().position(|it| !is_own(it)).unwrap_or(requests.len());
        drop(entered);
        if !moved && !all_ended {
            progress.give_way();
        }
        let (done, rest) = requests.split_at_mut(own);
        done.iter_mut().for_each(|request| request.settle());
        requests = rest;
    }
}

//! Waits for, and tests, several requests at once.

use std::sync::Arc;

use crate::progress::{Progress, Standing, State, Step};

pub(crate) mod sealed {
    use crate::communicator::Context;
    use crate::request::RequestState;

    /// The communicator of a request.
    pub struct Place<'a>(pub(crate) &'a Context);

    pub(crate) type Visit<'a> = dyn FnMut(Place<'_>, &mut RequestState) -> bool + 'a;

    pub(crate) trait Sealed {
        /// What `visit` says, or true if nothing is left to do.
        fn with_request(&mut self, visit: &mut Visit<'_>) -> bool;

        /// Says that the rank has been flushed, so that an ended request needs it no more.
        fn settle(&mut self);
    }
}

/// Something under way, such as a [`Request`](crate::Request), an [`Operation`](crate::Operation) or a
/// [`ScopedRequest`](crate::ScopedRequest).
///
/// Requests of different types mix as `&mut dyn Pending`.
pub trait Pending: sealed::Sealed {}

impl<P: Pending + ?Sized> Pending for &mut P {}

impl<P: Pending + ?Sized> sealed::Sealed for &mut P {
    #[inline]
    fn with_request(&mut self, visit: &mut sealed::Visit<'_>) -> bool {
        (**self).with_request(visit)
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
                let has_ended = request.with_request(&mut |place, request_state| {
                    is_foreign = !Arc::ptr_eq(&place.0.progress, &progress);
                    !is_foreign && request_state.update_blocked(place.0, state, &mut alone_since)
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
        if let Some(index) = wait_at(&progress, requests).or_else(|| test_any(requests)) {
            return Some(index);
        }
        let is_unmatchable = |request: &mut _| {
            !has_ended(request)
                && sealed::Sealed::with_request(request, &mut |place, request_state| {
                    request_state.update(place.0, &mut place.0.progress.enter())
                        == Standing::Unmatchable
                })
        };
        if requests.iter_mut().all(is_unmatchable) {
            wait_all(&mut requests[..1]);
        }
        std::thread::yield_now();
    }
    None
}

/// Blocks until a request has ended. If none ever can, the first fails. `None` if some request is
/// another rank's.
fn wait_at(progress: &Arc<Progress>, requests: &mut [impl Pending]) -> Option<usize> {
    let (mut entered, mut alone_since, mut seen) = (progress.enter(), None, None);
    entered.flush();
    entered.wait(|state| {
        let endings = Some(state.worker.engine.endings());
        if std::mem::replace(&mut seen, endings) == endings && !state.worker.is_alone() {
            return Step::Waiting;
        }
        let (mut has_foreign, mut all_are_stuck) = (false, true);
        let found = requests.iter_mut().position(|request| {
            request.with_request(&mut |place, request_state| {
                if !Arc::ptr_eq(&place.0.progress, progress) {
                    has_foreign = true;
                    return false;
                }
                let standing = request_state.update(place.0, state);
                all_are_stuck = all_are_stuck
                    && (standing == Standing::Unmatchable
                        || request_state
                            .id()
                            .is_some_and(|id| state.is_deserted(id, &mut alone_since)));
                standing == Standing::Ended
            })
        });
        if found.is_some() || has_foreign {
            return Step::Done(found);
        }
        let has_failed = all_are_stuck
            && requests[0].with_request(&mut |place, request_state| {
                request_state.update_blocked(place.0, state, &mut alone_since)
            });
        has_failed.then_some(Some(0)).into()
    })
}

fn has_ended(request: &mut impl Pending) -> bool {
    request.with_request(&mut |_, request_state| request_state.has_ended())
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
        request.with_request(&mut |place, _| {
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
            sealed::Sealed::with_request(request, &mut |place, request_state| {
                let is_own = Arc::ptr_eq(&place.0.progress, &progress);
                all_ended &= is_own && request_state.update(place.0, state) == Standing::Ended;
                is_own
            })
        };
        let own = requests.iter_mut().position(|it| !is_own(it)).unwrap_or(requests.len());
        if !moved && !all_ended {
            entered.give_way(None);
        } else {
            drop(entered);
        }
        let (done, rest) = requests.split_at_mut(own);
        done.iter_mut().for_each(|request| request.settle());
        requests = rest;
    }
}

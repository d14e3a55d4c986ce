//! The short way of a wait, for messages that have ended well or are about to.

use rankwire::tickets::Counter;

use super::Work;
use super::table::Claim;
use crate::abi::*;
use crate::args::{Handle, Ptr};
use crate::comm;
use crate::environment::is_concurrent;
use crate::registry::Shared;
use crate::status::Status;

/// Ends as many requests at the front of an array as can take the short way, and counts them.
pub fn end_briefly(len: usize, requests: Ptr<Handle>, statuses: Ptr<Status>) -> usize {
    let Some(world) = comm::predefined_as(COMM_WORLD).filter(|_| !is_concurrent()) else {
        return 0;
    };
    if requests.is_null() {
        return 0;
    }
    let mut counter = None;
    for index in 0..len {
        let (request, status) = (requests.at(index), statuses.at(index));
        // SAFETY: the program makes one call at a time.
        let claim = request.get().ok().and_then(|handle| unsafe { Claim::alone(handle) });
        let Some(mut claim) = claim else { return index };
        match &claim.work {
            &Some(Work::Sent { to, tag, len }) => _ = Status::new(to, tag, len).write(status),
            // A communicator's end makes calls, which the counter's lock forbids.
            Some(Work::Brief { comm, ticket }) if !comm.is_last() => {
                let counter = counter.get_or_insert_with(|| Counter::open(&world.ranks));
                // SAFETY: the ticket goes below.
                let Some(landed) = (unsafe { counter.redeem(&comm.ranks, ticket) }) else {
                    return index;
                };
                _ = Status::of(landed, usize::MAX).write(status);
                if matches!(comm, Shared::Made(_)) {
                    claim.work = None;
                }
            }
            _ => return index,
        }
        // What is left holds nothing, and dropping it would cost a call.
        std::mem::forget(claim.work.take());
        if claim.recipe.is_none() {
            if let Some(comm) = claim.comm.release()
                && comm.is_last()
            {
                // The lock goes before the communicator does.
                counter = None;
            }
            // SAFETY: the program makes one call at a time.
            unsafe { claim.vacate_alone() };
            _ = request.set(REQUEST_NULL);
        }
    }
    len
}

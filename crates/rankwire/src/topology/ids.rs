//! The ids that keep communicators' messages apart, and the state that goes with each.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use rankwire_core::collective::Topology;
use rankwire_core::{FIRST_SHARED_ID, SharedIds};
use spin::mutex::SpinMutex;

use crate::collective::{Channel, Workshop};
use crate::communicator::Groups;
use crate::progress::MOST_WORKERS;
use crate::{Communicator, Error, ErrorKind, Result};

/// Carries the messages by which a group founds a communicator without the other ranks.
pub(crate) const FOUNDERS_ID: u32 = u32::MAX - 1;

/// Offered by a rank whose share is used up. Either outbids every id.
const NO_JOBS_ID: u64 = u64::MAX;
const NO_SHARED_ID: u64 = u64::MAX - 1;

/// Hands out ids.
///
/// Every rank of the job owns a share of the job's ids and never gives one out twice. So threads need no
/// agreement, and a message left over from a freed communicator cannot reach a new one.
#[derive(Default)]
pub(crate) struct ContextIds {
    given_out: AtomicU64,
    /// Those of the communicators that span jobs.
    shared: Mutex<SharedIds>,
    /// By worker.
    workshops: [OnceLock<Arc<SpinMutex<Workshop>>>; MOST_WORKERS],
}

impl Communicator {
    /// Makes the state of this communicator's collectives, unless it has been.
    #[inline(always)]
    pub(crate) fn make_channel(&self) {
        let context = &**self.context.whole();
        context.channel.get_or_init(|| {
            if self.spans_jobs() {
                context.topology.get_or_init(|| self.topology_across_jobs());
            }
            Box::new(context.progress.guard(Channel::new(context, &self.membership.nodes)))
        });
    }

    /// The job's own map of nodes knows nothing of other jobs.
    #[cold]
    fn topology_across_jobs(&self) -> Topology {
        let nodes: Vec<usize> = self.nodes_of_members().collect();
        match self.context.whole().groups {
            Groups::Joined(first) => Topology::of_two_groups(&nodes, first),
            _ => Topology::new(nodes),
        }
    }

    #[inline]
    pub(crate) fn workshop(&self) -> &Arc<SpinMutex<Workshop>> {
        self.membership.context_ids.workshops[self.context.progress.index].get_or_init(Arc::default)
    }

    /// An id out of this rank's share if it is its turn to give one, and otherwise 0. The members
    /// take turns, so that their shares last equally long.
    pub(super) fn offer_id(&self) -> u64 {
        self.make_channel();
        let context = self.context.whole();
        let calls = context.progress.enter().worker.cells.ro(context.channel()).next_number();
        let turn = context.id as usize / 2 + calls as usize;
        if turn % context.members.len() == context.rank { self.take_id() } else { 0 }
    }

    /// An id out of this rank's share, that none of this communicator's ranks has.
    pub(super) fn take_id(&self) -> u64 {
        match self.spans_jobs() {
            true => self.shared_ids().take(self.context.id).unwrap_or(NO_SHARED_ID),
            false => self.take_jobs_id(),
        }
    }

    pub(super) fn shared_ids(&self) -> MutexGuard<'_, SharedIds> {
        self.membership.context_ids.shared.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// An id out of this rank's share, that no rank of its job has.
    pub(super) fn take_jobs_id(&self) -> u64 {
        let membership = &self.membership;
        let round = membership.context_ids.given_out.fetch_add(1, Relaxed) + 1;
        let id = 2 * (round * membership.nodes.size() as u64 + membership.rank as u64);
        if id < FIRST_SHARED_ID.into() { id } else { NO_JOBS_ID }
    }
}

/// The id that was offered, if messages can carry it.
pub(super) fn accept_id(offered: u64) -> Result<u32> {
    u32::try_from(offered).ok().filter(|&id| id < super::FIRST_RESERVED).ok_or_else(|| {
        let text = match offered {
            NO_JOBS_ID => "the job has made about 2^30 communicators, which is the limit; reuse them",
            NO_SHARED_ID => "these jobs have made all the communicators that one connection allows; reuse them, or connect again",
            _ => "a rank has made about 70,000 connections to other jobs, which is the limit",
        };
        Error::new(ErrorKind::Limit, text)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn running_out_of_ids_is_an_error_on_every_rank() {
        let last_rounds = |world: Communicator| {
            world.membership.context_ids.given_out.store((1 << 29) - 4, Relaxed);
            let made = std::iter::from_fn(|| world.duplicate().ok()).take(10).count();
            assert!((1..10).contains(&made), "{made} communicators");
            for error in [world.duplicate().unwrap_err(), world.split(0, 0).unwrap_err()] {
                assert_eq!(error.kind(), ErrorKind::Limit);
                assert!(error.to_string().contains("about 2^30 communicators"), "{error}");
            }
            world.barrier().unwrap();
        };
        crate::local(2, last_rounds).unwrap();
    }
}

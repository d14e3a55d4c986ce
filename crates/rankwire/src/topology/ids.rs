//! The ids that keep communicators' messages apart, and the state that goes with each.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use spin::mutex::SpinMutex;

use crate::collective::{Channel, Workshop};
use crate::progress::MOST_WORKERS;
use crate::{Communicator, Error, ErrorKind, Result};

/// Carries the messages by which a group founds a communicator without the other ranks.
pub(crate) const FOUNDERS_ID: u32 = u32::MAX - 1;

/// Hands out ids.
///
/// Every rank of the job owns a share of all ids and never gives one out twice. So threads need no
/// agreement, and a message left over from a freed communicator cannot reach a new one.
#[derive(Default)]
pub(crate) struct ContextIds {
    given_out: AtomicU64,
    /// By worker.
    workshops: [OnceLock<Arc<SpinMutex<Workshop>>>; MOST_WORKERS],
}

impl Communicator {
    /// Makes the state of this communicator's collectives, unless it has been.
    #[inline(always)]
    pub(crate) fn make_channel(&self) {
        let context = &**self.context.whole();
        let make =
            || Box::new(context.progress.guard(Channel::new(context, &self.membership.nodes)));
        context.channel.get_or_init(make);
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

    /// An id out of this rank's share.
    pub(super) fn take_id(&self) -> u64 {
        let membership = &self.membership;
        let round = membership.context_ids.given_out.fetch_add(1, Relaxed) + 1;
        2 * (round * membership.nodes.size() as u64 + membership.rank as u64)
    }
}

/// The id that was offered, if messages can carry it.
pub(super) fn accept_id(offered: u64) -> Result<u32> {
    u32::try_from(offered).ok().filter(|&id| id < super::FIRST_RESERVED).ok_or_else(|| {
        let text = "the job has made about 2^31 communicators, which is the limit; reuse them";
        Error::new(ErrorKind::Limit, text)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn running_out_of_ids_is_an_error_on_every_rank() {
        let last_rounds = |world: Communicator| {
            world.membership.context_ids.given_out.store((1 << 30) - (1 << 20) - 4, Relaxed);
            let made = std::iter::from_fn(|| world.duplicate().ok()).take(10).count();
            assert!((1..10).contains(&made), "{made} communicators");
            for error in [world.duplicate().unwrap_err(), world.split(0, 0).unwrap_err()] {
                assert_eq!(error.kind(), ErrorKind::Limit);
                assert!(error.to_string().contains("about 2^31 communicators"), "{error}");
            }
            world.barrier().unwrap();
        };
        crate::local(2, last_rounds).unwrap();
    }
}

//! Makes a communicator among the members of a group alone, with no collective of any other.

use std::hash::{BuildHasher, Hash};
use std::sync::Arc;

use rustc_hash::FxBuildHasher;

use super::ids::{FOUNDERS_ID, accept_id};
use super::{Group, decide};
use crate::communicator::Members;
use crate::progress::Progress;
use crate::{Communicator, Error, Result};

impl Communicator {
    /// As [`create`](Self::create), but only the group's members call it, and no collective of
    /// this communicator takes place. A rank outside the group gets `None` at once.
    ///
    /// The members pass the same `tag`, which tells apart calls that threads make at one time.
    pub fn create_among(&self, group: &Group, tag: u32) -> Result<Option<Self>> {
        self.refuse_inter("create_among")?;
        if group.in_job().any(|rank| self.place_of(rank).is_none()) {
            let text = "create_among: the group has ranks that the communicator lacks";
            return Err(Error::invalid(text));
        }
        let worker = Arc::clone(&self.context.progress);
        self.found("create_among", worker, &group.members, (self.context.id, tag))
    }

    /// As [`create_among`](Self::create_among), for any group of the job's ranks. Its members may
    /// call it on different communicators.
    pub fn create_from_group(&self, group: &Group, tag: &[u8]) -> Result<Option<Self>> {
        self.found("create_from_group", self.first_worker(), &group.members, tag)
    }

    /// Makes a communicator of this rank alone. It sends no message.
    pub fn alone(&self) -> Result<Self> {
        let members = Members::listed(vec![self.membership.rank as u32]);
        Ok(self.joined(accept_id(self.take_id())?, members).expect("this rank is the member"))
    }

    /// The worker of a communicator that has no one parent.
    pub(super) fn first_worker(&self) -> Arc<Progress> {
        Arc::clone(self.membership.workers.get(0).expect("a rank starts with a worker"))
    }

    /// The first member picks the id, which goes down a binary tree.
    fn found(
        &self,
        call: &str,
        worker: Arc<Progress>,
        members: &Members,
        terms: impl Hash,
    ) -> Result<Option<Self>> {
        let Some(founders) = self.joined_at(worker, FOUNDERS_ID, members.clone()) else {
            return Ok(None);
        };
        let digest = FxBuildHasher.hash_one((terms, members));
        let (rank, label, mut ballot) = (founders.rank(), label_of(digest), [0, digest, !digest]);
        let heard = match rank.checked_sub(1) {
            Some(before) => founders.recv(&mut ballot[..2], before / 2, label).map(drop),
            None => {
                ballot[0] = self.take_id();
                Ok(())
            }
        };
        let mut children = 2 * rank + 1..founders.size().min(2 * rank + 3);
        heard
            .and_then(|()| {
                children.try_for_each(|to| founders.send(&ballot[..2], to, label).map(drop))
            })
            .map_err(|error| error.during(call))?;
        Ok(Some(founders.twin(decide(call, ballot)?)))
    }
}

/// The tag of the founders' messages for a call with this digest.
pub(super) fn label_of(digest: u64) -> u32 {
    (digest >> 33) as u32
}

impl Hash for Members {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        match self {
            Self::First(size) => size.hash(state),
            Self::Listed { in_job, .. } => in_job.hash(state),
        }
    }
}

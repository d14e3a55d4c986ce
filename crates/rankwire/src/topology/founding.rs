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
        self.found("create_among", worker, &group.members, (self.context.id, tag), || {
            self.take_id()
        })
    }

    /// As [`create_among`](Self::create_among), for any group. Its members may
    /// call it on different communicators.
    pub fn create_from_group(&self, group: &Group, tag: &[u8]) -> Result<Option<Self>> {
        self.found_alone("create_from_group", &group.members, tag)
    }

    /// Makes the communicator of a group that may have no parent in common.
    pub(super) fn found_alone(
        &self,
        call: &str,
        members: &Members,
        terms: impl Hash,
    ) -> Result<Option<Self>> {
        if !self.membership.spans_jobs(members) {
            return self.found(call, self.first_worker(), members, terms, || self.take_jobs_id());
        }
        let founders = self.joined_at(self.first_worker(), FOUNDERS_ID, members.clone());
        let found = |founders: Self| {
            let block = founders.claim_block(label_of(self.digest(members, terms)))?;
            Ok(founders.twin(block))
        };
        founders.map(found).transpose().map_err(|error: Error| error.during(call))
    }

    /// The first of a block of ids that all the founders have claimed.
    fn claim_block(&self, label: u32) -> Result<u32> {
        let mut skipped = 0;
        for attempt in 2.. {
            let proposal = self.shared_ids().propose(skipped);
            let block = accept_id(self.highest(proposal, label)?)?;
            let is_ours = self.shared_ids().claim(block.into(), self.rank(), self.size());
            if self.highest((!is_ours).into(), label)? == 0 {
                return Ok(block);
            }
            // Calls that have collided must not try the same block again.
            skipped = FxBuildHasher.hash_one((label, attempt)) as usize % attempt;
        }
        unreachable!("each attempt uses up a block")
    }

    /// The greatest of the founders' values. It goes up a binary tree, and down again.
    fn highest(&self, mut value: u64, label: u32) -> Result<u64> {
        for child in self.children() {
            let mut theirs = 0_u64;
            self.recv(&mut theirs, child, label)?;
            value = value.max(theirs);
        }
        if let Some(before) = self.rank().checked_sub(1) {
            self.send(&value, before / 2, label)?;
            self.recv(&mut value, before / 2, label)?;
        }
        self.children().try_for_each(|child| self.send(&value, child, label).map(drop))?;
        Ok(value)
    }

    fn children(&self) -> std::ops::Range<usize> {
        2 * self.rank() + 1..self.size().min(2 * self.rank() + 3)
    }

    /// The same on all members, though each numbers the ranks of other jobs in its own way.
    fn digest(&self, members: &Members, terms: impl Hash) -> u64 {
        if !self.membership.spans_jobs(members) {
            return FxBuildHasher.hash_one((terms, members));
        }
        let names: Vec<_> = members.iter().map(|peer| self.membership.name_of(peer)).collect();
        FxBuildHasher.hash_one((terms, names))
    }

    /// Makes a communicator of this rank alone. It sends no message.
    pub fn alone(&self) -> Result<Self> {
        let members = Members::listed(vec![self.membership.rank as u32]);
        Ok(self.joined(accept_id(self.take_id())?, members).expect("this rank is the member"))
    }

    /// The worker of a communicator that has no one parent.
    pub(super) fn first_worker(&self) -> Arc<Progress> {
        Arc::clone(self.membership.workers.first())
    }

    /// The first member picks the id, which goes down a binary tree.
    fn found(
        &self,
        call: &str,
        worker: Arc<Progress>,
        members: &Members,
        terms: impl Hash,
        take_id: impl FnOnce() -> u64,
    ) -> Result<Option<Self>> {
        let Some(founders) = self.joined_at(worker, FOUNDERS_ID, members.clone()) else {
            return Ok(None);
        };
        let digest = self.digest(members, terms);
        let (rank, label, mut ballot) = (founders.rank(), label_of(digest), [0, digest, !digest]);
        let heard = match rank.checked_sub(1) {
            Some(before) => founders.recv(&mut ballot[..2], before / 2, label).map(drop),
            None => {
                ballot[0] = take_id();
                Ok(())
            }
        };
        heard
            .and_then(|()| {
                founders
                    .children()
                    .try_for_each(|to| founders.send(&ballot[..2], to, label).map(drop))
            })
            .map_err(|error| {
                error.into_cause().during(format_args!("rank {}: {call}", self.rank()))
            })?;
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

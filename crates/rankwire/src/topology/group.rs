//! Ordered sets of a job's ranks, and their algebra.

use std::fmt;

use crate::communicator::Members;
use crate::{Error, Result};

/// An ordered set of the job's ranks, from [`Communicator::group`](crate::Communicator::group).
///
/// Its members are numbered from 0. Nothing here sends a message. Groups are equal if they have
/// the same members in the same order.
#[derive(Clone)]
pub struct Group {
    pub(super) members: Members,
    /// The job's rank of the process that holds it.
    holder: u32,
}

impl Group {
    pub(super) fn new(members: Members, holder: u32) -> Self {
        Self { members, holder }
    }

    /// The number of members.
    pub fn size(&self) -> usize {
        self.members.len()
    }

    /// This rank's number, if it is a member.
    pub fn rank(&self) -> Option<usize> {
        self.place_of(self.holder)
    }

    /// The number in `other` of this group's member `rank`, if it is in that too.
    pub fn translate(&self, rank: usize, other: &Self) -> Result<Option<usize>> {
        Ok(other.place_of(self.member(rank)?))
    }

    /// The members that are named, in the order given. Each may be named once.
    pub fn include(&self, ranks: impl IntoIterator<Item = usize>) -> Result<Self> {
        let mut is_named = vec![false; self.size()];
        let take = |rank| match self.member(rank)? {
            _ if std::mem::replace(&mut is_named[rank], true) => {
                Err(Error::invalid(format!("rank {rank} of the group is named twice")))
            }
            member => Ok(member),
        };
        Ok(self.of(ranks.into_iter().map(take).collect::<Result<Vec<_>>>()?))
    }

    /// The members that are not named. Each may be named once.
    pub fn exclude(&self, ranks: impl IntoIterator<Item = usize>) -> Result<Self> {
        Ok(self.difference(&self.include(ranks)?))
    }

    /// This group's members, and then those that only `other` has.
    pub fn union(&self, other: &Self) -> Self {
        self.of(self.in_job().chain(other.in_job().filter(|&rank| !self.has(rank))))
    }

    /// The members that `other` has too, in this group's order.
    pub fn intersection(&self, other: &Self) -> Self {
        self.of(self.in_job().filter(|&rank| other.has(rank)))
    }

    /// The members that `other` lacks, in this group's order.
    pub fn difference(&self, other: &Self) -> Self {
        self.of(self.in_job().filter(|&rank| !other.has(rank)))
    }

    /// Whether both have the same members, in any order.
    pub fn has_same_members(&self, other: &Self) -> bool {
        self.size() == other.size() && self.in_job().all(|rank| other.has(rank))
    }

    /// The job's rank of each member.
    pub(crate) fn in_job(&self) -> impl Iterator<Item = u32> {
        self.members.iter()
    }

    fn of(&self, in_job: impl IntoIterator<Item = u32>) -> Self {
        Self::new(Members::listed(in_job.into_iter().collect()), self.holder)
    }

    fn member(&self, rank: usize) -> Result<u32> {
        if rank >= self.size() {
            let text = format!("there is no rank {rank} in a group of {}", self.size());
            return Err(Error::new(crate::ErrorKind::InvalidRank, text));
        }
        self.members.in_job(rank)
    }

    fn place_of(&self, in_job: u32) -> Option<usize> {
        self.members.position(in_job).map(|rank| rank as usize)
    }

    fn has(&self, in_job: u32) -> bool {
        self.place_of(in_job).is_some()
    }
}

impl PartialEq for Group {
    fn eq(&self, other: &Self) -> bool {
        self.in_job().eq(other.in_job())
    }
}

impl Eq for Group {}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Group")?;
        f.debug_list().entries(self.in_job()).finish()
    }
}

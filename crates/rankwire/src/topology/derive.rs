//! Makes communicators from another.

use std::hash::BuildHasher;
use std::sync::Arc;

use rustc_hash::FxBuildHasher;

use super::Group;
use super::ids::{FOUNDERS_ID, accept_id};
use crate::collective::{InPlace, Op};
use crate::communicator::Members;
use crate::progress::Progress;
use crate::{Communicator, Error, ErrorKind, Result};

/// A rank's offer of an id, a digest of its arguments, and that digest's complement.
pub(crate) type Ballot = [u64; 3];

/// The new id, from the greatest of each part of the ranks' ballots.
pub(crate) fn decide(call: &str, most: Ballot) -> Result<u32> {
    if most[1] != !most[2] {
        let text = format!("{call}: the ranks have passed different arguments");
        return Err(Error::new(ErrorKind::Mismatch, text));
    }
    accept_id(most[0])
}

/// New communicators. Each call is a [collective](crate::collective) of this one.
impl Communicator {
    /// The same ranks in the same order, with a message space of their own.
    pub fn duplicate(&self) -> Result<Self> {
        let id = self.agree_on_id("duplicate", ())?;
        Ok(self.twin_at(self.worker_of_child()?, id))
    }

    /// Makes a communicator of the ranks that give the same `color`, ordered by `key` and then by
    /// their rank here.
    pub fn split(&self, color: usize, key: i64) -> Result<Self> {
        Ok(self.split_some(Some(color), key)?.expect("a rank with a color is a member"))
    }

    /// As [`split`](Self::split), but a rank that gives no color joins no communicator.
    pub fn split_some(&self, color: Option<usize>, key: i64) -> Result<Option<Self>> {
        let own = [color.is_some().into(), color.unwrap_or(0) as u64, key as u64, self.offer_id()];
        let mut all = vec![[0_u64; 4]; self.size()];
        self.allgather([own], &mut all).map_err(|error| error.during("split"))?;
        // The parts have no rank in common, so they can share the id.
        let id = accept_id(all.iter().map(|&[.., id]| id).max().unwrap_or(0))?;
        let is_with_us = |rank: &usize| color.is_some() && all[*rank][..2] == own[..2];
        let mut ranks: Vec<usize> = (0..self.size()).filter(is_with_us).collect();
        ranks.sort_by_key(|&rank| all[rank][2] as i64);
        let in_job = ranks.into_iter().map(|rank| self.context.members.in_job(rank));
        let members = Members::listed(in_job.collect::<Result<_>>()?);
        Ok(self.joined_at(self.worker_of_child()?, id, members))
    }

    /// Makes a communicator of the ranks on this rank's node, in their order here.
    pub fn split_by_node(&self) -> Result<Self> {
        self.split(self.membership.nodes[self.membership.rank] as usize, 0)
    }

    /// Makes a communicator of a group of this one's ranks. The others get `None`.
    ///
    /// Ranks may pass different groups, if all members of each pass that same one.
    pub fn create(&self, group: &Group) -> Result<Option<Self>> {
        let places: Option<Vec<usize>> = group.in_job().map(|rank| self.place_of(rank)).collect();
        let is_member = group.rank().is_some() && places.is_some();
        let digest = FxBuildHasher.hash_one(&places) as usize;
        let key = group.rank().unwrap_or(0) as i64;
        let made = self.split_some(is_member.then_some(digest), key)?;
        if places.is_none() {
            return Err(Error::invalid("create: the group has ranks that the communicator lacks"));
        }
        if made.as_ref().is_some_and(|made| made.group() != *group) {
            let text = "create: not every member of the group has passed that same group";
            return Err(Error::new(ErrorKind::Mismatch, text));
        }
        Ok(made)
    }

    /// As [`create`](Self::create), but only the group's members call it, and no collective of
    /// this communicator takes place. A rank outside the group gets `None` at once.
    ///
    /// The members pass the same `tag`, which tells apart calls that threads make at one time.
    pub fn create_among(&self, group: &Group, tag: u32) -> Result<Option<Self>> {
        let in_job: Vec<u32> = group.in_job().collect();
        if in_job.iter().any(|&rank| self.place_of(rank).is_none()) {
            let text = "create_among: the group has ranks that the communicator lacks";
            return Err(Error::invalid(text));
        }
        let digest = FxBuildHasher.hash_one((self.context.id, tag, &in_job));
        let Some(founders) = self.joined(FOUNDERS_ID, Members::listed(in_job)) else {
            return Ok(None);
        };
        let (label, mut ballot) = ((digest >> 33) as u32, [0, digest, !digest]);
        if founders.rank() == 0 {
            ballot[0] = self.take_id();
            (1..founders.size()).try_for_each(|to| founders.send(&ballot[..2], to, label).map(drop))
        } else {
            founders.recv(&mut ballot[..2], 0, label).map(drop)
        }
        .map_err(|error| error.during("create_among"))?;
        Ok(Some(founders.twin(decide("create_among", ballot)?)))
    }

    /// The ranks of this communicator, in its order. It sends no message.
    pub fn group(&self) -> Group {
        Group::new(self.context.members.clone(), self.membership.rank as u32)
    }

    /// A new id, once the ranks have found that they all have the same `terms`.
    pub(crate) fn agree_on_id(&self, call: &str, terms: impl std::hash::Hash) -> Result<u32> {
        let mut most = self.ballot(call, terms);
        self.allreduce(InPlace, &mut most, Op::Max).map_err(|error| error.during(call))?;
        decide(call, most)
    }

    pub(crate) fn ballot(&self, call: &str, terms: impl std::hash::Hash) -> Ballot {
        let digest = FxBuildHasher.hash_one((call, terms));
        [self.offer_id(), digest, !digest]
    }

    /// The same ranks under another id.
    pub(crate) fn twin(&self, id: u32) -> Self {
        self.twin_at(Arc::clone(&self.context.progress), id)
    }

    pub(crate) fn twin_at(&self, worker: Arc<Progress>, id: u32) -> Self {
        self.derived(worker, id, self.rank(), self.context.members.clone())
    }

    /// The communicator of these members, if this rank is one.
    pub(super) fn joined(&self, id: u32, members: Members) -> Option<Self> {
        self.joined_at(Arc::clone(&self.context.progress), id, members)
    }

    fn joined_at(&self, worker: Arc<Progress>, id: u32, members: Members) -> Option<Self> {
        let rank = members.position(self.membership.rank as u32)?;
        Some(self.derived(worker, id, rank as usize, members))
    }

    fn derived(&self, worker: Arc<Progress>, id: u32, rank: usize, members: Members) -> Self {
        let derived = Self::new(Arc::clone(&self.membership), worker, id, rank, members);
        if self.context.allows_spare_room() {
            crate::binding::allow_spare_room(&derived);
        }
        derived
    }

    fn place_of(&self, in_job: u32) -> Option<usize> {
        self.context.members.position(in_job).map(|rank| rank as usize)
    }
}

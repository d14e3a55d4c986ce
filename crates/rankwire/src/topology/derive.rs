//! Makes communicators from another.

use std::hash::BuildHasher;
use std::sync::Arc;

use rustc_hash::FxBuildHasher;

use super::Group;
use super::ids::accept_id;
use crate::collective::{InPlace, Op};
use crate::communicator::{Context, Members};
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
        let id = self.agree_on_shared_id("duplicate", ())?;
        Ok(self.twin_at(self.worker_of_child()?, id))
    }

    /// Makes a communicator of the ranks that give the same `color`, ordered by `key` and then by
    /// their rank here. An inter-communicator gives one between the groups' ranks of that color.
    pub fn split(&self, color: usize, key: i64) -> Result<Self> {
        let text = || format!("split: no rank of the remote group has the color {color}");
        self.split_some(Some(color), key)?.ok_or_else(|| Error::new(ErrorKind::Mismatch, text()))
    }

    /// As [`split`](Self::split), but a rank that gives no color joins no communicator. Nor does
    /// one whose color is missing in the remote group.
    pub fn split_some(&self, color: Option<usize>, key: i64) -> Result<Option<Self>> {
        let own = [color.is_some().into(), color.unwrap_or(0) as u64, key as u64, self.offer_id()];
        let whole = self.whole();
        let mut all = vec![[0_u64; 4]; whole.size()];
        whole.allgather([own], &mut all).map_err(|error| error.during("split"))?;
        // The parts have no rank in common, so they can share the id.
        let id = accept_id(all.iter().map(|&[.., id]| id).max().unwrap_or(0))?;
        let part_of = |group: &Members| {
            let answer = |rank| &all[whole.context.members.position(rank).unwrap_or(0) as usize];
            let is_with_us = |&rank: &u32| color.is_some() && answer(rank)[..2] == own[..2];
            let mut ranks: Vec<u32> = group.iter().filter(is_with_us).collect();
            ranks.sort_by_key(|&rank| answer(rank)[2] as i64);
            Members::listed(ranks)
        };
        let (worker, local) = (self.worker_of_child()?, part_of(self.context.local()));
        Ok(match self.context.inter() {
            None => self.joined_at(worker, id, local),
            Some(inter) => {
                self.between(worker, id, [local, part_of(&self.context.members)], inter.is_first)
            }
        })
    }

    /// Makes a communicator of the ranks on this rank's node, in their order here.
    pub fn split_by_node(&self) -> Result<Self> {
        let (nodes, own) = (&self.membership.nodes, self.membership.rank);
        if self.is_inter() {
            return self.split(nodes.node_of(own), 0);
        }
        let (id, members) = (self.agree_on_id("split_by_node", ())?, &self.context.members);
        let near = nodes.neighbours(own).map(|rank| rank as u32);
        let mut near: Vec<u32> = near.filter(|&rank| members.position(rank).is_some()).collect();
        near.sort_by_key(|&rank| members.position(rank));
        let made = self.joined_at(self.worker_of_child()?, id, Members::listed(near));
        Ok(made.expect("a rank is on its own node"))
    }

    /// Makes a communicator of a group of this one's ranks. The others get `None`.
    ///
    /// Ranks may pass different groups, if all members of each pass that same one. In an
    /// inter-communicator, the ranks of each side pass one group, which is a part of that side.
    pub fn create(&self, group: &Group) -> Result<Option<Self>> {
        let places: Option<Vec<usize>> = group.in_job().map(|rank| self.place_of(rank)).collect();
        let is_member = group.rank().is_some() && places.is_some();
        let digest = if self.is_inter() { 0 } else { FxBuildHasher.hash_one(&places) as usize };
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

    /// The ranks of this communicator, or of this rank's side of it, in order. It sends no message.
    pub fn group(&self) -> Group {
        Group::new(self.context.local().clone(), self.membership.rank as u32)
    }

    /// A new id for what only a communicator of one group can make.
    pub(crate) fn agree_on_id(&self, call: &str, terms: impl std::hash::Hash) -> Result<u32> {
        self.refuse_inter(call)?;
        self.agree_on_shared_id(call, terms)
    }

    /// A new id, once all ranks have found that they have the same `terms`.
    pub(crate) fn agree_on_shared_id(
        &self,
        call: &str,
        terms: impl std::hash::Hash,
    ) -> Result<u32> {
        let mut most = self.ballot(call, terms);
        self.whole().allreduce(InPlace, &mut most, Op::Max).map_err(|error| error.during(call))?;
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
        self.derived(self.context.twin(&worker, id, false))
    }

    /// The communicator of these members, if this rank is one.
    pub(super) fn joined(&self, id: u32, members: Members) -> Option<Self> {
        self.joined_at(Arc::clone(&self.context.progress), id, members)
    }

    pub(super) fn joined_at(
        &self,
        worker: Arc<Progress>,
        id: u32,
        members: Members,
    ) -> Option<Self> {
        let rank = members.position(self.membership.rank as u32)?;
        Some(self.derived(Context::new(worker, id, rank as usize, members)))
    }

    pub(super) fn derived(&self, context: Context) -> Self {
        let derived = Self::new(Arc::clone(&self.membership), context);
        if self.context.allows_spare_room() {
            crate::binding::allow_spare_room(&derived);
        }
        derived
    }

    pub(super) fn place_of(&self, in_job: u32) -> Option<usize> {
        self.context.local().position(in_job).map(|rank| rank as usize)
    }
}

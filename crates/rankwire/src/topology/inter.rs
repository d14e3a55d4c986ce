//! Inter-communicators: makes one from two groups, and merges its groups again.

use std::hash::{BuildHasher, Hash};
use std::sync::Arc;

use rustc_hash::FxBuildHasher;

use super::founding::label_of;
use super::ids::{FOUNDERS_ID, accept_id};
use super::{Group, Side};
use crate::collective::{InPlace, Op};
use crate::communicator::{Context, Groups, Inter, Members};
use crate::progress::Progress;
use crate::{Communicator, Error, ErrorKind, Result};

/// What a leader tells its group.
struct Meeting {
    id: u64,
    is_first: bool,
    /// Whether the ranks are of several jobs. The rest then means nothing here.
    spans_jobs: bool,
    remote: Vec<u32>,
}

/// The other leader, and the tag of the messages between the two.
type Route = (u32, u32);

fn route(other: u32, terms: impl Hash) -> Route {
    (other, label_of(FxBuildHasher.hash_one(terms)))
}

impl Communicator {
    /// Makes an *inter-communicator* between this communicator's ranks and another group, which
    /// makes the same call. Its sends and receives name ranks of the remote group, and its
    /// [collectives](crate::collective) pass data from each group to the other.
    ///
    /// All ranks of a group name the same `leader`. Only that one's `bridge` is read: a communicator
    /// that both leaders have, the other leader's rank in it, and a tag that both pass.
    ///
    /// ```
    /// # rankwire::local(5, |world| -> rankwire::Result<()> {
    /// use rankwire::collective::Op;
    ///
    /// let side = world.rank() % 2;
    /// let both = world.split(side, 0)?.connect_groups(0, Some((&world, 1 - side, 7)))?;
    /// let mut others = 0;
    /// both.allreduce(&1_usize, &mut others, Op::Sum)?;
    /// assert_eq!(others, both.remote_size());
    /// # Ok(()) }).unwrap().into_iter().for_each(Result::unwrap);
    /// ```
    pub fn connect_groups(
        &self,
        leader: usize,
        bridge: Option<(&Self, usize, u32)>,
    ) -> Result<Self> {
        let find = || {
            let text = "the leader has named no way to the other leader";
            let (ranks, other, tag) = bridge.ok_or_else(|| Error::invalid(text))?;
            Ok(route(ranks.context.members.in_job(other)?, (ranks.context.id, tag)))
        };
        self.connect_through(leader, find).map_err(|error| error.during("connect_groups"))
    }

    /// As [`connect_groups`](Self::connect_groups), for any two groups, each
    /// with its leader. Only their members call it, on any communicator, and with the same `tag`.
    pub fn connect_from_groups(
        &self,
        (local, leader): (&Group, usize),
        (remote, remote_leader): (&Group, usize),
        tag: &[u8],
    ) -> Result<Self> {
        let text = "connect_from_groups: this rank is not in the local group";
        let own = self.create_from_group(local, tag)?.ok_or_else(|| Error::invalid(text))?;
        own.connect_through(leader, || Ok(route(remote.members.in_job(remote_leader)?, tag)))
            .map_err(|error| error.during("connect_from_groups"))
    }

    /// Whether it is an [inter-communicator](Self::connect_groups).
    #[inline]
    pub fn is_inter(&self) -> bool {
        self.context.inter().is_some()
    }

    /// The number of ranks that its sends and receives can name: those of the remote group of an
    /// inter-communicator, and otherwise all.
    #[inline]
    pub fn remote_size(&self) -> usize {
        self.context.members.len()
    }

    /// Those ranks, in order.
    pub fn remote_group(&self) -> Group {
        Group::new(self.context.members.clone(), self.membership.rank as u32)
    }

    /// Makes a communicator of both groups of an inter-communicator. If only one group passes
    /// `is_high`, its ranks come last.
    pub fn merge(&self, is_high: bool) -> Result<Self> {
        let text = "merge: the communicator has only one group";
        let inter = self.context.inter().ok_or_else(|| Error::invalid(text))?;
        // The id, and for each group whether some rank says high and whether some says low.
        let mut votes = [self.offer_id(), 0, 0, 0, 0];
        votes[if inter.is_first { 1 } else { 3 } + usize::from(!is_high)] = 1;
        self.whole().allreduce(InPlace, &mut votes, Op::Max).map_err(|it| it.during("merge"))?;
        let [id, first_high, first_low, second_high, second_low] = votes;
        if first_high == first_low || second_high == second_low {
            let text = "merge: the ranks of a group differ on whether it is the high one";
            return Err(Error::new(ErrorKind::Mismatch, text));
        }
        let (local, remote) = (&inter.local, &self.context.members);
        let comes_first = inter.is_first != (first_high > second_high);
        let members = if comes_first { chained(local, remote) } else { chained(remote, local) };
        Ok(self.joined(accept_id(id)?, members).expect("this rank is in its own group"))
    }

    /// All of its ranks as one group, on which to make a collective in its name.
    pub(crate) fn whole(&self) -> Self {
        Self { context: Arc::clone(self.context.whole()), membership: Arc::clone(&self.membership) }
    }

    pub(crate) fn refuse_inter(&self, call: &str) -> Result<()> {
        let text = || format!("{call}: it takes no inter-communicator; merge the groups first");
        if self.is_inter() { Err(Error::invalid(text())) } else { Ok(()) }
    }

    /// The inter-communicator of a local and a remote group, if this rank is in the one and the
    /// other is not empty.
    pub(super) fn between(
        &self,
        worker: Arc<Progress>,
        id: u32,
        [local, remote]: [Members; 2],
        is_first: bool,
    ) -> Option<Self> {
        let rank = local.position(self.membership.rank as u32).filter(|_| remote.len() > 0)?;
        let [first, second] = if is_first { [&local, &remote] } else { [&remote, &local] };
        let among_all = rank as usize + if is_first { 0 } else { first.len() };
        let both = Context::new(Arc::clone(&worker), id, among_all, chained(first, second));
        let both = Arc::new(Context { groups: Groups::Joined(first.len()), ..both });
        let groups = Groups::Two(Box::new(Inter { local, is_first, both }));
        Some(self.derived(Context { groups, ..Context::new(worker, id, rank as usize, remote) }))
    }

    /// The leader meets the other one, and tells its group what came of that.
    fn connect_through(&self, leader: usize, find: impl FnOnce() -> Result<Route>) -> Result<Self> {
        self.refuse_inter("the local communicator")?;
        let route = (self.rank() == leader).then(find);
        let met = route.clone().map(|route| self.meet(route?));
        let mut news = match &met {
            Some(Ok(it)) => {
                [it.id, it.is_first.into(), it.remote.len() as u64, it.spans_jobs.into()]
            }
            _ => [0; 4],
        };
        self.broadcast(&mut news, leader)?;
        let [id, is_first, len, spans_jobs] = news;
        if spans_jobs != 0 {
            let swap = |ours: &[u8]| self.swap(route.expect("this rank leads")?, ours.to_vec());
            return self.connect_jobs(leader, Side::Either, swap);
        }
        let mut remote = met.transpose()?.map_or_else(|| vec![0; len as usize], |it| it.remote);
        if remote.is_empty() {
            let text = format!("the leader, rank {leader}, has failed, and its own error says why");
            return Err(Error::new(ErrorKind::Mismatch, text));
        }
        self.broadcast(&mut remote, leader)?;
        if let Some(shared) = remote.iter().find_map(|&rank| self.place_of(rank)) {
            return Err(Error::invalid(format!("rank {shared} is in both groups")));
        }
        let groups = [self.context.members.clone(), Members::listed(remote)];
        let made = self.between(self.first_worker(), accept_id(id)?, groups, is_first != 0);
        Ok(made.expect("both groups have members"))
    }

    /// Exchanges the groups with another leader. The lower of the two picks the id.
    fn meet(&self, route @ (other, _): Route) -> Result<Meeting> {
        if let Some(shared) = self.place_of(other) {
            let text = format!("the remote leader is rank {shared} of the local group");
            return Err(Error::new(ErrorKind::InvalidRank, text));
        }
        let is_first = (self.membership.rank as u32) < other;
        let spans_jobs = self.membership.is_other(other) || self.spans_jobs();
        let offer = if is_first { self.take_jobs_id() } else { 0 };
        let members = self.context.members.iter().map(u64::from);
        let mut heard = self.swap(route, members.chain([offer, spans_jobs.into()]).collect())?;
        let spans_jobs = (heard.pop() == Some(1)) | spans_jobs;
        let id = heard.pop().unwrap_or(0).max(offer);
        let remote = heard.into_iter().map(|rank| rank as u32).collect();
        Ok(Meeting { id, is_first, spans_jobs, remote })
    }

    /// Gives the other leader a message, and returns that one's.
    fn swap<T: bytemuck::Pod + Send + Sync>(
        &self,
        (other, label): Route,
        ours: Vec<T>,
    ) -> Result<Vec<T>> {
        let pair = Members::listed(vec![self.membership.rank as u32, other]);
        let leaders = self.joined_at(self.first_worker(), FOUNDERS_ID, pair).expect("it is one");
        let sent = leaders.isend(ours, 1, label);
        let (theirs, _) = leaders.recv_vec::<T>(1, label)?;
        sent.wait()?;
        Ok(theirs)
    }
}

pub(super) fn chained(first: &Members, second: &Members) -> Members {
    Members::listed(first.iter().chain(second.iter()).collect())
}

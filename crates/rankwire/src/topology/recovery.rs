//! Goes on after ranks have died: the list of failures, revocation, agreement and shrinking.

use std::sync::{Arc, OnceLock};

use rankwire_core::Vote;

use super::Group;
use super::ids::accept_id;
use crate::communicator::{Context, Members};
use crate::p2p::error_of;
use crate::progress::{Activity, Entered, Purpose, Step, Worker};
use crate::request::Held;
use crate::request::sealed::{Sealed, Visit};
use crate::{Communicator, Error, ErrorKind, Pending, Request, Result, Status};

/// What every surviving rank gets from one [`agree`](Communicator::agree).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Agreed {
    /// The bits that all who took part have set. An inter-communicator gives the remote group's.
    pub flags: u32,
    /// Whether a rank has failed that not every survivor had acknowledged before the call.
    pub has_new_failures: bool,
}

/// Recovery from dead ranks, in a job that was started with `rankwire run --keep-going`.
///
/// A call that needs a dead rank fails with [`ErrorKind::PeerFailed`], and gives its buffers back.
/// That goes for messages with it, for receives from any source, and for the collectives of its
/// communicators, which may yet succeed on some ranks.
impl Communicator {
    /// Whether the job goes on when a rank dies.
    pub fn outlives_ranks(&self) -> bool {
        self.membership.outlives_ranks()
    }

    /// The ranks that this one knows to have failed, in the order in which it learned that.
    pub fn failed_ranks(&self) -> Vec<usize> {
        self.failed().in_job().filter_map(|peer| self.place_of(peer)).collect()
    }

    /// The same as a group, which has those of both groups of an inter-communicator.
    pub fn failed(&self) -> Group {
        let failed = self.with_news().worker.engine.failed_members(self.context.id);
        Group::new(Members::listed(failed), self.membership.rank as u32)
    }

    /// Acknowledges up to `count` of the [failed](Self::failed) ranks, from the first, so that they
    /// no longer fail a receive from any source. It returns how many are acknowledged now.
    pub fn acknowledge_failures(&self, count: usize) -> usize {
        self.with_news().worker.engine.acknowledge(self.context.id, count)
    }

    /// Has the communicator's calls fail with [`ErrorKind::Revoked`] on every rank, so that none
    /// goes on waiting for one that has turned to recovery. It does not block, and any rank may call.
    ///
    /// Messages that have matched still arrive. [`agree`](Self::agree) and [`shrink`](Self::shrink)
    /// still work.
    pub fn revoke(&self) {
        self.context.progress.enter().worker.engine.revoke(self.context.id);
    }

    /// Whether this rank has heard that the communicator is revoked.
    pub fn is_revoked(&self) -> bool {
        self.with_news().worker.engine.is_revoked(self.context.id)
    }

    /// Combines `flags` by bitwise and, over the ranks that live. All survivors get the same
    /// result, even if ranks die during the call.
    ///
    /// Ranks make their calls of this and of [`shrink`](Self::shrink) in the same order.
    pub fn agree(&self, flags: u32) -> Result<Agreed> {
        self.iagree(flags).wait()
    }

    /// Starts [`agree`](Self::agree), and returns without waiting for the other ranks.
    pub fn iagree(&self, flags: u32) -> Agreeing {
        // Each group of an inter-communicator votes in its own half.
        let half = if self.context.inter().is_some_and(|it| it.is_first) { 32 } else { 0 };
        Agreeing(self.start_voting("agree", !(u64::from(!flags) << half), 0))
    }

    /// Makes a communicator of the ranks that live, in their order here. All of them get the same
    /// one. A rank that dies during the call may be in it, and later calls then fail as usual.
    pub fn shrink(&self) -> Result<Self> {
        self.ishrink().wait()
    }

    /// Starts [`shrink`](Self::shrink), and returns without waiting for the other ranks.
    pub fn ishrink(&self) -> Shrinking {
        // Any rank may die, so each offers an id.
        Shrinking(self.start_voting("shrink", 0, self.take_id()))
    }

    fn with_news(&self) -> Entered<'_> {
        let mut entered = self.context.progress.enter();
        entered.worker.hear_of_deaths();
        entered.poll();
        entered
    }

    fn start_voting(&self, name: &'static str, flags: u64, most: u64) -> Voting {
        let round = self.with_news().worker.engine.agree(self.context.id, flags, most);
        let (context, decision) = (Arc::clone(&self.context), Arc::default());
        let awaited = Box::new(Awaited { name, context, round, decision: Arc::clone(&decision) });
        let request = Request::start(Held::new((), false), &self.context, awaited);
        Voting { ranks: self.clone(), request, decision }
    }
}

/// Ends when the engine has the decision.
struct Awaited {
    name: &'static str,
    context: Arc<Context>,
    round: u32,
    decision: Arc<OnceLock<Vote>>,
}

impl Activity for Awaited {
    fn advance(&mut self, worker: &mut Worker) -> Step<Result<Status>> {
        if let Some(decision) = worker.engine.take_decision(self.context.id, self.round) {
            self.decision.get_or_init(|| decision);
            return Step::Done(Ok(Status::blank(self.context.rank)));
        }
        worker.engine.stoppage().map(|failure| Err(error_of(failure).during(self.name))).into()
    }

    fn purpose(&self) -> Option<Purpose> {
        Some(Purpose::Collective(self.name, self.context.id))
    }
}

#[derive(Debug)]
struct Voting {
    ranks: Communicator,
    request: Request<()>,
    decision: Arc<OnceLock<Vote>>,
}

impl Voting {
    fn wait(self) -> Result<(Communicator, Vote)> {
        self.request.wait()?;
        Ok((self.ranks, self.decision.get().expect("the vote has ended well").clone()))
    }
}

/// An [`agree`](Communicator::agree) that is under way.
#[derive(Debug)]
#[must_use = "only `wait` gives the result"]
pub struct Agreeing(Voting);

/// A [`shrink`](Communicator::shrink) that is under way.
#[derive(Debug)]
#[must_use = "only `wait` gives the new communicator"]
pub struct Shrinking(Voting);

impl Agreeing {
    /// Blocks until the ranks have agreed.
    pub fn wait(self) -> Result<Agreed> {
        let (ranks, vote) = self.0.wait()?;
        let half = if ranks.context.inter().is_some_and(|it| !it.is_first) { 32 } else { 0 };
        let has_new_failures = vote.failed.len() > vote.acknowledged as usize;
        Ok(Agreed { flags: (vote.flags >> half) as u32, has_new_failures })
    }
}

impl Shrinking {
    /// Blocks until the ranks have agreed.
    pub fn wait(self) -> Result<Communicator> {
        let (ranks, vote) = self.0.wait()?;
        let (id, context) = (accept_id(vote.most)?, &ranks.context);
        if vote.failed.is_empty() {
            return Ok(ranks.twin(id));
        }
        let has_failed = |peer| {
            let position = context.whole().members.position(peer);
            position.is_some_and(|position| vote.failed.binary_search(&position).is_ok())
        };
        let living =
            |group: &Members| Members::listed(group.iter().filter(|&it| !has_failed(it)).collect());
        let (worker, local) = (Arc::clone(&context.progress), living(context.local()));
        let made = match context.inter() {
            None => ranks.joined_at(worker, id, local),
            Some(inter) => {
                ranks.between(worker, id, [local, living(&context.members)], inter.is_first)
            }
        };
        let text =
            "shrink: the others have lost touch with this rank, or its remote group has died";
        made.ok_or_else(|| Error::new(ErrorKind::PeerFailed, text))
    }
}

macro_rules! pending {
    ($($name:ident),*) => {$(
        impl $name {
            /// Makes progress, and says whether `wait` would return at once.
            pub fn test(&mut self) -> bool {
                self.0.request.test()
            }
        }

        impl Sealed for $name {
            fn with_request(&mut self, visit: &mut Visit<'_>) -> bool {
                self.0.request.with_request(visit)
            }

            fn settle(&mut self) {
                self.0.request.settle();
            }
        }

        impl Pending for $name {}
    )*};
}

pending!(Agreeing, Shrinking);

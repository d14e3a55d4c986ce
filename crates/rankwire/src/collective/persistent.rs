//! Collectives that match by the order in which they were made, and not that of their starts.

use std::fmt;
use std::sync::{Arc, OnceLock};

use rankwire_core::collective::Share;

use super::{InPlace, Op, Reducer};
use crate::communicator::Context;
use crate::progress::{Activity, Purpose, Step, Worker};
use crate::topology::decide;
use crate::{Communicator, Request, Result, Status};

const NAME: &str = "persistent_collective";

/// A collective that is started again and again. See [`Communicator::persistent_collective`].
pub struct PersistentCollective<B, R = Request<B>> {
    ranks: Communicator,
    call: Box<Call<B, R>>,
}

type Call<B, R> = dyn Fn(&Communicator, B) -> R + Send;

impl Communicator {
    /// Makes a persistent collective, whose every start runs `call` on the buffers that it is given.
    ///
    /// Making it is a collective of this communicator, which does not block. Its starts then match
    /// only each other, so ranks may start it in any order with their other collectives.
    ///
    /// ```
    /// use rankwire::collective::{InPlace, Op};
    /// # rankwire::local(2, |world| -> rankwire::Result<()> {
    /// let sum = world.persistent_collective(|ranks, x: u32| ranks.iallreduce(InPlace, x, Op::Sum));
    /// let share = world.persistent_collective(|ranks, x: u32| ranks.ibroadcast(x, 0));
    /// let (summing, sharing) = if world.rank() == 0 {
    ///     (sum.start(1), share.start(7))
    /// } else {
    ///     let sharing = share.start(0);
    ///     (sum.start(1), sharing)
    /// };
    /// assert_eq!((summing.wait()?.0.1, sharing.wait()?.0), (2, 7));
    /// # Ok(()) }).unwrap().into_iter().for_each(Result::unwrap);
    /// ```
    pub fn persistent_collective<B, R>(
        &self,
        call: impl Fn(&Self, B) -> R + Send + 'static,
    ) -> PersistentCollective<B, R> {
        let progress = &self.context.progress;
        let context = Arc::new(self.context.twin(progress, self.context.id, true));
        let (mut ballot, all) = (self.ballot(NAME, ()).to_vec(), self.whole());
        let greatest = Reducer::<u64>::from(Op::Max).combiner;
        let vote = all.activity(NAME, |task| {
            all.describe(task, &InPlace, &mut ballot, |it| it.reduce(Share::All, greatest))
        });
        let agreement = Agreement { vote, ballot, context: Arc::clone(context.whole()) };
        let mut entered = progress.enter();
        let work = entered.start(Box::new(agreement));
        entered.adopt(work, Box::new(()));
        let ranks = Self { context, membership: Arc::clone(&self.membership) };
        PersistentCollective { ranks, call: Box::new(call) }
    }
}

impl<B, R> PersistentCollective<B, R> {
    /// Starts it. A rank's first start matches the first of every other rank, and so on.
    pub fn start(&self, buffers: B) -> R {
        (self.call)(&self.ranks, buffers)
    }
}

impl<B, R> fmt::Debug for PersistentCollective<B, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("PersistentCollective").field(&self.ranks).finish()
    }
}

/// The id of one persistent collective.
#[derive(Default)]
pub(crate) struct MessageSpace {
    id: OnceLock<Result<u32>>,
}

impl MessageSpace {
    /// `None` while the ranks are agreeing on it.
    pub(super) fn agreed(&self) -> Option<&Result<u32>> {
        self.id.get()
    }

    /// Until the ranks have agreed, an id under which no collective sends.
    pub fn id(&self) -> u32 {
        match self.agreed() {
            Some(Ok(id)) => *id,
            _ => crate::topology::FOUNDERS_ID,
        }
    }
}

/// Finds the id of a persistent collective, as a duplicate's is found.
struct Agreement {
    vote: Box<dyn Activity>,
    /// Lent to the vote.
    ballot: Vec<u64>,
    context: Arc<Context>,
}

impl Activity for Agreement {
    fn advance(&mut self, worker: &mut Worker) -> Step<Result<Status>> {
        let step = self.vote.advance(worker);
        if let (Step::Done(outcome), Some(space)) = (&step, &self.context.own_space) {
            let most = std::array::from_fn(|part| self.ballot[part]);
            space.id.get_or_init(|| outcome.clone().and_then(|_| decide(NAME, most)));
        }
        step
    }

    fn purpose(&self) -> Option<Purpose> {
        self.vote.purpose()
    }
}

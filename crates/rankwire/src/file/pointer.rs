//! A position in a file that all ranks share.
#![allow(missing_docs)]

use std::sync::{Mutex, PoisonError};

use crate::collective::Op;
use crate::window::{Epoch, Window};
use crate::{Communicator, Result, SharedBuffer};

/// It lies in a window of the first rank, so it needs neither a file of its own nor file locks.
/// Making and dropping it are collectives.
pub struct SharedPointer(Mutex<Home>);

enum Home {
    /// The node's ranks reach it with no help from the first.
    Mapped(Window<SharedBuffer<u64>>),
    /// This costs an eighth as much to make, and each use of it is a message.
    Private(Window<Vec<u64>>),
}

const PLACE: (usize, usize) = (0, 0);

impl SharedPointer {
    /// Programs append to logs through the pointer, and hardly ever read through it.
    pub fn new(ranks: &Communicator, is_for_writing: bool) -> Result<Self> {
        if !is_for_writing {
            return Ok(Self(Home::Private(ranks.window(vec![0])?).into()));
        }
        let memory = SharedBuffer::new(1);
        super::transfer::agree(ranks, memory.as_ref().map(drop).map_err(Clone::clone))?;
        Ok(Self(Home::Mapped(ranks.window(memory?)?).into()))
    }

    fn with(&self, access: impl FnOnce(&Epoch<'_, u64>) -> Result<u64>) -> Result<u64> {
        let mut home = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let epoch = match &mut *home {
            Home::Mapped(window) => window.lock_shared(PLACE.0)?,
            Home::Private(window) => window.lock_shared(PLACE.0)?,
        };
        access(&epoch).and_then(|old| epoch.end().map(|()| old))
    }

    /// Moves it on, and gives where it was.
    pub fn advance(&self, by: u64) -> Result<u64> {
        self.with(|epoch| epoch.fetch_and_op(by, PLACE, Op::Sum))
    }

    /// Moves it on by each rank's amount in the order of the ranks, and gives where it was at this
    /// rank's turn. It is a collective.
    pub fn advance_in_order(&self, ranks: &Communicator, by: u64) -> Result<u64> {
        let mut all = vec![0_u64; ranks.size()];
        ranks.allgather([by], &mut all)?;
        let mut start = if ranks.rank() == 0 { self.advance(all.iter().sum())? } else { 0 };
        ranks.broadcast(&mut start, 0)?;
        Ok(start + all[..ranks.rank()].iter().sum::<u64>())
    }

    /// Gives where it is once all ranks have called, and then puts it where `choose` says, if
    /// anywhere. Only the first rank's `choose` is called.
    pub fn replace_together(
        &self,
        ranks: &Communicator,
        choose: impl FnOnce(u64) -> Option<u64>,
    ) -> Result<u64> {
        ranks.barrier()?;
        let replace = |epoch: &Epoch<'_, u64>| {
            let old = epoch.load(PLACE)?;
            choose(old).map_or(Ok(old), |new| epoch.swap(new, PLACE))
        };
        let mut old = if ranks.rank() == 0 { self.with(replace)? } else { 0 };
        ranks.broadcast(&mut old, 0).map(|()| old)
    }
}

//! Duplicates a communicator without blocking.

use super::derive::{Ballot, decide};
use crate::collective::{InPlace, Op};
use crate::request::sealed::{Sealed, Visit};
use crate::{Communicator, Pending, Request, Result};

/// A duplicate on which the ranks are still agreeing.
#[derive(Debug)]
#[must_use = "only `wait` gives the new communicator"]
pub struct Duplicating {
    original: Communicator,
    vote: Request<(InPlace, Ballot)>,
}

impl Communicator {
    /// Starts [`duplicate`](Self::duplicate), and returns without waiting for the other ranks.
    pub fn iduplicate(&self) -> Duplicating {
        let vote = self.whole().iallreduce(InPlace, self.ballot("duplicate", ()), Op::Max);
        Duplicating { original: self.clone(), vote }
    }
}

impl Duplicating {
    /// Makes progress, and says whether `wait` would return at once.
    pub fn test(&mut self) -> bool {
        self.vote.test()
    }

    /// Blocks until the ranks have agreed.
    pub fn wait(self) -> Result<Communicator> {
        let ((_, most), _) = self.vote.wait().map_err(|it| it.error.during("duplicate"))?;
        Ok(self.original.twin(decide("duplicate", most)?))
    }
}

impl Sealed for Duplicating {
    fn with_request(&mut self, visit: &mut Visit<'_>) -> bool {
        self.vote.with_request(visit)
    }

    fn settle(&mut self) {
        self.vote.settle();
    }
}

impl Pending for Duplicating {}

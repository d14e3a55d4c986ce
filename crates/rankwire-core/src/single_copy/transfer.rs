//! One end's private state of an answered offer.

use std::time::Duration;

use super::side::{Shape, Side};
use super::slot::{End, Work};
use crate::{Reason, Span, Token};

/// What a transfer waits for, from the least urgent to the most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Wait {
    /// A change in its slot, for which the peer wakes this end.
    Change,
    /// Something that nobody announces.
    Time,
    /// Only its next turn.
    Nothing,
}

/// A GPU copy that this end has started and not yet told the other of.
#[derive(Clone, Copy)]
pub(super) struct GpuCopy {
    pub len: usize,
    pub is_staged: bool,
}

/// One end of an offer that has been accepted.
pub struct Transfer<A> {
    /// Which end this is.
    pub end: End,
    /// The other end.
    pub peer: usize,
    /// This end's buffer, gaps and all.
    pub span: Span<A>,
    /// Where its bytes lie.
    pub shape: Shape,
    /// The other end's buffer, or its device staging.
    pub theirs: Side,
    /// The bytes that this end has copied.
    pub done: usize,
    /// The allocation whose file descriptor this end has asked for.
    pub asked_for: Option<u64>,
    /// The member that made the offer, and the slot in its table.
    pub(super) place: (usize, usize),
    pub(super) token: Token,
    /// The bytes accepted.
    pub(super) len: usize,
    pub(super) seen: Option<Work>,
    pub(super) wait: Wait,
    /// Whether both ends lie on one GPU, in different processes.
    pub shares_gpu: bool,
    pub(super) waiting_since: Option<Duration>,
    pub(super) copy: Option<GpuCopy>,
    pub(super) staging: Option<Span<A>>,
}

impl<A: Copy> Transfer<A> {
    pub(super) fn new(
        end: End,
        peer: usize,
        place: (usize, usize),
        (span, token): (Span<A>, Token),
        [own, theirs]: [&Side; 2],
    ) -> Self {
        Self {
            end,
            peer,
            span,
            shape: own.shape,
            theirs: *theirs,
            done: 0,
            asked_for: None,
            place,
            token,
            len: if end == End::Receiver { own.len } else { theirs.len },
            seen: None,
            wait: Wait::Nothing,
            shares_gpu: own.gpu != 0 && own.gpu == theirs.gpu,
            waiting_since: None,
            copy: None,
            staging: None,
        }
    }

    /// Whether it moves a fragment of a message, and not a whole one.
    pub fn is_fragment(&self) -> bool {
        self.token.is_transports()
    }

    /// Whether this end only waits to see what the other's GPU does.
    pub(super) fn is_watching(&self) -> bool {
        self.wait != Wait::Nothing && self.uses_gpu() && self.copy.is_none()
    }

    pub(super) fn uses_gpu(&self) -> bool {
        self.span.is_device() || self.theirs.is(Side::DEVICE)
    }

    /// The verdict, once it has been seen and no copy of this end's runs.
    #[inline]
    pub(super) fn ending(&self) -> Option<(Work, Result<(), Reason>)> {
        let work = self.seen.filter(|_| self.copy.is_none())?;
        Some((work, work.verdict(self.len)?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Only copies on a shared GPU take turns, are timed, and so may change their routes.
    #[test]
    fn ranks_with_a_gpu_each_do_not_count_as_sharing_one() {
        let shares = |own, theirs| {
            let sides = [own, theirs].map(|gpu| Side { gpu, ..Side::default() });
            let held = (Span::empty(()), Token(0));
            Transfer::new(End::Receiver, 1, (1, 0), held, sides.each_ref()).shares_gpu
        };
        let pairs = [(3, 3), (3, 5), (3, 0), (0, 0)];
        assert_eq!(pairs.map(|(own, theirs)| shares(own, theirs)), [true, false, false, false]);
    }
}

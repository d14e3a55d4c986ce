//! Cuts the buffers of a neighbour collective into a block for each neighbour.

use std::ops::Range;

use crate::buffer::Loan;
use crate::collective::task::{Side, check_blocks};
use crate::layout::{Layout, SharedLoan, check_apart};
use crate::topology::Graph;
use crate::{Buffer, BufferMut, Error, Result};

/// A block to send for each destination, and one to receive for each source.
pub struct NeighbourBlocks {
    pub(super) sent: Vec<Loan>,
    pub(super) received: Vec<Loan>,
}

/// How a buffer is cut.
#[derive(Clone, Copy)]
pub(super) enum Cut<'a> {
    /// Every neighbour gets all of it.
    Whole,
    Even,
    /// In elements.
    Ranges(&'a [Range<usize>]),
    Layouts(&'a [Layout]),
}

impl Cut<'_> {
    fn apply(self, whole: Loan, side: Side, blocks: usize, unit: usize) -> Result<Vec<Loan>> {
        let (len, name, whole) = (whole.len(), side.name(), SharedLoan::new(whole));
        let count = len / unit.max(1);
        match self {
            Self::Whole => Ok((0..blocks).map(|_| whole.range(0..len)).collect()),
            Self::Even if blocks == 0 => Ok(Vec::new()),
            Self::Even if count.is_multiple_of(blocks) => {
                let each = count / blocks * unit;
                Ok((0..blocks).map(|at| whole.range(at * each..(at + 1) * each)).collect())
            }
            Self::Even => Err(Error::invalid(format!(
                "the {name}'s {count} elements do not divide among {blocks} neighbours"
            ))),
            Self::Ranges(ranges) => {
                check_blocks(side, ranges, ranges.len(), count)?;
                let bytes = |index: usize| index.min(count) * unit;
                Ok(ranges.iter().map(|it| whole.range(bytes(it.start)..bytes(it.end))).collect())
            }
            Self::Layouts(layouts) => layouts.iter().map(|layout| whole.part(layout)).collect(),
        }
    }
}

/// Refuses layouts to receive into that share a byte with each other, or with one of `others`.
pub(super) fn check_received(received: &[Layout], others: &[Layout]) -> Result<()> {
    let mut all = received.iter().enumerate();
    all.try_for_each(|(index, it)| check_apart(it, received[..index].iter().chain(others)))
}

impl NeighbourBlocks {
    pub(super) fn cut<O: BufferMut + ?Sized>(
        graph: &Graph,
        (input, sent): (&(impl Buffer + ?Sized), Cut<'_>),
        (output, received): (&mut O, Cut<'_>),
    ) -> Result<Self> {
        let (unit, counts) = (size_of::<O::Element>(), Self::counts(graph));
        if let Cut::Layouts(layouts) = received {
            check_received(layouts, &[])?;
        }
        Ok(Self {
            sent: sent.apply(input.lend_spread()?, Side::Input, counts[0], unit)?,
            received: received.apply(output.lend_spread_mut()?, Side::Output, counts[1], unit)?,
        })
    }

    fn counts(graph: &Graph) -> [usize; 2] {
        [graph.destinations().len(), graph.sources().len()]
    }

    /// Fails unless there is a block for each neighbour.
    pub(super) fn checked(self, graph: &Graph) -> Result<Self> {
        let ([destinations, sources], given) =
            (Self::counts(graph), [self.sent.len(), self.received.len()]);
        if given == [destinations, sources] {
            return Ok(self);
        }
        Err(Error::invalid(format!(
            "there are {} blocks to send and {} to receive; give one for each of {destinations} \
             destinations and {sources} sources",
            given[0], given[1]
        )))
    }

    /// What a rank with bad arguments exchanges, so that its neighbours fail and do not hang.
    pub(super) fn empty(graph: &Graph) -> Self {
        let [sent, received] =
            Self::counts(graph).map(|count| (0..count).map(|_| Loan::nothing()).collect());
        Self { sent, received }
    }

    /// No blocks yet, and room for those of a graph.
    pub fn new(graph: &Graph) -> Self {
        let [sent, received] = Self::counts(graph).map(Vec::with_capacity);
        Self { sent, received }
    }

    /// Adds the block for the next destination.
    ///
    /// # Safety
    /// Its memory stays, unchanged, whenever an exchange of these blocks is under way.
    #[inline]
    pub unsafe fn send(&mut self, block: &impl Buffer) -> Result<()> {
        block.lend_spread().map(|loan| self.sent.push(loan))
    }

    /// Adds the block for the next source.
    ///
    /// # Safety
    /// Its memory stays, and nothing else uses it, whenever an exchange of these blocks is under way.
    #[inline]
    pub unsafe fn receive(&mut self, block: &mut impl BufferMut) -> Result<()> {
        block.lend_spread_mut().map(|loan| self.received.push(loan))
    }
}

//! A collective call whose arguments have been checked and whose buffers are lent, of any type.

mod inter;

use std::ops::Range;

use rankwire_core::collective::{Blocks, Call, Collective, FEW_RANKS, Ranges, Share};

pub use self::inter::{IS_ROOT, NOT_THE_ROOT};
use super::reducer::Combiner;
use crate::buffer::{Loan, Span};
use crate::communicator::Context;
use crate::{Error, Result};

/// What a run needs. It starts once the gates of both loans are open.
pub(crate) struct Task {
    pub(super) call: Call,
    pub(super) combiner: Option<Combiner>,
    pub(super) input: Loan,
    pub(super) output: Loan,
}

/// Checks the arguments of a call, and writes them into its task, which is too large to move about.
pub(crate) struct Arguments<'a> {
    context: &'a Context,
    task: &'a mut Task,
    /// False for [`InPlace`](super::InPlace).
    has_input: bool,
    has_output: bool,
    /// The bytes of the buffers' elements, in which the caller counts.
    unit: usize,
}

impl Task {
    #[inline(always)]
    pub fn barrier() -> Self {
        let call = Call::new(Collective::Barrier, false);
        Self { call, combiner: None, input: Loan::nothing(), output: Loan::nothing() }
    }

    /// Gives a barrier's task the buffers of another call. `None` stands for `InPlace`.
    #[inline(always)]
    pub fn lend<'a>(
        &'a mut self,
        context: &'a Context,
        [input, output]: [Option<Loan>; 2],
        unit: usize,
    ) -> Arguments<'a> {
        let (has_input, has_output) = (input.is_some(), output.is_some());
        // A barrier's loans own nothing.
        std::mem::forget(input.map(|input| std::mem::replace(&mut self.input, input)));
        std::mem::forget(output.map(|output| std::mem::replace(&mut self.output, output)));
        self.arguments(context, [has_input, has_output], unit)
    }

    /// As [`Self::lend`], once the loans are in place.
    #[inline(always)]
    pub(super) fn arguments<'a>(
        &'a mut self,
        context: &'a Context,
        [has_input, has_output]: [bool; 2],
        unit: usize,
    ) -> Arguments<'a> {
        self.call.in_place = !(has_input && has_output);
        Arguments { context, task: self, has_input, has_output, unit: unit.max(1) }
    }

    /// The input and the output.
    #[inline(always)]
    pub(super) fn areas(&self) -> [&Span; 2] {
        [self.input.span(), self.output.span()]
    }

    #[inline(always)]
    pub(super) fn is_gated(&self) -> bool {
        self.input.gate.is_some() | self.output.gate.is_some()
    }

    #[inline(always)]
    pub(super) fn has_gaps(&self) -> bool {
        self.input.buffer.has_layout() | self.output.buffer.has_layout()
    }

    /// Whether no GPU work uses the buffers any more. A gate that has opened is dropped.
    pub(super) fn are_gates_open(&mut self) -> Result<bool> {
        let mut fault = None;
        for gate in [&mut self.input.gate, &mut self.output.gate] {
            match gate.as_mut().map(|gate| gate.is_open()) {
                Some(Ok(false)) => return Ok(false),
                Some(Err(error)) => fault = Some(error),
                _ => *gate = None,
            }
        }
        fault.map_or(Ok(true), |fault| Err(Error::of_fault(fault)))
    }

    /// The bytes at the start of the output that a broadcast or a reduction gives a rank.
    pub(super) fn result_len(&self, rank: usize) -> usize {
        let Collective::Reduce(reduction) = &self.call.collective else { return self.output.len() };
        match &reduction.share {
            &Share::Root(root) if root != rank => 0,
            Share::Exclusive if rank == 0 => 0,
            Share::Scattered(blocks) => blocks.of(rank).len(),
            _ => reduction.len,
        }
    }
}

impl Arguments<'_> {
    #[inline(always)]
    pub fn broadcast(self, root: usize) -> Result<()> {
        if let Some(inter) = self.context.inter() {
            return self.broadcast_between(inter, root);
        }
        self.is_root(root)?;
        let len = self.output_len();
        self.describe(Collective::Broadcast { root, len })
    }

    #[inline(always)]
    pub(super) fn gather(self, ranges: Option<&[Range<usize>]>, root: usize) -> Result<()> {
        if let Some(inter) = self.context.inter() {
            return self.gather_between(inter, ranges, root);
        }
        self.task.call.has_room = self.rooted_has_room(ranges);
        let (own, blocks) = if self.is_root(root)? {
            let blocks = self.blocks(Side::Output, self.output_len(), ranges)?;
            let block = blocks.of(root).len();
            let own = if self.has_input { self.task.input.len() } else { block };
            self.fits_block(Side::Output, block, own, self.task.call.has_room)?;
            (own, blocks)
        } else {
            self.task.output = Loan::nothing();
            away_from_root(self.has_input.then_some(&self.task.input), ranges)?
        };
        self.describe(Collective::Gather { root, own, blocks })
    }

    #[inline(always)]
    pub(super) fn scatter(self, ranges: Option<&[Range<usize>]>, root: usize) -> Result<()> {
        if let Some(inter) = self.context.inter() {
            return self.scatter_between(inter, ranges, root);
        }
        self.task.call.has_room = self.rooted_has_room(ranges);
        let (own, blocks) = if self.is_root(root)? {
            let blocks = self.blocks(Side::Input, self.input_len(), ranges)?;
            let block = blocks.of(root).len();
            let room = if self.has_output { self.output_len() } else { block };
            let own = if self.context.allows_spare_room() { room.min(block) } else { room };
            self.fits_block(Side::Input, block, own, false)?;
            (own, blocks)
        } else {
            self.task.input = Loan::nothing();
            away_from_root(self.has_output.then_some(&self.task.output), ranges)?
        };
        self.describe(Collective::Scatter { root, own, blocks })
    }

    #[inline(always)]
    pub(super) fn allgather(self, ranges: Option<&[Range<usize>]>) -> Result<()> {
        if self.context.inter().is_some() {
            return self.allgather_between(ranges);
        }
        self.task.call.has_room = self.context.allows_spare_room();
        let blocks = self.blocks(Side::Output, self.output_len(), ranges)?;
        let block = blocks.of(self.context.rank).len();
        let own = if self.has_input { self.task.input.len() } else { block };
        self.fits_block(Side::Output, block, own, self.task.call.has_room)?;
        self.describe(Collective::Allgather { own, blocks })
    }

    #[inline(always)]
    pub(super) fn alltoall(self, ranges: Option<[&[Range<usize>]; 2]>) -> Result<()> {
        if self.context.inter().is_some() {
            return self.alltoall_between(ranges);
        }
        let has_room = ranges.is_some() && self.has_input && self.context.allows_spare_room();
        let received = self.blocks(Side::Output, self.output_len(), ranges.map(|[_, to]| to))?;
        let sent = match self.has_input {
            true => self.blocks(Side::Input, self.input_len(), ranges.map(|[from, _]| from))?,
            false => received.clone(),
        };
        let (sends, receives) =
            (sent.of(self.context.rank).len(), received.of(self.context.rank).len());
        if sends > receives || !has_room {
            self.same("the input's block for this rank", sends, "the output's", receives)?;
        }
        self.task.call.has_room = has_room;
        self.describe(Collective::Alltoall { sent, received })
    }

    /// Every reduction but a reduce-scatter.
    #[inline(always)]
    pub fn reduce(self, share: Share, combiner: Combiner) -> Result<()> {
        if let Some(inter) = self.context.inter() {
            return self.reduce_between(inter, share, combiner);
        }
        let has_result = match share {
            Share::Root(root) => self.is_root(root)?,
            Share::Exclusive => self.context.rank > 0,
            _ => true,
        };
        if self.has_input && has_result {
            self.same("the input", self.input_len(), "the output", self.output_len())?;
        } else if self.has_input {
            self.task.output = Loan::nothing();
        }
        self.reduction(share, combiner)
    }

    #[inline(always)]
    pub(super) fn reduce_scatter(
        mut self,
        counts: Option<&[usize]>,
        combiner: Combiner,
    ) -> Result<()> {
        if self.context.inter().is_some() {
            self.join_groups([true; 2])?;
        }
        let (len, size) = (self.input_len(), self.context.local().len());
        let ranges: Option<Ranges> = counts.map(|counts| {
            let mut end = 0_usize;
            Ranges::from_fn(counts.len(), |rank| {
                let start = end;
                end = end.saturating_add(counts[rank]);
                start..end
            })
        });
        let blocks = self.blocks_among(size, Side::Input, len, ranges.as_deref())?;
        self.same("the input", len, "the counts' sum", blocks.of(size - 1).end)?;
        (0..size).try_for_each(|rank| whole_elements(blocks.of(rank).len(), &combiner))?;
        if self.has_input {
            let own = blocks.of(self.context.rank).len();
            self.same("the output", self.output_len(), "this rank's block", own)?;
        }
        self.reduction(Share::Scattered(blocks), combiner)
    }

    #[inline(always)]
    fn reduction(self, share: Share, combiner: Combiner) -> Result<()> {
        let len = self.input_len();
        whole_elements(len, &combiner)?;
        if let Combiner::BuiltIn(element, operation) = combiner
            && !element.supports(operation)
        {
            return Err(Error::invalid(format!("{operation:?} takes integers, not {element:?}")));
        }
        let [input, output] = self.task.areas();
        let overlap_end = (input.address() + input.len()).min(output.address() + output.len());
        // Buffers with gaps may interleave, and are packed apart.
        if input.address().max(output.address()) < overlap_end && !self.task.has_gaps() {
            return Err(Error::invalid("the input and the output overlap; pass `InPlace` instead"));
        }
        let reduction = combiner.reduction(share, len);
        self.task.combiner = Some(combiner);
        self.describe(Collective::Reduce(reduction))
    }

    #[inline(always)]
    fn describe(self, collective: Collective) -> Result<()> {
        // A barrier owns nothing.
        std::mem::forget(std::mem::replace(&mut self.task.call.collective, collective));
        Ok(())
    }

    /// The bytes of the contribution, wherever it is.
    #[inline(always)]
    fn input_len(&self) -> usize {
        if self.has_input { self.task.input.len() } else { self.output_len() }
    }

    #[inline(always)]
    fn output_len(&self) -> usize {
        self.task.output.len()
    }

    #[inline(always)]
    fn is_root(&self, root: usize) -> Result<bool> {
        self.context.members.in_job(root).map(|_| root == self.context.rank)
    }

    /// Whether the receives of a gather or a scatter may have room to spare. In a tree they may not,
    /// since a rank could not tell where the blocks lie that it passes on.
    #[inline(always)]
    fn rooted_has_room(&self, ranges: Option<&[Range<usize>]>) -> bool {
        self.context.allows_spare_room()
            && (ranges.is_some() || self.context.members.len() <= FEW_RANKS)
    }

    /// Checks this rank's `own` bytes against its block of a buffer.
    #[inline(always)]
    fn fits_block(&self, whole: Side, block: usize, own: usize, has_room: bool) -> Result<()> {
        let name = match whole {
            Side::Input => "this rank's block of the input",
            Side::Output => "this rank's block of the output",
        };
        if has_room && own < block {
            Ok(())
        } else {
            self.same(name, block, "its other buffer", own)
        }
    }

    /// Divides a buffer of `len` bytes among the ranks: evenly, or by ranges of elements.
    #[inline(always)]
    fn blocks(&self, side: Side, len: usize, ranges: Option<&[Range<usize>]>) -> Result<Blocks> {
        self.blocks_among(self.context.members.len(), side, len, ranges)
    }

    #[inline(always)]
    fn blocks_among(
        &self,
        size: usize,
        side: Side,
        len: usize,
        ranges: Option<&[Range<usize>]>,
    ) -> Result<Blocks> {
        let count = len / self.unit;
        match ranges {
            Some(ranges) => {
                let mut end = 0;
                let is_in_order = |it: &Range<usize>| {
                    it.start == it.end
                        || std::mem::replace(&mut end, it.end) <= it.start && it.start < it.end
                };
                if ranges.len() != size || !ranges.iter().all(is_in_order) || end > count {
                    check_blocks(side, ranges, size, count)?;
                }
                let bytes = |index: usize| index.min(count) * self.unit;
                Ok(Blocks::Varying(Ranges::from_fn(size, |it| {
                    bytes(ranges[it].start)..bytes(ranges[it].end)
                })))
            }
            None if count.is_multiple_of(size) => Ok(Blocks::Even(count / size * self.unit)),
            None => Err(Error::invalid(format!(
                "the {}'s {count} elements do not divide among {size} ranks",
                side.name()
            ))),
        }
    }

    #[inline(always)]
    fn same(&self, one: &str, len: usize, other: &str, other_len: usize) -> Result<()> {
        #[cold]
        fn differ(one: &str, count: usize, other: &str, other_count: usize) -> Error {
            Error::invalid(format!("{one} has {count} elements, but {other} has {other_count}"))
        }
        match len == other_len {
            true => Ok(()),
            false => Err(differ(one, len / self.unit, other, other_len / self.unit)),
        }
    }
}

/// One of a call's two buffers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Side {
    Input,
    Output,
}

impl Side {
    pub fn name(self) -> &'static str {
        if self == Self::Input { "input" } else { "output" }
    }
}

/// Checks a range for each of `size` ranks, or neighbours, in a buffer of `count` elements.
#[inline(never)]
pub(super) fn check_blocks(
    side: Side,
    ranges: &[Range<usize>],
    size: usize,
    count: usize,
) -> Result<()> {
    let (buffer, refuse) = (side.name(), |text| Err(Error::invalid(text)));
    if ranges.len() != size {
        let given = ranges.len();
        return refuse(format!(
            "the {buffer} has {given} blocks; give one for each of {size} ranks"
        ));
    }
    for range in ranges.iter().filter(|range| range.start != range.end) {
        if range.start > range.end || range.end > count {
            return refuse(format!(
                "the block {range:?} is not a part of the {buffer}'s {count} elements"
            ));
        }
    }
    if side == Side::Output {
        let mut sorted: Ranges = ranges.iter().filter(|range| !range.is_empty()).cloned().collect();
        sorted.sort_unstable_by_key(|range| range.start);
        if let Some([a, b]) = sorted.windows(2).find(|pair| pair[0].end > pair[1].start) {
            return refuse(format!("the blocks {a:?} and {b:?} of the output overlap"));
        }
    }
    Ok(())
}

/// This rank's bytes, and what it knows of the root's blocks.
#[inline(always)]
fn away_from_root(own: Option<&Loan>, ranges: Option<&[Range<usize>]>) -> Result<(usize, Blocks)> {
    let own = own.ok_or_else(|| Error::invalid("only the root may pass `InPlace`"))?.len();
    Ok((own, if ranges.is_some() { Blocks::Varying(Ranges::default()) } else { Blocks::Even(own) }))
}

#[inline(always)]
fn whole_elements(len: usize, combiner: &Combiner) -> Result<()> {
    let size = combiner.element();
    let rest = if size.is_power_of_two() { Some(len & (size - 1)) } else { len.checked_rem(size) };
    match rest {
        Some(0) => Ok(()),
        _ => Err(Error::invalid(format!("{len} bytes are not whole elements of {size} bytes"))),
    }
}

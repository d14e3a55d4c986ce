//! A collective call whose arguments have been checked and whose buffers are lent, of any type.

use std::ops::Range;

use gpu_attr::Attributes;
use rankwire_core::collective::{Blocks, Call, Collective, FEW_RANKS, Share};

use super::reducer::Combiner;
use crate::buffer::{Loan, Span};
use crate::communicator::Context;
use crate::{Error, Result};

/// What a run needs. It starts once the gates of both loans are open.
pub(crate) struct Task {
    pub(super) call: Call,
    pub(super) combiner: Option<Combiner>,
    pub input: Loan,
    pub output: Loan,
}

/// The buffers of a call. `None` stands for [`InPlace`](super::InPlace).
pub(crate) struct Arguments<'a> {
    pub context: &'a Context,
    pub input: Option<Loan>,
    pub output: Option<Loan>,
    /// The bytes of the buffers' elements, in which the caller counts.
    pub unit: usize,
}

#[inline]
fn nothing() -> Loan {
    Loan { span: Span::empty(Attributes::HOST), gate: None, spread: None }
}

impl Task {
    #[inline]
    pub(super) fn barrier() -> Self {
        let call = Call::new(Collective::Barrier, false);
        Self { call, combiner: None, input: nothing(), output: nothing() }
    }
}

impl Arguments<'_> {
    #[inline]
    pub fn broadcast(self, root: usize) -> Result<Task> {
        self.is_root(root)?;
        let len = self.output_len();
        Ok(self.task(Collective::Broadcast { root, len }))
    }

    pub(super) fn gather(mut self, ranges: Option<&[Range<usize>]>, root: usize) -> Result<Task> {
        let has_room = self.rooted_has_room(ranges);
        let (own, blocks) = if self.is_root(root)? {
            let mut blocks = self.blocks("output", self.output_len(), ranges)?;
            let block = blocks.of(root).len();
            let own = self.input.as_ref().map_or(block, Loan::len);
            if has_room {
                blocks = self.listed(blocks, own);
            }
            self.same_as_block("output", &blocks, own)?;
            (own, blocks)
        } else {
            self.output = Some(nothing());
            away_from_root(&self.input, has_room || ranges.is_some())?
        };
        Ok(self.task(Collective::Gather { root, own, blocks }))
    }

    pub(super) fn scatter(mut self, ranges: Option<&[Range<usize>]>, root: usize) -> Result<Task> {
        let has_room = self.rooted_has_room(ranges);
        let (own, blocks) = if self.is_root(root)? {
            let mut blocks = self.blocks("input", self.input_len(), ranges)?;
            let block = blocks.of(root).len();
            let mut own = self.output.as_ref().map_or(block, Loan::len);
            if self.context.allows_spare_room() {
                own = own.min(block);
            }
            if has_room {
                blocks = self.listed(blocks, block);
            }
            self.same_as_block("input", &blocks, own)?;
            (own, blocks)
        } else {
            self.input = Some(nothing());
            away_from_root(&self.output, has_room || ranges.is_some())?
        };
        Ok(self.task(Collective::Scatter { root, own, blocks }))
    }

    pub(super) fn allgather(self, ranges: Option<&[Range<usize>]>) -> Result<Task> {
        let blocks = self.blocks("output", self.output_len(), ranges)?;
        let block = blocks.of(self.context.rank).len();
        let own = self.input.as_ref().map_or(block, Loan::len);
        if own > block || !self.context.allows_spare_room() {
            self.same_as_block("output", &blocks, own)?;
        }
        Ok(self.task(Collective::Allgather { own, blocks }))
    }

    pub(super) fn alltoall(self, ranges: Option<[&[Range<usize>]; 2]>) -> Result<Task> {
        let mut received = self.blocks("output", self.output_len(), ranges.map(|[_, to]| to))?;
        let sent = match &self.input {
            Some(input) => self.blocks("input", input.len(), ranges.map(|[from, _]| from))?,
            None => received.clone(),
        };
        let sends = sent.of(self.context.rank).len();
        if ranges.is_some() && self.context.allows_spare_room() {
            received = self.listed(received, sends);
        }
        let receives = received.of(self.context.rank).len();
        self.same("the input's block for this rank", sends, "the output's", receives)?;
        Ok(self.task(Collective::Alltoall { sent, received }))
    }

    /// Every reduction but a reduce-scatter.
    #[inline(always)]
    pub fn reduce(mut self, share: Share, combiner: Combiner) -> Result<Task> {
        let has_result = match share {
            Share::Root(root) => self.is_root(root)?,
            Share::Exclusive => self.context.rank > 0,
            _ => true,
        };
        if self.input.is_some() && has_result {
            self.same("the input", self.input_len(), "the output", self.output_len())?;
        } else if self.input.is_some() {
            self.output = Some(nothing());
        }
        self.reduction(share, combiner)
    }

    pub(super) fn reduce_scatter(
        self,
        counts: Option<&[usize]>,
        combiner: Combiner,
    ) -> Result<Task> {
        let len = self.input_len();
        let ranges: Option<Vec<_>> = counts.map(|counts| {
            let next = |end: &mut usize, &count| {
                Some(std::mem::replace(end, end.saturating_add(count))..*end)
            };
            counts.iter().scan(0, next).collect()
        });
        let blocks = self.blocks("input", len, ranges.as_deref())?;
        let size = self.context.members.len();
        self.same("the input", len, "the counts' sum", blocks.of(size - 1).end)?;
        (0..size).try_for_each(|rank| whole_elements(blocks.of(rank).len(), &combiner))?;
        if self.input.is_some() {
            let own = blocks.of(self.context.rank).len();
            self.same("the output", self.output_len(), "this rank's block", own)?;
        }
        self.reduction(Share::Scattered(blocks), combiner)
    }

    #[inline(always)]
    fn reduction(self, share: Share, combiner: Combiner) -> Result<Task> {
        let len = self.input_len();
        whole_elements(len, &combiner)?;
        if let Combiner::BuiltIn(element, operation) = combiner
            && !element.supports(operation)
        {
            return Err(Error::invalid(format!("{operation:?} takes integers, not {element:?}")));
        }
        if let (Some(Loan { span: input, .. }), Some(Loan { span: output, .. })) =
            (&self.input, &self.output)
            && input.address().max(output.address())
                < (input.address() + len).min(output.address() + output.len())
        {
            return Err(Error::invalid("the input and the output overlap; pass `InPlace` instead"));
        }
        let reduction = combiner.reduction(share, len);
        Ok(Task { combiner: Some(combiner), ..self.task(Collective::Reduce(reduction)) })
    }

    #[inline(always)]
    fn task(self, collective: Collective) -> Task {
        Task {
            call: Call::new(collective, self.input.is_none() || self.output.is_none()),
            combiner: None,
            input: self.input.unwrap_or_else(nothing),
            output: self.output.unwrap_or_else(nothing),
        }
    }

    /// The bytes of the contribution, wherever it is.
    #[inline]
    fn input_len(&self) -> usize {
        self.input.as_ref().map_or(self.output_len(), Loan::len)
    }

    #[inline]
    fn output_len(&self) -> usize {
        self.output.as_ref().map_or(0, Loan::len)
    }

    #[inline]
    fn is_root(&self, root: usize) -> Result<bool> {
        self.context.members.in_job(root).map(|_| root == self.context.rank)
    }

    /// Whether the receives of a gather or a scatter may have room to spare. In a tree they may not,
    /// since a rank could not tell where the blocks lie that it passes on.
    fn rooted_has_room(&self, ranges: Option<&[Range<usize>]>) -> bool {
        self.context.allows_spare_room()
            && (ranges.is_some() || self.context.members.len() <= FEW_RANKS)
    }

    /// The blocks as a list, whose lengths ranks need not agree on. This rank's is cut to `own`.
    fn listed(&self, blocks: Blocks, own: usize) -> Blocks {
        let mut ranges = match blocks {
            Blocks::Varying(ranges) => ranges,
            even => (0..self.context.members.len()).map(|rank| even.of(rank)).collect(),
        };
        let range = &mut ranges[self.context.rank];
        range.end = range.start + own.min(range.len());
        Blocks::Varying(ranges)
    }

    /// Checks this rank's `own` bytes against its block of the `whole` buffer.
    fn same_as_block(&self, whole: &str, blocks: &Blocks, own: usize) -> Result<()> {
        let block = blocks.of(self.context.rank).len();
        self.same(format_args!("this rank's block of the {whole}"), block, "its other buffer", own)
    }

    /// Divides a buffer of `len` bytes among the ranks: evenly, or by ranges of elements.
    fn blocks(&self, buffer: &str, len: usize, ranges: Option<&[Range<usize>]>) -> Result<Blocks> {
        let (size, count) = (self.context.members.len(), len / self.unit);
        let refuse = |text| Err(Error::invalid(text));
        let Some(ranges) = ranges else {
            return match count % size {
                0 => Ok(Blocks::Even(len / size)),
                _ => refuse(format!(
                    "the {buffer}'s {count} elements do not divide among {size} ranks"
                )),
            };
        };
        if ranges.len() != size {
            return refuse(format!(
                "the {buffer} has {} blocks; give one for each of {size} ranks",
                ranges.len()
            ));
        }
        let is_outside = |range: &&Range<usize>| {
            range.start > range.end || !range.is_empty() && range.end > count
        };
        if let Some(range) = ranges.iter().find(is_outside) {
            return refuse(format!(
                "the block {range:?} is not a part of the {buffer}'s {count} elements"
            ));
        }
        if buffer == "output" {
            let mut sorted: Vec<_> = ranges.iter().filter(|range| !range.is_empty()).collect();
            sorted.sort_by_key(|range| range.start);
            if let Some([a, b]) = sorted.windows(2).find(|pair| pair[0].end > pair[1].start) {
                return refuse(format!("the blocks {a:?} and {b:?} of the output overlap"));
            }
        }
        let bytes = |index: usize| index.min(count) * self.unit;
        Ok(Blocks::Varying(
            ranges.iter().map(|range| bytes(range.start)..bytes(range.end)).collect(),
        ))
    }

    #[inline]
    fn same(
        &self,
        one: impl std::fmt::Display,
        len: usize,
        other: &str,
        other_len: usize,
    ) -> Result<()> {
        if len == other_len {
            return Ok(());
        }
        let (count, other_count) = (len / self.unit, other_len / self.unit);
        Err(Error::invalid(format!("{one} has {count} elements, but {other} has {other_count}")))
    }
}

/// This rank's bytes, and what it knows of the root's blocks.
fn away_from_root(own: &Option<Loan>, is_listed: bool) -> Result<(usize, Blocks)> {
    let own = own.as_ref().ok_or_else(|| Error::invalid("only the root may pass `InPlace`"))?.len();
    Ok((own, if is_listed { Blocks::Varying(Box::default()) } else { Blocks::Even(own) }))
}

#[inline]
fn whole_elements(len: usize, combiner: &Combiner) -> Result<()> {
    match (combiner.element(), len.checked_rem(combiner.element())) {
        (_, Some(0)) => Ok(()),
        (size, _) => {
            Err(Error::invalid(format!("{len} bytes are not whole elements of {size} bytes")))
        }
    }
}

//! Reductions through the slots. Operands are combined where their ranks have posted them.
//!
//! They are bracketed as the schedules bracket them, so a result has the same bits either way.

use std::ops::Range;

use rankwire_core::collective::{Order, Reduction, SMALL_REDUCTION, Share};

use super::shares::ROUND;
use super::slots::{Form, Post};
use super::{Flow, Halt, MAX_LEN, Node, Part, SHORTEST_FRAGMENT, Stage, clipped, fetch_start};
use crate::buffer::Span;
use crate::collective::reducer::Combiner;

/// Up to so many bytes of other ranks' operands, each rank that wants the result works it out alone.
/// Above, the ranks split the work.
const ALONE_FOR_ALL: usize = 8 << 10;
const ALONE_FOR_ONE: usize = 32 << 10;

/// With more bytes of operands, the last rank of a scan would take longer than messages do.
const LONGEST_SCAN: usize = 128 << 10;

impl Part<'_> {
    #[inline(always)]
    pub(super) fn reduce(&mut self, reduction: &Reduction) -> Flow {
        let &Reduction { ref share, len, element, .. } = reduction;
        let others_len = len.saturating_mul(self.size - 1);
        let is_split = match share {
            // Two ranks move as many bytes either way, and a built-in operation costs less than that.
            Share::All if self.size == 2 && self.is_built_in() => false,
            Share::All => others_len > ALONE_FOR_ALL,
            Share::Scattered(_) => len > SHORTEST_FRAGMENT,
            // Reading a single rank's stream costs a root less than its share would.
            Share::Root(_) => others_len > ALONE_FOR_ONE && self.size > 2,
            Share::Inclusive | Share::Exclusive => false,
        };
        let is_scan = matches!(share, Share::Inclusive | Share::Exclusive);
        if !self.is_on_host()
            || len > MAX_LEN
            || element > ROUND / self.size
            || is_scan && others_len > LONGEST_SCAN && self.size > 2
        {
            return self.turn_to(Halt::Messages);
        }
        if is_split { self.reduce_in_shares(reduction) } else { self.reduce_alone(reduction) }
    }

    #[inline(always)]
    pub(super) fn operand(&self) -> &Span {
        if self.in_place { self.output } else { self.input }
    }

    /// A user's function is promised aligned operands, which another rank's buffer may not be.
    #[inline(always)]
    fn is_built_in(&self) -> bool {
        matches!(self.combiner, Some(Combiner::BuiltIn(..)))
    }

    /// Has the other ranks read this one's operand in place if that is better, and says whether they do.
    #[inline(always)]
    pub(super) fn maps_operand(&mut self, read: usize, total: usize) -> Flow<bool> {
        if self.cursor.step == 0 && self.is_built_in() {
            let operand = if self.in_place { self.output } else { self.input };
            self.try_mapped(operand, read, total)?;
        }
        Ok(self.cursor.is_input_mapped)
    }

    /// Each rank streams its operand, and whoever wants the result combines them all.
    #[inline(always)]
    fn reduce_alone(&mut self, reduction: &Reduction) -> Flow {
        let &Reduction { ref share, len, .. } = reduction;
        let (count, order) = match *share {
            Share::Root(root) if root != self.rank => (0, Order::Reduction),
            Share::Inclusive => (self.rank + 1, Order::Scan),
            Share::Exclusive => (self.rank, Order::Scan),
            _ => (self.size, Order::Reduction),
        };
        // Only in a large reduction may a rank turn to messages that not all read from.
        let must_agree = len > SMALL_REDUCTION;
        let is_last_of_scan = order == Order::Scan && self.rank + 1 == self.size;
        let is_read = *share != Share::Root(self.rank) && !is_last_of_scan;
        let most = match len <= SHORTEST_FRAGMENT {
            true => len,
            false => reduction.whole_elements_in(self.fragment_len(len)),
        };
        loop {
            let start = self.cursor.step as usize * most;
            let own = clipped(self.operand(), start, most);
            if self.cursor.stage == Stage::Post {
                let is_first = self.cursor.step == 0;
                if is_read {
                    let is_overwritten = self.in_place && count > 0;
                    if is_overwritten || !self.maps_operand(len, len)? {
                        self.post(own, len)?;
                    }
                } else if is_first && must_agree {
                    self.post_nothing(Form::Data, len)?;
                }
                self.enter(if is_first && must_agree { Stage::Agree } else { Stage::Read });
            }
            if self.cursor.stage == Stage::Agree {
                self.agree_on(len)?;
            }
            if count == 0 && self.cursor.is_input_mapped {
                return Ok(());
            }
            self.gather_operands(count, len, 0, start..start + own.len())?;
            let (from, to) = match share {
                Share::Scattered(blocks) => (blocks.of(self.rank), 0),
                _ => (0..own.len(), start),
            };
            if count > 0 {
                // In place, a block of the result may overlap its operand.
                let is_moved = self.in_place && from.start != 0;
                let own = if is_moved { self.read(self.rank)?.bytes() } else { own };
                self.await_function(count, order, own, from.clone())?;
                self.combine(count, order, own, from.clone(), self.output.part(to, from.len()))?;
            }
            if count == self.size {
                self.node.slots.note_all_here();
            }
            self.cursor.steps = self.cursor.step + 1 + u32::from(start + most < len);
            if !self.pass()? {
                return Ok(());
            }
        }
    }

    /// As [`Self::agree`], and checks the length, of which a signature holds only a digest.
    pub(super) fn agree_on(&mut self, len: usize) -> Flow {
        self.agree()?;
        self.cursor.are_all_mapped = self.cursor.is_input_mapped;
        self.with_others(self.size, |this, rank| {
            let Post { total: came, form, .. } = this.read(rank)?;
            this.cursor.are_all_mapped &= form == Form::Mapped;
            if came == len { Ok(()) } else { Err(Halt::Length { rank, came, due: len }) }
        })?;
        self.enter(Stage::Read);
        Ok(())
    }

    /// Notes where a `part` of the operand lies for each other rank among the first `count`: at
    /// `offset` in its post, or in its buffer.
    #[inline(always)]
    pub(super) fn gather_operands(
        &mut self,
        count: usize,
        total: usize,
        offset: usize,
        part: Range<usize>,
    ) -> Flow {
        self.with_others(count, |this, rank| {
            let mapped = if this.cursor.step > 0 { this.node.mapped_input(rank) } else { None };
            let (bytes, offset, came) = match mapped {
                Some(buffer) => (buffer, part.start, total),
                None => match this.follow(rank)? {
                    post if post.form == Form::Mapped => {
                        (this.attach(rank, post)?.0, part.start, post.total)
                    }
                    post => (post.bytes(), offset, post.total),
                },
            };
            let operand = clipped(&bytes, offset, part.len());
            if (came, operand.len()) != (total, part.len()) {
                return Err(Halt::Length { rank, came, due: total });
            }
            this.node.operands.set(rank, operand);
            if count > 2 {
                fetch_start(operand);
            }
            Ok(())
        })
    }

    /// Has a user's function work out what [`Self::combine`] will be asked for, outside the lock.
    #[inline(always)]
    pub(super) fn await_function(
        &mut self,
        count: usize,
        order: Order,
        own: Span,
        from: Range<usize>,
    ) -> Flow {
        let Some(combiner @ Combiner::Function { .. }) = self.combiner else { return Ok(()) };
        let Node { operands, combined, .. } = &mut *self.node;
        let Some(errands) = self.outside.errands() else { return Ok(()) };
        let errand = combined.get_or_insert_with(|| {
            operands.set(self.rank, own);
            // SAFETY: as in `combine`, and the step is not passed until the work has run.
            errands.add(unsafe { operands.combination(combiner, count, order, from) })
        });
        errand.get().map(drop).ok_or(Halt::ForGpu)
    }

    /// Combines a range of the gathered operands and of this rank's into `to`.
    #[inline(always)]
    pub(super) fn combine(
        &mut self,
        count: usize,
        order: Order,
        own: Span,
        from: Range<usize>,
        to: Span,
    ) -> Flow {
        let combiner = self.combiner.expect("a reduction has a combiner");
        if let Some(errand) = self.node.combined.take() {
            let result = errand.get().expect("it has been awaited").as_ref();
            let lines = result.map_err(|error| Halt::Failed(error.clone()))?;
            to.write(&bytemuck::cast_slice(lines)[..to.len()]);
            return Ok(());
        }
        self.node.operands.set(self.rank, own);
        // SAFETY: the first `count` have been set in this step, and stay until it is passed. `to` is
        // this rank's operand or apart from all.
        unsafe { self.node.operands.combine(combiner, count, order, from, to) }
            .map_err(Halt::Failed)
    }
}

//! Long reductions through the slots, in which each rank combines one share of the data.
//!
//! A round takes a part of every share. In its first step the ranks hand each other their operands,
//! and in its second they post their results.

use std::ops::Range;

use rankwire_core::collective::{Order, Reduction, Share};

use super::slots::{Form, MAX_POST};
use super::{Flow, Part, Stage, clipped, fetch_start};
use crate::buffer::Span;

/// What a rank posts in one round, so that a few rounds fit its ring.
pub(super) const ROUND: usize = MAX_POST / 2;

/// A shorter share of the work is not worth another rank's flag.
const LEAST_SHARE: usize = 256;

/// From this length the cells save more than it costs that the ranks must meet before they use them.
const CELLS_FROM: usize = 8 << 10;

/// Where the ranks find each other's operands.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Source {
    /// In each rank's post, or in the buffer that this describes.
    Posts,
    /// In the cells, which lie swapped or not in this round.
    Cells(bool),
}

/// One round of a call.
struct Round<'a> {
    reduction: &'a Reduction,
    source: Source,
    /// The length of a share, unless the call says what each rank gets.
    even: usize,
    /// The bytes of each share that earlier rounds have taken, and the most that this one takes.
    done: usize,
    stride: usize,
}

impl Round<'_> {
    fn share_of(&self, rank: usize) -> Range<usize> {
        let Reduction { share, len, .. } = self.reduction;
        match share {
            Share::Scattered(blocks) => blocks.of(rank),
            _ => (rank * self.even).min(*len)..((rank + 1) * self.even).min(*len),
        }
    }

    /// What it takes of a rank's share.
    fn part_of(&self, rank: usize) -> Range<usize> {
        let Range { start, end } = self.share_of(rank);
        end.min(start + self.done)..end.min(start + self.done + self.stride)
    }

    fn is_scattered(&self) -> bool {
        matches!(self.reduction.share, Share::Scattered(_))
    }
}

impl Part<'_> {
    pub(super) fn reduce_in_shares(&mut self, reduction: &Reduction) -> Flow {
        let (&Reduction { ref share, len, element, .. }, size) = (reduction, self.size);
        let even = len.div_ceil(size).max(LEAST_SHARE).next_multiple_of(element);
        let mut round = Round { reduction, source: Source::Posts, even, done: 0, stride: 0 };
        let longest = (0..size).map(|rank| round.share_of(rank).len()).max().unwrap_or(0);
        let uses_cells = len >= CELLS_FROM && !self.cursor.are_all_mapped;
        let most = match uses_cells {
            true => self.node.slots.cells.capacity(),
            // Only results then pass through the rings.
            false if self.cursor.are_all_mapped => ROUND,
            false => ROUND / size,
        };
        round.stride = longest.min(reduction.whole_elements_in(most));
        // With cells, the ranks only meet in the place of a first round.
        let (first, rounds) = (usize::from(uses_cells), longest.div_ceil(round.stride));
        self.cursor.steps = 2 * (first + rounds) as u32;
        if self.cursor.step == 0 && matches!(self.cursor.stage, Stage::Post | Stage::Agree) {
            self.meet(&round, uses_cells)?;
            // The rounds are then cut otherwise.
            if self.cursor.are_all_mapped {
                return self.reduce_in_shares(reduction);
            }
        }
        let wants_all = *share == Share::All || *share == Share::Root(self.rank);
        loop {
            let index = self.cursor.step as usize / 2 - first;
            let are_swapped = self.cursor.were_cells_swapped ^ (index % 2 == 1);
            round.source = if uses_cells { Source::Cells(are_swapped) } else { Source::Posts };
            round.done = index * round.stride;
            if self.cursor.stage == Stage::Post {
                self.hand_out_operands(&round)?;
                self.enter(Stage::Read);
            }
            if self.cursor.stage == Stage::Read {
                self.find_operands(&round)?;
                if uses_cells && index + 1 == rounds {
                    self.node.slots.cells.leave_swapped(!are_swapped);
                }
                self.enter(Stage::PostResult);
            }
            if self.cursor.stage == Stage::PostResult {
                self.finish_share(&round, wants_all)?;
                self.cursor.step += 1;
                self.node.slots.pass(self.cursor.step);
                self.enter(Stage::ReadResults);
            }
            if wants_all {
                self.with_others(size, |this, rank| this.take_result(rank, round.part_of(rank)))?;
            }
            if !self.pass()? {
                return Ok(());
            }
        }
    }

    /// Makes this rank's first post, and waits for those of all others.
    fn meet(&mut self, round: &Round<'_>, uses_cells: bool) -> Flow {
        let len = round.reduction.len;
        if self.cursor.stage == Stage::Post {
            if !uses_cells {
                self.hand_out_operands(round)?;
            } else if !self.leaves_operand_in_place(round)? {
                self.post_nothing(Form::Data, len)?;
            }
            self.enter(Stage::Agree);
        }
        self.agree_on(len)?;
        if uses_cells && !self.cursor.are_all_mapped {
            self.cursor.were_cells_swapped = self.node.slots.cells.are_swapped();
            self.cursor.step = 2;
            self.node.slots.pass(self.cursor.step);
            self.enter(Stage::Post);
        }
        Ok(())
    }

    /// In place, a block of the result may overlap its operand, so that must be copied too.
    fn copies_own_operand(&self, round: &Round<'_>) -> bool {
        round.is_scattered() && self.in_place
    }

    /// Has the other ranks read this one's operand where it lies if that is better, and says whether they do.
    fn leaves_operand_in_place(&mut self, round: &Round<'_>) -> Flow<bool> {
        let len = round.reduction.len;
        Ok(!self.copies_own_operand(round) && self.maps_operand(len - len / self.size, len)?)
    }

    /// What this rank contributes to another's part of the round.
    fn operand_for(&self, round: &Round<'_>, rank: usize) -> Span {
        let part = round.part_of(rank);
        self.operand().part(part.start, part.len())
    }

    fn cell(&self, writer: usize, reader: usize, are_swapped: bool) -> Span {
        // SAFETY: the ranks have met, and in each round every rank reads every other's post.
        unsafe { self.node.slots.cells.between(writer, reader, are_swapped) }
    }

    fn hand_out_operands(&mut self, round: &Round<'_>) -> Flow {
        let (own, copies_own, stride) = (self.rank, self.copies_own_operand(round), round.stride);
        let readers = (0..self.size).filter(|&rank| rank != own || copies_own);
        let room = match round.source {
            Source::Cells(are_swapped) => {
                let room = self.reserve(0)?;
                for rank in readers {
                    self.cell(own, rank, are_swapped).write(self.operand_for(round, rank).bytes());
                }
                room
            }
            Source::Posts if self.leaves_operand_in_place(round)? => return Ok(()),
            Source::Posts => {
                let room = self.reserve(self.size * stride)?;
                for rank in readers {
                    let operand = self.operand_for(round, rank);
                    self.node.slots.fill(room.bytes().part(rank * stride, stride), operand);
                }
                room
            }
        };
        self.node.slots.publish(room, Form::Data, round.reduction.len);
        Ok(())
    }

    /// Notes where the other ranks' operands for this one's part lie.
    fn find_operands(&mut self, round: &Round<'_>) -> Flow {
        let own = round.part_of(self.rank);
        let Source::Cells(are_swapped) = round.source else {
            let count = if own.is_empty() { 0 } else { self.size };
            return self.gather_operands(count, round.reduction.len, self.rank * round.stride, own);
        };
        self.with_others(self.size, |this, rank| {
            this.read(rank)?;
            let operand = this.cell(rank, this.rank, are_swapped).part(0, own.len());
            this.node.operands.set(rank, operand);
            fetch_start(operand);
            Ok(())
        })
    }

    /// Combines this rank's part of a round. The result goes into the output if this rank wants it,
    /// and is posted in the next step if others do.
    fn finish_share(&mut self, round: &Round<'_>, wants_all: bool) -> Flow {
        let (part, size, total) = (round.part_of(self.rank), self.size, round.reduction.len);
        let len = part.len();
        if len == 0 {
            return Ok(());
        }
        let own = match round.source {
            _ if !self.copies_own_operand(round) => self.operand_for(round, self.rank),
            Source::Cells(are_swapped) => self.cell(self.rank, self.rank, are_swapped).part(0, len),
            Source::Posts => self.read(self.rank)?.bytes().part(self.rank * round.stride, len),
        };
        self.await_function(size, Order::Reduction, own, 0..len)?;
        let kept =
            if round.is_scattered() { Some(round.done) } else { wants_all.then_some(part.start) };
        let kept = kept.map(|offset| self.output.part(offset, len));
        if let Some(to) = kept.filter(|_| round.reduction.share != Share::All) {
            return self.combine(size, Order::Reduction, own, 0..len, to);
        }
        let step = self.cursor.step + 1;
        if let Some(to) = kept
            && let Some(memory) = self.expose(&to, len)
        {
            // In place, the operand is gone once it has been combined, so the post must not halt.
            self.reserve_for(step, 0)?;
            self.combine(size, Order::Reduction, own, 0..len, to)?;
            return self.post_mapped(step, memory, total, [].into_iter());
        }
        let room = self.reserve_for(step, len)?;
        let result = room.bytes();
        self.combine(size, Order::Reduction, own, 0..len, result)?;
        self.node.slots.publish(room, Form::Data, total);
        kept.inspect(|to| to.write(result.bytes()));
        Ok(())
    }

    /// Copies the result for a `part` of the output from the rank that has combined it.
    fn take_result(&mut self, rank: usize, part: Range<usize>) -> Flow {
        if part.is_empty() {
            return Ok(());
        }
        let result = match self.read(rank)? {
            post if post.form == Form::Mapped => self.attach(rank, post)?.0,
            post => post.bytes(),
        };
        self.output.part(part.start, part.len()).write(clipped(&result, 0, part.len()).bytes());
        Ok(())
    }
}

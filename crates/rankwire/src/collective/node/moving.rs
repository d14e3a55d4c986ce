//! The collectives that only move data, through the slots.
//!
//! A block that several ranks want is written once and streamed in fragments. A large block for one
//! rank goes in a message, which copies it only once.

use std::ops::Range;

use rankwire_core::collective::Blocks;

use super::mapped::Entry;
use super::slots::{Form, MAX_POST, Post};
use super::{Flow, Halt, MAX_LEN, Part, Stage, clipped};
use crate::buffer::Span;

/// The longest block that goes through the slots to a single reader.
const MAX_BLOCK_FOR_ONE: usize = 16 << 10;

/// The longest block that a root posts for each of several ranks. They would all wait until it has
/// written the last, while messages let the first start at once.
const MAX_SCATTERED: usize = 2 << 10;

/// The most that a lone reader copies out of mapped buffers. With more, their owners had better
/// help, which they do with messages.
const MAX_MAPPED_FOR_ONE: usize = 64 << 10;

/// The bytes of a rank's entry in a [`Form::Listed`] post.
const ENTRY: usize = 2 * size_of::<u32>();

#[inline(always)]
fn block(buffer: &Span, range: Range<usize>) -> Span {
    buffer.part(range.start, range.len())
}

/// Where a listed block starts after `end`. A long one is copied fastest from a cache line's start.
#[inline(always)]
fn start_of(end: usize, len: usize) -> usize {
    if len < 256 { end } else { end.saturating_add(63) & !63 }
}

impl Part<'_> {
    /// Whether this rank can stream a block that all others want.
    #[inline(always)]
    fn can_stream(&self, len: usize) -> bool {
        self.is_on_host() && len <= if self.size == 2 { MAX_BLOCK_FOR_ONE } else { MAX_LEN }
    }

    /// Posts this step's fragment of a block, if it has one. Returns where that lies in the block.
    #[inline(always)]
    fn post_fragment(&mut self, whole: &Span) -> Flow<Range<usize>> {
        let (step, len) = (self.cursor.step as usize, self.fragment_len(whole.len()));
        let fragment = clipped(whole, step * len, len);
        if step == 0 || !fragment.is_empty() {
            self.post(fragment, whole.len())?;
        }
        let start = fragment.address() - whole.address();
        if start + fragment.len() < whole.len() {
            self.cursor.steps = self.cursor.step + 2;
        }
        Ok(start..start + fragment.len())
    }

    /// Copies this step's fragment of a rank's block, whose first post has been [checked](Self::check).
    #[inline(always)]
    fn take_fragment(&mut self, rank: usize, post: Post, to: &Span) -> Flow {
        if post.form == Form::Mapped {
            let (whole, _) = self.attach(rank, post)?;
            self.node.totals[rank] = 0;
            self.deliver(*to, clipped(&whole, 0, to.len()));
            return Ok(());
        }
        let offset = self.cursor.step as usize * self.fragment_len(post.total);
        let end = offset + post.bytes().len();
        if end > to.len() {
            return Err(Halt::Length { rank, came: end, due: to.len() });
        }
        self.deliver(to.part(offset, end - offset), post.bytes());
        if end < post.total {
            self.cursor.steps = self.cursor.step + 2;
        }
        Ok(())
    }

    /// Reads this step's fragment of one of several blocks, unless that has ended.
    #[inline(always)]
    fn read_stream(&mut self, rank: usize, to: Span) -> Flow {
        let (step, total) = (self.cursor.step as usize, self.node.totals[rank]);
        if step > 0 && step * self.fragment_len(total) >= total {
            return Ok(());
        }
        let post = self.read(rank)?;
        if post.form == Form::Messages {
            self.node.totals[rank] = 0;
            return self.outside.receive(rank, to).map_err(Halt::Failed);
        }
        self.check(rank, post.total, to.len())?;
        self.node.totals[rank] = post.total;
        self.take_fragment(rank, post, &to)
    }

    #[inline(always)]
    fn check(&self, rank: usize, came: usize, due: usize) -> Flow {
        let fits = came == due || self.call.has_room && came < due;
        if fits { Ok(()) } else { Err(Halt::Length { rank, came, due }) }
    }

    #[inline(always)]
    pub(super) fn broadcast(&mut self, root: usize) -> Flow {
        let data = self.output;
        if self.rank == root && self.cursor.step == 0 {
            let len = data.len();
            if (self.size > 2 || len <= MAX_MAPPED_FOR_ONE) && self.try_mapped(data, len, len)? {
                return Ok(());
            } else if !self.can_stream(len) {
                return self.turn_to(Halt::Messages);
            }
        }
        loop {
            if self.cursor.stage != Stage::Pass && self.rank == root {
                self.post_fragment(data)?;
            } else if self.cursor.stage != Stage::Pass {
                let post = self.follow(root)?;
                self.check(root, post.total, data.len())?;
                if self.is_gated {
                    return Err(Halt::ForOutput);
                }
                self.take_fragment(root, post, data)?;
            }
            if !self.pass()? {
                return Ok(());
            }
        }
    }

    #[inline(always)]
    pub(super) fn gather(&mut self, root: usize, own: usize, blocks: &Blocks) -> Flow {
        if self.rank != root && self.cursor.step == 0 {
            let is_short = own.saturating_mul(self.size - 1) <= MAX_MAPPED_FOR_ONE;
            if is_short && self.try_mapped(self.input, own, own)? {
                return Ok(());
            } else if own > MAX_BLOCK_FOR_ONE || !self.is_on_host() {
                return self.turn_to(Halt::MessageToRoot(root));
            }
        }
        loop {
            if self.cursor.stage == Stage::Post {
                if self.rank != root {
                    self.post_fragment(self.input)?;
                } else if self.cursor.step == 0 && !self.in_place && own <= MAX_BLOCK_FOR_ONE {
                    self.deliver(block(self.output, blocks.of(root)), *self.input);
                }
                self.enter(Stage::Read);
            }
            if self.cursor.stage == Stage::Read && self.rank == root {
                self.with_others(self.size, |this, rank| {
                    this.read_stream(rank, block(this.output, blocks.of(rank)))
                })?;
                // The other ranks' messages move meanwhile.
                if self.cursor.step == 0 && !self.in_place && own > MAX_BLOCK_FOR_ONE {
                    self.outside.start_messages();
                    self.deliver(block(self.output, blocks.of(root)), *self.input);
                }
            }
            if !self.pass()? {
                return Ok(());
            }
        }
    }

    #[inline(always)]
    pub(super) fn allgather(&mut self, own: usize, blocks: &Blocks) -> Flow {
        let own_block = block(self.output, blocks.of(self.rank));
        let data = if self.in_place { &own_block } else { self.input };
        loop {
            if self.cursor.stage == Stage::Post {
                let is_first = self.cursor.step == 0;
                let part = if is_first && self.try_mapped(data, own, own)? {
                    0..own
                } else if self.cursor.is_input_mapped {
                    0..0
                } else if self.can_stream(own) {
                    self.post_fragment(data)?
                } else {
                    return self.turn_to(Halt::Messages);
                };
                if !self.in_place {
                    block(&own_block, part.clone()).copy_from(block(self.input, part));
                }
                self.enter(if self.cursor.step == 0 { Stage::Agree } else { Stage::Read });
            }
            if self.cursor.stage == Stage::Agree {
                self.agree()?;
            }
            self.with_others(self.size, |this, rank| {
                this.read_stream(rank, block(this.output, blocks.of(rank)))
            })?;
            if !self.pass()? {
                return Ok(());
            }
        }
    }

    #[inline(always)]
    pub(super) fn scatter(&mut self, root: usize, own: usize, blocks: &Blocks) -> Flow {
        if self.cursor.stage != Stage::Pass && self.rank != root {
            let post = self.follow(root)?;
            self.take_block(root, post, *self.output)?;
        } else if self.rank == root {
            let most = if self.size > 2 { MAX_SCATTERED } else { MAX_BLOCK_FOR_ONE };
            self.post_blocks(self.input, blocks, most)?;
            if !self.in_place {
                self.output.copy_from(block(self.input, blocks.of(root)).part(0, own));
            }
        }
        self.pass().map(drop)
    }

    #[inline(always)]
    pub(super) fn alltoall(&mut self, sent: &Blocks, received: &Blocks) -> Flow {
        if self.cursor.stage == Stage::Post {
            let from = if self.in_place { self.output } else { self.input };
            self.post_blocks(from, sent, MAX_BLOCK_FOR_ONE)?;
            if !self.in_place {
                let own = block(self.input, sent.of(self.rank));
                block(self.output, received.of(self.rank)).copy_from(own);
            }
            self.enter(Stage::Agree);
        }
        self.agree()?;
        self.with_others(self.size, |this, rank| {
            let post = this.read(rank)?;
            this.take_block(rank, post, block(this.output, received.of(rank)))
        })
    }

    /// Posts a block for each other rank, or turns the call to messages. It copies no block of more
    /// than `most` bytes.
    #[inline(always)]
    fn post_blocks(&mut self, from: &Span, blocks: &Blocks, most: usize) -> Flow {
        let (rank, size) = (self.rank, self.size);
        let is_overwritten = from.address() == self.output.address();
        let &Blocks::Even(len) = blocks else {
            return self.post_listed(from, blocks, most, is_overwritten);
        };
        if !is_overwritten && self.try_mapped(from, len, len)? {
            return Ok(());
        }
        if len > most || len * (size - 1) > MAX_POST || !self.is_on_host() {
            return self.turn_to(Halt::Messages);
        }
        let room = self.reserve(len * (size - 1))?;
        let (before, after) = (rank * len, (size - 1 - rank) * len);
        self.node.slots.fill(room.bytes(), from.part(0, before));
        self.node.slots.fill(room.bytes().part(before, after), from.part(before + len, after));
        self.node.slots.publish(room, Form::Data, len);
        Ok(())
    }

    fn post_listed(
        &mut self,
        from: &Span,
        blocks: &Blocks,
        most: usize,
        is_overwritten: bool,
    ) -> Flow {
        let (own, mut end) = (self.rank, ENTRY * (self.size - 1));
        let others = (0..self.size - 1).map(|place| blocks.of(place + usize::from(place >= own)));
        let (sum, longest) = others.clone().fold((end, 0), |(sum, longest), it| {
            (start_of(sum, it.len()).saturating_add(it.len()), it.len().max(longest))
        });
        if !is_overwritten && let Some(memory) = self.expose(from, longest) {
            return self.post_mapped(0, memory, 0, others.map(|it| [it.start, it.len()]));
        }
        if longest > most || sum > MAX_POST || !self.is_on_host() {
            return self.turn_to(Halt::Messages);
        }
        let room = self.reserve(sum)?;
        for (place, range) in others.enumerate() {
            end = start_of(end, range.len());
            let (entry, len) = ([end as u32, range.len() as u32], range.len());
            room.bytes().part(place * ENTRY, ENTRY).write(bytemuck::bytes_of(&entry));
            self.node.slots.fill(room.bytes().part(end, len), block(from, range));
            end += len;
        }
        self.node.slots.publish(room, Form::Listed, 0);
        Ok(())
    }

    /// Copies this rank's block out of what [`Self::post_blocks`] has posted.
    #[inline(always)]
    fn take_block(&mut self, writer: usize, post: Post, to: Span) -> Flow {
        let (place, mut all) = (self.rank - usize::from(self.rank > writer), post.bytes());
        let (offset, len) = match post.form {
            Form::Mapped => {
                let entries;
                (all, entries) = self.attach(writer, post)?;
                let entry = clipped(&entries, place * size_of::<Entry>(), size_of::<Entry>());
                let even = [self.rank * post.total, post.total];
                bytemuck::try_pod_read_unaligned(entry.bytes()).unwrap_or(even).into()
            }
            Form::Listed => {
                let entry = clipped(&all, place * ENTRY, ENTRY);
                let entry = bytemuck::try_pod_read_unaligned::<[u32; 2]>(entry.bytes());
                entry.map(|[offset, len]| (offset as usize, len as usize)).unwrap_or_default()
            }
            _ => (place * post.total, post.total),
        };
        let came = clipped(&all, offset, len);
        self.check(writer, came.len(), to.len())?;
        self.deliver(to, came);
        Ok(())
    }
}

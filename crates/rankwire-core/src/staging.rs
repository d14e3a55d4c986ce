//! Shares out the bounded memory that data passes through on its way to or from a GPU.

use std::ops::Range;

use crate::Span;

const ALIGNMENT: usize = 256;
/// Every range of the engine's starts this far past a multiple of [`ALIGNMENT`]. On Zen 3 a copy is
/// 14 times slower if its target's page offset is 1 to 31 bytes past its source's, and large buffers
/// of users start just past a page.
const SKEW: usize = 128;

/// Lends ranges of one block of memory, pinned or on a device. They may come back in any order.
///
/// Each use that must not wait for another has a pool of its own. The lowest range that fits is
/// lent, since it is the likeliest to be in a cache.
pub struct StagingPool<A> {
    memory: Span<A>,
    /// In order, and none next to another.
    free: Vec<Range<usize>>,
    free_bytes: usize,
}

impl<A: Copy> StagingPool<A> {
    /// The memory that a pool needs in order to lend `count` ranges of `len` bytes at once.
    pub fn room_for(count: usize, len: usize) -> usize {
        count * len.next_multiple_of(ALIGNMENT)
    }

    /// A pool of all of `memory`.
    pub fn new(memory: Span<A>) -> Self {
        let whole = 0..memory.len();
        Self { memory, free: vec![whole], free_bytes: memory.len() }
    }

    /// Lends `len` bytes, at least one, unless it has no such range now.
    #[inline]
    pub fn take(&mut self, len: usize) -> Option<Span<A>> {
        self.take_between(len, len)
    }

    /// Lends at least `least` bytes, and as many more up to `most` as lie beside them.
    pub fn take_between(&mut self, least: usize, most: usize) -> Option<Span<A>> {
        let place = self.free.iter().position(|gap| gap.len() >= least)?;
        let Range { start, end } = self.free[place];
        let len = most.min(end - start);
        let next = self.end_of(start, len);
        self.free_bytes -= next - start;
        if next == end {
            self.free.remove(place);
        } else {
            self.free[place].start = next;
        }
        Some(self.memory.part(start, len))
    }

    /// Takes back a range that it has lent, whole.
    pub fn give_back(&mut self, room: Span<A>) {
        let start = room.address() - self.memory.address();
        let end = self.end_of(start, room.len());
        self.free_bytes += end - start;
        let place = self.free.partition_point(|gap| gap.start < start);
        let before = place.checked_sub(1).filter(|&before| self.free[before].end == start);
        match (before, self.free.get(place).is_some_and(|gap| gap.start == end)) {
            (Some(before), true) => self.free[before].end = self.free.remove(place).end,
            (Some(before), false) => self.free[before].end = end,
            (None, true) => self.free[place].start = start,
            (None, false) => self.free.insert(place, start..end),
        }
    }

    fn end_of(&self, start: usize, len: usize) -> usize {
        (start + len).next_multiple_of(ALIGNMENT).min(self.memory.len())
    }

    /// The block that it lends from.
    pub fn memory(&self) -> &Span<A> {
        &self.memory
    }

    /// The bytes that are not lent.
    pub fn free_bytes(&self) -> usize {
        self.free_bytes
    }

    /// The bytes that are.
    pub fn lent_bytes(&self) -> usize {
        self.memory.len() - self.free_bytes
    }
}

/// An engine's staging for one direction.
pub(crate) struct Pools<A> {
    /// For messages that fit a packet.
    pub small: StagingPool<A>,
    pub fragments: StagingPool<A>,
}

/// Sending and receiving never share memory, so neither can starve the other.
pub(crate) struct Staging<A> {
    pub memory: Span<A>,
    pub outward: Pools<A>,
    pub inward: Pools<A>,
}

impl<A: Copy> Staging<A> {
    pub fn bytes_needed(chunk: usize, chunks: usize, small: usize) -> usize {
        2 * (ALIGNMENT + small + StagingPool::<A>::room_for(chunks, chunk))
    }

    /// About `wanted` bytes for small messages, which hold two of the largest.
    pub fn small_size(wanted: usize, largest: usize) -> usize {
        wanted.next_multiple_of(ALIGNMENT).max(StagingPool::<A>::room_for(2, largest))
    }

    pub fn new(memory: Span<A>, small: usize) -> Self {
        let half = memory.len() / 2;
        let pools = |start: usize| Pools {
            small: StagingPool::new(memory.part(start, small)),
            fragments: StagingPool::new(memory.part(start + small, half - ALIGNMENT - small)),
        };
        Self { memory, outward: pools(SKEW), inward: pools(half + SKEW) }
    }
}

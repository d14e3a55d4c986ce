//! The memory in which the ranks of a long reduction hand each other their operands.
//!
//! Each pair of ranks has two cells, and swaps them after every round. So a rank writes into the cell
//! that it has just read, whose lines are in its cache. In a ring each line would have to come back
//! first, which doubles the time.

use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use crate::buffer::{Span, host_span};

/// The bytes of a rank's cells. It is no power of two, so that they lie in different cache sets.
const ROW: usize = 136 << 10;
/// In longer cells, a round's bytes would leave the first cache before they are combined.
const LONGEST: usize = 34 << 10;
/// The rows follow the page that says how the cells lie.
const HEADER: usize = 4 << 10;
const LINE: usize = 64;

/// One rank's view of the cells.
pub struct Cells {
    address: usize,
    rank: usize,
    size: usize,
    capacity: usize,
}

impl Cells {
    /// The bytes that `size` ranks need.
    pub fn len(size: usize) -> usize {
        HEADER + size * ROW
    }

    /// The bytes that a rank must back.
    pub fn part_of(rank: usize) -> Range<usize> {
        if rank == 0 { 0..Self::len(1) } else { Self::len(rank)..Self::len(rank + 1) }
    }

    /// # Safety
    /// [`Self::len`] bytes of zeroed memory lie at `address`, on a page, while this lives. Only the
    /// other ranks' views use them.
    pub unsafe fn new(address: usize, rank: usize, size: usize) -> Self {
        Self { address, rank, size, capacity: (ROW / size / LINE * LINE).min(LONGEST) }
    }

    /// The bytes that a cell holds.
    pub fn capacity(&self) -> usize {
        self.capacity
    }

    fn header(&self) -> &AtomicBool {
        // SAFETY: the memory starts with it, and it is only ever zero or stored to as such.
        unsafe { &*std::ptr::with_exposed_provenance(self.address) }
    }

    /// Whether the last call left the cells swapped. It is the same for all ranks from when they
    /// have all entered a call, until they have all posted in its last round.
    pub fn are_swapped(&self) -> bool {
        self.header().load(Relaxed)
    }

    /// Follows a call's last round. The first rank's post in the next call publishes it.
    pub fn leave_swapped(&self, are_swapped: bool) {
        if self.rank == 0 {
            self.header().store(are_swapped, Relaxed);
        }
    }

    /// The cell for what `writer` hands `reader` in a round.
    ///
    /// # Safety
    /// Every rank has entered this call, and has posted in the round before, if there was one. The
    /// writer uses the cell until it posts in this round, and the reader from then until it does in
    /// the next.
    pub unsafe fn between(&self, writer: usize, reader: usize, are_swapped: bool) -> Span {
        assert!(writer < self.size && reader < self.size);
        let (row, column) = if are_swapped { (reader, writer) } else { (writer, reader) };
        // SAFETY: it lies in the memory, and the caller keeps its two ranks apart.
        unsafe { host_span(self.address + Self::len(row) + column * self.capacity, self.capacity) }
    }
}

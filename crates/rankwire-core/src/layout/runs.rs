//! Lists any range of a layout's packed bytes as strided runs. Finding its start takes no longer
//! than a search of each level, so there is no position to keep between ranges.

use std::ops::Range;

use super::{Kind, Layout};

/// A CPU takes runs with at least this many blocks in their own order, which suits its caches.
const LONG_RUN: usize = 8;

/// `count` blocks of `block` bytes, evenly spaced both in memory and in the packed bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Run {
    /// Where the first block is, from the layout's origin.
    pub offset: isize,
    /// From one block to the next in memory.
    pub stride: isize,
    /// Where the first block is, from the start of the range that was asked for.
    pub packed: usize,
    /// From one block to the next in the packed bytes. A field of repeated structs has others
    /// between its blocks there too.
    pub packed_stride: usize,
    /// At least 1.
    pub block: usize,
    /// At least 1.
    pub count: usize,
}

impl Run {
    fn single(offset: isize, packed: usize, block: usize) -> Self {
        Self { offset, stride: block as isize, packed, packed_stride: block, block, count: 1 }
    }

    /// Each block as a run of its own.
    pub fn blocks(self) -> impl Iterator<Item = Self> {
        (0..self.count).map(move |n| {
            let offset = self.offset + n as isize * self.stride;
            Self::single(offset, self.packed + n * self.packed_stride, self.block)
        })
    }
}

/// Where a part of a layout starts: in memory, and in the range that was asked for.
#[derive(Clone, Copy)]
struct Place {
    origin: isize,
    packed: usize,
}

impl Layout {
    /// Gives the packed bytes in `range` to `each`, in few runs and in no order.
    /// Panics if the layout is shorter.
    pub fn runs(&self, range: Range<usize>, each: &mut dyn FnMut(Run)) {
        self.list(range, usize::MAX, each);
    }

    /// Like [`Self::runs`], but closer to the order of the bytes.
    pub(crate) fn runs_for_cpu(&self, range: Range<usize>, each: &mut dyn FnMut(Run)) {
        self.list(range, LONG_RUN, each);
    }

    /// The packed bytes in `range`, if they are whole blocks of a layout that is simply strided.
    pub(crate) fn only_run(&self, range: Range<usize>) -> Option<Run> {
        let (mut only, len) = (None, range.len());
        if self.fewest_runs() == 1 {
            self.runs(range, &mut |run| only = Some(run));
        }
        only.filter(|run| run.block * run.count == len)
    }

    fn list(&self, range: Range<usize>, long_run: usize, each: &mut dyn FnMut(Run)) {
        assert!(range.end <= self.len, "range outside its layout");
        self.walk(Place { origin: 0, packed: 0 }, range, long_run, each);
    }

    fn walk(&self, at: Place, range: Range<usize>, long_run: usize, each: &mut dyn FnMut(Run)) {
        walk(self.kind(), Place { origin: at.origin + self.shift, ..at }, range, long_run, each);
    }
}

/// Here the origin is that of the first packed byte.
fn walk(
    kind: Option<&Kind>,
    at: Place,
    range: Range<usize>,
    long_run: usize,
    each: &mut dyn FnMut(Run),
) {
    if range.is_empty() {
        return;
    }
    let origin = at.origin;
    // The place and range of the part whose packed bytes start at `start`.
    let clip = |origin, start: usize, len: usize| {
        let first = range.start.max(start);
        let place = Place { origin, packed: at.packed + first - range.start };
        (place, first - start..len.min(range.end - start))
    };
    match kind {
        None => each(Run::single(origin + range.start as isize, at.packed, range.len())),
        Some(Kind::List(list)) => {
            let parts = list.starting_at(range.start);
            for (shift, packed, form) in parts.take_while(|it| it.1.start < range.end) {
                let (place, own) = clip(origin + shift, packed.start, packed.len());
                match form {
                    Some(form) => walk(Some(&form.kind), place, own, long_run, each),
                    None => each(Run::single(
                        place.origin + own.start as isize,
                        place.packed,
                        own.len(),
                    )),
                }
            }
        }
        Some(&Kind::Repeat { stride, ref element, .. }) => {
            let (size, blocks, runs) = (element.len, element.blocks(), element.fewest_runs());
            let mut index = range.start / size;
            while index * size < range.end {
                let (place, own) = clip(origin + index as isize * stride, index * size, size);
                let count = if own.len() == size { range.end / size - index } else { 1 };
                if count == 1 || blocks > count.min(long_run) * runs {
                    element.walk(place, own, long_run, each);
                    index += 1;
                    continue;
                }
                // One run for each block of the element, through all the whole elements.
                element.walk(place, own, long_run, &mut |run| {
                    for block in run.blocks() {
                        each(Run { stride, packed_stride: size, count, ..block });
                    }
                });
                index += count;
            }
        }
    }
}

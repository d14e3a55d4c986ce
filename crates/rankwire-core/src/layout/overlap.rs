//! Says exactly whether layouts share a byte. Parts of one grid share their strides, and are told
//! apart in a few steps for each level; at worst the time follows the number of blocks.

use std::ops::Range;

use super::{Kind, Layout, List};

/// Bounds the memory for looking at the blocks of a list one by one, unless the list is longer.
const MOST_BLOCKS_LISTED: usize = 1 << 22;

/// A repeat, seen from its lowest element upwards.
struct Ladder {
    lowest: Layout,
    count: isize,
    step: isize,
}

impl Ladder {
    /// Anything else is a ladder of one.
    fn of(layout: &Layout) -> Self {
        let Some(&Kind::Repeat { count, stride, ref element }) = layout.kind() else {
            return Self { lowest: layout.clone(), count: 1, step: 0 };
        };
        let lowest = element.moved(layout.shift + ((count - 1) as isize * stride).min(0));
        Self { lowest, count: count as isize, step: stride.abs() }
    }

    /// Whether the lowest element, moved by any of these numbers of steps, meets `other`.
    fn meets(&self, steps: Range<isize>, other: &Layout) -> bool {
        if self.step == 0 {
            return self.lowest.overlaps(other);
        }
        let (own, theirs) = (self.lowest.touched(), other.touched());
        let first = (theirs.start - own.end).div_euclid(self.step) + 1;
        let end = (theirs.end - 1 - own.start).div_euclid(self.step) + 1;
        let mut near = first.max(steps.start)..end.min(steps.end);
        near.any(|steps| self.lowest.moved(steps * self.step).overlaps(other))
    }
}

impl Layout {
    /// Whether some byte is in both layouts, if they have one origin.
    pub fn overlaps(&self, other: &Self) -> bool {
        let (own, theirs) = (self.touched(), other.touched());
        if own.start.max(theirs.start) >= own.end.min(theirs.end) {
            return false;
        }
        match (self.kind(), other.kind()) {
            (None, None) => true,
            (Some(Kind::List(_)), Some(Kind::List(_))) => {
                let own = self.parts().map(|part| (0, part));
                any_meet(own.chain(other.parts().map(|part| (1, part))).collect(), |side| 1 - side)
            }
            (Some(Kind::List(_)), _) => self.parts().any(|part| part.overlaps(other)),
            (_, Some(Kind::List(_))) => other.overlaps(self),
            _ => {
                let (a, b) = (Ladder::of(self), Ladder::of(other));
                if a.step == b.step {
                    // Only the difference between two elements' numbers matters.
                    a.meets(1 - b.count..a.count, &b.lowest)
                } else if a.step > b.step {
                    a.meets(0..a.count, other)
                } else {
                    b.meets(0..b.count, self)
                }
            }
        }
    }

    /// Whether some byte is in this layout twice, so that nothing can be received into it.
    pub fn overlaps_itself(&self) -> bool {
        let Some(form) = &self.form else { return false };
        *form.overlaps_itself.get_or_init(|| match &form.kind {
            _ if self.len > form.touched.len() => true,
            Kind::Repeat { element, .. } => {
                let ladder = Ladder::of(self);
                ladder.meets(1..ladder.count, &ladder.lowest) || element.overlaps_itself()
            }
            Kind::List(list) => {
                let mut end = form.touched.start;
                let mut ranges = list.parts().map(|part| part.touched());
                let ascends = ranges.all(|it| std::mem::replace(&mut end, it.end) <= it.start);
                // The sweep compares every pair of parts that are interleaved.
                let pairs = list.len().saturating_mul(list.len());
                if !ascends && form.blocks <= pairs.min(MOST_BLOCKS_LISTED.max(list.len())) {
                    return self.any_blocks_meet();
                }
                !ascends && any_meet(list.parts().map(|part| (0, part)).collect(), |side| side)
                    || list.parts().any(|part| part.overlaps_itself())
            }
        })
    }

    /// Looks at every block: it sets a bit for each byte if they lie close, and else sorts them.
    fn any_blocks_meet(&self) -> bool {
        let touched = self.touched();
        let each_block = |visit: &mut dyn FnMut(usize, usize)| {
            self.runs(0..self.len, &mut |run| {
                let starts = run.blocks().map(|block| (block.offset - touched.start) as usize);
                starts.for_each(|start| visit(start, start + run.block - 1));
            });
        };
        let words = touched.len().div_ceil(64);
        if words > 2 * self.blocks() {
            let mut blocks = Vec::with_capacity(self.blocks());
            each_block(&mut |first, last| blocks.push((first, last)));
            blocks.sort_unstable_by_key(|block| block.0);
            return blocks.windows(2).any(|pair| pair[1].0 <= pair[0].1);
        }
        let (mut taken, mut is_twice) = (vec![0_u64; words], false);
        each_block(&mut |first, last| {
            for (word, taken) in (first / 64..).zip(&mut taken[first / 64..=last / 64]) {
                let (low, high) = (first.saturating_sub(word * 64), (last - word * 64).min(63));
                let bits = (u64::MAX << low) & (u64::MAX >> (63 - high));
                is_twice |= *taken & bits != 0;
                *taken |= bits;
            }
        });
        is_twice
    }

    fn parts(&self) -> impl Iterator<Item = Self> {
        let list = if let Some(Kind::List(list)) = self.kind() { Some(list) } else { None };
        list.into_iter().flat_map(List::parts).map(|part| part.moved(self.shift))
    }
}

/// Whether a part overlaps one on the side that `rival` gives for its own. Sweeps upwards, so that
/// only parts whose ranges cross are compared.
fn any_meet(mut parts: Vec<(usize, Layout)>, rival: fn(usize) -> usize) -> bool {
    parts.sort_unstable_by_key(|(_, part)| part.touched().start);
    let mut open: [Vec<&Layout>; 2] = Default::default();
    parts.iter().any(|(side, part)| {
        let rivals = &mut open[rival(*side)];
        rivals.retain(|earlier| earlier.touched().end > part.touched().start);
        let meets = rivals.iter().any(|earlier| earlier.overlaps(part));
        open[*side].push(part);
        meets
    })
}

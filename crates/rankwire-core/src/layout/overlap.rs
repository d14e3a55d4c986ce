//! Says exactly whether layouts share a byte. Parts of one grid share their strides, and are told
//! apart in a few steps for each level; at worst the time follows the number of blocks.

use std::ops::Range;

use super::{Kind, Layout};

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
        match self.kind() {
            None => false,
            Some(_) if self.len > self.touched().len() => true,
            Some(Kind::Repeat { element, .. }) => {
                let ladder = Ladder::of(self);
                ladder.meets(1..ladder.count, &ladder.lowest) || element.overlaps_itself()
            }
            Some(Kind::List(_)) => {
                any_meet(self.parts().map(|part| (0, part)).collect(), |side| side)
                    || self.parts().any(|part| part.overlaps_itself())
            }
        }
    }

    fn parts(&self) -> impl Iterator<Item = Self> {
        let parts = if let Some(Kind::List(parts)) = self.kind() { &parts[..] } else { &[] };
        parts.iter().map(|(_, part)| part.moved(self.shift))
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

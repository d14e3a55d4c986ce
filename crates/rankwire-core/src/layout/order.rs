//! A layout's blocks in the order of its packed bytes, as a file needs them.

use std::ops::Range;

use super::{Kind, Layout, LayoutError};

/// How the blocks of a layout follow each other. The later variants promise more.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Order {
    /// Some block starts before the one that it follows.
    Mixed,
    /// None does, but some start inside the one that they follow.
    Overlapping,
    /// Each starts at or after the end of the one that it follows.
    Ascending,
}

impl Layout {
    /// The layout of some of the packed bytes. Panics if it has fewer.
    pub fn slice(&self, range: Range<usize>) -> Result<Self, LayoutError> {
        assert!(range.end <= self.len, "range outside its layout");
        let clip = |packed: Range<usize>| {
            range.start.max(packed.start) - packed.start..range.end.min(packed.end) - packed.start
        };
        let sliced = match self.kind() {
            _ if range.is_empty() => return Ok(Self::EMPTY),
            _ if range.len() == self.len => return Ok(self.clone()),
            None => Self::contiguous(range.len())?.moved(range.start as isize),
            Some(Kind::List(list)) => {
                let parts = list.starting_at(range.start).take_while(|it| it.1.start < range.end);
                Self::joined(parts.map(|(shift, packed, form)| {
                    Self { shift, len: packed.len(), form: form.cloned() }.slice(clip(packed))
                }))?
            }
            Some(Kind::Repeat { stride, element, .. }) => {
                let size = element.len;
                let (first, last) = (range.start / size, (range.end - 1) / size);
                let at = |index: usize| element.moved(index as isize * stride);
                let end = |index| at(index).slice(clip(index * size..(index + 1) * size));
                if first == last {
                    end(first)?
                } else {
                    let between = at(first + 1).repeated(last - first - 1, *stride);
                    Self::joined([end(first), between, end(last)].into_iter())?
                }
            }
        };
        Ok(sliced.moved(self.shift))
    }

    /// Gives each block's offset and length to `each`, in order, until it fails.
    pub fn try_for_each_block<E>(
        &self,
        each: &mut impl FnMut(isize, usize) -> Result<(), E>,
    ) -> Result<(), E> {
        self.blocks_from(0, each)
    }

    fn blocks_from<E>(
        &self,
        origin: isize,
        each: &mut impl FnMut(isize, usize) -> Result<(), E>,
    ) -> Result<(), E> {
        let origin = origin + self.shift;
        match self.kind() {
            None if self.is_empty() => Ok(()),
            None => each(origin, self.len),
            Some(Kind::List(list)) => list.parts().try_for_each(|it| it.blocks_from(origin, each)),
            Some(Kind::Repeat { count, stride, element }) => (0..*count as isize)
                .try_for_each(|index| element.blocks_from(origin + index * stride, each)),
        }
    }

    /// The mean length of its blocks.
    pub fn mean_block(&self) -> usize {
        self.len / self.blocks()
    }

    /// Where a packed byte lies. Panics if it has no such byte.
    pub fn offset_of(&self, packed: usize) -> isize {
        let mut offset = 0;
        self.runs(packed..packed + 1, &mut |run| offset = run.offset);
        offset
    }

    /// How many of the bytes of an [ascending](Order::Ascending) layout lie before an offset.
    pub fn len_before(&self, offset: isize) -> usize {
        let touched = self.touched();
        if offset <= touched.start || offset >= touched.end {
            return if offset <= touched.start { 0 } else { self.len };
        }
        let (mut low, mut high) = (0, self.len);
        while low < high {
            let middle = low.midpoint(high);
            (low, high) =
                if self.offset_of(middle) < offset { (middle + 1, high) } else { (low, middle) };
        }
        low
    }

    /// How its blocks follow each other. It takes as long as its description.
    pub fn order(&self) -> Order {
        self.order_and_last().0
    }

    /// With the offset of the last block.
    fn order_and_last(&self) -> (Order, isize) {
        let following = |next: isize, last: isize, end: isize| match next {
            _ if next >= end => Order::Ascending,
            _ if next >= last => Order::Overlapping,
            _ => Order::Mixed,
        };
        let (order, last) = match self.kind() {
            None => (Order::Ascending, 0),
            Some(Kind::Repeat { count, stride, element }) => {
                let (inner, last) = element.order_and_last();
                let order = inner.min(following(*stride, last, element.touched().end));
                (order, last + (*count as isize - 1) * stride)
            }
            Some(Kind::List(list)) => {
                let (mut order, mut last, mut end) = (Order::Ascending, 0, 0);
                for part in list.parts() {
                    let (inner, own_last) = part.order_and_last();
                    order = order.min(inner).min(following(part.shift, last, end));
                    (last, end) = (own_last, part.touched().end);
                }
                (order, last)
            }
        };
        (order, last + self.shift)
    }
}

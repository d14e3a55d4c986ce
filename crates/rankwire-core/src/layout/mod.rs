//! Layouts: which bytes around an origin make up a message, and in what order.
//!
//! A layout is a tree of blocks, repeats and lists, made as flat as it can be when it is built.

mod encoding;
mod list;
mod order;
mod overlap;
mod runs;

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use list::List;
pub use order::Order;
pub use runs::Run;

/// The furthest that a layout reaches from its origin. Sums of a few such offsets cannot overflow.
const MAX_REACH: isize = isize::MAX / 8;

/// Why a layout cannot be built or used.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum LayoutError {
    /// A length or an offset is absurd.
    #[error("the layout is longer than any memory; check its counts, strides and displacements")]
    TooLarge,
    /// It is nested more deeply than [`Layout::MAX_DEPTH`].
    #[error("the layout is nested more than {} deep; list its blocks instead", Layout::MAX_DEPTH)]
    TooDeep,
    /// A subarray leaves its array.
    #[error(
        "{} elements from {} leave axis {index}, which has {}; choose a part inside the array",
        axis.count, axis.start, axis.size
    )]
    OutsideArray {
        /// Which axis.
        index: usize,
        /// What was asked of it.
        axis: Axis,
    },
    /// The layout leaves its buffer.
    #[error(
        "the layout touches bytes {touched:?} of a buffer of {len}; pass the whole buffer that it \
         describes"
    )]
    OutsideBuffer {
        /// Counted from the start of the buffer.
        touched: Range<isize>,
        /// The buffer's length.
        len: usize,
    },
}

/// One axis of an array, and the part of it that a subarray takes. All are counts of elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Axis {
    /// The array's length.
    pub size: usize,
    /// Where the subarray starts.
    pub start: usize,
    /// The subarray's length.
    pub count: usize,
}

/// A sequence of byte ranges around an origin. Immutable, and cheap to clone.
///
/// Offsets and strides are in bytes and may be negative. Memory and time to build one follow the
/// length of its description, not its number of blocks.
#[derive(Clone, Debug)]
pub struct Layout {
    /// The offset of its first packed byte, from which `form` counts.
    shift: isize,
    len: usize,
    /// `None` for one block.
    form: Option<Arc<Form>>,
}

#[derive(Debug)]
struct Form {
    kind: Kind,
    touched: Range<isize>,
    depth: usize,
    blocks: usize,
    /// The fewest runs that list it.
    runs: usize,
    overlaps_itself: OnceLock<bool>,
}

#[derive(Debug)]
enum Kind {
    /// At least two of an element whose shift is 0.
    Repeat {
        count: usize,
        stride: isize,
        element: Layout,
    },
    List(List),
}

fn within_reach(offset: Option<isize>) -> Result<isize, LayoutError> {
    offset.filter(|it| (-MAX_REACH..=MAX_REACH).contains(it)).ok_or(LayoutError::TooLarge)
}

fn times(count: usize, stride: isize) -> Result<isize, LayoutError> {
    within_reach(isize::try_from(count).ok().and_then(|count| count.checked_mul(stride)))
}

impl Layout {
    /// The most levels that a layout has, after those that can be have been merged.
    pub const MAX_DEPTH: usize = 32;

    const EMPTY: Self = Self { shift: 0, len: 0, form: None };

    /// `len` bytes at the origin.
    pub fn contiguous(len: usize) -> Result<Self, LayoutError> {
        times(len, 1).map(|_| Self { len, ..Self::EMPTY })
    }

    /// `count` blocks of `block` bytes, whose starts are `stride` apart.
    pub fn strided(count: usize, block: usize, stride: isize) -> Result<Self, LayoutError> {
        Self::contiguous(block)?.repeated(count, stride)
    }

    /// This layout, moved by `displacement`.
    pub fn shifted(&self, displacement: isize) -> Result<Self, LayoutError> {
        if self.is_empty() {
            return Ok(Self::EMPTY);
        }
        let Range { start, end } = self.touched();
        within_reach(start.checked_add(displacement))?;
        within_reach(end.checked_add(displacement))?;
        Ok(self.moved(displacement))
    }

    /// `count` of this layout, each `stride` after the last.
    pub fn repeated(&self, count: usize, stride: isize) -> Result<Self, LayoutError> {
        if count == 0 || self.is_empty() {
            return Ok(Self::EMPTY);
        }
        let (len, last) = (times(count, self.len as isize)? as usize, times(count - 1, stride)?);
        self.shifted(last)?;
        let (count, stride, element) = match self.kind() {
            _ if count == 1 => return Ok(self.clone()),
            None if stride == self.len as isize => return Ok(Self { len, ..self.clone() }),
            Some(Kind::Repeat { count: inner, stride: step, element })
                if times(*inner, *step) == Ok(stride) =>
            {
                (count * inner, *step, element.clone())
            }
            _ => (count, stride, self.moved(-self.shift)),
        };
        let (Range { start, end }, last) = (element.touched(), (count - 1) as isize * stride);
        let form = Form {
            touched: start + last.min(0)..end + last.max(0),
            depth: element.depth() + 1,
            blocks: count * element.blocks(),
            runs: element.blocks().min(count * element.fewest_runs()),
            overlaps_itself: OnceLock::new(),
            kind: Kind::Repeat { count, stride, element },
        };
        Self::formed(self.shift, len, form)
    }

    /// Part of an array of this layout, whose elements are `extent` apart along its last axis.
    pub fn subarray(&self, extent: isize, axes: &[Axis]) -> Result<Self, LayoutError> {
        let (mut layout, mut stride) = (self.clone(), extent);
        for (index, &axis) in axes.iter().enumerate().rev() {
            if axis.start > axis.size || axis.count > axis.size - axis.start {
                return Err(LayoutError::OutsideArray { index, axis });
            }
            layout = layout.repeated(axis.count, stride)?.shifted(times(axis.start, stride)?)?;
            stride = times(axis.size, stride)?;
        }
        Ok(layout)
    }

    /// For each displacement and count, that many of this layout, `extent` apart.
    pub fn indexed(
        &self,
        extent: isize,
        blocks: impl IntoIterator<Item = (isize, usize)>,
    ) -> Result<Self, LayoutError> {
        let part = |(displacement, count)| self.repeated(count, extent)?.shifted(displacement);
        Self::joined(blocks.into_iter().map(part))
    }

    /// Fields, each at its displacement, packed in the order given.
    pub fn structure(fields: impl IntoIterator<Item = (isize, Self)>) -> Result<Self, LayoutError> {
        Self::joined(fields.into_iter().map(|(displacement, field)| field.shifted(displacement)))
    }

    fn joined(parts: impl Iterator<Item = Result<Self, LayoutError>>) -> Result<Self, LayoutError> {
        let (mut list, mut last, mut len) = (list::Builder::default(), None::<Self>, 0);
        for part in parts {
            let part = part?;
            len = times(len + part.len, 1)? as usize;
            match &mut last {
                _ if part.is_empty() => {}
                Some(last) if last.is_continued_by(&part) => last.len += part.len,
                _ => last.replace(part).map_or(Ok(()), |whole| list.push(whole))?,
            }
        }
        last.map_or(Ok(()), |whole| list.push(whole))?;
        list.finish()
    }

    fn formed(shift: isize, len: usize, form: Form) -> Result<Self, LayoutError> {
        if form.depth > Self::MAX_DEPTH {
            return Err(LayoutError::TooDeep);
        }
        Ok(Self { shift, len, form: Some(Arc::new(form)) })
    }

    /// The bytes of the message, which has no gaps.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no bytes.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The smallest range that holds all of its bytes.
    #[inline]
    pub fn touched(&self) -> Range<isize> {
        let own = self.form.as_ref().map_or(0..self.len as isize, |form| form.touched.clone());
        self.shift + own.start..self.shift + own.end
    }

    /// Whether its bytes are those of [`Self::touched`], in order.
    #[inline]
    pub fn is_contiguous(&self) -> bool {
        self.form.is_none()
    }

    /// Its levels of strides and lists.
    pub fn depth(&self) -> usize {
        self.form.as_ref().map_or(0, |form| form.depth)
    }

    fn blocks(&self) -> usize {
        self.form.as_ref().map_or(1, |form| form.blocks)
    }

    fn fewest_runs(&self) -> usize {
        self.form.as_ref().map_or(1, |form| form.runs)
    }

    fn kind(&self) -> Option<&Kind> {
        self.form.as_ref().map(|form| &form.kind)
    }

    fn moved(&self, by: isize) -> Self {
        Self { shift: self.shift + by, ..self.clone() }
    }

    fn is_continued_by(&self, next: &Self) -> bool {
        self.is_contiguous() && next.is_contiguous() && self.touched().end == next.shift
    }

    /// Whether the two are known to differ only in their shift.
    fn is_like(&self, other: &Self) -> bool {
        self.len == other.len
            && match (self.kind(), other.kind()) {
                (None, None) => true,
                (
                    Some(Kind::Repeat { stride, element, .. }),
                    Some(Kind::Repeat { stride: other_stride, element: other, .. }),
                ) => stride == other_stride && element.is_like(other),
                (Some(a), Some(b)) => std::ptr::eq(a, b),
                _ => false,
            }
    }
}

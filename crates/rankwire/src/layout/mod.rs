//! Strided, subarray, indexed and struct data, sent from and received into where it lies.
//!
//! A [`Layout`] picks bytes of a buffer, in an order. The message is those bytes with no gaps, so
//! sender and receiver may use different layouts, or none. The gaps of a receive stay untouched.
//!
//! ```
//! use rankwire::layout::{LaidOut, Layout};
//! # let world = rankwire::init()?;
//! let grid: Vec<f32> = (0..12).map(|it| it as f32).collect(); // 3 rows of 4
//! let column = Layout::of::<f32>().subarray(&[3, 4], &[0..3, 1..2])?;
//! world.send(&LaidOut::new(&grid, &column), 0, 7)?;
//! assert_eq!(world.recv_vec::<f32>(0, 7)?.0, [1.0, 5.0, 9.0]);
//! # Ok::<(), rankwire::Error>(())
//! ```
//!
//! [`split`] puts several layouts of one buffer in flight at once, and
//! [`Persistent`](crate::Persistent) does so step after step. Collectives and stream-ordered
//! calls take layouts too.

mod buffer;
#[cfg(feature = "ndarray-0_17")]
mod ndarray_0_17;
mod parts;

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use rankwire_core::{Axis, Layout as Bytes, LayoutError};

pub use self::buffer::LaidOut;
pub use self::parts::{Part, PartMut, split};
pub(crate) use self::parts::{SharedLoan, check_apart};
use crate::{Error, ErrorKind, Result};

/// A sequence of byte ranges, counted from the start of a buffer. Clones are cheap.
///
/// It has an *extent*: the distance between two of them in an array. Counts, strides and indices
/// are in extents of the layout that a method is called on, unless they are said to be bytes.
/// Building one costs as much as its description, however many blocks it has.
#[derive(Clone)]
pub struct Layout(Arc<Shape>);

struct Shape {
    bytes: Bytes,
    extent: isize,
}

pub(crate) fn error_of(error: LayoutError) -> Error {
    let is_limit = matches!(error, LayoutError::TooDeep);
    let kind = if is_limit { ErrorKind::Limit } else { ErrorKind::InvalidArgument };
    Error::new(kind, error.to_string())
}

impl Layout {
    /// Its bytes, from an origin `offset` bytes into a window.
    pub(crate) fn at(&self, offset: isize) -> Result<Bytes> {
        self.0.bytes.shifted(offset).map_err(error_of)
    }

    fn new(bytes: Result<Bytes, LayoutError>, extent: isize) -> Result<Self> {
        Ok(Self(Arc::new(Shape { bytes: bytes.map_err(error_of)?, extent })))
    }

    /// One `T`.
    pub fn of<T>() -> Self {
        let size = size_of::<T>();
        Self::new(Bytes::contiguous(size), size as isize).expect("a type fits in memory")
    }

    /// Fields, each at its offset in bytes, in a struct of `extent` bytes.
    pub fn structure(
        extent: usize,
        fields: impl IntoIterator<Item = (usize, Layout)>,
    ) -> Result<Self> {
        let field = |(offset, layout): (usize, Self)| Ok((signed(offset)?, layout.0.bytes.clone()));
        let bytes = until_error(fields.into_iter().map(field), |fields| Bytes::structure(fields))?;
        Self::new(bytes, signed(extent)?)
    }

    /// `count` of this layout, one after the other.
    pub fn repeat(&self, count: usize) -> Result<Self> {
        self.repeat_every(count, self.0.extent)
    }

    /// `count` of this layout, each `stride` bytes after the last.
    pub fn repeat_every(&self, count: usize, stride: isize) -> Result<Self> {
        Self::new(self.0.bytes.repeated(count, stride), times(count, stride)?)
    }

    /// `count` blocks of `block`, whose starts are `stride` apart.
    pub fn strided(&self, count: usize, block: usize, stride: usize) -> Result<Self> {
        self.repeat(block)?.repeat_every(count, times(stride, self.0.extent)?)
    }

    /// The part of a row-major array of this `shape` that has these `ranges` along its axes.
    /// Its extent is the whole array's.
    pub fn subarray(&self, shape: &[usize], ranges: &[Range<usize>]) -> Result<Self> {
        if shape.len() != ranges.len() {
            let (axes, given) = (shape.len(), ranges.len());
            return Err(Error::invalid(format!(
                "an array of {axes} axes cannot take {given} ranges"
            )));
        }
        let axis = |(&size, range): (&usize, &Range<usize>)| {
            Ok(Axis { size, start: range.start, count: len_of(range)? })
        };
        let axes = shape.iter().zip(ranges).map(axis).collect::<Result<Vec<_>>>()?;
        let extent = shape.iter().try_fold(self.0.extent, |extent, &size| times(size, extent))?;
        Self::new(self.0.bytes.subarray(self.0.extent, &axes), extent)
    }

    /// These ranges of an array of this layout, in the order given. Its extent reaches to the end
    /// of the highest.
    pub fn indexed(&self, ranges: impl IntoIterator<Item = Range<usize>>) -> Result<Self> {
        let (extent, mut end) = (self.0.extent, 0);
        let block = |range: Range<usize>| {
            end = end.max(range.end);
            Ok((times(range.start, extent)?, len_of(&range)?))
        };
        let blocks = ranges.into_iter().map(block);
        let bytes = until_error(blocks, |blocks| self.0.bytes.indexed(extent, blocks))?;
        Self::new(bytes, times(end, extent)?)
    }

    /// This layout, moved by so many bytes.
    pub fn shifted(&self, bytes: isize) -> Result<Self> {
        Self::new(self.0.bytes.shifted(bytes), self.0.extent)
    }

    /// This layout with another extent, in bytes.
    pub fn with_extent(&self, extent: isize) -> Self {
        Self(Arc::new(Shape { bytes: self.0.bytes.clone(), extent }))
    }

    pub(crate) fn extent(&self) -> isize {
        self.0.extent
    }

    /// The length of its message, in bytes.
    pub fn bytes(&self) -> usize {
        self.0.bytes.len()
    }

    /// The smallest range of bytes that holds all that it picks.
    pub fn touched(&self) -> Range<isize> {
        self.0.bytes.touched()
    }

    /// Refuses a layout in which a receive would write some byte twice.
    fn check_writable(&self) -> Result<()> {
        if self.0.bytes.overlaps_itself() {
            let text = "the layout holds some bytes twice, so it can be sent but not received into";
            return Err(Error::invalid(text));
        }
        Ok(())
    }
}

/// Lets `take` have the items as they come, since there may be too many to collect.
fn until_error<T, R>(
    items: impl Iterator<Item = Result<T>>,
    take: impl FnOnce(&mut dyn Iterator<Item = T>) -> R,
) -> Result<R> {
    let mut failure = None;
    let taken = take(&mut items.map_while(|item| item.map_err(|it| failure = Some(it)).ok()));
    failure.map_or(Ok(taken), Err)
}

fn signed(bytes: usize) -> Result<isize> {
    times(bytes, 1)
}

fn times(count: usize, bytes: isize) -> Result<isize> {
    let product = isize::try_from(count).ok().and_then(|count| count.checked_mul(bytes));
    product.ok_or_else(|| error_of(LayoutError::TooLarge))
}

fn len_of(range: &Range<usize>) -> Result<usize> {
    let len = range.end.checked_sub(range.start);
    len.ok_or_else(|| Error::invalid(format!("the range {range:?} ends before it starts")))
}

impl fmt::Debug for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Layout({} bytes within {:?})", self.bytes(), self.touched())
    }
}

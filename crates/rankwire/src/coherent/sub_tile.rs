//! Rectangular parts of an acquired buffer, for nested work.

use std::fmt;
use std::marker::PhantomData;
use std::ops::Deref;

use bytemuck::Pod;

use crate::{Error, GpuView, GpuViewMut, Result};

/// What acquiring gives: a slice on the host, or a view on a GPU.
pub trait Acquired: sealed::Sealed {}

mod sealed {
    pub(crate) trait Sealed {
        const ELEMENT_BYTES: usize;

        /// The address, with its provenance exposed, and the number of elements.
        fn into_range(self) -> (usize, usize);
    }
}

macro_rules! acquired {
    ($($type:ty: |$it:ident| $address:expr;)*) => {$(
        impl<T: Pod> Acquired for $type {}

        impl<T: Pod> sealed::Sealed for $type {
            const ELEMENT_BYTES: usize = size_of::<T>();

            fn into_range(self) -> (usize, usize) {
                let (len, $it) = (self.len(), self);
                ($address, len)
            }
        }
    )*};
}

acquired! {
    &[T]: |slice| slice.as_ptr().expose_provenance();
    &mut [T]: |slice| slice.as_mut_ptr().expose_provenance();
    GpuView<'_, T>: |view| view.address();
    GpuViewMut<'_, T>: |view| view.address();
}

/// A rectangle of an acquired buffer that is stored row by row. It keeps the buffer borrowed.
///
/// The parts of a split are disjoint, and may go to different threads or kernels.
///
/// ```
/// use rankwire::coherent::{Coherent, SubTile};
///
/// let mut tile = Coherent::from(vec![1, 2, 3, 4]);
/// let (left, mut right) = SubTile::new(tile.write()?, 2, 2)?.split_columns(1)?;
/// right.row_mut(1)[0] += left.row(0)[0];
/// assert_eq!(tile.read()?, [1, 2, 3, 5]);
/// # Ok::<(), rankwire::Error>(())
/// ```
#[derive(Clone, Copy)]
pub struct SubTile<A> {
    address: usize,
    rows: usize,
    columns: usize,
    stride: usize,
    borrow: PhantomData<A>,
}

impl<A: Acquired> SubTile<A> {
    /// The whole of a buffer of `rows` times `columns` elements.
    pub fn new(acquired: A, rows: usize, columns: usize) -> Result<Self> {
        let (address, len) = acquired.into_range();
        if rows.checked_mul(columns) != Some(len) {
            return Err(Error::invalid(format!("{len} elements are not {rows} rows of {columns}")));
        }
        Ok(Self { address, rows, columns, stride: columns, borrow: PhantomData })
    }

    /// The number of rows.
    pub fn rows(&self) -> usize {
        self.rows
    }

    /// The number of columns.
    pub fn columns(&self) -> usize {
        self.columns
    }

    /// The elements from the start of one row to the start of the next.
    pub fn stride(&self) -> usize {
        self.stride
    }

    /// The address of the first element, for kernels.
    pub fn address(&self) -> usize {
        self.address
    }

    /// The rows before `middle`, and the rest.
    pub fn split_rows(self, middle: usize) -> Result<(Self, Self)> {
        let rest = rest(self.rows, middle, "rows")?;
        Ok((
            self.part(0, middle, self.columns),
            self.part(middle * self.stride, rest, self.columns),
        ))
    }

    /// The columns before `middle`, and the rest.
    pub fn split_columns(self, middle: usize) -> Result<(Self, Self)> {
        let rest = rest(self.columns, middle, "columns")?;
        Ok((self.part(0, self.rows, middle), self.part(middle, self.rows, rest)))
    }

    fn part<B>(&self, offset: usize, rows: usize, columns: usize) -> SubTile<B> {
        let address = self.address + offset * A::ELEMENT_BYTES;
        SubTile { address, rows, columns, stride: self.stride, borrow: PhantomData }
    }

    fn row_start<T>(&self, row: usize) -> *mut T {
        assert!(row < self.rows, "there is no row {row} among {}", self.rows);
        std::ptr::with_exposed_provenance_mut(self.address + row * self.stride * A::ELEMENT_BYTES)
    }
}

impl<T, A: Acquired + Deref<Target = [T]>> SubTile<A> {
    /// A row of a sub-tile on the host. Panics if there is no such row.
    pub fn row(&self, row: usize) -> &[T] {
        // SAFETY: only slices dereference, the row lies in ours, and no other part may write it.
        unsafe { std::slice::from_raw_parts(self.row_start(row), self.columns) }
    }
}

impl<T: Pod> SubTile<&mut [T]> {
    /// As [`row`](Self::row), to change.
    pub fn row_mut(&mut self, row: usize) -> &mut [T] {
        // SAFETY: the row lies in a uniquely borrowed slice, and in no other part of it.
        unsafe { std::slice::from_raw_parts_mut(self.row_start(row), self.columns) }
    }

    /// The same rectangle for a shorter time, to split without giving this one up.
    pub fn reborrow(&mut self) -> SubTile<&mut [T]> {
        self.part(0, self.rows, self.columns)
    }

    /// The same rectangle, to read.
    pub fn as_shared(&self) -> SubTile<&[T]> {
        self.part(0, self.rows, self.columns)
    }
}

impl<A> fmt::Debug for SubTile<A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "SubTile({} by {} at {:#x})", self.rows, self.columns, self.address)
    }
}

fn rest(len: usize, middle: usize, unit: &str) -> Result<usize> {
    let error = || Error::invalid(format!("cannot split {len} {unit} at {middle}"));
    len.checked_sub(middle).ok_or_else(error)
}

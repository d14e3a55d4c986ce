//! The arrays and views of `ndarray` 0.17. A message holds their elements in row-major order.

use bytemuck::Pod;
use ndarray::{ArcArray, Array, ArrayRef, ArrayView, ArrayViewMut, Dimension};
use rankwire_core::Layout as Bytes;

use super::error_of;
use crate::buffer::{Lend, LendMut, Loan};
use crate::{Buffer, BufferMut, Result};

/// # Safety
/// `first` is the first element of `array`, which is being lent, with its provenance exposed.
unsafe fn lend<T, D: Dimension>(array: &ArrayRef<T, D>, first: usize) -> Result<Loan> {
    let mut layout = Bytes::contiguous(size_of::<T>()).map_err(error_of)?;
    for (&len, &stride) in array.shape().iter().zip(array.strides()).rev() {
        // The stride of an axis of one element can be anything.
        let stride = if len > 1 { stride * size_of::<T>() as isize } else { 0 };
        layout = layout.repeated(len, stride).map_err(error_of)?;
    }
    let touched = layout.touched();
    // SAFETY: all elements lie in one allocation, and the loan is narrowed to them.
    unsafe { Loan::classify(first.wrapping_add_signed(touched.start), touched.len()) }?
        .narrowed(-touched.start, &layout)
}

macro_rules! readable {
    ($($array:ty),*) => {$(
        impl<T: Pod, D: Dimension> Buffer for $array {
            type Element = T;
        }

        impl<T: Pod, D: Dimension> Lend for $array {
            fn lend(&self) -> Result<Loan> {
                self.lend_spread()?.without_gaps()
            }

            fn lend_spread(&self) -> Result<Loan> {
                // SAFETY: that is this array's first element.
                unsafe { lend(self, self.as_ptr().expose_provenance()) }
            }
        }
    )*};
}

macro_rules! writable {
    ($($array:ty),*) => {$(
        impl<T: Pod, D: Dimension> BufferMut for $array {}

        impl<T: Pod, D: Dimension> LendMut for $array {
            fn lend_mut(&mut self) -> Result<Loan> {
                self.lend_spread_mut()?.without_gaps()
            }

            fn lend_spread_mut(&mut self) -> Result<Loan> {
                let first = self.as_mut_ptr().expose_provenance();
                // SAFETY: that is this array's first element. A mutable array holds none twice.
                unsafe { lend(self, first) }
            }
        }
    )*};
}

readable!(ArrayRef<T, D>, Array<T, D>, ArcArray<T, D>, ArrayView<'_, T, D>, ArrayViewMut<'_, T, D>);
writable!(ArrayRef<T, D>, Array<T, D>, ArrayViewMut<'_, T, D>);

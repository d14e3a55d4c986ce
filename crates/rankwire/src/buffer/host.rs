//! Buffers that Rust sees as slices.

use bytemuck::Pod;
use bytes::{Bytes, BytesMut};

use super::{Buffer, BufferMut, Lend, LendMut, Loan};
use crate::Result;

impl<T: Pod> Buffer for [T] {
    type Element = T;
}

impl<T: Pod> BufferMut for [T] {}

impl<T: Pod> Lend for [T] {
    #[inline(always)]
    fn lend(&self) -> Result<Loan> {
        // SAFETY: the range is this slice.
        unsafe { Loan::classify(self.as_ptr().expose_provenance(), size_of_val(self)) }
    }
}

impl<T: Pod> LendMut for [T] {
    #[inline(always)]
    fn lend_mut(&mut self) -> Result<Loan> {
        // SAFETY: the range is this slice, and any bytes make valid plain data.
        unsafe { Loan::classify(self.as_mut_ptr().expose_provenance(), size_of_val(self)) }
    }
}

/// Lends a type as the slice that it gives.
macro_rules! as_slice {
    ([$($generics:tt)*] $type:ty, $element:ty, inline: $inline:literal, $read:expr $(, $write:expr)?) => {
        impl<$($generics)*> Buffer for $type {
            type Element = $element;
        }

        impl<$($generics)*> Lend for $type {
            const IS_INLINE: bool = $inline;

            #[inline(always)]
            fn lend(&self) -> Result<Loan> {
                <[$element]>::lend($read(self))
            }
        }

        as_slice!(@write [$($generics)*] $type, $element $(, $write)?);
    };
    (@write [$($generics:tt)*] $type:ty, $element:ty) => {};
    (@write [$($generics:tt)*] $type:ty, $element:ty, $write:expr) => {
        impl<$($generics)*> BufferMut for $type {}

        impl<$($generics)*> LendMut for $type {
            #[inline(always)]
            fn lend_mut(&mut self) -> Result<Loan> {
                <[$element]>::lend_mut($write(self))
            }
        }
    };
}

as_slice!([T: Pod, const N: usize] [T; N], T, inline: true, Self::as_slice, Self::as_mut_slice);
as_slice!([T: Pod] Vec<T>, T, inline: false, Self::as_slice, Self::as_mut_slice);
as_slice!([] Bytes, u8, inline: false, AsRef::as_ref);
as_slice!([] BytesMut, u8, inline: false, AsRef::as_ref, AsMut::as_mut);
as_slice!([] str, u8, inline: false, str::as_bytes);
as_slice!([] String, u8, inline: false, String::as_bytes);

macro_rules! numbers {
    ($($number:ty)*) => {$(
        as_slice!([] $number, $number, inline: true, std::slice::from_ref, std::slice::from_mut);
    )*};
}

numbers!(u8 u16 u32 u64 u128 usize i8 i16 i32 i64 i128 isize f32 f64);

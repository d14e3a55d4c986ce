//! Reads and writes through the pointers that C passes.
//!
//! A [`Ptr`] comes only from a caller, who has promised that it is null or is what the standard
//! asks for in that place. All that can be checked is checked here.

use std::ffi::CStr;

use crate::abi::*;
use crate::error::{Result, ensure, fail};

/// A handle of any kind.
pub type Handle = usize;

#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Ptr<T>(*mut T);

// SAFETY: the standard lets any thread finish a call's work on the caller's memory.
unsafe impl<T> Send for Ptr<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Ptr<T> {}

impl<T: Copy> Ptr<T> {
    pub const NULL: Self = Self(std::ptr::null_mut());

    #[inline]
    pub fn address(self) -> usize {
        self.0.expose_provenance()
    }

    #[inline]
    pub fn is_null(self) -> bool {
        self.0.is_null()
    }

    /// Lets code that takes a pointer work on a value.
    pub fn lend<R>(mut value: T, visit: impl FnOnce(Self) -> R) -> R {
        visit(Self(&raw mut value))
    }

    /// Lets such code work on a value of ours, which must outlive the pointer's use.
    #[inline(always)]
    pub fn to(value: &std::cell::UnsafeCell<T>) -> Self {
        Self(value.get())
    }

    /// For a `void *` that the standard says points to a `U`.
    pub fn cast<U>(self) -> Ptr<U> {
        Ptr(self.0.cast())
    }

    /// An element of an array. A null array has null elements.
    #[inline]
    pub fn at(self, index: usize) -> Self {
        if self.is_null() { self } else { Self(self.0.wrapping_add(index)) }
    }

    #[inline(always)]
    pub fn check(self) -> Result {
        ensure!(!self.is_null(), ERR_ARG, "a pointer argument is null");
        Ok(())
    }

    #[inline(always)]
    pub fn get(self) -> Result<T> {
        // SAFETY: it is not null, so the caller promised a `T`.
        self.check().map(|()| unsafe { self.0.read_unaligned() })
    }

    #[inline(always)]
    pub fn set(self, value: T) -> Result {
        // SAFETY: it is not null, so the caller promised room for a `T`.
        self.check().map(|()| unsafe { self.0.write_unaligned(value) })
    }

    pub fn to_vec(self, len: impl Into<i64>) -> Result<Vec<T>> {
        (0..count(len)?).map(|index| self.at(index).get()).collect()
    }

    pub fn fill(self, values: impl IntoIterator<Item = T>) -> Result {
        values.into_iter().enumerate().try_for_each(|(index, value)| self.at(index).set(value))
    }
}

impl Ptr<u8> {
    pub fn text(self) -> Result<Vec<u8>> {
        // SAFETY: it is not null, so the caller promised a C string.
        self.check().map(|()| unsafe { CStr::from_ptr(self.0.cast()) }.to_bytes().to_vec())
    }

    /// Writes as much of a C string as fits in `room` bytes, and gives its length.
    pub fn set_text(self, text: &[u8], room: i32) -> Result<i32> {
        let kept = &text[..text.len().min(room as usize - 1)];
        self.fill(kept.iter().copied().chain([0])).map(|()| kept.len() as i32)
    }

    /// The callback that this is, unless it is null.
    ///
    /// # Safety
    /// `F` is the function pointer type that the standard gives this argument.
    pub unsafe fn callback<F>(self) -> Option<F> {
        // SAFETY: the caller's promise.
        (!self.is_null()).then(|| unsafe { std::mem::transmute_copy(&self.0) })
    }
}

/// Integers that are wider in the large-count form of a function.
#[derive(Clone, Copy)]
pub enum Integers {
    Narrow(Ptr<i32>),
    Wide(Ptr<i64>),
}

impl From<Ptr<i32>> for Integers {
    fn from(pointer: Ptr<i32>) -> Self {
        Self::Narrow(pointer)
    }
}

impl From<Ptr<i64>> for Integers {
    fn from(pointer: Ptr<i64>) -> Self {
        Self::Wide(pointer)
    }
}

impl Integers {
    pub fn get(self) -> Result<i64> {
        Ok(self.to_vec(1)?[0])
    }

    #[inline(always)]
    pub fn iter(self, len: impl Into<i64>) -> Result<impl ExactSizeIterator<Item = i64>> {
        let (len, read) = (count(len)?, self.reader());
        ensure!(len == 0 || read.is_some(), ERR_ARG, "a pointer argument is null");
        Ok((0..len).map(move |index| read.map_or(0, |read| read(index))))
    }

    /// Reads the elements of an array, unless it is null.
    #[inline(always)]
    pub fn reader(self) -> Option<impl Fn(usize) -> i64 + Copy> {
        let is_null = matches!(self, Self::Narrow(it) if it.is_null())
            || matches!(self, Self::Wide(it) if it.is_null());
        // SAFETY: it is not null, so the caller promised as many as the standard has the call read.
        (!is_null).then_some(move |index| unsafe {
            match self {
                Self::Narrow(Ptr(start)) => start.add(index).read_unaligned().into(),
                Self::Wide(Ptr(start)) => start.add(index).read_unaligned(),
            }
        })
    }

    pub fn to_vec(self, len: impl Into<i64>) -> Result<Vec<i64>> {
        Ok(self.iter(len)?.collect())
    }

    /// A value that does not fit becomes `MPI_UNDEFINED`, as the standard asks.
    pub fn set(self, value: i64) -> Result {
        match self {
            Self::Narrow(pointer) => pointer.set(i32::try_from(value).unwrap_or(UNDEFINED)),
            Self::Wide(pointer) => pointer.set(value),
        }
    }
}

#[inline]
pub fn count(value: impl Into<i64>) -> Result<usize> {
    let value = value.into();
    usize::try_from(value).map_err(|_| fail!(ERR_COUNT, "the count {value} is negative"))
}

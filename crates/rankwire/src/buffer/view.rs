//! Borrowed parts of GPU buffers.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Bound, RangeBounds};
use std::sync::OnceLock;

use bytemuck::Pod;

use super::{Buffer, BufferMut, Lend, LendMut, Loan, Memory};
use crate::stream::{Borrow, BorrowMut, Region, StreamBuffer, StreamBufferMut};
use crate::{Error, Result, Stream};

/// Elements of a borrowed allocation.
#[derive(Clone, Copy)]
pub(crate) struct Extent<'a, T> {
    pub address: usize,
    len: usize,
    memory: &'a Memory,
    stream: &'a OnceLock<Stream>,
    element: PhantomData<T>,
}

impl<'a, T: Pod> Extent<'a, T> {
    /// # Safety
    /// `len` elements lie at `address` for `'a`, within this memory.
    #[inline]
    pub unsafe fn new(
        address: usize,
        len: usize,
        memory: &'a Memory,
        stream: &'a OnceLock<Stream>,
    ) -> Self {
        Self { address, len, memory, stream, element: PhantomData }
    }

    #[inline]
    pub fn part(self, range: impl RangeBounds<usize>) -> Result<Self> {
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&before) => before.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&last) => last.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => self.len,
        };
        if start > end || end > self.len {
            let len = self.len;
            return Err(Error::invalid(format!("{start}..{end} is not a part of {len} elements")));
        }
        Ok(self.within(start, end - start))
    }

    #[inline]
    fn within(self, start: usize, len: usize) -> Self {
        Self { address: self.address + start * size_of::<T>(), len, ..self }
    }

    fn chunks(self, len: usize) -> impl Iterator<Item = Self> {
        (0..self.len).step_by(len).map(move |start| self.within(start, len.min(self.len - start)))
    }

    pub fn read(self, start: usize, elements: &mut [T]) -> Result<()> {
        let from = self.part(start..start.saturating_add(elements.len()))?.address;
        // SAFETY: `part` checked our range, and both are borrowed until the copy has ended.
        unsafe { self.copy(elements.as_mut_ptr().expose_provenance(), from, size_of_val(elements)) }
    }

    /// # Safety
    /// One range is ours and the other is host memory. They are apart, and `to` may be written.
    unsafe fn copy(&self, to: usize, from: usize, len: usize) -> Result<()> {
        self.stream.get().map_or(Ok(()), Stream::synchronize)?;
        let bytes = std::ptr::with_exposed_provenance_mut::<u8>;
        // SAFETY: the caller vouches for the ranges, and without a device ours is host memory too.
        unsafe {
            match &self.memory.device {
                _ if len == 0 => {}
                Some(device) => {
                    gpu_mem::copy_now(&device.0, to, from, len).map_err(Error::of_fault)?
                }
                None => bytes(to).copy_from_nonoverlapping(bytes(from), len),
            }
        }
        Ok(())
    }

    #[inline]
    pub fn lend(&self) -> Result<Loan> {
        // SAFETY: the caller of `new` vouched for the range, and parts stay inside it.
        unsafe { Loan::known(self.address, self.len * size_of::<T>(), self.memory.attributes) }
            .after(self.stream.get())
    }

    /// Makes the stream the buffer's own, so that its later use and its free wait for the call.
    pub fn borrow_on(&self, stream: &Stream) -> Result<Region<'a>> {
        let len = self.len * size_of::<T>();
        // SAFETY: the range has these attributes, and is freed only after its stream's calls.
        let region = unsafe { Region::new(stream, self.address, len, &self.memory.attributes) }?;
        match self.stream.get_or_init(|| stream.clone()) {
            own if own == stream => Ok(region),
            own => Err(Error::invalid(format!(
                "the buffer is ordered on {own:?}, not on {stream:?}; move it with `set_stream`"
            ))),
        }
    }
}

/// A part of a [`GpuBuffer`](crate::GpuBuffer), to send.
#[derive(Clone, Copy)]
pub struct GpuView<'a, T>(pub(crate) Extent<'a, T>);

/// A part of a [`GpuBuffer`](crate::GpuBuffer), to receive into.
pub struct GpuViewMut<'a, T>(pub(crate) Extent<'a, T>);

impl<'a, T: Pod> GpuView<'a, T> {
    /// A part of this part.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        self.0.part(range).map(Self)
    }

    /// Parts of `len` elements; the last may be shorter. Panics if `len` is 0.
    pub fn chunks(self, len: usize) -> impl Iterator<Item = GpuView<'a, T>> {
        self.0.chunks(len).map(Self)
    }
}

impl<'a, T: Pod> GpuViewMut<'a, T> {
    /// Copies `elements` in, from index `start`, and waits for the copy.
    pub fn write(&mut self, start: usize, elements: &[T]) -> Result<()> {
        let to = self.0.part(start..start.saturating_add(elements.len()))?.address;
        // SAFETY: `part` checked our range, and both are borrowed until the copy has ended.
        unsafe { self.0.copy(to, elements.as_ptr().expose_provenance(), size_of_val(elements)) }
    }

    /// A part of this part, to send.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<GpuView<'_, T>> {
        self.0.part(range).map(GpuView)
    }

    /// A part of this part, to receive into.
    pub fn slice_mut(&mut self, range: impl RangeBounds<usize>) -> Result<GpuViewMut<'_, T>> {
        self.0.part(range).map(GpuViewMut)
    }

    /// The elements before index `middle`, and the rest.
    pub fn split_at(self, middle: usize) -> Result<(Self, Self)> {
        Ok((Self(self.0.part(..middle)?), Self(self.0.part(middle..)?)))
    }

    /// Parts of `len` elements; the last may be shorter. Panics if `len` is 0.
    pub fn chunks(self, len: usize) -> impl Iterator<Item = GpuViewMut<'a, T>> {
        self.0.chunks(len).map(Self)
    }
}

macro_rules! views {
    ($($view:ident),*) => {$(
        impl<T: Pod> $view<'_, T> {
            /// The number of elements.
            pub fn len(&self) -> usize {
                self.0.len
            }

            /// Whether there are no elements.
            pub fn is_empty(&self) -> bool {
                self.0.len == 0
            }

            /// The address of the first element, for kernels.
            pub fn address(&self) -> usize {
                self.0.address
            }

            /// Fills `elements`, from index `start`, and waits for the copy.
            pub fn read(&self, start: usize, elements: &mut [T]) -> Result<()> {
                self.0.read(start, elements)
            }

            /// Copies all elements to the host.
            pub fn to_vec(&self) -> Result<Vec<T>> {
                let mut elements = bytemuck::zeroed_vec(self.len());
                self.read(0, &mut elements).map(|()| elements)
            }
        }

        impl<T: Pod> Buffer for $view<'_, T> {
            type Element = T;
        }

        impl<T: Pod> Lend for $view<'_, T> {
            #[inline]
            fn lend(&self) -> Result<Loan> {
                self.0.lend()
            }
        }

        impl<T: Pod> StreamBuffer for $view<'_, T> {}

        impl<T: Pod> Borrow for $view<'_, T> {
            fn borrow_on<'a>(&'a self, stream: &'a Stream) -> Result<Region<'a>> {
                self.0.borrow_on(stream)
            }
        }

        impl<T> fmt::Debug for $view<'_, T> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                let Extent { len, address, .. } = self.0;
                write!(f, "{}({len} elements at {address:#x})", stringify!($view))
            }
        }
    )*};
}

views!(GpuView, GpuViewMut);

impl<T: Pod> BufferMut for GpuViewMut<'_, T> {}

impl<T: Pod> LendMut for GpuViewMut<'_, T> {
    #[inline]
    fn lend_mut(&mut self) -> Result<Loan> {
        self.0.lend()
    }
}

impl<T: Pod> StreamBufferMut for GpuViewMut<'_, T> {}

impl<T: Pod> BorrowMut for GpuViewMut<'_, T> {
    fn borrow_mut_on<'a>(&'a mut self, stream: &'a Stream) -> Result<Region<'a>> {
        self.0.borrow_on(stream)
    }
}

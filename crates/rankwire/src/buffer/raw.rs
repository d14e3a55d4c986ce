//! Memory of any kind that something else owns.

use std::fmt;
use std::marker::PhantomData;

use bytemuck::Pod;

use super::gpu::bytes_of;
use super::{Buffer, BufferMut, Lend, LendMut, Loan, host_span};
use crate::{Result, Stream};

/// A pointer and a length, by which other frameworks' tensors are sent as they are.
///
/// The drivers are asked what the memory is at each use. Level Zero memory is recognised once its
/// context is known, through [`Device::from_level_zero`](crate::Device::from_level_zero).
pub struct RawBuffer<T = u8> {
    address: usize,
    len: usize,
    extras: Option<Box<Extras>>,
    element: PhantomData<T>,
}

#[derive(Default)]
struct Extras {
    stream: Option<Stream>,
    owner: Option<Box<dyn Send + Sync>>,
}

impl<T: Pod> RawBuffer<T> {
    /// Wraps `len` elements at `start`.
    ///
    /// # Safety
    /// The range is host, CUDA or HIP memory, or memory of a known Level Zero context. It stays
    /// allocated until this value is dropped, which for a dropped request may be as late as
    /// `finalize`; [`with_owner`](Self::with_owner) sees to that. While it is being sent nothing
    /// writes it. While it is being received into, it is writable and nothing else uses it.
    #[inline]
    pub unsafe fn new(start: *const T, len: usize) -> Self {
        Self { address: start.expose_provenance(), len, extras: None, element: PhantomData }
    }

    /// Keeps `owner` until this value is dropped.
    pub fn with_owner(mut self, owner: impl Send + Sync + 'static) -> Self {
        let extras = self.extras.get_or_insert_default();
        extras.owner = Some(Box::new((owner, extras.owner.take())));
        self
    }

    /// Makes each send and receive wait for the work that is queued on `stream` when it is posted.
    /// Without one, the caller waits for the GPU work that uses the memory before posting.
    pub fn with_stream(mut self, stream: impl Into<Stream>) -> Self {
        self.extras.get_or_insert_default().stream = Some(stream.into());
        self
    }
}

impl RawBuffer {
    /// Lends it in place of [`Loan::nothing`]. Moving a fresh loan would stall the CPU until the last
    /// message has reached the other core.
    #[inline(always)]
    pub(crate) fn lend_into(&self, nothing: &mut Loan) -> Result<()> {
        #[inline(never)]
        fn ask(buffer: &RawBuffer, loan: &mut Loan) -> Result<()> {
            buffer.lend().map(|it| *loan = it)
        }
        if self.extras.is_some() || !gpu_attr::has_no_driver() {
            return ask(self, nothing);
        }
        // SAFETY: the caller of `new` vouched for the range. Without a driver it is the host's.
        let span = unsafe { host_span(self.address, self.len) };
        std::mem::forget(std::mem::replace(&mut nothing.buffer, span.into()));
        Ok(())
    }
}

impl<T: Pod> Buffer for RawBuffer<T> {
    type Element = T;
}

impl<T: Pod> BufferMut for RawBuffer<T> {}

impl<T: Pod> Lend for RawBuffer<T> {
    #[inline(always)]
    fn lend(&self) -> Result<Loan> {
        let stream = self.extras.as_ref().and_then(|extras| extras.stream.as_ref());
        // SAFETY: the caller of `new` vouched for the range.
        unsafe { Loan::classify_after(self.address, bytes_of::<T>(self.len)?, stream) }
    }
}

impl<T: Pod> LendMut for RawBuffer<T> {
    #[inline(always)]
    fn lend_mut(&mut self) -> Result<Loan> {
        self.lend()
    }
}

impl<T> fmt::Debug for RawBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "RawBuffer({} elements at {:#x})", self.len, self.address)
    }
}

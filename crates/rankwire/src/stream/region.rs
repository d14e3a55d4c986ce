//! The GPU buffers that a stream call can borrow.

use gpu_attr::{Attributes, Backend};

use super::Stream;
use crate::buffer::{Loan, Picked};
use crate::layout::Layout;
use crate::{Buffer, BufferMut, Error, Result};

/// GPU memory whose later use and free wait for a stream, so that a stream call can borrow it for
/// no longer than the call: a [`GpuBuffer`](crate::GpuBuffer), `cudarc`'s slices, their views,
/// and a [`LaidOut`](crate::layout::LaidOut) of any of those.
///
/// Other buffers are given by ownership, to [`send_owned`](super::OnStream::send_owned):
///
/// ```compile_fail,E0277
/// fn queue(world: &rankwire::Communicator, stream: &rankwire::Stream, numbers: Vec<f32>) {
///     let _ = world.on(stream).send(&numbers, 1, 0);
/// }
/// ```
pub trait StreamBuffer: Buffer + Borrow {}

/// A [`StreamBuffer`] that can be received into.
pub trait StreamBufferMut: StreamBuffer + BufferMut + BorrowMut {}

/// Anything that is kept only to be dropped.
pub(crate) trait Guard {}

impl<T> Guard for T {}

/// GPU memory that stays allocated until the stream has run what is queued while this lives.
pub(crate) struct Region<'a> {
    pub buffer: Picked,
    pub guard: Option<Box<dyn Guard + 'a>>,
}

pub(crate) trait Borrow {
    fn borrow_on<'a>(&'a self, stream: &'a Stream) -> Result<Region<'a>>;
}

pub(crate) trait BorrowMut {
    fn borrow_mut_on<'a>(&'a mut self, stream: &'a Stream) -> Result<Region<'a>>;
}

impl Region<'_> {
    /// Checks that the stream can copy the memory without blocking the caller.
    ///
    /// # Safety
    /// The range has these attributes, and stays allocated as the type promises.
    pub(crate) unsafe fn new(
        stream: &Stream,
        address: usize,
        len: usize,
        memory: &Attributes,
    ) -> Result<Self> {
        let (kind, backend) = (memory.kind(), stream.backend());
        // SAFETY: the caller's promise. Only the stream's copies use the range.
        let whole = unsafe { Loan::known(address, len, *memory) };
        let region = Self { buffer: whole.buffer, guard: None };
        let text = if len == 0 {
            return Ok(region);
        } else if !memory.is_device() {
            format!("a stream call cannot borrow {kind} memory; use `send_owned` or `recv_owned`")
        } else if memory.backend() != Some(backend) {
            format!("a {backend:?} stream cannot reach {kind} memory; use a stream of its GPU")
        } else if backend != Backend::Cuda && memory.context() != stream.commands().handles().0 {
            "the buffer and the stream have different contexts; use a stream of its device".into()
        } else {
            return Ok(region);
        };
        Err(Error::invalid(text))
    }

    /// As [`Self::new`], for a loan of any memory.
    ///
    /// # Safety
    /// The memory stays allocated until the stream has passed the call.
    pub(super) unsafe fn of(stream: &Stream, loan: Loan) -> Result<Self> {
        let span = *loan.span();
        // SAFETY: passed on. Calling pinned memory plain keeps transports from asking the driver
        // about it.
        let buffer = unsafe {
            if span.is_device() {
                Self::new(stream, span.address(), span.len(), span.attributes())?;
            }
            match span.is_device() || loan.buffer.has_layout() {
                true => loan.buffer,
                false => Loan::known(span.address(), span.len(), Attributes::HOST).buffer,
            }
        };
        Ok(Self { buffer, guard: None })
    }

    /// The bytes that a layout picks of a region without gaps.
    pub(crate) fn pick(&self, layout: &Layout) -> Result<Picked> {
        let whole = Loan { buffer: self.buffer.clone(), gate: None };
        whole.without_gaps()?.part(layout).map(|part| part.buffer)
    }
}

impl<B: StreamBuffer> StreamBuffer for &B {}
impl<B: StreamBuffer> StreamBuffer for &mut B {}
impl<B: StreamBufferMut> StreamBufferMut for &mut B {}

impl<B: StreamBuffer> Borrow for &B {
    fn borrow_on<'a>(&'a self, stream: &'a Stream) -> Result<Region<'a>> {
        (**self).borrow_on(stream)
    }
}

impl<B: StreamBuffer> Borrow for &mut B {
    fn borrow_on<'a>(&'a self, stream: &'a Stream) -> Result<Region<'a>> {
        (**self).borrow_on(stream)
    }
}

impl<B: StreamBufferMut> BorrowMut for &mut B {
    fn borrow_mut_on<'a>(&'a mut self, stream: &'a Stream) -> Result<Region<'a>> {
        (**self).borrow_mut_on(stream)
    }
}

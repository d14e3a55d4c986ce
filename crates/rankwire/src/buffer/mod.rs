//! The types that can be sent and received, and how each lends its memory.

mod boolean;
mod borrowed;
#[cfg(feature = "cudarc-0_19")]
mod cudarc_0_19;
mod datatype;
mod gpu;
mod host;
mod raw;
mod shared;
mod view;

use bytemuck::Pod;
use gpu_attr::Attributes;

pub(crate) use self::boolean::through_byte;
pub use self::borrowed::BorrowedBuffer;
pub(crate) use self::datatype::{AnyRoom, Room, check_whole, from_message};
pub use self::datatype::{Datatype, read_array};
pub use self::gpu::GpuBuffer;
pub(crate) use self::gpu::{Memory, bytes_of};
pub use self::raw::RawBuffer;
pub use self::shared::SharedBuffer;
pub use self::view::{GpuView, GpuViewMut};
use crate::progress::Gate;
use crate::{Error, ErrorKind, Result, Stream};

pub(crate) type Span = rankwire_core::Span<Attributes>;
/// A span, or the bytes of one that a layout picks.
pub(crate) type Picked = rankwire_core::Buffer<Attributes>;

/// Memory that can be sent, of any kind.
///
/// It is implemented for numbers and `bool`; slices, arrays and `Vec`s of plain data; strings; `Bytes`;
/// `cudarc`'s slices and views; this crate's buffers; and references, `Box`es and `Arc`s of those.
/// Other memory goes in through [`RawBuffer`]. Slices of `bool`, and of structs with padding, are not
/// plain data: see [`Datatype`].
///
/// A Rust slice may lie in pinned, managed or USM memory, and is then treated as that. It says
/// nothing of GPU work, so the caller first waits for any that uses it.
#[diagnostic::on_unimplemented(
    note = "one struct of plain data goes in an array, or through `std::slice::from_ref`",
    note = "for a slice of `bool` or of a struct with padding, use the calls that end in `_vec`"
)]
pub trait Buffer: Lend {
    /// What it holds.
    type Element: Pod;
}

/// Memory that can be received into.
#[diagnostic::on_unimplemented(
    note = "one struct of plain data goes in an array, or through `std::slice::from_mut`",
    note = "for a slice of `bool` or of a struct with padding, use the calls that end in `_vec`"
)]
pub trait BufferMut: Buffer + LendMut {}

/// A buffer's memory, classified. Whoever posts it keeps the buffer until the work has ended.
pub(crate) struct Loan {
    pub buffer: Picked,
    /// GPU work that still uses the memory.
    pub gate: Option<Box<dyn Gate>>,
}

pub(crate) trait Lend {
    /// Whether the bytes lie within the value, and so move with it.
    const IS_INLINE: bool = false;

    /// Fails for a buffer with gaps.
    fn lend(&self) -> Result<Loan>;

    /// For callers that take a buffer with gaps.
    #[inline(always)]
    fn lend_spread(&self) -> Result<Loan> {
        self.lend()
    }
}

pub(crate) trait LendMut {
    fn lend_mut(&mut self) -> Result<Loan>;

    #[inline(always)]
    fn lend_spread_mut(&mut self) -> Result<Loan> {
        self.lend_mut()
    }

    /// The `bool` that it is, if it is one. That [needs care](boolean), and refuses the calls above.
    #[inline(always)]
    fn as_bool(&mut self) -> Option<&mut bool> {
        None
    }
}

/// A range that is known to be plain host memory.
///
/// # Safety
/// As for [`Span::new`].
#[inline(always)]
pub(crate) unsafe fn host_span(address: usize, len: usize) -> Span {
    // SAFETY: passed on.
    unsafe { Span::new(address, len, false, Attributes::HOST) }
}

impl Loan {
    /// Asks the drivers what a range is.
    ///
    /// # Safety
    /// The range is part of a buffer that is being lent, and its provenance is exposed.
    #[inline(always)]
    pub(crate) unsafe fn classify(address: usize, len: usize) -> Result<Self> {
        // SAFETY: passed on.
        unsafe { Self::classify_after(address, len, None) }
    }

    /// [`Self::classify`] and [`Self::after`] in one. Each way builds the loan where the caller wants
    /// it, since reading back a fresh copy stalls until the last message has reached the other core.
    ///
    /// # Safety
    /// As for [`Self::classify`].
    #[inline(always)]
    pub(crate) unsafe fn classify_after(
        address: usize,
        len: usize,
        stream: Option<&Stream>,
    ) -> Result<Self> {
        #[inline(never)]
        unsafe fn ask(address: usize, len: usize, stream: Option<&Stream>) -> Result<Loan> {
            let attributes = gpu_attr::query(std::ptr::with_exposed_provenance(address), len)?;
            // SAFETY: passed on, with the drivers' own answer.
            let buffer =
                unsafe { Span::new(address, len, attributes.is_device(), attributes) }.into();
            let gate = stream.filter(|_| len > 0).map(Stream::gate).transpose()?.flatten();
            Ok(Loan { buffer, gate })
        }
        // SAFETY: passed on. Without a driver all memory is the host's.
        unsafe {
            match stream {
                None if gpu_attr::has_no_driver() => {
                    Ok(Self::known(address, len, Attributes::HOST))
                }
                _ => ask(address, len, stream),
            }
        }
    }

    /// # Safety
    /// As for [`Self::classify`], and the attributes are the range's.
    #[inline(always)]
    pub(crate) unsafe fn known(address: usize, len: usize, attributes: Attributes) -> Self {
        // SAFETY: every caller of `lend` keeps the buffer, borrowed as it was, until its work has
        // ended. The CPU can access whatever no driver calls device memory.
        let span = unsafe { Span::new(address, len, attributes.is_device(), attributes) };
        Self { buffer: span.into(), gate: None }
    }

    /// A loan of no bytes.
    #[inline(always)]
    pub(crate) fn nothing() -> Self {
        Self { buffer: Span::empty(Attributes::HOST).into(), gate: None }
    }

    /// The memory that it lies in, gaps and all.
    #[inline(always)]
    pub(crate) fn span(&self) -> &Span {
        self.buffer.span()
    }

    /// Holds the loan back until the work now queued on a stream has ended.
    #[inline(always)]
    pub(crate) fn after(mut self, stream: Option<&Stream>) -> Result<Self> {
        if let Some(stream) = stream.filter(|_| !self.span().is_empty()) {
            self.gate = stream.gate()?;
        }
        Ok(self)
    }

    /// Whether it is host memory that can be used now, as it lies.
    #[inline(always)]
    pub(crate) fn is_plain(&self) -> bool {
        !(self.buffer.is_device() | self.gate.is_some() | self.buffer.has_layout())
    }

    /// The bytes of a message that fills it.
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.buffer.len()
    }

    pub(crate) fn without_gaps(self) -> Result<Self> {
        if self.buffer.has_layout() {
            let text = "a layout cannot be applied to a buffer that has gaps itself; pass the \
                        whole buffer, and build one layout from both";
            return Err(Error::new(ErrorKind::Unsupported, text));
        }
        Ok(self)
    }
}

/// Makes a pointer to a buffer a buffer too.
macro_rules! through_pointer {
    ($($pointer:ty),*) => {$(
        impl<B: Buffer + ?Sized> Buffer for $pointer {
            type Element = B::Element;
        }

        impl<B: Buffer + ?Sized> Lend for $pointer {
            #[inline(always)]
            fn lend(&self) -> Result<Loan> {
                (**self).lend()
            }

            #[inline(always)]
            fn lend_spread(&self) -> Result<Loan> {
                (**self).lend_spread()
            }
        }
    )*};
}

macro_rules! through_unique_pointer {
    ($($pointer:ty),*) => {$(
        impl<B: BufferMut + ?Sized> BufferMut for $pointer {}

        impl<B: BufferMut + ?Sized> LendMut for $pointer {
            #[inline(always)]
            fn lend_mut(&mut self) -> Result<Loan> {
                (**self).lend_mut()
            }

            #[inline(always)]
            fn lend_spread_mut(&mut self) -> Result<Loan> {
                (**self).lend_spread_mut()
            }

            #[inline(always)]
            fn as_bool(&mut self) -> Option<&mut bool> {
                (**self).as_bool()
            }
        }
    )*};
}

through_pointer!(&B, &mut B, Box<B>, std::sync::Arc<B>);
through_unique_pointer!(&mut B, Box<B>);

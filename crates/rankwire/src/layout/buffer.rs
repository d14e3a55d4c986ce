//! A buffer together with the layout that picks its bytes.

use rankwire_core::Layout as Bytes;

use super::{Layout, error_of};
use crate::buffer::{Lend, LendMut, Loan};
use crate::stream::{Borrow, BorrowMut, Region, StreamBuffer, StreamBufferMut};
use crate::{Buffer, BufferMut, Result, Stream};

/// The bytes of a buffer that a layout picks. The buffer may be owned or borrowed.
///
/// A layout that leaves the buffer is refused when it is posted, before anything is sent.
#[derive(Debug)]
pub struct LaidOut<B> {
    buffer: B,
    layout: Layout,
}

impl<B: Buffer> LaidOut<B> {
    /// Applies a layout from the start of a buffer.
    pub fn new(buffer: B, layout: &Layout) -> Self {
        Self { buffer, layout: layout.clone() }
    }

    /// The whole buffer.
    pub fn into_inner(self) -> B {
        self.buffer
    }
}

impl Loan {
    /// Keeps only the bytes that a layout picks.
    pub(crate) fn part(self, layout: &Layout) -> Result<Self> {
        self.narrowed(0, &layout.0.bytes)
    }

    /// Keeps only the bytes that a layout picks, from an origin so many bytes in.
    pub(super) fn narrowed(self, origin: isize, layout: &Bytes) -> Result<Self> {
        let buffer =
            rankwire_core::Buffer::laid_out(*self.span(), origin, layout).map_err(error_of)?;
        Ok(Self { buffer, ..self })
    }
}

impl<B: Buffer> Buffer for LaidOut<B> {
    type Element = B::Element;
}

impl<B: BufferMut> BufferMut for LaidOut<B> {}

impl<B: Buffer> Lend for LaidOut<B> {
    const IS_INLINE: bool = B::IS_INLINE;

    fn lend(&self) -> Result<Loan> {
        self.lend_spread()?.without_gaps()
    }

    fn lend_spread(&self) -> Result<Loan> {
        self.buffer.lend()?.part(&self.layout)
    }
}

impl<B: BufferMut> LendMut for LaidOut<B> {
    fn lend_mut(&mut self) -> Result<Loan> {
        self.lend_spread_mut()?.without_gaps()
    }

    fn lend_spread_mut(&mut self) -> Result<Loan> {
        self.layout.check_writable()?;
        self.buffer.lend_mut()?.part(&self.layout)
    }
}

impl<B: StreamBuffer> StreamBuffer for LaidOut<B> {}
impl<B: StreamBufferMut> StreamBufferMut for LaidOut<B> {}

impl<B: StreamBuffer> Borrow for LaidOut<B> {
    fn borrow_on<'a>(&'a self, stream: &'a Stream) -> Result<Region<'a>> {
        let whole = self.buffer.borrow_on(stream)?;
        Ok(Region { buffer: whole.pick(&self.layout)?, guard: whole.guard })
    }
}

impl<B: StreamBufferMut> BorrowMut for LaidOut<B> {
    fn borrow_mut_on<'a>(&'a mut self, stream: &'a Stream) -> Result<Region<'a>> {
        self.layout.check_writable()?;
        let whole = self.buffer.borrow_mut_on(stream)?;
        Ok(Region { buffer: whole.pick(&self.layout)?, guard: whole.guard })
    }
}

//! Commands by which a stream copies from other GPUs' memory, with no CPU in between.

use rankwire_core::Fault;

use crate::{Device, Element, Operation, Rect};

/// What a stream does with an aligned 64-bit word of pinned memory, which is 0 or 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Word {
    /// Sets it, once the stream's earlier writes can be seen.
    Set(usize),
    /// Waits until it is set, and clears it.
    Take(usize),
}

/// A stream that other processes' streams can signal. Each command follows all earlier ones.
pub trait Direct: Send + Sync {
    /// The stream's GPU and context.
    fn device(&self) -> Device;

    /// Lets the GPU reach whole pages of host memory at their own address, until the result is
    /// dropped. That may wait for the GPU's other work.
    ///
    /// # Safety
    /// The range stays mapped until then.
    unsafe fn pin(&self, address: usize, len: usize) -> Result<Box<dyn Send + Sync>, Fault>;

    /// Queues operations on words, in order.
    ///
    /// # Safety
    /// The stream is live. The words are pinned, and stay so until it has run these.
    unsafe fn words(&self, words: &[Word]) -> Result<(), Fault>;

    /// Queues copies that are not empty, in any order among themselves.
    ///
    /// # Safety
    /// The stream is live and reaches the ranges, which stay allocated until it has run the copies.
    unsafe fn copy(&self, copies: &[Rect]) -> Result<(), Fault>;

    /// Queues `to[i] = left[i] op right[i]` over `len > 0` bytes of whole, aligned elements. The
    /// addresses are in that order.
    ///
    /// # Safety
    /// As for [`Self::copy`]. `to` is an operand or apart from both.
    unsafe fn reduce(
        &self,
        _addresses: [usize; 3],
        _len: usize,
        _kernel: (Element, Operation),
    ) -> Result<(), Fault> {
        Err(Fault::Gpu("the GPU has no reduction kernel".into()))
    }
}

//! CUDA's direct commands, and its copies that are listed after they have been queued.

use std::ptr::with_exposed_provenance_mut;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use gpu_attr::{Attributes, Backend};
use rankwire_core::Fault;

use super::api::{Api, Current, WordOperation, api};
use super::context::Context;
use super::kernels::{CopyKernel, Signal};
use super::memcpy::Memcpy;
use super::method::{Method, Way};
use super::pins::Pins;
use super::stream_pages::Block;
use crate::backend::Reduction;
use crate::stream::Commands;
use crate::{Device, Direct, Element, Operation, Rect, Relay, Stream, Word};

/// From this length the driver's copy of one line beats our kernel's.
const LONG_LINE: usize = 512 << 10;

/// Wraps a `CUstream` in its own context, and loads our kernels there, which may wait for its work.
///
/// # Safety
/// The stream outlives the result.
pub unsafe fn adopt_cuda_stream(stream: usize) -> Result<Stream, Fault> {
    // SAFETY: passed on.
    unsafe {
        let device = Device(Context::of_stream(api()?, stream)?);
        device.load_kernels();
        Ok(Stream::from_cuda(device.context(), stream))
    }
}

/// A CUDA stream whose context has our kernels. A graph can capture all of its commands.
#[derive(Clone)]
pub struct DirectStream {
    context: Arc<Context>,
    handle: usize,
}

impl DirectStream {
    /// `None` unless the stream's kernels reach `memory`, and ours are loaded or can be at once.
    /// With `may_wait`, loading them may wait for the GPU's other work.
    pub fn new(stream: &dyn Commands, memory: &Attributes, may_wait: bool) -> Option<Self> {
        const USES_HOST_ADDRESSES: u32 = 91;
        (stream.backend() == Backend::Cuda && memory.backend() == Some(Backend::Cuda))
            .then_some(())?;
        let context = Context::of(api().ok()?, memory).ok()?;
        let (own, handle) = stream.handles();
        (context.handle == own && context.supports(USES_HOST_ADDRESSES, 1)).then_some(())?;
        if may_wait {
            Device(context.clone()).load_kernels();
        }
        context.kernels.copy.load_if_idle(&context, &context.enter().ok()?)?;
        Some(Self { context, handle })
    }

    fn enter(&self) -> Result<((&'static Api, usize), &CopyKernel, Current), Fault> {
        let kernel = self.context.kernels.copy.get().expect("`new` has found it");
        Ok(((self.context.api, self.handle), kernel, self.context.reenter()?))
    }

    /// An empty list, for at most `len` bytes in all.
    pub fn copy_list(&self, len: usize) -> Result<CopyList, Fault> {
        let ((api, _), _, current) = self.enter()?;
        let size = (1 + 3 * CopyList::MOST_LINES) * size_of::<usize>();
        let block = Block::take(api, &current, self.context.handle, size)?;
        let list = CopyList { block, len, stream: self.clone() };
        list.word(0).store(0, SeqCst);
        Ok(list)
    }
}

impl Direct for DirectStream {
    fn device(&self) -> Device {
        Device(self.context.clone())
    }

    unsafe fn pin(&self, address: usize, len: usize) -> Result<Box<dyn Send + Sync>, Fault> {
        let mut pins = Pins::new(self.context.clone());
        // SAFETY: passed on.
        unsafe { pins.add(address, len) }?;
        Ok(Box::new(pins))
    }

    unsafe fn words(&self, words: &[Word]) -> Result<(), Fault> {
        const MOST_IN_BATCH: usize = 255;
        let mut operations = Vec::with_capacity(2 * words.len());
        for &word in words {
            match word {
                Word::Set(at) => operations.push(WordOperation::write(at, 1)),
                Word::Take(at) => {
                    operations.extend([WordOperation::wait(at, 1), WordOperation::write(at, 0)]);
                }
            }
        }
        let ((api, stream), _, _current) = self.enter()?;
        operations.chunks(MOST_IN_BATCH).try_for_each(|batch| {
            // SAFETY: the context is current, and the caller keeps the words.
            unsafe { api.stream_words(stream, batch.len() as u32, batch.as_ptr(), 0) }
                .check("queue signals and waits")
        })
    }

    unsafe fn copy(&self, copies: &[Rect]) -> Result<(), Fault> {
        let suits_kernel =
            |run: &Rect| CopyKernel::takes(run) && (run.height > 1 || run.width < LONG_LINE);
        let (mut short, long): (Vec<_>, Vec<_>) = copies.iter().copied().partition(suits_kernel);
        let (stream, kernel, _current) = self.enter()?;
        // SAFETY: the context is current, and the caller vouches for the ranges.
        unsafe {
            kernel
                .launch(stream, &mut short, None, |_| Signal::default(), &mut 0)
                .and_then(|()| Memcpy::queue(stream, Way::Foreign, Method::Each, &long, &mut 0))
                .map_err(|status| status.fault("queue a copy"))
        }
    }

    unsafe fn reduce(
        &self,
        [to, left, right]: [usize; 3],
        len: usize,
        (element, operation): (Element, Operation),
    ) -> Result<(), Fault> {
        let lacking = || Fault::Gpu("the GPU could not load the reduction kernel".into());
        let kernel = self.context.kernels.reduce.get().ok_or_else(lacking)?;
        let (stream, _, _current) = self.enter()?;
        let reduction = Reduction { to, left, right, len, element, operation };
        // SAFETY: the context is current, and the caller vouches for the operands.
        unsafe { kernel.launch(stream, &reduction, Signal::default()) }.check("queue a reduction")
    }
}

/// Copies that a stream is told to make before it is known which they are. Listing them calls no
/// driver, so it works while another thread is stuck in one.
pub struct CopyList {
    /// A count, and then the target, source and length of each line.
    block: Block,
    len: usize,
    stream: DirectStream,
}

impl CopyList {
    /// As in `kernels/copy.cu`.
    pub const MOST_LINES: usize = 64;
    /// The kernel counts in 32 bits.
    pub const LONGEST_LINE: usize = i32::MAX as usize;

    fn word(&self, index: usize) -> &AtomicUsize {
        let start = with_exposed_provenance_mut::<usize>(self.block.address());
        // SAFETY: the block is ours and aligned, and `push` stays inside it.
        unsafe { AtomicUsize::from_ptr(start.add(index)) }
    }

    /// Queues the kernel that makes the listed copies.
    ///
    /// # Safety
    /// The list lives until the stream has run it, and is complete before the stream gets there.
    pub unsafe fn queue(&self) -> Result<(), Fault> {
        let (stream, kernel, _current) = self.stream.enter()?;
        // SAFETY: the context is current, and `push`'s callers vouch for the lines.
        unsafe { kernel.launch_list(stream, self.block.address(), self.len) }.check("queue a copy")
    }

    /// Adds a copy.
    ///
    /// # Safety
    /// As for [`Direct::copy`]. No other thread is adding one.
    pub unsafe fn push(&self, to: usize, from: usize, len: usize) {
        let count = self.word(0).load(SeqCst);
        assert!(count < Self::MOST_LINES && len <= Self::LONGEST_LINE, "the list cannot hold it");
        if len > 0 {
            (1..)
                .zip([to, from, len])
                .for_each(|(at, it)| self.word(3 * count + at).store(it, SeqCst));
            self.word(0).store(count + 1, SeqCst);
        }
    }
}

//! Commands on the user's HIP stream. A flag is a word of pinned memory.

use std::ptr::with_exposed_provenance_mut;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, SeqCst};
use std::sync::atomic::{AtomicU32, fence};

use gpu_attr::Backend;
use hip_sys::*;
use rankwire_core::Fault;

use super::blocks::Block;
use super::gpu::HipGpu;
use super::queue::copy_rect;
use crate::backend::Gpu;
use crate::stream::{Commands, own};
use crate::{Device, Flag, Rect, Relay};

struct Word(Block);

impl Word {
    fn value(&self) -> &AtomicU32 {
        // SAFETY: the block is aligned and ours, and the GPU accesses the word whole.
        unsafe { AtomicU32::from_ptr(with_exposed_provenance_mut(self.0.address())) }
    }
}

impl Flag for Word {
    fn is_set(&self) -> Result<bool, Fault> {
        Ok(self.value().load(Acquire) != 0)
    }

    fn set(&self) {
        // A full fence, since what it publishes may have been written by streaming stores.
        fence(SeqCst);
        self.value().store(1, SeqCst);
    }
}

pub(crate) struct HipStream {
    gpu: Arc<HipGpu>,
    handle: usize,
    is_ours: bool,
}

impl HipStream {
    pub fn new(device: &Device) -> Result<Self, Fault> {
        let (gpu, mut handle) = (HipGpu::open(device.ordinal())?, 0);
        // SAFETY: the output is ours.
        gpu.call("create a stream", |hip| unsafe {
            (hip.hipStreamCreateWithPriority)(&mut handle, hipStreamNonBlocking, 0)
        })?;
        Ok(Self { gpu, handle, is_ours: true })
    }

    pub fn adopt(device: &Device, handle: usize) -> Result<Self, Fault> {
        if device.backend() != Backend::Hip {
            return Err(Fault::Gpu(format!("{device:?} has no HIP streams; give a HIP device")));
        }
        if handle == hipStreamPerThread {
            let text =
                "the per-thread default stream differs from thread to thread; create a stream";
            return Err(Fault::Gpu(text.into()));
        }
        // Both name the default stream, and not every call knows the newer name.
        let handle = if handle == hipStreamLegacy { 0 } else { handle };
        Ok(Self { gpu: HipGpu::open(device.ordinal())?, handle, is_ours: false })
    }
}

impl Drop for HipStream {
    fn drop(&mut self) {
        if self.is_ours {
            // SAFETY: the stream is ours, and the runtime lets its queued work end.
            let _ = self
                .gpu
                .call("destroy a stream", |hip| unsafe { (hip.hipStreamDestroy)(self.handle) });
        }
    }
}

impl Commands for HipStream {
    fn backend(&self) -> Backend {
        Backend::Hip
    }

    fn handles(&self) -> (usize, usize) {
        (self.gpu.context(), self.handle)
    }

    fn with_access(&self, act: &mut dyn FnMut()) -> Result<(), Fault> {
        self.gpu.enter().map(|_current| act())
    }

    fn is_capturing(&self) -> Result<bool, Fault> {
        let (mut status, mut code) = (0, hipSuccess);
        let asked = self.gpu.call("inspect a stream", |hip| {
            // SAFETY: the stream is live and the output is ours.
            code = unsafe { (hip.hipStreamIsCapturing)(self.handle, &mut status) };
            code
        });
        // The default stream says so while a stream that it waits for is being captured.
        if code == hipErrorStreamCaptureImplicit { Ok(true) } else { asked.map(|()| status != 0) }
    }

    /// ROCr ends the process when a kernel faults.
    fn check_health(&self) -> Result<(), Fault> {
        Ok(())
    }

    fn flag(&self) -> Result<Box<dyn Flag>, Fault> {
        let word = Word(Block::take(&self.gpu, size_of::<u32>())?);
        word.value().store(0, SeqCst);
        Ok(Box::new(word))
    }

    fn relay(&self, len: usize) -> Result<Box<dyn Relay>, Fault> {
        Ok(Box::new(Block::take(&self.gpu, len)?))
    }

    unsafe fn signal(&self, flag: &dyn Flag) -> Result<(), Fault> {
        // The runtime would neither record the write nor refuse it.
        if self.is_capturing()? {
            let text = "the stream is being captured into a graph; end the capture first";
            return Err(Fault::Gpu(text.into()));
        }
        let word = own::<Word>(flag).0.address();
        // SAFETY: the caller keeps the flag.
        self.gpu.call("queue a signal", |hip| unsafe {
            (hip.hipStreamWriteValue32)(self.handle, word, 1, 0)
        })
    }

    unsafe fn wait(&self, flag: &dyn Flag) -> Result<(), Fault> {
        let word = own::<Word>(flag).0.address();
        // SAFETY: the caller keeps the flag.
        self.gpu.call("queue a wait", |hip| unsafe {
            (hip.hipStreamWaitValue32)(self.handle, word, 1, hipStreamWaitValueGte, u32::MAX)
        })
    }

    unsafe fn copy(&self, copies: &[Rect]) -> Result<(), Fault> {
        let current = self.gpu.enter()?;
        // SAFETY: the caller lends the ranges.
        copies.iter().try_for_each(|rect| unsafe { copy_rect(&current, self.handle, rect, &mut 0) })
    }

    unsafe fn zero(&self, address: usize, len: usize) -> Result<(), Fault> {
        // SAFETY: the caller lends the range.
        self.gpu.call("zero new memory", |hip| unsafe {
            (hip.hipMemsetAsync)(address, 0, len, self.handle)
        })
    }
}

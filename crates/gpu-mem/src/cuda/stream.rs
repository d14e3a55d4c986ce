//! Commands on the user's CUDA stream. A flag is a word of pinned memory.

use std::ptr::with_exposed_provenance_mut;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, SeqCst};
use std::sync::{LazyLock, OnceLock};

use gpu_attr::Backend;
use rankwire_core::Fault;

use super::api::{Api, Current, Status, api};
use super::context::Stream;
use super::memcpy::Memcpy;
use super::method::{Method, Way};
use super::stream_kernel::StreamKernel;
use super::stream_pages::Block;
pub(crate) use super::stream_pages::trim;
use crate::stream::{Commands, one_by_one, own};
use crate::{Device, Flag, Rect, Relay};

/// Looks up a function that only streams and pools need.
///
/// # Safety
/// `F` is its type in cuda.h.
pub(super) unsafe fn find<F: Copy>(name: &str) -> Result<F, Fault> {
    // SAFETY: the caller vouches for the type, and the library is never unloaded.
    let found = gpu_attr::cuda::library().and_then(|it| unsafe { it.get::<F>(name) }.ok());
    let lacking = || Fault::Gpu(format!("the CUDA driver lacks {name}; install a newer one"));
    found.map(|function| *function).ok_or_else(lacking)
}

type WaitValue = unsafe extern "C" fn(usize, usize, u32, u32) -> Status;

static WAIT_VALUE: LazyLock<Result<WaitValue, Fault>> =
    // SAFETY: this is its type.
    LazyLock::new(|| unsafe { find("cuStreamWaitValue32_v2") });

struct Word {
    block: Block,
    on_device: usize,
}

impl Word {
    fn value(&self) -> &AtomicU32 {
        // SAFETY: the block is aligned and ours, and the GPU accesses the word whole.
        unsafe { AtomicU32::from_ptr(with_exposed_provenance_mut(self.block.address())) }
    }
}

impl Flag for Word {
    fn is_set(&self) -> Result<bool, Fault> {
        Ok(self.value().load(Acquire) != 0)
    }

    fn set(&self) {
        // A full fence, since what it publishes may have been written by streaming stores.
        std::sync::atomic::fence(SeqCst);
        self.value().store(1, SeqCst);
    }
}

pub(crate) struct CudaStream {
    context: usize,
    handle: usize,
    /// The device, if the stream is ours to destroy.
    owner: Option<Device>,
    kernel: OnceLock<Option<StreamKernel>>,
}

impl CudaStream {
    pub fn adopt(context: usize, handle: usize) -> Self {
        Self { context, handle, owner: None, kernel: OnceLock::new() }
    }

    pub fn new(device: &Device) -> Result<Self, Fault> {
        const NON_BLOCKING: u32 = 1;
        let mut made = Self::adopt(device.context(), 0);
        let (api, _current) = made.enter()?;
        // SAFETY: a context is current and the output is ours.
        unsafe { api.stream_create(&mut made.handle, NON_BLOCKING, 0) }.check("create a stream")?;
        made.owner = Some(device.clone());
        Ok(made)
    }

    fn enter(&self) -> Result<(&'static Api, Current), Fault> {
        let api = api()?;
        // SAFETY: the context outlives the stream.
        Ok((api, unsafe { Current::enter(api, self.context) }?))
    }
}

impl Drop for CudaStream {
    fn drop(&mut self) {
        if self.owner.is_some()
            && let Ok((api, _current)) = self.enter()
        {
            // SAFETY: the stream is ours, and the driver lets its queued work end.
            let _ = unsafe { api.stream_destroy(self.handle) };
        }
    }
}

impl Commands for CudaStream {
    fn backend(&self) -> Backend {
        Backend::Cuda
    }

    fn handles(&self) -> (usize, usize) {
        (self.context, self.handle)
    }

    fn with_access(&self, act: &mut dyn FnMut()) -> Result<(), Fault> {
        self.enter().map(|_current| act())
    }

    fn is_capturing(&self) -> Result<bool, Fault> {
        let ((api, _current), mut capture) = (self.enter()?, 0);
        // SAFETY: the stream is live and the output is ours.
        unsafe { api.stream_is_capturing(self.handle, &mut capture) }.check("inspect a stream")?;
        Ok(capture != 0)
    }

    fn check_health(&self) -> Result<(), Fault> {
        // A faulted context fails every call, and the user's stream may be capturing by now.
        let (api, current) = self.enter()?;
        let probe = Stream::new(api, &current)?;
        // SAFETY: the stream is ours.
        unsafe { api.stream_query(probe.handle) }.is_done().map(drop)
    }

    fn direct(&self, memory: &gpu_attr::Attributes) -> Option<Box<dyn crate::Direct>> {
        Some(Box::new(super::direct::DirectStream::new(self, memory, true)?))
    }

    fn flag(&self) -> Result<Box<dyn Flag>, Fault> {
        // A driver that cannot wait is found out before anything has been queued.
        WAIT_VALUE.clone()?;
        let (api, current) = self.enter()?;
        let block = Block::take(api, &current, self.context, size_of::<u32>())?;
        let mut on_device = 0;
        // SAFETY: the block is pinned and the output is ours.
        unsafe { api.host_device_pointer(&mut on_device, block.address(), 0) }
            .check("map a flag")?;
        let word = Word { block, on_device };
        word.value().store(0, SeqCst);
        Ok(Box::new(word))
    }

    fn relay(&self, len: usize) -> Result<Box<dyn Relay>, Fault> {
        let (api, current) = self.enter()?;
        Ok(Box::new(Block::take(api, &current, self.context, len)?))
    }

    unsafe fn signal(&self, flag: &dyn Flag) -> Result<(), Fault> {
        let (api, _current) = self.enter()?;
        // SAFETY: the caller keeps the flag. By default the write follows earlier ones.
        unsafe { api.stream_write(self.handle, own::<Word>(flag).on_device, 1, 0) }
            .check("queue a signal")
    }

    unsafe fn wait(&self, flag: &dyn Flag) -> Result<(), Fault> {
        const AT_LEAST: u32 = 0;
        let (wait, _current) = (WAIT_VALUE.clone()?, self.enter()?);
        // SAFETY: the caller keeps the flag.
        unsafe { wait(self.handle, own::<Word>(flag).on_device, 1, AT_LEAST) }.check("queue a wait")
    }

    unsafe fn copy(&self, copies: &[Rect]) -> Result<(), Fault> {
        let (api, _current) = self.enter()?;
        // SAFETY: the caller lends the ranges. This way has the driver find out what each is.
        unsafe { Memcpy::queue((api, self.handle), Way::Foreign, Method::Each, copies, &mut 0) }
            .map_err(|status| status.fault("queue a copy"))
    }

    unsafe fn copy_and_signal(&self, copies: &[Rect], flag: &dyn Flag) -> Result<(), Fault> {
        if StreamKernel::suits(copies)
            && let Some(kernel) = self.kernel.get_or_init(|| StreamKernel::new(self.context))
        {
            let ((_, current), flag) = (self.enter()?, own::<Word>(flag).on_device);
            // SAFETY: the kernel is this stream's, and the caller keeps the ranges and the flag.
            if unsafe { kernel.launch(&current, self.handle, copies, flag) }.is_some() {
                return Ok(());
            }
        }
        // SAFETY: the caller's promise.
        unsafe { one_by_one(self, copies, flag) }
    }

    unsafe fn zero(&self, address: usize, len: usize) -> Result<(), Fault> {
        let (api, _current) = self.enter()?;
        // SAFETY: the caller lends the range.
        unsafe { api.set_bytes(address, 0, len, self.handle) }.check("zero new memory")
    }
}

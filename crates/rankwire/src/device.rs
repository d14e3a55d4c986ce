//! GPUs, to allocate memory on.

use std::ffi::c_void;
use std::fmt;

use bytemuck::Pod;
use gpu_attr::{Backend, MemoryKind};

use crate::{Communicator, Error, GpuBuffer, Result, Stream};

/// A GPU in one context. Clones share the context.
///
/// Sending needs none of these: the library finds the GPU that owns a buffer by itself.
#[derive(Clone)]
pub struct Device(pub(crate) gpu_mem::Device);

impl Device {
    /// How many GPUs a backend has: 0 without its driver. It makes no context.
    pub fn count(backend: Backend) -> usize {
        gpu_mem::Device::count(backend)
    }

    /// Opens a GPU in its default context. For CUDA that is the primary one, as in `cudarc`.
    ///
    /// The first call for a GPU loads the library's kernels, which waits for those that are running.
    pub fn open(backend: Backend, ordinal: usize) -> Result<Self> {
        let ordinal = u32::try_from(ordinal).unwrap_or(u32::MAX);
        let device = gpu_mem::Device::open(backend, ordinal).map_err(Error::of_fault)?;
        device.load_kernels();
        Ok(Self(device))
    }

    /// Opens this rank's GPU, or gives `None` if the backend has none. A node's ranks take its GPUs
    /// in turn, by their [`local_rank`](Communicator::local_rank).
    pub fn for_rank(world: &Communicator, backend: Backend) -> Result<Option<Self>> {
        let ordinal = world.local_rank().checked_rem(Self::count(backend));
        ordinal.map(|ordinal| Self::open(backend, ordinal)).transpose()
    }

    /// Uses the application's own Level Zero context and device.
    ///
    /// While this value or a buffer from it lives, the context's memory is recognised.
    ///
    /// # Safety
    /// The arguments are a `ze_context_handle_t` and one of its `ze_device_handle_t`s. They stay
    /// valid while this value, or a rank that has used their memory, is alive.
    pub unsafe fn from_level_zero(context: *mut c_void, device: *mut c_void) -> Result<Self> {
        let (context, device) = (context.expose_provenance(), device.expose_provenance());
        // SAFETY: the caller's promise is the one asked for.
        let adopted = unsafe { gpu_mem::Device::from_level_zero(context, device) };
        adopted.map(Self).map_err(Error::of_fault)
    }

    /// The backend that drives it.
    pub fn backend(&self) -> Backend {
        self.0.backend()
    }

    /// Its number within the backend.
    pub fn ordinal(&self) -> usize {
        self.0.ordinal() as usize
    }

    /// The `CUcontext` or `ze_context_handle_t`. It is null for HIP, which has no contexts.
    pub fn raw_context(&self) -> *mut c_void {
        let context = if self.backend() == Backend::Hip { 0 } else { self.0.context() };
        std::ptr::with_exposed_provenance_mut(context)
    }

    /// Allocates `len` zeroed elements of device memory.
    pub fn alloc<T: Pod>(&self, len: usize) -> Result<GpuBuffer<T>> {
        self.alloc_kind(self.backend().description().device_memory, len)
    }

    /// Allocates `len` zeroed elements of one of the backend's kinds of memory.
    pub fn alloc_kind<T: Pod>(&self, kind: MemoryKind, len: usize) -> Result<GpuBuffer<T>> {
        GpuBuffer::new(self, kind, len)
    }

    /// Lets the node's other ranks map what is allocated in stream order from now on, such as a
    /// `CudaSlice`. Such memory is then sent as fast as that of [`alloc`](Self::alloc).
    ///
    /// It makes a new pool the device's current one, for the whole process. CUDA never shrinks such
    /// a pool. On other backends it does nothing.
    pub fn share_current_pool(&self) -> Result<()> {
        match self.backend() {
            Backend::Cuda => gpu_mem::share_current_pool(self.0.ordinal()).map_err(Error::of_fault),
            _ => Ok(()),
        }
    }

    /// Makes a stream that waits for no other.
    pub fn new_stream(&self) -> Result<Stream> {
        Ok(Stream::new(gpu_mem::Stream::new(&self.0).map_err(Error::of_fault)?, None))
    }

    /// Waits for the work queued in its context.
    pub fn synchronize(&self) -> Result<()> {
        self.0.synchronize().map_err(Error::of_fault)
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

//! Pools, whose buffers are allocated and freed in the order of a stream.
//!
//! ```
//! use rankwire::pool::{Options, Pool};
//!
//! // `Pool::new(&device, options)` makes the same on a GPU.
//! let pool = Pool::on_host(Options::new().initial_size(1 << 20))?;
//! let mut tile = pool.alloc_now::<f32>(256)?;
//! tile.write(0, &[1.5, 2.5])?;
//! assert_eq!(tile.to_vec()?[..3], [1.5, 2.5, 0.0]);
//! # Ok::<(), rankwire::Error>(())
//! ```
//!
//! Pool buffers are sent like any others. A peer on the node imports their pool by itself, so
//! [`ImportedPool`] is only for programs that work in each other's memory.

mod arena;
mod driver;
mod handle;
mod imported;
mod options;

use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use bytemuck::Pod;
use gpu_attr::Backend;

use self::arena::Arena;
use self::driver::Driver;
pub use self::handle::ExportHandle;
pub use self::imported::{Access, ImportedPool};
pub use self::options::{HandleType, Options};
use crate::buffer::{Memory, bytes_of};
use crate::{Device, Error, ErrorKind, GpuBuffer, Result, Stream};

/// A pool of one GPU's memory, or of host memory. Clones are the same pool, and its buffers keep it.
///
/// Its own device can always read and write it, so it has no way to set access:
///
/// ```compile_fail,E0599
/// fn shut(pool: &mut rankwire::pool::Pool) { let _ = pool.revoke(); }
/// ```
///
/// Only a pool that was imported has:
///
/// ```
/// fn shut(pool: &mut rankwire::pool::ImportedPool) { let _ = pool.revoke(); }
/// ```
#[derive(Clone)]
pub struct Pool {
    source: Source,
    device: Option<Device>,
    handle_type: HandleType,
    /// Tells it from the pools of every process.
    id: u64,
}

#[derive(Clone)]
enum Source {
    Driver(Arc<Driver>),
    Arena(Arc<Arena>),
}

impl Pool {
    /// Makes a pool of device memory.
    pub fn new(device: &Device, options: Options) -> Result<Self> {
        Self::make(Some(device), options)
    }

    /// Makes a pool of host memory, which the node's other ranks copy with no system call.
    pub fn on_host(options: Options) -> Result<Self> {
        Self::make(None, options)
    }

    fn make(device: Option<&Device>, options: Options) -> Result<Self> {
        let handle_type = options.handle_type_on(device)?;
        let (initial, threshold) = (bytes_of::<u8>(options.initial_size)?, options.kept());
        let source = match device {
            Some(device) if device.backend() == Backend::Cuda => {
                Source::Driver(Arc::new(Driver::new(device, handle_type, initial, threshold)?))
            }
            _ => Source::Arena(Arena::new(device, initial, threshold)?),
        };
        let id = RandomState::new().hash_one(std::process::id());
        Ok(Self { source, device: device.cloned(), handle_type, id })
    }

    /// How it can be exported.
    pub fn handle_type(&self) -> HandleType {
        self.handle_type
    }

    /// The bytes that it holds, in buffers or not.
    pub fn reserved(&self) -> Result<usize> {
        match &self.source {
            Source::Driver(driver) => driver.pool.reserved().map_err(Error::of_fault),
            Source::Arena(arena) => Ok(arena.reserved()),
        }
    }

    /// Allocates `len` zeroed elements for a stream's later work, without waiting for the stream.
    ///
    /// The buffer has the stream as [its own](GpuBuffer::set_stream). Dropping it does not wait
    /// either: its memory is reused only after the work that is by then queued there.
    pub fn alloc<T: Pod>(&self, len: usize, stream: impl Into<Stream>) -> Result<GpuBuffer<T>> {
        let stream = stream.into();
        stream.check_usable()?;
        if let Some(device) = &self.device {
            let is_foreign = device.backend() != Backend::Cuda
                && device.0.context() != stream.commands().handles().0;
            if is_foreign || device.backend() != stream.backend() {
                let text = format!("{stream:?} cannot reach a pool of {device:?}; use its stream");
                return Err(Error::invalid(text));
            }
        }
        let memory = self.take(bytes_of::<T>(len)?, Some(&stream))?;
        Ok(GpuBuffer::wrap(memory, Some(stream)))
    }

    /// Allocates `len` zeroed elements that any stream, or for host memory the CPU, can use at once.
    pub fn alloc_now<T: Pod>(&self, len: usize) -> Result<GpuBuffer<T>> {
        Ok(GpuBuffer::wrap(self.take(bytes_of::<T>(len)?, None)?, None))
    }

    fn take(&self, len: usize, stream: Option<&Stream>) -> Result<Memory> {
        let memory = match &self.source {
            Source::Driver(driver) => driver.take(len, stream),
            Source::Arena(arena) => arena.take(len, stream),
        };
        memory.map(|memory| Memory { pool: Some(self.id), ..memory })
    }

    /// Describes the pool to another process, for [`ImportedPool::open`].
    pub fn export(&self) -> Result<ExportHandle> {
        let device = self.exporting_device()?;
        let driver = match &self.source {
            Source::Driver(driver) => Some(driver.pool.export(self.handle_type.kind())),
            Source::Arena(_) => None,
        };
        let driver = driver.transpose().map_err(Error::of_fault)?;
        Ok(ExportHandle::of_pool(self.id, device, self.handle_type, driver))
    }

    /// Describes a buffer to another process, for [`ImportedPool::map`]. It waits for the buffer's
    /// stream. The buffer must be kept until the other process has dropped its mapping.
    pub fn export_buffer<T: Pod>(&self, buffer: &GpuBuffer<T>) -> Result<ExportHandle> {
        let (device, memory) = (self.exporting_device()?, buffer.memory());
        if memory.pool != Some(self.id) {
            return Err(Error::invalid("the buffer is not from this pool; export it from its own"));
        }
        buffer.await_stream()?;
        let (handle, fd) = match &self.source {
            Source::Driver(driver) => {
                (driver.pool.export_memory(&memory.attributes).map_err(Error::of_fault)?, None)
            }
            Source::Arena(_) => {
                let export = gpu_mem::export(&memory.attributes)
                    .map_err(|refusal| Error::new(ErrorKind::Gpu, refusal.to_string()))?;
                (export.handle, export.fd)
            }
        };
        let offset = memory.address - memory.attributes.base();
        Ok(ExportHandle::of_buffer(self.id, device, handle, offset..offset + memory.len, fd))
    }

    fn exporting_device(&self) -> Result<&Device> {
        self.device.as_ref().filter(|_| self.handle_type != HandleType::None).ok_or_else(|| {
            let text = "a pool with handle type none cannot be exported; make it with another";
            Error::new(ErrorKind::Unsupported, text)
        })
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Pool");
        fields.field("device", &self.device).field("handle_type", &self.handle_type).finish()
    }
}

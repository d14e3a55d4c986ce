//! A GPU together with a context on it.

use std::fmt;
use std::sync::Arc;

use gpu_attr::{Attributes, Backend};
use rankwire_core::Fault;

use crate::backend::{DRIVERS, Gpu, driver};
use crate::level_zero;

/// Names a GPU in the same way in every process.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Uuid(pub [u8; 16]);

/// A GPU that [`Device::open`] can open.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeviceInfo {
    /// The backend that drives it.
    pub backend: Backend,
    /// Its number within the backend.
    pub ordinal: u32,
    /// The driver's name for it.
    pub name: String,
}

/// A GPU in one context. Clones share the context.
#[derive(Clone)]
pub struct Device(pub(crate) Arc<dyn Gpu>);

impl Device {
    /// Lists the GPUs of every backend, without making a context. Empty with no driver.
    pub fn list() -> Vec<DeviceInfo> {
        let per_backend = DRIVERS.iter().map(|&(backend, driver)| {
            let numbered = driver.names().into_iter().zip(0..);
            numbered.map(move |(name, ordinal)| DeviceInfo { backend, ordinal, name })
        });
        per_backend.flatten().collect()
    }

    /// How many GPUs a backend has. It starts no other backend's driver.
    pub fn count(backend: Backend) -> usize {
        driver(backend).map_or(0, |driver| driver.names().len())
    }

    /// Opens a GPU in its default context, which for CUDA is the primary one.
    pub fn open(backend: Backend, ordinal: u32) -> Result<Self, Fault> {
        driver(backend)?.open(ordinal).map(Self)
    }

    /// The GPU and context that own some live memory. Fails for plain host memory.
    pub fn of(memory: &Attributes) -> Result<Self, Fault> {
        let backend = memory.backend();
        let backend = backend.ok_or_else(|| Fault::Gpu("host memory belongs to no GPU".into()))?;
        driver(backend)?.owner(memory).map(Self)
    }

    /// Uses the application's own Level Zero context and device.
    ///
    /// # Safety
    /// The arguments are a `ze_context_handle_t` and one of its `ze_device_handle_t`s. They stay
    /// valid while this value, or anything made from it, is alive.
    pub unsafe fn from_level_zero(context: usize, device: usize) -> Result<Self, Fault> {
        // SAFETY: the caller's promise is the one that `adopt` asks for.
        unsafe { level_zero::adopt(context, device) }.map(Self)
    }

    /// The backend that drives it.
    pub fn backend(&self) -> Backend {
        self.0.backend()
    }

    /// Its number within the backend.
    pub fn ordinal(&self) -> u32 {
        self.0.ordinal()
    }

    /// The raw `CUcontext` or `ze_context_handle_t`.
    pub fn context(&self) -> usize {
        self.0.context()
    }

    /// The raw `CUdevice` or `ze_device_handle_t`.
    pub fn handle(&self) -> usize {
        self.0.handle()
    }

    /// Equal in two processes exactly when they mean the same GPU.
    pub fn uuid(&self) -> Uuid {
        self.0.uuid()
    }

    /// Waits for the work queued in this context, as far as the backend can see it.
    pub fn synchronize(&self) -> Result<(), Fault> {
        self.0.synchronize()
    }

    /// Loads the kernels that speed up copies and make reductions, for every [`crate::Copies`].
    ///
    /// The first call in a context may wait for all its queued work, and later ones cost nothing.
    /// Where kernels cannot be had, the reason is logged and copies work without them.
    pub fn load_kernels(&self) {
        self.0.load_kernels();
    }

    /// Bytes of device memory that no process is using, if the backend can say.
    pub fn free_memory(&self) -> Option<usize> {
        self.0.free_memory()
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} device {}", self.backend(), self.ordinal())
    }
}

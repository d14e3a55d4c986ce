//! The GPU of a case.

use std::sync::{Arc, OnceLock};

use cudarc::driver::{CudaContext, CudaStream};
use rankwire::{Backend, Device, MemoryKind};
use ze_test_driver::Controls;

use crate::{Kind, TestBuffer};

/// Every backend. Level Zero and HIP run on their test drivers.
pub const BACKENDS: [Backend; 3] = [Backend::LevelZero, Backend::Cuda, Backend::Hip];

/// The switches and counters of a backend that runs on a test driver.
pub fn test_driver(backend: Backend) -> Option<&'static Controls> {
    match backend {
        Backend::LevelZero => Some(&ze_test_driver::CONTROLS),
        Backend::Hip => Some(&hip_test_runtime::CONTROLS),
        _ => None,
    }
}

/// One device of a backend.
pub struct Gpu {
    device: Device,
    stream: OnceLock<Arc<CudaStream>>,
}

impl Gpu {
    /// Opens a device. A case gets number 0.
    pub fn open(backend: Backend, ordinal: usize) -> Self {
        Self { device: Device::open(backend, ordinal).unwrap(), stream: OnceLock::new() }
    }

    /// The device, as users have it.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The backend.
    pub fn backend(&self) -> Backend {
        self.device.backend()
    }

    /// The backend's ordinary device memory.
    pub fn device_kind(&self) -> Kind {
        Kind::Gpu(self.backend().description().device_memory)
    }

    /// Both kinds of host memory, and every kind of the backend.
    pub fn kinds(&self) -> Vec<Kind> {
        let own = MemoryKind::ALL.iter().filter(|kind| kind.backend() == Some(self.backend()));
        let slice = (self.backend() == Backend::Cuda).then_some(Kind::CudaSlice);
        Kind::HOST.into_iter().chain(own.copied().map(Kind::Gpu)).chain(slice).collect()
    }

    /// Allocates `len` zeroed bytes.
    pub fn buffer(&self, kind: Kind, len: usize) -> TestBuffer {
        TestBuffer::new(Some(self), kind, len)
    }

    /// The `cudarc` stream of the [`Kind::CudaSlice`] buffers. Only for CUDA.
    pub fn cuda_stream(&self) -> &Arc<CudaStream> {
        let open = || CudaContext::new(self.device.ordinal()).unwrap().new_stream().unwrap();
        self.stream.get_or_init(open)
    }
}

//! The kinds of memory, and the backends they belong to.

use std::fmt;

/// A GPU programming interface.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Backend {
    /// NVIDIA's CUDA driver.
    Cuda,
    /// oneAPI Level Zero.
    LevelZero,
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Cuda => "CUDA",
            Self::LevelZero => "Level Zero",
        })
    }
}

/// How a range of memory was allocated.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[repr(u32)]
pub enum MemoryKind {
    /// Memory that no GPU driver knows.
    Host,
    /// From `cuMemAlloc` or `cudaMalloc`.
    CudaDevice,
    /// From `cuMemAllocManaged`.
    CudaManaged,
    /// Host memory from `cuMemHostAlloc`, or given to `cuMemHostRegister`.
    CudaPinned,
    /// Device memory from a stream-ordered pool, as `cuMemAllocAsync` gives.
    CudaPool,
    /// Memory mapped with `cuMemMap`.
    CudaVirtual,
    /// From `zeMemAllocDevice`.
    LevelZeroDevice,
    /// From `zeMemAllocHost` (USM host).
    LevelZeroHost,
    /// From `zeMemAllocShared` (USM shared).
    LevelZeroShared,
}

impl MemoryKind {
    /// Every kind. Later releases may add more.
    pub const ALL: &'static [Self] = &[
        Self::Host,
        Self::CudaDevice,
        Self::CudaManaged,
        Self::CudaPinned,
        Self::CudaPool,
        Self::CudaVirtual,
        Self::LevelZeroDevice,
        Self::LevelZeroHost,
        Self::LevelZeroShared,
    ];

    /// The backend that owns such memory; `None` for plain host memory.
    #[inline]
    pub const fn backend(self) -> Option<Backend> {
        match self {
            Self::Host => None,
            Self::CudaDevice
            | Self::CudaManaged
            | Self::CudaPinned
            | Self::CudaPool
            | Self::CudaVirtual => Some(Backend::Cuda),
            Self::LevelZeroDevice | Self::LevelZeroHost | Self::LevelZeroShared => {
                Some(Backend::LevelZero)
            }
        }
    }

    /// Whether such memory must be kept from a transport that knows only host memory.
    ///
    /// This is not "can the CPU read it?": managed, USM host and USM shared memory count as
    /// device, because their driver owns the pages and a network card may fail to register them.
    #[inline]
    pub const fn is_device(self) -> bool {
        match self {
            Self::Host | Self::CudaPinned => false,
            Self::CudaDevice | Self::CudaManaged | Self::CudaPool | Self::CudaVirtual => true,
            Self::LevelZeroDevice | Self::LevelZeroHost | Self::LevelZeroShared => true,
        }
    }
}

impl fmt::Display for MemoryKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Host => "host",
            Self::CudaDevice => "cuda-device",
            Self::CudaManaged => "cuda-managed",
            Self::CudaPinned => "cuda-pinned",
            Self::CudaPool => "cuda-pool",
            Self::CudaVirtual => "cuda-virtual",
            Self::LevelZeroDevice => "level-zero-device",
            Self::LevelZeroHost => "level-zero-host",
            Self::LevelZeroShared => "level-zero-shared",
        })
    }
}

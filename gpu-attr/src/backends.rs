//! The one list of backends, each with its module and its kinds of memory.

crate::kind::backends! {
    /// NVIDIA's CUDA driver.
    Cuda in cuda {
        /// From `cuMemAlloc` or `cudaMalloc`.
        CudaDevice = ("cuda-device", Device),
        /// From `cuMemAllocManaged`.
        CudaManaged = ("cuda-managed", Managed),
        /// Host memory from `cuMemHostAlloc`, or given to `cuMemHostRegister`.
        CudaPinned = ("cuda-pinned", Pinned),
        /// Device memory from a stream-ordered pool, as `cuMemAllocAsync` gives.
        CudaPool = ("cuda-pool", Device),
        /// Memory mapped with `cuMemMap`.
        CudaVirtual = ("cuda-virtual", Device),
    }
    /// oneAPI Level Zero.
    LevelZero in level_zero {
        /// From `zeMemAllocDevice`.
        LevelZeroDevice = ("level-zero-device", Device),
        /// From `zeMemAllocHost` (USM host).
        LevelZeroHost = ("level-zero-host", UsmHost),
        /// From `zeMemAllocShared` (USM shared).
        LevelZeroShared = ("level-zero-shared", Managed),
    }
    /// AMD's HIP runtime, which is part of ROCm.
    Hip in hip {
        /// From `hipMalloc`, `hipMallocAsync` or `hipMemMap`.
        HipDevice = ("hip-device", Device),
        /// From `hipMallocManaged`.
        HipManaged = ("hip-managed", Managed),
        /// Host memory from `hipHostMalloc`, or given to `hipHostRegister`.
        HipPinned = ("hip-pinned", Pinned),
    }
}

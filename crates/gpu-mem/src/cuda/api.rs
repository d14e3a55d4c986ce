//! The CUDA driver's functions, found in the library that cudarc loads.
//!
//! cudarc's own bindings change with its version feature and panic on a missing symbol. These
//! use plain integers for handles and statuses, and name each symbol's version.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::marker::PhantomData;
use std::ptr;
use std::sync::OnceLock;

use rankwire_core::Fault;

use crate::strided::Rect;

/// A `CUresult`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
#[repr(transparent)]
pub(super) struct Status(c_int);

impl Status {
    pub const SUCCESS: Self = Self(0);
    const OUT_OF_MEMORY: Self = Self(2);
    pub const DEINITIALIZED: Self = Self(4);
    pub const NOT_READY: Self = Self(600);
    pub const CAPTURE_UNSUPPORTED: Self = Self(900);
    pub const CONTEXT_DESTROYED: Self = Self(709);
    pub const ALREADY_REGISTERED: Self = Self(712);
    const NOT_SUPPORTED: Self = Self(801);

    #[inline]
    pub fn is_ok(self) -> bool {
        self == Self::SUCCESS
    }

    #[inline]
    pub fn into_result(self) -> Result<(), Self> {
        if self.is_ok() { Ok(()) } else { Err(self) }
    }

    /// `doing` completes "CUDA failed to".
    #[inline]
    pub fn check(self, doing: &str) -> Result<(), Fault> {
        if self.is_ok() { Ok(()) } else { Err(self.fault(doing)) }
    }

    /// Reads the answer of a stream or event query.
    #[inline]
    pub fn is_done(self) -> Result<bool, Fault> {
        match self {
            Self::NOT_READY => Ok(false),
            _ => self.check("finish queued work").map(|()| true),
        }
    }

    #[cold]
    pub fn fault(self, doing: &str) -> Fault {
        let cure = match self {
            Self::OUT_OF_MEMORY => "; free some memory or ask for less",
            Self(700 | 710 | 714..=719) => "; a kernel has faulted, so run under compute-sanitizer",
            _ => "",
        };
        Fault::Gpu(format!("CUDA failed to {doing}: {} ({}){cure}", self.name(), self.0))
    }

    fn name(self) -> &'static str {
        let mut name = ptr::null();
        if let Ok(api) = api() {
            // SAFETY: the driver writes a pointer to a static string, or null.
            let _ = unsafe { api.error_name(self, &mut name) };
        }
        // SAFETY: as above.
        let name = (!name.is_null()).then(|| unsafe { CStr::from_ptr(name) });
        name.and_then(|name| name.to_str().ok()).unwrap_or("an unknown error")
    }
}

/// A `CUipcMemHandle` or a `CUmemPoolPtrExportData`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Opaque(pub [u8; 64]);

/// A `CUmemLocation`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Location {
    kind: c_uint,
    id: c_int,
}

impl Location {
    fn device(device: c_int) -> Self {
        Self { kind: 1, id: device }
    }
}

/// A `CUmemAccessDesc`.
#[repr(C)]
pub(super) struct Access {
    location: Location,
    flags: c_uint,
}

impl Access {
    pub fn read_write(device: c_int) -> Self {
        Self { location: Location::device(device), flags: 3 }
    }
}

/// A `CUmemPoolProps`, or in its first 32 bytes a `CUmemAllocationProp`.
#[repr(C)]
pub(super) struct Properties {
    kind: c_uint,
    handle_types: c_uint,
    location: Location,
    rest: [u64; 9],
}

impl Properties {
    pub fn resident(device: c_int, handle_types: c_uint) -> Self {
        Self { kind: 1, handle_types, location: Location::device(device), rest: [0; 9] }
    }
}

/// One side of a `CUDA_MEMCPY2D`.
#[repr(C)]
pub(super) struct Plane {
    x: usize,
    y: usize,
    memory_type: c_uint,
    host: usize,
    device: usize,
    array: usize,
    pitch: usize,
}

impl Plane {
    pub fn host(address: usize, pitch: usize) -> Self {
        Self { x: 0, y: 0, memory_type: 1, host: address, device: 0, array: 0, pitch }
    }

    pub fn device(address: usize, pitch: usize) -> Self {
        Self { x: 0, y: 0, memory_type: 2, host: 0, device: address, array: 0, pitch }
    }

    /// Memory of any kind, which the driver looks up.
    pub fn unified(address: usize, pitch: usize) -> Self {
        Self { memory_type: 4, ..Self::device(address, pitch) }
    }
}

/// A `CUDA_MEMCPY2D`.
#[repr(C)]
pub(super) struct Copy2d {
    pub from: Plane,
    pub to: Plane,
    pub width: usize,
    pub height: usize,
}

/// A `CUmemcpyAttributes`.
#[repr(C)]
pub(super) struct BatchAttributes {
    source_order: c_uint,
    hints: [Location; 2],
    flags: c_uint,
}

impl BatchAttributes {
    /// Sources are read in stream order, and the driver is asked to keep off the compute engine.
    pub fn beside_compute() -> Self {
        Self { source_order: 1, hints: Default::default(), flags: 1 }
    }
}

/// A `CUmemcpy3DOperand` that is a pointer.
#[repr(C)]
struct Operand {
    kind: c_uint,
    address: usize,
    pitch: usize,
    layer_height: usize,
    hint: Location,
}

/// A `CUDA_MEMCPY3D_BATCH_OP`.
#[repr(C)]
pub(super) struct BatchedRect {
    from: Operand,
    to: Operand,
    extent: [usize; 3],
    source_order: c_uint,
    flags: c_uint,
}

impl From<Rect> for BatchedRect {
    fn from(Rect { to, from, to_pitch, from_pitch, width, height }: Rect) -> Self {
        let BatchAttributes { source_order, hints: [hint, _], flags } =
            BatchAttributes::beside_compute();
        let operand = |address, pitch| Operand { kind: 1, address, pitch, layer_height: 0, hint };
        let (to, from) = (operand(to, to_pitch), operand(from, from_pitch));
        Self { from, to, extent: [width, height, 1], source_order, flags }
    }
}

/// A `CUstreamBatchMemOpParams` for a 32-bit word.
#[repr(C)]
pub(super) struct WordOperation {
    kind: c_uint,
    address: usize,
    value: u64,
    rest: [u64; 3],
}

impl WordOperation {
    pub fn wait(address: usize, at_least: u32) -> Self {
        Self { kind: 1, address, value: at_least.into(), rest: [0; 3] }
    }

    pub fn write(address: usize, value: u32) -> Self {
        Self { kind: 2, ..Self::wait(address, value) }
    }
}

/// A `CUpointer_attribute`.
#[derive(Clone, Copy)]
pub(super) enum PointerAttribute {
    Context = 1,
    MemoryType = 2,
    Id = 7,
    Pool = 17,
}

pub(super) const EVENT_WITHOUT_TIMING: c_uint = 2;
pub(super) const PORTABLE_AND_MAPPED: c_uint = 3;
pub(super) const POSIX_DESCRIPTOR: c_uint = 1;

/// Declares the table. A function that the driver lacks answers `NOT_SUPPORTED`.
macro_rules! functions {
    ($($name:ident = $symbol:literal ($($argument:ident: $type:ty),*);)*) => {
        pub(super) struct Api {
            $(pub $name: Option<unsafe extern "C" fn($($type),*) -> Status>,)*
        }

        #[allow(clippy::too_many_arguments)]
        impl Api {
            fn load() -> Option<Self> {
                let library = gpu_attr::cuda::library()?;
                // SAFETY: each type below is the one in cuda.h, and the library is never unloaded.
                unsafe { Some(Self { $($name: library.get($symbol).ok().map(|found| *found),)* }) }
            }

            $(#[inline]
            pub unsafe fn $name(&self, $($argument: $type),*) -> Status {
                // SAFETY: the caller follows the driver's rules for this function.
                self.$name.map_or(Status::NOT_SUPPORTED, |call| unsafe { call($($argument),*) })
            })*
        }
    };
}

functions! {
    init = "cuInit"(flags: c_uint);
    error_name = "cuGetErrorName"(status: Status, name: *mut *const c_char);
    exchange_capture_mode = "cuThreadExchangeStreamCaptureMode"(mode: *mut c_uint);
    pointer_attributes = "cuPointerGetAttributes"(
        count: c_uint, which: *const c_uint, values: *const *mut c_void, address: usize);

    device_count = "cuDeviceGetCount"(count: *mut c_int);
    device_get = "cuDeviceGet"(device: *mut c_int, ordinal: c_int);
    device_name = "cuDeviceGetName"(name: *mut u8, len: c_int, device: c_int);
    device_uuid_v1 = "cuDeviceGetUuid"(uuid: *mut [u8; 16], device: c_int);
    device_uuid = "cuDeviceGetUuid_v2"(uuid: *mut [u8; 16], device: c_int);
    device_attribute = "cuDeviceGetAttribute"(value: *mut c_int, which: c_uint, device: c_int);

    primary_retain = "cuDevicePrimaryCtxRetain"(context: *mut usize, device: c_int);
    primary_release = "cuDevicePrimaryCtxRelease_v2"(device: c_int);
    primary_state = "cuDevicePrimaryCtxGetState"(
        device: c_int, flags: *mut c_uint, active: *mut c_int);
    context_current = "cuCtxGetCurrent"(context: *mut usize);
    context_push = "cuCtxPushCurrent_v2"(context: usize);
    context_pop = "cuCtxPopCurrent_v2"(context: *mut usize);
    context_device = "cuCtxGetDevice"(device: *mut c_int);
    context_synchronize = "cuCtxSynchronize"();
    context_record = "cuCtxRecordEvent"(context: usize, event: usize);
    priority_range = "cuCtxGetStreamPriorityRange"(least: *mut c_int, greatest: *mut c_int);

    stream_create = "cuStreamCreateWithPriority"(stream: *mut usize, flags: c_uint, priority: c_int);
    stream_destroy = "cuStreamDestroy_v2"(stream: usize);
    stream_context = "cuStreamGetCtx"(stream: usize, context: *mut usize);
    stream_query = "cuStreamQuery"(stream: usize);
    stream_synchronize = "cuStreamSynchronize"(stream: usize);
    stream_is_capturing = "cuStreamIsCapturing"(stream: usize, status: *mut c_uint);
    stream_write = "cuStreamWriteValue32_v2"(stream: usize, to: usize, value: u32, flags: c_uint);
    stream_words = "cuStreamBatchMemOp_v2"(
        stream: usize, count: c_uint, operations: *const WordOperation, flags: c_uint);
    event_create = "cuEventCreate"(event: *mut usize, flags: c_uint);
    event_destroy = "cuEventDestroy_v2"(event: usize);
    event_record = "cuEventRecord"(event: usize, stream: usize);
    event_query = "cuEventQuery"(event: usize);

    memory_info = "cuMemGetInfo_v2"(free: *mut usize, total: *mut usize);
    alloc = "cuMemAlloc_v2"(address: *mut usize, len: usize);
    alloc_managed = "cuMemAllocManaged"(address: *mut usize, len: usize, flags: c_uint);
    free = "cuMemFree_v2"(address: usize);
    alloc_host = "cuMemHostAlloc"(address: *mut usize, len: usize, flags: c_uint);
    free_host = "cuMemFreeHost"(address: usize);
    host_register = "cuMemHostRegister_v2"(address: usize, len: usize, flags: c_uint);
    host_unregister = "cuMemHostUnregister"(address: usize);
    host_device_pointer = "cuMemHostGetDevicePointer_v2"(
        device: *mut usize, host: usize, flags: c_uint);

    pool_create = "cuMemPoolCreate"(pool: *mut usize, properties: *const Properties);
    pool_make_current = "cuDeviceSetMemPool"(device: c_int, pool: usize);
    pool_destroy = "cuMemPoolDestroy"(pool: usize);
    pool_alloc = "cuMemAllocFromPoolAsync"(
        address: *mut usize, len: usize, pool: usize, stream: usize);
    pool_set_access = "cuMemPoolSetAccess"(pool: usize, access: *const Access, count: usize);
    pool_export = "cuMemPoolExportToShareableHandle"(
        fd: *mut c_int, pool: usize, handle_type: c_uint, flags: u64);
    pool_import = "cuMemPoolImportFromShareableHandle"(
        pool: *mut usize, fd: usize, handle_type: c_uint, flags: u64);
    pool_export_pointer = "cuMemPoolExportPointer"(data: *mut Opaque, address: usize);
    pool_import_pointer = "cuMemPoolImportPointer"(
        address: *mut usize, pool: usize, data: *mut Opaque);

    virtual_granularity = "cuMemGetAllocationGranularity"(
        granularity: *mut usize, properties: *const Properties, option: c_uint);
    virtual_reserve = "cuMemAddressReserve"(
        address: *mut usize, len: usize, align: usize, hint: usize, flags: u64);
    virtual_free = "cuMemAddressFree"(address: usize, len: usize);
    virtual_create = "cuMemCreate"(
        handle: *mut u64, len: usize, properties: *const Properties, flags: u64);
    virtual_retain = "cuMemRetainAllocationHandle"(handle: *mut u64, address: usize);
    virtual_export = "cuMemExportToShareableHandle"(
        fd: *mut c_int, handle: u64, handle_type: c_uint, flags: u64);
    virtual_import = "cuMemImportFromShareableHandle"(
        handle: *mut u64, fd: usize, handle_type: c_uint);
    virtual_release = "cuMemRelease"(handle: u64);
    virtual_map = "cuMemMap"(address: usize, len: usize, offset: usize, handle: u64, flags: u64);
    virtual_unmap = "cuMemUnmap"(address: usize, len: usize);
    virtual_set_access = "cuMemSetAccess"(
        address: usize, len: usize, access: *const Access, count: usize);

    ipc_export = "cuIpcGetMemHandle"(handle: *mut Opaque, address: usize);
    ipc_open = "cuIpcOpenMemHandle_v2"(address: *mut usize, handle: Opaque, flags: c_uint);
    ipc_close = "cuIpcCloseMemHandle"(address: usize);

    set_bytes = "cuMemsetD8Async"(address: usize, value: u8, len: usize, stream: usize);
    copy = "cuMemcpyAsync"(to: usize, from: usize, len: usize, stream: usize);
    copy_2d = "cuMemcpy2DAsync_v2"(copy: *const Copy2d, stream: usize);
    copy_batch_v1 = "cuMemcpyBatchAsync"(
        to: *const usize, from: *const usize, lens: *const usize, count: usize,
        attributes: *const BatchAttributes, starts: *const usize, attribute_count: usize,
        failed: *mut usize, stream: usize);
    copy_batch = "cuMemcpyBatchAsync_v2"(
        to: *const usize, from: *const usize, lens: *const usize, count: usize,
        attributes: *const BatchAttributes, starts: *const usize, attribute_count: usize,
        stream: usize);
    copy_rects_v1 = "cuMemcpy3DBatchAsync"(
        count: usize, rects: *mut BatchedRect, failed: *mut usize, flags: u64, stream: usize);
    copy_rects = "cuMemcpy3DBatchAsync_v2"(
        count: usize, rects: *mut BatchedRect, flags: u64, stream: usize);

    link_create = "cuLinkCreate_v2"(count: c_uint, options: usize, values: usize, state: *mut usize);
    link_add = "cuLinkAddData_v2"(
        state: usize, kind: c_uint, data: *mut u8, len: usize, name: *const c_char,
        count: c_uint, options: usize, values: usize);
    link_complete = "cuLinkComplete"(state: usize, image: *mut *const u8, len: *mut usize);
    link_destroy = "cuLinkDestroy"(state: usize);
    module_load = "cuModuleLoadData"(module: *mut usize, image: *const c_char);
    module_function = "cuModuleGetFunction"(function: *mut usize, module: usize, name: *const c_char);
    function_load = "cuFuncLoad"(function: usize);
    launch = "cuLaunchKernel"(
        function: usize, grid_x: c_uint, grid_y: c_uint, grid_z: c_uint,
        block_x: c_uint, block_y: c_uint, block_z: c_uint, shared_len: c_uint, stream: usize,
        parameters: *const *const c_void, extra: *const *const c_void);
}

impl Api {
    /// Asks about any address, with or without a current context. Unknown memory gives 0.
    #[inline]
    pub fn pointer(&self, which: PointerAttribute, address: usize) -> Result<u64, Status> {
        let mut value = 0u64;
        let output = (&raw mut value).cast();
        // SAFETY: each of these attributes fits the output, and the address is only looked up.
        let status = unsafe { self.pointer_attributes(1, &(which as c_uint), &output, address) };
        if status.is_ok() { Ok(value) } else { Err(status) }
    }
}

/// The driver's functions. Loading them does not start the driver.
pub(super) fn api() -> Result<&'static Api, Fault> {
    static API: OnceLock<Option<Api>> = OnceLock::new();
    API.get_or_init(Api::load).as_ref().ok_or_else(|| {
        Fault::Gpu("libcuda.so.1 was not found; install NVIDIA's driver to use CUDA".into())
    })
}

/// While this lives, a context is current on this thread, and our calls cannot spoil a stream
/// capture that some thread has begun.
pub(super) struct Current {
    api: &'static Api,
    pushed: bool,
    capture_mode: c_uint,
    on_this_thread: PhantomData<*const ()>,
}

impl Current {
    /// # Safety
    /// `context` has not been destroyed.
    #[inline]
    pub unsafe fn enter(api: &'static Api, context: usize) -> Result<Self, Fault> {
        const RELAXED: c_uint = 2;
        let (mut before, mut capture_mode) = (0, RELAXED);
        // SAFETY: the context is live and the outputs are ours. `drop` undoes both changes.
        unsafe {
            api.context_current(&mut before).check("find the current context")?;
            if before != context {
                api.context_push(context).check("make a context current")?;
            }
            let _ = api.exchange_capture_mode(&mut capture_mode);
        }
        Ok(Self { api, pushed: before != context, capture_mode, on_this_thread: PhantomData })
    }

    /// Whether the thread was working in this context already.
    pub fn was_current(&self) -> bool {
        !self.pushed
    }
}

impl Drop for Current {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: this undoes `enter`, on the same thread.
        unsafe {
            let _ = self.api.exchange_capture_mode(&mut self.capture_mode);
            if self.pushed {
                let _ = self.api.context_pop(&mut 0);
            }
        }
    }
}

// The sizes in cuda.h, the same from CUDA 11.2 to 13.
const _: () = {
    assert!(size_of::<Copy2d>() == 128 && size_of::<Properties>() == 88);
    assert!(size_of::<Access>() == 12 && size_of::<BatchAttributes>() == 24);
    assert!(size_of::<BatchedRect>() == 112 && size_of::<WordOperation>() == 48);
};

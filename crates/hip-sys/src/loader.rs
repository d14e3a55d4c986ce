//! Finds the HIP runtime and its functions at run time.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::sync::OnceLock;

use libloading::os::unix::{Library, RTLD_LAZY, RTLD_LOCAL};

use crate::Status;

/// Newest first. ROCm's own packages do not always put their folder on the loader's path.
const FILES: [&str; 5] = [
    "libamdhip64.so.7",
    "libamdhip64.so.6",
    "libamdhip64.so.5",
    "libamdhip64.so",
    "/opt/rocm/lib/libamdhip64.so",
];

/// `hipIpcMemHandle_t`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct IpcHandle(pub [u8; 64]);

/// ROCr's `hsa_system_get_info`.
type GetSystemInfo = unsafe extern "C" fn(c_uint, *mut u16) -> c_uint;

macro_rules! functions {
    ($($name:ident($($argument:ident: $type:ty),*);)*) => {
        /// The runtime's functions, under their C names. Each starts the runtime.
        #[allow(missing_docs, non_snake_case)]
        pub struct Runtime {
            $(pub $name: unsafe extern "C" fn($($argument: $type),*) -> Status,)*
            get_system_info: Option<GetSystemInfo>,
            pub(crate) library: Library,
        }

        impl Runtime {
            fn resolve(library: Library) -> Result<Self, String> {
                // SAFETY: each type is that of the headers, and `Self` keeps the library loaded.
                unsafe {
                    Ok(Self {
                        $($name: *library.get(stringify!($name)).map_err(|_| {
                            format!("libamdhip64 lacks {}; install a newer ROCm", stringify!($name))
                        })?,)*
                        get_system_info: library.get("hsa_system_get_info").ok().map(|f| *f),
                        library,
                    })
                }
            }
        }
    };
}

functions! {
    hipGetLastError();
    hipGetDeviceCount(count: *mut c_int);
    hipGetDevice(device: *mut c_int);
    hipSetDevice(device: c_int);
    hipDeviceGetName(name: *mut u8, len: c_int, device: c_int);
    hipDeviceGetUuid(uuid: *mut [u8; 16], device: c_int);
    hipDeviceGetPCIBusId(id: *mut u8, len: c_int, device: c_int);
    hipDeviceGetStreamPriorityRange(least: *mut c_int, greatest: *mut c_int);
    hipDeviceSynchronize();
    hipThreadExchangeStreamCaptureMode(mode: *mut c_uint);

    hipDrvPointerGetAttributes(
        count: c_uint, which: *const c_uint, values: *const *mut c_void, address: usize);
    hipMemGetAddressRange(base: *mut usize, size: *mut usize, address: usize);
    hipMemGetInfo(free: *mut usize, total: *mut usize);
    hipMalloc(address: *mut usize, len: usize);
    hipMallocManaged(address: *mut usize, len: usize, flags: c_uint);
    hipHostMalloc(address: *mut usize, len: usize, flags: c_uint);
    hipFree(address: usize);
    hipHostFree(address: usize);
    hipHostRegister(address: usize, len: usize, flags: c_uint);
    hipHostUnregister(address: usize);
    hipHostGetDevicePointer(on_device: *mut usize, address: usize, flags: c_uint);
    hipIpcGetMemHandle(handle: *mut IpcHandle, address: usize);
    hipIpcOpenMemHandle(address: *mut usize, handle: IpcHandle, flags: c_uint);
    hipIpcCloseMemHandle(address: usize);

    hipStreamCreateWithPriority(stream: *mut usize, flags: c_uint, priority: c_int);
    hipStreamDestroy(stream: usize);
    hipStreamSynchronize(stream: usize);
    hipStreamIsCapturing(stream: usize, status: *mut c_uint);
    hipStreamWriteValue32(stream: usize, word: usize, value: u32, flags: c_uint);
    hipStreamWaitValue32(stream: usize, word: usize, value: u32, flags: c_uint, mask: u32);
    hipMemcpyAsync(to: usize, from: usize, len: usize, kind: c_uint, stream: usize);
    hipMemcpy2DAsync(
        to: usize, to_pitch: usize, from: usize, from_pitch: usize, width: usize, height: usize,
        kind: c_uint, stream: usize);
    hipMemsetAsync(to: usize, byte: c_int, len: usize, stream: usize);
    hipEventCreateWithFlags(event: *mut usize, flags: c_uint);
    hipEventDestroy(event: usize);
    hipEventRecord(event: usize, stream: usize);
    hipEventQuery(event: usize);

    hipModuleLoadData(module: *mut usize, code: *const u8);
    hipModuleGetFunction(function: *mut usize, module: usize, name: *const c_char);
    hipModuleLaunchKernel(
        function: usize, grid_x: c_uint, grid_y: c_uint, grid_z: c_uint, block_x: c_uint,
        block_y: c_uint, block_z: c_uint, shared_bytes: c_uint, stream: usize,
        arguments: *const *mut c_void, extra: *const *mut c_void);
}

impl Runtime {
    /// Whether the process may have HIP memory. It never starts the runtime.
    ///
    /// HIP cannot be asked this, but the ROCr runtime under it can.
    pub fn has_started(&self) -> bool {
        const VERSION_MAJOR: c_uint = 0;
        // SAFETY: that attribute has 16 bits. ROCr refuses the call unless it is running.
        self.get_system_info.is_none_or(|get| unsafe { get(VERSION_MAJOR, &mut 0) } == 0)
    }
}

static RUNTIME: OnceLock<Result<Runtime, String>> = OnceLock::new();

fn open(flags: c_int) -> Option<Result<&'static Runtime, &'static str>> {
    // SAFETY: the runtime's initialisers ask nothing of the caller, and start nothing.
    let open = |file| unsafe { Library::open(Some(file), RTLD_LAZY | flags) }.ok();
    let runtime = match RUNTIME.get() {
        Some(runtime) => runtime,
        None => {
            let library = FILES.into_iter().find_map(open)?;
            RUNTIME.get_or_init(|| Runtime::resolve(library))
        }
    };
    Some(runtime.as_ref().map_err(String::as_str))
}

/// The application's own runtime if it has loaded one, since two would not know each other's
/// memory; else the system's. It is not started. The error says what to install.
pub fn load() -> Result<&'static Runtime, &'static str> {
    open(libc::RTLD_NOLOAD).or_else(|| open(RTLD_LOCAL)).unwrap_or(Err(
        "libamdhip64 cannot be loaded; install ROCm, or add its lib folder to LD_LIBRARY_PATH",
    ))
}

/// The runtime, if something in this process has loaded it already.
pub fn already_loaded() -> Option<&'static Runtime> {
    open(libc::RTLD_NOLOAD)?.ok()
}

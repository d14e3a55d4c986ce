//! Finds the Level Zero loader and its functions at run time.

use std::sync::OnceLock;

use libloading::os::unix::{Library, RTLD_LAZY, RTLD_LOCAL};

use crate::bindings::*;

const FILE: &str = "libze_loader.so.1";

/// Names the function pointer inside one of the generated `Option` types.
pub trait Nullable {
    /// The pointer that is never null.
    type Function;
}

impl<F> Nullable for Option<F> {
    type Function = F;
}

/// Newer than the headers that the bindings are made from.
pub type PutIpcHandle =
    unsafe extern "C" fn(ze_context_handle_t, ze_ipc_mem_handle_t) -> ze_result_t;

macro_rules! functions {
    ($($name:ident: $pointer:ty,)*) => {
        /// The loader's functions, under their C names.
        #[allow(missing_docs, non_snake_case)]
        pub struct Loader {
            $(pub $name: <$pointer as Nullable>::Function,)*
            /// Missing from loaders older than API 1.6.
            pub zeMemPutIpcHandle: Option<PutIpcHandle>,
            pub(crate) library: Library,
        }

        impl Loader {
            fn resolve(library: Library) -> Result<Self, String> {
                // SAFETY: each type is the headers' own for that name, and `Self` keeps the
                // library loaded.
                unsafe {
                    Ok(Self {
                        $($name: *library.get(stringify!($name)).map_err(|_| {
                            format!("{FILE} lacks {}; install a newer one", stringify!($name))
                        })?,)*
                        zeMemPutIpcHandle: library.get("zeMemPutIpcHandle").ok().map(|f| *f),
                        library,
                    })
                }
            }
        }
    };
}

functions! {
    zeInit: ze_pfnInit_t,
    zeDriverGet: ze_pfnDriverGet_t,
    zeDeviceGet: ze_pfnDeviceGet_t,
    zeDeviceGetSubDevices: ze_pfnDeviceGetSubDevices_t,
    zeDeviceGetProperties: ze_pfnDeviceGetProperties_t,
    zeDeviceGetCommandQueueGroupProperties: ze_pfnDeviceGetCommandQueueGroupProperties_t,
    zeDeviceCanAccessPeer: ze_pfnDeviceCanAccessPeer_t,
    zeContextCreate: ze_pfnContextCreate_t,
    zeContextDestroy: ze_pfnContextDestroy_t,
    zeCommandQueueCreate: ze_pfnCommandQueueCreate_t,
    zeCommandQueueDestroy: ze_pfnCommandQueueDestroy_t,
    zeCommandQueueExecuteCommandLists: ze_pfnCommandQueueExecuteCommandLists_t,
    zeCommandQueueSynchronize: ze_pfnCommandQueueSynchronize_t,
    zeCommandListCreate: ze_pfnCommandListCreate_t,
    zeCommandListCreateImmediate: ze_pfnCommandListCreateImmediate_t,
    zeCommandListDestroy: ze_pfnCommandListDestroy_t,
    zeCommandListClose: ze_pfnCommandListClose_t,
    zeCommandListReset: ze_pfnCommandListReset_t,
    zeCommandListAppendBarrier: ze_pfnCommandListAppendBarrier_t,
    zeCommandListAppendMemoryCopy: ze_pfnCommandListAppendMemoryCopy_t,
    zeCommandListAppendMemoryCopyRegion: ze_pfnCommandListAppendMemoryCopyRegion_t,
    zeCommandListAppendMemoryFill: ze_pfnCommandListAppendMemoryFill_t,
    zeCommandListAppendSignalEvent: ze_pfnCommandListAppendSignalEvent_t,
    zeCommandListAppendWaitOnEvents: ze_pfnCommandListAppendWaitOnEvents_t,
    zeFenceCreate: ze_pfnFenceCreate_t,
    zeFenceDestroy: ze_pfnFenceDestroy_t,
    zeFenceHostSynchronize: ze_pfnFenceHostSynchronize_t,
    zeFenceQueryStatus: ze_pfnFenceQueryStatus_t,
    zeFenceReset: ze_pfnFenceReset_t,
    zeEventPoolCreate: ze_pfnEventPoolCreate_t,
    zeEventPoolDestroy: ze_pfnEventPoolDestroy_t,
    zeEventCreate: ze_pfnEventCreate_t,
    zeEventDestroy: ze_pfnEventDestroy_t,
    zeEventHostSignal: ze_pfnEventHostSignal_t,
    zeEventHostSynchronize: ze_pfnEventHostSynchronize_t,
    zeEventQueryStatus: ze_pfnEventQueryStatus_t,
    zeEventHostReset: ze_pfnEventHostReset_t,
    zeMemAllocShared: ze_pfnMemAllocShared_t,
    zeMemAllocDevice: ze_pfnMemAllocDevice_t,
    zeMemAllocHost: ze_pfnMemAllocHost_t,
    zeMemFree: ze_pfnMemFree_t,
    zeMemGetAllocProperties: ze_pfnMemGetAllocProperties_t,
    zeMemGetAddressRange: ze_pfnMemGetAddressRange_t,
    zeMemGetIpcHandle: ze_pfnMemGetIpcHandle_t,
    zeMemOpenIpcHandle: ze_pfnMemOpenIpcHandle_t,
    zeMemCloseIpcHandle: ze_pfnMemCloseIpcHandle_t,
}

impl Loader {
    /// Whether Level Zero has been initialised and has a driver. It never initialises it.
    pub fn is_running(&self) -> bool {
        let mut drivers = 0;
        // SAFETY: with no driver unloaded under it, the loader at worst returns an error.
        let mut ask = || unsafe { (self.zeDriverGet)(&mut drivers, std::ptr::null_mut()) };
        self.is_safe_to_ask() && ask() == ZE_RESULT_SUCCESS && drivers > 0
    }

    /// When `zeInit` fails, older loaders unload the driver but keep its function pointers, and
    /// any later call crashes. Only their table getters notice that no driver is left.
    fn is_safe_to_ask(&self) -> bool {
        type GetTable = unsafe extern "C" fn(ze_api_version_t, *mut [usize; 64]) -> ze_result_t;
        static GETTER: OnceLock<Option<GetTable>> = OnceLock::new();
        // SAFETY: this is the getter's type, and its table is far smaller than the room given.
        unsafe {
            let getter = GETTER.get_or_init(|| {
                let is_old = self.library.get::<*const ()>("zeInitDrivers").is_err();
                self.library.get("zeGetSamplerProcAddrTable").ok().filter(|_| is_old).map(|f| *f)
            });
            getter.is_none_or(|get| {
                get(ZE_API_VERSION_1_0, &mut [0; 64]) != ZE_RESULT_ERROR_UNINITIALIZED
            })
        }
    }
}

/// Loads the library, once, without calling `zeInit`. The error says what to install.
pub fn load() -> Result<&'static Loader, &'static str> {
    static LOADER: OnceLock<Result<Loader, String>> = OnceLock::new();
    let loader = LOADER.get_or_init(|| {
        // SAFETY: the loader's initialisers ask nothing of the caller.
        let library = unsafe { Library::open(Some(FILE), RTLD_LAZY | RTLD_LOCAL) };
        Loader::resolve(library.map_err(|error| {
            let cause = std::error::Error::source(&error).unwrap_or(&error);
            format!("{cause}; install the Level Zero loader (libze1 on Debian)")
        })?)
    });
    loader.as_ref().map_err(String::as_str)
}

/// The loader, if something in this process has loaded it already.
pub fn already_loaded() -> Option<&'static Loader> {
    // SAFETY: with `RTLD_NOLOAD` no initialiser runs.
    let _held = unsafe { Library::open(Some(FILE), RTLD_LAZY | libc::RTLD_NOLOAD) }.ok()?;
    load().ok()
}

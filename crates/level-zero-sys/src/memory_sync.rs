//! Intel's extensions by which a command list waits for a word of memory, and writes one.

use std::ffi::{CStr, c_char, c_void};
use std::ptr::null_mut;

use crate::Loader;
use crate::bindings::*;

/// `zex_wait_on_mem_desc_t`.
#[allow(missing_docs)]
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(C)]
pub struct WaitDescription {
    pub action: u32,
    pub scope: u32,
}

/// The scope of a wait or a write that the CPU and other devices take part in.
pub const HOST_SCOPE: u32 = 4;

impl WaitDescription {
    /// Waits until the word is at least a value.
    pub const AT_LEAST: Self = Self { action: 8, scope: HOST_SCOPE };
}

type List = ze_command_list_handle_t;
type Driver = ze_driver_handle_t;

/// One driver's `zex` functions. They bypass the loader, so they take the driver's own handles.
#[derive(Clone, Copy)]
pub struct MemorySync {
    /// The driver's own handle.
    pub driver: usize,
    /// `zexCommandListAppendWaitOnMemory`, which reads 32 bits.
    pub wait: unsafe extern "C" fn(List, &WaitDescription, usize, u32, usize) -> ze_result_t,
    /// `zexCommandListAppendWriteToMemory`, which takes a scope and writes 64 bits.
    pub write: unsafe extern "C" fn(List, &u32, usize, u64) -> ze_result_t,
    /// `zexDriverImportExternalPointer`. Without it a wait may look at a copy of a host word.
    pub import: unsafe extern "C" fn(Driver, usize, usize) -> ze_result_t,
    /// `zexDriverReleaseImportedPointer`.
    pub release: unsafe extern "C" fn(Driver, usize) -> ze_result_t,
}

impl Loader {
    /// `None` if the driver lacks any of the functions.
    ///
    /// # Safety
    /// The loader has listed the driver.
    pub unsafe fn memory_sync(&self, driver: Driver) -> Option<MemorySync> {
        type Find = unsafe extern "C" fn(Driver, *const c_char, &mut usize) -> ze_result_t;
        const DRIVER: u32 = 0;
        // SAFETY: each type is the one that the headers give that name.
        unsafe {
            let find = self.library.get::<Find>("zeDriverGetExtensionFunctionAddress").ok()?;
            unsafe fn named<F>(find: Find, driver: Driver, name: &CStr) -> Option<F> {
                let mut address = 0;
                // SAFETY: `F` is that function's type.
                unsafe {
                    let code = find(driver, name.as_ptr(), &mut address);
                    (code == ZE_RESULT_SUCCESS && address != 0)
                        .then(|| std::mem::transmute_copy(&address))
                }
            }
            Some(MemorySync {
                driver: self.translate(DRIVER, driver.cast())?.expose_provenance(),
                wait: named(*find, driver, c"zexCommandListAppendWaitOnMemory")?,
                write: named(*find, driver, c"zexCommandListAppendWriteToMemory")?,
                import: named(*find, driver, c"zexDriverImportExternalPointer")?,
                release: named(*find, driver, c"zexDriverReleaseImportedPointer")?,
            })
        }
    }

    /// The driver's own handle of a command list.
    ///
    /// # Safety
    /// The list is live.
    pub unsafe fn drivers_list(&self, list: List) -> Option<List> {
        const COMMAND_LIST: u32 = 4;
        // SAFETY: passed on.
        unsafe { self.translate(COMMAND_LIST, list.cast()) }.map(|own| own.cast())
    }

    /// With several drivers, the loader wraps their handles.
    unsafe fn translate(&self, kind: u32, handle: *mut c_void) -> Option<*mut c_void> {
        type Translate = unsafe extern "C" fn(u32, *mut c_void, &mut *mut c_void) -> ze_result_t;
        let mut own = null_mut();
        // SAFETY: this is the function's type, and the caller vouches for the handle.
        unsafe {
            let translate = self.library.get::<Translate>("zelLoaderTranslateHandle").ok()?;
            (translate(kind, handle, &mut own) == ZE_RESULT_SUCCESS).then_some(own)
        }
    }
}

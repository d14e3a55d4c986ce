//! Finds the HIP runtime that the application uses, without loading or starting one.
//!
//! Frameworks bring their own copy, and may load it after the first message. To start it early
//! would also fix `HIP_VISIBLE_DEVICES` before the application has set it.

use std::ffi::{c_int, c_void};
use std::path::Path;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};

use hip_sys::{Runtime, hipSuccess};

use crate::{Backend, Error};

static FOUND: OnceLock<&'static Runtime> = OnceLock::new();

/// Whether HIP is in the process, or may come since the kernel drives an AMD GPU.
pub(crate) fn discover() -> bool {
    loaded().is_some() || Path::new("/dev/kfd").exists()
}

/// Makes queries look out for the runtime, as they do on a machine with an AMD GPU.
pub fn watch() {
    crate::query::include(Backend::Hip);
}

/// Loads the runtime if the application has not, and makes its memory known.
pub fn load() -> Result<&'static Runtime, Error> {
    let unavailable =
        |reason: &str| Error::Unavailable { backend: Backend::Hip, reason: reason.into() };
    hip_sys::load().map_err(unavailable).inspect(|_| watch())
}

/// The runtime, once it can have memory.
#[inline]
pub(super) fn running() -> Option<&'static Runtime> {
    static HAS_DEVICES: OnceLock<bool> = OnceLock::new();
    let has_devices = |hip: &Runtime| {
        let mut count = 0;
        // SAFETY: the output is ours.
        unsafe { (hip.hipGetDeviceCount)(&mut count) == hipSuccess && count > 0 }
    };
    loaded().filter(|hip| hip.has_started() && *HAS_DEVICES.get_or_init(|| has_devices(hip)))
}

#[inline]
fn loaded() -> Option<&'static Runtime> {
    FOUND.get().copied().or_else(look_among_new_libraries)
}

fn look_among_new_libraries() -> Option<&'static Runtime> {
    static SEARCHED_AT: AtomicU64 = AtomicU64::new(0);
    let loads = libraries_loaded();
    if SEARCHED_AT.load(Ordering::Relaxed) == loads {
        return None;
    }
    let Some(hip) = hip_sys::already_loaded() else {
        SEARCHED_AT.store(loads, Ordering::Relaxed);
        return None;
    };
    Some(FOUND.get_or_init(|| hip))
}

/// How many libraries the process has ever loaded.
fn libraries_loaded() -> u64 {
    unsafe extern "C" fn first(info: *mut libc::dl_phdr_info, _: usize, out: *mut c_void) -> c_int {
        // SAFETY: the C library describes one object, and `out` is the count below.
        unsafe { out.cast::<u64>().write((*info).dlpi_adds) };
        1
    }
    let mut count = 0_u64;
    // SAFETY: `first` writes only the count.
    unsafe { libc::dl_iterate_phdr(Some(first), (&raw mut count).cast()) };
    count
}

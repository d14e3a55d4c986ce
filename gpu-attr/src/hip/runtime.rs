//! Finds the HIP runtime that the application uses, without loading or starting one.
//!
//! Frameworks bring their own copy, and may load it after the first message. To start it early
//! would also fix `HIP_VISIBLE_DEVICES` before the application has set it.

use std::sync::OnceLock;

use hip_sys::{Runtime, hipSuccess};

use crate::awaited::{Awaited, has_gpu};
use crate::{Backend, Error};

pub(crate) fn is_possible() -> bool {
    loaded().is_some() || has_gpu(&["/dev/kfd"])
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
    static RUNTIME: Awaited<&Runtime> = Awaited::new();
    RUNTIME.get(hip_sys::already_loaded).copied()
}

//! Starts Level Zero and numbers its devices.

use std::ptr::null_mut;
use std::sync::OnceLock;

use level_zero_sys::*;

use super::{check, unavailable};
use crate::Error;

/// The running Level Zero library.
pub struct Platform {
    /// Its functions.
    pub ze: &'static Loader,
    /// The root devices of all drivers that are GPUs, by ordinal. Never empty.
    pub devices: Vec<Device>,
    was_running: bool,
}

/// A root device.
pub struct Device {
    /// The driver that serves it.
    pub driver: ze_driver_handle_t,
    /// The device itself.
    pub handle: ze_device_handle_t,
    sub_devices: Vec<ze_device_handle_t>,
}

// SAFETY: driver and device handles live as long as the process, and any thread may use them.
unsafe impl Send for Device {}
// SAFETY: as for `Send`.
unsafe impl Sync for Device {}

impl Platform {
    /// The ordinal of a device, or of the root that a sub-device is part of.
    pub fn ordinal(&self, handle: ze_device_handle_t) -> Option<u32> {
        let is_it =
            |device: &Device| device.handle == handle || device.sub_devices.contains(&handle);
        self.devices.iter().position(is_it).map(|ordinal| ordinal as u32)
    }
}

static PLATFORM: OnceLock<Result<Platform, Error>> = OnceLock::new();

/// Initialises Level Zero, once. It makes no context.
pub fn platform() -> Result<&'static Platform, Error> {
    PLATFORM.get_or_init(start).as_ref().map_err(Clone::clone)
}

/// The platform, if somebody else initialised Level Zero.
pub(super) fn started_by_application(ze: &Loader) -> Option<&'static Platform> {
    if PLATFORM.get().is_none() && !ze.is_running() {
        return None;
    }
    platform().ok().filter(|platform| platform.was_running)
}

fn start() -> Result<Platform, Error> {
    let ze = load().map_err(unavailable)?;
    let was_running = ze.is_running();
    // The first call's flags hold for the whole process, and the application may want an NPU.
    // SAFETY: `zeInit` may be called at any time, from any thread.
    let code = unsafe { (ze.zeInit)(0) };
    if code != ZE_RESULT_SUCCESS {
        return Err(unavailable(format!(
            "zeInit found no working driver (code {code:#x}); install the GPU's Level Zero driver"
        )));
    }
    let mut devices = Vec::new();
    // SAFETY: `list` passes a count and room for that many, and the handles are the loader's.
    unsafe {
        for driver in list("zeDriverGet", |n, out| (ze.zeDriverGet)(n, out))? {
            for handle in list("zeDeviceGet", |n, out| (ze.zeDeviceGet)(driver, n, out))? {
                if !is_gpu(ze, handle) {
                    continue;
                }
                let sub_devices = list("zeDeviceGetSubDevices", |n, out| {
                    (ze.zeDeviceGetSubDevices)(handle, n, out)
                });
                devices.push(Device {
                    driver,
                    handle,
                    sub_devices: sub_devices.unwrap_or_default(),
                });
            }
        }
    }
    if devices.is_empty() {
        return Err(unavailable("its drivers have no GPU; check ZE_AFFINITY_MASK"));
    }
    Ok(Platform { ze, devices, was_running })
}

/// # Safety
/// The loader listed the device.
unsafe fn is_gpu(ze: &Loader, device: ze_device_handle_t) -> bool {
    let mut found =
        ze_device_properties_t { stype: ZE_STRUCTURE_TYPE_DEVICE_PROPERTIES, ..Default::default() };
    // SAFETY: the caller vouches for the device, and the output is ours.
    let code = unsafe { (ze.zeDeviceGetProperties)(device, &mut found) };
    code == ZE_RESULT_SUCCESS && found.type_ == ZE_DEVICE_TYPE_GPU
}

/// Calls `get` for the count, then for the handles.
fn list<T>(
    call: &'static str,
    get: impl Fn(*mut u32, *mut *mut T) -> ze_result_t,
) -> Result<Vec<*mut T>, Error> {
    let mut count = 0;
    check(call, get(&mut count, null_mut()))?;
    let mut handles = vec![null_mut(); count as usize];
    if count > 0 {
        check(call, get(&mut count, handles.as_mut_ptr()))?;
    }
    handles.truncate(count as usize);
    Ok(handles)
}

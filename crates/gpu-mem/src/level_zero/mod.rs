//! The Level Zero backend.

mod batch;
mod direct;
mod gpu;
mod lane;
mod memory;
pub(crate) mod stream;

use std::collections::BTreeMap;
use std::ptr::{null_mut, with_exposed_provenance_mut};
use std::sync::{Arc, Mutex, PoisonError};

use gpu_attr::Attributes;
use gpu_attr::level_zero::{Registration, owner, platform, register};
use level_zero_sys::*;
use rankwire_core::Fault;

use self::gpu::{ZeGpu, properties};
use crate::Device;
use crate::backend::{Driver, Gpu};
use crate::stream::Commands;

/// The backend's entry points.
pub(crate) struct LevelZero;

impl Driver for LevelZero {
    fn names(&self) -> Vec<String> {
        let Ok(platform) = platform() else { return Vec::new() };
        let name = |device| {
            let name = properties(platform.ze, device).unwrap_or_default().name;
            let bytes = name.iter().map(|&byte| byte as u8).take_while(|&byte| byte != 0);
            String::from_utf8_lossy(&bytes.collect::<Vec<_>>()).into_owned()
        };
        platform.devices.iter().map(|device| name(device.handle)).collect()
    }

    fn open(&self, ordinal: u32) -> Result<Arc<dyn Gpu>, Fault> {
        /// One context per driver, kept for the life of the process.
        static DEFAULTS: Mutex<BTreeMap<usize, Registration>> = Mutex::new(BTreeMap::new());
        let platform = platform().map_err(fault)?;
        let device = platform.devices.get(ordinal as usize).ok_or_else(|| {
            let count = platform.devices.len();
            fault(format!("there is no Level Zero device {ordinal}; pick one below {count}"))
        })?;
        let mut defaults = DEFAULTS.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(default) = defaults.get(&device.driver.addr()) {
            return ZeGpu::open(default.context(), device.handle, None);
        }
        let wanted =
            ze_context_desc_t { stype: ZE_STRUCTURE_TYPE_CONTEXT_DESC, ..Default::default() };
        let mut context = null_mut();
        // SAFETY: the handles are the loader's, and the context is never destroyed.
        let default = unsafe {
            let code = (platform.ze.zeContextCreate)(device.driver, &wanted, &mut context);
            check("zeContextCreate", code)?;
            register(context.cast(), device.handle.cast()).map_err(fault)?
        };
        let default = defaults.entry(device.driver.addr()).or_insert(default);
        ZeGpu::open(default.context(), device.handle, None)
    }

    fn owner(&self, memory: &Attributes) -> Result<Arc<dyn Gpu>, Fault> {
        let owner = owner(memory).map_err(fault)?.ok_or_else(unregistered)?;
        ZeGpu::open(&owner.context, owner.device, None)
    }

    fn new_stream(&self, device: &Device) -> Result<Box<dyn Commands>, Fault> {
        Ok(Box::new(stream::ZeStream::new(device)?))
    }
}

/// # Safety
/// As for [`crate::Device::from_level_zero`].
pub(crate) unsafe fn adopt(context: usize, device: usize) -> Result<Arc<dyn Gpu>, Fault> {
    let device = with_exposed_provenance_mut(device);
    // SAFETY: the caller keeps the context alive for as long as the GPU, which holds the guard.
    let registration = unsafe { register(with_exposed_provenance_mut(context), device) };
    let registration = registration.map_err(fault)?;
    ZeGpu::open(&registration.context().clone(), device.cast(), Some(registration))
}

fn fault(cause: impl ToString) -> Fault {
    Fault::Gpu(cause.to_string())
}

fn unregistered() -> Fault {
    fault("the Level Zero context is no longer registered; keep its guard while its memory is used")
}

fn check(call: &str, code: ze_result_t) -> Result<(), Fault> {
    let cause = match code {
        ZE_RESULT_SUCCESS => return Ok(()),
        ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY => "out of device memory; free some or ask for less",
        ZE_RESULT_ERROR_OUT_OF_HOST_MEMORY => "out of host memory; free some or ask for less",
        ZE_RESULT_ERROR_UNSUPPORTED_SIZE => "the device does not support that size; ask for less",
        ZE_RESULT_ERROR_UNSUPPORTED_FEATURE => "the driver does not support it",
        ZE_RESULT_ERROR_DEVICE_LOST => "the device hung or was reset; see the kernel's log",
        _ => "check that the memory and its context are alive",
    };
    Err(fault(format!("Level Zero call {call} failed with code {code:#x}: {cause}")))
}

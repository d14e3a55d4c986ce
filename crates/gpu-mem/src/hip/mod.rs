//! The HIP backend, for AMD's GPUs.

mod blocks;
mod gpu;
mod kernel;
mod lane;
mod memory;
mod pins;
mod queue;
pub(crate) mod stream;

use std::ffi::{CStr, c_int};
use std::sync::{Arc, Once};

use gpu_attr::Attributes;
use hip_sys::*;
use rankwire_core::Fault;

use self::gpu::HipGpu;
use crate::Device;
use crate::backend::{Driver, Gpu};
use crate::stream::Commands;

/// The backend's entry points.
pub(crate) struct Hip;

/// Starts the runtime, and counts its devices.
fn start() -> Result<(&'static Runtime, c_int), Fault> {
    static STARTED: Once = Once::new();
    let hip = gpu_attr::hip::load().map_err(|error| Fault::Gpu(error.to_string()))?;
    let mut count = 0;
    // SAFETY: the output is ours.
    check(hip, "count devices", unsafe { (hip.hipGetDeviceCount)(&mut count) })?;
    STARTED.call_once(crate::exit::precede_drivers);
    Ok((hip, count))
}

impl Driver for Hip {
    fn names(&self) -> Vec<String> {
        let Ok((hip, count)) = start() else { return Vec::new() };
        let name = |ordinal| {
            let mut name = [0; 256];
            // SAFETY: the output is ours, and its last byte stays 0. A failure leaves no name.
            unsafe { (hip.hipDeviceGetName)(name.as_mut_ptr(), 255, ordinal) };
            CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned()
        };
        (0..count).map(name).collect()
    }

    fn open(&self, ordinal: u32) -> Result<Arc<dyn Gpu>, Fault> {
        Ok(HipGpu::open(ordinal)?)
    }

    fn owner(&self, memory: &Attributes) -> Result<Arc<dyn Gpu>, Fault> {
        self.open(memory.device().unwrap_or(0))
    }

    fn new_stream(&self, device: &Device) -> Result<Box<dyn Commands>, Fault> {
        Ok(Box::new(stream::HipStream::new(device)?))
    }

    fn trim_relays(&self) {
        blocks::trim();
    }
}

/// Turns a failure into a fault, and keeps the application from finding it in `hipGetLastError`.
fn check(hip: &Runtime, action: &str, code: Status) -> Result<(), Fault> {
    if code == hipSuccess {
        return Ok(());
    }
    // SAFETY: it only resets this thread's last error.
    unsafe { (hip.hipGetLastError)() };
    let cure = match code {
        hip_sys::hipErrorOutOfMemory => "out of memory; free some or ask for less",
        hip_sys::hipErrorNoDevice => {
            "it sees no GPU; check HIP_VISIBLE_DEVICES, ROCR_VISIBLE_DEVICES and access to /dev/kfd"
        }
        hip_sys::hipErrorNotSupported => "the runtime does not support it",
        _ => "check that the memory and the stream are alive; AMD_LOG_LEVEL=1 tells more",
    };
    Err(Fault::Gpu(format!("HIP failed to {action} with code {code}: {cure}")))
}

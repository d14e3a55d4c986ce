//! The entry points for devices, and each thread's settings.

use std::cell::Cell;
use std::ffi::{c_int, c_uint};
use std::sync::atomic::{AtomicBool, Ordering};

use hip_sys::*;
use test_gpu::Switch;
use test_gpu::entry::{Array, Out, Outcome, require};
use test_gpu::memory::LARGEST;
use test_gpu::state::{count, is_on};

use crate::{status, streams};

pub const DEVICES: usize = 2;

thread_local! {
    static CURRENT: Cell<usize> = const { Cell::new(0) };
    static CAPTURE_MODE: Cell<c_uint> = const { Cell::new(0) };
}

pub fn require_some() -> Outcome {
    require(!is_on(Switch::NoDevices), hipErrorNoDevice)
}

pub fn current() -> usize {
    CURRENT.get()
}

/// The current device, which now counts as having a context.
pub fn use_current() -> usize {
    static IS_USED: [AtomicBool; DEVICES] = [const { AtomicBool::new(false) }; DEVICES];
    if !IS_USED[current()].swap(true, Ordering::SeqCst) {
        count().contexts += 1;
    }
    current()
}

fn known(device: c_int) -> Outcome<usize> {
    require((0..DEVICES as c_int).contains(&device), hipErrorInvalidDevice)
        .map(|()| device as usize)
}

/// # Safety
/// `room` belongs to `out`.
unsafe fn put_text(out: Array<u8>, room: c_int, text: &str) {
    // SAFETY: the caller's promise.
    unsafe { out.fill(&mut (room as u32), format!("{text}\0").as_bytes()) }
}

#[unsafe(no_mangle)]
extern "C" fn hipGetDeviceCount(out: Out<c_int>) -> Status {
    status(|| out.put(DEVICES as c_int))
}

#[unsafe(no_mangle)]
extern "C" fn hipGetDevice(out: Out<c_int>) -> Status {
    status(|| out.put(current() as c_int))
}

#[unsafe(no_mangle)]
extern "C" fn hipSetDevice(device: c_int) -> Status {
    status(|| known(device).map(|device| CURRENT.set(device)))
}

#[unsafe(no_mangle)]
extern "C" fn hipDeviceGetName(out: Array<u8>, room: c_int, device: c_int) -> Status {
    // SAFETY: `room` belongs to `out`.
    status(|| known(device).map(|it| unsafe { put_text(out, room, &format!("Test GPU {it}")) }))
}

#[unsafe(no_mangle)]
extern "C" fn hipDeviceGetPCIBusId(out: Array<u8>, room: c_int, device: c_int) -> Status {
    // SAFETY: `room` belongs to `out`.
    status(|| known(device).map(|it| unsafe { put_text(out, room, &format!("0000:c{it}:00.0")) }))
}

#[unsafe(no_mangle)]
extern "C" fn hipDeviceGetUuid(out: Out<[u8; 16]>, device: c_int) -> Status {
    status(|| known(device).and_then(|_| out.put(*b"XX\0\0\0\0\0\0\0\0\0\0\0\0\0\0")))
}

#[unsafe(no_mangle)]
extern "C" fn hipDeviceGetStreamPriorityRange(least: Out<c_int>, greatest: Out<c_int>) -> Status {
    status(|| least.put(1).and(greatest.put(-1)))
}

#[unsafe(no_mangle)]
extern "C" fn hipDeviceSynchronize() -> Status {
    status(|| {
        streams::drain_device(current());
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipMemGetInfo(free: Out<usize>, total: Out<usize>) -> Status {
    status(|| free.put(LARGEST.saturating_sub(count().live_bytes as usize)).and(total.put(LARGEST)))
}

#[unsafe(no_mangle)]
extern "C" fn hipThreadExchangeStreamCaptureMode(mode: &mut c_uint) -> Status {
    status(|| {
        *mode = CAPTURE_MODE.replace(*mode);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipGetDevicePropertiesR0600(out: &mut DeviceProperties, device: c_int) -> Status {
    status(|| known(device).map(|_| out.architecture[..7].copy_from_slice(b"gfx90a\0")))
}

//! A HIP runtime without hardware, which stands in for `libamdhip64`. It is internal to the tests.
//!
//! It has two of [`test_gpu`]'s devices, and the habits that the source of ROCm 6.2 shows:
//!
//! - Any call starts it. Each thread has a current device, and a last error that stays until read.
//! - Freeing, unmapping and unpinning wait for all of the device's streams.
//! - A copy with a pageable end waits for its stream, as does a 2-D copy with no end on a device.
//! - An id has 32 bits, a truth value has 8, and registered memory has a size but no base.
//! - A kernel finds registered memory at another address, and cannot reach pageable memory or
//!   another device's. The one kernel that it knows, gpu-mem's, is imitated and not compiled.
//! - Its devices share one UUID, and a process cannot open its own IPC handle.
//!
//! It aborts the process for what the real one lets pass with a bad result: pinning a range twice,
//! copying one device's memory on another's stream, and a wait or signal on a capturing stream.
//!
//! A test crate lists this one as a dev-dependency, and each process calls [`install`] first thing.

#![allow(non_snake_case, reason = "the entry points have HIP's names")]

mod devices;
mod kernels;
mod memory;
mod streams;

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering};

use hip_sys::*;
use test_gpu::Controls;
use test_gpu::entry::{Error, Out, Outcome};

/// The copy of this runtime that [`install`] loads.
pub static CONTROLS: Controls = Controls::new("libhip_test_runtime.so");

/// Loads the runtime, as an application that is linked with HIP has. It is not started.
pub fn install() {
    CONTROLS.load();
}

static HAS_STARTED: AtomicBool = AtomicBool::new(false);

thread_local! {
    static LAST_ERROR: Cell<Status> = const { Cell::new(hipSuccess) };
}

/// Runs the body of an entry point.
fn status(body: impl FnOnce() -> Outcome) -> Status {
    HAS_STARTED.store(true, Ordering::SeqCst);
    let code = match devices::require_some().and_then(|()| body()) {
        Ok(()) => return hipSuccess,
        Err(Error::NoMemory | Error::UnsupportedSize) => hipErrorOutOfMemory,
        Err(Error::Invalid | Error::NullPointer | Error::OutOfBounds) => hipErrorInvalidValue,
        Err(Error::NullHandle) => hipErrorInvalidHandle,
        Err(Error::Unsupported) => hipErrorNotSupported,
        Err(Error::Code(code)) => code,
    };
    if code != hipErrorNotReady {
        LAST_ERROR.set(code);
    }
    code
}

#[unsafe(no_mangle)]
extern "C" fn hipGetLastError() -> Status {
    LAST_ERROR.replace(hipSuccess)
}

/// ROCr's, which the real runtime is linked with.
#[unsafe(no_mangle)]
extern "C" fn hsa_system_get_info(_attribute: u32, version: Out<u16>) -> u32 {
    const NOT_INITIALIZED: u32 = 0x100b;
    if !HAS_STARTED.load(Ordering::SeqCst) {
        return NOT_INITIALIZED;
    }
    version.offer(1);
    0
}

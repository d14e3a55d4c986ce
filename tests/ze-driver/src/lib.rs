//! A Level Zero driver without hardware, loaded by the real loader. It is internal to the tests.
//!
//! It has two of [`test_gpu`]'s devices. USM host and shared memory can be touched, and a context
//! knows only its own memory. An IPC handle starts with a descriptor that the importer must replace
//! with its own copy, under another number.
//!
//! A test crate lists this one as a dev-dependency and calls [`install`] first thing, or sets
//! [`LOADER_VARIABLE`] to [`path`] for a child. [`Switch`]es change the driver's behaviour, and
//! [`counters`] says what it was asked.

mod commands;
mod ipc;
mod memory;
mod memory_sync;
mod objects;
mod pools;
mod tables;

use std::path::PathBuf;

use level_zero_sys::*;
use test_gpu::entry::{Error, Outcome};
pub use test_gpu::{Controls, Counters, SWITCHES_VARIABLE, Switch};

/// Tells the loader which drivers to use.
pub const LOADER_VARIABLE: &str = "ZE_ENABLE_ALT_DRIVERS";

/// The copy of this driver that the loader uses.
pub static CONTROLS: Controls = Controls::new("libze_test_driver.so");

/// The built driver. Panics if there is none near the running program.
pub fn path() -> PathBuf {
    CONTROLS.path()
}

/// Makes this process and its children use the test driver. Call it before Level Zero starts.
///
/// # Safety
/// As for [`std::env::set_var`]: no other thread is running.
pub unsafe fn install() {
    // SAFETY: the caller has no other thread.
    unsafe { std::env::set_var(LOADER_VARIABLE, path()) }
}

/// Turns a switch on or off for the whole process.
pub fn set(switch: Switch, on: bool) {
    CONTROLS.set(switch, on);
}

/// Reads the counters.
pub fn counters() -> Counters {
    CONTROLS.counters()
}

/// Runs the body of an entry point.
fn status(body: impl FnOnce() -> Outcome) -> ze_result_t {
    match body() {
        Ok(()) => ZE_RESULT_SUCCESS,
        Err(Error::NoMemory) => ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY,
        Err(Error::Invalid) => ZE_RESULT_ERROR_INVALID_ARGUMENT,
        Err(Error::NullPointer) => ZE_RESULT_ERROR_INVALID_NULL_POINTER,
        Err(Error::NullHandle) => ZE_RESULT_ERROR_INVALID_NULL_HANDLE,
        Err(Error::OutOfBounds) => ZE_RESULT_ERROR_INVALID_SIZE,
        Err(Error::UnsupportedSize) => ZE_RESULT_ERROR_UNSUPPORTED_SIZE,
        Err(Error::Unsupported) => ZE_RESULT_ERROR_UNSUPPORTED_FEATURE,
        Err(Error::Code(code)) => code,
    }
}

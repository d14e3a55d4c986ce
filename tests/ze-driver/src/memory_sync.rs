//! Intel's extensions by which a command list waits for a word of memory, and writes one.

use std::ffi::{CStr, c_char};

use level_zero_sys::*;
use test_gpu::engine::Work;
use test_gpu::entry::{Error, Out, Outcome, require};
use test_gpu::memory::{self, Origin, Owner, Place};
use test_gpu::objects::Handle;

use crate::commands::append;
use crate::memory::place;
use crate::status;

pub extern "C" fn find(_driver: Handle, name: *const c_char, out: Out<usize>) -> ze_result_t {
    // SAFETY: the caller gives a C string.
    let function = match unsafe { CStr::from_ptr(name) }.to_bytes() {
        b"zexCommandListAppendWaitOnMemory" => wait as *const (),
        b"zexCommandListAppendWriteToMemory" => write as *const (),
        b"zexDriverImportExternalPointer" => import as *const (),
        b"zexDriverReleaseImportedPointer" => release as *const (),
        _ => return ZE_RESULT_ERROR_INVALID_ARGUMENT,
    };
    status(|| out.put(function.expose_provenance()))
}

/// Intel's driver may work on a copy of host memory that it does not know, so that is refused.
fn word<T>(context: Handle, address: usize) -> Outcome<Place> {
    let word = place(context, address, size_of::<T>())?;
    require(word.allocation.is_some() && address.is_multiple_of(size_of::<T>()), Error::Invalid)?;
    Ok(word)
}

extern "C" fn wait(
    list: Handle,
    wanted: &WaitDescription,
    address: usize,
    value: u32,
    signal: Handle,
) -> ze_result_t {
    append(list, signal, Vec::new(), |context| {
        require(*wanted == WaitDescription::AT_LEAST, Error::Unsupported)?;
        Ok(Work::Await { word: word::<u32>(context, address)?, value })
    })
}

extern "C" fn write(list: Handle, scope: &u32, address: usize, value: u64) -> ze_result_t {
    append(list, 0, Vec::new(), |context| {
        require(*scope == HOST_SCOPE, Error::Unsupported)?;
        let value = value.try_into().map_err(|_| Error::Unsupported)?;
        Ok(Work::Write { to: word::<u64>(context, address)?, value })
    })
}

extern "C" fn import(_driver: Handle, address: usize, len: usize) -> ze_result_t {
    memory::register(Owner { context: 0, device: 0 }, address, len);
    ZE_RESULT_SUCCESS
}

extern "C" fn release(_driver: Handle, address: usize) -> ze_result_t {
    status(|| memory::holding(address).ok_or(Error::Invalid)?.release(Origin::Registered))
}

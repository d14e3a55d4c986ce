//! IPC handles, which work as those of Intel's driver do.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Mutex;

use level_zero_sys::*;
use test_gpu::entry::{Error, Out, require};
use test_gpu::memory::{self, Extent, FILE, Origin, Owner};
use test_gpu::objects::{Handle, get};

use crate::memory::starting_at;
use crate::objects::{Context, ordinal};
use crate::status;

/// The descriptor of each exported allocation, by address.
static EXPORTED: Mutex<BTreeMap<usize, OwnedFd>> = Mutex::new(BTreeMap::new());

/// Laid over `ze_ipc_mem_handle_t`.
#[repr(C, packed)]
pub struct IpcHandle {
    fd: i32,
    /// While `fd` equals this, it is taken for a descriptor of `exporter` and fetched from there.
    exporters_fd: i32,
    exporter: u32,
    extent: Extent,
    unused: [u8; 28],
}

const _: () = assert!(size_of::<IpcHandle>() == size_of::<ze_ipc_mem_handle_t>());

pub fn forget(address: usize) {
    EXPORTED.lock().unwrap().remove(&address);
}

pub extern "C" fn export(context: Handle, address: usize, out: Out<IpcHandle>) -> ze_result_t {
    status(|| {
        let (whole, len) = starting_at(context, address)?;
        let extent = whole.export(address, len)?;
        let file = FILE.try_clone().map_err(|_| ZE_RESULT_ERROR_OUT_OF_HOST_MEMORY)?;
        let fd = EXPORTED.lock().unwrap().entry(address).or_insert(file).as_raw_fd();
        let exporter = std::process::id();
        out.put(IpcHandle { fd, exporters_fd: fd, exporter, extent, unused: [0; 28] })
    })
}

pub extern "C" fn open(
    context: Handle,
    device: Handle,
    handle: IpcHandle,
    _flags: u32,
    out: Out<usize>,
) -> ze_result_t {
    status(|| {
        get::<Context>(context)?;
        ordinal(device)?;
        require(handle.fd >= 0, Error::Invalid)?;
        let fetch = || memory::fetch_descriptor(handle.exporter, handle.fd);
        let fetched = (handle.fd == handle.exporters_fd).then(fetch).transpose()?;
        // SAFETY: the number is only given to `fstat` until it is known to be the exported file.
        let given = unsafe { BorrowedFd::borrow_raw(handle.fd) };
        let file = fetched.as_ref().map_or(given, AsFd::as_fd);
        out.put(memory::import(Owner { context, device }, file, handle.extent)?)
    })
}

pub extern "C" fn close(context: Handle, address: usize) -> ze_result_t {
    status(|| starting_at(context, address)?.0.release(Origin::Imported))
}

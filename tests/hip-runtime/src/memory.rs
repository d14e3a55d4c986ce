//! The entry points that allocate, describe and share memory.

use std::ffi::{c_int, c_uint, c_void};
use std::os::fd::{AsFd, AsRawFd};

use hip_sys::*;
use test_gpu::Switch;
use test_gpu::entry::{Array, Error, Out, Outcome, require};
use test_gpu::memory::{self, Allocation, Extent, FILE, Kind, Origin, Owner, holding};
use test_gpu::state::is_on;

use crate::devices::use_current;
use crate::{status, streams};

fn owner() -> Owner {
    Owner { context: 0, device: use_current() }
}

fn release(address: usize, origin: Origin, kinds: &[Kind], unknown: Status) -> Status {
    status(|| {
        let found = holding(address).filter(|it| it.base == address && kinds.contains(&it.kind));
        let found = found.ok_or(unknown)?;
        streams::drain_device(found.owner.device);
        found.release(origin)
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipMalloc(out: Out<usize>, len: usize) -> Status {
    status(|| out.put(memory::allocate(Kind::Device, owner(), len)?))
}

#[unsafe(no_mangle)]
extern "C" fn hipMallocManaged(out: Out<usize>, len: usize, flags: c_uint) -> Status {
    status(|| {
        require(flags == hipMemAttachGlobal, Error::Invalid)?;
        out.put(memory::allocate(Kind::Managed, owner(), len)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipHostMalloc(out: Out<usize>, len: usize, _flags: c_uint) -> Status {
    status(|| out.put(memory::allocate(Kind::Host, owner(), len)?))
}

#[unsafe(no_mangle)]
extern "C" fn hipFree(address: usize) -> Status {
    release(address, Origin::Allocated, &[Kind::Device, Kind::Managed], hipErrorInvalidValue)
}

#[unsafe(no_mangle)]
extern "C" fn hipHostFree(address: usize) -> Status {
    release(address, Origin::Allocated, &[Kind::Host], hipErrorInvalidValue)
}

#[unsafe(no_mangle)]
extern "C" fn hipHostRegister(address: usize, len: usize, _flags: c_uint) -> Status {
    status(|| {
        require(address != 0 && len > 0, Error::Invalid)?;
        memory::register(owner(), address, len);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipHostUnregister(address: usize) -> Status {
    release(address, Origin::Registered, &[Kind::Host], hipErrorHostMemoryNotRegistered)
}

fn is_foreign(allocation: &Allocation) -> bool {
    allocation.kind == Kind::Device && is_on(Switch::ForeignMemory)
}

/// # Safety
/// `value` has room for the attribute.
unsafe fn describe(which: c_uint, value: *mut c_void, address: usize) -> Outcome {
    let found = holding(address);
    let found = found.as_deref();
    // SAFETY: the caller's promise.
    unsafe {
        match which {
            HIP_POINTER_ATTRIBUTE_DEVICE_ORDINAL => {
                value.cast::<c_int>().write(found.map_or(-2, |it| it.owner.device as c_int));
            }
            HIP_POINTER_ATTRIBUTE_HOST_POINTER => {
                let is_on_host = found.is_some_and(|it| it.kind != Kind::Device);
                value.cast::<usize>().write(if is_on_host { address } else { 0 });
            }
            HIP_POINTER_ATTRIBUTE_BUFFER_ID => {
                let id = |it: &Allocation| if is_foreign(it) { u32::MAX } else { it.id as u32 };
                value.cast::<u32>().write(found.map_or(0, id));
            }
            HIP_POINTER_ATTRIBUTE_IS_MANAGED => {
                value.cast::<bool>().write(found.is_some_and(|it| it.kind == Kind::Managed));
            }
            HIP_POINTER_ATTRIBUTE_RANGE_START_ADDR => {
                value.cast::<usize>().write(found.map_or(0, |it| it.base));
            }
            _ => return Err(Error::Unsupported),
        }
    }
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn hipDrvPointerGetAttributes(
    count: c_uint,
    which: Array<c_uint>,
    values: Array<*mut c_void>,
    address: usize,
) -> Status {
    // SAFETY: `count` belongs to both arrays, and each value has room for its attribute.
    status(|| unsafe {
        require(count > 0 && address != 0, Error::Invalid)?;
        let mut asked = which.read(count as usize).into_iter().zip(values.read(count as usize));
        asked.try_for_each(|(which, value)| describe(which, value, address))
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipMemGetAddressRange(base: Out<usize>, size: Out<usize>, address: usize) -> Status {
    status(|| {
        let (start, len) = match holding(address).ok_or(hipErrorNotFound)? {
            found if is_foreign(&found) => (0, usize::MAX),
            found if found.origin == Origin::Registered => (0, found.len),
            found => (found.base, found.len),
        };
        base.put(start).and(size.put(len))
    })
}

/// Laid over `hipIpcMemHandle_t`.
#[repr(C, packed)]
struct Exported {
    exporter: u32,
    fd: i32,
    extent: Extent,
    unused: [u8; 32],
}

const _: () = assert!(size_of::<Exported>() == size_of::<IpcHandle>());

#[unsafe(no_mangle)]
extern "C" fn hipIpcGetMemHandle(out: Out<Exported>, address: usize) -> Status {
    status(|| {
        let found = holding(address).filter(|it| it.base == address && !is_foreign(it));
        let extent = found.ok_or(Error::Invalid).and_then(|it| it.export(address, it.len))?;
        let (exporter, fd) = (std::process::id(), FILE.as_raw_fd());
        out.put(Exported { exporter, fd, extent, unused: [0; 32] })
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipIpcOpenMemHandle(out: Out<usize>, handle: Exported, flags: c_uint) -> Status {
    status(|| {
        require(flags == hipIpcMemLazyEnablePeerAccess, Error::Invalid)?;
        require(handle.exporter != std::process::id(), hipErrorInvalidContext)?;
        let file = memory::fetch_descriptor(handle.exporter, handle.fd);
        let file = file.map_err(|_| hipErrorInvalidDevicePointer)?;
        out.put(memory::import(owner(), file.as_fd(), handle.extent)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipIpcCloseMemHandle(address: usize) -> Status {
    release(address, Origin::Imported, &[Kind::Device], hipErrorInvalidValue)
}

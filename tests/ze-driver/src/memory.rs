//! The entry points that allocate memory and describe it.

use std::ffi::c_void;
use std::sync::Arc;

use level_zero_sys::*;
use test_gpu::entry::{Error, Out, Outcome, require};
use test_gpu::memory::{self, Allocation, Kind, Origin, Owner, PAGE, Place};
use test_gpu::objects::{Handle, get};
use test_gpu::state::is_on;

use crate::objects::{Context, ordinal};
use crate::{Switch, ipc, pools, status};

fn is_seen_by(context: Handle, allocation: &Allocation) -> bool {
    allocation.owner.context == context || is_on(Switch::GlobalPointers)
}

fn seen(context: Handle, address: usize) -> Outcome<Option<Arc<Allocation>>> {
    get::<Context>(context)?;
    let is_usm = |found: &Allocation| found.origin != Origin::Registered;
    Ok(memory::holding(address).filter(|found| is_usm(found) && is_seen_by(context, found)))
}

/// The allocation or pool behind an address that the user was given, and the length given.
pub fn starting_at(context: Handle, address: usize) -> Outcome<(Arc<Allocation>, usize)> {
    let whole = seen(context, address)?.ok_or(Error::Invalid)?;
    let range = pools::range(&whole, address)?;
    require(range.start == address, Error::Invalid)?;
    Ok((whole, range.len()))
}

/// One end of a copy in this context.
pub fn place(context: Handle, address: usize, len: usize) -> Outcome<Place> {
    let place = Place::find(address, len)?;
    let is_reached = |it: &Allocation| it.kind != Kind::Device || is_seen_by(context, it);
    require(place.allocation.as_deref().is_none_or(is_reached), Error::Invalid)?;
    Ok(place)
}

/// `extension` is the description's `pNext`.
fn allocate(
    kind: Kind,
    owner: Owner,
    len: usize,
    alignment: usize,
    extension: *const c_void,
) -> Outcome<usize> {
    get::<Context>(owner.context)?;
    let is_aligned = alignment == 0 || alignment.is_power_of_two() && alignment <= 4096;
    require(is_aligned, ZE_RESULT_ERROR_UNSUPPORTED_ALIGNMENT)?;
    if kind == Kind::Device || owner.device != 0 {
        ordinal(owner.device)?;
    }
    // SAFETY: it is the only extension that our callers use.
    match unsafe { extension.cast::<ExportDescription>().as_ref() } {
        Some(export) => {
            let known = ExportDescription::DMA_BUF;
            require((export.stype, export.flags) == (known.stype, known.flags), Error::Invalid)?;
        }
        None if pools::serves(kind, len) => return pools::cut(kind, owner, len),
        None => {}
    }
    memory::allocate(kind, owner, len)
}

pub extern "C" fn allocate_device(
    context: Handle,
    wanted: &ze_device_mem_alloc_desc_t,
    len: usize,
    alignment: usize,
    device: Handle,
    out: Out<usize>,
) -> ze_result_t {
    let owner = Owner { context, device };
    status(|| out.put(allocate(Kind::Device, owner, len, alignment, wanted.pNext)?))
}

pub extern "C" fn allocate_host(
    context: Handle,
    wanted: &ze_host_mem_alloc_desc_t,
    len: usize,
    alignment: usize,
    out: Out<usize>,
) -> ze_result_t {
    let owner = Owner { context, device: 0 };
    status(|| out.put(allocate(Kind::Host, owner, len, alignment, wanted.pNext)?))
}

pub extern "C" fn allocate_shared(
    context: Handle,
    wanted: &ze_device_mem_alloc_desc_t,
    _: &ze_host_mem_alloc_desc_t,
    len: usize,
    alignment: usize,
    device: Handle,
    out: Out<usize>,
) -> ze_result_t {
    let owner = Owner { context, device };
    status(|| {
        require(wanted.pNext.is_null(), Error::Unsupported)?;
        out.put(allocate(Kind::Managed, owner, len, alignment, wanted.pNext)?)
    })
}

pub extern "C" fn free(context: Handle, address: usize) -> ze_result_t {
    status(|| {
        let (whole, _) = starting_at(context, address)?;
        ipc::forget(address);
        if pools::give_back(&whole, address) { Ok(()) } else { whole.release(Origin::Allocated) }
    })
}

/// Any address in a pool has the pool's properties, whether it has been given out or not.
pub extern "C" fn properties(
    context: Handle,
    address: usize,
    out: &mut ze_memory_allocation_properties_t,
    device: Out<Handle>,
) -> ze_result_t {
    status(|| {
        require(out.stype == ZE_STRUCTURE_TYPE_MEMORY_ALLOCATION_PROPERTIES, Error::Invalid)?;
        out.type_ = ZE_MEMORY_TYPE_UNKNOWN;
        if let Some(found) = seen(context, address)? {
            out.type_ = match found.kind {
                Kind::Device => ZE_MEMORY_TYPE_DEVICE,
                Kind::Host => ZE_MEMORY_TYPE_HOST,
                Kind::Managed => ZE_MEMORY_TYPE_SHARED,
            };
            out.id = if is_on(Switch::AddressIds) { found.base as u64 } else { found.id };
            out.pageSize = PAGE as u64;
            device.offer(found.owner.device);
        }
        Ok(())
    })
}

pub extern "C" fn range(
    context: Handle,
    address: usize,
    base: Out<usize>,
    len: Out<usize>,
) -> ze_result_t {
    status(|| {
        let whole = seen(context, address)?.ok_or(Error::Invalid)?;
        let range = pools::range(&whole, address)?;
        base.offer(range.start);
        len.offer(range.len());
        Ok(())
    })
}

//! Asks the HIP runtime about a pointer.
//!
//! No call here fails for a valid buffer, since the application would find the failure in
//! `hipGetLastError`. The memory's type is not asked for, as its numbers changed in ROCm 6.

use std::ffi::c_uint;

use hip_sys::*;

use super::context_of;
use super::runtime::running;
use crate::{Attributes, Backend, Error, MemoryKind};

pub(crate) fn query(start: usize, len: usize) -> Result<Option<Attributes>, Error> {
    let Some(hip) = running() else { return Ok(None) };
    let Some(first) = describe(hip, start, len)? else { return Ok(None) };
    join_mappings(hip, first, start, len)?.holding(start, len).map(Some)
}

/// One attribute, or `absent` if the runtime leaves it unwritten.
///
/// The runtime writes only the low bytes of some: 32 bits of the id, and one byte of a truth value.
fn attribute(hip: &Runtime, which: c_uint, address: usize, absent: u64) -> Result<u64, Error> {
    let mut value = absent;
    // SAFETY: no attribute in use is wider than the value, and the address is only looked up.
    let code =
        unsafe { (hip.hipDrvPointerGetAttributes)(1, &which, &(&raw mut value).cast(), address) };
    check("hipDrvPointerGetAttributes", code).map(|()| value)
}

fn check(call: &'static str, code: Status) -> Result<(), Error> {
    if code == hipSuccess {
        Ok(())
    } else {
        Err(Error::Driver { backend: Backend::Hip, call, code })
    }
}

/// The allocation at `address`. Where its extent is unknown, that is taken to be the `len` bytes.
fn describe(hip: &Runtime, address: usize, len: usize) -> Result<Option<Attributes>, Error> {
    if address == 0 {
        return Ok(None);
    }
    let ordinal = attribute(hip, HIP_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address, u64::MAX)?;
    let Ok(ordinal) = u32::try_from(ordinal as i32) else { return Ok(None) };
    let ask = |which| attribute(hip, which, address, 0);
    let made = |kind, base, size, id| {
        Ok(Some(Attributes::new(kind, Some(ordinal), base, size, id, context_of(ordinal))))
    };
    let (mut base, mut size) = (0, 0);
    // SAFETY: the outputs are ours, and the address is only looked up.
    let code = unsafe { (hip.hipMemGetAddressRange)(&mut base, &mut size, address) };
    check("hipMemGetAddressRange", code)?;
    let on_host = ask(HIP_POINTER_ATTRIBUTE_HOST_POINTER)? as usize;
    // All memory of ROCr's other clients, such as OpenMP, is one endless allocation to HIP.
    let is_foreign = size > isize::MAX as usize;
    // Registered pages may have a second address, for the GPU alone.
    let is_alias = on_host != 0 && on_host != address;
    if is_foreign || is_alias {
        return made(MemoryKind::HipDevice, address, len, None);
    }
    let kind = match on_host {
        0 => MemoryKind::HipDevice,
        _ if ask(HIP_POINTER_ATTRIBUTE_IS_MANAGED)? != 0 => MemoryKind::HipManaged,
        _ => MemoryKind::HipPinned,
    };
    // Registered memory has a size, but no base.
    if base == 0 {
        base = ask(HIP_POINTER_ATTRIBUTE_RANGE_START_ADDR)? as usize;
    }
    made(kind, base, size, Some(ask(HIP_POINTER_ATTRIBUTE_BUFFER_ID)?))
}

/// Follows a range through device memory without gaps. Each mapping of `hipMemMap` is described on
/// its own, and cannot be told from an allocation.
fn join_mappings(
    hip: &Runtime,
    first: Attributes,
    start: usize,
    len: usize,
) -> Result<Attributes, Error> {
    let (kind, device, mut joined) = (MemoryKind::HipDevice, first.device(), first);
    while first.kind() == kind
        && !joined.holds(start, len)
        && let end = joined.base() + joined.size()
        && let Some(next) = describe(hip, end, 1)?
        && (next.kind(), next.device(), next.base()) == (kind, device, end)
        && next.id().is_some()
    {
        let size = joined.size() + next.size();
        // Later mappings can be replaced while the first keeps its id.
        joined = Attributes::new(kind, device, first.base(), size, None, first.context());
    }
    Ok(joined)
}

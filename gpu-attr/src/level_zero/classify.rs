//! Asks a Level Zero context about a pointer.

use std::ptr::{null_mut, without_provenance};
use std::sync::Arc;

use level_zero_sys::*;

use super::check;
use super::registry::{Context, find};
use crate::{Attributes, Error, MemoryKind};

/// What a context says of an address that it knows.
pub(super) struct Properties {
    pub kind: MemoryKind,
    pub id: u64,
    /// Null for memory that belongs to no device.
    pub device: ze_device_handle_t,
}

pub(super) fn properties(context: &Context, address: usize) -> Result<Option<Properties>, Error> {
    let mut answer = ze_memory_allocation_properties_t {
        stype: ZE_STRUCTURE_TYPE_MEMORY_ALLOCATION_PROPERTIES,
        ..Default::default()
    };
    let (get, mut device) = (context.platform.ze.zeMemGetAllocProperties, null_mut());
    // SAFETY: a registered context is alive, and the address is only looked up.
    let code =
        unsafe { get(context.handle, without_provenance(address), &mut answer, &mut device) };
    // The loader says so while the process exits.
    if code == ZE_RESULT_ERROR_UNINITIALIZED {
        return Ok(None);
    }
    check("zeMemGetAllocProperties", code)?;
    let (kind, device) = match answer.type_ {
        ZE_MEMORY_TYPE_UNKNOWN => return Ok(None),
        ZE_MEMORY_TYPE_HOST => (MemoryKind::LevelZeroHost, null_mut()),
        ZE_MEMORY_TYPE_SHARED => (MemoryKind::LevelZeroShared, device),
        ZE_MEMORY_TYPE_DEVICE => (MemoryKind::LevelZeroDevice, device),
        // A type newer than our headers is at least the driver's, so the CPU keeps away.
        _ => (MemoryKind::LevelZeroDevice, device),
    };
    Ok(Some(Properties { kind, id: answer.id, device }))
}

pub(crate) fn query(start: usize, len: usize) -> Result<Option<Attributes>, Error> {
    find(|context| {
        let Some(found) = properties(context, start)? else { return Ok(None) };
        let (get, mut base, mut size) = (context.platform.ze.zeMemGetAddressRange, null_mut(), 0);
        // SAFETY: a registered context is alive, and the address is only looked up.
        let code = unsafe { get(context.handle, without_provenance(start), &mut base, &mut size) };
        check("zeMemGetAddressRange", code)?;
        let device = context.platform.ordinal(found.device);
        let id = context.ids.unique(context, &found, base.addr()..base.addr() + size);
        let handle = context.handle.expose_provenance();
        Attributes::new(found.kind, device, base.expose_provenance(), size, id, handle)
            .holding(start, len)
            .map(Some)
    })
}

/// The context and device through which an allocation is copied.
pub struct Owner {
    /// Drop it before the transfer is reported as ended.
    pub context: Arc<Context>,
    /// The allocation's own device or sub-device; failing that, the one that was registered.
    pub device: ze_device_handle_t,
}

/// Finds who owns Level Zero memory; `None` if its context is no longer registered.
pub fn owner(attributes: &Attributes) -> Result<Option<Owner>, Error> {
    find(|context| {
        if context.handle.addr() != attributes.context() {
            return Ok(None);
        }
        let device = properties(context, attributes.base())?.map(|found| found.device);
        let device = device.filter(|device| !device.is_null()).unwrap_or(context.device);
        Ok(Some(Owner { context: context.clone(), device }))
    })
}

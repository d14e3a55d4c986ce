//! Finds and copies Level Zero memory.
//!
//! libfabric passes no context, so like its own providers we ask through one of ours. That sees
//! the user's memory only on a driver that looks pointers up across its contexts.

use std::ptr::{null_mut, without_provenance};
use std::sync::OnceLock;

use level_zero_sys::*;

use crate::gpu::Allocation;
use crate::memory::Kind;
use crate::require;

struct Driver {
    ze: &'static Loader,
    context: ze_context_handle_t,
    devices: Vec<ze_device_handle_t>,
}

// SAFETY: Level Zero's contexts and devices may be used from any thread, and from several.
unsafe impl Send for Driver {}
// SAFETY: as above.
unsafe impl Sync for Driver {}

#[track_caller]
fn check(result: ze_result_t) {
    let place = std::panic::Location::caller();
    require!(result == ZE_RESULT_SUCCESS, "Level Zero gave {result:#x} at {place}");
}

/// `None` until the user has started Level Zero, before which all memory is host memory.
fn driver() -> Option<&'static Driver> {
    static DRIVER: OnceLock<Driver> = OnceLock::new();
    if let Some(driver) = DRIVER.get() {
        return Some(driver);
    }
    let (ze, mut driver) = (already_loaded().filter(|ze| ze.is_running())?, null_mut());
    // SAFETY: there is room for one handle.
    let _ = unsafe { (ze.zeDriverGet)(&mut 1, &mut driver) };
    (!driver.is_null()).then(|| {
        DRIVER.get_or_init(|| {
            let stype = ZE_STRUCTURE_TYPE_CONTEXT_DESC;
            let wanted = ze_context_desc_t { stype, ..Default::default() };
            let (mut context, mut devices, mut count) = (null_mut(), vec![null_mut(); 64], 64);
            // SAFETY: there is room for one context and `count` devices.
            unsafe {
                check((ze.zeContextCreate)(driver, &wanted, &mut context));
                check((ze.zeDeviceGet)(driver, &mut count, devices.as_mut_ptr()));
            }
            devices.truncate(count as usize);
            Driver { ze, context, devices }
        })
    })
}

/// The allocation that has `address` in it.
pub fn find(address: usize) -> Option<Allocation> {
    let Driver { ze, context, devices } = driver().filter(|_| address != 0)?;
    let stype = ZE_STRUCTURE_TYPE_MEMORY_ALLOCATION_PROPERTIES;
    let mut found = ze_memory_allocation_properties_t { stype, ..Default::default() };
    let (pointer, mut device) = (without_provenance(address), null_mut());
    // SAFETY: any pointer may be asked about.
    check(unsafe { (ze.zeMemGetAllocProperties)(*context, pointer, &mut found, &mut device) });
    let kind = match found.type_ {
        ZE_MEMORY_TYPE_DEVICE => Kind::Device,
        ZE_MEMORY_TYPE_HOST => Kind::UsmHost,
        ZE_MEMORY_TYPE_SHARED => Kind::UsmShared,
        _ => return None,
    };
    let (mut base, mut size) = (null_mut(), 0);
    // SAFETY: the driver knows the pointer.
    check(unsafe { (ze.zeMemGetAddressRange)(*context, pointer, &mut base, &mut size) });
    let ordinal = devices.iter().position(|&known| known == device).map(|index| index as i32);
    Some(Allocation {
        interface: ofi_sys::FI_HMEM_ZE,
        kind,
        ordinal,
        end: base.addr() + size,
        id: found.id,
    })
}

/// Copies between host memory and `allocation`, and waits.
///
/// # Safety
/// Both ranges are valid and apart.
pub unsafe fn copy(allocation: &Allocation, to: *mut u8, from: *const u8, len: usize) {
    let Driver { ze, context, devices } = driver().expect("it found the allocation");
    let device = devices[allocation.ordinal.unwrap_or(0) as usize];
    let (stype, mode) = (ZE_STRUCTURE_TYPE_COMMAND_QUEUE_DESC, ZE_COMMAND_QUEUE_MODE_SYNCHRONOUS);
    let wanted = ze_command_queue_desc_t { stype, mode, ..Default::default() };
    let (mut list, to, from) = (null_mut(), to.cast(), from.cast());
    // SAFETY: the caller vouches for the ranges, and a synchronous list is done with them when
    // the append returns.
    unsafe {
        check((ze.zeCommandListCreateImmediate)(*context, device, &wanted, &mut list));
        check((ze.zeCommandListAppendMemoryCopy)(list, to, from, len, null_mut(), 0, null_mut()));
        check((ze.zeCommandListDestroy)(list));
    }
}

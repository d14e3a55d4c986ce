//! Finds and copies HIP memory. Pinned memory counts as host memory, as it does in libfabric.

use std::sync::LazyLock;

use hip_sys::*;

use crate::gpu::Allocation;
use crate::memory::Kind;
use crate::require;

/// A test loads its runtime before anything else.
static HIP: LazyLock<Option<&Runtime>> = LazyLock::new(already_loaded);

#[track_caller]
fn check(code: Status) {
    let place = std::panic::Location::caller();
    require!(code == hipSuccess, "HIP gave {code} at {place}");
}

/// The allocation that has `address` in it.
pub fn find(address: usize) -> Option<Allocation> {
    let hip = HIP.filter(|hip| address != 0 && hip.has_started())?;
    let ask = |which| {
        let mut value = 0_u64;
        // SAFETY: the value has room for any attribute, and any pointer may be asked about.
        check(unsafe {
            (hip.hipDrvPointerGetAttributes)(1, &which, &(&raw mut value).cast(), address)
        });
        value
    };
    let ordinal = Some(ask(HIP_POINTER_ATTRIBUTE_DEVICE_ORDINAL) as i32).filter(|&it| it >= 0)?;
    let kind = match ask(HIP_POINTER_ATTRIBUTE_HOST_POINTER) {
        0 => Kind::Device,
        _ if ask(HIP_POINTER_ATTRIBUTE_IS_MANAGED) != 0 => Kind::UsmShared,
        _ => return None,
    };
    let (mut base, mut size, id) = (0, 0, ask(HIP_POINTER_ATTRIBUTE_BUFFER_ID));
    // SAFETY: the runtime knows the pointer.
    check(unsafe { (hip.hipMemGetAddressRange)(&mut base, &mut size, address) });
    let (interface, ordinal) = (ofi_sys::FI_HMEM_ROCR, Some(ordinal));
    Some(Allocation { interface, kind, ordinal, end: base + size, id })
}

/// Copies between host memory and `allocation`, and waits.
///
/// # Safety
/// Both ranges are valid and apart.
pub unsafe fn copy(allocation: &Allocation, to: *mut u8, from: *const u8, len: usize) {
    let (hip, mut before) = (HIP.expect("it found the allocation"), 0);
    let (to, from) = (to.expose_provenance(), from.expose_provenance());
    // SAFETY: the caller vouches for the ranges, and we wait for the copy.
    unsafe {
        check((hip.hipGetDevice)(&mut before));
        check((hip.hipSetDevice)(allocation.ordinal.unwrap_or(0)));
        check((hip.hipMemcpyAsync)(to, from, len, hipMemcpyDefault, 0));
        check((hip.hipStreamSynchronize)(0));
        check((hip.hipSetDevice)(before));
    }
}
